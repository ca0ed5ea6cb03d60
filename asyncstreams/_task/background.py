"""Coroutines that belong to a block, end with it, and never fail unseen."""

from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager
from typing import Any

import anyio
from anyio.abc import TaskGroup


class Background:
    """A task group whose failures go to its owner, who may want to drain and commit before the rest is cancelled."""

    def __init__(self, group: TaskGroup, on_error: Callable[[BaseException], None]) -> None:
        self._group = group
        self._on_error = on_error

    def start(self, work: Coroutine[Any, Any, object]) -> anyio.TaskHandle[None]:
        return self._group.create_task(self._watch(work))

    def cancel(self) -> None:
        """Ends all the coroutines, and the block too."""
        self._group.cancel_scope.cancel()

    async def _watch(self, work: Coroutine[Any, Any, object]) -> None:
        try:
            await work
        except Exception as error:
            self._on_error(error)


@asynccontextmanager
async def background(on_error: Callable[[BaseException], None]) -> AsyncIterator[Background]:
    failure = None
    async with anyio.create_task_group() as group:
        try:
            yield Background(group, on_error)
        except Exception as error:  # Raised as it is, and not inside an exception group.
            failure = error
        group.cancel_scope.cancel()
    if failure:
        raise failure

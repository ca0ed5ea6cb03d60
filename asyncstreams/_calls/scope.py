"""What users' code can find out about where it runs: the worker's resources and limits, and the job in hand."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Protocol

from asyncstreams._calls.limits import Limiter
from asyncstreams._core.job import Job


class Shared(Protocol):
    """What all the handlers of a worker share."""

    loop: asyncio.AbstractEventLoop
    resources: dict[Any, Any]

    def limiter(self, limit: Any, stage: str | None) -> Limiter: ...


class Scope(Protocol):
    """Each call has its own. A task that a handler leaves behind keeps that one, and cannot touch a later call."""

    @property
    def shared(self) -> Shared: ...
    @property
    def job(self) -> Job | None: ...
    def note_take(self, holds_up_others: bool) -> None: ...
    def lend_slot(self) -> None: ...
    def take_slot_back(self) -> None: ...
    def stop_clock(self) -> None: ...
    def start_clock(self) -> None: ...


SCOPE: ContextVar[Scope | None] = ContextVar("asyncstreams.scope", default=None)


@contextmanager
def slot_lent() -> Iterator[None]:
    """Frees the present call's slot and stops its timeout clock for the length of the block."""
    scope = SCOPE.get()
    if scope:
        scope.lend_slot()
    try:
        yield
    finally:
        if scope:
            scope.take_slot_back()

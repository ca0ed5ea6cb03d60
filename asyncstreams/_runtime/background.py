"""Coroutines that belong to something, end with it, and never fail unseen."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from asyncstreams._broker.protocol import Unavailable

T = TypeVar("T")
log = logging.getLogger("asyncstreams")


class Background:
    def __init__(self, on_error: Callable[[BaseException], None]) -> None:
        self._on_error = on_error
        self._running: dict[asyncio.Task[Any], None] = {}

    def start(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        task = asyncio.Task(work, loop=asyncio.get_running_loop())  # Never eager, whatever the loop's factory.
        self._running[task] = None
        task.add_done_callback(self._ended)
        return task

    def cancel(self) -> None:
        for task in self._running:
            task.cancel()

    async def stop(self) -> None:
        """Cancels before it first waits, so cancelling this leaves nothing running for long."""
        while self._running:
            self.cancel()
            await asyncio.wait(list(self._running))

    def _ended(self, task: asyncio.Task[Any]) -> None:
        del self._running[task]
        if not task.cancelled() and (error := task.exception()):
            self._on_error(error)


class Outage:
    """Whether the broker is answering, for the status and the log."""

    def __init__(self) -> None:
        self.waiting: dict[object, tuple[float, str]] = {}  # For each request that is failing: since when, and why.
        self._logged = float("-inf")

    async def outlast(self, request: Callable[[], Awaitable[T]]) -> T:
        """Repeats a request until the broker is there to answer it."""
        loop, delay, token = asyncio.get_running_loop(), 0.05, object()
        try:
            while True:
                began = loop.time()
                try:
                    return await request()
                except Unavailable as error:
                    self.waiting[token] = (self.waiting.get(token, (began,))[0], str(error))
                    if loop.time() > self._logged + 10:
                        self._logged = loop.time()
                        log.warning("Waiting for the broker: %s", error)
                await asyncio.sleep(delay)
                delay = min(2 * delay, 1)
        finally:
            self.waiting.pop(token, None)

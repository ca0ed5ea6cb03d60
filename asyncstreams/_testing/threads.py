"""The calls that handlers pass to threads by themselves, which the virtual clock must wait for.

A handler that awaits a thread leaves the loop with nothing to do, just as one that sleeps does. To tell them apart,
the two ways into a thread are watched: the loop's `run_in_executor`, which `asyncio.to_thread` uses, and anyio's
backend. Only handlers' calls count, since a resource or the test itself may keep a thread for good.

A thread may also wait for the test, or for virtual time. So that this cannot hang, the wait ends in real time.
"""

import asyncio
import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

from anyio._backends._asyncio import AsyncIOBackend

from asyncstreams._calls.scope import SCOPE

log = logging.getLogger("asyncstreams")

_PATIENCE = 10.0  # Real seconds in which no call has ended.


class HandlerThreads:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.running: set[asyncio.Future[None]] = set()  # Each is done when its call ends, or is waited for no more.
        self._loop = loop
        self._alarm: threading.Timer | None = None

    @contextmanager
    def watched(self) -> Iterator[None]:
        run_in_executor, run_in_anyio = self._loop.run_in_executor, AsyncIOBackend.run_sync_in_worker_thread

        def watch_executor(*args: Any, **options: Any) -> asyncio.Future[Any]:
            call, ended = run_in_executor(*args, **options), self._begin()
            call.add_done_callback(lambda _: self._end(ended))
            return call

        async def watch_anyio(*args: Any, **options: Any) -> Any:
            ended = self._begin()
            try:
                return await run_in_anyio(*args, **options)
            finally:
                self._end(ended)

        with (
            mock.patch.object(self._loop, "run_in_executor", watch_executor),
            mock.patch.object(AsyncIOBackend, "run_sync_in_worker_thread", staticmethod(watch_anyio)),
        ):
            try:
                yield
            finally:
                self.running.clear()
                self._set_alarm()

    def _begin(self) -> asyncio.Future[None] | None:
        if SCOPE.get() is None or asyncio.get_running_loop() is not self._loop:
            return None
        ended = self._loop.create_future()
        self.running.add(ended)
        if len(self.running) == 1:
            self._set_alarm()
        return ended

    def _end(self, ended: asyncio.Future[None] | None) -> None:
        if ended is not None and ended in self.running:
            self.running.remove(ended)
            ended.set_result(None)
            self._set_alarm()

    def _set_alarm(self) -> None:
        if self._alarm:
            self._alarm.cancel()
        if self.running:
            self._alarm = threading.Timer(_PATIENCE, self._loop.call_soon_threadsafe, [self._give_up])
            self._alarm.daemon = True
            self._alarm.start()

    def _give_up(self) -> None:
        log.warning(
            "A handler has waited %g s for a thread, so the harness goes on without it, and its timeout may run out. "
            'To hold a call up, await an asyncio.Event. To wait for a slow thread, pass clock="real".',
            _PATIENCE,
        )
        while self.running:
            self.running.pop().set_result(None)

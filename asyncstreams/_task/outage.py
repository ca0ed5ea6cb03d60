"""Whether the broker is answering, for the status and the log."""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable
from typing import TypeVar

from asyncstreams._broker.protocol import Unavailable

T = TypeVar("T")
log = logging.getLogger("asyncstreams")


class Outage:
    def __init__(self) -> None:
        self.waiting: dict[object, tuple[float, str]] = {}  # For each request that is failing: since when, and why.
        self._logged = -math.inf

    async def outlast(self, request: Callable[[], Awaitable[T]]) -> T:
        """Repeats a request until the broker is there to answer it."""
        loop = asyncio.get_running_loop()
        began = loop.time()
        delay = 0.05
        try:
            while True:
                try:
                    return await request()
                except Unavailable as error:
                    self.waiting[request] = (began, str(error))
                    if loop.time() > self._logged + 10:
                        self._logged = loop.time()
                        log.warning("Waiting for the broker: %s", error)
                await asyncio.sleep(delay)
                delay = min(2 * delay, 1)
        finally:
            self.waiting.pop(request, None)

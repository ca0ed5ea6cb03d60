"""Lets the many tasks of a worker share one request."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable, Iterable
from typing import Generic, TypeVar

from asyncstreams._broker.kafka.calls import Tasks

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")

_OVERLAP_AFTER = 0.05


class Coalescer(Generic[K, T]):
    """Calls `work` with the keys of all who asked while its last call was young.

    An answer always comes from a call that began after the question, so it is as fresh as a request of one's own.
    """

    def __init__(self, work: Callable[[set[K]], Awaitable[T]], tasks: Tasks) -> None:
        self._work = work
        self._tasks = tasks
        self._keys: set[K] = set()
        self._next: asyncio.Task[T] | None = None
        self._last: asyncio.Task[T] | None = None

    async def ask(self, keys: Iterable[K]) -> T:
        self._keys.update(keys)
        self._next = self._next or self._tasks.start(self._call())
        return await asyncio.shield(self._next)

    async def _call(self) -> T:
        if self._last is not None and not self._last.done():
            await asyncio.wait([self._last], timeout=_OVERLAP_AFTER)
        keys, self._keys = self._keys, set()
        self._last, self._next = self._next, None
        return await self._work(keys)

"""Reads one partition outside the group."""

import asyncio
from bisect import bisect_left
from collections.abc import AsyncGenerator, Callable

from aiokafka import TopicPartition

from asyncstreams._broker.kafka.calls import call
from asyncstreams._broker.kafka.faults import translate
from asyncstreams._broker.kafka.fetching import Fetching
from asyncstreams._broker.protocol import Fetched, OutOfRange, Partition, Unavailable

_LIMIT = 5000


class Reader:
    def __init__(self, fetching: Fetching, partition: Partition, budget: Callable[[], int]) -> None:
        self._fetching = fetching
        self._partition = partition
        self._budget = budget
        self._wake = asyncio.Event()
        self.closed = False

    async def read(self, start: int, end: int | None) -> AsyncGenerator[Fetched, None]:
        await call(self._start(start), f"read {self._partition}", None)
        while True:
            for fetched in await self._next():
                if fetched.out_of_range and (end is None or fetched.position < end):
                    raise OutOfRange(f"{self._partition} does not hold offset {fetched.position}.")
                if end is not None and fetched.position >= end:
                    count = bisect_left(fetched.records, end, key=lambda record: record.offset)
                    yield Fetched(self._partition, fetched.records[:count], end, fetched.end)
                    return
                yield fetched

    async def close(self) -> None:
        self.closed = True
        self._wake.set()
        await self._fetching.close()

    async def _start(self, offset: int) -> None:
        await self._fetching.start(self._budget, self._wake)
        tp = TopicPartition(*self._partition)
        self._fetching.made.assign([tp])
        await self._fetching.link.client._maybe_wait_metadata()
        self._fetching.made.seek(tp, offset)

    async def _next(self) -> list[Fetched]:
        prefetcher = self._fetching.prefetcher
        await asyncio.sleep(0)
        while not (self.closed or prefetcher.failure or prefetcher.has_news()):
            self._wake.clear()
            await self._wake.wait()
        if self.closed:
            raise Unavailable(f"Cannot read {self._partition}: the client was closed.")
        try:
            if prefetcher.failure:
                raise prefetcher.failure
            return await prefetcher.take(_LIMIT)
        except Exception as error:
            raise translate(error, f"read {self._partition}", "Read") from error.__cause__

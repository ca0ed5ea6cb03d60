"""Reads partitions outside the group.

Each read has a consumer from the user's factory, which costs no connection and no request. Its fetches are shared with
every other read at the same isolation level, and all reads share one byte budget.
"""

import asyncio
import contextlib
from bisect import bisect_left
from collections.abc import AsyncGenerator, Callable

from aiokafka import TopicPartition

from asyncstreams._broker.kafka.calls import Backoff, call, spawn
from asyncstreams._broker.kafka.faults import translate
from asyncstreams._broker.kafka.fetcher import Fetcher, Options
from asyncstreams._broker.kafka.fetching import Fetching
from asyncstreams._broker.kafka.link import Session
from asyncstreams._broker.protocol import Fetched, OutOfRange, Partition, Unavailable

_LIMIT = 5000
_PAUSE_AFTER = 1.0  # A caller who stays away this long no longer keeps the others from the budget.


class Readers:
    def __init__(self, make: Callable[[bool], Fetching], budget: int) -> None:
        self._make = make
        self._budget = budget
        self._readers: set[_Reader] = set()
        self._fetchers: dict[tuple[Session, Options], Fetcher] = {}
        self._closed = False

    async def read(
        self, partition: Partition, start: int, end: int | None, committed: bool
    ) -> AsyncGenerator[Fetched, None]:
        if start < 0:
            raise OutOfRange(f"{partition} does not hold offset {start}.")
        backoff = Backoff()
        while end is None or start < end:
            self._require_open()
            fetching = self._make(committed)
            reader = _Reader(fetching, partition, self._fetcher)
            self._readers.add(reader)
            try:
                async with contextlib.aclosing(reader.read(start, end)) as reading:
                    async for fetched in reading:
                        start = fetched.position
                        yield fetched
            except Unavailable as error:
                self._require_open()
                fetching.link.holdups.warn(partition.topic, f"{error} Trying again.")
                await backoff.wait()
            finally:
                await asyncio.shield(spawn(self._dismiss(reader)))

    async def close(self) -> None:
        self._closed = True
        await asyncio.gather(*map(self._dismiss, list(self._readers)))

    async def _dismiss(self, reader: "_Reader") -> None:
        self._readers.discard(reader)
        await reader.close()
        used = {each.fetcher for each in self._readers}
        for key, fetcher in list(self._fetchers.items()):
            if fetcher not in used:
                del self._fetchers[key]
                fetcher.close()

    def _fetcher(self, session: Session, options: Options) -> Fetcher:
        if (session, options) not in self._fetchers:
            self._fetchers[session, options] = Fetcher(session, options, self._share, name=options)
        return self._fetchers[session, options]

    def _share(self) -> int:
        return self._budget // max(1, len(self._fetchers))

    def _require_open(self) -> None:
        if self._closed:
            raise Unavailable("The connection to Kafka is closed.")


class _Reader:
    def __init__(self, fetching: Fetching, partition: Partition, find: Callable[[Session, Options], Fetcher]) -> None:
        self.fetcher: Fetcher | None = None
        self._fetching = fetching
        self._partition = partition
        self._find = find
        self._wake = asyncio.Event()
        self._closed = False
        self._paused = False

    async def read(self, start: int, end: int | None) -> AsyncGenerator[Fetched, None]:
        await call(self._start(start, end), f"read {self._partition}", None)
        while True:
            for fetched in await self._next():
                if fetched.out_of_range and (end is None or fetched.position < end):
                    raise OutOfRange(f"{self._partition} does not hold offset {fetched.position}.")
                if end is not None and fetched.position >= end:
                    count = bisect_left(fetched.records, end, key=lambda record: record.offset)
                    self._fetching.prefetcher.forget()
                    yield Fetched(self._partition, fetched.records[:count], end, fetched.end)
                    return
                pausing = asyncio.get_running_loop().call_later(_PAUSE_AFTER, self._pause)
                try:
                    yield fetched
                finally:
                    pausing.cancel()

    async def close(self) -> None:
        self._closed = True
        self._wake.set()
        await self._fetching.close()

    async def _start(self, offset: int, end: int | None) -> None:
        await self._fetching.start(self._join, self._wake)
        tp = TopicPartition(*self._partition)
        self._fetching.prefetcher.stop = end
        link = self._fetching.link
        if tp.topic in link.cluster.partitions:  # Or else `assign` asks for it.
            link.client._topics.add(tp.topic)
        self._fetching.made.assign([tp])
        self._fetching.made.seek(tp, offset)

    def _join(self, session: Session, options: Options) -> Fetcher:
        if self._closed:
            raise Unavailable(f"Cannot read {self._partition}: the client was closed.")
        self.fetcher = self._find(session, options)
        return self.fetcher

    def _pause(self) -> None:
        self._paused = True
        self._fetching.made.pause(TopicPartition(*self._partition))

    async def _next(self) -> list[Fetched]:
        prefetcher = self._fetching.prefetcher
        if self._paused:
            self._paused = False
            self._fetching.made.resume(TopicPartition(*self._partition))
            prefetcher.resumed(self._partition)
        await asyncio.sleep(0)
        while not (self._closed or prefetcher.failure or prefetcher.has_news()):
            self._wake.clear()
            await self._wake.wait()
        if self._closed:
            raise Unavailable(f"Cannot read {self._partition}: the client was closed.")
        try:
            if prefetcher.failure:
                raise prefetcher.failure
            return await prefetcher.take(_LIMIT)
        except Exception as error:
            raise translate(error, f"read {self._partition}", "Read") from error.__cause__

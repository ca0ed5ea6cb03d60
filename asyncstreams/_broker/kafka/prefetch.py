"""Delivers what was fetched for one aiokafka consumer, in place of its own fetcher and behind its public methods.

aiokafka's fetcher drops a paused partition's bytes, holds up a whole node for one unread partition, bounds memory
only per partition, and spends more on each record than the rest of the engine. This one keeps a `Feed` per partition,
which a `Fetcher` fills.
"""

import asyncio
import time
from collections.abc import Collection
from typing import Any

from aiokafka import ConsumerRecord, TopicPartition

from asyncstreams._broker.kafka.batches import Inflater, TooLarge
from asyncstreams._broker.kafka.faults import describe
from asyncstreams._broker.kafka.feed import Feed
from asyncstreams._broker.kafka.fetcher import Fetcher
from asyncstreams._broker.protocol import Fetched, Incoming, Partition, Refused

_IN_TOUCH = 3.0


class Prefetcher:
    def __init__(self, made: Any, consumer: Any, fetcher: Fetcher, inflater: Inflater, wake: asyncio.Event) -> None:
        """Installs itself in the started `consumer`, which `made` is or wraps. `wake` is set when there is news."""
        self._original = consumer._fetcher
        self._original._fetch_task.cancel()
        consumer._fetcher = self
        self.failure: BaseException | None = None
        self.stop: int | None = None  # Nothing is fetched from this offset on.
        self._made = made
        self._subscriptions = consumer._subscription
        self._key_deserializer = consumer._key_deserializer
        self._value_deserializer = consumer._value_deserializer
        self._fetcher = fetcher
        self._inflater = inflater
        self._wake = wake
        self._bare = _is_stock(made.getmany) and not (self._key_deserializer or self._value_deserializer)
        self._feeds: dict[Partition, Feed] = {}
        self._news: dict[Partition, Feed] = {}  # Those with something to report, longest waiting first.
        self._taken: list[tuple[Feed, int]] = []  # What the current `getmany` has read, and from which position.
        self._limit = 1

    def __getattr__(self, name: str) -> Any:
        """A user's subclass may ask the consumer for offsets, which aiokafka's fetcher still looks up."""
        return getattr(self._original, name)

    def has_news(self) -> bool:
        return any(not feed.state.paused for feed in self._news.values())

    def in_touch(self, partition: Partition) -> bool:
        feed = self._feeds.get(partition)
        patience = _IN_TOUCH + self._fetcher.options.fetch_max_wait_ms / 1000
        return feed is not None and time.monotonic() - feed.answered < patience

    def resumed(self, partition: Partition) -> None:
        if partition in self._news:
            self._wake.set()
        if (feed := self._feeds.get(partition)) and not feed.held:
            self._fetcher.replan.set()

    def forget(self, kept: Collection[Partition] = ()) -> None:
        """Makes every other partition silent until its next seek."""
        for partition in [partition for partition in self._feeds if partition not in kept]:
            self._fetcher.remove(self._feeds.pop(partition))
            self._news.pop(partition, None)

    async def take(self, limit: int) -> list[Fetched]:
        """Up to `limit` records of each partition. It suspends only if a user's `getmany` does."""
        self._limit, self._taken = limit, []
        delivered = await self._made.getmany(timeout_ms=0)
        fetched = []
        for feed, start in self._taken:
            partition = feed.partition
            if self._feeds.get(partition) is not feed:
                continue
            if feed.state.paused:
                self.seek_to(TopicPartition(*partition), start)
                continue
            lost = feed.out_of_range and not feed.held
            records = delivered.get(partition, ())
            fetched.append(Fetched(partition, records, feed.position, max(feed.end, feed.position), lost))
        return fetched

    # What aiokafka's consumer calls.

    def seek_to(self, tp: Any, offset: int) -> None:
        self._subscriptions.seek(tp, offset)
        partition = Partition(*tp)
        if partition in self._feeds:
            self._fetcher.remove(self._feeds[partition])
        feed = self._feeds[partition] = Feed(partition, offset, self._subscriptions._assigned_state(tp), self._inflater)
        if self.stop is not None:
            feed.stop = self.stop
        self._news.pop(partition, None)
        self._fetcher.add(feed, self._announce)

    async def fetched_records(
        self, partitions: Collection[Any], timeout: float = 0, max_records: int | None = None
    ) -> dict[Any, list[Any]]:
        delivered = {}
        allowed = max_records or self._limit * len(self._news)
        allowance = self._fetcher.allowance
        for partition, feed in list(self._news.items()):
            if allowed and not feed.state.paused and (not partitions or partition in partitions):
                records = self._read(feed, min(self._limit, allowed), allowance)
                allowed -= len(records)
                if records:
                    delivered[TopicPartition(*partition)] = (
                        records if self._bare else self._for_users(partition, records)
                    )
        return delivered

    async def close(self) -> None:
        self.forget()

    # Delivering.

    def _read(self, feed: Feed, limit: int, allowance: int) -> list[Incoming]:
        held = feed.held
        self._taken.append((feed, feed.position))
        try:
            records = feed.take(limit, allowance)
        except TooLarge:
            raise Refused(
                f"The batch at offset {feed.position} of {feed.partition} inflates to more than "
                f"{self._inflater.limit:,} bytes. Raise buffer_bytes above its size, and have its producer write "
                "smaller batches."
            ) from None
        except Exception as error:
            where = f"{feed.partition} after offset {feed.position}"
            raise Refused(f"Cannot decode a batch in {where}: {describe(error)}.") from error
        self._fetcher.was_read(feed)
        feed.state.consumed_to(feed.position)
        del self._news[feed.partition]
        if feed.held:
            self._news[feed.partition] = feed
        if feed.held < held and feed.tailed_at != feed.fetch_offset:
            self._fetcher.replan.set()
        return records

    def _for_users(self, partition: Partition, records: list[Any]) -> list[Any]:
        """The records as aiokafka documents them, for a user's code to see."""
        read_key, read_value = self._key_deserializer, self._value_deserializer
        return [
            ConsumerRecord(
                *partition,
                record.offset,
                record.timestamp,
                record.timestamp_type,
                read_key(record.key) if read_key else record.key,
                read_value(record.value) if read_value else record.value,
                record.checksum,
                -1 if record.key is None else len(record.key),
                -1 if record.value is None else len(record.value),
                tuple(record.headers),
            )
            for record in records
        ]

    def _announce(self, feed: Feed) -> None:
        if feed.failure:
            self.failure = self.failure or feed.failure
            self._wake.set()
            return
        self._news[feed.partition] = feed
        if not feed.state.paused:
            self._wake.set()


def _is_stock(getmany: Any) -> bool:
    code = getattr(getmany, "__code__", None)
    return code is not None and code.co_qualname == "AIOKafkaConsumer.getmany" and not hasattr(getmany, "__wrapped__")

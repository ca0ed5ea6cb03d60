"""Fetches for one aiokafka consumer, in place of its own fetcher and behind its public methods.

aiokafka's fetcher drops a paused partition's bytes, holds up a whole node for one unread partition, bounds memory
only per partition, and spends more on each record than the rest of the engine. This one keeps a `Feed` per partition.

A node answers one request per connection at a time, so a long poll on quiet partitions would delay a busy one.
Each node therefore gets two connections. The tail waits on the partitions that are caught up. The quick one serves
all others and barely waits; that includes a partition that has just caught up, until the next tail takes it in.

Partitions with a backlog share three quarters of the byte budget equally, paused or not. The broker returns whole
batches, so producers' large batches can overrun those shares. Only then do paused partitions lose what they hold,
and the last quarter is always there for those that are being read.
"""

import asyncio
import contextlib
import time
from collections import defaultdict
from collections.abc import Callable, Collection
from itertools import groupby
from typing import Any

from aiokafka import ConsumerRecord, TopicPartition, errors
from aiokafka.consumer.fetcher import READ_COMMITTED, Fetcher

from asyncstreams._broker.kafka.batches import Inflater, TooLarge
from asyncstreams._broker.kafka.calls import end, spawn
from asyncstreams._broker.kafka.faults import describe, translate
from asyncstreams._broker.kafka.feed import Feed
from asyncstreams._broker.kafka.link import Link
from asyncstreams._broker.kafka.wire import Answer, Fetch
from asyncstreams._broker.protocol import Fetched, Incoming, Partition, Refused

_TAIL, _QUICK = "tail", "quick"
_QUICK_WAIT_MS = 5
_IN_TOUCH = 3.0
_INHERITED = (
    "key_deserializer",
    "value_deserializer",
    "fetch_min_bytes",
    "fetch_max_bytes",
    "fetch_max_wait_ms",
    "max_partition_fetch_bytes",
    "check_crcs",
)


class Prefetcher(Fetcher):  # type: ignore[misc]
    def __init__(
        self, made: Any, consumer: Any, link: Link, budget: Callable[[], int], inflater: Inflater, wake: asyncio.Event
    ) -> None:
        """Installs itself in the started `consumer`, which `made` is or wraps. `wake` is set when there is news."""
        original = consumer._fetcher
        original._fetch_task.cancel()
        inherited = {name: getattr(original, f"_{name}") for name in _INHERITED}
        super().__init__(link.client, consumer._subscription, isolation_level=consumer._isolation_level, **inherited)
        consumer._fetcher = self
        self.failure: BaseException | None = None
        self._made = made
        self._link = link
        self._budget = budget
        self._inflater = inflater
        self._inflated: dict[Feed, None] = {}  # Those that hold an inflated batch, last read last.
        self._wake = wake
        self._bare = _is_stock(made.getmany) and not (self._key_deserializer or self._value_deserializer)
        self._feeds: dict[Partition, Feed] = {}
        self._news: dict[Partition, Feed] = {}  # Those with something to report, longest waiting first.
        self._taken: list[tuple[Feed, int]] = []  # What the current `getmany` has read, and from which position.
        self._limit = 1
        self._requests: dict[tuple[int, str], asyncio.Task[None]] = {}
        self._reserved = 0  # Bytes that quick requests in flight may bring.
        self._replan = asyncio.Event()

    def has_news(self) -> bool:
        return any(not feed.state.paused for feed in self._news.values())

    def in_touch(self, partition: Partition) -> bool:
        feed = self._feeds.get(partition)
        return feed is not None and time.monotonic() - feed.answered < _IN_TOUCH + self._fetch_max_wait_ms / 1000

    def resumed(self, partition: Partition) -> None:
        if partition in self._news:
            self._wake.set()
        if (feed := self._feeds.get(partition)) and not feed.held:
            self._replan.set()

    def forget(self) -> None:
        """Makes every partition silent until its next seek."""
        self._feeds.clear()
        self._news.clear()
        self._inflated.clear()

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
        self._feeds[partition] = Feed(partition, offset, self._subscriptions._assigned_state(tp), self._inflater)
        self._news.pop(partition, None)
        self._replan.set()

    async def fetched_records(
        self, partitions: Collection[Any], timeout: float = 0, max_records: int | None = None
    ) -> dict[Any, list[Any]]:
        delivered = {}
        allowed = max_records or self._limit * len(self._news)
        allowance = max(1, min(self._budget() * 3 // 4 // (len(self._news) or 1), 2 * self._max_partition_fetch_bytes))
        for partition, feed in list(self._news.items()):
            if allowed and not feed.state.paused and (not partitions or partition in partitions):
                records = self._read(feed, min(self._limit, allowed), allowance)
                allowed -= len(records)
                if records:
                    delivered[TopicPartition(*partition)] = records if self._bare else self._dressed(partition, records)
        return delivered

    async def close(self) -> None:
        self._closed = True
        self.forget()
        await end(self._fetch_task, *self._requests.values())

    async def _fetch_requests_routine(self) -> None:
        try:
            while True:
                self._replan.clear()
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(self._plan()):
                        await self._replan.wait()
        except Exception as error:
            self._fail(error)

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
        self._bound_inflated(feed)
        feed.state.consumed_to(feed.position)
        del self._news[feed.partition]
        if feed.held:
            self._news[feed.partition] = feed
        if feed.held < held and feed.tailed_at != feed.fetch_offset:
            self._replan.set()
        return records

    def _bound_inflated(self, feed: Feed) -> None:
        self._inflated.pop(feed, None)
        if feed.inflated:
            excess = feed.inflated + sum(other.inflated for other in self._inflated) - 2 * self._budget()
            while excess > 0 and self._inflated:
                oldest = next(iter(self._inflated))
                excess -= oldest.inflated
                oldest.deflate()
                del self._inflated[oldest]
            self._inflated[feed] = None

    def _dressed(self, partition: Partition, records: list[Any]) -> list[Any]:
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

    def _fail(self, error: BaseException) -> None:
        self.failure = self.failure or error
        self.forget()
        self._wake.set()

    # Fetching.

    def _plan(self) -> float:
        """Sends the requests that are due, and returns how long the next plan can wait."""
        budget = self._budget()
        shared = budget * 3 // 4
        feeds = self._feeds.values()
        parked = _evict_beyond(shared, [feed for feed in feeds if feed.held and feed.state.paused])
        room = max(budget - parked, budget - shared) - (sum(feed.held for feed in feeds) - parked)
        share = shared // (sum(not feed.caught_up for feed in feeds) or 1)
        share = max(1, min(share, 2 * self._max_partition_fetch_bytes))
        hungry = [
            feed
            for feed in feeds
            if 2 * feed.held < share
            and not feed.out_of_range
            and not (feed.state.paused and (feed.evicted or parked >= shared))
        ]
        by_node, delay = self._by_leader(hungry)
        for node, wanting in by_node.items():
            if (node, _TAIL) not in self._requests and (quiet := [feed for feed in wanting if feed.caught_up]):
                self._request(node, _TAIL, quiet, share, budget // 8)
            others = [feed for feed in wanting if feed.tailed_at != feed.fetch_offset]
            if others and (node, _QUICK) not in self._requests and room > self._reserved:
                self._request(node, _QUICK, others, share, min(room - self._reserved, budget // (1 + len(by_node))))
        return delay

    def _by_leader(self, feeds: list[Feed]) -> tuple[dict[int, list[Feed]], float]:
        cluster = self._client.cluster
        now, delay = time.monotonic(), 0.25
        by_node = defaultdict(list)
        for feed in feeds:
            topic, number = feed.partition
            known = cluster._partitions.get(topic, {}).get(number)
            if feed.retry_at <= now and (known is None or known.leader < 0):
                denied = topic in cluster.unauthorized_topics
                self._setback(feed, errors.TopicAuthorizationFailedError if denied else errors.LeaderNotAvailableError)
                if self.failure:
                    return {}, delay
            if feed.retry_at > now:
                delay = min(delay, feed.retry_at - now)
            else:
                by_node[known.leader].append(feed)
        return by_node, delay

    def _request(self, node: int, lane: str, feeds: list[Feed], share: int, size: int) -> None:
        # The broker fills its answer in the order asked, so those served longest ago go first.
        feeds.sort(key=lambda feed: feed.served)
        largest = self._max_partition_fetch_bytes
        topics = [
            (topic, [(f.partition[1], f.fetch_offset, max(min(share - f.held, largest), f.batch_size)) for f in run])
            for topic, run in groupby(feeds, lambda feed: feed.partition[0])
        ]
        size = max(1, min(size, self._fetch_max_bytes))
        if lane == _TAIL:
            request = Fetch(self._fetch_max_wait_ms, self._fetch_min_bytes, size, self._isolation_level, topics)
            for feed in feeds:
                feed.tailed_at = feed.fetch_offset
        else:
            request = Fetch(_QUICK_WAIT_MS, 1, size, self._isolation_level, topics)
            self._reserved += size
        asked = {feed.partition: (feed, feed.fetch_offset) for feed in feeds}
        self._requests[node, lane] = spawn(self._fetch(node, lane, request, asked, size))

    async def _fetch(self, node: int, lane: str, request: Any, asked: dict[Any, tuple[Feed, int]], size: int) -> None:
        try:
            response = await self._link.send(node, request, group=lane)
            if not response.partitions:  # The broker throttles this client, or turned the whole request down.
                await asyncio.sleep(min(max(response.throttle_ms / 1000, 0.05), 1))
            now = time.monotonic()
            for answer in response.partitions:
                feed, offset = asked[answer[0]]
                if self._feeds.get(feed.partition) is feed and feed.fetch_offset == offset:
                    self._accept(feed, answer, now)
        except (errors.NodeNotReadyError, errors.CorrelationIdError):
            await asyncio.sleep(0.01)
        except NotImplementedError:
            self._fail(Refused("Cannot read from this broker: Kafka 2.4 or later is needed."))
        except Exception as error:
            self._fail(error)
        finally:
            del self._requests[node, lane]
            if lane == _TAIL:
                for feed, _ in asked.values():
                    feed.tailed_at = -1
            else:
                self._reserved -= size
            self._replan.set()

    def _accept(self, feed: Feed, answer: Answer, now: float) -> None:
        _, code, high_watermark, stable, aborted, data = answer
        if code:
            self._setback(feed, errors.for_code(code))
            return
        committed = self._isolation_level == READ_COMMITTED
        known_end, feed.end = feed.end, max(feed.end, stable if committed else high_watermark)
        feed.answered, feed.failures = now, 0
        feed.state.highwater, feed.state.lso = high_watermark, stable
        if data:
            try:
                feed.add(data, aborted if committed else None, self._check_crcs)
            except errors.KafkaError as error:
                self._fail(translate(error, f"read {feed.partition} from offset {feed.fetch_offset}"))
                return
            feed.served, feed.evicted = now, False
        if feed.held or feed.end != known_end:
            self._announce(feed)

    def _announce(self, feed: Feed) -> None:
        self._news[feed.partition] = feed
        if not feed.state.paused:
            self._wake.set()

    def _setback(self, feed: Feed, kind: Any) -> None:
        if kind is errors.OffsetOutOfRangeError:
            if not feed.out_of_range:  # Both lanes may bring this answer.
                feed.out_of_range = True
                self._announce(feed)
            return
        error = translate(kind(feed.partition.topic), f"read {feed.partition}", "Read")
        if isinstance(error, Refused):
            self._fail(error)
            return
        feed.failures += 1
        feed.retry_at = time.monotonic() + min(0.005 * 2 ** min(feed.failures, 10), 0.5)
        if feed.failures > 20:
            self._link.warnings.warn(feed.partition.topic, f"{error} Trying again.")
        self._client.force_metadata_update()


def _evict_beyond(allowed: int, paused: list[Feed]) -> int:
    """Returns the bytes that the paused feeds still hold. One is always spared, however small the budget."""
    held = sum(feed.held for feed in paused)
    if held > allowed:
        paused.sort(key=lambda feed: feed.held)
        while held > allowed and len(paused) > 1:
            held -= paused[-1].held
            paused.pop().evict()
    return held


def _is_stock(getmany: Any) -> bool:
    code = getattr(getmany, "__code__", None)
    return code is not None and code.co_qualname == "AIOKafkaConsumer.getmany" and not hasattr(getmany, "__wrapped__")

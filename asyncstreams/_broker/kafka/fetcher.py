"""Keeps feeds filled within one byte budget: those of the group's consumer, or those of all readers.

A node answers one request per connection at a time, so a long poll on quiet partitions would delay a busy one.
Each node therefore gets two connections. The tail waits on the partitions that are caught up. The quick one serves
all others and barely waits; that includes a partition that has just caught up, until the next tail takes it in.

Partitions with a backlog share three quarters of the byte budget equally, paused or not. The broker returns whole
batches, so producers' large batches can overrun those shares. Only then do paused partitions lose what they hold,
and the last quarter is always there for those that are being read. Inflated batches have twice the budget.
"""

import asyncio
import contextlib
import time
from collections import defaultdict
from collections.abc import Callable, Hashable
from itertools import groupby
from typing import Any, NamedTuple

from aiokafka import errors
from aiokafka.consumer.fetcher import READ_COMMITTED

from asyncstreams._broker.kafka import codes
from asyncstreams._broker.kafka.calls import Tasks
from asyncstreams._broker.kafka.faults import translate
from asyncstreams._broker.kafka.feed import Feed
from asyncstreams._broker.kafka.link import Session
from asyncstreams._broker.kafka.wire import Fetch, FetchAnswer
from asyncstreams._broker.protocol import Partition, Refused

_TAIL, _QUICK = "tail", "quick"
_QUICK_WAIT_MS = 5
_MAX_ALLOWANCE = 2 << 20


class Options(NamedTuple):
    """As aiokafka's fetcher has them."""

    isolation_level: int
    fetch_min_bytes: int
    fetch_max_bytes: int
    fetch_max_wait_ms: int
    max_partition_fetch_bytes: int
    check_crcs: bool


class _Asked(NamedTuple):
    """Readers of one partition share an answer if they are at the same offset."""

    offset: int
    feeds: list[Feed]


class Fetcher:
    def __init__(self, session: Session, options: Options, budget: Callable[[], int], name: Hashable) -> None:
        """Its connections are kept under `name`, for the next fetcher of that name unless it `disconnect`s."""
        self.options = options
        self.feeds: dict[Feed, Callable[[Feed], None]] = {}  # With whom to tell of each one's news or failure.
        self.replan = asyncio.Event()
        self._pool = session.pool
        self._cluster = session.cluster
        self._budget = budget
        self._name = name
        self._busy: set[tuple[int, str]] = set()
        self._reserved = 0  # Bytes that quick requests in flight may bring.
        self._inflated: dict[Feed, None] = {}  # Those that hold an inflated batch, last read last.
        self._sharing = 1  # How many feeds had anything to deliver at the last plan.
        self._tasks = Tasks()
        self._tasks.start(self._keep_planning())

    @property
    def allowance(self) -> int:
        """The inflated bytes that one feed may deliver at a time."""
        return max(1, min(self._budget() * 3 // 4 // self._sharing, _MAX_ALLOWANCE))

    def add(self, feed: Feed, tell: Callable[[Feed], None]) -> None:
        self.feeds[feed] = tell
        self.replan.set()

    def remove(self, feed: Feed) -> None:
        self.feeds.pop(feed, None)
        self._inflated.pop(feed, None)
        feed.evict()

    def was_read(self, feed: Feed) -> None:
        self._inflated.pop(feed, None)
        if feed.inflated:
            excess = feed.inflated + sum(other.inflated for other in self._inflated) - 2 * self._budget()
            while excess > 0 and self._inflated:
                oldest = next(iter(self._inflated))
                excess -= oldest.inflated
                oldest.deflate()
                del self._inflated[oldest]
            self._inflated[feed] = None

    def close(self) -> None:
        self._tasks.cancel()

    def disconnect(self) -> None:
        for lane in (_TAIL, _QUICK):
            self._pool.close((self._name, lane))

    async def _keep_planning(self) -> None:
        while True:
            self.replan.clear()
            try:
                delay = self._plan()
            except Exception as error:
                self._fail(list(self.feeds), error)
                delay = None
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(delay):
                    await self.replan.wait()

    def _fail(self, feeds: list[Feed], error: BaseException) -> None:
        for feed in feeds:
            if tell := self.feeds.pop(feed, None):
                feed.failure = error
                tell(feed)

    def _plan(self) -> float:
        """Sends the requests that are due, and returns how long the next plan can wait."""
        budget, feeds = self._budget(), self.feeds
        shared = budget * 3 // 4
        paused_bytes = _evict_beyond(shared, [feed for feed in feeds if feed.held and feed.state.paused])
        room = max(budget - paused_bytes, budget - shared) - (sum(feed.held for feed in feeds) - paused_bytes)
        behind = [feed for feed in feeds if not feed.caught_up]
        self._sharing = len(behind) + sum(feed.caught_up for feed in feeds if feed.held) or 1
        share = max(1, min(shared // (len(behind) or 1), 2 * self.options.max_partition_fetch_bytes))
        hungry = [
            feed
            for feed in feeds
            if 2 * feed.held < share
            and feed.fetch_offset < feed.stop
            and not feed.out_of_range
            and not (feed.state.paused and (feed.evicted or paused_bytes >= shared))
        ]
        by_node, delay = self._by_leader(hungry)
        for node, wanting in by_node.items():
            if (node, _TAIL) not in self._busy and (quiet := [feed for feed in wanting if feed.caught_up]):
                self._request(node, _TAIL, quiet, share, budget // 8)
            others = [feed for feed in wanting if feed.tailed_at != feed.fetch_offset]
            if others and (node, _QUICK) not in self._busy and room > self._reserved:
                self._request(node, _QUICK, others, share, min(room - self._reserved, budget // (1 + len(by_node))))
        return delay

    def _by_leader(self, feeds: list[Feed]) -> tuple[dict[int, list[Feed]], float]:
        now, delay = time.monotonic(), 0.25
        by_node = defaultdict(list)
        for feed in feeds:
            if feed.retry_at <= now:
                try:
                    node, feed.epoch, _, _ = self._cluster.leadership(*feed.partition)
                except errors.KafkaError as error:
                    self._setback(feed, error.errno)
                else:
                    by_node[node].append(feed)
                    continue
            delay = min(delay, max(feed.retry_at - now, 0.001))
        return by_node, delay

    def _request(self, node: int, lane: str, feeds: list[Feed], share: int, size: int) -> None:
        options = self.options
        # The broker fills its answer in the order asked, so those served longest ago go first.
        feeds.sort(key=lambda feed: feed.served)
        asked: dict[Partition, _Asked] = {}
        for feed in feeds:
            entry = asked.setdefault(feed.partition, _Asked(feed.fetch_offset, []))
            if entry.offset == feed.fetch_offset:
                entry.feeds.append(feed)
                if lane == _TAIL:
                    feed.tailed_at = feed.fetch_offset
        firsts = [entry.feeds[0] for entry in asked.values()]
        runs = groupby(firsts, lambda feed: feed.partition.topic)
        topics = [(topic, [self._wanted(feed, share) for feed in run]) for topic, run in runs]
        size = max(1, min(size, options.fetch_max_bytes))
        if lane == _TAIL:
            request = Fetch(options.fetch_max_wait_ms, options.fetch_min_bytes, size, options.isolation_level, topics)
        else:
            request = Fetch(_QUICK_WAIT_MS, 1, size, options.isolation_level, topics)
            self._reserved += size
        self._busy.add((node, lane))
        self._tasks.start(self._fetch(node, lane, request, asked, size))

    def _wanted(self, feed: Feed, share: int) -> tuple[int, int, int, int]:
        size = min(share - feed.held, self.options.max_partition_fetch_bytes)
        return feed.partition.number, feed.epoch, feed.fetch_offset, max(size, feed.batch_size)

    async def _fetch(self, node: int, lane: str, request: Fetch, asked: dict[Any, _Asked], size: int) -> None:
        feeds = [feed for entry in asked.values() for feed in entry.feeds]
        try:
            response = await self._pool.send(node, request, (self._name, lane))
            if not response.partitions and not response.throttle_time_ms:  # The whole request was turned down.
                await asyncio.sleep(0.05)
            now = time.monotonic()
            for answer in response.partitions:
                offset, askers = asked[answer[0]]
                for feed in askers:
                    if feed.fetch_offset == offset and feed in self.feeds:
                        self._accept(feed, answer, now)
        except errors.NodeNotReadyError:
            await asyncio.sleep(0.05)
        except Exception as error:
            self._fail(feeds, error)
        finally:
            self._busy.remove((node, lane))
            if lane == _TAIL:
                for feed in feeds:
                    feed.tailed_at = -1
            else:
                self._reserved -= size
            self.replan.set()

    def _accept(self, feed: Feed, answer: FetchAnswer, now: float) -> None:
        (topic, _), code, high_watermark, stable, aborted, data = answer
        topic_id = self._cluster.topics[topic].id
        feed.topic_id = feed.topic_id or topic_id
        if topic_id and topic_id != feed.topic_id:  # It was made again, and these offsets are another log's.
            code = codes.OUT_OF_RANGE
        if code:
            self._setback(feed, code)
            return
        committed = self.options.isolation_level == READ_COMMITTED
        known_end, feed.end = feed.end, max(feed.end, stable if committed else high_watermark)
        if feed.failures:
            self._pool.holdups.clear(feed.partition)
        feed.answered, feed.failures = now, 0
        feed.state.highwater, feed.state.lso = high_watermark, stable
        if data:
            try:
                feed.add(data, aborted if committed else None, self.options.check_crcs)
            except errors.KafkaError as error:
                self._fail([feed], translate(error, f"read {feed.partition} from offset {feed.fetch_offset}"))
                return
            feed.served, feed.evicted = now, False
        if feed.held or feed.end != known_end:
            self.feeds[feed](feed)

    def _setback(self, feed: Feed, code: int) -> None:
        if code == codes.OUT_OF_RANGE:
            if not feed.out_of_range:  # Both lanes may bring this answer.
                feed.out_of_range = True
                self.feeds[feed](feed)
            return
        error = translate(codes.error(code, feed.partition.topic), f"read {feed.partition}", "Read")
        if isinstance(error, Refused):
            self._fail([feed], error)
            return
        feed.failures += 1
        feed.retry_at = time.monotonic() + min(0.005 * 2 ** min(feed.failures, 10), 0.5)
        if code in codes.WRONG_LEADER:
            self._pool.holdups.note_leader(feed.partition, codes.name(code))
        else:
            self._pool.holdups.note("error", feed.partition, f"{error} Trying again.")
        self._cluster.refresh_soon()


def _evict_beyond(allowed: int, paused: list[Feed]) -> int:
    """Returns the bytes that the paused feeds still hold. One is always spared, however small the budget."""
    held = sum(feed.held for feed in paused)
    if held > allowed:
        paused.sort(key=lambda feed: feed.held)
        while held > allowed and len(paused) > 1:
            held -= paused[-1].held
            paused.pop().evict()
    return held

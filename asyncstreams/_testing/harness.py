"""`Harness`, which `asyncstreams.testing` exports."""

import asyncio
import tempfile
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping
from contextlib import ExitStack
from datetime import datetime
from random import Random
from typing import Any, Literal, Self, overload

from typing_extensions import TypeForm, TypeVar

from asyncstreams._api.durations import Duration, epoch_ms, seconds, utc
from asyncstreams._api.errors import UsageError
from asyncstreams._api.record import DeadLetter, GivenHeaders, Record, Windowed, header_pairs
from asyncstreams._api.store import MapStore, Store
from asyncstreams._app import Launch
from asyncstreams._broker.memory import MemoryBroker, MemoryCluster, Stored
from asyncstreams._broker.protocol import Partition
from asyncstreams._calls.resource import Resource
from asyncstreams._codecs import Codec, Pending, codec_for, when_ready
from asyncstreams._config.settings import nearest, one_of, positive
from asyncstreams._control.controls import Controls
from asyncstreams._environment import Environment, wall
from asyncstreams._formats import letters, names
from asyncstreams._formats.partitioner import partition_of
from asyncstreams._graph.stream import GlobalTable, Table, WindowedTable
from asyncstreams._observe.status import Status
from asyncstreams._queries.prefixes import KeyPrefix
from asyncstreams._testing.repeatable import counting_stopwatch, inline
from asyncstreams._testing.threads import HandlerThreads
from asyncstreams._testing.virtual_time import VirtualClock
from asyncstreams._topics.layout import Layout
from asyncstreams._topology import Topology

K = TypeVar("K", default=str)
V = TypeVar("V", default=Any)
_ANY: Any = Any
_LONGEST_END = 86_400  # Seconds that `end` waits for records.


class Harness:
    """Runs a topology inside an `async with` block of a test. Further keywords are settings."""

    def __init__(
        self,
        topology: Topology,
        *,
        resources: Mapping[Resource[Any], Any] | None = None,
        partitions: int = 1,
        start: datetime | int | None = None,
        clock: Literal["virtual", "real"] = "virtual",
        **settings: Any,
    ) -> None:
        if not isinstance(topology, Topology):
            raise UsageError(f"Harness takes a Topology, not {topology!r}. Call a function that returns one.")
        if not isinstance(resources, Mapping | None):
            raise UsageError("resources= maps each resource to what replaces it, as in resources={http: fake}.")
        if "partition" in settings:
            raise UsageError("partition is not a setting. Did you mean partitions?")
        self._virtual = one_of("virtual", "real")(clock, "clock") == "virtual"
        self._partitions = positive(partitions, "partitions")
        self._start = None if start is None else epoch_ms(start)
        self._topology = topology
        self._given = settings
        self._fakes = dict(resources or {})
        for faked in self._fakes:
            if faked not in topology._resources:
                raise UsageError(f"{faked!r} is not one of the topology's resources.")
        self._cluster = MemoryCluster()
        self._stack = ExitStack()
        self._entered = self._open = self._failed = self._ended = False
        self._paused = 0.0

    async def __aenter__(self) -> Self:
        loop = asyncio.get_running_loop()
        with ExitStack() as stack:
            fixed = {
                "state_dir": stack.enter_context(tempfile.TemporaryDirectory()),
                "http": None,
                "create_topics": True,
            }
            alone = {"query_token": None}  # No other worker could ask, so no port is opened.
            self._plan, self._settings = self._topology._compile(fixed | self._given | alone, {})
            self._clock = stack.enter_context(VirtualClock(loop)) if self._virtual else None
            self._threads = HandlerThreads(loop)
            if self._virtual:
                stack.enter_context(self._threads.watched())
            start, began = wall() if self._start is None else self._start, loop.time()
            self._wall: Callable[[], int] = lambda: start + round((loop.time() - began - self._paused) * 1000)
            for entry in self._plan.outside_inputs:
                for topic in entry.topics:
                    self._cluster.create_topic(topic, self._partitions)
            await self._launch_worker()
            self._stack = stack.pop_all()
        self._entered = self._open = True
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._open = False
        with self._stack:
            try:
                if kind is None and not self._failed and self._clock:
                    await self._clock.idle()
                await self._stop()
            except Exception:
                if kind is None and not self._failed:
                    raise

    @property
    def now(self) -> datetime:
        self._require(self._entered)
        return utc(self._wall())

    @property
    def control(self) -> Controls:
        """Like `App.control`. Each call runs until idle."""
        self._require(self._open)
        broker = MemoryBroker(self._cluster, self._settings)
        return Controls(self._plan, self._settings, broker, self._environment, self._obey, patience=0)

    async def send(
        self,
        topic: str,
        value: Any,
        key: Any = None,
        *,
        timestamp: datetime | int | None = None,
        headers: GivenHeaders | None = None,
        partition: int | None = None,
        wait: bool = True,
    ) -> None:
        """Appends a record to a source, and runs until idle. Bytes are sent as they are, whatever the type."""
        self._require(self._open)
        if self._ended:
            raise UsageError("Event time has run out, so the record would be late. Call end() after the last send.")
        key_codec, value_codec = await self._codecs(topic)
        raw_key, raw_value = await _encode(key_codec, key), await _encode(value_codec, value)
        count = self._cluster.topics()[topic]
        if partition is None:
            partition = 0 if raw_key is None else partition_of(raw_key, count)
        elif not 0 <= partition < count:
            raise UsageError(f"{topic} has partitions 0 to {count - 1}, not {partition}. Raise Harness(partitions=).")
        stamp = self._wall() if timestamp is None else epoch_ms(timestamp)
        self._cluster.append(Partition(topic, partition), raw_key, raw_value, stamp, header_pairs(headers or ()))
        if wait:
            await self._settle()

    async def advance(self, duration: Duration = 0) -> None:
        """Lets time pass: sleeps, timeouts, retries, limits and timers all follow. Then runs until idle."""
        self._require(self._open)
        span = seconds(duration, "The time to advance", zero=True)
        if self._clock is None:
            await asyncio.sleep(span)
        else:
            await self._settle()
            self._environment.pace = span / 200
            try:
                await self._clock.advance(span, self._rest)
            finally:
                self._environment.pace = 0
        await self._settle()

    async def end(self) -> None:
        """Ends the input. The clock advances until every record has finished, and then event time runs out.

        So every window closes, every event-time timer fires, and whatever has a `ttl` expires.
        """
        self._require(self._open)
        await self._finish_records()
        self._ended = True
        self._launch.worker.run_out_of_time()
        await self._finish_records()

    async def restart(self, *, crash: bool = False) -> None:
        """Starts a new worker. Running calls are cancelled, and a crash also loses all that was not committed."""
        self._require(self._open)
        if crash:
            self._broker.disconnect(expire=True)
            self._launch.abort()
        try:
            await self._stop()
        except Exception:
            if not self._failed:
                raise
        await self._launch_worker()

    def read(
        self,
        topic: str,
        value: TypeForm[V] = _ANY,
        *,
        key: TypeForm[K] = str,  # type: ignore[assignment]
    ) -> list[Record[K, V]]:
        """Every committed record of a topic, in the order written. A null key or value is None."""
        self._require(self._entered)
        key_codec, value_codec = codec_for(key, topic, is_key=True), codec_for(value, topic)
        try:
            return [
                Record(
                    None if found.key is None else key_codec.decode(found.key),  # type: ignore[arg-type]
                    None if found.value is None else value_codec.decode(found.value),  # type: ignore[arg-type]
                    found.headers,
                    found.timestamp,
                    *partition,
                    found.offset,
                    names.record_id(self._settings.group, *partition, found.offset).hex(),
                )
                for partition, found in self._stored(topic)
            ]
        except Pending:
            raise UsageError(f"The schema of {topic} is not cached. Read it with the serde that wrote it.") from None

    @property
    def dead_letters(self) -> list[DeadLetter]:
        """Every letter that was written, replayed or not."""
        self._require(self._entered)
        stored = self._stored(self._settings.dead_letter) if self._settings.dead_letter else []
        return [found[1] for _, record in stored if (found := letters.decode(record))]

    def status(self) -> Status:
        self._require(self._entered)
        return self._launch.app.status()

    @overload
    async def get(self, store_or_table: Store[V], key: Any, *, remote: bool = False) -> V | None: ...
    @overload
    async def get(self, store_or_table: MapStore[K, V], key: Any, *, remote: bool = False) -> dict[K, V]: ...
    @overload
    async def get(
        self, store_or_table: Table[K, V] | GlobalTable[K, V], key: K, *, remote: bool = False
    ) -> V | None: ...
    @overload
    async def get(self, store_or_table: WindowedTable[K, V], key: K, *, remote: bool = False) -> list[Windowed[V]]: ...
    async def get(self, store_or_table: Any, key: Any, *, remote: bool = False) -> Any:
        self._require(self._open)
        return await self._launch.app.get(store_or_table, key, remote=remote)

    @overload
    def scan(
        self, table_or_store: Store[V], *, prefix: KeyPrefix = None, remote: bool = False
    ) -> AsyncIterator[tuple[Any, V]]: ...
    @overload
    def scan(
        self, table_or_store: MapStore[K, V], *, prefix: KeyPrefix = None, remote: bool = False
    ) -> AsyncIterator[tuple[tuple[Any, K], V]]: ...
    @overload
    def scan(
        self, table_or_store: Table[K, V] | GlobalTable[K, V], *, prefix: KeyPrefix = None, remote: bool = False
    ) -> AsyncIterator[tuple[K, V]]: ...
    @overload
    def scan(
        self, table_or_store: WindowedTable[K, V], *, prefix: KeyPrefix = None, remote: bool = False
    ) -> AsyncIterator[tuple[K, list[Windowed[V]]]]: ...
    def scan(self, table_or_store: Any, *, prefix: KeyPrefix = None, remote: bool = False) -> AsyncIterator[Any]:
        self._require(self._open)
        scan: AsyncIterator[Any] = self._launch.app.scan(table_or_store, prefix=prefix, remote=remote)
        return scan

    async def replay(self, where: Callable[[DeadLetter], object] | None = None) -> int:
        self._require(self._open)
        count = await self._launch.app.replay(where)
        await self._settle()
        return count

    @staticmethod
    def _require(usable: bool) -> None:
        if not usable:
            raise UsageError("The harness is not open. Use it inside `async with Harness(topology) as harness:`.")

    def _stored(self, topic: str) -> list[tuple[Partition, Stored]]:
        counts = self._cluster.topics()
        if topic not in counts and not self._plan.chooses_topics:
            raise UsageError(f"The topology does not write to {topic!r}.{nearest(topic, counts)}")
        partitions = [Partition(topic, number) for number in range(counts.get(topic, 0))]
        found = [(partition, record) for partition in partitions for record in self._cluster.records(partition)]
        return sorted(found, key=lambda pair: pair[1].sequence)

    async def _codecs(self, topic: str) -> tuple[Codec, Codec]:
        counts = self._cluster.topics()
        feed = Layout(self._plan, self._settings, counts | {topic: 1}).feeds.get(topic)
        tables = (node.input for node in self._plan.global_tables if node.input and topic in node.input.topics)
        if (entry := feed.input if feed else next(tables, None)) is None:
            raise UsageError(f"The topology does not read {topic!r}.{nearest(topic, counts)}")
        if topic not in counts:
            self._cluster.create_topic(topic, self._partitions)
            await self._launch.worker.refresh()
        return codec_for(entry.key, topic, is_key=True), codec_for(entry.value, topic)

    async def _launch_worker(self) -> None:
        self._broker = MemoryBroker(self._cluster, self._settings)
        self._environment = Environment(
            lambda _: self._broker, self._wall, counting_stopwatch(), Random(0), inline, linger=0, fakes=self._fakes
        )
        self._launch = Launch(self._plan, self._settings, self._environment)
        self._launch.worker.patient = self._failed = False
        await self._patiently(self._launch.started())
        await self._settle()

    async def _stop(self) -> None:
        await self._patiently(self._launch.stop())

    async def _patiently(self, work: Coroutine[Any, Any, None]) -> None:
        """Starting and stopping take no time, unless a resource waits. Then the clock runs, but not the app's."""
        running = asyncio.ensure_future(work)
        while self._clock and not running.done():
            await self._clock.idle()
            if not running.done():
                await asyncio.to_thread(time.sleep, 0.005)
                await self._clock.advance(0.05)
                self._paused += 0.05
        await running

    async def _rest(self) -> None:
        """Waits until nothing can go on by itself, and raises what has stopped the app."""
        outside = self._environment.outside
        while True:
            await (self._clock.idle() if self._clock else self._quiet())
            if self._launch.worker.context.shutdown.failure or self._launch.task.done():
                self._failed = True
                await self._stop()
                raise UsageError("The app has stopped. Call restart() to go on.")
            if not outside and not self._threads.running:
                return
            await asyncio.wait(outside | self._threads.running, return_when=asyncio.FIRST_COMPLETED)

    async def _obey(self, offset: int) -> None:
        """An app that has stopped finds the control when it is restarted."""
        self._require(self._open)
        if not self._failed:
            await self._launch.worker.controls.reach(offset)
            await self._settle()

    async def _settle(self) -> None:
        await self._rest()
        while self._launch.worker.hurry():
            await self._rest()

    async def _finish_records(self) -> None:
        """The steps double, so the clock passes at most twice the time that the records need."""
        await self._settle()
        waited = 0.0
        while unfinished := self._unfinished():
            if waited >= _LONGEST_END or self._clock is None:
                raise UsageError(
                    f"The input cannot end, since {unfinished} of its records or timers have not finished. "
                    f"{self.status().verdict.summary} If they need more than a day, call advance() first."
                )
            step = min(max(waited, 0.01), _LONGEST_END - waited)
            await self.advance(step)
            waited += step

    def _unfinished(self) -> int:
        tasks = self._launch.worker.membership.tasks()
        return sum(len(task.jobs()) + task.parked + sum(len(queue.inbox) for queue in task.queues) for task in tasks)

    async def _quiet(self) -> None:
        """On the real clock: waits until every record that was sent has finished, or a pause leaves nothing to do."""
        worker, group, calm = self._launch.worker, self._settings.group, 0
        while calm < 3 and not worker.context.shutdown.begun.is_set():
            await asyncio.sleep(0.001)
            worker.hurry()
            layout = worker.context.topics.layout
            done = all(
                (commit := self._cluster.committed(group, partition))
                and commit.offset >= self._cluster.end_offset(partition)
                for partition in layout.partitions(list(layout.feeds))
            )
            busy = worker.capacity.buffer.used.records or any(task.parked for task in worker.membership.tasks())
            is_paused = worker.controls.brakes.holds_any and worker.capacity.runners.scheduler.at_rest
            calm = calm + 1 if (done and not busy) or is_paused else 0


async def _encode(codec: Codec, value: Any) -> bytes | None:
    return value if value is None or isinstance(value, bytes) else await when_ready(codec.encode, value)

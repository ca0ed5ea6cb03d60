"""What all the tasks of a worker share: slots, limits, destinations, the buffer's budget and the first failure."""

import asyncio
import contextvars
import logging
import math
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, Protocol

from asyncstreams._broker.protocol import Partition
from asyncstreams._codecs import Pending
from asyncstreams._config.environment import Environment
from asyncstreams._config.settings import Settings
from asyncstreams._operators.destination import Destination
from asyncstreams._plan import Node, Plan, Stage
from asyncstreams._policies import Breaker, Limit
from asyncstreams._runtime.background import Outage
from asyncstreams._runtime.program import Program
from asyncstreams._scheduling.gates import Circuits, Gate
from asyncstreams._scheduling.job import Job, Operator
from asyncstreams._scheduling.limits import Limiter
from asyncstreams._scheduling.slots import Slots
from asyncstreams._scheduling.turns import Turns
from asyncstreams._state.cache import Offload
from asyncstreams._state.global_store import GlobalStore
from asyncstreams._topics.chosen import ChosenTopics
from asyncstreams._topics.internal import InternalTopics
from asyncstreams._topics.source_ids import SourceIds

log = logging.getLogger("asyncstreams")


class Buffer:
    """Unfinished records. Each task may fill its even share, and more while the whole budget is not used."""

    def __init__(self, records: int, size: int) -> None:
        self.records = self.size = 0
        self.most_records = self.share_records = records
        self.most_size = self.share_size = size
        self.tasks = 1

    def divide(self, tasks: int) -> None:
        self.tasks = max(1, tasks)
        self.share_records = max(1, self.most_records // self.tasks)
        self.share_size = max(1, self.most_size // self.tasks)

    def room(self, records: int, size: int) -> tuple[int, int]:
        """How many more records and bytes a task that holds so many may take, given that it `has_room`."""
        if records < self.share_records and size < self.share_size:
            return self.share_records - records, self.share_size - size
        return self.most_records - self.records, self.most_size - self.size

    def has_room(self, records: int, size: int) -> bool:
        if records < self.share_records and size < self.share_size:
            return True
        return self.records < self.most_records and self.size < self.most_size


class Tracer(Protocol):
    def watch(self, program: Program) -> None:
        """A task of this program is about to start."""

    def fail(self, job: Job, operator: Operator, error: BaseException) -> None:
        """The job has no attempt left."""

    def begin(self, job: Job) -> None:
        """The job of a record or a tick is about to be admitted."""

    def end(self, job: Job) -> None:
        """A job has finished. One that is parked, or whose task is closed, never gets here."""


class Commons:
    def __init__(self, plan: Plan, settings: Settings, environment: Environment) -> None:
        self.plan = plan
        self.settings = settings
        self.environment = environment
        self.loop = asyncio.get_running_loop()
        self.broker = environment.broker(settings)
        self.topics = InternalTopics(self.broker, plan, settings, environment.random)
        self.source_ids = SourceIds(self.broker, plan, settings, environment.wall)
        self.outage = Outage()
        self.resources: dict[Any, Any] = {}
        self.slots = Slots(settings.concurrency, self, contextvars.copy_context(), environment.stopwatch, self.fail)
        self.turns = Turns(self.slots)
        self.buffer = Buffer(settings.buffer_records, settings.buffer_bytes)
        self.programs: dict[Stage, Program] = {}
        self.global_tables: dict[Node, GlobalStore] = {}
        self.gates: list[Gate] = []
        self.limiters: dict[Limit, tuple[Limiter, dict[Stage, None]]] = {}
        self.breakers: dict[Breaker, Circuits] = {}
        self.tasks_per_stage: dict[Stage, tuple[int, int]] = {}  # This worker's, and the app's.
        # Calls of closed tasks that have not ended. A task that comes back lets them finish before it runs their keys.
        self.leftovers: dict[Partition, dict[Job, Callable[[Job], None] | None]] = {}
        self.tracer: Tracer | None = None
        self.metadata_limit = 4096
        self.failure: BaseException | None = None
        self.stopping = asyncio.Event()
        self.offload: Offload = environment.offload or self._on_disk_thread
        self._disk_thread = ThreadPoolExecutor(1, thread_name_prefix="asyncstreams disk")
        self._destinations: dict[str, Destination] = {}
        self._chosen = ChosenTopics(self.broker, self.topics, settings)
        self._looking_up = asyncio.Lock()
        self._closers: list[Callable[[], object]] = []
        self._warned: dict[Hashable, float] = {}

    def fail(self, error: BaseException) -> None:
        """Stops the worker. The first error is the one that is reported."""
        self.failure = self.failure or error
        self.stopping.set()

    def destination(self, topic: str) -> Destination:
        if topic not in self._destinations:
            counts, configs = self.topics.layout.counts, self.topics.configs
            if topic not in counts or topic not in configs:
                self._chosen.check(topic)
                raise Pending(partial(self._look_up, topic))
            self._destinations[topic] = Destination(topic, counts[topic], configs[topic], self.environment.wall)
        return self._destinations[topic]

    def shift(self, changelog: str) -> int:
        return self.topics.shifts.get(changelog, 0)

    def follow_growth(self) -> None:
        for topic, destination in self._destinations.items():
            if (count := self.topics.layout.counts.get(topic, 0)) > len(destination.partitions):
                destination.resize(count)

    def limiter(self, limit: Limit, job: Job | None) -> Limiter:
        feed = job and self.topics.layout.feeds.get(job.partition.topic)
        return self.stage_limiter(limit, feed.stage if feed else None)

    def stage_limiter(self, limit: Limit, stage: Stage | None) -> Limiter:
        if limit not in self.limiters:
            self.limiters[limit] = (limit._claim(self.loop), {})
        limiter, stages = self.limiters[limit]
        if stage is not None and stage not in stages:
            stages[stage] = None
            self.split_limits()
        return limiter

    def split_limits(self) -> None:
        """Gives this worker its share of each app-wide limit: its part of the tasks of the stages that use it."""
        for limit, (limiter, stages) in self.limiters.items():
            shares = [self.tasks_per_stage.get(stage, (0, 0)) for stage in stages]
            if limit._scope == "app" and (mine := sum(own for own, _ in shares)):
                limiter.set_share(mine / sum(every for _, every in shares))

    def circuits(self, breaker: Breaker) -> Circuits:
        if breaker not in self.breakers:
            self.breakers[breaker] = Circuits(breaker._failures, breaker._reset_after, self.loop, self.slots.resume)
        return self.breakers[breaker]

    def purge_gates(self) -> None:
        for gate in self.gates:
            gate.purge()

    def has_canonical_keys(self, topic: str) -> bool:
        entry = self.topics.entries.get(topic)
        return entry is not None and entry.has_canonical_keys

    def warn_rarely(self, about: Hashable, message: str, *arguments: object) -> None:
        """Logs at most one warning about the same thing in ten seconds."""
        if (now := self.loop.time()) >= self._warned.get(about, -math.inf) + 10:
            self._warned[about] = now
            log.warning(message, *arguments)

    def on_close(self, close: Callable[[], object]) -> None:
        self._closers.append(close)

    def close(self) -> None:
        self.turns.close()
        for gate in self.gates:
            gate.close()
        for limiter, _ in self.limiters.values():
            limiter.close()
        for close in self._closers:
            close()
        self._disk_thread.shutdown(wait=False)

    def _on_disk_thread(self, function: Callable[..., Any], /, *arguments: Any) -> asyncio.Future[Any]:
        return self.loop.run_in_executor(self._disk_thread, function, *arguments)

    async def _look_up(self, topic: str) -> None:
        """Finds or makes a topic that a sink's function has chosen."""

        async def look() -> None:
            if count := await self._chosen.find(topic):
                self._destinations[topic] = Destination(topic, count, self.topics.configs[topic], self.environment.wall)

        async with self._looking_up:
            if topic not in self._destinations:
                await self.outage.outlast(look)

"""What a worker's tasks have in common: the world outside, the worker's capacity, and its end."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from asyncstreams._broker.protocol import Broker
from asyncstreams._calls.runners import Runners
from asyncstreams._calls.shared import SharedLimits
from asyncstreams._config.settings import Settings
from asyncstreams._core.buffer import Buffer
from asyncstreams._environment import Environment, Offload
from asyncstreams._operators.warnings import Warnings
from asyncstreams._state.large_keys import LargeKeys
from asyncstreams._task.destinations import Destinations
from asyncstreams._task.outage import Outage
from asyncstreams._task.pace import Pace
from asyncstreams._task.sending import Sender
from asyncstreams._task.topic_marks import TopicMarks
from asyncstreams._topics.internal import InternalTopics
from asyncstreams._topics.source_ids import SourceIds


class Shutdown:
    def __init__(self) -> None:
        self.begun = asyncio.Event()
        self.failure: BaseException | None = None
        self._interruption: asyncio.Timeout | None = None

    def begin(self) -> None:
        if self._interruption and not self.begun.is_set():
            self._interruption.reschedule(0)
        self.begun.set()

    def fail(self, error: BaseException) -> None:
        """The first error is the one that is reported."""
        self.failure = self.failure or error
        self.begin()

    @asynccontextmanager
    async def interrupts(self) -> AsyncIterator[None]:
        """Ends the block if the shutdown begins. Unlike a cancel scope, it lets the block leave scopes open."""
        try:
            async with asyncio.timeout(None) as self._interruption:
                yield
        except TimeoutError:
            if not (self._interruption and self._interruption.expired()):
                raise
        finally:
            self._interruption = None


@dataclass(frozen=True)
class WorkerContext:
    settings: Settings
    environment: Environment
    broker: Broker
    topics: InternalTopics
    source_ids: SourceIds
    topic_marks: TopicMarks
    destinations: Destinations
    sender: Sender
    pace: Pace
    outage: Outage
    offload: Offload
    warnings: Warnings
    shutdown: Shutdown
    large_keys: LargeKeys

    @property
    def reads_committed(self) -> bool:
        return self.settings.isolation_level == "read_committed"


@dataclass
class Capacity:
    """The slots, limits and memory that the tasks divide among them."""

    runners: Runners
    limits: SharedLimits
    buffer: Buffer
    tasks_per_stage: Mapping[str, tuple[int, int]] = field(default_factory=dict)  # This worker's, and the app's.
    outbox_bytes: int = 1  # Each task's share.
    cache_bytes: int = 1

    def __post_init__(self) -> None:
        self.limits.purges += [self.runners.scheduler.purge, self.runners.tenants.purge]

    @property
    def app_tasks(self) -> int:
        """How many tasks all the workers have together."""
        return sum(every for _, every in self.tasks_per_stage.values())

    def divide(self, tasks_per_stage: Mapping[str, tuple[int, int]], stateful: int, cache_bytes: int) -> None:
        tasks = max(1, sum(own for own, _ in tasks_per_stage.values()))
        self.tasks_per_stage = tasks_per_stage
        self.outbox_bytes = max(1, self.buffer.limit.size // (2 * tasks))
        self.cache_bytes = max(4096, cache_bytes // max(1, stateful))
        self.buffer.divide(tasks)
        self.limits.divide(tasks_per_stage)

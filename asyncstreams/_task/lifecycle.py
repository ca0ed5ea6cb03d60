"""This worker's hold on one task, from its assignment until it moves.

Taking over is always the same: fence the last owner, read progress, restore, seek. Whenever the outcome of a
request is unknown, the task is thrown away and taken over again.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial

import anyio

from asyncstreams._api.errors import BrokerError
from asyncstreams._broker.protocol import (
    Committed,
    Consumer,
    Fenced,
    Fetched,
    MetadataTooLarge,
    OutOfRange,
    Partition,
    Producer,
    Unavailable,
)
from asyncstreams._core.inputs import InputQueue
from asyncstreams._core.phase import Hold, Life, Phase
from asyncstreams._core.task import Task
from asyncstreams._formats import names
from asyncstreams._state.local import LocalState
from asyncstreams._state.sqlite import Corrupt
from asyncstreams._task.at_least_once import AtLeastOnceCommitter
from asyncstreams._task.background import background
from asyncstreams._task.committer import Committer, MetadataLimit, Stale
from asyncstreams._task.context import Capacity, WorkerContext
from asyncstreams._task.driver import Takeover, TaskDriver
from asyncstreams._task.failures import FailurePolicy
from asyncstreams._task.files import TaskFiles
from asyncstreams._task.follower import Follower
from asyncstreams._task.program import Program
from asyncstreams._task.recovery import after_loss, recover, report_lost_offsets
from asyncstreams._task.restore import Restore, Restoring
from asyncstreams._task.transactional import TransactionalCommitter
from asyncstreams._topics.layout import Feed

log = logging.getLogger("asyncstreams")

_MAX_TAKEOVERS = 10  # In a row, with no commit between.
_FIRST_RESULTS = 0.05  # Seconds that the records which waited for a move get to finish, before the first commit.
_LONGEST_PAUSE = 5.0
_SETTLED_AFTER = 30.0  # Seconds of running that show a takeover to have worked, though it had nothing to commit.


@dataclass(frozen=True)
class Member:
    """What a task needs from the worker's membership of its group."""

    consumer: Consumer
    at_least_once: AtLeastOnceCommitter
    metadata_limit: MetadataLimit
    failures: FailurePolicy
    stable: asyncio.Event
    unstarted: dict[Partition, int]  # `offset_reset` applies to these. Later ones are read from their start.
    files: TaskFiles
    restores: asyncio.Semaphore
    tables_loaded: Callable[[], Awaitable[None]]


class TaskLifecycle:
    def __init__(
        self,
        context: WorkerContext,
        capacity: Capacity,
        member: Member,
        program: Program,
        feeds: dict[Partition, Feed],
        follower: Follower | None,
    ) -> None:
        self.id = next(iter(feeds))
        self.feeds = feeds
        self.stage = program.stage
        self.life = follower.life if follower else Life()
        self.warm = follower is not None and follower.warm  # Whether it has the state, or will in a moment.
        self.committer: Committer = member.at_least_once
        self.restoring: Restoring | None = None
        self.takeovers = 0
        self._context = context
        self._capacity = capacity
        self._member = member
        self._program = program
        self._driver: TaskDriver | None = None
        self._awaits_records = False  # Whether its first commit waits for them.
        self._found: dict[Partition, Committed] = {}  # The commits at the last takeover.
        self._scope = anyio.CancelScope()

    @property
    def driver(self) -> TaskDriver | None:
        return self._driver if self._driver and not self._driver.task.closed else None

    @property
    def task(self) -> Task | None:
        return driver.task if (driver := self.driver) else None

    async def run(self) -> None:
        with self._scope:
            async with self._member.files.lock(self.id):
                await self._keep_taking_over()

    def end(self, reason: BaseException) -> None:
        """Closes the task at once. `run` takes it over again if the reason allows."""
        if driver := self.driver:
            driver.end(reason)

    def stop(self, why: str) -> None:
        self.end(Stale(why))
        self._scope.cancel()

    def receive(self, fetched: Fetched) -> None:
        if (driver := self.driver) is None:
            return
        if fetched.out_of_range:
            queue = next(queue for queue in driver.task.queues if queue.partition == fetched.partition)
            driver.background.start(self._after_out_of_range(queue, fetched.position))
        else:
            driver.receive(fetched)
            if self._awaits_records and fetched.records:
                self._awaits_records = False
                self.committer.timer.commit_in(_FIRST_RESULTS)

    def carry_on(self, *, unbroken: bool) -> None:
        """The task is still this worker's after a rebalance. Unless `unbroken`, another may have had it meanwhile."""
        if driver := self.driver:
            driver.follow_layout()
            self._start_fetching(driver.task)
            if not unbroken:
                self.committer.doubt(driver)
            driver.task.hold(Hold.REBALANCE, False)

    async def _keep_taking_over(self) -> None:
        now = asyncio.get_running_loop().time
        strikes = 0
        pause = 0.0
        while not self._context.shutdown.begun.is_set():
            began = now()
            reason = await self._live_once()
            if not isinstance(reason, Stale | Fenced | Unavailable | MetadataTooLarge | Corrupt):
                raise reason
            committed = isinstance(self.committer, TransactionalCommitter) and self.committer.commits > 0
            strikes = 0 if committed or isinstance(reason, Stale) else strikes + 1
            if strikes >= _MAX_TAKEOVERS:
                raise BrokerError(
                    f"Task {self.id} was taken over {strikes} times in a row and never committed. Is another app or "
                    f"cluster of workers using the group {self._context.settings.group}? The last error: {reason}"
                )
            log.warning("Task %s starts again from its last commit: %s", self.id, reason)
            if self._has_committed() or now() - began > _SETTLED_AFTER:
                pause = 0
            await asyncio.sleep(max(pause, 0.05 * strikes**2))
            pause = min(2 * pause or 0.1, _LONGEST_PAUSE)

    def _has_committed(self) -> bool:
        return any(self.committer.stored.get(partition) != self._found.get(partition) for partition in self.feeds)

    async def _take_over(self, stack: AsyncExitStack) -> tuple[Takeover, dict[Partition, Committed]]:
        await _close(stack)  # Whatever an attempt that the broker cut short has left.
        if self.life.phase is not Phase.FOLLOWING:
            self.life = Life()
        self.life.move(Phase.FENCING)
        await self._member.tables_loaded()
        context, member = self._context, self._member
        if self.stage.transactional:
            producer = await self._fence(stack)
            self.committer = TransactionalCommitter(context, self._capacity, producer, member.metadata_limit)
        starts, stored = await context.outage.outlast(partial(recover, context, self.feeds, member.unstarted))
        self.life.move(Phase.RESTORING)
        state = await self._restore(stack)
        if state and not state.cache.complete:
            report_lost_offsets(starts, stored)
        await anyio.lowlevel.checkpoint_if_cancelled()
        return Takeover(self.life, starts, state), stored

    async def _live_once(self) -> BaseException:
        """Takes the task over and runs it. Returns why it ended."""
        stack = AsyncExitStack()
        try:
            takeover, stored = await self._context.outage.outlast(partial(self._take_over, stack))
            async with background(self.end) as chores:
                self._driver = driver = TaskDriver(
                    self._context,
                    self._capacity,
                    self._program,
                    takeover,
                    self._member.consumer,
                    self.committer.outbox,
                    self.committer.timer,
                    self._member.failures,
                    chores,
                )
                self._begin(driver, stored)
                try:
                    await asyncio.Event().wait()
                finally:
                    driver.end(Stale("it is no longer this worker's"))
            await anyio.lowlevel.checkpoint_if_cancelled()
            return driver.ending or Stale("its background work was cancelled")
        finally:
            self._driver = None
            self.life.move(Phase.CLOSED)
            await _close(stack)

    def _begin(self, driver: TaskDriver, stored: dict[Partition, Committed]) -> None:
        moved = self.warm and not self.takeovers
        # A commit now would be empty, and make the first results wait a whole interval for the next.
        self._awaits_records = moved and any(queue.lagging for queue in driver.task.queues)
        if self._awaits_records:
            self.committer.timer.commit_in(self._context.settings.commit_interval)
        self.takeovers += 1
        self.warm = True
        self._found = dict(stored)
        self.committer.attach(driver, stored)
        self._start_fetching(driver.task)
        if self._context.shutdown.begun.is_set():
            driver.task.drain()
        driver.task.hold(Hold.REBALANCE, not self._member.stable.is_set())

    def _start_fetching(self, task: Task) -> None:
        """Also sets the task's share of the worker's memory."""
        self.committer.set_limits()
        for queue in task.queues:
            queue.seek(queue.position)

    async def _fence(self, stack: AsyncExitStack) -> Producer:
        """Takes the transactional id of every input, since an earlier deploy may have gone by another of them."""
        member = self._member
        broker = self._context.broker
        await member.stable.wait()
        while self.takeovers and not await member.consumer.confirm():  # A zombie must not fence its successor.
            await asyncio.sleep(0.1)
            await member.stable.wait()
        await anyio.lowlevel.checkpoint_if_cancelled()
        inputs = [partition for partition, feed in self.feeds.items() if not feed.replays]
        first, *others = (names.transactional_id(self._context.settings.group, *partition) for partition in inputs)
        for other in others:
            await (await broker.producer(other)).close()
        producer = await broker.producer(first)
        stack.push_async_callback(producer.close)
        writes = self._context.topics.layout.written_by(self.stage, self.id)
        try:
            await self._context.outage.outlast(partial(producer.settle, list(self.feeds), writes))
        except Fenced as error:
            raise Unavailable(f"The takeover of {self.id} must start again: {error}") from None
        return producer

    async def _restore(self, stack: AsyncExitStack) -> LocalState | None:
        if not (stores := self._program.stores_of(self.id)):
            return None
        restore = Restore(self._context, self.id, stores, self._member.files.path(self.id))
        stack.push_async_callback(self._context.offload, restore.disk.close)
        self.restoring = restore.progress
        try:
            return await restore.run(self._member.restores)
        except (Corrupt, OutOfRange) as error:
            raise Unavailable(f"The restore of {self.id} must start again: {error}") from None
        finally:
            self.restoring = None

    async def _after_out_of_range(self, queue: InputQueue, missing: int) -> None:
        context = self._context
        partition = queue.partition
        feed = self.feeds[partition]
        first = (await context.outage.outlast(lambda: context.broker.start_offsets([partition])))[partition]
        ends = await context.outage.outlast(lambda: context.broker.end_offsets([partition], committed=False))
        await anyio.lowlevel.checkpoint_if_cancelled()
        if missing >= first:  # The log was shorter than that, even if it has grown since.
            self._member.unstarted.pop(partition, None)
            raise Stale(f"{partition} was cut short or made again, and did not hold its position {missing}")
        if (position := queue.tracker.first_needed(queue.position)) < first:
            if feed.is_internal:  # Going on could call a key's later records ahead of those that are parked.
                raise Stale(f"{partition} was trimmed after another worker's commit")
            position = after_loss(context.settings, feed, partition, position, first, ends[partition])
        queue.seek(position)


async def _close(stack: AsyncExitStack) -> None:
    with anyio.CancelScope(shield=True):
        await stack.aclose()

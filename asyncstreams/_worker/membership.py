"""The worker in its group.

Every rebalance takes all partitions away, and most come straight back. So `revoked` only holds the tasks and
commits, and leaves running calls alone. `assigned` closes the tasks that moved and lets the rest carry on.
"""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path

import anyio

from asyncstreams._broker.protocol import Partition, Share
from asyncstreams._core.phase import Hold
from asyncstreams._core.task import Task
from asyncstreams._formats import membership
from asyncstreams._formats.membership import Assignment, Subscription
from asyncstreams._plan import Stage
from asyncstreams._task.at_least_once import AtLeastOnceCommitter
from asyncstreams._task.background import Background, background
from asyncstreams._task.committer import MetadataLimit, Stale
from asyncstreams._task.context import Capacity, WorkerContext
from asyncstreams._task.driver import TaskDriver
from asyncstreams._task.failures import FailurePolicy
from asyncstreams._task.lifecycle import Member, TaskLifecycle
from asyncstreams._task.program import Program
from asyncstreams._task.recovery import find_unstarted
from asyncstreams._topics.layout import Feed
from asyncstreams._worker import assignor

log = logging.getLogger("asyncstreams")

_REVOKE_TIMEOUT = 10
_NO_GENERATION = -2  # The next one never follows on from it.
_STORM = 20  # Rebalances within a minute.


class Membership:
    member: Member
    _chores: Background

    def __init__(self, context: WorkerContext, capacity: Capacity, programs: Mapping[Stage, Program]) -> None:
        self.lifecycles: dict[Partition, TaskLifecycle] = {}
        self.assignment: Assignment | None = None
        self.stable = asyncio.Event()
        self.took_charge = asyncio.Event()  # Set when workers of another deploy may just have had the tasks.
        self.metadata_limit = MetadataLimit()
        self.rebalances = 0
        self._now = asyncio.get_running_loop().time
        self.unstable_since: float | None = self._now()
        self._context = context
        self._capacity = capacity
        self._programs = programs
        self._files: defaultdict[Partition, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._by_partition: dict[Partition, TaskLifecycle] = {}
        self._generation = _NO_GENERATION
        self._started = context.environment.wall()
        self._recent: list[float] = []
        self._left = False

    async def join(
        self, chores: Background, failures: FailurePolicy, directory: Path, tables_loaded: Callable[[], Awaitable[None]]
    ) -> None:
        """Its tasks run among `chores`. Call `leave` before those end, and close the consumer after."""
        context = self._context
        unstarted = await find_unstarted(context)
        consumer = await context.broker.consumer(self)
        committer = AtLeastOnceCommitter(context, consumer, self.metadata_limit, chores)
        self._chores = chores
        self.member = Member(
            consumer=consumer,
            at_least_once=committer,
            metadata_limit=self.metadata_limit,
            failures=failures,
            stable=self.stable,
            unstarted=unstarted,
            directory=directory,
            restores=asyncio.Semaphore(4),
            tables_loaded=tables_loaded,
        )
        self.subscribe()
        chores.start(self._keep_polling())

    def subscribe(self) -> None:
        self.member.consumer.subscribe(list(self._context.topics.layout.feeds))

    def leave(self) -> None:
        self._left = True
        for lifecycle in self.lifecycles.values():
            lifecycle.stop("the worker is stopping")

    @property
    def overlooked(self) -> bool:
        """Whether the leader knew of fewer source partitions than there are, so that some have no owner."""
        layout = self._context.topics.layout
        if self.assignment is None or self.assignment.standby or not self.stable.is_set():
            return False
        sources = (topic for topic in layout.inputs if layout.feeds[topic].input.kind != "repartition")
        return any(self.assignment.counts.get(topic, 0) < layout.counts[topic] for topic in sources)

    def drivers(self) -> list[TaskDriver]:
        return [driver for lifecycle in self.lifecycles.values() if (driver := lifecycle.driver)]

    def tasks(self) -> list[Task]:
        return [driver.task for driver in self.drivers()]

    def owner(self, task: Partition) -> str | None:
        if self.assignment is None or task.number >= len(owners := self.assignment.owners.get(task.topic, [])):
            return None
        return self.assignment.workers[owners[task.number]]

    async def commit(self) -> None:
        """Commits everything that has finished, as far as the broker allows."""
        await self.member.at_least_once.suspend()
        committers = {lifecycle.committer: None for lifecycle in self.lifecycles.values() if lifecycle.task}
        async with background(self._context.shutdown.fail) as commits:
            for commit in [commits.start(committer.commit()) for committer in committers]:
                await commit.wait()

    # What the consumer asks: see `protocol.Member`.

    def describe(self) -> bytes:
        self._offered = layout = self._context.topics.layout
        subscription = Subscription(
            version=membership.VERSION,
            fingerprint=layout.fingerprint,
            started=self._started,
            units=layout.units,
            owned=[(task.topic, task.number) for task in self.lifecycles],
            generation=self._generation,
            advertise=self._context.settings.advertise,
        )
        self._gist = subscription.gist
        return membership.encode(subscription)

    def assign(self, members: Mapping[str, bytes], partition_counts: Mapping[str, int]) -> Mapping[str, Share]:
        return assignor.assign(members, partition_counts)

    async def revoked(self) -> None:
        self.stable.clear()
        self.unstable_since = self._now()
        for task in self.tasks():
            task.hold(Hold.REBALANCE, True)
        with anyio.move_on_after(_REVOKE_TIMEOUT):
            await self.commit()
        # Sent any later, these outputs could land after those of the next owner.
        if not (self.member.at_least_once.settled or self._left):
            for lifecycle in self.lifecycles.values():
                if not lifecycle.stage.transactional:
                    lifecycle.end(Stale("the broker did not take its outputs before a rebalance"))
            await self.member.at_least_once.discard()

    def assigned(self, share: Share, generation: int) -> None:
        if self._left:
            return
        unbroken = generation == self._generation + 1
        self._generation = generation
        assignment = membership.decode_assignment(share.data)
        if assignment.answers not in ("", self._gist):  # A static member is handed the share of the process before it.
            self._generation = _NO_GENERATION
            self.subscribe()
            return
        if not assignment.standby and (self.assignment is None or self.assignment.standby):
            self.took_charge.set()
        self.assignment = assignment
        self._offered.check_partitions(self._offered.counts | assignment.counts)
        self._context.topics.layout.counts |= assignment.counts
        wanted = self._tasks_in(share)
        self._divide(wanted, assignment)
        self.stable.set()
        self.unstable_since = None
        self._take_up(wanted, unbroken=unbroken)
        self.member.at_least_once.resume()
        self._report(assignment)

    def _tasks_in(self, share: Share) -> dict[Partition, dict[Partition, Feed]]:
        given = set(share.partitions)
        tasks = {}
        for unit in (unit for stage in self._offered.units for unit in stage):
            for task in sorted(partition for partition in given if partition.topic == unit[0]):
                partitions = [Partition(topic, task.number) for topic in unit]
                tasks[task] = {each: self._offered.feeds[each.topic] for each in partitions if each in given}
        return tasks

    def _take_up(self, wanted: Mapping[Partition, dict[Partition, Feed]], *, unbroken: bool) -> None:
        for task, lifecycle in list(self.lifecycles.items()):
            # One that is still being taken over may have read progress that another worker has since moved on.
            if list(wanted.get(task, ())) != list(lifecycle.feeds) or not (unbroken or lifecycle.task):
                self.lifecycles.pop(task).stop("it has moved")
        for lifecycle in self.lifecycles.values():
            lifecycle.carry_on(unbroken=unbroken)
        for task, feeds in wanted.items():
            if task not in self.lifecycles:
                program = self._programs[feeds[task].stage]
                self.lifecycles[task] = TaskLifecycle(self._context, self._capacity, self.member, program, feeds)
                self._chores.start(self.lifecycles[task].run(self._files[task]))
        self._by_partition = {partition: each for each in self.lifecycles.values() for partition in each.feeds}

    def _divide(self, wanted: Mapping[Partition, dict[Partition, Feed]], assignment: Assignment) -> None:
        stages = [feeds[task].stage for task, feeds in wanted.items()]
        counts = {}
        for stage, units in zip(self._offered.plan.stages, self._offered.units, strict=True):
            own = stages.count(stage)
            counts[stage.name] = (own, max(own, sum(assignment.counts.get(unit[0], 0) for unit in units)))
        stateful = sum(bool(stage.stores or stage.parks) for stage in stages)
        self._capacity.divide(counts, stateful, self._context.settings.cache_bytes)

    def _report(self, assignment: Assignment) -> None:
        self.rebalances += 1
        now = self._now()
        self._recent = [*(when for when in self._recent[-_STORM:] if when > now - 60), now]
        if assignment.standby:
            log.warning("Standing by: newer workers in this group have other inputs or another guarantee.")
        else:
            count = len(self.lifecycles)
            names = ", ".join(map(str, self.lifecycles)) if count <= 8 else f"{count} tasks"
            log.info("Assigned %s (workers in the group: %d)", names or "nothing", len(assignment.workers))
        if len(self._recent) > _STORM:
            message = (
                "The group has rebalanced %d times in a minute. Do workers keep restarting, or share an instance_id?"
            )
            self._context.warnings.rarely(Membership, message, len(self._recent))

    async def _keep_polling(self) -> None:
        buffer = self._capacity.buffer
        while True:
            for fetched in await self.member.consumer.poll(max(1, min(2000, buffer.share.records // 4))):
                if lifecycle := self._by_partition.get(fetched.partition):
                    lifecycle.receive(fetched)
            await asyncio.sleep(0)

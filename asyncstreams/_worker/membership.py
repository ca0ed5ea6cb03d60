"""The worker in its group.

Kafka takes all partitions away in every rebalance, but our leader moves a running task only after telling its owner
to release it. So `revoked` suspends and commits only the released tasks, and the kept ones run on. Running calls
are left alone in both. `assigned` closes the tasks that moved and lets the rest carry on.

Nothing is kept while a member of the first release could lead, since it moves tasks without notice, nor once the
group has dropped this member.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterable, Mapping

import anyio

from asyncstreams._broker.protocol import Partition, Share
from asyncstreams._core.phase import Hold
from asyncstreams._core.task import Task
from asyncstreams._formats import membership
from asyncstreams._formats.membership import Assignment, Holdings, Moves, Subscription, TaskName
from asyncstreams._plan import Stage
from asyncstreams._task.at_least_once import AtLeastOnceCommitter
from asyncstreams._task.background import Background, background
from asyncstreams._task.committer import MetadataLimit, Stale
from asyncstreams._task.context import Capacity, WorkerContext
from asyncstreams._task.driver import TaskDriver
from asyncstreams._task.failures import FailurePolicy
from asyncstreams._task.files import TaskFiles
from asyncstreams._task.follower import Follower
from asyncstreams._task.lifecycle import Member, TaskLifecycle
from asyncstreams._task.program import Program
from asyncstreams._task.recovery import find_unstarted
from asyncstreams._topics.layout import Feed
from asyncstreams._worker import assignor
from asyncstreams._worker.followers import Followers

log = logging.getLogger("asyncstreams")

_REVOKE_TIMEOUT = 10
_NO_GENERATION = -2  # The next one never follows on from it.
_STORM = 20  # Rebalances within a minute.
# The least and the most seconds before joining again at the leader's word. Any sooner, and another member might not
# have its terms yet. It would miss them, and the leader would have to ask again.
_REJOIN_AFTER = (0.1, 3.0)


class Membership:
    member: Member
    _chores: Background

    def __init__(self, context: WorkerContext, capacity: Capacity, programs: Mapping[Stage, Program]) -> None:
        self.lifecycles: dict[Partition, TaskLifecycle] = {}
        self.assignment: Assignment | None = None
        self.moves = Moves()
        self.followers = Followers(context)
        self.leaving = False
        self.query_address = ""
        self.stable = asyncio.Event()
        self.took_charge = asyncio.Event()  # Set when workers of another deploy may just have had the tasks.
        self.metadata_limit = MetadataLimit()
        self.rebalances = 0
        self._now = asyncio.get_running_loop().time
        self.unstable_since: float | None = self._now()
        self._context = context
        self._capacity = capacity
        self._programs = programs
        self._kept: set[Partition] = set()  # The tasks that run on through the next rebalance, or the present one.
        self._relieved = asyncio.Event()
        self._rejoin: asyncio.TimerHandle | None = None
        self._rejoin_after = _REJOIN_AFTER[0]
        self._by_partition: dict[Partition, TaskLifecycle] = {}
        self._generation = _NO_GENERATION
        self._started = context.environment.wall()
        self._recent: list[float] = []
        self._left = False

    async def join(
        self,
        chores: Background,
        failures: FailurePolicy,
        files: TaskFiles,
        tables_loaded: Callable[[], Awaitable[None]],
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
            files=files,
            restores=asyncio.Semaphore(4),
            tables_loaded=tables_loaded,
        )
        self.subscribe()
        chores.start(self._keep_polling())

    def subscribe(self) -> None:
        self.member.consumer.subscribe(list(self._context.topics.layout.feeds))

    @property
    def has_successor(self) -> bool:
        """Whether another worker could catch up with this one's state, and the leader would know to ask it."""
        if self.assignment is None or self.assignment.moves is None or len(self.assignment.workers) < 2:
            return False
        return any(each.warm and each.stage.stateful for each in self.lifecycles.values())

    async def await_successors(self) -> None:
        """Tells the group that this worker is leaving. Its tasks run on, and this returns when others could."""
        self.leaving = True
        self.subscribe()
        await self._relieved.wait()

    def leave(self) -> None:
        self._left = True
        self._cancel_rejoin()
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

    async def commit(self, lifecycles: Iterable[TaskLifecycle]) -> None:
        """Commits everything that these have finished, as far as the broker allows."""
        await self.member.at_least_once.suspend()
        committers = {lifecycle.committer: None for lifecycle in lifecycles if lifecycle.task}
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
            holdings=self._holdings(),
            queries=self.query_address,
        )
        self._offer = subscription
        return membership.encode(subscription)

    def assign(self, members: Mapping[str, bytes], partition_counts: Mapping[str, int]) -> Mapping[str, Share]:
        return assignor.assign(members, partition_counts)

    async def revoked(self) -> None:
        self.stable.clear()
        self.unstable_since = self._now()
        self._cancel_rejoin()
        self._kept = {task for task in self._kept if self.lifecycles[task].task}
        released = [lifecycle for task, lifecycle in self.lifecycles.items() if task not in self._kept]
        for lifecycle in released:
            if task := lifecycle.task:
                task.hold(Hold.REBALANCE, True)
        await self._release(released)

    def assigned(self, share: Share, generation: int) -> None:
        if self._left:
            return
        unbroken = generation == self._generation + 1
        self._generation = generation
        assignment = membership.decode_assignment(share.data)
        gist = self._offer.first_gist if assignment.moves is None else self._offer.gist
        if assignment.answers not in ("", gist):  # A static member gets its last process's share.
            self._keep_nothing()
            self._generation = _NO_GENERATION
            self.subscribe()
            return
        if not assignment.standby and (self.assignment is None or self.assignment.standby):
            self.took_charge.set()
        self.assignment = assignment
        self.rebalances += 1
        moves = assignment.moves or Moves()
        self._offered.check_partitions(self._offered.counts | assignment.counts)
        self._context.topics.layout.counts |= assignment.counts
        wanted = self._tasks_in(share)
        self._divide(wanted, assignment)
        self.stable.set()
        self.unstable_since = None
        self._take_up(wanted, self._kept if moves.cooperative else set(), unbroken=unbroken)
        self.member.at_least_once.resume()
        if not moves.again:
            self._report(assignment)
        self._take_part(moves)

    def _holdings(self) -> Holdings:
        followers = self.followers.by_task
        holders: list[TaskLifecycle | Follower] = [*self.lifecycles.values(), *followers.values()]
        return Holdings(
            kept=sorted(self._kept),
            warm=[each.id for each in holders if each.warm],
            copies=list(followers),
            stateful=[at for at, stage in enumerate(self._offered.plan.stages) if stage.stateful],
            standby_replicas=self._context.settings.standby_replicas,
            leaving=self.leaving,
        )

    async def _release(self, released: list[TaskLifecycle]) -> None:
        """Leaves nothing of these tasks to do or to send, as far as the broker allows."""
        at_least_once = self.member.at_least_once
        sent = None if all(each.stage.transactional for each in released) else at_least_once.send_now()
        with anyio.move_on_after(_REVOKE_TIMEOUT):
            await self.commit(released)
            if sent and not (at_least_once.settled or at_least_once.broken):
                await asyncio.wait([sent])
        # Sent any later, these outputs could land after those of the next owner.
        if sent and not (sent.done() or at_least_once.settled or self._left):
            for lifecycle in self.lifecycles.values():
                if not lifecycle.stage.transactional:
                    lifecycle.end(Stale("the broker did not take its outputs before a rebalance"))
            await at_least_once.discard()

    def _keep_nothing(self) -> None:
        self._kept = set()
        for task in self.tasks():
            task.hold(Hold.REBALANCE, True)

    def _take_part(self, moves: Moves) -> None:
        self.moves = moves
        self._kept = set(self.lifecycles).difference(moves.release) if moves.cooperative else set()
        if self._kept:
            partitions = [partition for task in self._kept for partition in self.lifecycles[task].feeds]
            self.member.consumer.keep(partitions, self._keep_nothing)
        followed = {task: self._programs[self._offered.feeds[task.topic].stage] for task in _tasks(moves.follow)}
        self.followers.follow(followed, self.member, self._chores)
        self.followers.watch(_tasks(moves.awaited), self.subscribe, self._chores)
        if self._offer.holdings and self._offer.holdings.leaving and not moves.stay:
            self._relieved.set()
        if moves.again:
            self._rejoin = asyncio.get_running_loop().call_later(self._rejoin_after, self.subscribe)
        least, most = _REJOIN_AFTER
        self._rejoin_after = min(2 * self._rejoin_after, most) if moves.again else least

    def _cancel_rejoin(self) -> None:
        self.followers.stop_watching()
        if self._rejoin:
            self._rejoin.cancel()

    def _tasks_in(self, share: Share) -> dict[Partition, dict[Partition, Feed]]:
        given = set(share.partitions)
        tasks = {}
        for unit in (unit for stage in self._offered.units for unit in stage):
            for task in sorted(partition for partition in given if partition.topic == unit[0]):
                partitions = [Partition(topic, task.number) for topic in unit]
                tasks[task] = {each: self._offered.feeds[each.topic] for each in partitions if each in given}
        return tasks

    def _take_up(
        self, wanted: Mapping[Partition, dict[Partition, Feed]], kept: set[Partition], *, unbroken: bool
    ) -> None:
        """No other worker has had the `kept` tasks, even if this one has missed the terms of a generation."""
        for task, lifecycle in list(self.lifecycles.items()):
            # One that is still being taken over may have read progress that another worker has since moved on.
            if list(wanted.get(task, ())) != list(lifecycle.feeds) or not (unbroken or lifecycle.task):
                self.lifecycles.pop(task).stop("it has moved")
        for lifecycle in self.lifecycles.values():
            lifecycle.carry_on(unbroken=unbroken or lifecycle.id in kept)
        for task, feeds in wanted.items():
            if task not in self.lifecycles:
                program = self._programs[feeds[task].stage]
                follower = self.followers.promote(task)
                lifecycle = TaskLifecycle(self._context, self._capacity, self.member, program, feeds, follower)
                self.lifecycles[task] = lifecycle
                self._chores.start(lifecycle.run())
        self._by_partition = {partition: each for each in self.lifecycles.values() for partition in each.feeds}

    def _divide(self, wanted: Mapping[Partition, dict[Partition, Feed]], assignment: Assignment) -> None:
        stages = [feeds[task].stage for task, feeds in wanted.items()]
        counts = {}
        for stage, units in zip(self._offered.plan.stages, self._offered.units, strict=True):
            own = stages.count(stage)
            counts[stage.name] = (own, max(own, sum(assignment.counts.get(unit[0], 0) for unit in units)))
        stateful = sum(stage.stateful for stage in stages)
        self._capacity.divide(counts, stateful, self._context.settings.cache_bytes)

    def _report(self, assignment: Assignment) -> None:
        """The rebalances that only end a move make no storm."""
        now = self._now()
        self._recent = [when for when in self._recent[-_STORM:] if when > now - 60]
        if not self.moves.again:
            self._recent.append(now)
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


def _tasks(names: list[TaskName]) -> list[Partition]:
    return [Partition(*name) for name in names]

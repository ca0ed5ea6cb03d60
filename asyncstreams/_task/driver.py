"""A running task's shell: it does the waiting that the core asks for, and readies the task's part of each commit."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from asyncstreams._broker.protocol import Consumer, Fetched, Partition
from asyncstreams._broker.spool import Spool
from asyncstreams._calls.checkpoint_rows import TaskCheckpoints
from asyncstreams._codecs import Pending
from asyncstreams._core.buffer import BufferShare
from asyncstreams._core.inputs import InputQueue
from asyncstreams._core.job import Job, Operator
from asyncstreams._core.outbox import Outbox
from asyncstreams._core.phase import Hold, Life
from asyncstreams._core.ports import Committing
from asyncstreams._core.task import Task
from asyncstreams._formats.progress import Progress
from asyncstreams._state import grace
from asyncstreams._state.local import LocalState
from asyncstreams._state.pages import ColdPages
from asyncstreams._task.background import Background
from asyncstreams._task.cancelling import Cancelling, Conclude
from asyncstreams._task.checkpoint_expiry import CheckpointExpiry
from asyncstreams._task.checkpoint_reads import keep_reading
from asyncstreams._task.context import Capacity, WorkerContext
from asyncstreams._task.copartition import CopartitionCheck
from asyncstreams._task.failures import FailurePolicy
from asyncstreams._task.headroom import Headroom
from asyncstreams._task.idleness import IdleDrift
from asyncstreams._task.parking import Parking
from asyncstreams._task.program import Program
from asyncstreams._task.recovery import Start
from asyncstreams._task.restore import bookmark
from asyncstreams._task.superseding import Superseding
from asyncstreams._task.watermarks import Announcer, Upstream
from asyncstreams._topics.layout import CHECKPOINTS

_LONGEST_ALARM = 3600  # The wall clock may be set meanwhile.


class Takeover(NamedTuple):
    """What taking a task over has found."""

    life: Life
    starts: list[Start]
    state: LocalState | None


class TaskDriver:
    def __init__(
        self,
        context: WorkerContext,
        capacity: Capacity,
        program: Program,
        takeover: Takeover,
        consumer: Consumer,
        outbox: Outbox,
        commits: Committing,
        failures: FailurePolicy,
        background: Background,
    ) -> None:
        self.background = background
        self.state = state = takeover.state
        self.ending: BaseException | None = None  # Why the task was closed.
        self._context = context
        self._capacity = capacity
        self._consumer = consumer
        self.upstream = Upstream(context.topics.layout, [])
        self._failures = failures
        self._loop = asyncio.get_running_loop()
        self._alarm: asyncio.Handle | None = None
        self._awaited: dict[Callable[[], Awaitable[None]], list[Job]] = {}
        self._queues = {
            partition: InputQueue(partition, program.input(feed), consumer, progress, end)
            for partition, feed, progress, end in takeover.starts
        }
        self.task = task = Task(
            program.spec,
            takeover.life,
            list(self._queues.values()),
            state.cache if state else None,
            scheduler=capacity.runners.scheduler,
            buffer=BufferShare(capacity.buffer),
            outbox=outbox,
            commits=commits,
            io=self,
            tracer=program.tracer,
            now=self._loop.time,
        )
        task.remade = dict(context.source_ids.remade)
        self._cancelling = Cancelling(capacity, task)
        sources = {feed.topic: program.sources[feed.topic] for _, feed, _, _ in takeover.starts if feed.input.supersede}
        self._superseding = Superseding(task, sources, self._cancelling, self.jobs) if sources else None
        stage = program.stage
        self.parking = None
        if state and stage.parks:
            self.parking = Parking(
                context,
                capacity,
                task,
                state,
                program.calls,
                self._superseding,
                background,
                has_tenants=stage.has_tenants,
            )
        task.intake.overflow = self.parking
        self.checkpoints = self._open_checkpoints(state, commits) if state and stage.checkpoints else None
        for store in (store for store in program.stores.values() if store.cold):
            task.pages = state and ColdPages(state, store, task.relieve_cache)
            task.headroom = Headroom(context, list(stage.feeds), commits)
        joins = any(node.kind == "join" for node in stage.nodes)
        self._copartition = CopartitionCheck(task, context.topics.layout, context.warnings) if joins else None
        self.announcer = Announcer(context, stage, task, outbox, self.parking)
        self.drift = IdleDrift(context.environment, takeover.starts, task, consumer, background)
        self._inherit(program)
        self.follow_layout()
        self._ring()

    # What the group's member asks.

    def receive(self, fetched: Fetched) -> None:
        queue = self._queues[fetched.partition]
        queue.receive(self._superseding.sift(queue, fetched) if self._superseding else fetched)
        if fetched.records:
            self.drift.heard_from(queue)
        self.task.wake()

    def follow_layout(self) -> None:
        if event_time := self.task.event_time:
            self.upstream = Upstream(self._context.topics.layout, [queue.origin.topic for queue in event_time.inputs])
            event_time.expect(list(self.upstream.channels))

    def abandon_calls(self) -> None:
        """Cancels the calls in progress. Their keys stay taken until they have ended."""
        self.task.hold(Hold.ABANDONED, True)
        for job in self._capacity.runners.calling():
            job.dropped |= job.task is self.task
        self._capacity.runners.interrupt_dead()

    def end(self, reason: BaseException) -> None:
        """Closes the task at once."""
        if self.task.closed:
            return
        self.ending = reason
        self.task.close()
        self.abandon_calls()
        self.background.cancel()
        self._capacity.limits.purge()
        if self.checkpoints:
            self.checkpoints.close()
        if self._alarm:
            self._alarm.cancel()
        for partition in self._queues:
            self._consumer.pause(partition)
        for job in self.jobs():
            job.behind = None  # A long chain would be freed recursively.
            self._capacity.runners.retry_timers.cancel(job)  # Its retry may be hours away, and holds the task's state.
            if job.call is not None and hasattr(job.call, "close"):
                job.call.close()

    def cancel(self, job: Job, conclude: Conclude) -> bool:
        """Ends a record with no effects but those of `conclude`, which gets a job of it once its call has ended.

        False for a timer, and for a record that has finished or has been cancelled already.
        """
        return self._cancelling.cancel(job, conclude)

    def jobs(self) -> list[Job]:
        return self.task.jobs() + (list(self.parking.loaded.values()) if self.parking else [])

    # What a transaction asks.

    def seal(self, metadata_limit: int) -> tuple[dict[Partition, Progress], dict[Partition, Spool]]:
        """Closes the open commit. Returns the progress and the changelog records that go with the outbox as it is."""
        task = self.task
        cuts = task.cut()
        if self.parking:
            self.parking.attempts.save(cuts)
        self.announcer.announce(cuts, metadata_limit)
        changelogs = task.cache.seal(self._context.environment.wall()) if task.cache else {}
        if self.parking:
            self.parking.stored.sealed()
        if self.checkpoints:
            self.checkpoints.sealed()
        if Hold.STATE in task.holds:
            task.hold(Hold.STATE, False)
        return cuts, {Partition(topic, task.number): records for topic, records in changelogs.items()}

    async def save(self, ends: dict[str, int]) -> None:
        """The broker has the sealed commit, whose changelogs end here."""
        if self.checkpoints:
            self.checkpoints.committed()
        if self.state:
            await self.state.save({topic: bookmark(self._context, topic, end) for topic, end in ends.items()})
        if self.parking and ends:
            await self.parking.saved()
            self.task.wake()

    # What the core asks: see `TaskIO`.

    def load_keys(self, keys: list[bytes]) -> None:
        if state := self.state:
            self.background.start(self._proceed_after(lambda: state.load(keys)))

    def load_timers(self, clock: int) -> None:
        if state := self.state:
            self.background.start(self._proceed_after(lambda: state.turn_page(clock)))

    def load_codec(self, pending: Pending) -> None:
        self.background.start(self._proceed_after(pending.wait))

    def check_upstream(self) -> None:
        self.background.start(self._proceed_after(self._vouch))

    def resume_after(self, pending: Pending, job: Job) -> None:
        """Jobs that wait for the same thing share the wait. One that joins too late for its own answer asks again."""
        if pending.wait not in self._awaited:
            self._awaited[pending.wait] = []
            self.background.start(self._resume_after(pending.wait))
        self._awaited[pending.wait].append(job)

    def wake_at(self, wall: int) -> None:
        if self._alarm:
            self._alarm.cancel()
        delay = (wall - self._context.environment.wall()) / 1000
        self._alarm = self._loop.call_later(min(max(delay, 0), _LONGEST_ALARM), self._ring)

    def give_up(self, job: Job, operator: Operator, error: BaseException, attempts: int) -> Operator | None:
        return self._failures.give_up(job, operator, error, attempts)

    def postponed(self, job: Job) -> None:
        if self._superseding:
            self._superseding.postponed(job)

    def check_key(self, queue: InputQueue, key: bytes) -> bool:
        return self._copartition is not None and self._copartition.check(queue, key)

    def _inherit(self, program: Program) -> None:
        """Takes on what earlier owners have left: calls that still run on this worker, and shorter graces."""
        task = self.task
        for job in self._capacity.runners.calling():
            if job.task.id == task.id:
                task.adopt(job)
        if event_time := task.event_time:
            found = [queue.tracker.recovered for queue in event_time.inputs]
            event_time.periods = grace.take_over(program.stores.values(), task.number, found, event_time.clock.time)

    def _open_checkpoints(self, state: LocalState, commits: Committing) -> TaskCheckpoints:
        store = state.cache.stores[CHECKPOINTS.encode()]
        resume = self._capacity.runners.scheduler.resume
        checkpoints = TaskCheckpoints(self.task, state.cache, store, commits, resume, self._context.environment.wall)
        self.task.checkpoints = checkpoints
        self.background.start(keep_reading(checkpoints, state))
        self.background.start(CheckpointExpiry(self._context, self.task, state, checkpoints).run())
        return checkpoints

    async def _proceed_after(self, work: Callable[[], Awaitable[object]]) -> None:
        await work()
        self.task.proceed()

    async def _resume_after(self, work: Callable[[], Awaitable[None]]) -> None:
        await work()
        for job in self._awaited.pop(work):
            self._capacity.runners.scheduler.resume(job)

    async def _vouch(self) -> None:
        context = self._context
        upstream = self.upstream
        received = {queue: queue.position for queue in self.task.queues}
        partitions = sorted(upstream.partitions)
        ends = await context.outage.outlast(
            lambda: context.broker.end_offsets(partitions, committed=context.reads_committed)
        )
        if event_time := self.task.event_time:
            event_time.vouch(upstream.to_read(ends))
        for queue, position in received.items():
            queue.vouched_to = position

    def _ring(self) -> None:
        if timers := self.task.timers:
            timers.ring(self._context.environment.wall())
            self.task.wake()

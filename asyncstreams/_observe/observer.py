"""Watches one worker: keeps its history, and builds its status."""

import logging
import time
from collections import deque
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager, suppress

from asyncstreams import _build
from asyncstreams._api.errors import AsyncStreamsError
from asyncstreams._broker.protocol import Partition
from asyncstreams._core.phase import Hold
from asyncstreams._core.task import Task
from asyncstreams._formats.controls import Pause
from asyncstreams._observe import offsets, survey
from asyncstreams._observe.complaints import Complaints
from asyncstreams._observe.controls import in_force
from asyncstreams._observe.losses import Losses
from asyncstreams._observe.meter import Meter, Reading
from asyncstreams._observe.offsets import Offsets
from asyncstreams._observe.pauses import Pauses
from asyncstreams._observe.phases import is_ready, outage, phase
from asyncstreams._observe.remedies import with_commands
from asyncstreams._observe.sampler import Sampler
from asyncstreams._observe.snapshot import JobSnapshot
from asyncstreams._observe.status import Status, Verdict
from asyncstreams._observe.tenants import TenantSurvey
from asyncstreams._observe.text import secrets_of
from asyncstreams._observe.verdicts import Findings, judge
from asyncstreams._task.background import background
from asyncstreams._task.lifecycle import TaskLifecycle
from asyncstreams._worker.worker import Worker

log = logging.getLogger("asyncstreams")

_HISTORY = 300
_STARVED_FOR = 3  # Readings in a row.
_CHECK_EVERY = 10


class Observer:
    latest: tuple[Status, Reading]  # From the last `survey`.

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._context = worker.context
        self._alone = worker.context.environment.stopwatch is time.perf_counter
        self.sampler = Sampler(worker, alone=self._alone)
        self._meter = Meter(worker)
        self._history: deque[tuple[int, float, int, int]] = deque(maxlen=_HISTORY)
        self._unread: dict[Partition, Offsets] = {}  # What the broker last said of partitions that have no task yet.
        self._ends: dict[Partition, int] = {}  # And of those that are paused.
        self._unanswered: dict[Partition, float] = {}
        self._starved = 0
        self._last = self._checked = self._meter.read([])
        self._losses = Losses(worker.plan, self._context.settings.dead_letter, self._last)
        self._complaints = Complaints()

    @asynccontextmanager
    async def watching(self) -> AsyncIterator[None]:
        async with background(lambda error: log.error("The status is no longer updated.", exc_info=error)) as chores:
            chores.start(self._keep_reading())
            chores.start(self._keep_asking())
            self.sampler.start()
            try:
                yield
            finally:
                self.sampler.stop()

    @property
    def fault(self) -> str | None:
        """Why a restart would help. Any thread may ask."""
        if failure := self._context.shutdown.failure:
            return f"The worker is stopping on {type(failure).__name__}."
        if (silence := self.sampler.silence) > 3 * self._context.settings.session_timeout:
            return f"The event loop has been blocked for {silence:.0f} s."
        return None

    @property
    def ready(self) -> bool:
        """Any thread may ask."""
        return is_ready(self._worker)

    def status(self) -> Status:
        return self.survey()[0]

    def without_user_data(self) -> Status:
        """Keys are only marks, and errors only types."""
        return self._survey(private=True)[0]

    def survey(self) -> tuple[Status, Reading]:
        self.latest = self._survey(private=False)
        return self.latest

    def _survey(self, *, private: bool) -> tuple[Status, Reading]:
        worker = self._worker
        membership = worker.membership
        capacity = worker.capacity
        known = self._offsets()
        now = self._meter.read(membership.tasks())
        then = self._meter.earlier(now.at)
        found = self._findings(known, now, then, private=private)
        status = Status(
            group=self._context.settings.group,
            verdict=self._verdict(found),
            healthy=self.fault is None,
            ready=self.ready,
            workers=found.workers,
            finished=now.finished,
            repartitioned=now.repartitioned,
            sent=self._context.sender.queue.sent,
            queries_answered=worker.queries_answered,
            rate=_rate(now, then),
            backlog=found.backlog,
            lag=sum(each.lag for each in known.values()),
            backlog_known=self._knows(known) and not outage(worker, self._unanswered),
            running=capacity.runners.scheduler.running,
            concurrency=capacity.runners.scheduler.slots,
            buffered=capacity.buffer.used.records,
            buffer_records=capacity.buffer.limit.records,
            loop_load=found.load,
            build=_build.running(),
            rebalances=membership.rebalances,
            steps=tuple(found.steps.values()),
            partitions=tuple(sorted(found.partitions, key=lambda each: (each.topic, each.partition))),
            standbys=survey.standbys(membership.followers),
            tenants=found.tenants.listed(),
            active_tenants=len(found.tenants.records),
            paused_tenants=len(found.tenants.paused),
            controls=() if private else tuple(in_force(worker.plan, worker.controls.board)),
            history=tuple(self._history),
        )
        return status, now

    def _findings(self, known: dict[Partition, Offsets], now: Reading, then: Reading, *, private: bool) -> Findings:
        worker = self._worker
        membership = worker.membership
        capacity = worker.capacity
        tasks = membership.tasks()
        snapshot = JobSnapshot(
            membership.drivers(), worker.loop.time(), secrets_of(self._context.settings), private=private
        )
        timers = [lifecycle.committer.timer for lifecycle in self._lifecycles() if lifecycle.task]
        commits = [worker.loop.time() - timer.began for timer in timers if timer.began is not None]
        steps = {step.name: step for step in survey.steps(worker, snapshot, now, then)}
        snapshot.find_overdue(steps)
        return Findings(
            worker.plan,
            capacity,
            tasks,
            snapshot,
            tenants=TenantSurvey(snapshot, capacity.runners.tenants),
            pauses=Pauses(
                worker.controls.board.all(Pause), snapshot, self._context.environment.wall(), private=private
            ),
            calls=[call for program in worker.programs.values() for call in program.calls],
            set_rates=worker.controls.overrides.rates,
            steps=steps,
            partitions=[
                each for lifecycle in self._lifecycles() for each in survey.partitions(lifecycle, snapshot, known)
            ],
            progresses=now.progress > then.progress,
            backlog=sum(each.backlog for each in known.values()),
            workers=len(membership.assignment.workers) if membership.assignment else 0,
            load=self.sampler.load if self._alone else 0,
            shares=self.sampler.shares,
            starved=self._starved >= _STARVED_FOR,
            holdups=self._context.broker.holdups(),
            uncommitted=bool(commits) or any(task.dirty for task in tasks),
            committing=max(commits, default=0),
            losing=self._losses.verdict(now, steps),
        )

    def _verdict(self, found: Findings) -> Verdict:
        return self.sampler.blocked or phase(self._worker, self._unanswered) or with_commands(judge(found), found)

    def _lifecycles(self) -> list[TaskLifecycle]:
        return list(self._worker.membership.lifecycles.values())

    def _knows(self, known: Collection[Partition]) -> bool:
        feeds = (partition for lifecycle in self._lifecycles() for partition in lifecycle.feeds)
        return self._worker.membership.assignment is not None and all(partition in known for partition in feeds)

    def _offsets(self) -> dict[Partition, Offsets]:
        known: dict[Partition, Offsets] = {}
        for lifecycle in self._lifecycles():
            if (task := lifecycle.task) is None:
                known |= {each: self._unread[each] for each in lifecycle.feeds if each in self._unread}
                continue
            stored = lifecycle.committer.stored
            for queue in task.queues:
                partition = queue.partition
                end, parked = self._ends.get(partition, 0), task.parked * (partition == task.id)
                known[partition] = offsets.of_queue(queue, stored.get(partition), end, parked)
        return known

    async def _keep_reading(self) -> None:
        while True:
            await self._context.environment.rest(1)
            tasks, known = self._worker.membership.tasks(), self._offsets()
            self._meter.keep(now := self._meter.read(tasks))
            self._losses.keep(now)
            backlog, lag = sum(each.backlog for each in known.values()), sum(each.lag for each in known.values())
            if self._knows(known):
                self._history.append((self._context.environment.wall() // 1000, _rate(now, self._last), backlog, lag))
            self._last = now
            self._note_fetching(tasks, now.at)
            if now.at >= self._checked.at + _CHECK_EVERY:
                stalled, self._checked = now.progress == self._checked.progress, now
                has_work = bool(backlog or not self.ready)
                self._complaints.consider(self.status().verdict, now.at, stalled=stalled and has_work)

    def _note_fetching(self, tasks: list[Task], now: float) -> None:
        reading = [(task, queue) for task in tasks if Hold.REBALANCE not in task.holds for queue in task.queues]
        silent = [
            each.partition
            for task, each in reading
            if not (each.paused or self._worker.membership.member.consumer.in_touch(each.partition))
        ]
        self._unanswered = {partition: self._unanswered.get(partition, now) for partition in silent}
        starved = any(queue.lagging and not queue.inbox for _, queue in reading)
        self._starved = self._starved + 1 if starved else 0

    async def _keep_asking(self) -> None:
        """A partition that is paused or restoring is not fetched, and that is just when its backlog grows."""
        context = self._context
        committed = context.reads_committed
        while True:
            await context.environment.rest(1)
            unread = [
                partition for lifecycle in self._lifecycles() if not lifecycle.task for partition in lifecycle.feeds
            ]
            paused = [
                queue.partition for task in self._worker.membership.tasks() for queue in task.queues if queue.paused
            ]
            with suppress(AsyncStreamsError):
                self._ends = await context.broker.end_offsets(paused, committed=committed) if paused else {}
                self._unread = await offsets.from_broker(context.broker, unread, committed=committed) if unread else {}


def _rate(now: Reading, then: Reading) -> float:
    return (now.finished - then.finished) / (now.at - then.at) if now.at > then.at else 0

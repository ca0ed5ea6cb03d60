"""A task: one stage on one partition number, for as long as this worker's claim to it holds.

`next_job` and `finish` are the two ends of a job's life. Both are synchronous, so a cut, which is too, sees each
record either with all of its effects in the open commit or with none. A task that loses its claim is closed and
never opened again, so a late result has nowhere to go.
"""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from asyncstreams._broker.protocol import Partition
from asyncstreams._codecs import Pending
from asyncstreams._core.buffer import BufferShare
from asyncstreams._core.event_time import EventTime
from asyncstreams._core.inputs import InputQueue
from asyncstreams._core.intake import Intake
from asyncstreams._core.job import Job, Operator, Owner, RetryState, Wait
from asyncstreams._core.lanes import Lanes
from asyncstreams._core.outbox import Outbox
from asyncstreams._core.phase import Hold, Life, Phase
from asyncstreams._core.ports import Committing, TaskIO, Tracer
from asyncstreams._core.scheduler import Scheduler
from asyncstreams._core.timers import Timers
from asyncstreams._formats import names
from asyncstreams._formats.progress import Progress
from asyncstreams._state.cache import StateCache


class StageSpec(NamedTuple):
    group: str
    name: str
    follows_time: bool
    has_timers: bool
    keeps_order: Callable[[], bool] | None  # Whether the partition's order must survive a key_by, if it may have to.
    keyed: bool = True  # False if it stores nothing by key, so that no job needs its key's state.


class Task(Owner):
    def __init__(
        self,
        stage: StageSpec,
        life: Life,
        queues: list[InputQueue],
        cache: StateCache | None,
        *,
        scheduler: Scheduler,
        buffer: BufferShare,
        outbox: Outbox,
        commits: Committing,
        io: TaskIO,
        tracer: Tracer | None,
        now: Callable[[], float],
    ) -> None:
        super().__init__(stage.group, stage.name, queues[0].partition)
        self.origin = names.origin(self.id.topic, self.number)
        self.life = life
        self.queues = queues
        self.cache = cache
        self.buffer = buffer
        self.event_time = EventTime(queues) if stage.follows_time else None
        self.timers = Timers(cache) if cache is not None and stage.has_timers else None
        self.intake = Intake(queues, cache if stage.keyed else None, self.event_time, self.timers, scheduler, io)
        self.lanes = Lanes()
        self.holds: set[Hold] = set()
        self.finished = 0
        self.repartitioned = 0  # Those among them that came through a key_by.
        self._repartitions = [queue.origin for queue in queues if queue.is_repartition] or None
        self.dirty = False  # Whether there is something to commit.
        self.full = False  # It may have more to admit, and goes on when a job finishes.
        self._keeps_order = stage.keeps_order
        self._scheduler = scheduler
        self._outbox = outbox
        self._commits = commits
        self._io = io
        self._tracer = tracer
        self._now = now
        self._ready: deque[Job] = deque()  # Jobs that are first in their lanes.
        self._crowded: deque[Job] = deque()  # Those that wait for room.
        self._queued = 0  # The jobs in those two. Compiled, a deque's length costs a call.
        self._held: list[Job] = []
        self._blockers: set[Job] = set()  # Jobs that nothing may overtake.
        self.leftovers: set[Job] = set()
        self._finishing = True
        life.move(Phase.RUNNING)

    @property
    def closed(self) -> bool:
        return self.life.phase is Phase.CLOSED

    @property
    def draining(self) -> bool:
        return self.life.phase is Phase.DRAINING

    @property
    def parked(self) -> int:
        overflow = self.intake.overflow
        return 0 if overflow is None else overflow.count

    @property
    def recovering(self) -> bool:
        """Whether records that an earlier owner left unfinished are still to be admitted."""
        return any(queue.recovering for queue in self.queues)

    @property
    def timers_due(self) -> bool:
        if self.timers is None or self.event_time is None:
            return False
        return bool(self.timers.firing) or self.timers.any_due(self.event_time.clock.time)

    def precedes(self, table: str) -> bool:
        return self.event_time is not None and self.event_time.precedes(table)

    def jobs(self) -> list[Job]:
        """The unfinished ones, but for those that are back from parking."""
        jobs = [job for queue in self.queues for job in queue.tracker.unfinished.values()]
        return jobs if self.timers is None else jobs + list(self.timers.firing.values())

    # A job's life.

    def next_job(self) -> Job | None:
        if self._queued and (job := self._next_ready()) is not None:
            return job
        if self.life.phase is not Phase.RUNNING or self.intake.waiting:
            self.has_turn = False
            return None
        self.touch()
        if self.timers is not None and self.timers.move_alarm():
            self._io.wake_at(self.timers.alarm)
        self.full = bool(self._blockers) or not self._has_room()
        job = None if self.full else self.intake.next_job(self)
        if job is not None:
            return self._admit(job)
        if self.full or self.intake.exhausted:
            self._rest()
        return None

    def may_start(self, job: Job) -> bool:
        if self.life.phase is Phase.RUNNING or (self._finishing and (job.underway or job.operator is None)):
            return True
        self._set_aside(job)
        return False

    def may_expand(self, job: Job) -> bool:
        """A job that has begun to expand goes on, so that those which wait always have one to wait for."""
        if job.expansion or job.call is not None or self.buffer.has_room_to_expand:
            return True
        job.waits_for = Wait.ROOM
        if job.underway:  # Its results take memory already, so no further call goes before it.
            self._crowded.appendleft(job)
        else:
            self._crowded.append(job)
        self._queued += 1
        return False

    def keep(self, job: Job) -> None:
        if self.closed:
            return
        if not job.listed:
            self.enlist(job)
        if (job.todo or job.outputs or job.batched or job.expansion) and job.waits_for is not Wait.ROOM:
            self.buffer.measure(job)
        if self._keeps_order is not None and job.record is not None:
            if _waits_briefly(job) and self._keeps_order():
                self._blockers.add(job)
            else:
                self._unblock(job)

    def postponed(self, job: Job, retries: RetryState, delay: float) -> None:
        overflow = self.intake.overflow
        if overflow is not None and job.record is not None and not job.dead:
            overflow.postponed(job, retries, delay)
        self._io.postponed(job)

    def finish(self, job: Job) -> None:
        if job.dropped:
            self._finish_leftover(job)
        elif not self._finishing:
            self.keep(job)
            self._set_aside(job)
        else:
            self._apply(job)
            if job.listed:
                self.unlist(job)
                self._release_lane(job)
            self.touch()

    def settle(self, job: Job) -> None:
        self._commit_effects(job)
        job.outputs.clear()
        job.output_size = 0
        job.undo = None
        self.touch()

    def leave_lane(self, job: Job) -> None:
        self._release_lane(job)
        job.lane = None
        job.since = self._now()  # It is getting on, and the status must not call it stuck.

    def wait_for_codec(self, job: Job, pending: Pending) -> None:
        job.waits_for = Wait.CODEC
        if not self.closed:
            self._io.resume_after(pending, job)

    def give_up(self, job: Job, operator: Operator, error: BaseException, attempts: int) -> Operator | None:
        job.waits_for = Wait.TASK
        return self._io.give_up(job, operator, error, attempts)

    # Unfinished jobs.

    def enlist(self, job: Job) -> bool:
        """Lists a job as unfinished and puts it in its lane. Says whether it is first there."""
        self._list(job)
        job.queued_in_lane = not self.lanes.join(job)
        if job.queued_in_lane:
            job.waits_for = Wait.LANE
        return not job.queued_in_lane

    def unlist(self, job: Job) -> None:
        del job.ledger[job.entry]
        job.listed = False
        self.buffer.remove(job)
        if self.checkpoints is not None:
            self.checkpoints.let_go(job)
        if self._keeps_order is not None:
            self._unblock(job)
        if self.full or self._queued:
            self.wake()

    def start(self, job: Job) -> None:
        """Makes the first job of a lane ready, or before it the key's first timer that is due."""
        if self.timers is not None and job.state is not None and (job.state.due <= job.time or job.wall):
            job.waits_for = Wait.LANE
            job = self.timers.first_before(job, job.state)
            if not job.listed:
                self._list(job)
        self._make_ready(job)

    def adopt(self, leftover: Job) -> None:
        """Keeps a key taken until a call that an earlier claim to this task could not cancel has ended."""
        leftover.task = self
        leftover.behind = None
        self.leftovers.add(leftover)
        self.lanes.join(leftover)

    # The task's life.

    def wake(self) -> None:
        """Something has changed that may let it admit more."""
        self._scheduler.schedule(self)

    def proceed(self) -> None:
        self.intake.waiting = False
        self.wake()

    def touch(self) -> None:
        if not self.dirty:
            self.dirty = True
            self._commits.changed()

    def cut(self) -> dict[Partition, Progress]:
        """The progress that the effects in the outbox and the open commit amount to."""
        self.dirty = False
        cuts = {queue.partition: queue.tracker.cut(queue.next_offset) for queue in self.queues}
        cuts[self.id].parked = self.parked
        cuts[self.id].timers_due = self.timers_due
        if self.event_time is not None:
            for queue in self.queues:
                self.event_time.save(queue, cuts[queue.partition])
        return cuts

    def hold(self, reason: Hold, on: bool) -> None:
        """Stops jobs from starting or finishing, or lets them again. Calls in progress go on."""
        if self.closed:
            return
        if on:
            self.holds.add(reason)
        else:
            self.holds.discard(reason)
        self._finishing = not self.holds
        if not self.draining:
            self.life.move(Phase.SUSPENDED if self.holds else Phase.RUNNING)
        if self._finishing:
            held = self._held
            self._held = []
            for job in held:
                self._make_ready(job)
            self.wake()

    def drain(self) -> None:
        """Lets running calls finish, and starts no more."""
        self.life.move(Phase.DRAINING)

    def close(self) -> None:
        self.life.move(Phase.CLOSED)
        self._finishing = False
        self.buffer.close()
        if self.cache is not None:
            self.cache.close()
        self._ready.clear()
        self._crowded.clear()
        self._queued = 0

    def relieve_cache(self, cache: StateCache) -> None:
        """Commits early when unsaved state fills the cache, and waits if that is not enough."""
        if cache.unsaved > cache.max_unsaved >> 1:
            self._commits.hurry()
            if cache.unsaved > cache.max_unsaved:
                self.hold(Hold.STATE, True)

    def _next_ready(self) -> Job | None:
        if self._ready:
            self._queued -= 1
            return self._ready.popleft()
        if self.buffer.has_room_to_expand:
            self._queued -= 1
            return self._crowded.popleft()
        return None

    def _has_room(self) -> bool:
        overflow = self.intake.overflow
        return self.buffer.has_room or (overflow is not None and overflow.make_room())

    def _admit(self, job: Job) -> Job | None:
        """Returns the job if nothing of its key comes before it."""
        if job.leads:
            job.leads = not (self.buffer.used.records or self.parked)
        overflow = self.intake.overflow
        if overflow is not None and overflow.take(job):
            return None
        if self._tracer is not None:
            self._tracer.begin(job)
        timers_first = job.state is not None and (job.state.due <= job.time or job.wall > 0)
        if not (timers_first or self.lanes.is_busy(job.lane)):
            return None if overflow is not None and job.recalled is not None and overflow.resume_wait(job) else job
        if self.enlist(job):
            self.start(job)
        return None

    def _rest(self) -> None:
        self.has_turn = False
        self.full = self.full or any(queue.inbox for queue in self.queues)

    def _list(self, job: Job) -> None:
        job.listed = True
        job.ledger[job.entry] = job
        job.since = self._now()
        self.buffer.add(job)

    def _make_ready(self, job: Job) -> None:
        job.waits_for = Wait.SLOT
        self._ready.append(job)
        self._queued += 1
        self.wake()

    def _set_aside(self, job: Job) -> None:
        if not self.closed:
            if not job.listed:
                self.enlist(job)
            job.waits_for = Wait.TASK
            self._held.append(job)

    def _unblock(self, job: Job) -> None:
        if job in self._blockers:
            self._blockers.remove(job)
            self.wake()

    def _apply(self, job: Job) -> None:
        """Moves a finished job's effects into the open commit."""
        self.finished += 1
        if self._repartitions is not None and job.record is not None and job.partition in self._repartitions:
            self.repartitioned += 1
        if self._tracer is not None:
            self._tracer.end(job)
        if self.checkpoints is not None:
            self.checkpoints.finished(job)
        self._commit_effects(job)

    def _commit_effects(self, job: Job) -> None:
        if job.outputs:
            self._outbox.add(job.outputs, job.output_size)
        if job.state is None or self.cache is None:
            return
        if job.undo:
            self.cache.commit(job.state, job.undo)
            self.relieve_cache(self.cache)
        if self.timers is not None and self.cache.note_dues(job.state):
            self.wake()

    def _release_lane(self, job: Job) -> None:
        overflow = self.intake.overflow
        if overflow is not None and overflow.count:
            overflow.finished(job)
        if (following := self.lanes.leave(job)) is not None:
            self.start(following)

    def _finish_leftover(self, job: Job) -> None:
        if job in self.leftovers and not self.closed:
            self.leftovers.remove(job)
            self._release_lane(job)


def _waits_briefly(job: Job) -> bool:
    """Any other wait may never end, so it delays only its own key, even where order is kept."""
    if job.waits_for is Wait.PAUSE:
        return not job.stalled
    if job.waits_for is Wait.BREAKER or job.waits_for is Wait.BUCKET or job.waits_for is Wait.TENANT_PAUSE:
        return False
    return job.retries is None or not job.retries.is_long

"""Which job goes next, and how many calls may run.

Tasks take turns, one job each, so partitions share the slots fairly. Jobs that have waited already, for a retry or
a limit, take their turns together as one more backlog.

Plain steps need no slot. A job that reaches a call when none is free waits here, and its backlog gets no turn until
it has one. So records are read only as fast as they can run, and each runs while it is still in the CPU's cache.

A tenant's job does not hold up its backlog, since another tenant's may be behind it. It waits in its tenant's line,
and the lines take turns. The buffer bounds them.
"""

from collections import deque
from collections.abc import Callable
from typing import Final

from asyncstreams._core.job import Backlog, Job, Wait
from asyncstreams._core.turns import Turns

_INVITED: Final = (Wait.GATE, Wait.BUCKET, Wait.TENANT)


class Resumed(Backlog):
    def __init__(self) -> None:
        super().__init__()
        self.jobs: deque[Job] = deque()

    def next_job(self) -> Job | None:
        job = self.jobs.popleft()
        self.has_turn = bool(self.jobs)
        return job


class Scheduler:
    """`wake` is called when there is work and no runner is looking for any."""

    def __init__(self, slots: int, wake: Callable[[], None]) -> None:
        self.slots = slots
        self.running = 0  # Calls that hold a slot. Above `slots` for a while after a lent one is taken back.
        self.lent = 0  # Calls that wait for a limit, and hold none meanwhile.
        self.pulling = 0  # Runners that are looking for a job, or have been woken to.
        self.in_hand: Job | None = None  # The job whose plain steps are running at this moment.
        self._wake = wake
        self._turns: list[Backlog] = []
        self._turn = 0
        self._resumed = Resumed()
        self._giver: Backlog = self._resumed  # Where the latest job came from.
        self._waiting: deque[tuple[Job, Backlog]] = deque()
        self.tenants: Turns[Job] = Turns()  # Their jobs that wait for a slot.
        self._tenants_went = False  # The jobs that have no tenant get every other slot.
        self._waiting_count = 0  # The jobs in those two. Compiled, a deque's length costs a call.

    @property
    def has_free_slot(self) -> bool:
        return self.running < self.slots

    @property
    def has_work(self) -> bool:
        return bool(self._turns) or (self._waiting_count > 0 and self.has_free_slot)

    @property
    def at_rest(self) -> bool:
        return not (self.running or self.lent or self.pulling or self.has_work)

    def schedule(self, backlog: Backlog) -> None:
        """Gives it turns until it has no more to do."""
        if not (backlog.has_turn or backlog.blocked):
            backlog.has_turn = True
            self._turns.append(backlog)
            self.wake()

    def resume(self, job: Job) -> None:
        """Takes back a job whose wait is over. It does not queue behind its task's backlog."""
        job.stalled = False
        if job.tenant is not None and job.waits_for in _INVITED:  # Others may wait for what it has been promised.
            self._line_up(job, True)
            self.wake()
            return
        job.waits_for = Wait.SLOT
        self._resumed.jobs.append(job)
        self.schedule(self._resumed)

    def wake(self) -> None:
        if not self.pulling and self.has_work:
            self._wake()

    def next_job(self) -> Job | None:
        """Gives one turn. That may bring no job though more are to come: see `has_work`."""
        job = self._unblock() if self._waiting_count and self.has_free_slot else self._take_turn()
        if job is None or job.dropped or not job.task.may_start(job):
            return None
        self.in_hand = job
        return job

    def wait_for_slot(self, job: Job) -> None:
        """For the job that `next_job` has just given."""
        if job.tenant is not None:
            self._line_up(job, not job.is_untouched)
            return
        backlog = self._giver
        if backlog.has_turn:
            backlog.has_turn = False
            self._turn = self._turns.index(backlog)  # The turn passes to whichever takes its place.
            self._turns.pop(self._turn)
        backlog.blocked = True
        job.waits_for = Wait.SLOT
        self._waiting.append((job, backlog))
        self._waiting_count += 1

    def purge(self) -> None:
        """Forgets the tenants' jobs that will never start."""
        self.tenants.keep(lambda job: not job.dead)
        self._waiting_count = len(self._waiting) + self.tenants.count

    def _line_up(self, job: Job, ahead: bool) -> None:
        job.waits_for = Wait.SLOT
        self.tenants.append(job.tenant_name, job, ahead)
        self._waiting_count += 1

    def _unblock(self) -> Job:
        self._waiting_count -= 1
        if self.tenants.count:
            self._tenants_went = not (self._tenants_went and self._waiting)
            if self._tenants_went:
                return self.tenants.popleft()
        job, backlog = self._waiting.popleft()
        self._giver = backlog
        backlog.blocked = False
        if backlog is not self._resumed or self._resumed.jobs:
            self.schedule(backlog)
        return job

    def _take_turn(self) -> Job | None:
        if not self._turns:
            return None
        if self._turn >= len(self._turns):
            self._turn = 0
        self._giver = backlog = self._turns[self._turn]
        job = backlog.next_job()
        if backlog.has_turn:
            self._turn += 1
        else:
            self._turns.pop(self._turn)
        return job

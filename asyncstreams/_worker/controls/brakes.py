"""Holds the jobs that a pause or a skip concerns.

`advance` asks an operator's brake before the job may go there. Operators have one only while something is paused or to
be skipped. A job that has made a call is stopped only before its next one, so a result that was paid for is written.
"""

from collections.abc import Callable, Mapping
from functools import partial

from asyncstreams._calls.call import Call
from asyncstreams._core.job import Job, Operator, Wait
from asyncstreams._core.scheduler import Scheduler
from asyncstreams._core.task import Task
from asyncstreams._plan import Stage
from asyncstreams._task.program import Program
from asyncstreams._worker.controls.selection import Selection

_FEW = 100


class Brakes:
    """`is_wanted` says whether a skip may take a job, and `on_wanted` is told when such a job has been stopped."""

    def __init__(
        self,
        programs: Mapping[Stage, Program],
        scheduler: Scheduler,
        is_wanted: Callable[[Job], bool],
        on_wanted: Callable[[], None],
    ) -> None:
        self.paused = Selection()
        self._programs = programs
        self._scheduler = scheduler
        self._is_wanted = is_wanted
        self._on_wanted = on_wanted
        self._held: dict[Job, None] = {}
        self._purge_at = _FEW

    @property
    def holds_any(self) -> bool:
        return any(not job.dead for job in self._held)

    def set(self, paused: Selection, *, skipping: bool) -> None:
        """Lets go of the jobs that are no longer concerned, in the order in which they were stopped."""
        self.paused = paused
        for program in self._programs.values():
            keeps_order = program.spec.keeps_order is not None
            program.set_brake(partial(self._stops, keeps_order) if skipping or not paused.is_empty else None)
        self.purge()
        for job in [job for job in self._held if job.operator is None or not self._concerns(job, job.operator)]:
            del self._held[job]
            self._scheduler.resume(job)

    def purge(self) -> None:
        """Forgets the jobs that were parked or cancelled, or whose tasks have closed."""
        self._held = {job: None for job in self._held if not job.dead}
        self._purge_at = 2 * len(self._held) + _FEW

    def _stops(self, keeps_order: bool, job: Job, operator: Operator) -> bool:
        if shed := operator.shed(job, lambda record: self._concerns(record, operator)):
            for record in shed:
                self._hold(record, keeps_order)
                record.task.keep(record)
            stops = not operator.stands_for(job)
        elif stops := self._concerns(job, operator):
            self._hold(job, keeps_order)
        if stops:
            operator.withdraw(job)
        return stops

    def _concerns(self, job: Job, operator: Operator) -> bool:
        if operator.name in self.paused.steps or self._is_wanted(job):
            return True
        return (job.is_untouched or isinstance(operator, Call)) and self.paused.has_record(job)

    def _hold(self, job: Job, keeps_order: bool) -> None:
        """Where a partition's order is kept, only the pause of a key or a tenant lets other records go by."""
        job.waits_for = Wait.PAUSE
        if self._is_wanted(job):
            job.stalled = False
            self._on_wanted()
        elif keeps_order:
            job.stalled = self.paused.singles_out(job)
        else:
            job.stalled = isinstance(job.task, Task) and self._may_start_over(job)
        self._held[job] = None
        if len(self._held) > self._purge_at:
            self.purge()

    def _may_start_over(self, job: Job) -> bool:
        """Parking must repeat no call that succeeded, or only those that a wait for a retry would have repeated."""
        is_retrying = job.record is not None and job.retries_here is not None
        return job.is_untouched or (is_retrying and self.paused.has_record(job))

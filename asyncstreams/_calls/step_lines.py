"""A step's way through the lines of `lines.py`. Only a step with a keyed `Limit` or `tenant_concurrency` has one."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

from asyncstreams._calls.limits import Limiter
from asyncstreams._calls.lines import BucketLine
from asyncstreams._calls.tenants import Tenants
from asyncstreams._core.job import Job


class StepLines:
    """Without `key`, its calls share the limiter's bucket for None."""

    def __init__(
        self,
        tenants: Tenants,
        limiter: Limiter | None,
        key: Callable[[Any], Hashable] | None,
        resume: Callable[[Job], None],
    ) -> None:
        self.key = key
        self._limiter = limiter
        self._tenants = tenants
        self._resume = resume
        self._lines: dict[tuple[Hashable, str | None], BucketLine] = {}
        self._reserved: dict[Job, BucketLine] = {}  # The line that each job was last sent to.

    def set_limiter(self, limiter: Limiter) -> None:
        """The jobs that wait for the old one ask again."""
        lines = self._lines
        self._limiter = limiter
        self._lines = {}
        self._reserved = {}
        for line in lines.values():
            while line.waiting.count:
                self._resume(line.waiting.popleft())

    def reserve(self, job: Job) -> bool:
        """Whether the job may go on to the gate. If not, a line keeps it."""
        if self._limiter is not None and not self._bucket_line(job, self._limiter).reserve(job):
            self._tenants.withdraw(job)
            return False
        return self._tenants.reserve(job)

    def admit(self, job: Job) -> None:
        """Spends what `reserve` has just promised."""
        if self._limiter is not None:
            line = self._reserved.pop(job)
            self._limiter.spend(line.key)
            line.release(job)
        self._tenants.admit(job)

    def leave(self, job: Job) -> None:
        self._tenants.leave(job)

    def withdraw(self, job: Job) -> None:
        if (line := self._reserved.pop(job, None)) is not None:
            line.release(job)
        self._tenants.withdraw(job)

    def purge(self) -> None:
        self._reserved = {job: line for job, line in self._reserved.items() if not job.dead}
        for line in list(self._lines.values()):
            line.purge()

    def _bucket_line(self, job: Job, limiter: Limiter) -> BucketLine:
        """A job keeps the line that it began to wait in, so its key is worked out once for each attempt."""
        if (line := self._reserved.get(job)) is not None:
            return line
        key = None if self.key is None else self.key(job.item.value)
        place = (key, job.tenant_name)
        if (line := self._lines.get(place)) is None:
            forget = partial(self._lines.pop, place, None)
            line = BucketLine(self._resume, forget, limiter, key, job.tenant_name)
            self._lines[place] = line
        self._reserved[job] = line
        return line

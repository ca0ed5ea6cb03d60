"""What a worker knows of its tenants: their calls, their runs of failures and their pauses.

A tenant has an entry here only while it has one of those, so memory does not follow the number of tenants.
"""

import logging
from collections.abc import Callable
from functools import partial
from typing import Final

from asyncstreams._calls.lines import CallsLine
from asyncstreams._core.job import Job, Operator, Wait

log = logging.getLogger("asyncstreams")

_MAX_REMEMBERED: Final = 10_000  # Of runs of failures, and of pauses that hold no record. The oldest go first.


class Pause:
    """A tenant has reached `failure_limit` at `step`."""

    def __init__(self, step: Operator) -> None:
        self.step = step
        self.waiting: list[Job] = []

    def hold(self, job: Job) -> None:
        job.waits_for = Wait.TENANT_PAUSE
        job.stalled = job.record is not None and not job.underway
        self.waiting.append(job)


class Tenants:
    def __init__(self, resume: Callable[[Job], None]) -> None:
        self.paused: dict[str, Pause] = {}
        self.streaks: dict[tuple[Operator, str], int] = {}  # The records that a step has given up in a row.
        self._calls: dict[tuple[str, int], CallsLine] = {}
        self._resume = resume

    # tenant_concurrency.

    def reserve(self, job: Job) -> bool:
        tenant = job.tenant
        if tenant is None or not tenant.concurrency:
            return True
        place = (tenant.name, tenant.concurrency)
        if (line := self._calls.get(place)) is None:
            line = CallsLine(self._resume, partial(self._calls.pop, place, None), tenant.concurrency)
            self._calls[place] = line
        return line.reserve(job)

    def admit(self, job: Job) -> None:
        if (line := self._line_of(job)) is not None:
            line.running += 1
            line.release(job)

    def leave(self, job: Job) -> None:
        if (line := self._line_of(job)) is not None:
            line.running -= 1
            line.invite(False)

    def withdraw(self, job: Job) -> None:
        if (line := self._line_of(job)) is not None:
            line.release(job)

    # failure_limit.

    def count_failure(self, name: str, step: Operator, limit: int) -> bool:
        """Takes note of a record that was given up. Says whether its tenant has thereby been paused."""
        if name in self.paused:
            return False
        count = self.streaks.pop((step, name), 0) + 1
        if count < limit:
            self.streaks[step, name] = count
            if len(self.streaks) > _MAX_REMEMBERED:
                del self.streaks[next(iter(self.streaks))]
            return False
        if len(self.paused) >= _MAX_REMEMBERED:
            self._forget_a_pause()
        self.paused[name] = Pause(step)
        return True

    def resume(self, name: str | None) -> None:
        """Ends the pause of one tenant, or of all. Its failures are counted anew."""
        for each in list(self.paused) if name is None else [name]:
            if (pause := self.paused.pop(each, None)) is not None:
                log.info("Tenant %r is no longer paused.", each)
                for job in pause.waiting:
                    self._resume(job)

    def purge(self) -> None:
        """Forgets the jobs that will never come back."""
        for line in list(self._calls.values()):
            line.purge()
        for pause in self.paused.values():
            if pause.waiting:
                pause.waiting = [job for job in pause.waiting if not job.dead]

    def _line_of(self, job: Job) -> CallsLine | None:
        tenant = job.tenant
        return None if tenant is None else self._calls.get((tenant.name, tenant.concurrency))

    def _forget_a_pause(self) -> None:
        idle = next((name for name, pause in self.paused.items() if not pause.waiting), None)
        if idle is not None:
            del self.paused[idle]

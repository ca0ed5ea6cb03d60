"""What stands between a job and its call: the step's breaker, permits and rate.

A runner asks the gate while it holds a slot, and gets the permit and the token with it or nothing at all. A
refused job waits here holding nothing. It is invited back when it could pass, and then asks again.
Tenants take turns to be invited.
"""

import asyncio
import sys
from collections.abc import Callable, Hashable

from asyncstreams._calls.adaptive import AdaptiveLimit
from asyncstreams._calls.breakers import Circuit, Circuits, Outcome
from asyncstreams._calls.limits import Limiter
from asyncstreams._core.job import Job, RetryState, Wait
from asyncstreams._core.turns import Turns


class Gate:
    def __init__(
        self,
        permits: int | AdaptiveLimit | None,
        limiter: Limiter | None,
        circuits: Circuits | None,
        loop: asyncio.AbstractEventLoop,
        resume: Callable[[Job], None],
    ) -> None:
        self.adaptive = permits if isinstance(permits, AdaptiveLimit) else None
        self.permits = permits.limit if isinstance(permits, AdaptiveLimit) else permits or sys.maxsize >> 1
        self.override: int | None = None  # The permits that a control has set.
        self._usual_permits = self.permits
        self.limiter = limiter
        self.circuits = circuits
        self.running = 0
        self.waiting: Turns[Job] = Turns()
        self._invited: set[Job] = set()
        self._in_line = False  # For the limiter's tokens.
        self._loop = loop
        self._resume = resume

    @property
    def lacks_tokens(self) -> bool:
        """Whether it is the rate that jobs wait for, and not a permit."""
        return self.limiter is not None and self.running < self.permits

    def set_permits(self, override: int | None) -> None:
        self.override = override
        self.permits = override or (self.adaptive.limit if self.adaptive else self._usual_permits)
        self._invite()

    def set_limiter(self, limiter: Limiter | None) -> None:
        self.limiter = limiter
        self._in_line = False
        self._invite()

    def enter(self, job: Job, breaker_key: Hashable, retries: RetryState | None) -> bool:
        """Gives the job its permit and token, or else keeps it until it could have them."""
        invited = job in self._invited
        self._invited.discard(job)
        job.waits_for = Wait.GATE
        circuit = self.circuits.open.get(breaker_key) if self.circuits else None
        if self.circuits and circuit and not circuit.may_probe:
            job.stalled = breaker_key is not None
            self.circuits.hold(circuit, job, retries)
        elif not invited and (self.waiting.count or self._room(in_turn=False) <= len(self._invited)):
            self.waiting.append(job.tenant_name, job)
        elif invited and self._room(in_turn=True) < 1:
            self.waiting.appendleft(job.tenant_name, job)
        else:
            self._admit(job, circuit)
            return True
        self._invite()
        return False

    def leave(self, job: Job, breaker_key: Hashable, outcome: Outcome) -> bool:
        """Returns the permit, and says whether the call ended under an open breaker."""
        if self.adaptive:
            ok = None if outcome is Outcome.UNKNOWN else outcome is Outcome.SUCCESS
            self.adaptive.end(job, self._loop.time(), ok)
            self.permits = self.override or self.adaptive.limit
        self.running -= 1
        excused = self.circuits is not None and self.circuits.record(breaker_key, job, outcome)
        self._invite()
        return excused

    def withdraw(self, job: Job) -> None:
        """Passes on the invitation of a job that will not come in."""
        self._invited.discard(job)
        self._invite()

    def purge(self) -> None:
        """Forgets jobs that will never come back."""
        self.waiting.keep(lambda job: not job.dead)
        self._invited = {job for job in self._invited if not job.dead}
        if self.circuits:
            self.circuits.purge()
        self._invite()

    def _admit(self, job: Job, circuit: Circuit | None) -> None:
        self.running += 1
        if self.limiter:
            self.limiter.spend(None)
        if self.adaptive:
            self.adaptive.start(job, self._loop.time(), self.running + len(self._invited))
        if circuit:
            circuit.may_probe = False
            circuit.probe = job
            circuit.stop_timer()
        self._invite()

    def _room(self, *, in_turn: bool) -> int:
        free = self.permits - self.running
        return min(free, self.limiter.available(None, in_turn=in_turn)) if self.limiter else free

    def _invite(self, *, in_turn: bool = False) -> None:
        if not self.waiting.count:
            return
        for _ in range(min(self.waiting.count, self._room(in_turn=in_turn) - len(self._invited))):
            job = self.waiting.popleft()
            self._invited.add(job)
            self._resume(job)
        if self.limiter and self.waiting.count and not (self._invited or self._in_line) and self.lacks_tokens:
            self._in_line = True
            self.limiter.line_up(self._take_turn, None, None)

    def _take_turn(self) -> None:
        self._in_line = False
        self._invite(in_turn=True)

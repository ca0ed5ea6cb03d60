"""What stands between a job and its call: the step's breaker, permits and rate.

A runner asks the gate while it holds a slot, and gets the permit and the token with it or nothing at all. A
refused job waits here holding nothing. It is invited back when it could pass, and then asks again.
Tenants take turns to be invited.
"""

import asyncio
import math
import sys
from collections.abc import Callable, Hashable
from enum import Enum
from itertools import islice

from asyncstreams._calls.adaptive import AdaptiveLimit
from asyncstreams._calls.limits import Limiter
from asyncstreams._core.job import Job, RetryState, Wait
from asyncstreams._core.turns import Turns

_MAX_TENANTS = 10_000  # Past this many, tenants that nobody waits for are forgotten, oldest first.


class Outcome(Enum):
    SUCCESS = "the service answered"
    FAILURE = "it failed or timed out"
    THROTTLED = "it asked for a pause"
    UNKNOWN = "the call was abandoned"


class Circuit:
    """One tenant's run of failures."""

    def __init__(self) -> None:
        self.failures = 0
        self.may_probe = False
        self.probe: Job | None = None
        self.timer: asyncio.TimerHandle | None = None
        self.waiting: dict[Job, asyncio.TimerHandle | None] = {}  # With the end of each one's `within`.

    def stop_timer(self) -> None:
        if self.timer:
            self.timer.cancel()

    def remove(self, job: Job) -> None:
        if timer := self.waiting.pop(job):
            timer.cancel()


class Circuits:
    """One worker's state of a `Breaker`. A healthy tenant has no entry."""

    def __init__(
        self, failures: int, reset_after: float, loop: asyncio.AbstractEventLoop, resume: Callable[[Job], None]
    ) -> None:
        self.open: dict[Hashable, Circuit] = {}
        self.closed_at = -math.inf  # When one last closed.
        self._failing: dict[Hashable, Circuit] = {}
        self._threshold = failures
        self._reset_after = reset_after
        self._loop = loop
        self._resume = resume

    def hold(self, circuit: Circuit, job: Job, retries: RetryState | None) -> None:
        """Keeps a job until the breaker lets it through, or until `retries` are out of time."""
        job.waits_for = Wait.BREAKER
        circuit.waiting[job] = None
        if retries is not None and retries.deadline < math.inf:
            circuit.waiting[job] = self._loop.call_at(retries.deadline, self._time_out, circuit, job, retries)

    def record(self, tenant: Hashable, job: Job, outcome: Outcome) -> bool:
        """Takes note of a call's end, and says whether it ended under an open breaker."""
        if (circuit := self.open.get(tenant)) is None:
            if outcome is Outcome.FAILURE:
                self._count_failure(tenant)
            elif outcome is Outcome.SUCCESS and self._failing:
                self._failing.pop(tenant, None)
            return False
        if circuit.probe is job:
            circuit.probe = None
            if outcome is Outcome.SUCCESS:
                del self.open[tenant]
                self.closed_at = self._loop.time()
                for waiter in list(circuit.waiting):
                    self._release(circuit, waiter)
            else:
                self._rest(circuit)
        return True

    def probe_now(self, tenant: Hashable, job: Job) -> None:
        """Lets one call through an open breaker without its rest. That is `job`, if it is the first to ask."""
        circuit = self.open.get(tenant)
        if circuit is None or circuit.may_probe or circuit.probe is not None:
            return
        circuit.may_probe = True
        if job in circuit.waiting:
            self._release(circuit, job)

    def purge(self) -> None:
        for circuit in self.open.values():
            for dead in [job for job in circuit.waiting if job.dead]:
                circuit.remove(dead)
            if circuit.may_probe:  # The job that was invited to probe may be among the dead.
                self._invite_probe(circuit)

    def close(self) -> None:
        for circuit in self.open.values():
            circuit.stop_timer()
            for job in list(circuit.waiting):
                circuit.remove(job)

    def _release(self, circuit: Circuit, job: Job) -> None:
        circuit.remove(job)
        self._resume(job)

    def _time_out(self, circuit: Circuit, job: Job, retries: RetryState) -> None:
        retries.out_of_time = True
        self._release(circuit, job)

    def _count_failure(self, tenant: Hashable) -> None:
        circuit = self._failing.pop(tenant, None) or Circuit()
        circuit.failures += 1
        if circuit.failures >= self._threshold:
            self.open[tenant] = circuit
            self._rest(circuit)
            if len(self.open) > _MAX_TENANTS:
                self._forget_oldest()
            return
        self._failing[tenant] = circuit
        if len(self._failing) > _MAX_TENANTS:
            del self._failing[next(iter(self._failing))]

    def _forget_oldest(self) -> None:
        for tenant in list(islice(self.open, 2)):
            circuit = self.open.pop(tenant)
            if circuit.waiting or not circuit.may_probe:
                self.open[tenant] = circuit

    def _rest(self, circuit: Circuit) -> None:
        circuit.stop_timer()
        circuit.timer = self._loop.call_later(self._reset_after, self._invite_probe, circuit)

    def _invite_probe(self, circuit: Circuit) -> None:
        """Prefers a job that has not failed here: one that has may be at fault itself, and would keep it open."""
        circuit.may_probe = True
        if circuit.waiting:
            first = next(iter(circuit.waiting))
            self._release(circuit, next((job for job in circuit.waiting if job.retries_here is None), first))
            self._rest(circuit)  # Its tenant is worked out again, so it may never arrive.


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

    def enter(self, job: Job, tenant: Hashable, retries: RetryState | None) -> bool:
        """Gives the job its permit and token, or else keeps it until it could have them."""
        invited = job in self._invited
        self._invited.discard(job)
        job.waits_for = Wait.GATE
        circuit = self.circuits.open.get(tenant) if self.circuits else None
        if self.circuits and circuit and not circuit.may_probe:
            job.stalled = tenant is not None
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

    def leave(self, job: Job, tenant: Hashable, outcome: Outcome) -> bool:
        """Returns the permit, and says whether the call ended under an open breaker."""
        if self.adaptive:
            ok = None if outcome is Outcome.UNKNOWN else outcome is Outcome.SUCCESS
            self.adaptive.end(job, self._loop.time(), ok)
            self.permits = self.override or self.adaptive.limit
        self.running -= 1
        excused = self.circuits is not None and self.circuits.record(tenant, job, outcome)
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

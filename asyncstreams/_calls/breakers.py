"""One worker's state of a `Breaker`: which of its keys are failing, and the jobs that wait for them.

A key here is what `Call.breaker_key` gives. It is None for a breaker without `key=`, and is not the record's key.
"""

import asyncio
import math
from collections.abc import Callable, Hashable
from enum import Enum
from itertools import islice

from asyncstreams._core.job import Job, RetryState, Wait

_MAX_CIRCUITS = 10_000  # Past this many, those that nobody waits for are forgotten, oldest first.


class Outcome(Enum):
    SUCCESS = "the service answered"
    FAILURE = "it failed or timed out"
    THROTTLED = "it asked for a pause"
    UNKNOWN = "the call was abandoned"


class Circuit:
    """The run of failures under one key of a breaker."""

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
    """A healthy key has no entry."""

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

    def record(self, key: Hashable, job: Job, outcome: Outcome) -> bool:
        """Takes note of a call's end, and says whether it ended under an open breaker."""
        if (circuit := self.open.get(key)) is None:
            if outcome is Outcome.FAILURE:
                self._count_failure(key)
            elif outcome is Outcome.SUCCESS and self._failing:
                self._failing.pop(key, None)
            return False
        if circuit.probe is job:
            circuit.probe = None
            if outcome is Outcome.SUCCESS:
                del self.open[key]
                self.closed_at = self._loop.time()
                for waiter in list(circuit.waiting):
                    self._release(circuit, waiter)
            else:
                self._rest(circuit)
        return True

    def probe_now(self, key: Hashable, job: Job) -> None:
        """Lets one call through an open breaker without its rest. That is `job`, if it is the first to ask."""
        circuit = self.open.get(key)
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

    def _count_failure(self, key: Hashable) -> None:
        circuit = self._failing.pop(key, None) or Circuit()
        circuit.failures += 1
        if circuit.failures >= self._threshold:
            self.open[key] = circuit
            self._rest(circuit)
            if len(self.open) > _MAX_CIRCUITS:
                self._forget_oldest()
            return
        self._failing[key] = circuit
        if len(self._failing) > _MAX_CIRCUITS:
            del self._failing[next(iter(self._failing))]

    def _forget_oldest(self) -> None:
        for key in list(islice(self.open, 2)):
            circuit = self.open.pop(key)
            if circuit.waiting or not circuit.may_probe:
                self.open[key] = circuit

    def _rest(self, circuit: Circuit) -> None:
        circuit.stop_timer()
        circuit.timer = self._loop.call_later(self._reset_after, self._invite_probe, circuit)

    def _invite_probe(self, circuit: Circuit) -> None:
        """Prefers a job that has not failed here: one that has may be at fault itself, and would keep it open."""
        circuit.may_probe = True
        if circuit.waiting:
            first = next(iter(circuit.waiting))
            self._release(circuit, next((job for job in circuit.waiting if job.retries_here is None), first))
            self._rest(circuit)  # Its key is worked out again, so it may never arrive.

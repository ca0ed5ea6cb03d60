"""The synchronous half of a runner: it takes jobs as far as a call that must be awaited, and takes the outcome back.

A runner is reused, which costs a third of a task for each record, but one record must not affect the next. So a
runner retires once users' code has changed its context, or anything has cancelled it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from contextvars import Context
from typing import Any, Final

from asyncstreams._calls.breakers import Outcome
from asyncstreams._calls.call import Call
from asyncstreams._calls.gates import Gate
from asyncstreams._calls.retries import Excused, outcome_of, unwrap
from asyncstreams._calls.scope import SCOPE, Shared
from asyncstreams._calls.timing import Deadlines, TimeSlices
from asyncstreams._core.job import SUSPENDED, Job, Operator, Wait, advance
from asyncstreams._core.scheduler import Scheduler

_set_scope: Final = SCOPE.set


class Caller:
    """`context` and `cancelling` are those of the asyncio task that it runs in."""

    def __init__(
        self,
        scheduler: Scheduler,
        slices: TimeSlices,
        deadlines: Deadlines,
        shared: Shared,
        context: Context,
        cancelling: Callable[[], int],
    ) -> None:
        self.scheduler = scheduler
        self.deadlines = deadlines
        self.shared = shared
        self.attempt: Attempt | None = None  # The call in progress.
        self.retired = False
        self.turns = slices.turns
        self._slices = slices
        self._overran = 0.0
        self._context = context
        self._cancelling = cancelling
        context.run(_set_scope, Attempt(self, None, None, None))
        self._pristine = context.copy()
        self._variables = len(context)

    def take(self) -> Any:
        """Runs jobs until one has a call, and returns that to be awaited. None means no more to do for now."""
        scheduler = self.scheduler
        while scheduler.has_work and not self.retired and self._has_time():
            job = scheduler.next_job()
            if job is not None:
                call = self._run(job, advance(job), scheduler.has_free_slot)
                if call is not None:
                    return call
            self._check_fitness()
        scheduler.in_hand = None
        return None

    def complete(self, result: object, error: BaseException | None) -> Any:
        """Takes the outcome of the call that was awaited, and goes on like `take`."""
        attempt = self.attempt
        if attempt is None or attempt.own_job is None:
            raise RuntimeError("no call is in progress")
        self.scheduler.pulling += 1
        job = self.scheduler.in_hand = attempt.own_job
        at = self._end(attempt, result, error)
        keeps_slot = job.tenant is None or not self.scheduler.tenants.count or job.task.draining
        call = self._run(job, at, keeps_slot)
        if call is not None:
            return call
        self._check_fitness()
        return self.take()

    def _run(self, job: Job, at: Operator | None, has_slot: bool) -> Any:
        """Makes the job's calls from `at` on, until one must be awaited, or the job waits or finishes."""
        while isinstance(at, Call):
            if not has_slot:
                self.scheduler.wait_for_slot(job)
                break
            breaker_key: Hashable = None
            try:
                if at.gate is not None:
                    breaker_key = at.breaker_key(job.item)
                    if not at.enter(at.gate, job, breaker_key):
                        break
            except BaseException as error:
                at.withdraw(job)
                at = at.recover(job, error)
                continue
            attempt = self._begin(job, at, breaker_key)
            try:
                result = at.call(job, job.item) if job.call is None else job.call
            except BaseException as error:
                at = self._end(attempt, None, error)
                continue
            job.call = None
            if at.must_await(result):
                self._leave(job)
                return result
            at = self._end(attempt, result, None)
        if at is None:
            job.task.finish(job)
        elif not job.dropped:
            job.task.keep(job)
        return None

    def _begin(self, job: Job, step: Call, breaker_key: Hashable) -> Attempt:
        self._check_context()
        self.attempt = attempt = Attempt(self, job, step, breaker_key)
        _set_scope(attempt)
        if self._variables > 1:
            self._pristine = self._context.copy()
        self.scheduler.running += 1
        step.running += 1
        job.waits_for = Wait.CALL
        if step.takes_limits and job.is_untouched:
            attempt.began_in = self.turns.mark()
        job.called_at = step.now()
        if step.timeout:
            attempt.set_deadline(job.called_at + step.timeout)
        return attempt

    def _leave(self, job: Job) -> None:
        """The runner is about to await, so another must look for work."""
        job.task.keep(job)
        self.scheduler.in_hand = None
        self.scheduler.pulling -= 1
        self.scheduler.wake()

    def _end(self, attempt: Attempt, result: object, error: BaseException | None) -> Operator | None:
        """Says what `advance` would, for the job whose call has ended."""
        job, step = attempt.close()
        self.attempt = None
        self.scheduler.running -= 1
        step.running -= 1
        step.latencies.add(step.now() - job.called_at)
        if attempt.interrupted:  # Whatever the handler made of the cancellation, this is no success.
            self.retired = True
            timeout = TimeoutError(f"no result within the step's timeout of {step.timeout:g} s")
            error = timeout.with_traceback(None if error is None else error.__traceback__)
        if step.gate is not None:
            error = _leave_gate(step.gate, attempt, job, error)
            if step.lines is not None:
                step.lines.leave(job)
        if attempt.abandoned or job.dropped:
            step.abandon(job)
            job.dropped = True
            return SUSPENDED
        if error is not None:
            return step.recover_since(job, error, job.called_at)
        try:
            following = step.deliver(job, job.item, result)
        except BaseException as raised:
            return step.recover_since(job, raised, job.called_at)
        step.done += 1
        if job.tenant is not None:
            job.tenant.passed(step)
        job.move_on(following)
        return advance(job)

    def _has_time(self) -> bool:
        if self._slices.is_open():
            return True
        if self._overran == self._slices.end or not self._slices.allows_overrun():
            return False
        self._overran = self._slices.end
        return True

    def _check_fitness(self) -> None:
        self._check_context()
        if self._cancelling():
            self.retired = True

    def _check_context(self) -> None:
        """Where the scope is its only variable, a context can change only by growing."""
        try:
            if len(self._context) != self._variables or (self._variables > 1 and self._context != self._pristine):
                self.retired = True
        except Exception:  # Some value in it cannot be compared, so it is not the one that was there.
            self.retired = True


class Attempt:
    """One call, as the `Scope` that its handler and the handler's own tasks see."""

    deadline: float = math.inf
    interrupted: bool = False
    abandoned: bool = False  # Nobody wants its result.
    began_in: int = -1  # The loop's turn, for as long as the call could start over and lose nothing.
    borrowers: int = 0  # How many of its coroutines are waiting for a limit.
    _stops: int = 0  # How many of them are in a wait that its timeout does not count.
    _remaining: float = math.inf

    def __init__(self, caller: Caller, job: Job | None, step: Call | None, breaker_key: Hashable) -> None:
        self.own_job = job  # None once the call has ended.
        self.step = step
        self.breaker_key = breaker_key
        self._caller = caller

    @property
    def shared(self) -> Shared:
        return self._caller.shared

    @property
    def job(self) -> Job | None:
        """Plain steps run in the scope of the call before them."""
        return self.own_job or self._caller.scheduler.in_hand

    def set_deadline(self, deadline: float) -> None:
        self.deadline = deadline
        self._caller.deadlines.watch(deadline)

    def change_timeout(self, before: float, timeout: float) -> None:
        """Either may be infinite. A call that had no timeout counts all of its time so far."""
        if self.own_job is None or self.step is None:
            return
        now = self.step.now()
        left = self._remaining if self._stops else self.deadline - now
        used = now - self.own_job.called_at if math.isinf(before) else before - left
        if self._stops:
            self._remaining = timeout - used
        else:
            self.set_deadline(now + timeout - used)

    def note_take(self, holds_up_others: bool) -> None:
        """A record may be parked during a `Limit.take` that is the first thing its first call awaits."""
        if self.own_job is None or self.step is None:
            return
        self.step.takes_limits = True
        self.own_job.stalled = holds_up_others and self.began_in == self._caller.turns.count
        self.began_in = -1

    def lend_slot(self) -> None:
        if self.own_job is None or self.step is None:
            return
        self.borrowers += 1
        if self.borrowers == 1:
            self.stop_clock()
            self.own_job.waits_for = Wait.TOKENS
            self._move_slot(1)
            self._caller.scheduler.wake()

    def take_slot_back(self) -> None:
        if self.own_job is None or self.step is None:
            return
        self.borrowers -= 1
        if not self.borrowers:
            self.own_job.waits_for = Wait.CALL
            self.own_job.stalled = False
            self._move_slot(-1)
            self.start_clock()

    def stop_clock(self) -> None:
        self._stops += 1
        if self._stops == 1 and self.step is not None:
            self._remaining = self.deadline - self.step.now()
            self.deadline = math.inf

    def start_clock(self) -> None:
        self._stops -= 1
        if not self._stops and self.own_job is not None and self.step is not None:
            self.set_deadline(self.step.now() + self._remaining)

    def close(self) -> tuple[Job, Call]:
        job = self.own_job
        if job is None or self.step is None:
            raise RuntimeError("the call has ended already")
        self.own_job = None
        if self.borrowers:
            self._move_slot(-1)
        return job, self.step

    def _move_slot(self, lent: int) -> None:
        self._caller.scheduler.running -= lent
        self._caller.scheduler.lent += lent


def _leave_gate(gate: Gate, attempt: Attempt, job: Job, error: BaseException | None) -> BaseException | None:
    cause = None if error is None else unwrap(error)
    outcome = Outcome.UNKNOWN if attempt.abandoned else outcome_of(cause)
    if gate.leave(job, attempt.breaker_key, outcome) and outcome is Outcome.FAILURE and isinstance(cause, Exception):
        excused = Excused()
        excused.__cause__ = error
        return excused
    return error

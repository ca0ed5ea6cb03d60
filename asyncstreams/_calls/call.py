"""An operator that calls users' code, with the gate before that call and the retry rules after it."""

import math
from collections.abc import Callable, Hashable
from inspect import isawaitable
from random import Random
from types import CoroutineType
from typing import Any, Final

from asyncstreams._api.errors import RetryAfter
from asyncstreams._calls.gates import Gate
from asyncstreams._calls.policies import Policy
from asyncstreams._calls.retries import Excused, OutOfTime, RetryTimers, back_off, cause_of, covers, unwrap
from asyncstreams._calls.step_lines import StepLines
from asyncstreams._codecs import Pending
from asyncstreams._core.job import SUSPENDED, Item, Job, Operator, RetryState, Wait

LATENCY_BOUNDS: Final[list[Any]] = [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300]
BRIEF_RETRIES: Final = 1.0  # For so many seconds, a record that is retried keeps its place before a key_by.
_BOUNDS: Final = [float(bound) for bound in LATENCY_BOUNDS]


class Latencies:
    def __init__(self) -> None:
        self.buckets = [0] * len(_BOUNDS)  # Each counts the calls above the bound before it.
        self.count = 0
        self.total = 0.0

    def add(self, latency: float) -> None:
        self.count += 1
        self.total += latency
        for at, bound in enumerate(_BOUNDS):
            if latency <= bound:
                self.buckets[at] += 1
                return


class Call(Operator):
    """`call` runs the function, and `deliver` takes its result, which is awaited between them if it must be."""

    def __init__(
        self,
        identity: tuple[str, int, str],
        function: Callable[..., Any],
        policy: Policy,
        gate: Gate | None,
        retry_timers: RetryTimers,
        now: Callable[[], float],
        random: Random,
    ) -> None:
        name, index, on_error = identity
        super().__init__(name, index, on_error)
        self.function = function
        self.policy = policy
        self.timeout = policy.timeout or 0.0
        self.gate = gate
        self.lines: StepLines | None = None  # Those that come before the gate.
        self.takes_limits = False  # Whether the function is known to call `Limit.take`.
        self.now = now
        self.awaits = False  # Whether the function is known to return awaitables.
        self.running = 0
        self.checkpoints_stored = 0
        self.checkpoints_reused = 0
        self.latencies = Latencies()
        self.last_error: BaseException | None = None
        self._retry_timers = retry_timers
        self.random = random
        self._plain_type: object = None

    def call(self, job: Job, item: Item) -> Any:
        return self.function(item.value)

    def deliver(self, job: Job, item: Item, result: Any) -> Operator | None:
        raise NotImplementedError

    def apply(self, job: Job, item: Item) -> Operator | None:
        result = self.call(job, item)
        if self.must_await(result):
            job.call = result
            return SUSPENDED
        return self.deliver(job, item, result)

    def must_await(self, result: Any) -> bool:
        kind: object = type(result)
        if kind is self._plain_type:
            return False
        if kind is CoroutineType or isawaitable(result):
            self.awaits = True
            self.needs_slot = True  # From now on it is called only with a slot in hand.
            return True
        self._plain_type = kind
        return False

    def breaker_key(self, item: Item) -> Hashable:
        breaker = self.policy.breaker
        return (breaker._key(item.value),) if breaker and breaker._key else None

    def enter(self, gate: Gate, job: Job, breaker_key: Hashable) -> bool:
        """Whether the call may be made now. If not, the gate keeps the job."""
        retries = self.oldest_retries(job)
        if retries is not None and retries.out_of_time:
            raise OutOfTime from retries.error
        if self.lines is None:
            return gate.enter(job, breaker_key, retries)
        if not self.lines.reserve(job):
            gate.withdraw(job)
        elif gate.enter(job, breaker_key, retries):
            self.lines.admit(job)
            return True
        elif job.waits_for is Wait.BREAKER:
            self.lines.withdraw(job)
        return False

    def oldest_retries(self, job: Job) -> RetryState | None:
        """The failed attempts whose `within` ends the job's wait for a breaker."""
        return job.retries_here

    def withdraw(self, job: Job) -> None:
        if self.gate is not None:
            self.gate.withdraw(job)
        if self.lines is not None:
            self.lines.withdraw(job)

    def abandon(self, job: Job) -> None:
        """A call whose result nobody wants has ended."""
        for record in self.stands_for(job):
            record.task.finish(record)

    def recover(self, job: Job, error: BaseException) -> Operator | None:
        return self.recover_since(job, error, self.now())

    def recover_since(self, job: Job, error: BaseException, began: float) -> Operator | None:
        """`recover`, for an attempt that began earlier."""
        error = unwrap(error)
        if isinstance(error, Pending):
            return super().recover(job, error)
        attempt = job.attempt
        if self.try_again(job, error, began):
            return SUSPENDED
        return job.task.give_up(job, self, cause_of(error), attempt)

    def note_failure(self, job: Job, error: BaseException, began: float) -> RetryState:
        """The job's failed attempts here, with `error` as the latest thing that went wrong."""
        retries = job.retries_here or RetryState(self, job.item, began, self.deadline(began), error)
        job.retries = retries
        retries.error = cause_of(error)
        retries.failed_at = self.now()
        if not isinstance(retries.error, RetryAfter):
            self.last_error = retries.error
        return retries

    def try_again(self, job: Job, error: BaseException, began: float) -> bool:
        """Schedules another attempt, if the step's policy allows one."""
        if isinstance(error, OutOfTime):
            return False
        self.failed += not isinstance(error, RetryAfter)
        if not self.postpone(job, error, began, self.random):
            return False
        self.retried += not isinstance(error, Excused)
        return True

    def postpone(self, job: Job, error: BaseException, began: float, random: Random) -> bool:
        """`try_again`, without adding to the step's counters."""
        retries = self.note_failure(job, error, began)
        delay = 0.0 if isinstance(error, Excused) else self._next_delay(retries, error, random)
        if delay is None:
            return False
        retries.is_long |= self.now() + delay > retries.began + BRIEF_RETRIES
        retries.error.with_traceback(None)  # A waiting record must not keep the handler's frames alive.
        job.stalled = not isinstance(error, Excused) and (retries.is_long or self._is_endless(retries))
        self._retry_timers.start(job, delay)
        job.task.postponed(job, retries, delay)
        return True

    def _is_endless(self, retries: RetryState) -> bool:
        retry = self.policy.retry
        return retries.deadline == math.inf and (not retries.failures or (retry is not None and not retry._attempts))

    def _next_delay(self, retries: RetryState, error: BaseException, random: Random) -> float | None:
        retry = self.policy.retry
        if isinstance(error, RetryAfter):
            delay = error.delay
        else:
            retries.failures += 1
            if retry is None or not covers(retry, error) or retries.failures >= (retry._attempts or math.inf):
                return None
            delay = back_off(retry, retries.failures, random)
        return None if self.now() + delay > retries.deadline else delay

    def deadline(self, began: float) -> float:
        retry = self.policy.retry
        return math.inf if retry is None or retry._within is None else began + retry._within

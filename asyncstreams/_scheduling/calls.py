"""An operator that calls user code, and the retry rules around that call."""

import math
from asyncio import CancelledError
from bisect import bisect_right
from collections.abc import Awaitable, Callable, Hashable
from inspect import isawaitable
from random import Random
from typing import Any

from asyncstreams._api.errors import Reject, RetryAfter
from asyncstreams._codecs import Pending
from asyncstreams._policies import Policy, Retry
from asyncstreams._scheduling.gates import Gate, Outcome
from asyncstreams._scheduling.job import SUSPENDED, Item, Job, Operator, Trial

LATENCY_BOUNDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class Cancelled(Exception):
    """A handler ended with a `CancelledError` that the runtime did not cause."""


class Excused(Exception):
    """Stands for a failure under an open breaker, which spends no attempt."""


class Latencies:
    """A histogram that costs a list append per call."""

    def __init__(self) -> None:
        self.recent: list[float] = []
        self.at_most = [0] * len(LATENCY_BOUNDS)
        self.count = 0
        self.total = 0.0

    def add(self, count: int, latency: float) -> None:
        self.at_most = [n + count * (latency <= bound) for n, bound in zip(self.at_most, LATENCY_BOUNDS, strict=True)]
        self.count += count
        self.total += count * latency

    def fold(self) -> None:
        recent = self.recent
        recent.sort()
        self.at_most = [n + bisect_right(recent, bound) for n, bound in zip(self.at_most, LATENCY_BOUNDS, strict=True)]
        self.count += len(recent)
        self.total += sum(recent)
        recent.clear()


def outcome_of(error: BaseException | None) -> Outcome:
    """What the end of a call says about the service behind it. One that rejects a record is well."""
    if error is None or isinstance(error, Reject):
        return Outcome.SUCCESS
    if isinstance(error, Pending):
        return Outcome.UNKNOWN
    return Outcome.THROTTLED if isinstance(error, RetryAfter) else Outcome.FAILURE


def unwrap(error: BaseException) -> BaseException:
    """What a handler meant, when a task group inside it has wrapped that, or something of its own was cancelled."""
    if isinstance(error, CancelledError):
        return Cancelled("the handler was cancelled, and not by asyncstreams").with_traceback(error.__traceback__)
    if isinstance(error, BaseExceptionGroup):
        leaves = [unwrap(leaf) for leaf in error.exceptions]
        if len(leaves) == 1 or all(isinstance(leaf, Reject | RetryAfter | Pending) for leaf in leaves):
            return gravest(leaves)
        if not isinstance(error, Exception) and all(isinstance(leaf, Exception) for leaf in leaves):
            return error.derive(leaves)
    return error


def gravest(errors: list[BaseException]) -> BaseException:
    """The one that decides what becomes of a record with several: a rejection, a failure, or the longest pause."""
    return max(errors, key=lambda error: (isinstance(error, Reject), _pause(error)))


def _pause(error: BaseException) -> float:
    return error.delay if isinstance(error, RetryAfter) else math.inf


def _covers(retry: Retry, error: BaseException) -> bool:
    if isinstance(error, Reject) or not isinstance(error, Exception):
        return False
    if isinstance(error, ExceptionGroup) and all(_covers(retry, leaf) for leaf in error.exceptions):
        return True
    return isinstance(error, retry._on)


def _back_off(retry: Retry, failures: int, random: Random) -> float:
    delay = retry._delay * 2.0 ** min(failures - 1, 64) * (1 + retry._jitter * random.uniform(-1, 1))
    return delay if delay <= retry._max_delay else retry._max_delay * (1 - retry._jitter * random.random())


class Call(Operator):
    """A runner makes the `call` and hands its result to `deliver`. A plain function needs no runner."""

    function: Callable[..., Any]
    policy: Policy
    gate: Gate | None
    random: Random
    now: Callable[[], float]
    later: Callable[[Job, float], None]

    def __init__(self, name: str, index: int, on_error: str) -> None:
        super().__init__(name, index, on_error)
        self.timeout: float | None = None
        self.declared_async = False
        self.awaits = False  # Whether the function is known to return awaitables.
        self.latencies = Latencies()
        self.last_error: BaseException | None = None
        self.plain_type: type | None = None

    def call(self, job: Job, item: Item) -> Any:
        return self.function(item.value)

    def deliver(self, job: Job, item: Item, result: Any) -> Operator | None:
        raise NotImplementedError

    def apply(self, job: Job, item: Item) -> Operator | None:
        result = self.call(job, item)
        if type(result) is not self.plain_type and self.must_await(result):
            return self.suspend(job, result)
        return self.deliver(job, item, result)

    def suspend(self, job: Job, call: Awaitable[Any]) -> Operator:
        """Leaves an awaitable to a runner. Stepping it here would tie its timeouts to the dispatcher."""
        job.call = call
        return SUSPENDED

    def must_await(self, result: Any) -> bool:
        if isawaitable(result):
            self.waits = self.awaits = True  # From now on it is called only with a slot in hand.
            return True
        self.plain_type = type(result)
        return False

    def abandon(self, job: Job) -> None:
        """A call whose result nobody wants has ended."""
        for part in self.parts(job):
            part.task.finish(part)

    def tenant(self, item: Item) -> Hashable:
        breaker = self.policy.breaker
        return (breaker._key(item.value),) if breaker and breaker._key else None

    def recover(self, job: Job, error: BaseException, began: float | None = None) -> Operator | None:
        error = unwrap(error)
        if isinstance(error, Pending):
            return super().recover(job, error)
        attempt = job.attempt
        if self.try_again(job, error, began):
            return SUSPENDED
        return job.task.give_up(job, self, error, attempt)

    def trial(self, job: Job, error: BaseException, began: float | None) -> Trial:
        """The job's failed attempts here, with `error` as the latest thing that went wrong."""
        trial = job.trial
        if trial is None or trial.item is not job.item or trial.operator is not self:
            trial = job.trial = Trial(self, job.item, self.now() if began is None else began, error)
        trial.error = self.last_error = error.__cause__ or error if isinstance(error, Excused) else error
        return trial

    def try_again(self, job: Job, error: BaseException, began: float | None) -> bool:
        """Schedules another attempt, if the step's policy allows one."""
        trial, retry = self.trial(job, error, began), self.policy.retry
        self.failed += not isinstance(error, RetryAfter)
        if isinstance(error, Excused):
            delay = 0.0
        else:
            if isinstance(error, RetryAfter):
                delay = error.delay
            else:
                trial.failures += 1
                if not retry or not _covers(retry, error) or trial.failures == retry._attempts:
                    return False
                delay = _back_off(retry, trial.failures, self.random)
            within = retry._within if retry else None
            if within is not None and self.now() + delay > trial.began + within:
                return False
            job.stalled = within is None and (not trial.failures or (retry is not None and retry._attempts is None))
            self.retried += 1
        trial.error.__traceback__ = None  # A waiting record must not keep the handler's frames alive.
        self.later(job, delay)
        return True

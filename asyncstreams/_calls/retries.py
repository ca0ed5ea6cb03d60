"""What a failure means, and when a call is made again."""

import asyncio
import math
from collections.abc import Callable
from random import Random

from asyncstreams._api.errors import Reject, RetryAfter
from asyncstreams._calls.breakers import Outcome
from asyncstreams._calls.policies import Retry
from asyncstreams._codecs import Pending
from asyncstreams._core.job import Job, Wait

LONG_WAIT = 30.0  # Seconds. The usual `max_delay` is no longer, so the usual back-off repeats no earlier step.


class Cancelled(Exception):
    """A handler ended with a `CancelledError` that the runtime did not cause."""


class Excused(Exception):
    """Stands for a failure under an open breaker, which spends no attempt."""


class OutOfTime(Exception):
    """Stands for the last failure of a job whose `within` ran out behind an open breaker."""


class EarlierError(Exception):
    """Stands for the last failure of a record before it was parked, or before its task moved."""

    def __init__(self, kind: str, message: str) -> None:
        super().__init__(message)
        self.kind = kind


class RetryTimers:
    """The jobs that wait for their next attempt. To end a job's wait is to end those of its parts."""

    def __init__(self, loop: asyncio.AbstractEventLoop, resume: Callable[[Job], None]) -> None:
        self._loop = loop
        self._resume = resume
        self._timers: dict[Job, tuple[float, asyncio.TimerHandle]] = {}

    def start(self, job: Job, delay: float) -> None:
        job.waits_for = Wait.RETRY
        self._timers[job] = self._loop.time() + delay, self._loop.call_later(delay, self._ring, job)

    def cancel(self, job: Job) -> float:
        """Lets go of a job that may be waiting here, and says how long it still had to."""
        for part in _stand_ins(job):
            self.cancel(part)
        if job not in self._timers:
            return 0
        due, timer = self._timers.pop(job)
        timer.cancel()
        return due - self._loop.time()

    def ring_now(self, job: Job) -> bool:
        """Ends a job's wait. False if it is not waiting here."""
        if job not in self._timers:
            return sum(map(self.ring_now, _stand_ins(job))) > 0
        self.cancel(job)
        self._resume(job)
        return True

    def _ring(self, job: Job) -> None:
        del self._timers[job]
        self._resume(job)


def _stand_ins(job: Job) -> list[Job]:
    return [] if job.operator is None else job.operator.stand_ins(job)


def outcome_of(error: BaseException | None) -> Outcome:
    """What the end of a call says about the service behind it. One that rejects a record is well."""
    if error is None or isinstance(error, Reject):
        return Outcome.SUCCESS
    if isinstance(error, Pending):
        return Outcome.UNKNOWN
    return Outcome.THROTTLED if isinstance(error, RetryAfter) else Outcome.FAILURE


def unwrap(error: BaseException) -> BaseException:
    """What a handler meant, when a task group inside it has wrapped that, or something of its own was cancelled."""
    if isinstance(error, asyncio.CancelledError):
        return Cancelled("the handler was cancelled, and not by asyncstreams").with_traceback(error.__traceback__)
    if isinstance(error, BaseExceptionGroup):
        leaves = [unwrap(leaf) for leaf in error.exceptions]
        if len(leaves) == 1 or all(isinstance(leaf, Reject | RetryAfter | Pending) for leaf in leaves):
            return gravest(leaves)
        if not isinstance(error, Exception) and all(isinstance(leaf, Exception) for leaf in leaves):
            return error.derive(leaves)
    return error


def cause_of(error: BaseException) -> BaseException:
    """The handler's own error, which `Excused` and `OutOfTime` stand for."""
    return error.__cause__ or error if isinstance(error, Excused | OutOfTime) else error


def kind_of(error: BaseException) -> str:
    return error.kind if isinstance(error, EarlierError) else type(error).__name__


def message_of(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "(its __str__ failed)"


def gravest(errors: list[BaseException]) -> BaseException:
    """The one that decides what becomes of a record with several: a rejection, a failure, or the longest pause."""
    return max(errors, key=lambda error: (isinstance(error, Reject), _pause(error)))


def _pause(error: BaseException) -> float:
    return error.delay if isinstance(error, RetryAfter) else math.inf


def covers(retry: Retry, error: BaseException) -> bool:
    if isinstance(error, Reject) or not isinstance(error, Exception):
        return False
    if isinstance(error, ExceptionGroup) and all(covers(retry, leaf) for leaf in error.exceptions):
        return True
    return isinstance(error, retry._on)


def back_off(retry: Retry, failures: int, random: Random) -> float:
    delay = retry._delay * 2.0 ** min(failures - 1, 64) * (1 + retry._jitter * random.uniform(-1, 1))
    return delay if delay <= retry._max_delay else retry._max_delay * (1 - retry._jitter * random.random())

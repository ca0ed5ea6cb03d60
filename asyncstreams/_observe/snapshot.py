"""What every unfinished job waits for, at one moment."""

import math
from collections import Counter
from collections.abc import Mapping
from heapq import nsmallest
from operator import attrgetter
from typing import NamedTuple

from asyncstreams._api.errors import RetryAfter
from asyncstreams._broker.protocol import Partition
from asyncstreams._calls.call import Call
from asyncstreams._calls.retries import kind_of
from asyncstreams._core.job import Job, Operator, RetryState, Wait
from asyncstreams._observe.hidden_keys import mark_of
from asyncstreams._observe.status import Activity, StepStatus, Unfinished
from asyncstreams._observe.text import error_text, key_text
from asyncstreams._operators.sources import Source
from asyncstreams._task.driver import TaskDriver

_RETRYING_TOO_LONG = 5
_WAITING_TOO_LONG = 10
_MOST_NAMED, _MOST_NAMED_IN_A_PARTITION = 100, 10
_IN_LINE = ("slot", "step_limit", "rate_limit", "tenant_limit")
_ACTIVITIES: dict[Wait, Activity] = {
    Wait.SLOT: "slot",
    Wait.CALL: "running",
    Wait.TOKENS: "rate_limit",
    Wait.GATE: "step_limit",
    Wait.BUCKET: "rate_limit",
    Wait.TENANT: "tenant_limit",
    Wait.TENANT_PAUSE: "tenant_pause",
    Wait.BREAKER: "breaker",
    Wait.PAUSE: "paused",
    Wait.RETRY: "retry",
    Wait.BATCH: "batch",
    Wait.PARTS: "slot",  # None of them has started.
    Wait.ROOM: "key",
}


class Lane(NamedTuple):
    length: int
    head: Job


class JobSnapshot:
    """A head is a job that no other of its key is ahead of."""

    def __init__(self, drivers: list[TaskDriver], now: float, secrets: list[str], *, private: bool) -> None:
        self.private = private  # Whether it leaves out all that comes from records.
        self.now = now
        self.activities: dict[Job, Activity] = {}  # Of the heads.
        self.called_at: dict[Job, float] = {}
        self.retrying: dict[Job, float] = {}  # Since when.
        self.told_to_wait: dict[Job, float] = {}  # Since when their calls have ended in RetryAfter.
        self.overdue: dict[Job, float] = {}  # Since when they have stood at one step. See `find_overdue`.
        self.stuck: dict[Partition, list[Job]] = {}  # The longest overdue.
        self.lengths: dict[Job, int] = {}  # Of the lanes in which others wait behind the head.
        self.followers = 0
        self.longest: Lane | None = None
        self.by_step: Counter[tuple[str | None, Activity]] = Counter()
        self.behind: Counter[tuple[str | None, Activity]] = Counter()  # The records behind those heads.
        self._secrets = secrets
        for driver in drivers:
            self._walk(driver.jobs())

    def count(self, activity: Activity, step: str | None = None) -> int:
        return sum(n for (at, doing), n in self.by_step.items() if doing == activity and step in (None, at))

    def records(self, activity: Activity, step: str | None = None) -> int:
        """The heads that do this, and the records that wait behind them."""
        behind = (n for (at, doing), n in self.behind.items() if doing == activity and step in (None, at))
        return self.count(activity, step) + sum(behind)

    def find_overdue(self, steps: Mapping[str, StepStatus]) -> None:
        """Finds the heads that have stood at one step for too long. What is usual for a step is not too long."""
        now, overdue = self.now, self.overdue
        # A step that has stopped failing still has to work off the records that failed in it.
        in_line = {_step_name(job.operator) for job in self.retrying if self.activities[job] in _IN_LINE}
        mended = {step.name for step in steps.values() if step.name in in_line and step.rate and not step.failure_rate}
        for job, since in self.retrying.items():
            is_worked_off = _step_name(job.operator) in mended and self.activities[job] != "retry"
            if now - since >= _RETRYING_TOO_LONG and not is_worked_off:
                overdue[job] = since
        for job, since in self.called_at.items():
            if now - since >= _WAITING_TOO_LONG and job.operator:
                step = steps.get(job.operator.name)
                if step is None or now - since >= 5 * (step.latency or 0):
                    overdue.setdefault(job, since)
        if self.count("other"):
            unexplained = (job for job, activity in self.activities.items() if activity == "other")
            overdue |= {job: job.since for job in unexplained if now - job.since >= _WAITING_TOO_LONG}
        for job in nsmallest(_MOST_NAMED, overdue, key=overdue.__getitem__):
            if len(named := self.stuck.setdefault(job.partition, [])) < _MOST_NAMED_IN_A_PARTITION:
                named.append(job)

    def busiest(self, *activities: Activity) -> str | None:
        """The step with the most heads that do one of these things."""
        counts: Counter[str] = Counter()
        for (step, activity), count in self.by_step.items():
            if step and activity in activities:
                counts[step] += count
        return counts.most_common(1)[0][0] if counts else None

    def describe(self, job: Job) -> Unfinished:
        behind = 0
        following = job.behind
        while following is not None:
            behind += 1
            following = following.behind
        retries = job.retries_here or _carrier(job).retries_here
        error = retries.error if retries else None
        return Unfinished(
            key=mark_of(job) if self.private else key_text(job.key),
            offset=job.record.offset if job.record else None,
            age=self.now - job.since,
            step=_step_name(job.operator),
            activity=self.activities.get(job, "key"),
            attempt=self._attempt(job),
            error=None if error is None or isinstance(error, RetryAfter) else self._error(error, job),
            behind=behind,
            retry_after=error.delay if isinstance(error, RetryAfter) else None,
        )

    def _error(self, error: BaseException, job: Job) -> str:
        return kind_of(error) if self.private else error_text(error, job, self._secrets)

    def _attempt(self, job: Job) -> int:
        """`Job.attempt` is the number of the next one as soon as a call has failed. A batch counts for its records."""
        if (retries := _carrier(job).retries_here or job.retries_here) is None:
            return 1
        is_under_way = job in self.called_at or isinstance(retries.error, RetryAfter)
        return max(1, retries.failures + is_under_way)

    def _walk(self, jobs: list[Job]) -> None:
        heads = [job for job in jobs if job.waits_for is not Wait.LANE]
        self.followers += len(jobs) - len(heads)
        for job in heads:
            self._note(job)
        if len(heads) < len(jobs):
            lanes = Counter(map(attrgetter("lane"), jobs))
            lanes.pop(None, None)
            for job in heads:
                if (length := lanes[job.lane]) > 1:
                    self.lengths[job] = length
                    self.behind[_step_name(job.operator), self.activities[job]] += length - 1
            lane, length = lanes.most_common(1)[0]
            head = next((job for job in heads if job.lane == lane), None)
            if head and (self.longest is None or length > self.longest.length):
                self.longest = Lane(length, head)

    def _note(self, job: Job) -> None:
        carrier = _carrier(job)
        self.activities[job] = activity = _activity(carrier)
        self.by_step[_step_name(job.operator), activity] += 1
        if activity == "running":
            self.called_at[job] = carrier.called_at
        if activity == "paused":  # However it fared before, it is not stuck.
            return
        if (job.retries or carrier.retries) and (retries := job.retries_here or carrier.retries_here):
            if isinstance(retries.error, RetryAfter):
                if activity == "retry" or (activity == "running" and self.now - retries.began >= _RETRYING_TOO_LONG):
                    self.told_to_wait[job] = retries.began
            elif retries.failed_at >= (closed_at := _breaker_closed_at(retries)):
                self.retrying[job] = max(retries.began, closed_at)


def _carrier(job: Job) -> Job:
    return job.operator.carrier(job) if job.operator else job


def _breaker_closed_at(retries: RetryState) -> float:
    """What failed before then was the service, and says nothing of the record."""
    step = retries.operator
    return step.gate.circuits.closed_at if isinstance(step, Call) and step.gate and step.gate.circuits else -math.inf


def _activity(job: Job) -> Activity:
    step = job.operator
    if job.waits_for is Wait.GATE and isinstance(step, Call) and step.gate and step.gate.lacks_tokens:
        return "rate_limit"
    return _ACTIVITIES.get(job.waits_for, "other")


def _step_name(operator: Operator | None) -> str | None:
    """A record is decoded only when its turn comes, and until then it is the first step that it waits for."""
    if isinstance(operator, Source) and operator.next and operator.next.needs_slot:
        operator = operator.next
    return operator.name if operator else None

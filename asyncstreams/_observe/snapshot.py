"""What every unfinished job waits for, at one moment."""

from collections import Counter
from operator import attrgetter
from typing import NamedTuple

from asyncstreams._calls.call import Call
from asyncstreams._core.job import Job, Operator, Wait
from asyncstreams._observe.status import Activity, Unfinished
from asyncstreams._observe.text import error_text, key_text
from asyncstreams._operators.sources import Source
from asyncstreams._task.driver import TaskDriver

_ACTIVITIES: dict[Wait, Activity] = {
    Wait.SLOT: "slot",
    Wait.CALL: "running",
    Wait.TOKENS: "rate_limit",
    Wait.GATE: "step_limit",
    Wait.BREAKER: "breaker",
    Wait.RETRY: "retry",
    Wait.BATCH: "batch",
    Wait.ROOM: "key",
}


class Lane(NamedTuple):
    length: int
    head: Job


class JobSnapshot:
    """A head is a job that no other of its key is ahead of."""

    def __init__(self, drivers: list[TaskDriver], now: float, secrets: list[str]) -> None:
        self.now = now
        self.activities: dict[Job, Activity] = {}  # Of the heads.
        self.called_at: dict[Job, float] = {}
        self.retrying: dict[Job, float] = {}  # Since when.
        self.followers = 0
        self.longest: Lane | None = None
        self.by_step: Counter[tuple[str | None, Activity]] = Counter()
        self._secrets = secrets
        for driver in drivers:
            self._walk(driver.jobs())

    def count(self, activity: Activity, step: str | None = None) -> int:
        return sum(n for (at, doing), n in self.by_step.items() if doing == activity and step in (None, at))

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
        retries = job.retries_here
        return Unfinished(
            key=key_text(job.key),
            offset=job.record.offset if job.record else None,
            age=self.now - job.since,
            step=_step_name(job.operator),
            activity=self.activities.get(job, "key"),
            attempt=job.attempt,
            error=error_text(retries.error, job, self._secrets) if retries else None,
            behind=behind,
        )

    def _walk(self, jobs: list[Job]) -> None:
        heads = [job for job in jobs if job.waits_for is not Wait.LANE]
        self.followers += len(jobs) - len(heads)
        for job in heads:
            self._note(job)
        if len(heads) < len(jobs):
            lanes = Counter(map(attrgetter("lane"), jobs))
            lanes.pop(None, None)
            lane, length = lanes.most_common(1)[0]
            head = next((job for job in heads if job.lane == lane), None)
            if head and (self.longest is None or length > self.longest.length):
                self.longest = Lane(length, head)

    def _note(self, job: Job) -> None:
        carrier = job.operator.carrier(job) if job.operator else job
        self.activities[job] = activity = _activity(carrier)
        self.by_step[_step_name(job.operator), activity] += 1
        if activity == "running":
            self.called_at[job] = carrier.called_at
        if job.retries and (retries := job.retries_here):
            self.retrying[job] = retries.began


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

"""Where every unfinished job is. Jobs do not say so themselves, so this asks whatever may be holding one."""

from collections import Counter
from collections.abc import Iterable
from operator import attrgetter
from typing import NamedTuple

from asyncstreams._observe.status import Activity, Unfinished
from asyncstreams._observe.text import error_text, key_text, secrets_of
from asyncstreams._operators.batches import MapBatch
from asyncstreams._operators.sources import Source
from asyncstreams._runtime.commons import Commons
from asyncstreams._runtime.task import Task
from asyncstreams._scheduling.job import Job, Operator, Trial


class Lane(NamedTuple):
    length: int
    head: Job


class JobSnapshot:
    """A head is a job that no other of its key is ahead of."""

    def __init__(self, commons: Commons, tasks: list[Task]) -> None:
        self.now = commons.loop.time()
        self.activities: dict[Job, Activity] = {}  # Of the heads.
        self.called_at: dict[Job, float] = {}
        self.retrying: dict[Job, float] = {}  # Since when.
        self.calls_by_book: dict[int, list[Job]] = {}  # The running jobs, by the id of where they are listed.
        self.followers = 0
        self.longest: Lane | None = None
        self._secrets = secrets_of(commons.settings)
        self._find_holders(commons)
        for task in tasks:
            self._walk(task)
        self.by_step: Counter[tuple[str | None, Activity]] = Counter()
        places = zip(map(attrgetter("operator"), self.activities), self.activities.values(), strict=True)
        for (operator, activity), count in Counter(places).items():
            self.by_step[_step_name(operator), activity] += count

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
        behind, following = 0, job.behind
        while following is not None:
            behind, following = behind + 1, following.behind
        trial = _trial(job)
        return Unfinished(
            key=key_text(job.key),
            offset=job.record.offset if job.record else None,
            age=self.now - job.since,
            step=_step_name(job.operator),
            activity=self.activities.get(job, "key"),
            attempt=job.attempt,
            error=error_text(trial.error, job, self._secrets) if trial else None,
            behind=behind,
        )

    def _find_holders(self, commons: Commons) -> None:
        for queue in commons.slots.turns:
            self._note(queue, "slot")
        for gate in commons.gates:
            self._note(gate.waiting, "rate_limit" if gate.limiter and gate.running < gate.permits else "step_limit")
        for circuits in commons.breakers.values():
            for circuit in circuits.open.values():
                self._note(circuit.waiting, "breaker")
        for runner, job in commons.slots.running():
            if job.dead:
                continue
            self.activities[job] = "rate_limit" if runner.waiting_for_limit else "running"
            if not runner.waiting_for_limit:
                self.called_at[job] = runner.started
                self.calls_by_book.setdefault(id(job.book), []).append(job)

    def _note(self, jobs: Iterable[Job], activity: Activity) -> None:
        self.activities.update(found := dict.fromkeys(jobs, activity))
        for batch in [job for job in found if job.book is None and job.operator]:
            del self.activities[batch]
            self.activities.update(dict.fromkeys(batch.operator.parts(batch) if batch.operator else (), activity))

    def _walk(self, task: Task) -> None:
        jobs = task.jobs()
        followers = set(map(attrgetter("behind"), jobs))
        heads = [job for job in jobs if job not in followers]
        self.followers += len(jobs) - len(heads)
        for job in [job for job in heads if job.trial or job not in self.activities]:
            self._place(job)
        if len(heads) < len(jobs):
            lanes = Counter(map(attrgetter("lane"), jobs))
            lanes.pop(None, None)
            lane, length = lanes.most_common(1)[0]
            head = next((job for job in heads if job.lane == lane), None)
            if head and (self.longest is None or length > self.longest.length):
                self.longest = Lane(length, head)

    def _place(self, job: Job) -> None:
        """For a head that has failed, or that nothing was found to hold."""
        if trial := _trial(job):
            self.retrying[job] = trial.began
        self.activities.setdefault(
            job, "retry" if trial else "batch" if isinstance(job.operator, MapBatch) else "other"
        )


def _trial(job: Job) -> Trial | None:
    trial = job.trial
    return trial if trial and trial.item is job.item and trial.operator is job.operator else None


def _step_name(operator: Operator | None) -> str | None:
    """A record is decoded only once it has a slot, and until then it is the first step that it waits for."""
    if isinstance(operator, Source) and operator.next and operator.next.waits:
        operator = operator.next
    return operator.name if operator else None

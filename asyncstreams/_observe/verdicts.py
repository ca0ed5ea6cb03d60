"""What limits the worker. The rules are tried in order, and the first that holds is the verdict.

Trouble goes before limits, since a limit is often only its symptom: a broker that is down fills the buffer, and a
busy CPU fills every slot. Among limits, the one that the most records wait for is the one to lift.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from heapq import nsmallest

from asyncstreams._broker.protocol import Holdup
from asyncstreams._calls.call import Call
from asyncstreams._calls.policies import Limit
from asyncstreams._core.job import Job
from asyncstreams._core.phase import Hold
from asyncstreams._core.task import Task
from asyncstreams._observe.pauses import Pauses
from asyncstreams._observe.phases import held_up
from asyncstreams._observe.snapshot import JobSnapshot
from asyncstreams._observe.status import PartitionStatus, StepStatus, Unfinished, Verdict
from asyncstreams._observe.tenants import TenantSurvey
from asyncstreams._observe.text import counted, duration
from asyncstreams._plan import Plan
from asyncstreams._task.context import Capacity

_URGENT = 30  # From this age on, a stuck key goes before any limit.
_SLOW_COMMIT = 3
_MANY_KEYS = 10
_OTHERS_NAMED = 3
_LONG_LANE = 10
_BUSY_LOOP = 0.85
_NO_PARTITIONS = "More partitions would not help."
_PARK = ' Its records fill the buffer and hold up other keys, which overflow="park" would prevent.'


@dataclass
class Findings:
    plan: Plan
    capacity: Capacity
    tasks: list[Task]
    snapshot: JobSnapshot
    tenants: TenantSurvey
    pauses: Pauses
    calls: list[Call]
    set_rates: Mapping[str, Limit]  # Those that controls have given steps.
    steps: dict[str, StepStatus]
    partitions: list[PartitionStatus]
    progresses: bool  # Whether anything has finished lately.
    backlog: int
    workers: int
    load: float
    shares: dict[str, float]
    starved: bool  # For some seconds there has been room for records that the broker has and does not send.
    holdups: Sequence[Holdup]
    uncommitted: bool  # Whether any finished record has yet to be committed.
    committing: float  # For how many seconds the oldest commit has been under way.
    losing: Verdict | None  # Set if a step drops most of its records.

    def call(self, step: str | None) -> Call | None:
        return next((call for call in self.calls if call.name == step), None)

    def rate(self, step: str) -> Limit | None:
        call = self.call(step)
        return self.set_rates.get(step, call.policy.rate if call else None)


def judge(found: Findings) -> Verdict:
    stuck, urgent = _stuck(found)
    paused = found.pauses.verdict()
    return (
        (paused if found.pauses.stops_everything else None)
        or _breaker(found)
        or found.tenants.pause_verdict(found.plan)
        or (stuck if urgent else None)
        or found.losing
        or (paused if found.pauses.holds_records and any(map(_is_full, found.tasks)) else None)
        or _cpu(found)
        or _limit(found)
        or found.tenants.limit_verdict()
        or stuck
        or (paused if found.pauses.holds_records else None)
        or _told_to_wait(found)
        or _lanes(found)
        or _buffer(found)
        or _fetching(found)
        or paused
        or _all_parked(found)
        or _partitions(found)
        or _nothing(found)
    )


def _key(record: Unfinished) -> str:
    if record.key is None:
        return "A record with no key"
    return f"Key '{record.key}'" if record.key else "The empty key"


def _within_a_sentence(text: str) -> str:
    return text[0].lower() + text[1:]


def _place(job: Job) -> str:
    return f"{job.partition} offset {job.record.offset}" if job.record else f"a timer of {job.partition}"


def _cause(record: Unfinished) -> str:
    if record.error:
        return f" (attempt {record.attempt}, last error {record.error})"
    return " (the call has not returned)" if record.activity == "running" else ""


def _breaker(found: Findings) -> Verdict | None:
    """One that nothing waits for limits nothing."""
    held = found.snapshot.by_step
    steps = found.steps.values()
    broken = [step for step in steps if step.open_breakers and (held[step.name, "breaker"] or held[step.name, "retry"])]
    if not broken:
        return None
    step = max(broken, key=lambda step: step.waiting)
    tenants = f" for {step.open_breakers:,} of its keys" if step.open_breakers > 1 else ""
    cause = f" after {step.last_error}" if step.last_error else ""
    waiting = counted(step.waiting + step.behind, "record")
    return Verdict(
        "breaker",
        f"The breaker of step {step.name} is open{tenants}{cause}, with {waiting} waiting.",
        "Fix the service that the step calls. Work goes on by itself when a probe succeeds.",
        step.name,
    )


def _stuck(found: Findings) -> tuple[Verdict | None, bool]:
    snapshot = found.snapshot
    if not (overdue := snapshot.overdue):
        return None, False
    job, *others = nsmallest(1 + _OTHERS_NAMED, overdue, key=overdue.__getitem__)
    record = snapshot.describe(job)
    peers = sum(other.operator is job.operator for other in overdue)
    step = found.steps.get(record.step or "")
    if step and peers >= _MANY_KEYS and (step.failure_rate > step.rate or not step.rate):
        return _all_stuck(step, peers, job, record), True
    summary = f"{_key(record)} has been stuck in step {record.step} for {duration(record.age)} at {_place(job)}"
    summary += f", with {counted(record.behind, 'record')} behind it" if record.behind else ""
    summary += _cause(record)
    if others:
        names = ", ".join(f"{_within_a_sentence(_key(snapshot.describe(each)))} at {_place(each)}" for each in others)
        summary += f"; {len(overdue):,} keys are stuck in all, among them {names}"
    summary += "."
    remedy = _how_to_free(job, record)
    if blocking := _fills_the_buffer(found, job, record):
        remedy += _PARK
    return Verdict("stuck_key", summary, remedy, record.step), blocking or snapshot.now - overdue[job] >= _URGENT


def _fills_the_buffer(found: Findings, job: Job, record: Unfinished) -> bool:
    return any(
        task is job.task and _is_full(task) and 2 * record.behind >= task.buffer.used.records for task in found.tasks
    )


def _told_to_wait(found: Findings) -> Verdict | None:
    snapshot = found.snapshot
    if not (waiting := snapshot.told_to_wait):
        return None
    job = min(waiting, key=waiting.__getitem__)
    record = snapshot.describe(job)
    records = sum(snapshot.lengths.get(each, 1) for each in waiting if each.operator is job.operator)
    summary = (
        f"Step {record.step} asks for pauses of {duration(record.retry_after or 0)} with RetryAfter, with "
        f"{counted(records, 'record')} waiting; {_within_a_sentence(_key(record))} at {_place(job)} has waited "
        f"longest, for {duration(record.age)}."
    )
    remedy = "Nothing has failed. If the service throttles, ask it for more, or stay below its limit with rate=."
    return Verdict("rate_limit", summary, remedy + _PARK * _fills_the_buffer(found, job, record), record.step)


def _how_to_free(job: Job, record: Unfinished) -> str:
    if record.error:
        return "Fix the cause, or bound the step's Retry with attempts= or within= so that the record is given up."
    if record.activity == "other":
        return "It waits for a codec or a topic: check the schema registry and the log."
    if getattr(job.operator, "timeout", None):
        return "Check what the step calls. Its timeout has not ended the call: shorten it, or set one in the client."
    return "Give the step a timeout, so that the call fails and can be retried or dead-lettered."


def _all_stuck(step: StepStatus, count: int, job: Job, record: Unfinished) -> Verdict:
    oldest = f"{_key(record)} at {_place(job)} has waited longest, for {duration(record.age)}{_cause(record)}."
    oldest = _within_a_sentence(oldest)
    if record.error:
        summary = f"Step {step.name} keeps failing for {counted(count, 'key')}; {oldest}"
        remedy = "Fix the service that the step calls. A breaker would spare it the retries meanwhile."
        return Verdict("failing_step", summary, remedy, step.name)
    summary = f"Step {step.name} is slow, with {counted(count, 'call')} overdue; {oldest}"
    return Verdict("slow_step", summary, f"Check what the step calls. {_NO_PARTITIONS}", step.name)


def _cpu(found: Findings) -> Verdict | None:
    if found.load < _BUSY_LOOP or not found.backlog:
        return None
    step, share = max(found.shares.items(), key=lambda pair: pair[1], default=(None, 0))
    step = step if share >= 0.3 else None
    summary = f"The event loop is {found.load:.0%} busy" + (f", {share:.0%} in step {step}." if step else ".")
    tasks = found.capacity.app_tasks
    if tasks > found.workers:
        return Verdict("cpu", summary, f"Add workers, each with a core: there are partitions for {tasks:,}.", step)
    return Verdict("cpu", summary, "Add partitions and then workers: each worker is down to one partition.", step)


def _limit(found: Findings) -> Verdict | None:
    snapshot = found.snapshot
    scheduler = found.capacity.runners.scheduler
    # While there is room for them, fetched records stay in the inbox only for want of a slot.
    fetched = sum(len(queue.inbox) for task in found.tasks if not _is_full(task) for queue in task.queues)
    waiting = {
        _rate_limit: snapshot.count("rate_limit"),
        _step_limit: snapshot.count("step_limit"),
        _worker_limit: snapshot.count("slot") + fetched if not scheduler.has_free_slot else 0,
    }
    rule = max(waiting, key=waiting.__getitem__)
    records = {
        _rate_limit: snapshot.records("rate_limit", snapshot.busiest("rate_limit")),
        _step_limit: snapshot.records("step_limit", snapshot.busiest("step_limit")),
        _worker_limit: snapshot.records("slot") + fetched,
    }
    return rule(found, counted(records[rule], "record")) if waiting[rule] else None


def _rate_limit(found: Findings, records: str) -> Verdict:
    step = found.steps[found.snapshot.busiest("rate_limit") or ""]
    limit = found.rate(step.name)
    call = found.call(step.name)
    amount = f" of {limit._amount:,g} in {duration(limit._per)}" if limit else ""
    amount += " for each key" if call and call.policy.rate and call.policy.rate._key else ""
    summary = f"Step {step.name} is held to its rate limit{amount}, with {records} waiting."
    remedy = f"Raise the Limit if the service allows it, or make fewer calls with map_batch. {_NO_PARTITIONS}"
    return Verdict("rate_limit", summary, remedy, step.name)


def _step_limit(found: Findings, records: str) -> Verdict:
    step = found.steps[found.snapshot.busiest("step_limit") or ""]
    call = found.call(step.name)
    if call and call.gate and call.gate.adaptive and not call.gate.override:
        calls = counted(step.concurrency or 0, "call")
        summary = f'Step {step.name} is at the {calls} that concurrency="auto" allows{_pace(step)}'
        remedy = f"If that number stays, the service that it calls has no more to give. {_NO_PARTITIONS}"
        return Verdict("slow_step", f"{summary}, with {records} waiting.", remedy, step.name)
    summary = f"Step {step.name} is at its concurrency of {step.concurrency or 0:,}{_pace(step)}"
    remedy = f"Raise the step's concurrency if what it calls can take more. {_NO_PARTITIONS}"
    return Verdict("concurrency", f"{summary}, with {records} waiting.", remedy, step.name)


def _worker_limit(found: Findings, records: str) -> Verdict:
    step = found.steps.get(found.snapshot.busiest("running") or "")
    where = f", most by step {step.name}{_pace(step)}" if step else ""
    slots = found.capacity.runners.scheduler.slots
    summary = f"{f'All {slots:,} slots are' if slots > 1 else 'The one slot is'} taken{where}, with {records} waiting."
    remedy = f"Raise the concurrency setting if the services can take more. {_NO_PARTITIONS}"
    return Verdict("concurrency", summary, remedy, step.name if step else None)


def _pace(step: StepStatus) -> str:
    return f" at {duration(step.latency)} a call" if step.latency else ""


def _lanes(found: Findings) -> Verdict | None:
    """Slots are free, and records wait only for earlier ones of their own key."""
    snapshot, lane = found.snapshot, found.snapshot.longest
    if lane is None or snapshot.followers < max(_LONG_LANE, len(snapshot.activities) // 2):
        return None
    record = snapshot.describe(lane.head)
    step = found.steps.get(snapshot.busiest("running", "retry", "batch") or "")
    name = step.name if step else None
    if lane.head.lane != lane.head.key:
        summary = f"Step {name} is slow{_pace(step) if step else ''}, and each partition runs one record at a time."
        return Verdict("slow_step", summary, 'Use order="key" if that order is enough, or else add partitions.', name)
    if _stands_out(lane.length, snapshot):
        summary = (
            f"{_key(record)} is hot: {counted(record.behind, 'record')} wait behind {_place(lane.head)}, which is in "
            f"step {record.step} after {duration(record.age)}{_cause(record) if record.error else ''}."
        )
        remedy = f"One key runs one record at a time: spread it over more keys, or speed up the step. {_NO_PARTITIONS}"
        return Verdict("hot_key", summary, remedy, record.step)
    keys, records = counted(len(snapshot.activities), "key"), counted(snapshot.followers, "record")
    summary = f"Step {name} is slow{_pace(step) if step else ''}, and {records} wait their turn in only {keys}."
    remedy = f'Speed up the step, or use more keys, or order="none" if order does not matter. {_NO_PARTITIONS}'
    return Verdict("slow_step", summary, remedy, name)


def _stands_out(length: int, snapshot: JobSnapshot) -> bool:
    """Whether a lane has a good part of all that waits, and far more than the others have each."""
    others = len(snapshot.activities) - 1
    usual = (snapshot.followers + others + 1 - length) / max(1, others)
    return length >= max(_LONG_LANE, snapshot.followers / 5, 3 * usual)


def _is_full(task: Task) -> bool:
    return task.full and not task.buffer.has_room


def _buffer(found: Findings) -> Verdict | None:
    buffer = found.capacity.buffer
    if not any(map(_is_full, found.tasks)):
        return None
    setting = "buffer_bytes"
    if buffer.used.records >= buffer.limit.records:
        setting = "buffer_records"
    elif buffer.used.state >= buffer.limit.state:
        setting = "cache_bytes"
    if found.backlog <= buffer.used.records:
        return None
    summary = f"The buffer is full with {counted(buffer.used.records, 'record')}, while slots are free."
    return Verdict("buffer", summary, f"Raise {setting}. {_NO_PARTITIONS}")


def _fetching(found: Findings) -> Verdict | None:
    if found.holdups and (found.backlog or found.uncommitted):
        holdup = found.holdups[0]
        if holdup.kind == "quota" or found.starved or found.committing >= _SLOW_COMMIT:
            return held_up(holdup)
    if any(Hold.OUTBOX in task.holds for task in found.tasks):
        summary = "The broker takes outputs more slowly than they are made."
        return Verdict("broker", summary, "Check the brokers' disks, network and quotas, or set compression.")
    if found.starved:
        summary = f"The broker sends records more slowly than they are handled, with {found.backlog:,} to come."
        return Verdict("broker", summary, "Check the brokers' disks, network and quotas. More partitions may help.")
    if found.committing >= _SLOW_COMMIT:
        summary = f"A commit has waited {duration(found.committing)} for the broker."
        return Verdict("broker", summary, "Check the brokers' disks, network and quotas.")
    return None


def _partitions(found: Findings) -> Verdict | None:
    if (tasks := found.capacity.app_tasks) >= found.workers or not tasks:
        return None
    mine = "" if found.partitions else ", and this one has none"
    summary = f"There are {found.workers:,} workers for {counted(tasks, 'partition')}{mine}."
    return Verdict("partitions", summary, "Run fewer workers, or keep them as spares. Add partitions only for CPU.")


def _all_parked(found: Findings) -> Verdict | None:
    if found.progresses or not (parked := sum(task.parked for task in found.tasks)):
        return None
    error = next((step.last_error for step in found.steps.values() if step.last_error), None)
    cause = f" (last error {error})" if error else ""
    summary = f"Nothing finishes, with {counted(parked, 'record')} parked{cause}."
    return Verdict("stuck_key", summary, "Fix the cause. Parked records go on by themselves at their next retry.")


def _nothing(found: Findings) -> Verdict:
    if found.backlog:
        doing = f"keeps up, with {counted(found.backlog, 'record')} in hand"
    else:
        doing = "keeps up, and has results to commit" if found.uncommitted else "is caught up"
    given_up = sum(step.given_up for step in found.steps.values())
    losses = f" It has given up {counted(given_up, 'record')} since it started." if given_up else ""
    return Verdict("none", f"Nothing limits this worker: it {doing}.{losses}")

"""The whole group, from what each worker last said: who is at work, who has gone quiet, and what is most pressing."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, TypeAlias, get_args

from asyncstreams._observe.merge import merge
from asyncstreams._observe.status import Kind, Status, Verdict
from asyncstreams._observe.text import counted, duration

REPORT_EVERY = 3
SILENT_AFTER = 8
FORGOTTEN_AFTER = 900

State: TypeAlias = Literal["working", "silent", "missing", "unknown"]


class Heard(NamedTuple):
    """A worker's last word. Times are in epoch milliseconds."""

    id: str
    name: str
    started: int
    at: int
    status: Status


@dataclass(frozen=True, slots=True, kw_only=True)
class Member:
    id: str
    name: str
    state: State
    age: float | None  # Seconds since its last report.
    verdict: Verdict
    status: Status | None  # As last reported.
    local: bool = False  # Whether it was asked directly, so that its errors have their messages.

    @property
    def partitions(self) -> list[tuple[str, int]]:
        """Those that it owns."""
        if self.status is None or self.state == "missing":
            return []
        return [(each.topic, each.partition) for each in self.status.partitions]


@dataclass(frozen=True, slots=True, kw_only=True)
class Group:
    total: Status  # The sums over the members at work, with the most pressing verdict of all.
    members: tuple[Member, ...]  # The worst first.
    notice: str = ""  # Why some workers are not shown.


def working(heard: Heard, now: int, *, local: bool = False) -> Member:
    status = heard.status
    age = _age(heard, now)
    return Member(
        id=heard.id, name=heard.name, state="working", age=age, verdict=status.verdict, status=status, local=local
    )


def is_fresh(heard: Heard, now: int) -> bool:
    return _age(heard, now) < SILENT_AFTER


def members_of(everyone: Sequence[Heard], now: int, size: int) -> list[Member]:
    """`size` is how many workers the group has. One that is quiet has been dropped if others have taken its place."""
    fresh = [heard for heard in everyone if is_fresh(heard, now)]
    members = [working(heard, now) for heard in fresh]
    taken = {partition for member in members for partition in member.partitions}
    starts = sorted(heard.started for heard in fresh)
    places = size - sum(heard.status.workers > 0 for heard in fresh)
    quiet = [heard for heard in everyone if SILENT_AFTER <= _age(heard, now) < FORGOTTEN_AFTER]
    for heard in sorted(quiet, key=lambda heard: heard.at, reverse=True):
        last = working(heard, now)
        if places > 0 and taken.isdisjoint(last.partitions):
            places -= 1
            members.append(replace(last, state="silent", verdict=_silent(last)))
        elif starts and starts[-1] > heard.at:
            starts.pop()  # A worker has started in its place.
        else:
            members.append(replace(last, state="missing", verdict=_missing(last)))
    return members


def out_of_touch(heard: Heard, now: int) -> Member:
    """For a reader that hears from nobody, and so cannot blame anybody."""
    last = working(heard, now)
    summary = f"It was last heard {duration(last.age or 0)} ago. No reports reach the worker that serves this page."
    return replace(last, state="unknown", verdict=Verdict("none", summary))


def worst_first(members: Sequence[Member]) -> list[Member]:
    kinds = get_args(Kind)
    return sorted(members, key=lambda each: (each.state == "unknown", kinds.index(each.verdict.kind), each.name))


def unreported(members: Sequence[Member], size: int, why: str) -> str:
    count = size - sum(member.state != "missing" for member in members)
    if count <= 0:
        return ""
    return f"No report has come from {count:,} of the group's {counted(size, 'worker')}. {why}"


def verdict_of(members: Sequence[Member]) -> Verdict:
    worst = worst_first(members)[0]
    if len(members) == 1 and worst.state == "working":
        return worst.verdict
    if worst.verdict.kind == "none" and any(member.state == "unknown" for member in members):
        summary = "No reports reach this worker, not even its own, so nothing is known of the others."
        return Verdict("broker", summary, "Check the brokers and the network.")
    if worst.verdict.kind == "none":
        statuses = [member.status for member in members if member.state == "working"]
        return total.verdict if (total := merge(statuses)) else worst.verdict
    return replace(worst.verdict, summary=f"{worst.name}: {worst.verdict.summary}")


def gather(members: Sequence[Member], why: str) -> Group | None:
    """`why` is the likely reason if some worker sends no reports. None if no member is at work."""
    if (total := merge([member.status for member in members if member.state == "working"])) is None:
        return None
    notice = unreported(members, total.workers, why)
    is_whole = not notice and all(member.state in ("working", "missing") for member in members)
    total = replace(total, verdict=verdict_of(members), backlog_known=total.backlog_known and is_whole)
    return Group(total=total, members=tuple(worst_first(members)), notice=notice)


def _age(heard: Heard, now: int) -> float:
    return max(0, now - heard.at) / 1000


def _silent(last: Member) -> Verdict:
    held = counted(len(last.partitions), "partition")
    summary = f"It has been silent for {duration(last.age or 0)}, and still holds {held}.{_last_words(last)}"
    remedy = "It hangs, was killed or cannot reach the broker. Read its log, and restart it if it does not come back."
    return Verdict("silent_worker", summary, remedy)


def _missing(last: Member) -> Verdict:
    summary = f"It is no longer in the group, and was last heard {duration(last.age or 0)} ago.{_last_words(last)}"
    remedy = "It crashed, hangs or cannot reach the broker. Read its log, and start it again."
    return Verdict("missing_worker", summary, remedy)


def _last_words(last: Member) -> str:
    return "" if last.verdict.kind == "none" else f" Its last verdict was: {last.verdict.summary}"

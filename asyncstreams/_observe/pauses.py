"""Which pause holds the most records, as a verdict."""

from collections import Counter

from asyncstreams._formats.controls import Pause, Selector
from asyncstreams._observe.commands import selector_flags
from asyncstreams._observe.controls import subject
from asyncstreams._observe.snapshot import JobSnapshot
from asyncstreams._observe.status import Verdict
from asyncstreams._observe.text import counted, duration, printable


class Pauses:
    """If `private`, it names no key or tenant, and gives no reason."""

    def __init__(self, pauses: list[Pause], snapshot: JobSnapshot, wall: int, *, private: bool) -> None:
        self._pauses = pauses
        self._wall = wall
        self._private = private
        self._held = _held(pauses, snapshot) if pauses else Counter()
        self.blamed = max(
            pauses, key=lambda each: (each.selector.kind == "app", self._held[each.selector]), default=None
        )

    @property
    def stops_everything(self) -> bool:
        return self.blamed is not None and self.blamed.selector.kind == "app"

    @property
    def holds_records(self) -> bool:
        return any(self._held.values())

    @property
    def flags(self) -> tuple[str, ...] | None:
        """Those that select the blamed pause, if it may be named."""
        return tuple(selector_flags(self.blamed.selector)) if self.blamed and self._may_name(self.blamed) else None

    def verdict(self) -> Verdict | None:
        if (pause := self.blamed) is None:
            return None
        selector = pause.selector
        what = subject(selector) if self._may_name(pause) else f"A {selector.kind}"
        summary = f"{what} has been paused for {duration(max(0, self._wall - pause.at) / 1000)}"
        summary += f" ({printable(pause.reason)})" if pause.reason and not self._private else ""
        summary += f", with {counted(self._held[selector], 'record')} waiting in memory" if self._held[selector] else ""
        summary += f"; {len(self._pauses):,} pauses are in force." if len(self._pauses) > 1 else "."
        return Verdict(
            "paused", summary, "It lasts until it is lifted.", selector.name if selector.kind == "step" else None
        )

    def _may_name(self, pause: Pause) -> bool:
        return not (self._private and pause.selector.kind in ("key", "tenant"))


def _held(pauses: list[Pause], snapshot: JobSnapshot) -> Counter[Selector]:
    """How many records wait for each, counting those behind the ones that it has stopped."""
    records: Counter[tuple[str, object]] = Counter()
    for job, activity in snapshot.activities.items():
        if activity == "paused":
            step = job.operator.name if job.operator else None
            facts = {"app": "", "key": job.key, "tenant": job.tenant_name, "step": step, "topic": job.partition.topic}
            for fact in facts.items():
                records[fact] += snapshot.lengths.get(job, 1)
    selectors = (pause.selector for pause in pauses)
    return Counter({each: sum(records[each.kind, name] for name in each.keys or [each.name]) for each in selectors})

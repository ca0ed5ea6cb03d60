"""Whether a step drops most of what reaches it. An app that does so has no backlog, and looks well by any other rule.

Recent is counted in records as well as in seconds, so that it works at one record a minute and at a million.
"""

from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from asyncstreams._observe.meter import Counts, Reading
from asyncstreams._observe.status import StepStatus, Verdict
from asyncstreams._observe.text import counted
from asyncstreams._plan import Node, Plan

_RECENT_RECORDS = 20
_RECENT_SECONDS = 5
_FORGET_AFTER = 300
_A_PATTERN = 3  # Fewer records than this may be chance.


class Tally(NamedTuple):
    at: float
    records: int = 0
    given_up: int = 0
    late: int = 0


class Losses:
    def __init__(self, plan: Plan, dead_letter: str | None, first: Reading) -> None:
        self._nodes = {node.name: node for node in plan.nodes}
        self._dead_letter = dead_letter
        self._last = first
        self._tallies: dict[str, deque[Tally]] = defaultdict(lambda: deque(maxlen=_RECENT_RECORDS))

    def keep(self, now: Reading) -> None:
        for name, tally in self._changes(now):
            self._tallies[name].appendleft(tally)
        self._last = now

    def verdict(self, now: Reading, steps: Mapping[str, StepStatus]) -> Verdict | None:
        recent = self._recent(now)
        name, tally = max(recent.items(), key=lambda pair: _share(pair[1].given_up, pair[1]), default=("", Tally(0)))
        if _share(tally.given_up, tally) >= 0.5:
            return self._giving_up(steps[name], tally)
        for name, tally in recent.items():
            if _share(tally.late, tally) >= 0.5 and _drops_late_records(self._nodes[name]):
                summary = f"Step {name} dropped {_part(tally.late, tally)}, since their windows had closed."
                remedy = "Look for a producer whose clock is wrong. Raise grace, or handle them with late()."
                return Verdict("late", summary, remedy, name)
        return None

    def _giving_up(self, step: StepStatus, tally: Tally) -> Verdict:
        cause = f" (last error {step.last_error})" if step.last_error else ""
        summary = f"Step {step.name} gave up {_part(tally.given_up, tally)}{cause}."
        remedy = "The log has the error. Fix its cause."
        if self._dead_letter:
            remedy += f" Those that were not skipped are in {self._dead_letter}, and `asyncstreams replay` reruns them."
        return Verdict("giving_up", summary, remedy, step.name)

    def _changes(self, now: Reading) -> Iterator[tuple[str, Tally]]:
        for name, counts in now.steps.items():
            before = self._last.steps.get(name, Counts())
            given_up = counts.given_up - before.given_up
            if records := counts.done - before.done + given_up:
                yield name, Tally(now.at, records, given_up, counts.late - before.late)

    def _recent(self, now: Reading) -> dict[str, Tally]:
        recent = dict(self._changes(now))
        for name, tallies in self._tallies.items():
            _, records, given_up, late = recent.get(name, Tally(now.at))
            for each in tallies:
                age = now.at - each.at
                if age > _FORGET_AFTER or (records >= _RECENT_RECORDS and age > _RECENT_SECONDS):
                    break
                records, given_up, late = records + each.records, given_up + each.given_up, late + each.late
            recent[name] = Tally(now.at, records, given_up, late)
        return recent


def _share(lost: int, tally: Tally) -> float:
    return lost / tally.records if lost >= _A_PATTERN else 0


def _part(lost: int, tally: Tally) -> str:
    return f"{'all' if lost >= tally.records else f'{lost:,}'} of its last {counted(tally.records, 'record')}"


def _drops_late_records(node: Node) -> bool:
    """A join still matches one with the rows that it has."""
    return node.kind != "join" and not any(child.kind == "late" for child in node.children)

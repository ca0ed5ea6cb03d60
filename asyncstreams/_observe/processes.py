"""One view of the group from those of the processes of `--workers`, which are numbered from 1 as in the log."""

from collections.abc import Sequence
from dataclasses import replace

from asyncstreams._observe.group import Group, Member, gather
from asyncstreams._observe.status import Verdict


class Processes:
    def __init__(self) -> None:
        self._ids: dict[int, str] = {}  # Of the worker that last answered under each number.

    def join(self, views: Sequence[Group | None]) -> Group | None:
        """None stands for a process that did not answer. The one that knows of the most workers speaks for the rest."""
        if not (answers := [view for view in views if view]):
            return None
        widest = max(answers, key=lambda view: sum(member.state != "unknown" for member in view.members))
        others = {member.id: member for member in widest.members}
        members = []
        unidentified = []
        for number, view in enumerate(views, 1):
            own = next((member for member in view.members if member.local), None) if view else None
            if own:
                self._ids[number] = own.id
            reported = others.pop(self._ids.get(number, ""), None)
            member = own or (reported if reported and reported.state in ("silent", "missing") else None)
            if member:
                members.append(replace(member, name=f"Worker {number} ({member.name})"))
            elif number in self._ids:
                members.append(_down(number))
            else:
                unidentified.append(_down(number))
        quiet = sum(member.state in ("silent", "missing") for member in others.values())  # Likely those very ones.
        return gather([*members, *others.values(), *unidentified[quiet:]], widest.notice.partition(". ")[2])


def _down(number: int) -> Member:
    verdict = Verdict("missing_worker", "It is down, or does not answer.", "If that lasts, see the log.")
    return Member(id=str(number), name=f"Worker {number}", state="missing", age=None, verdict=verdict, status=None)

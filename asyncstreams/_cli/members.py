"""Verdicts, workers and controls as lines of text, for `status` and `top`."""

from collections.abc import Sequence
from textwrap import wrap

from asyncstreams._api.control import Control
from asyncstreams._observe.group import Member
from asyncstreams._observe.status import Verdict
from asyncstreams._observe.text import columns, printable


def verdict_lines(verdict: Verdict, width: int) -> list[str]:
    """A command has a line of its own, and is never wrapped, so that it can be pasted."""
    remedy = verdict.remedy.partition(verdict.commands[0])[0] if verdict.commands else verdict.remedy
    commands = [f"  {printable(command)}" for command in verdict.commands]
    return [*wrap(printable(verdict.summary), width), *wrap(printable(remedy), width), *commands]


def member_lines(members: Sequence[Member], width: int) -> list[str]:
    """A row for each. The first one's verdict is the group's, and those of the others follow their rows."""
    heads = ["WORKER", "VERDICT", "RATE/S", "BACKLOG", "PARTITIONS", "STANDBYS"]
    head, *rows = columns([heads, *map(_row, members)], "<<>>>>")
    lines = [head]
    for member, row in zip(members, rows, strict=True):
        lines.append(row)
        if member is not members[0] and member.verdict.kind != "none":
            lines += [f"  {line}" for line in wrap(printable(member.verdict.summary), max(1, width - 2))]
    return lines


def control_lines(controls: Sequence[Control]) -> list[str]:
    lines = []
    for control in controls:
        lines.append(f"{control.summary} Reason: {control.reason}" if control.reason else control.summary)
        if control.undo:
            lines.append(f"  {control.undo}")
    return ["CONTROLS IN FORCE", *lines, ""] if lines else []


def _row(member: Member) -> list[str]:
    owned = f"{len(member.partitions):,}"
    if member.state != "working" or member.status is None:
        return [member.name, member.state, "?", "?", owned, "?"]
    status = member.status
    verdict = "all clear" if member.verdict.kind == "none" else member.verdict.kind.replace("_", " ")
    backlog = f"{status.backlog:,}" if status.backlog_known else "?"
    return [member.name, verdict, f"{status.rate:,.0f}", backlog, owned, f"{len(status.standbys):,}"]

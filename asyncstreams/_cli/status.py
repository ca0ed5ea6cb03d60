"""`asyncstreams status`: an app's progress and its workers, from the broker alone."""

import argparse
import json
from collections.abc import Collection
from typing import Any

import anyio
import msgspec

from asyncstreams._api.control import Control
from asyncstreams._broker.brief import opened
from asyncstreams._broker.kafka import KafkaBroker
from asyncstreams._broker.protocol import Broker, Partition, Refused
from asyncstreams._cli.exits import CLEAN
from asyncstreams._cli.loading import add_app_arguments, compile_app
from asyncstreams._cli.members import control_lines, member_lines, verdict_lines
from asyncstreams._cli.parser import Commands
from asyncstreams._cli.process import complete
from asyncstreams._config.settings import Settings
from asyncstreams._environment import wall
from asyncstreams._formats import names
from asyncstreams._observe import group
from asyncstreams._observe.controls import in_force
from asyncstreams._observe.group import Member
from asyncstreams._observe.offsets import from_broker
from asyncstreams._observe.roster import WHY_UNREPORTED, Roster
from asyncstreams._observe.text import columns, counted, printable
from asyncstreams._plan import Plan
from asyncstreams._task.background import background
from asyncstreams._topics.controls import ControlsTopic
from asyncstreams._topics.layout import Layout

_NUMBERS = ("committed", "end", "lag", "backlog", "parked")
_READ_WITHIN = 10
_WIDTH = 120
_NO_TOPIC = "Workers report once {topic} exists. A worker with --http makes it, as does `create` with --http."


def add_command(subparsers: Commands) -> None:
    parser = subparsers.add_parser(
        "status", help="show the workers, the lag and the true backlog, from the broker alone"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    add_app_arguments(parser)
    parser.set_defaults(handler=status)


def status(args: argparse.Namespace) -> int:
    report, members = complete(_ask(*compile_app(args)))
    print(json.dumps(report) if args.json else _as_text(report, members))
    return CLEAN


async def _ask(plan: Plan, settings: Settings) -> tuple[dict[str, Any], list[Member]]:
    async with opened(KafkaBroker(settings)) as broker:
        layout = Layout(plan, settings, await broker.topics())
        layout.check_sources()
        committed = settings.isolation_level == "read_committed"
        offsets = await from_broker(broker, layout.partitions(sorted(layout.feeds)), committed=committed)
        workers = await broker.group_members()
        controls = await _controls(broker, plan, settings)
        topic = names.reports(settings.group)
        if topic in layout.counts:
            members, why = await _hear(broker, topic, layout.feeds, workers)
        else:
            members, why = [], _NO_TOPIC.format(topic=topic)
    partitions = [
        {"topic": topic, "partition": number} | {name: getattr(found, name) for name in _NUMBERS}
        for (topic, number), found in offsets.items()
        if found.backlog or not layout.feeds[topic].replays
    ]
    totals = {name: sum(getattr(found, name) for found in offsets.values()) for name in ("backlog", "lag")}
    report = {"group": settings.group, "workers": workers, **totals, "partitions": partitions}
    report["controls"] = msgspec.to_builtins(controls)
    return report | _members_as_json(members) | {"notice": group.unreported(members, workers, why)}, members


async def _controls(broker: Broker, plan: Plan, settings: Settings) -> list[Control] | None:
    """None if this user may not read them."""
    topic = ControlsTopic(broker, settings.group, wall)
    try:
        return in_force(plan, await topic.load()) if await topic.exists() else []
    except Refused:
        return None


async def _hear(broker: Broker, topic: str, inputs: Collection[str], size: int) -> tuple[list[Member], str]:
    """Also gives the likely reason if a worker is not among them.

    One whose report is missing or looks old gets the time to send another, since its clock may be behind.
    """
    roster = Roster(broker, Partition(topic, 0), inputs, wall)
    why = WHY_UNREPORTED.format(topic=topic)

    def failed(error: BaseException) -> None:
        nonlocal why
        why = str(error)
        reading.cancel()

    async with background(failed) as reading:
        reading.start(roster.follow())
        with anyio.move_on_after(_READ_WITHIN):
            await roster.changed.wait()
        with anyio.move_on_after(group.REPORT_EVERY + 1):
            while sum(group.is_fresh(heard, wall()) for heard in roster.everyone) < size:
                roster.changed.clear()
                await roster.changed.wait()
    return group.worst_first(group.members_of(roster.everyone, wall(), size)), why


def _members_as_json(members: list[Member]) -> dict[str, Any]:
    listed = [
        {
            "name": member.name,
            "state": member.state,
            "age": member.age,
            "verdict": msgspec.to_builtins(member.verdict),
            "partitions": [{"topic": topic, "partition": number} for topic, number in member.partitions],
        }
        for member in members
    ]
    return {"verdict": msgspec.to_builtins(group.verdict_of(members)) if members else None, "members": listed}


def _as_text(report: dict[str, Any], members: list[Member]) -> str:
    partitions = report["partitions"]
    owners = {partition: member.name for member in reversed(members) for partition in member.partitions}
    rows = [
        [
            f"{each['topic']}[{each['partition']}]",
            *(f"{each[name]:,}" for name in _NUMBERS),
            owners.get((each["topic"], each["partition"]), ""),
        ]
        for each in partitions
    ]
    lines = [
        f"Group {report['group']} has {counted(report['workers'], 'worker')}. As of its last commits, "
        f"the backlog is {report['backlog']:,} and the lag is {report['lag']:,}.",
        "",
    ]
    if members:
        lines += [*verdict_lines(group.verdict_of(members), _WIDTH), "", *member_lines(members, _WIDTH), ""]
    if report["controls"] is None:
        lines += ["Any controls are not shown, since this user may not read their topic.", ""]
    else:
        lines += control_lines(msgspec.convert(report["controls"], list[Control]))
    if report["notice"]:
        lines += [report["notice"], ""]
    lines += columns([["PARTITION", *map(str.upper, _NUMBERS), "WORKER" if owners else ""], *rows], "<>>>>><")
    worst = max(partitions, key=lambda each: each["lag"] - each["backlog"], default=None)
    if worst and not owners and worst["lag"] > 2 * worst["backlog"]:
        lines += [
            "",
            f"Offset {worst['committed']} of {worst['topic']}[{worst['partition']}] is unfinished, and most after it "
            "are done. If it stays so, a worker's log or /status names its key.",
        ]
    return "\n".join(map(printable, lines))

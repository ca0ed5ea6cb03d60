"""`asyncstreams status`: an app's progress, from the broker alone."""

import argparse
import json
from typing import Any

from asyncstreams._broker.kafka import KafkaBroker
from asyncstreams._cli.exits import CLEAN
from asyncstreams._cli.loading import add_app_arguments, compile_app
from asyncstreams._cli.parser import Commands
from asyncstreams._cli.process import complete
from asyncstreams._config.settings import Settings
from asyncstreams._observe.offsets import from_broker
from asyncstreams._observe.text import columns, counted
from asyncstreams._plan import Plan
from asyncstreams._topics.layout import Layout

_NUMBERS = ("committed", "end", "lag", "backlog", "parked")


def add_command(subparsers: Commands) -> None:
    parser = subparsers.add_parser("status", help="show the lag and the true backlog, from the broker alone")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    add_app_arguments(parser)
    parser.set_defaults(handler=status)


def status(args: argparse.Namespace) -> int:
    report = complete(_ask(*compile_app(args)))
    print(json.dumps(report) if args.json else _as_text(report))
    return CLEAN


async def _ask(plan: Plan, settings: Settings) -> dict[str, Any]:
    broker = KafkaBroker(settings)
    try:
        await broker.start()
        layout = Layout(plan, settings, await broker.topics())
        layout.check_sources()
        committed = settings.isolation_level == "read_committed"
        offsets = await from_broker(broker, layout.partitions(sorted(layout.feeds)), committed=committed)
        workers = await broker.group_members()
    finally:
        await broker.close()
    partitions = [
        {"topic": topic, "partition": number} | {name: getattr(found, name) for name in _NUMBERS}
        for (topic, number), found in offsets.items()
        if found.backlog or not layout.feeds[topic].replays
    ]
    totals = {name: sum(getattr(found, name) for found in offsets.values()) for name in ("backlog", "lag")}
    return {"group": settings.group, "workers": workers, **totals, "partitions": partitions}


def _as_text(report: dict[str, Any]) -> str:
    partitions = report["partitions"]
    rows = [[f"{each['topic']}[{each['partition']}]", *(f"{each[name]:,}" for name in _NUMBERS)] for each in partitions]
    lines = [
        f"Group {report['group']} has {counted(report['workers'], 'worker')}. As of its last commits, "
        f"the backlog is {report['backlog']:,} and the lag is {report['lag']:,}.",
        "",
        *columns([["PARTITION", *map(str.upper, _NUMBERS)], *rows], "<>>>>>"),
    ]
    worst = max(partitions, key=lambda each: each["lag"] - each["backlog"], default=None)
    if worst and worst["lag"] > 2 * worst["backlog"]:
        lines += [
            "",
            f"Offset {worst['committed']} of {worst['topic']}[{worst['partition']}] is unfinished, and most after it "
            "are done. If it stays so, a worker's log or /status names its key.",
        ]
    return "\n".join(lines)

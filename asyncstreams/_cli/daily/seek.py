"""`asyncstreams seek`: moves a stopped app to a time or an offset, after saying what that will do."""

import argparse
from collections.abc import Iterator
from functools import partial

from asyncstreams._api.errors import AsyncStreamsError, UsageError
from asyncstreams._broker.protocol import Broker, Partition
from asyncstreams._cli.asking import ask, refuse_while_running
from asyncstreams._cli.daily.pending_skips import refuse_pending_skips
from asyncstreams._cli.daily.reading import offsets_at, partitions_of, spans
from asyncstreams._cli.daily.seek_commit import UNMOVED, carry_out
from asyncstreams._cli.daily.seek_plan import MOST_COUNTED, Changes, Move, Planner, downstream
from asyncstreams._cli.daily.shell import Output, Row, connected, load, note
from asyncstreams._cli.exits import CLEAN
from asyncstreams._cli.loading import add_app_arguments
from asyncstreams._cli.parser import Commands
from asyncstreams._cli.times import END, FORMS, START, moment, show_time
from asyncstreams._config.settings import Settings, nearest
from asyncstreams._environment import wall
from asyncstreams._observe.text import counted
from asyncstreams._plan import Plan
from asyncstreams._topics.layout import Layout


def add_command(subparsers: Commands) -> None:
    about = "Moves a stopped app to a time or an offset in its sources. It shows its plan and asks first."
    parser = subparsers.add_parser("seek", help="move a stopped app to a time or an offset", description=about)
    target = parser.add_mutually_exclusive_group(required=True)
    target.add_argument("--to", metavar="TIME", help=FORMS)
    target.add_argument("--offset", metavar="N", type=int, help="the next offset to read, in one partition")
    parser.add_argument("--topic", action="append", help="may be repeated (default: every source but the tables)")
    parser.add_argument("--partition", action="append", metavar="N", type=int, help="may be repeated (default: all)")
    parser.add_argument("--rerun", action="store_true", help="going forward, also run again what has finished beyond")
    parser.add_argument(
        "--waiting", choices=("keep", "drop"), help="what becomes of parked records, and those between two stages"
    )
    parser.add_argument("--dry-run", action="store_true", help="show the plan, and move nothing")
    parser.add_argument("--yes", action="store_true", help="do not ask first")
    add_app_arguments(parser)
    parser.set_defaults(handler=seek)


def seek(args: argparse.Namespace) -> int:
    time = None if args.to is None else moment(args.to, "--to")
    if time is not None and wall() < time < END:
        raise UsageError(f"--to is {show_time(time)}, which is still to come. To skip all there is, write --to end.")
    plan, settings = load(args)
    seeking = _Seeking(args, plan, settings, time)
    try:
        changes = connected(settings, seeking.show)
    except BrokenPipeError:
        raise AsyncStreamsError(f"{UNMOVED}, since standard output was closed before the plan was shown.") from None
    if args.dry_run:
        note(f"{UNMOVED}, since this is a dry run.")
        return CLEAN
    if not args.yes:
        ask("seek", UNMOVED)
    try:
        connected(settings, partial(seeking.move, changes))
    except KeyboardInterrupt:
        raise AsyncStreamsError("Interrupted. To see whether the app has moved, seek with --dry-run.") from None
    note(f"{settings.group} has moved, and goes on from there when it starts.")
    return CLEAN


class _Seeking:
    _layout: Layout

    def __init__(self, args: argparse.Namespace, plan: Plan, settings: Settings, time: int | None) -> None:
        self._args = args
        self._plan = plan
        self._settings = settings
        self._time = time
        self._targets: dict[Partition, int] = {}

    async def show(self, broker: Broker) -> Changes:
        args, settings = self._args, self._settings
        if not args.dry_run:
            await refuse_while_running(broker, settings, UNMOVED)
        self._layout = Layout(self._plan, settings, await broker.topics())
        self._targets = await self._find_targets(broker, self._partitions())
        changes = await self._planner(broker).plan(fenced=False)
        target = f"offset {args.offset}" if self._time is None else show_time(self._time)
        note(f"The plan to move {settings.group} on {settings.brokers} to {target}:")
        await Output().show(map(_row, changes.moves), _readable)
        for line in (*self._on_records(changes), *self._on_state(changes), *self._on_waiting(changes)):
            note(line)
        if not args.dry_run:
            self._require_choice(changes)
            await refuse_pending_skips(broker, self._plan, settings.group, changes, UNMOVED)
        return changes

    async def move(self, changes: Changes, broker: Broker) -> None:
        await carry_out(broker, self._settings, self._layout, self._planner(broker), changes)

    def _planner(self, broker: Broker) -> Planner:
        return Planner(broker, self._layout, self._targets, rerun=self._args.rerun, drop=self._args.waiting == "drop")

    def _sources(self, *kinds: str) -> list[str]:
        return [topic for topic in self._layout.inputs if self._layout.feeds[topic].input.kind in kinds]

    def _partitions(self) -> list[Partition]:
        known, numbers = self._sources("source", "table"), self._args.partition
        partitions = []
        for topic in dict.fromkeys(self._args.topic or self._sources("source")):
            if topic not in known:
                hint = nearest(topic, known) or f" It has offsets in {', '.join(known)}."
                raise UsageError(f"--topic names {topic!r}, which is no source or table of the app.{hint}")
            own = partitions_of(topic, self._layout.counts, self._settings)
            for number in numbers or ():
                if not 0 <= number < len(own):
                    raise UsageError(f"{topic} has no partition {number}. Its last is {len(own) - 1}.")
            partitions += [partition for partition in own if not numbers or partition.number in numbers]
        if not partitions:
            raise UsageError("The app has no source to move. A table moves only if --topic names it.")
        return partitions

    async def _find_targets(self, broker: Broker, partitions: list[Partition]) -> dict[Partition, int]:
        if self._time is not None:
            found = await offsets_at(broker, partitions, self._time)
            return {partition: found[partition] for partition in partitions}
        if len(partitions) > 1:
            raise UsageError("An offset belongs to one partition. Say which, with --topic and --partition.")
        ((partition, span),) = (await spans(broker, partitions)).items()
        if not span.start <= self._args.offset <= span.stop:
            raise UsageError(f"--offset must be from {span.start} to {span.stop}, the start and end of {partition}.")
        return {partition: self._args.offset}

    def _on_records(self, changes: Changes) -> Iterator[str]:
        if skipped := sum(move.skipped for move in changes.moves):
            yield f"The records at {counted(skipped, 'offset')} will never run."
        if repeated := sum(move.repeated for move in changes.moves):
            yield (
                f"The records at {counted(repeated, 'offset')} will run again with the same ids. Their calls are made "
                "and their outputs written a second time, whatever the guarantee."
            )
        if kept := sum(move.kept_finished for move in changes.moves):
            yield f"Beyond the target, {counted(kept, 'offset')} had finished and will not run again, unless --rerun."
        topics = {partition.topic for partition in self._targets}
        others = set(self._layout.partitions(sorted(topics))) - self._targets.keys() - changes.before.keys()
        if others and self._settings.offset_reset != "earliest":
            listed = ", ".join(map(str, sorted(others)))
            yield f"These have no offset, and will be read from their start whatever offset_reset says: {listed}."
        if self._time not in (None, START, END) and any(self._layout.feeds[each].input.timestamp for each in topics):
            yield "The time is looked up among Kafka's timestamps, and not those that timestamp= gives."
        if changes.stages and (tables := [topic for topic in self._sources("table") if topic not in topics]):
            yield f"These tables stay where they are, so joins see their present rows: {', '.join(tables)}."

    def _on_state(self, changes: Changes) -> Iterator[str]:
        if stores := [name for stage in changes.stages for name in stage.stores]:
            effects = ["will count the repeated records twice"] * any(move.repeated for move in changes.moves)
            effects += ["will lack the skipped records"] * any(move.skipped for move in changes.moves)
            yield (
                f"State does not move. What is in {', '.join(stores)} stays, and {' and '.join(effects)}. "
                "To start with empty state, run `asyncstreams reset` and then seek."
            )
        elif changes.stages:
            yield "No state is affected."
        if not any(stage.stores for stage in changes.rewound):
            return
        yield (
            "Event time goes back too. A window that had closed opens again, and gives a second result from the "
            "repeated records alone."
        )
        moved = {partition.topic for partition in self._targets}
        for topic in self._sources("source"):
            stage = self._layout.feeds[topic].stage
            if topic not in moved and {stage, *downstream(stage)} & set(changes.rewound):
                yield f"{topic} does not move, and its event time can make the repeated records late."

    def _on_waiting(self, changes: Changes) -> Iterator[str]:
        fate = {"keep": " They stay, and run first.", "drop": " They are dropped for good.", None: ""}
        for task, count in changes.parked.items():
            yield f"Parked in {task}: {counted(count, 'record')}.{fate[self._args.waiting]}"
        for partition, count in changes.unread.items():
            amount = f"{'at least ' * (count >= MOST_COUNTED)}{counted(count, 'record')}"
            yield f"Waiting in {partition}: {amount}.{fate[self._args.waiting]}"

    def _holding_table_changes(self, changes: Changes) -> list[str]:
        parked = [topic for task in changes.parked for topic in self._layout.unit_with(task.topic)]
        return sorted(self._plan.table_changes & {*parked, *(each.topic for each in changes.unread)})

    def _require_choice(self, changes: Changes) -> None:
        drain = "let the app finish them with `run --until-caught-up`"
        stale = [each for each in changes.unread if self._layout.feeds[each.topic].stage in changes.rewound]
        if (needed := self._holding_table_changes(changes)) and (stale or self._args.waiting == "drop"):
            raise UsageError(
                f"A table's changes wait in {needed[0]}, and the tables after it would stay wrong without them, even "
                f"if their records were read again. First {drain}. {UNMOVED}."
            )
        if (changes.parked or changes.unread) and self._args.waiting is None:
            raise UsageError(
                f"Records wait inside the app, where no offset moves them. Add --waiting keep or --waiting drop, or "
                f"{drain}. {UNMOVED}."
            )
        if stale and self._args.waiting == "keep":
            raise UsageError(
                f"The records in {stale[0].topic} cannot be kept: their event time would make all the repeated ones "
                f"late. Give --waiting drop, or {drain}. {UNMOVED}."
            )


def _row(move: Move) -> Row:
    place = {"topic": move.partition.topic, "partition": move.partition.number}
    counts = {"skipped": move.skipped, "repeated": move.repeated, "kept_finished": move.kept_finished}
    return place | {"from": move.committed, "to": move.target} | counts


def _readable(row: Row) -> str:
    before = "no offset" if row["from"] is None else row["from"]
    words = {"skipped": "skipped", "repeated": "to run again", "kept_finished": "already finished"}
    effects = [f"{row[name]:,} {word}" for name, word in words.items() if row[name]]
    return f"  {row['topic']}[{row['partition']}]  {before} -> {row['to']}  {', '.join(effects) or 'no change'}"

"""`asyncstreams letters`: lists and counts the dead letters that `replay` would send."""

import argparse
from collections.abc import Callable
from random import Random

from asyncstreams._api.errors import UsageError
from asyncstreams._api.record import DeadLetter
from asyncstreams._broker.protocol import Broker, Incoming
from asyncstreams._cli.daily.decoding import Decoder, header_rows
from asyncstreams._cli.daily.shell import Output, Row, as_text, connected, load, note
from asyncstreams._cli.exits import CLEAN
from asyncstreams._cli.loading import add_app_arguments
from asyncstreams._cli.parser import Commands
from asyncstreams._cli.replay import add_filters, letter_filter, since_of
from asyncstreams._cli.times import iso
from asyncstreams._config.settings import Settings
from asyncstreams._environment import wall
from asyncstreams._observe.text import counted
from asyncstreams._plan import Plan
from asyncstreams._topics.internal import InternalTopics
from asyncstreams._topics.replay import Replay

_SHOWN = 200  # Characters of an error or a value, on a terminal.
_MOST_KINDS = 1000


def add_command(subparsers: Commands) -> None:
    about = "Lists the dead letters that have not been replayed, and counts them by step and error."
    parser = subparsers.add_parser("letters", help="list and count dead letters", description=about)
    parser.add_argument("--count", action="store_true", help="print only the counts")
    add_filters(parser)
    add_app_arguments(parser)
    parser.set_defaults(handler=letters)


def letters(args: argparse.Namespace) -> int:
    since = since_of(args)
    plan, settings = load(args)
    if settings.dead_letter is None:
        raise UsageError("The app has no dead letters, since no dead_letter topic is set.")
    connected(settings, lambda broker: _list(broker, plan, settings, letter_filter(args), since, args.count))
    return CLEAN


async def _list(
    broker: Broker, plan: Plan, settings: Settings, where: Callable[[DeadLetter], bool], since: int, only_counts: bool
) -> None:
    replay = Replay(broker, InternalTopics(broker, plan, settings, Random()), settings, wall, since=since)
    decoder, output = Decoder(plan, settings), Output()
    counts: dict[tuple[str, str], Row] = {}
    async for _, record, letter in replay.waiting(where):
        _count(counts, record, letter)
        if not only_counts:
            await output.show([await _row(decoder, record, letter)], _readable)
    if only_counts or output.is_terminal:
        await output.show(sorted(counts.values(), key=lambda row: -row["count"]), _readable_count)
    note(f"{counted(sum(row['count'] for row in counts.values()), 'dead letter')} to replay.")


def _count(counts: dict[tuple[str, str], Row], record: Incoming, letter: DeadLetter) -> None:
    """Messages tend to quote their records, so errors are told apart by their class."""
    kind = (letter.step, letter.error.partition(":")[0][:_SHOWN])
    if kind not in counts and len(counts) >= _MOST_KINDS:
        kind = ("(others)", "(others)")
    time = iso(record.timestamp) or ""
    first = {"step": kind[0], "error": kind[1], "count": 0, "first": time, "last": time, "example": letter.error}
    row = counts.setdefault(kind, first)
    row["count"] += 1
    row["first"] = min(row["first"], time)
    row["last"] = max(row["last"], time)


async def _row(decoder: Decoder, record: Incoming, letter: DeadLetter) -> Row:
    origin = letter.record
    failure = {"time": iso(record.timestamp), "step": letter.step, "error": letter.error, "attempts": letter.attempts}
    place = {"id": letter.id, "topic": origin.topic, "partition": origin.partition, "offset": origin.offset}
    contents = await decoder.fields(origin.topic, origin.key, origin.value)
    return failure | place | contents | {"headers": header_rows(origin.headers)}


def _readable(row: Row) -> str:
    place = f"{row['topic']}[{row['partition']}]@{row['offset']}"
    failure = f"{row['step']}, {counted(row['attempts'], 'attempt')}: {_cut(row['error'])}"
    return f"{row['time']}  {place}  {_cut(as_text(row['key']))}  {failure}  {_cut(as_text(row['value']))}"


def _readable_count(row: Row) -> str:
    return f"{row['count']:>8,}  {row['step']}  {row['error']}, last at {row['last']}, such as {_cut(row['example'])}"


def _cut(text: str) -> str:
    return text if len(text) <= _SHOWN else f"{text[:_SHOWN]}..."

"""`asyncstreams replay`: sends dead letters back to their stages, or lists them."""

import argparse
import sys
from collections.abc import Callable
from random import Random

from asyncstreams._api.record import DeadLetter
from asyncstreams._broker.brief import opened
from asyncstreams._broker.kafka import KafkaBroker
from asyncstreams._cli.exits import CLEAN
from asyncstreams._cli.loading import add_app_arguments, compile_app
from asyncstreams._cli.parser import Commands
from asyncstreams._cli.process import complete
from asyncstreams._cli.times import START, moment
from asyncstreams._config.settings import Settings
from asyncstreams._environment import wall
from asyncstreams._observe.text import counted
from asyncstreams._plan import Plan
from asyncstreams._task.failures import show_key
from asyncstreams._topics.internal import InternalTopics
from asyncstreams._topics.replay import Replay


def add_command(subparsers: Commands) -> None:
    about = "Sends dead letters back to the app, each at most once. The app may be running or not."
    parser = subparsers.add_parser("replay", help="run dead letters again", description=about)
    parser.add_argument("--dry-run", action="store_true", help="list the letters, and send none")
    add_filters(parser)
    add_app_arguments(parser)
    parser.set_defaults(handler=replay)


def add_filters(parser: argparse.ArgumentParser) -> None:
    filters = parser.add_argument_group("filters", "A letter must pass every flag. One that is repeated means any of.")
    filters.add_argument("--step", action="append", help="the step that gave the record up")
    filters.add_argument("--key", action="append", help="the record's key, as text")
    filters.add_argument("--topic", action="append", help="the topic that the record came from")
    filters.add_argument("--error", action="append", metavar="TEXT", help="part of the error, in any case")
    filters.add_argument("--since", metavar="WHEN", help="given up since then: 90s, 15m, 2h, 7d or an ISO 8601 time")


def replay(args: argparse.Namespace) -> int:
    since = since_of(args)
    complete(_replay(*compile_app(args), letter_filter(args), since, dry_run=args.dry_run))
    return CLEAN


async def _replay(
    plan: Plan, settings: Settings, where: Callable[[DeadLetter], bool], since: int, *, dry_run: bool
) -> None:
    broker = KafkaBroker(settings)
    letters = Replay(broker, InternalTopics(broker, plan, settings, Random()), settings, wall, since=since)
    async with opened(broker):
        if dry_run:
            count = 0
            async for _, _, letter in letters.waiting(where):
                print(_line(letter))
                count += 1
            print(f"Would replay {counted(count, 'dead letter')}.")
        else:
            count = await letters.run(where)
            print(f"Replayed {counted(count, 'dead letter')}.")
            if count and not await broker.group_members():
                print(f"{settings.group} is not running, and will handle them when it starts.", file=sys.stderr)


def letter_filter(args: argparse.Namespace) -> Callable[[DeadLetter], bool]:
    keys = [key.encode(errors="surrogateescape") for key in args.key or ()]

    def passes(letter: DeadLetter) -> bool:
        return (
            (not args.step or letter.step in args.step)
            and (not keys or letter.record.key in keys)
            and (not args.topic or letter.record.topic in args.topic)
            and (not args.error or any(text.casefold() in letter.error.casefold() for text in args.error))
        )

    return passes


def since_of(args: argparse.Namespace) -> int:
    return START if args.since is None else moment(args.since, "--since")


def _line(letter: DeadLetter) -> str:
    record = letter.record
    line = f"{record.topic}[{record.partition}]@{record.offset}  key {show_key(record.key)}  {letter.step}"
    line += f"  {counted(letter.attempts, 'attempt')}  {letter.error[:200]}"
    return "".join(character if character.isprintable() else " " for character in line)

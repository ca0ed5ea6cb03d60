"""`asyncstreams reset`: starts an app over.

A topic is deleted only if the manifest lists it or the plan needs it, never for the look of its name: the group
`shop` must not touch the topics of `shop.eu`. The group goes first, since Kafka refuses that while it has members,
and the manifest goes last, so that a second run still knows what an interrupted one left.
"""

import argparse
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from asyncstreams._api.errors import AsyncStreamsError
from asyncstreams._broker.brief import opened
from asyncstreams._broker.kafka import KafkaBroker
from asyncstreams._broker.protocol import Broker
from asyncstreams._cli.asking import ask, refuse_while_running
from asyncstreams._cli.exits import CLEAN
from asyncstreams._cli.loading import add_app_arguments, compile_app
from asyncstreams._cli.parser import Commands
from asyncstreams._cli.process import complete
from asyncstreams._cli.topics import internal_topics, outside_topics
from asyncstreams._config.settings import Settings
from asyncstreams._formats import Unreadable, names
from asyncstreams._plan import Plan
from asyncstreams._topics.internal import read_manifest
from asyncstreams._topics.layout import Layout

_UNTOUCHED = "Nothing was deleted"


def add_command(subparsers: Commands) -> None:
    about = "Deletes an app's offsets, internal topics and local state. Sources, sinks and dead letters stay."
    parser = subparsers.add_parser("reset", help="start an app over", description=about)
    parser.add_argument("--yes", action="store_true", help="do not ask first")
    add_app_arguments(parser)
    parser.set_defaults(handler=reset)


def reset(args: argparse.Namespace) -> int:
    plan, settings = compile_app(args)
    topics, folders = complete(_survey(plan, settings)), _state_folders(settings)
    print(f"To start {settings.group} over on {settings.brokers}, this deletes for good:")
    print(f"  the offsets of the group {settings.group}")
    print("".join(f"  the topic {topic}\n" for topic in topics), end="")
    print("".join(f"  the folder {folder}\n" for folder in folders), end="", flush=True)
    if not args.yes:
        ask("reset", _UNTOUCHED)
    try:
        complete(_delete(settings, topics, folders))
    except KeyboardInterrupt:
        raise AsyncStreamsError("Interrupted halfway. Run reset again before you start the app.") from None
    print(f"{settings.group} has been reset.")
    return CLEAN


async def _survey(plan: Plan, settings: Settings) -> list[str]:
    async with opened(KafkaBroker(settings)) as broker:
        await refuse_while_running(broker, settings, _UNTOUCHED)
        counts = await broker.topics()
        own = {*internal_topics(Layout(plan, settings, counts), settings), *await _listed(broker, settings, counts)}
    own.discard(names.source_ids(settings.group))  # Other systems still hold the ids that the app has given out.
    return sorted(own & counts.keys() - outside_topics(plan, settings).keys())


async def _listed(broker: Broker, settings: Settings, counts: Mapping[str, int]) -> list[str]:
    """What earlier versions of the topology stored, as far as the manifest tells."""
    group = settings.group
    try:
        entries = await read_manifest(broker, group, counts)
    except Unreadable:
        return []
    listed = [topic for topic in entries if names.is_internal(group, topic)]
    listed += [names.replay(group, topic) for topic in listed if entries[topic].shape == "repartition"]
    return [*listed, names.progress(group), names.manifest(group)] if entries else []


async def _delete(settings: Settings, topics: list[str], folders: list[Path]) -> None:
    manifest = names.manifest(settings.group)
    async with opened(KafkaBroker(settings)) as broker:
        await refuse_while_running(broker, settings, _UNTOUCHED)
        await broker.delete_group()
        try:
            _delete_folders(folders)
            await broker.delete_topics([topic for topic in topics if topic != manifest])
            await broker.delete_topics([topic for topic in topics if topic == manifest])
        except (AsyncStreamsError, OSError) as error:
            problem = str(error).removesuffix(".")
            raise AsyncStreamsError(f"{problem}. The reset is half done: run it again before the app.") from None


def _state_folders(settings: Settings) -> list[Path]:
    """Only the folders that workers made, since `state_dir` may well hold other things."""
    locks = Path(settings.state_dir, settings.group).glob("*/lock")
    return sorted(lock.parent for lock in locks if lock.parent.name.isdecimal())


def _delete_folders(folders: list[Path]) -> None:
    for folder in folders:
        shutil.rmtree(folder)
        with suppress(OSError):
            folder.parent.rmdir()

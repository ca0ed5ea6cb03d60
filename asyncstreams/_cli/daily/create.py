"""`asyncstreams create`: makes the topics that an app lacks, its sources among them."""

import argparse
from collections.abc import Mapping
from random import Random

from asyncstreams._api.errors import UsageError
from asyncstreams._broker.protocol import Broker, TopicSpec
from asyncstreams._cli.daily.shell import Output, Row, connected, load, note
from asyncstreams._cli.exits import CLEAN
from asyncstreams._cli.files.inputs import Sources
from asyncstreams._cli.loading import add_app_arguments
from asyncstreams._cli.parser import Commands
from asyncstreams._cli.topics import internal_topics, outside_topics
from asyncstreams._config.settings import Settings, positive
from asyncstreams._environment import wall
from asyncstreams._formats import names
from asyncstreams._observe import reporter
from asyncstreams._observe.text import counted
from asyncstreams._plan import Plan
from asyncstreams._topics.internal import COMPACTED, InternalTopics
from asyncstreams._topics.layout import Layout


def add_command(subparsers: Commands) -> None:
    about = "Makes the app's missing topics, sources too. Those that exist are left as they are."
    parser = subparsers.add_parser("create", help="make an app's missing topics", description=about)
    parser.add_argument(
        "--partitions", metavar="N", help="for each new source (default: as the topics that it is joined with, or 1)"
    )
    add_app_arguments(parser)
    parser.set_defaults(handler=create)


def create(args: argparse.Namespace) -> int:
    partitions = None if args.partitions is None else positive(args.partitions, "--partitions")
    plan, settings = load(args, {"create_topics": True})
    connected(settings, lambda broker: _create(broker, plan, settings, partitions))
    return CLEAN


async def _create(broker: Broker, plan: Plan, settings: Settings, partitions: int | None) -> None:
    before = await broker.topics()
    sources = _missing_sources(Layout(plan, settings, before), partitions)
    await broker.create_topics(sources)
    topics = InternalTopics(broker, plan, settings, Random())
    await topics.create_missing(wall())

    layout = Layout(plan, settings, await broker.topics())
    own = internal_topics(layout, settings)
    # A worker makes these when it first needs them, which it cannot with create_topics off.
    rest = [topic for topic, role in own.items() if topic not in layout.counts and role.endswith("compacted")]
    await topics.ensure([TopicSpec(topic, 1, COMPACTED) for topic in rest], layout.counts)
    if settings.http:
        await reporter.create_topic(broker, names.reports(settings.group))

    after = await broker.topics()
    roles = {topic: role.partition(",")[0] for topic, role in (outside_topics(plan, settings) | own).items()}
    rows = [
        {"topic": topic, "role": role, "partitions": after[topic], "created": topic not in before}
        for topic, role in roles.items()
        if topic in after
    ]
    width = max(map(len, roles), default=0)
    await Output().show(rows, lambda row: _readable(row, width))
    for pattern in Sources(plan).patterns:
        note(f"No topic is made for the pattern {pattern.pattern}.")
    if partitions is None and any(spec.partitions == 1 for spec in sources):
        note("A source with one partition keeps one worker busy. For more, give --partitions before its first use.")


def _missing_sources(layout: Layout, partitions: int | None) -> list[TopicSpec]:
    specs = []
    for topic, entry in Sources(layout.plan).named.items():
        if topic in layout.counts:
            continue
        partners = _partners(layout, topic)
        count = partitions or next(iter(partners.values()), 1)
        for partner, needed in partners.items():
            if needed != count:
                raise UsageError(
                    f"{topic} must have as many partitions as {partner}, which has {needed}, and not {count}. "
                    "Nothing was created."
                )
        specs.append(TopicSpec(topic, count, {} if entry.kind == "source" else COMPACTED))
    return specs


def _partners(layout: Layout, topic: str) -> Mapping[str, int]:
    """The existing topics that go into the same tasks."""
    if (feed := layout.feeds.get(topic)) is None:
        return {}
    unit = layout.unit_with(topic)
    inputs = layout.inputs_of(unit)
    changelogs = layout.changelogs(feed.stage, unit[0]).values()
    return {each: layout.counts[each] for each in (*inputs, *changelogs) if each in layout.counts}


def _readable(row: Row, width: int) -> str:
    state = "created" if row["created"] else "exists"
    return f"{state:7}  {row['topic']:{width}}  {counted(row['partitions'], 'partition')}, {row['role']}"

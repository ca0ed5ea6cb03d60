"""Checks a deploy against the earlier ones: for records that it would strand, and for state that has gone stale."""

import logging
from collections.abc import Mapping
from contextlib import aclosing

from msgspec import UNSET
from msgspec.structs import replace

from asyncstreams._api.durations import utc
from asyncstreams._api.errors import AsyncStreamsError
from asyncstreams._broker.protocol import Broker, Partition
from asyncstreams._formats import names, progress
from asyncstreams._formats.manifest import Entry
from asyncstreams._formats.stamps import is_watermark
from asyncstreams._plan import Plan

log = logging.getLogger("asyncstreams")

_QUEUES = ("parked", "repartition")


def left_behind(stored: Mapping[str, Entry], wanted: Mapping[str, Entry], now: int) -> dict[str, Entry]:
    """The changelogs that this deploy is the first not to use, marked with the time."""
    return {
        topic: replace(old, left=now)
        for topic, old in stored.items()
        if topic not in wanted and old.shape not in (*_QUEUES, "checkpoints") and old.left is UNSET
    }


def warn_of_gaps(stored: Mapping[str, Entry], wanted: Mapping[str, Entry]) -> None:
    for topic, old in stored.items():
        if topic in wanted and old.left is not UNSET:
            log.warning(
                "The state in %s is stale: a deploy that does not use it started at %s, and the records handled since "
                "are missing from it. The app goes on with that gap. For empty state, give the store or step a new "
                "name. To work it out again, start the app over with `asyncstreams reset`.",
                topic,
                utc(old.left).isoformat(timespec="seconds"),
            )


def refuse_stale_groups(plan: Plan, group: str, stored: Mapping[str, Entry]) -> None:
    """A grouping that has missed a row's change would subtract a value that it never added. A count reads none."""
    shapes = {entry.shape for entry in stored.values()}
    for table in plan.nodes:
        for child in table.derived:
            rows, members = (stored.get(names.changelog(group, each.name)) for each in (table, child))
            has_missed = rows and members and members.left is not UNSET and members.left != rows.left
            if has_missed and f"group aggregate of {child.name}" in shapes:
                raise AsyncStreamsError(
                    f"A deploy without group_by({child.name}) has run, and {table.name} may have changed meanwhile. "
                    "Its totals would then stay wrong. Give the group_by and its totals new names, or start the app "
                    "over with `asyncstreams reset`."
                )


def warn_of_empty_tables(plan: Plan, group: str, stored: Mapping[str, Entry]) -> None:
    for table in (node for node in plan.nodes if names.changelog(group, node.name) in stored):
        for child in dict.fromkeys(table.derived):
            changelogs = [names.changelog(group, each.name) for each in child.stores]
            topics = changelogs or [each.topic for each in child.children if each.topic]
            if topics and topics[0] not in stored:
                log.warning(
                    "Step %s is new, and %s has been deployed before. It starts empty, and gets each row of that table "
                    "only when the row next changes. To fill it, read the table's topic again with "
                    "`asyncstreams seek`, or start the app over with `asyncstreams reset`.",
                    child.name,
                    table.name,
                )


def abandoned(stored: Mapping[str, Entry], wanted: Mapping[str, Entry]) -> dict[str, Entry]:
    """The queues that an earlier deploy kept, and that this one does not read, or reads for fewer inputs."""
    return {
        topic: old
        for topic, old in stored.items()
        if old.shape in _QUEUES
        and not (topic in wanted and set(old.source.split()) <= set(wanted[topic].source.split()))
    }


async def refuse_stranding(broker: Broker, queues: Mapping[str, Entry], counts: Mapping[str, int]) -> None:
    for topic, entry in queues.items():
        source = entry.source.partition(" ")[0] or topic
        if topic not in counts or source not in counts:
            continue
        partitions = [Partition(source, number) for number in range(counts[source])]
        if waiting := await (_parked if entry.shape == "parked" else _unread)(broker, partitions):
            raise stranded(waiting, topic)


def stranded(waiting: int, topic: str) -> AsyncStreamsError:
    return AsyncStreamsError(
        f"At least {waiting} records wait in {topic}, and this topology would never read them. "
        "Run the previous one until they are done, or start the app over with `asyncstreams reset`."
    )


async def _parked(broker: Broker, partitions: list[Partition]) -> int:
    commits = await broker.committed(partitions)
    summaries = (progress.decode_summary(commit.metadata) for commit in commits.values())
    return sum(summary.parked for summary in summaries if summary)


async def _unread(broker: Broker, partitions: list[Partition]) -> int:
    """Counts some of the records past the group's offsets, leaving out watermarks."""
    commits = await broker.committed(partitions)
    starts = await broker.start_offsets(partitions)
    ends = await broker.end_offsets(partitions, committed=False)  # The last commit's markers may be on their way.
    for partition in partitions:
        start = max(starts[partition], commits[partition].offset if partition in commits else 0)
        async with aclosing(broker.read(partition, start, ends[partition])) as batches:
            async for fetched in batches:
                if count := sum(not is_watermark(record) for record in fetched.records):
                    return count
    return 0

"""Where a task takes up its partitions: the group's commits, judged against what the logs hold now."""

import asyncio
import logging
from collections.abc import Container, Mapping
from typing import NamedTuple

from asyncstreams._api.errors import BrokerError
from asyncstreams._broker.protocol import Broker, Committed, Partition, Unavailable
from asyncstreams._config.settings import Settings
from asyncstreams._formats import names, progress
from asyncstreams._formats.progress import Progress
from asyncstreams._task.context import WorkerContext
from asyncstreams._task.stored_progress import read_progress
from asyncstreams._task.topic_marks import TopicMarks
from asyncstreams._topics.deploy_checks import stranded
from asyncstreams._topics.layout import Feed

log = logging.getLogger("asyncstreams")


class Start(NamedTuple):
    """Where a task takes up one of its partitions."""

    partition: Partition
    feed: Feed
    progress: Progress
    end: int


async def find_unstarted(context: WorkerContext) -> dict[Partition, int]:
    """The partitions that `offset_reset` applies to, with the offsets that `latest` stands for."""
    layout = context.topics.layout
    partitions = layout.partitions(layout.inputs)
    begun = set()
    if context.settings.offset_reset != "earliest":
        begun = {partition.topic for partition in await context.broker.committed(partitions)}
    # A topic that a pattern matches may have come while no worker ran, or just before this one.
    sources = {layout.feeds[topic].input for topic in begun}
    begun |= {topic for topic, feed in layout.feeds.items() if feed.input in sources and topic not in feed.input.topics}
    unstarted = [partition for partition in partitions if partition.topic not in begun]
    if context.settings.offset_reset == "latest" and unstarted:
        return await context.broker.end_offsets(unstarted, committed=context.reads_committed)
    return dict.fromkeys(unstarted, 0)


async def recover(
    context: WorkerContext, feeds: dict[Partition, Feed], unstarted: Mapping[Partition, int]
) -> tuple[list[Start], dict[Partition, Committed]]:
    broker = context.broker
    settings = context.settings
    partitions = list(feeds)
    # Fencing ends the last owner's transaction, but the group's coordinator may not have applied its offsets yet.
    commits = await broker.committed(partitions, settled=feeds[partitions[0]].stage.transactional)
    firsts, ends, tops, _, _ = await asyncio.gather(
        broker.start_offsets(partitions),
        broker.end_offsets(partitions, committed=context.reads_committed),
        broker.end_offsets(partitions, committed=False),
        context.topic_marks.learn(partitions),
        context.source_ids.follow([feed.topic for feed in feeds.values() if not feed.is_internal]),
    )
    starts = []
    for partition, feed in feeds.items():
        first = firsts[partition]
        end = ends[partition]
        commit = commits.get(partition)
        if commit is None:
            whole = _is_whole(feed) or partition not in unstarted
            latest = max(first, min(end, unstarted.get(partition, end)))
            found = Progress(first if whole else _reset(settings, partition, first, latest, "has no committed offset"))
        elif problem := _why_new(context.topic_marks, partition, commit, tops[partition]):
            _reset(settings, partition, first, end, problem)
            log.warning("%s %s. It must have been made again, so it is read from its start.", partition, problem)
            found = Progress(first)
        else:
            strict = feed.stage.transactional
            found = await read_progress(broker, settings.group, partition, commit, tops[partition], strict)
            if found.offset < first:
                skip_to(found, after_loss(settings, feed, partition, found.offset, first, end))
        if found.parked and not (feed.stage.parks and partition == partitions[0]):
            await _refuse_parked(broker, names.parked(settings.group, partition.topic), found.parked)
        starts.append(Start(partition, feed, found, end))
    return starts, commits


def _why_new(marks: TopicMarks, partition: Partition, commit: Committed, top: int) -> str | None:
    """Why the topic cannot be the one that the commit is for. Raises if it is that one, and has less than was read."""
    summary = progress.summary_if_readable(commit.metadata)
    if summary and summary.topic_mark and summary.offset == commit.offset:
        if marks.is_replaced(partition, summary.topic_mark):
            return "has another id than when its offset was committed"
        if summary.topic_mark == marks.of(partition) and summary.position > top:
            raise Unavailable(
                f"{partition} ends at {top}, though it was read to {summary.position}, so its leader is stale or has "
                f"lost records. If they are lost for good, stop the workers and set the group's offset to {top}."
            )
    return f"ends at {top}, before the committed offset {commit.offset}" if commit.offset > top else None


def report_lost_offsets(starts: list[Start], stored: Container[Partition]) -> None:
    """For a task that has state."""
    for start in starts:
        if start.partition not in stored and not start.feed.replays:
            log.warning(
                "%s has no committed offset, though its task has state. Going on from %d. Unless this input is "
                "new, the group's offsets have expired or were deleted, and records may count twice or not at all.",
                start.partition,
                start.progress.offset,
            )


def after_loss(settings: Settings, feed: Feed, partition: Partition, offset: int, first: int, end: int) -> int:
    """Where to go on when records were deleted before they were read."""
    problem = f"lost offsets {offset} to {first - 1} to retention or deletion before they were handled"
    if feed.is_internal:  # Only committed records are trimmed here, by an owner whose commit this one has missed.
        log.info("%s is trimmed to %d, past offset %d. Going on from there.", partition, first, offset)
        return first
    position = _reset(settings, partition, first, first if _is_whole(feed) else end, problem)
    log.warning("%s %s. Going on from %d.", partition, problem, position)
    return position


def skip_to(found: Progress, offset: int) -> None:
    found.gaps = [(max(start, offset), end) for start, end in found.gaps if end > offset]
    found.position = max(found.position, offset)
    found.waiting = {at: waiting for at, waiting in found.waiting.items() if at >= offset}


async def _refuse_parked(broker: Broker, queue: str, waiting: int) -> None:
    """Another deploy has parked records since startup. One commit of this task would erase the only sign of them."""
    if queue in await broker.topics([queue]):
        raise stranded(waiting, queue)


def _is_whole(feed: Feed) -> bool:
    """Whether all that the topic holds must be read, even if `offset_reset` is latest."""
    return feed.is_internal or feed.input.kind == "table"


def _reset(settings: Settings, partition: Partition, first: int, end: int, problem: str) -> int:
    if settings.offset_reset == "error":
        raise BrokerError(
            f"{partition} {problem}, and offset_reset is error. Set the group's offset, or offset_reset to earliest."
        )
    return first if settings.offset_reset == "earliest" else end

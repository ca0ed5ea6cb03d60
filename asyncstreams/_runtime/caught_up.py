"""`until_caught_up`: waits on the group's commits, so that all workers come to the same conclusion."""

from asyncstreams._broker.protocol import Committed, Partition
from asyncstreams._formats import Unreadable, progress
from asyncstreams._runtime.commons import Commons


async def end_offsets(commons: Commons, *, repartitions: bool) -> dict[Partition, int]:
    layout = commons.topics.layout
    topics = [
        topic
        for topic, feed in layout.feeds.items()
        if (feed.input.kind == "repartition" and not feed.replays) == repartitions
    ]
    # A transaction's records can be read only a moment after its offsets, so they are counted while still unstable.
    committed = not repartitions and commons.settings.isolation_level == "read_committed"
    partitions = layout.partitions(topics)
    return (
        await commons.outage.outlast(lambda: commons.broker.end_offsets(partitions, committed=committed))
        if topics
        else {}
    )


async def catch_up(commons: Commons, ends: dict[Partition, int]) -> None:
    """Returns when the group has committed `ends`, and whatever those records put into repartition topics."""
    await _reach(commons, ends)
    for _ in range(sum(len(stage.feeds) for stage in commons.plan.stages)):
        await _reach(commons, await end_offsets(commons, repartitions=True))


async def _reach(commons: Commons, ends: dict[Partition, int]) -> None:
    # A topic that a pattern had matched may be deleted meanwhile.
    while ends := {at: end for at, end in ends.items() if at.topic in commons.topics.layout.feeds}:
        commits = await commons.outage.outlast(lambda: commons.broker.committed(list(ends)))
        if all(partition in commits and _done(commits[partition], end) for partition, end in ends.items()):
            return
        await commons.environment.rest(min(0.2, commons.settings.commit_interval))


def _done(commit: Committed, end: int) -> bool:
    try:
        summary = progress.decode_summary(commit.metadata)
    except Unreadable:
        summary = None
    return commit.offset >= end and not (summary and (summary.parked or summary.timers_due))

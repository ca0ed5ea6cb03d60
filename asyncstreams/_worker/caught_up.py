"""`until_caught_up`: waits on the group's commits, so that all workers come to the same conclusion."""

from asyncstreams._broker.protocol import Committed, Partition
from asyncstreams._formats import progress
from asyncstreams._task.context import WorkerContext


async def end_offsets(context: WorkerContext, *, repartitions: bool) -> dict[Partition, int]:
    layout = context.topics.layout
    topics = [
        topic
        for topic, feed in layout.feeds.items()
        if (feed.input.kind == "repartition" and not feed.replays) == repartitions
    ]
    # A transaction's records can be read only a moment after its offsets, so they are counted while still unstable.
    committed = not repartitions and context.reads_committed
    partitions = layout.partitions(topics)
    return (
        await context.outage.outlast(lambda: context.broker.end_offsets(partitions, committed=committed))
        if topics
        else {}
    )


async def catch_up(context: WorkerContext, ends: dict[Partition, int]) -> None:
    """Returns when the group has committed `ends`, and whatever those records put into repartition topics."""
    await _reach(context, ends)
    for _ in range(sum(len(stage.feeds) for stage in context.topics.plan.stages)):
        await _reach(context, await end_offsets(context, repartitions=True))


async def _reach(context: WorkerContext, ends: dict[Partition, int]) -> None:
    # A topic that a pattern had matched may be deleted meanwhile.
    while ends := {at: end for at, end in ends.items() if at.topic in context.topics.layout.feeds}:
        commits = await context.outage.outlast(lambda: context.broker.committed(list(ends)))
        if all(partition in commits and _done(commits[partition], end) for partition, end in ends.items()):
            return
        await context.environment.rest(min(0.2, context.settings.commit_interval))


def _done(commit: Committed, end: int) -> bool:
    summary = progress.summary_if_readable(commit.metadata)
    return commit.offset >= end and not (summary and (summary.parked or summary.timers_due))

"""The committed lag and the true backlog of partitions: from a task that reads them, or from the broker alone."""

import asyncio
from collections.abc import Collection
from typing import NamedTuple

from asyncstreams._broker.protocol import Broker, Committed, Partition
from asyncstreams._core.inputs import InputQueue
from asyncstreams._formats.progress import decode_summary


class Offsets(NamedTuple):
    committed: int
    position: int
    end: int
    unfinished: int  # Below `position`, less any that an earlier owner finished above it.
    parked: int

    @property
    def lag(self) -> int:
        return max(0, self.end - self.committed)

    @property
    def backlog(self) -> int:
        return max(0, self.end - self.position + self.unfinished) + self.parked


def of_queue(queue: InputQueue, commit: Committed | None, end: int, parked: int) -> Offsets:
    """`end` is what else is known of it. A paused queue hears no news."""
    position = queue.next_offset
    recovered = queue.tracker.recovered
    unfinished = len(queue.tracker.unfinished)
    if position < queue.position:  # Markers and finished records take offsets in the inbox's range, and no work.
        unfinished -= queue.position - position - len(queue.inbox)
    if queue.position < recovered.position:
        needed = sum(max(0, high - max(low, queue.position)) for low, high in recovered.gaps)
        unfinished -= recovered.position - queue.position - needed
    return Offsets(commit.offset if commit else recovered.offset, position, max(end, queue.end), unfinished, parked)


async def from_broker(
    broker: Broker, partitions: Collection[Partition], *, committed: bool
) -> dict[Partition, Offsets]:
    """As of the last commit. A partition without one counts from its start."""
    commits, starts = await asyncio.gather(broker.committed(partitions), broker.start_offsets(partitions))
    ends = await broker.end_offsets(partitions, committed=committed)
    return {each: _of_commit(commits.get(each), starts[each], ends[each]) for each in partitions}


def _of_commit(commit: Committed | None, start: int, end: int) -> Offsets:
    offset = max(start, commit.offset) if commit else start
    summary = decode_summary(commit.metadata) if commit else None
    if summary is None or summary.offset != offset:  # Another program's commit, or an operator's reset.
        return Offsets(offset, offset, end, 0, summary.parked if summary else 0)
    return Offsets(offset, summary.position, end, summary.unfinished, summary.parked)

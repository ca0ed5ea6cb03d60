"""Works out what a seek changes in the group's commits. Nothing here writes.

A commit holds more than an offset, and the rest must agree with the new one:

- Records beyond the offset may have finished. Going forward they stay finished, or skipping one stuck record would
  repeat thousands. Going back they run again, like all else from the new offset on.
- Event time goes back with the offset, or every record that is read again would be late. It must do so in each stage
  downstream too, and the old watermarks in the repartition topics must be passed over.
- Parked records and those in repartition topics have finished as far as the source's offset knows. No offset moves
  them, so they are counted, and whoever seeks decides.
"""

from collections.abc import Mapping
from contextlib import aclosing
from dataclasses import dataclass, field, replace

from asyncstreams._api.durations import MIN_TIME
from asyncstreams._broker.protocol import Broker, Committed, Partition
from asyncstreams._cli.daily.reading import batches
from asyncstreams._formats.progress import Progress, summary_if_readable
from asyncstreams._formats.stamps import is_watermark
from asyncstreams._plan import Stage
from asyncstreams._task.recovery import skip_to
from asyncstreams._task.stored_progress import read_progress
from asyncstreams._task.topic_marks import TopicMarks
from asyncstreams._topics.layout import Layout

MOST_COUNTED = 10_000  # Of the records that wait in one partition of a repartition topic.


@dataclass(frozen=True)
class Move:
    """One partition of a source. The counts are of offsets, of which markers and compaction leave some empty."""

    partition: Partition
    committed: int | None
    target: int
    skipped: int
    repeated: int
    kept_finished: int

    @property
    def matters(self) -> bool:
        return bool(self.skipped or self.repeated)


@dataclass
class Changes:
    moves: list[Move] = field(default_factory=list)
    before: dict[Partition, Committed] = field(default_factory=dict)
    after: dict[Partition, Progress] = field(default_factory=dict)
    stages: list[Stage] = field(default_factory=list)  # Those that will see other records.
    rewound: list[Stage] = field(default_factory=list)  # Those whose event time goes back.
    parked: dict[Partition, int] = field(default_factory=dict)  # By task.
    unread: dict[Partition, int] = field(default_factory=dict)  # By partition of a repartition topic.


class Planner:
    """`rerun` forgets what has finished beyond a target. `drop` gives up the records that wait."""

    def __init__(
        self, broker: Broker, layout: Layout, targets: Mapping[Partition, int], *, rerun: bool, drop: bool
    ) -> None:
        self._broker = broker
        self._layout = layout
        self._targets = targets
        self._rerun = rerun
        self._drop = drop

    async def plan(self, *, fenced: bool) -> Changes:
        """Until the tasks are `fenced`, one may have left a transaction open, which is not waited for."""
        layout, broker = self._layout, self._broker
        partitions = layout.partitions(layout.inputs)
        changes = Changes(before=await broker.committed(partitions, settled=fenced))
        found = await self._read(partitions, changes.before)
        for partition, target in self._targets.items():
            changes.after[partition] = self._moved(found[partition], target)
            changes.moves.append(self._move(partition, changes, found[partition]))
        moved = self._reached([move.partition for move in changes.moves if move.matters])
        back = self._reached([move.partition for move in changes.moves if move.repeated])
        rewound = [partition for partition in back if layout.feeds[partition.topic].stage.timed]
        changes.stages = self._stages(moved)
        changes.rewound = self._stages(rewound)
        ends = await broker.end_offsets(moved, committed=not fenced)
        for partition in moved:
            progress = changes.after.get(partition, found[partition])
            progress = await self._settle_waiting(partition, progress, ends[partition], changes)
            if partition in rewound:
                progress = replace(progress, time=MIN_TIME, high=MIN_TIME, upstream={})
                # Only watermarks are passed over here. Records are dropped above, or not at all.
                if partition not in changes.unread and any(partition.topic in each.feeds for each in changes.stages):
                    progress = _afresh(progress, max(ends[partition], progress.position))
            if progress != found[partition]:
                changes.after[partition] = progress
        return changes

    async def _read(
        self, partitions: list[Partition], commits: Mapping[Partition, Committed]
    ) -> dict[Partition, Progress]:
        firsts = await self._broker.start_offsets(partitions)
        tops = await self._broker.end_offsets(partitions, committed=False)
        found = {}
        for partition in partitions:
            commit, top = commits.get(partition), tops[partition]
            found[partition] = Progress(firsts[partition])
            if commit and commit.offset <= top:
                found[partition] = await read_progress(self._broker, self._layout.group, partition, commit, top, False)
                skip_to(found[partition], firsts[partition])
            elif commit and await self._is_same_topic(partition, commit):  # It has lost records that were read.
                found[partition] = Progress(top)
        return found

    async def _is_same_topic(self, partition: Partition, commit: Committed) -> bool:
        """One that was made again has not been read at all."""
        marks = TopicMarks(self._broker)
        await marks.learn([partition])
        summary = summary_if_readable(commit.metadata)
        return summary is not None and summary.topic_mark == marks.of(partition) != 0

    def _moved(self, old: Progress, target: int) -> Progress:
        if self._rerun or target < old.offset:
            return _afresh(old, target)
        new = replace(old, stamps={offset: stamp for offset, stamp in old.stamps.items() if offset >= target})
        skip_to(new, target)
        return new

    def _move(self, partition: Partition, changes: Changes, old: Progress) -> Move:
        target, commit = self._targets[partition], changes.before.get(partition)
        beyond = _finished_from(old, target)
        kept = _finished_from(changes.after[partition], target)
        skipped = max(0, target - old.position) + sum(max(0, min(end, target) - start) for start, end in old.gaps)
        return Move(partition, commit.offset if commit else None, target, skipped, beyond - kept, kept)

    def _reached(self, sources: list[Partition]) -> list[Partition]:
        """Every input of the tasks that read these partitions, and of all tasks downstream."""
        layout = self._layout
        reached: set[Partition] = set()
        for source in sources:
            reached.update(Partition(topic, source.number) for topic in layout.unit_with(source.topic))
        for stage in self._stages(sources):
            for reader in downstream(stage):
                reached.update(layout.partitions([topic for unit in layout.units_of(reader) for topic in unit]))
        return [partition for partition in layout.partitions(layout.inputs) if partition in reached]

    def _stages(self, partitions: list[Partition]) -> list[Stage]:
        return list(dict.fromkeys(self._layout.feeds[partition.topic].stage for partition in partitions))

    async def _settle_waiting(self, partition: Partition, progress: Progress, end: int, changes: Changes) -> Progress:
        if progress.parked:
            changes.parked[partition] = progress.parked
            progress = replace(progress, parked=0) if self._drop else progress
        is_fed = any(partition.topic in stage.feeds for stage in changes.stages)
        if is_fed and (count := await self._count_unread(partition, progress, end)):
            changes.unread[partition] = count
            progress = _afresh(progress, end) if self._drop else progress
        return progress

    async def _count_unread(self, partition: Partition, progress: Progress, end: int) -> int:
        count = progress.unfinished
        async with aclosing(batches(self._broker, partition, progress.position, end)) as reading:
            async for records in reading:
                count += sum(not is_watermark(record) for record in records)
                if count >= MOST_COUNTED:
                    break
        return min(count, MOST_COUNTED)


def downstream(stage: Stage) -> list[Stage]:
    found = list(dict.fromkeys(stage.feeds.values()))
    for each in found:
        found += [reader for reader in each.feeds.values() if reader not in found]
    return found


def _afresh(old: Progress, offset: int) -> Progress:
    return replace(old, position=offset, gaps=[], stamps={}, waiting={})


def _finished_from(progress: Progress, offset: int) -> int:
    unfinished = sum(max(0, end - max(start, offset)) for start, end in progress.gaps)
    return max(0, progress.position - offset) - unfinished

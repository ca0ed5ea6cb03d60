"""Who tells a task about event time, and what it tells the tasks downstream."""

from __future__ import annotations

import zlib
from collections.abc import Mapping
from itertools import product
from typing import TYPE_CHECKING

from asyncstreams._api.durations import MAX_TIME, MIN_TIME
from asyncstreams._broker.protocol import Partition
from asyncstreams._formats import names, stamps
from asyncstreams._formats.stamps import BEHIND, BUSY, IDLE, Watermark
from asyncstreams._plan import Node, Stage
from asyncstreams._topics.layout import Layout

if TYPE_CHECKING:
    from asyncstreams._runtime.task import Task
    from asyncstreams._runtime.timeline import Timeline


def channel(origin: int, topic: str) -> int:
    """Names one writer of one topic. A watermark says nothing of what its task wrote to another topic."""
    return origin ^ zlib.crc32(topic.encode())


class Upstream:
    """The tasks that write to some inputs, and through them all the tasks before those."""

    def __init__(self, layout: Layout, topics: list[str]) -> None:
        self.channels: dict[int, tuple[list[Partition], Upstream]] = {}  # To the writer's inputs, and theirs.
        self.partitions: set[Partition] = set()
        for stage in layout.plan.stages:
            written = [topic for topic in topics if topic in stage.feeds]
            for unit in layout.units_of(stage) if written else ():
                inputs = [topic for topic in unit if not layout.feeds[topic].replays]
                further = Upstream(layout, inputs)
                self.partitions |= {*layout.partitions(inputs), *further.partitions}
                for writer, topic in product(layout.partitions(unit[:1]), written):
                    partitions = [Partition(each, writer.number) for each in inputs]
                    self.channels[channel(names.origin(*writer), topic)] = (partitions, further)

    def to_read(self, ends: Mapping[Partition, int]) -> dict[int, int]:
        """What each channel's watermark gives as `read` once nothing is on its way to its writer."""
        sums = {each: sum(each.to_read(ends).values()) for each in {further for _, further in self.channels.values()}}
        return {
            name: sum(ends[partition] for partition in partitions) + sums[further]
            for name, (partitions, further) in self.channels.items()
        }


class Announcer:
    """Writes a task's watermarks into every partition of the topics whose readers follow event time."""

    def __init__(self, task: Task, timeline: Timeline) -> None:
        self._task = task
        self._timeline = timeline
        stage = task.stage
        self._lags = {
            node.topic: node.lag
            for node in stage.nodes
            if node.kind == "repartition" and node.topic and stage.feeds[node.topic].timed
        }
        self._fed_by_timers = _fed_by_timers(stage)
        self._said: dict[str, Watermark] = {}

    def announce(self) -> None:
        """Adds the watermarks to the outbox, behind the outputs that they cover."""
        task = self._task
        for topic, lag in self._lags.items():
            state = self._state(topic)
            mark = Watermark(
                task.origin, max(MIN_TIME, self._time() - lag), state, self._read() if state == IDLE else 0
            )
            if mark != self._said.get(topic):
                self._said[topic] = mark
                headers = [(stamps.WATERMARK, stamps.encode_watermark(mark))]
                for partition in task.commons.destination(topic).partitions:
                    task.outbox.queues[partition].append((None, None, task.commons.environment.wall(), headers))

    def _time(self) -> int:
        task, timeline = self._task, self._timeline
        firsts = (next(iter(reader.tracker.unfinished.values()), None) for reader in task.readers)
        return min(
            timeline.clock.time,
            timeline.timers.earliest - 1,
            task.parking.floor if task.parking else MAX_TIME,
            *(job.time for job in firsts if job),
            *(min(job.time, job.stamp) for job in task.ticks.values()),
        )

    def _read(self) -> int:
        """Counts what the tasks upstream had read too, so that news at any source unmakes all idleness after it."""
        timeline = self._timeline
        own = sum(reader.next_offset for reader in timeline.inputs)
        return own + sum(read for _, _, read in timeline.clock.marks.values())

    def _state(self, topic: str) -> int:
        """A task with an open window is not idle: time would run on downstream, and the result would be late there."""
        task, timeline = self._task, self._timeline
        if any(reader.inbox or reader.lagging for reader in timeline.inputs):
            return BEHIND
        owes = topic in self._fed_by_timers and timeline.timers.earliest != MAX_TIME
        return min(timeline.clock.upstream, BUSY if task.held or task.parked or timeline.timers_due or owes else IDLE)


def _fed_by_timers(stage: Stage) -> set[str | None]:
    """The topics that final windows, unmatched rows or timers write to."""
    fed: set[Node] = set()
    for node in stage.nodes:
        fires = node in fed or any(stored.shape == "timers" for stored in node.stores)
        fed.update(child for at, port in enumerate(node.ports) if fires or at in node.delays for child in port)
    return {node.topic for node in fed}

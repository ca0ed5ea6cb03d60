"""Who tells a task about event time, and what it tells the tasks downstream."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from itertools import product

from asyncstreams._api.durations import MAX_TIME, MIN_TIME
from asyncstreams._broker.protocol import Partition
from asyncstreams._core.event_time import EventTime
from asyncstreams._core.job import Output
from asyncstreams._core.outbox import Outbox
from asyncstreams._core.stream_time import channel
from asyncstreams._core.task import Task
from asyncstreams._formats import names, stamps
from asyncstreams._formats.progress import Progress
from asyncstreams._formats.stamps import BEHIND, BUSY, IDLE, Watermark
from asyncstreams._plan import Node, Stage
from asyncstreams._task.context import WorkerContext
from asyncstreams._task.parking import Parking
from asyncstreams._topics.layout import Layout

_JOBS_A_WATERMARK = 8
# The most commit metadata that a spilled progress takes, and each watermark in it.
_SUMMARY_CHARACTERS = 128
_MARK_CHARACTERS = 40


class Upstream:
    """The tasks that write to some inputs, and through them all the tasks before those."""

    def __init__(self, layout: Layout, topics: list[str]) -> None:
        self.channels: dict[int, tuple[list[Partition], Upstream]] = {}  # To the writer's inputs, and theirs.
        self.partitions: set[Partition] = set()
        self.writers: set[Partition] = set()  # Whose commits hold the channels' watermarks.
        for stage in layout.plan.stages:
            written = [topic for topic in topics if topic in stage.feeds]
            for unit in layout.units_of(stage) if written else ():
                inputs = layout.inputs_of(unit)
                further = Upstream(layout, inputs)
                self.partitions |= {*layout.partitions(inputs), *further.partitions}
                for writer, topic in product(layout.partitions(unit[:1]), written):
                    self.writers.add(writer)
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
    """Gives a task's watermarks for the topics whose readers follow event time.

    Every commit holds them. They also go into each partition once there have been records enough to pay for that,
    since a reader with a long backlog cannot use the latest commit until it has caught up.
    """

    def __init__(
        self, context: WorkerContext, stage: Stage, task: Task, outbox: Outbox, parking: Parking | None
    ) -> None:
        self._context = context
        self._task = task
        self._outbox = outbox
        self._parking = parking
        self._lags = {
            node.topic: node.lag
            for node in stage.nodes
            if node.kind == "repartition" and node.topic and stage.feeds[node.topic].timed
        }
        self._fed_by_timers = _fed_by_timers(stage)
        self.topics = list(self._lags)
        self._written: dict[str, dict[Partition, Watermark]] = {topic: {} for topic in self.topics}
        self._finished_then = 0  # How many jobs the task had finished when it last wrote to every partition.
        self._old_readers: set[Partition] = set()

    def serve(self, old_readers: set[Partition]) -> None:
        """Sets the partitions whose tasks do not read commits, since the first release runs them."""
        if self.topics and old_readers != self._old_readers:
            self._old_readers = old_readers
            self._task.touch()

    def announce(self, cuts: Mapping[Partition, Progress], metadata_limit: int) -> None:
        """Puts the watermarks in the commit, and where need be in the outbox, behind the outputs that they cover."""
        event_time = self._task.event_time
        if event_time is None:
            return
        marks = {} if event_time.recovering else {topic: self._mark(event_time, topic) for topic in self.topics}
        fits = metadata_limit >= _SUMMARY_CHARACTERS + _MARK_CHARACTERS * len(self.topics)
        if fits:
            for queue in event_time.repartitions:
                cuts[queue.partition].watermarks = {}
        if fits and marks:
            cuts[self._task.id].watermarks = {
                channel(mark.origin, topic): (mark.time, mark.state, mark.read) for topic, mark in marks.items()
            }
        partitions = {topic: self._context.destinations.get(topic).partitions for topic in marks}
        is_cheap = self._task.finished - self._finished_then >= _JOBS_A_WATERMARK * sum(map(len, partitions.values()))
        # A run that ends when it has caught up knows by the ends of the topics that their windows have closed.
        to_all = is_cheap or not fits or self._context.settings.until_caught_up
        if to_all:
            self._finished_then = self._task.finished
        for topic, mark in marks.items():
            self._write(topic, mark, partitions[topic] if to_all else self._old_readers.intersection(partitions[topic]))

    def _mark(self, event_time: EventTime, topic: str) -> Watermark:
        state = self._state(event_time, topic)
        time = max(MIN_TIME, self._time(event_time) - self._lags[topic])
        return Watermark(self._task.origin, time, state, _read(event_time) if state == IDLE else 0)

    def _write(self, topic: str, mark: Watermark, partitions: Collection[Partition]) -> None:
        written = self._written[topic]
        self._written[topic] = dict.fromkeys(partitions, mark)
        if unaware := sorted(partition for partition in partitions if written.get(partition) != mark):
            headers = [(stamps.WATERMARK, stamps.encode_watermark(mark))]
            now = self._context.environment.wall()
            self._outbox.add([Output(partition, None, None, now, headers) for partition in unaware], 0)

    def _time(self, event_time: EventTime) -> int:
        task = self._task
        firsts = (next(iter(queue.tracker.unfinished.values()), None) for queue in task.queues)
        times = [event_time.clock.time, *(job.time for job in firsts if job)]
        if self._parking:
            times.append(self._parking.stored.floor)
        if task.timers:
            times.append(task.timers.event.earliest - 1)
            times += [min(job.time, job.stamp) for job in task.timers.firing.values()]
        return min(times)

    def _state(self, event_time: EventTime, topic: str) -> int:
        """A task with an open window is not idle: time would run on downstream, and the result would be late there."""
        task = self._task
        if any(queue.inbox or queue.lagging for queue in event_time.inputs):
            return BEHIND
        owes = topic in self._fed_by_timers and task.timers is not None and task.timers.event.earliest != MAX_TIME
        busy = task.buffer.used.records or task.parked or task.timers_due or owes
        return min(event_time.clock.upstream, BUSY if busy else IDLE)


def _read(event_time: EventTime) -> int:
    """Counts what the tasks upstream had read too, so that news at any source unmakes all idleness after it."""
    own = sum(queue.next_offset for queue in event_time.inputs)
    return own + sum(read for _, _, read in event_time.clock.marks.values())


def _fed_by_timers(stage: Stage) -> set[str | None]:
    """The topics that final windows, unmatched rows or timers write to."""
    fed: set[Node] = set()
    for node in stage.nodes:
        fires = node in fed or any(stored.shape == "timers" for stored in node.stores)
        fed.update(child for at, port in enumerate(node.ports) if fires or at in node.delays for child in port)
    return {node.topic for node in fed}

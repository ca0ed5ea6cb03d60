"""Event time for one task: which input goes next, the stamps, due timers and the watermarks that it sends."""

from __future__ import annotations

import asyncio
from contextlib import suppress
from typing import TYPE_CHECKING

from asyncstreams._codecs import Pending
from asyncstreams._durations import DAWN, NEVER
from asyncstreams._formats import stamps
from asyncstreams._formats.progress import Progress
from asyncstreams._formats.stamps import BEHIND, BUSY, IDLE, Watermark
from asyncstreams._runtime.reader import Reader
from asyncstreams._scheduling.job import Job
from asyncstreams._scheduling.stream_time import StreamTime
from asyncstreams._state.agenda import Agenda

if TYPE_CHECKING:
    from asyncstreams._runtime.task import Task

END_OF_TIME = NEVER >> 1


class Timeline:
    def __init__(self, task: Task) -> None:
        self._task = task
        self._commons = task.commons
        self._readers = sorted(task.readers, key=lambda reader: not reader.is_table)  # Tables win ties.
        self._inputs = [reader for reader in task.readers if not reader.feed.replays]
        self._streams = [reader for reader in self._inputs if reader.is_ordinary and not reader.is_table]
        # An input whose offset was reset has no time, and takes the task's back with it.
        saved = [reader.tracker.recovered for reader in self._inputs]
        self.clock = StreamTime(min(each.time for each in saved), min(each.high for each in saved), saved[0].upstream)
        self.agenda = task.state.agenda if task.state and task.program.has_timers else Agenda(complete=True)
        self.wall_agenda = task.state.wall_agenda if task.state and task.program.has_timers else Agenda(complete=True)
        self.wall_time = self._commons.environment.wall()  # Wall timers up to this are to fire.
        self.recovering = any(reader.recovering for reader in task.readers)
        self._must_vouch = False
        self._seen = self.clock.time  # How far the repartitioned inputs have shown event time to be.
        self._said: dict[str, Watermark] = {}
        self._alarm: tuple[int, asyncio.TimerHandle] | None = None
        self._idle = max((reader.feed.input.idle or 0 for reader in self._streams), default=0)
        self._quiet: tuple[float, int | None] = (self._commons.loop.time(), None)  # Since when, and `high` then.
        self._moves_time = {reader: not reader.is_table or reader.feed.node.timed for reader in self._inputs}
        self.follow_layout()
        if self._idle:
            task.background.start(self._keep_drifting())

    def follow_layout(self) -> None:
        self._upstream = self._commons.catalog.layout.upstream(self._task.stage)
        self.clock.expect(self._upstream)
        self._must_vouch = self.clock.any_idle

    def heard_from(self, reader: Reader) -> None:
        if self._idle and reader in self._streams:
            self._quiet = (self._commons.loop.time(), None)

    def choose(self) -> Reader | None:
        """The input whose head is next, or None if that cannot be told yet."""
        if self.recovering and (recovering := [reader for reader in self._readers if reader.recovering]):
            return self._choose_recovered(recovering)
        if self.recovering:
            self.recovering = False
            self._task.dispatcher.schedule()
        best = None
        for reader in self._readers:
            if reader.head is None and not (reader.inbox and self._look(reader)):
                if reader.inbox or (reader.position < reader.end and not reader.feed.replays):
                    return None
            elif best is None or reader.head_time < best.head_time:
                best = reader
        return self._with_upstream(best) if self._upstream else best

    def stamp(self, reader: Reader, job: Job, offset: int) -> None:
        """Moves time on by a record that is about to be admitted, and tells the job."""
        clock, task = self.clock, self._task
        if self.recovering and (saved := reader.tracker.recovered.stamps.get(offset)):
            job.time, job.stamp, job.leads = *saved, False
            return
        if reader.is_ordinary:
            moves = self._moves_time[reader] and reader.head_time != DAWN
            job.stamp = clock.observe(reader.head_time) if moves else max(clock.time, clock.high)
            job.current = clock.upstream == IDLE
        else:
            if job.leads:
                clock.hear(reader.head_origin, job.stamp)
            job.stamp = max(job.stamp, clock.time)
        job.time = time = clock.time
        job.leads = not task.held and time == job.stamp and self.agenda.earliest > time and not task.parked

    def hear(self, mark: Watermark) -> None:
        self.clock.hear(*mark)

    def set_alarm(self) -> None:
        """Makes sure that the dispatcher looks when the first wall timer falls due."""
        due = self.wall_agenda.earliest
        if self.wall_time < due < (self._alarm[0] if self._alarm else NEVER):
            self.close()
            delay = min(3600, (due - self._commons.environment.wall()) / 1000)  # The wall clock may be set meanwhile.
            self._alarm = (due, self._commons.loop.call_later(max(delay, 0.001), self._ring))

    @property
    def timers_due(self) -> bool:
        return self.agenda.earliest <= self.clock.time or self.wall_agenda.earliest <= self.wall_time

    def drift(self) -> None:
        """Lets event time follow the clock once every source has been caught up and quiet for `idle`."""
        task, clock, now = self._task, self.clock, self._commons.loop.time()
        since, base = self._quiet
        busy = any(
            reader.inbox or reader.lagging or not task.consumer.in_touch(reader.partition) for reader in self._streams
        )
        if busy or self.recovering or "rebalance" in task.holds:
            self._quiet = (now, None)
        elif self._idle and now > since + self._idle and clock.high != DAWN:
            self._quiet = (since, base := clock.high if base is None else base)
            if (time := base + round((now - since - self._idle) * 1000)) > clock.high:
                clock.observe(time)
                if task.stage.feeds or self.timers_due:
                    task.dispatcher.schedule()

    def run_out(self) -> None:
        if any(reader.is_ordinary for reader in self._inputs):
            self.clock.observe(END_OF_TIME)
            self._task.dispatcher.schedule()

    def save(self, reader: Reader, progress: Progress) -> None:
        stamped = {offset: (job.time, job.stamp) for offset, job in reader.tracker.unfinished.items()}
        progress.stamps = stamped | progress.stamps
        progress.time, progress.high = self.clock.time, self.clock.high
        if reader is self._inputs[0]:
            progress.upstream = dict(self.clock.marks)
            progress.timers_due = self.timers_due or bool(self._task.ticks)

    def announce(self) -> None:
        """Adds a watermark to every partition downstream, behind the outputs that it covers."""
        task, now = self._task, self._commons.environment.wall()
        topics = [topic for topic, stage in task.stage.feeds.items() if stage.timed]
        if self.recovering or not topics:
            return
        time, state, read = self._watermark(), self._state(), sum(reader.next_offset for reader in self._inputs)
        lags = {node.topic: node.lag for node in task.stage.nodes if node.kind == "repartition"}
        for topic in topics:
            mark = Watermark(task.origin, max(DAWN, time - lags[topic]), state, read if state == IDLE else 0)
            if mark != self._said.get(topic):
                self._said[topic] = mark
                record = (None, None, now, [(stamps.WATERMARK, stamps.encode_watermark(mark))])
                for partition in self._commons.destination(topic).partitions:
                    task.outbox.queues[partition].append(record)

    def close(self) -> None:
        if self._alarm:
            self._alarm[1].cancel()
            self._alarm = None

    def _look(self, reader: Reader) -> bool:
        """Opens and decodes the reader's first record, for its timestamp."""
        record = reader.inbox[0]
        head = reader.job_for(record) if reader.is_ordinary else reader.open(record)
        if isinstance(head, Watermark):
            reader.head_time = head.time
        elif not reader.is_ordinary:
            reader.head_time = DAWN if reader.feed.replays else head.stamp
        else:
            reader.head_time = DAWN
            self._commons.turns.scope.job = head
            try:
                with suppress(Exception):  # It is decoded again in its lane, where the error policy applies.
                    head.operator = reader.source.apply(head, head.item)
                    reader.head_time = head.item.timestamp
                    reader.source.done += 1
            except Pending as pending:
                self._task.dispatcher.wait_for(pending.wait())
                return False
        if reader.is_repartition:
            self._seen = max(self._seen, reader.head_time)
        reader.head = head
        return True

    def _choose_recovered(self, readers: list[Reader]) -> Reader | None:
        """Records that were unfinished go first, in the order of the times that they had."""
        if not all(reader.head or (reader.inbox and self._look(reader)) for reader in readers):
            return None
        return min(
            readers, key=lambda each: (each.tracker.recovered.stamps.get(each.next_offset, (DAWN,))[0], each.head_time)
        )

    def _with_upstream(self, best: Reader | None) -> Reader | None:
        if best is not None and best.next_offset >= best.vouched_to:
            self._must_vouch |= self.clock.any_idle or (isinstance(best.head, Watermark) and best.head.state == IDLE)
        if self._must_vouch:
            self._must_vouch = False
            self._task.dispatcher.wait_for(self._vouch())
            return None
        if best in self._streams and best and self.clock.upstream == BEHIND and best.head_time > self._seen:
            others = (reader for reader in self._readers if reader.head and reader not in self._streams)
            return next((self._with_upstream(reader) for reader in others), None)
        return best

    async def _vouch(self) -> None:
        commons, upstream = self._commons, self._upstream
        received = [reader.position for reader in self._readers]
        partitions = [partition for inputs in upstream.values() for partition in inputs]
        committed = commons.settings.isolation_level == "read_committed"
        ends = await commons.outage.outlast(lambda: commons.broker.end_offsets(partitions, committed=committed))
        self.clock.vouch({origin: sum(ends[each] for each in inputs) for origin, inputs in upstream.items()})
        for reader, position in zip(self._readers, received, strict=True):
            reader.vouched_to = position

    def _watermark(self) -> int:
        task = self._task
        firsts = (next(iter(reader.tracker.unfinished.values()), None) for reader in task.readers)
        return min(
            self.clock.time,
            self.agenda.earliest - 1,
            task.parking.floor if task.parking else NEVER,
            *(job.time for job in firsts if job),
            *(min(job.time, job.stamp) for job in task.ticks.values()),
        )

    def _state(self) -> int:
        task = self._task
        if any(reader.inbox or reader.lagging for reader in self._inputs):
            return BEHIND
        return min(self.clock.upstream, BUSY if task.held or task.parked or self.timers_due else IDLE)

    def _ring(self) -> None:
        self._alarm = None
        self._task.dispatcher.schedule()

    async def _keep_drifting(self) -> None:
        while True:
            await self._commons.environment.rest(min(1, self._idle / 2))
            self.drift()

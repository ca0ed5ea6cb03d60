"""Event time for one task: which input goes next, and the stamp that each record gets.

Time moves here and nowhere else, as records are dispatched and in the order of their offsets. A job carries what
it was told, so it gives the same result whenever it runs. Commits store the stamps of unfinished records, and
after a crash those go first, with the stamps that they had.
"""

from __future__ import annotations

import asyncio
from typing import TYPE_CHECKING

from asyncstreams._api.durations import MAX_TIME, MIN_TIME
from asyncstreams._codecs import Pending
from asyncstreams._formats.progress import Progress
from asyncstreams._formats.stamps import BEHIND, IDLE, Watermark
from asyncstreams._runtime.reader import Reader
from asyncstreams._runtime.watermarks import Announcer, Upstream, channel
from asyncstreams._scheduling.job import Job
from asyncstreams._scheduling.stream_time import StreamTime
from asyncstreams._state import grace
from asyncstreams._state.timer_index import TimerIndex

if TYPE_CHECKING:
    from asyncstreams._runtime.task import Task

END_OF_TIME = MAX_TIME >> 1


class Timeline:
    def __init__(self, task: Task) -> None:
        self._task = task
        self._commons = task.commons
        self._scope = task.commons.turns.scope
        self._feeds = bool(task.stage.feeds)
        self._readers = sorted(task.readers, key=lambda reader: not reader.is_table)  # Tables win ties.
        self.inputs = [reader for reader in task.readers if not reader.feed.replays]
        self._streams = [reader for reader in self.inputs if reader.is_ordinary and not reader.is_table]
        # A table that is only looked up does not move time. It has a greatest timestamp of its own.
        self._table_highs = {
            reader: reader.tracker.recovered.high
            for reader in self.inputs
            if reader.is_table and not reader.feed.node.timed
        }
        # An input whose offset was reset has no time, and takes the task's back with it.
        saved = [reader.tracker.recovered for reader in self.inputs if reader not in self._table_highs]
        self.clock = StreamTime(
            min((each.time for each in saved), default=MIN_TIME),
            min((each.high for each in saved), default=MIN_TIME),
            self.inputs[0].tracker.recovered.upstream,
        )
        commits = [reader.tracker.recovered for reader in self.inputs]
        self._periods = grace.take_over(task.program.shelves.values(), task.number, commits, self.clock.time)
        self.timers = task.state.timers if task.state and task.program.has_timers else TimerIndex(complete=True)
        self.wall_timers = (
            task.state.wall_timers if task.state and task.program.has_timers else TimerIndex(complete=True)
        )
        self.wall_time = self._commons.environment.wall()  # Wall timers up to this are to fire.
        self.recovering = any(reader.recovering for reader in task.readers)
        self._must_vouch = False
        self._seen = self.clock.time  # How far the repartitioned inputs have shown event time to be.
        self._announcer = Announcer(task, self)
        self._alarm: tuple[int, asyncio.TimerHandle] | None = None
        self._idle = max((reader.feed.input.idle or 0 for reader in self._streams), default=0)
        self._quiet: tuple[float, int | None] = (self._commons.loop.time(), None)  # Since when, and the time then.
        self.follow_layout()
        if self._idle:
            task.background.start(self._keep_drifting())

    def follow_layout(self) -> None:
        self._upstream = Upstream(self._commons.topics.layout, [reader.feed.topic for reader in self.inputs])
        self.clock.expect(self._upstream.channels)
        self._must_vouch = self.clock.any_idle

    def heard_from(self, reader: Reader) -> None:
        if self._idle and reader in self._streams:
            self._quiet = (self._commons.loop.time(), None)

    def choose(self) -> Reader | None:
        """The input whose head is next, or None if that cannot be told yet."""
        if self.recovering:
            if recovering := [reader for reader in self._readers if reader.recovering]:
                return self._choose_recovered(recovering)
            self.recovering = False
            self._task.dispatcher.schedule()
        best = None
        for reader in self._readers:
            if reader.head is None and not (reader.inbox and self._look(reader)):
                if reader.inbox or (reader.position < reader.end and not reader.feed.replays):
                    return None
            elif best is None or reader.head_time < best.head_time:
                best = reader
        return self._with_upstream(best) if self._upstream.channels else best

    def stamp(self, reader: Reader, job: Job, offset: int) -> None:
        """Moves time on by a record that is about to be admitted, and tells the job."""
        clock, task = self.clock, self._task
        if self.recovering and (saved := reader.tracker.recovered.stamps.get(offset)):
            job.time, job.stamp, job.leads = *saved, False
            return
        if not reader.is_ordinary:
            if job.leads:
                clock.hear(channel(reader.head_origin, reader.feed.topic), job.stamp)
            job.stamp = max(job.stamp, clock.time)
        elif reader.is_table and reader in self._table_highs:
            self._table_highs[reader] = high = max(self._table_highs[reader], reader.head_time)
            job.stamp = max(high, clock.time)
        else:
            job.stamp = clock.observe(reader.head_time)
        job.time = time = clock.time
        if reader.is_table:
            job.current = clock.upstream == IDLE
        if self._feeds:
            job.leads = not task.held and time == job.stamp and self.timers.earliest > time and not task.parked

    def precedes(self, table: str) -> bool:
        """Whether the table has rows, and the first of them still waits for its time."""
        highs = self._table_highs
        return any(each.feed.topic == table and each.head and highs[each] == MIN_TIME for each in highs)

    def hear(self, mark: Watermark) -> None:
        self.clock.hear(*mark)

    def set_alarm(self) -> None:
        """Makes sure that the dispatcher looks when the first wall timer falls due."""
        due = self.wall_timers.earliest
        if self.wall_time < due < (self._alarm[0] if self._alarm else MAX_TIME):
            self.close()
            delay = min(3600, (due - self._commons.environment.wall()) / 1000)  # The wall clock may be set meanwhile.
            self._alarm = (due, self._commons.loop.call_later(max(delay, 0.001), self._ring))

    @property
    def timers_due(self) -> bool:
        return self.timers.earliest <= self.clock.time or self.wall_timers.earliest <= self.wall_time

    def drift(self) -> None:
        """Lets event time follow the clock once every source has been caught up and quiet for `idle`."""
        task, clock, now = self._task, self.clock, self._commons.loop.time()
        since, base = self._quiet
        busy = any(
            reader.inbox or reader.lagging or not task.consumer.in_touch(reader.partition) for reader in self._streams
        )
        if busy or self.recovering or "rebalance" in task.holds:
            self._quiet = (now, None)
        elif self._idle and now > since + self._idle and (last := max(clock.time, clock.high)) != MIN_TIME:
            self._quiet = (since, base := last if base is None else base)
            if (time := base + round((now - since - self._idle) * 1000)) > clock.high:
                clock.observe(time)
                # This also gets the new time committed, so that a restart does not set a waiting timer back.
                if self._feeds or self.timers.earliest != MAX_TIME:
                    task.dispatcher.schedule()

    def run_out(self) -> None:
        if any(reader.is_ordinary for reader in self.inputs):
            self.clock.observe(END_OF_TIME)
            self._task.dispatcher.schedule()

    def save(self, reader: Reader, progress: Progress) -> None:
        stamped = {offset: (job.time, job.stamp) for offset, job in reader.tracker.unfinished.items()}
        progress.stamps = stamped | progress.stamps
        progress.time, progress.high = self.clock.time, self._table_highs.get(reader, self.clock.high)
        progress.periods = self._periods
        if reader is self.inputs[0]:
            progress.upstream = dict(self.clock.marks)
            progress.timers_due = self.timers_due or bool(self._task.ticks)

    def announce(self) -> None:
        if not self.recovering:
            self._announcer.announce()

    def close(self) -> None:
        if self._alarm:
            self._alarm[1].cancel()
            self._alarm = None

    def _look(self, reader: Reader) -> bool:
        """Opens and decodes the reader's first record, for its timestamp. False means that a codec must wait."""
        if not reader.is_ordinary:
            self._open(reader)
            return True
        self._scope.job = job = reader.job_for(reader.inbox[0])
        source, item = reader.source, job.item
        try:
            job.operator = source.apply(job, item)
        except Pending as pending:
            self._task.dispatcher.wait_for(pending.wait())
            return False
        except BaseException:  # It is decoded again in its lane, where the error policy applies.
            reader.head, reader.head_time = job, MIN_TIME
        else:
            reader.head, reader.head_time = job, item.timestamp
            source.done += 1
        return True

    def _open(self, reader: Reader) -> None:
        """A repartitioned record goes by its stamp, and a replayed one goes first."""
        head = reader.open(reader.inbox[0])
        if isinstance(head, Watermark):
            reader.head = head._replace(origin=channel(head.origin, reader.feed.topic))
            reader.head_time = head.time
        else:
            reader.head, reader.head_time = head, MIN_TIME if reader.feed.replays else head.stamp
        self._seen = max(self._seen, reader.head_time)

    def _choose_recovered(self, readers: list[Reader]) -> Reader | None:
        """Records that were unfinished go first, in the order of the times and stamps that they had.

        Their own timestamps do not tell that order, since the records that held them back may have finished.
        """
        if not all(reader.head or (reader.inbox and self._look(reader)) for reader in readers):
            return None
        return min(readers, key=lambda each: each.tracker.recovered.stamps.get(each.next_offset, (MIN_TIME, MIN_TIME)))

    def _with_upstream(self, best: Reader | None) -> Reader | None:
        """Checks who is idle before news is believed, and keeps a source in step with a repartition that lags."""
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
        partitions = sorted(upstream.partitions)
        committed = commons.settings.isolation_level == "read_committed"
        ends = await commons.outage.outlast(lambda: commons.broker.end_offsets(partitions, committed=committed))
        self.clock.vouch(upstream.to_read(ends))
        for reader, position in zip(self._readers, received, strict=True):
            reader.vouched_to = position

    def _ring(self) -> None:
        self._alarm = None
        self._task.dispatcher.schedule()

    async def _keep_drifting(self) -> None:
        while True:
            await self._commons.environment.rest(min(1, self._idle / 2))
            self.drift()

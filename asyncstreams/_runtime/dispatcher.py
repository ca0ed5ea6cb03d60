"""Admits a task's fetched records and due timers, in order, while its buffer has room."""

from __future__ import annotations

from collections.abc import Awaitable, Iterable
from contextvars import Context
from itertools import islice
from typing import TYPE_CHECKING

from asyncstreams._formats.rows import EVENT, WALL
from asyncstreams._runtime import express
from asyncstreams._runtime.line import Sprint, line_after, run_plain
from asyncstreams._runtime.reader import Reader
from asyncstreams._runtime.timeline import Timeline
from asyncstreams._scheduling.job import Item, Job
from asyncstreams._scheduling.runner import changed
from asyncstreams._scope import Scope
from asyncstreams._state.cache import State

if TYPE_CHECKING:
    from asyncstreams._runtime.task import Task


class Dispatcher:
    def __init__(self, task: Task) -> None:
        self.queued = False
        self.full = False  # It has more to admit, and goes on when a job finishes.
        self.waiting = False  # For the disk, the broker or a codec.
        self._task = task
        self._turns = task.commons.turns
        self._slots = task.commons.slots
        self._buffer = task.commons.buffer

    def schedule(self) -> None:
        self.full = False
        self._turns.request(self)

    def wait_for(self, work: Awaitable[object]) -> None:
        async def wait() -> None:
            await work
            self.waiting = False
            self.schedule()

        self.waiting = True
        waiter = self._task.background.start(wait())
        waiter.add_done_callback(lambda _: getattr(work, "close", tuple)())  # It may be cancelled before it starts.

    def pump(self, scope: Scope, context: Context, pristine: Context) -> None:
        """Admits jobs until something stops it or its turn is over."""
        task = self._task
        if not task.starting or self.waiting:
            return
        if task.blocker or not self._has_room():
            self.full = True
        elif task.timeline:
            self._pump_in_time(task.timeline, scope, context, pristine)
        else:
            for reader in reversed(task.readers):  # Replayed letters go first, or a backlog would starve them.
                if reader.inbox and self._has_room() and not self._pump_in_order(reader, scope, context, pristine):
                    break
        for reader in task.readers:
            if reader.paused and len(reader.inbox) <= reader.resume_at:
                reader.paused = False
                task.consumer.resume(reader.partition)
        task.touch()

    def _pump_in_order(self, reader: Reader, scope: Scope, context: Context, pristine: Context) -> bool:
        """For a task that does not follow event time. Says whether the inbox was emptied."""
        if express.applies(self._task, reader):
            if not self._task.lanes.tails and (line := line_after(reader.source)):
                if not line.is_async:
                    run_plain(self._task, reader, line, context, pristine)
                    if reader.inbox:
                        self.schedule()
                    return not reader.inbox
                if not self._task.held and self._slots.busy < self._slots.limit:  # Else it claims its share of slots.
                    if not self._task.ready:
                        Sprint(self._task, reader, line).offer()
                    return False
            if not reader.eager:
                return self._top_up(reader)
        task, inbox, eager, slots = self._task, reader.inbox, reader.eager, self._slots
        state, admit, stopwatch = task.state, task.admit, slots.stopwatch
        job_for = reader.job_for if reader.is_ordinary else reader.open
        while inbox:
            record = inbox[0]
            job = job_for(record)
            if not isinstance(job, Job):  # A watermark, of no use here.
                inbox.popleft()
                continue
            if state is not None and not self._give_state(job, state, reader):
                return False
            inbox.popleft()
            scope.job = job
            if admit(job, eager, reader.tracker.unfinished, record.offset) and not self._may_go_on():
                return False
            if eager and (not task.starting or stopwatch() > slots.slice_end or changed(context, pristine)):
                self.schedule()
                return False
        return True

    def _top_up(self, reader: Reader) -> bool:
        """Keeps just enough jobs ready for the slots, so that each runs while it is still in the processor's cache."""
        task, slots = self._task, self._slots
        spare = max(4, 32 - self._buffer.tasks // 4)
        wanted = spare + (2 * slots.limit - slots.busy) // (len(slots.turns) + 1) - len(task.ready)
        if wanted > 0:
            express.admit_many(task, reader, min(4000, max(wanted, 16, 2 * spare)))
        if reader.inbox and not task.ready and self._has_room():
            self.schedule()
        else:
            self.full = bool(reader.inbox)
        return not reader.inbox

    def _pump_in_time(self, timeline: Timeline, scope: Scope, context: Context, pristine: Context) -> None:
        task, slots, clock, timers = self._task, self._slots, timeline.clock, timeline.timers
        state, stopwatch, wall_timers = task.state, slots.stopwatch, timeline.wall_timers
        timeline.wall_time = task.commons.environment.wall()
        while not self.waiting:
            due = timers.earliest <= clock.time or wall_timers.earliest <= timeline.wall_time
            if due and state is not None and not timeline.recovering:
                held = self._tick(timeline, state, EVENT if timers.earliest <= clock.time else WALL)
            elif (reader := timeline.choose()) is None:
                break
            elif isinstance(job := reader.head, Job):
                if state is not None and not self._give_state(job, state, reader):
                    break
                offset, reader.head = reader.inbox.popleft().offset, None
                timeline.stamp(reader, job, offset)
                if task.placement and job.key is not None:
                    task.placement.check(reader, job.key)
                scope.job = job
                held = task.admit(job, True, reader.tracker.unfinished, offset)
            else:
                if job is not None:
                    timeline.hear(job)
                reader.inbox.popleft()
                reader.head, held = None, False
            if held and not self._may_go_on():
                break
            if not task.starting or stopwatch() > slots.slice_end or changed(context, pristine):
                self.schedule()
                break
        timeline.set_alarm()

    def _tick(self, timeline: Timeline, state: State, clock: int) -> bool:
        """Sends an empty job down the lane of the next key that has something due, so that it fires in its turn."""
        task = self._task
        timers, time = (
            (timeline.timers, timeline.clock.time) if clock == EVENT else (timeline.wall_timers, timeline.wall_time)
        )
        if (entry := timers.peek(time)) is None:
            if timers.needs_page(time):
                self.wait_for(state.turn_page(clock))
            return False
        due, key = entry
        if (found := state.find(key)) is None:
            self._load(state, key, timers.soonest(time, 2000))
            return False
        timers.pop()
        now, first = timeline.clock.time, task.readers[0]
        item = Item(None, key, first.source.key_codec, now, ())
        job = Job(task, task.id, None, key, None, item, [], key if first.keyed else first.lane, state=found, time=now)
        job.stamp, job.wall = (due - 1, 0) if clock == EVENT else (now, time)
        return task.admit(job, True, task.ticks, task.next_tick())

    def _give_state(self, job: Job, state: State, reader: Reader) -> bool:
        if (key := job.key) is not None:
            job.state = found = state.keys.get(key) or state.find(key)
            if found is None:
                self._load(state, key, (record.key for record in reader.inbox))
                return False
            if (parking := self._task.parking) and not parking.can_take(job, found):
                self.full = True
                return False
        return True

    def _load(self, state: State, key: bytes, upcoming: Iterable[bytes | None]) -> None:
        """Loads `key`, and with it as many of the keys to come as should fit in half the cache."""
        most = min(4000, 16 + state.budget * max(1, len(state.keys)) // (2 * max(state.size, 50_000)))
        keys = {key: None} | {other: None for other in islice(upcoming, most) if other is not None}
        self.wait_for(state.load(keys))

    def _may_go_on(self) -> bool:
        task = self._task
        if not task.blocker and (self._buffer.has_room(task.held, task.held_size) or self._has_room()):
            return True
        self.full = True
        return False

    def _has_room(self) -> bool:
        task = self._task
        if task.parking and not self._buffer.has_room(task.held, task.held_size):
            if task.parking.recovering:  # It may park nothing before all that was unfinished is back.
                return True
            task.parking.make_room()
        return self._buffer.has_room(task.held, task.held_size)

"""Rows that fall due: window ends, expiry and users' timers.

Before a lane runs a job, it fires the key's rows that are due by that job's time. A key that has no job is sent an
empty one, a tick. That is why results match a serial run without any barrier.
"""

from typing import NamedTuple

from asyncstreams._api.durations import MAX_TIME, MIN_TIME
from asyncstreams._core.job import Item, Job
from asyncstreams._formats.rows import EVENT, WALL, Row
from asyncstreams._state.cache import StateCache
from asyncstreams._state.keyed import KeyState, split


class Due(NamedTuple):
    """The value of the item that a store's `on_due` operator is given. The row is deleted already."""

    slot: bytes
    row: Row


class Timers:
    def __init__(self, cache: StateCache) -> None:
        self.cache = cache
        self.event = cache.timers
        self.wall = cache.wall_timers
        self.wall_time = MIN_TIME  # Wall timers up to this are to fire.
        self.alarm = MAX_TIME  # When `wall_time` will be brought up to date.
        self.firing: dict[int, Job] = {}  # Ticks, and the timers that they or records have brought.
        self._entries = 0

    def any_due(self, time: int) -> bool:
        return self.event.earliest <= time or self.wall.earliest <= self.wall_time

    def ring(self, wall_time: int) -> None:
        self.wall_time = wall_time
        self.alarm = MAX_TIME

    def move_alarm(self) -> bool:
        """Sets the alarm for the first wall timer, if that is earlier. Says whether it did."""
        if not self.wall_time < self.wall.earliest < self.alarm:
            return False
        self.alarm = self.wall.earliest
        return True

    def next_entry(self) -> int:
        self._entries += 1
        return self._entries

    def first_before(self, job: Job, state: KeyState) -> Job:
        """A job for the key's first row that is due before `job`, or else `job` itself."""
        slot = state.next_due(EVENT, job.time)
        if slot is None and job.wall:
            slot = state.next_due(WALL, job.wall)
        if slot is None:
            return job
        store = self.cache.stores[split(slot)[0]]
        row = state.row(slot)
        _, clock, due = row
        state.put(store, slot, None)
        item = Item(Due(slot, row), job.key, store.key_codec, due, ())
        timer = Job(job.task, job.task.id, None, store.on_due, item, job.lane, self.firing, self.next_entry())
        # It runs at the last moment before it fell due, so that what it emits is on time however far time has jumped.
        timer.time = timer.stamp = due - 1 if clock == EVENT else job.time
        timer.state = state
        timer.undo = [(store, slot, row)]
        timer.behind = job
        timer.buffered = False
        return timer

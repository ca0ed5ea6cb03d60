"""Turns a row that has fallen due into a job, which runs in its key's lane ahead of the job that found it."""

from collections.abc import Mapping

from asyncstreams._broker.protocol import Partition
from asyncstreams._formats.rows import EVENT, WALL
from asyncstreams._operators.stateful import Due
from asyncstreams._scheduling.job import Item, Job
from asyncstreams._state.keyed import KeyState, StoreInfo, split


def timer_before(job: Job, state: KeyState, task: Partition, shelves: Mapping[bytes, StoreInfo]) -> Job:
    """A job for the key's first row that is due before `job`, or else `job` itself."""
    slot = state.next_due(EVENT, job.time) or (state.next_due(WALL, job.wall) if job.wall else None)
    if slot is None:
        return job
    shelf, row = shelves[split(slot)[0]], state.rows[slot]
    _, clock, due = row
    state.put(shelf, slot, None)
    # It runs at the last moment before it fell due, so that what it emits is on time however far time has jumped.
    time = due - 1 if clock == EVENT else job.time
    item = Item(Due(slot, row), job.key, shelf.key_codec, due, ())
    timer = Job(job.task, task, None, job.key, shelf.on_due, item, [], job.lane, state=state, time=time, stamp=time)
    timer.undo, timer.behind, timer.size = [(shelf, slot, row)], job, -1
    return timer

"""`overflow="park"`: lanes that fill the buffer move to per-key queues in state.

Parking a record finishes its offset, in the same transaction that stores it. While a key has a queue, its new
records join the queue and its timers wait. Records come back a page at a time into room of their own, and stay
stored until they finish, so one that is still stuck can simply be dropped again to give other keys a turn.

A key's unfinished offsets always come before its queue. So after a takeover they go ahead of it, and until all
of them are back in their lanes, nothing is parked from a lane or loaded into one.

Each stored record falls due, on a clock that never fires, at the earliest event time that it holds back. The least
of those is the floor under the task's watermark. A queue's own row holds the wall time before which it is left alone,
so that a record which is dropped during a long wait for its retry is not called early.
"""

from __future__ import annotations

import asyncio
from contextlib import suppress
from typing import TYPE_CHECKING

from asyncstreams._api.durations import MAX_TIME, MIN_TIME
from asyncstreams._formats import Unreadable, rows
from asyncstreams._formats.rows import PARKED_KEY, PARKED_RECORD, ParkedQueue, ParkedRecord, ordered
from asyncstreams._runtime.reader import Copy, Reader
from asyncstreams._scheduling.job import Job
from asyncstreams._state.cache import State
from asyncstreams._state.keyed import KeyState
from asyncstreams._topics.layout import PARKED

if TYPE_CHECKING:
    from asyncstreams._runtime.task import Task

_FIRST = (0, b"")
_PAGE = 500
_TURN = 1.0  # How long a record that is still stuck keeps its room while other keys wait.


class Parking:
    def __init__(self, task: Task, state: State) -> None:
        self.count = state.parked
        self.loaded: dict[int, Job] = {}
        self._task = task
        self._state = state
        self._shelf = state.shelves[PARKED.encode()]
        self._queue_slot = self._shelf.prefix
        self._saved_floor = MIN_TIME if self.count else MAX_TIME
        self._unsaved_floors = [MAX_TIME, MAX_TIME]  # Of the sealed commit, and of the open one.
        self._cursor = _FIRST
        self._loaded_size = 0
        self._search_at = 0  # After a search that freed little, the next waits for `task.finished` to reach this.
        self._signal = asyncio.Event()
        self._crowded = asyncio.Event()
        task.background.start(self._keep_loading())
        task.background.start(self._keep_searching())

    @property
    def floor(self) -> int:
        return min(self._saved_floor, *self._unsaved_floors) if self.count else MAX_TIME

    def wake(self) -> None:
        self._signal.set()

    def sealed(self) -> None:
        self._unsaved_floors = [min(self._unsaved_floors), MAX_TIME]

    async def saved(self) -> None:
        await self._read_floor()
        self._unsaved_floors[0] = MAX_TIME
        self.wake()

    def can_take(self, job: Job, state: KeyState) -> bool:
        """False for a record too large to store, which must wait until its key's queue is empty."""
        return self._queue_slot not in state.rows or self._fits(job) or self._is_recovered(job)

    def take(self, job: Job, book: dict[int, Job]) -> bool:
        """Parks a new job if its key has a queue."""
        if job.state is None or self._queue_slot not in job.state.rows:
            return False
        if self._is_recovered(job):
            self.wake()
            return False
        if job.record is not None:  # A tick is dropped. The key is looked at again as its records finish.
            queue = rows.unpack_queue(job.state.rows[self._queue_slot][0])
            self._store(job, queue, queue.tail, queue.time)
            queue.tail, queue.time = queue.tail + 1, job.time
            self._put_queue(job, queue)
        return True

    def finished(self, job: Job) -> None:
        if job.book is self.loaded and job.state is not None and job.key is not None:
            queue = rows.unpack_queue(job.state.rows[self._queue_slot][0])
            self._state.write_cold(job.key, self._shelf.slot(ordered(queue.head)), None)
            queue.head, queue.size = queue.head + 1, queue.size - _size(job)
            self._put_queue(job, queue)
            self._loaded_size -= _size(job)
            self.count -= 1
        if self.count and job.behind is None:
            self.wake()

    @property
    def recovering(self) -> bool:
        """While true, records are admitted whatever the buffer holds. They all fitted the last owner's."""
        return any(reader.recovering for reader in self._task.readers)

    def make_room(self) -> None:
        """Parks the longest lanes until half the buffer is free. That helps only if no job is waiting for a slot."""
        task = self._task
        self._crowded.set()
        wanted = task.program.has_timers or any(reader.inbox for reader in task.readers)
        if task.ready or not wanted or task.finished < self._search_at:
            return
        lanes = [(self._first_to_park(lane), lane) for lane in self._lanes(loaded=False)]
        records, size = task.held, task.held_size
        for first, lane in sorted(lanes, key=lambda pair: pair[0] - len(pair[1])):
            if task.held <= records // 2 and task.held_size <= size // 2:
                break
            if any(job.record is not None for job in lane[first:]):  # A tick alone would come straight back.
                self._park(lane, first)
        task.commons.purge_gates()
        if task.held >= records * 7 / 8 and task.held_size >= size * 7 / 8:
            self._search_at = task.finished + records // 8 + 1

    def _lanes(self, *, loaded: bool) -> list[list[Job]]:
        jobs = [job for job in self._task.jobs() if job.state is not None]
        followers = {job.behind for job in jobs} | {
            job.behind for job in self._task.commons.leftovers.get(self._task.id, ())
        }
        lanes = []
        for job in jobs:
            if job not in followers:
                lane = [job]
                while lane[-1].behind is not None:
                    lane.append(lane[-1].behind)
                if any(each.book is self.loaded for each in lane) == loaded:
                    lanes.append(lane)
        return lanes

    def _first_to_park(self, lane: list[Job]) -> int:
        return max([_must_stay(lane[0]), *(at + 1 for at, job in enumerate(lane) if not self._fits(job))])

    def _park(self, lane: list[Job], first: int) -> None:
        head, leaving = lane[0], lane[first:]
        rests_until = self._drop(lane, first)
        if head.state is None or head.key is None:
            return
        records = [job for job in leaving if job.record is not None]
        row = head.state.rows.get(self._queue_slot)
        queue = rows.unpack_queue(row[0]) if row else ParkedQueue(0, 0, 0, records[-1].time)
        floor = min(head.time, head.state.due - 1)
        for job in reversed(records):  # They came before whatever is in the queue.
            queue.head -= 1
            self._store(job, queue, queue.head, floor)
        self._put_queue(head, queue, rests_until)

    def _drop(self, lane: list[Job], first: int) -> int:
        """Takes jobs off the end of a lane as if they had never been admitted. Returns when a long wait ends, or 0."""
        self._task.lanes.cut(lane[0].lane, lane[first - 1] if first else None)
        for job in lane[first:]:
            if job.undo and job.state is not None:
                job.state.roll_back(job.undo, 0)
            job.dropped, job.behind = True, None
            self._task.release(job)
        commons = self._task.commons
        wait = 0 if first else commons.slots.forget(lane[0])
        return min(MAX_TIME, commons.environment.wall() + round(wait * 1000)) if wait > _TURN else 0

    def _reader_of(self, job: Job) -> Reader:
        wanted = (job.partition.topic, job.letter is not None)
        return next(reader for reader in self._task.readers if (reader.feed.topic, reader.feed.replays) == wanted)

    def _is_recovered(self, job: Job) -> bool:
        record = job.letter or job.record
        return record is not None and record.offset < self._reader_of(job).tracker.recovered.position

    def _fits(self, job: Job) -> bool:
        return job.record is None or _size(job) + 1024 <= self._shelf.limit

    def _store(self, job: Job, queue: ParkedQueue, place: int, floor: int) -> None:
        record, key = job.letter or job.record, job.key
        if record is None or key is None:
            raise RuntimeError("only a record with a key can be parked")
        parked = ParkedRecord(
            self._reader_of(job).partition.topic,
            record.offset,
            record.timestamp,
            record.value,
            list(record.headers),
            job.time,
            job.stamp,
        )
        self._state.write_cold(key, self._shelf.slot(ordered(place)), (rows.pack(parked), PARKED_RECORD, floor))
        self._unsaved_floors[1] = min(self._unsaved_floors[1], floor)
        queue.size += _size(job)
        self.count += 1

    def _put_queue(self, job: Job, queue: ParkedQueue, rests_until: int = 0) -> None:
        if job.state is not None and job.key is not None:
            if old := job.state.rows.get(self._queue_slot):
                rests_until = max(rests_until, old[2])
            row = (rows.pack(queue), PARKED_KEY, rests_until) if queue.head < queue.tail else None
            job.state.put(self._shelf, self._queue_slot, row)
            self._state.commit(job.key, job.state, [(self._shelf, self._queue_slot, None)])
            if self._state.unsaved > self._state.budget >> 1:
                self._task.relieve(self._state)

    async def _read_floor(self) -> None:
        first = (
            await self._state.offload(self._state.disk.dues, PARKED_RECORD, (MIN_TIME, b""), 1) if self.count else []
        )
        self._saved_floor = first[0][0] if first else MAX_TIME

    @property
    def _turn(self) -> float:
        return max(_TURN, self._task.commons.environment.pace)

    async def _keep_searching(self) -> None:
        """Lanes stall with no job finishing, so nothing else would tell the dispatcher to look again."""
        while await self._crowded.wait():
            await asyncio.sleep(self._turn)
            self._crowded.clear()
            self._search_at = 0
            self._task.dispatcher.schedule()

    async def _keep_loading(self) -> None:
        task = self._task
        await self._read_floor()
        self.wake()
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(self._turn if self.count > len(self.loaded) else None):
                    await self._signal.wait()
            self._signal.clear()
            if self.count > len(self.loaded) and task.starting and not self.recovering:
                self._drop_stalled()
                await self._load_round()

    def _room(self) -> int:
        buffer = self._task.commons.buffer
        return (
            max(0, buffer.share_records // 2 + 1 - len(self.loaded)) if self._loaded_size < buffer.share_size / 2 else 0
        )

    def _drop_stalled(self) -> None:
        if self._room():
            return
        now = self._task.commons.loop.time()
        for lane in self._lanes(loaded=True):
            if now >= lane[0].since + _TURN and (first := _must_stay(lane[0])) < len(lane):
                self._loaded_size -= sum(_size(job) for job in lane[first:] if job.book is self.loaded)
                if (rests_until := self._drop(lane, first)) and (queue := self._queue_of(lane[0].key or b"")):
                    self._put_queue(lane[0], queue, rests_until)
                    self._task.touch()
        self._task.commons.purge_gates()

    async def _load_round(self) -> None:
        """Goes once around the parked keys from where it left off, or until there is no room."""
        state, start, wrapped = self._state, self._cursor, False
        while room := self._room():
            most = min(room, 200)
            found = await state.offload(state.disk.dues, PARKED_KEY, self._cursor, most)
            now = self._task.commons.environment.wall()
            dues = {key: due for due, key in found if due <= now}
            if (left_out := await self._load([key for key in dues if key not in self._task.lanes.tails])) is not None:
                self._cursor = (dues[left_out], left_out)
            else:
                self._cursor = (found[-1][0], found[-1][1] + b"\0") if len(dues) == most else _FIRST
            if self._cursor == _FIRST and not wrapped and start != _FIRST:
                wrapped = True
            elif self._cursor == _FIRST or (wrapped and self._cursor > start):
                return

    async def _load(self, keys: list[bytes]) -> bytes | None:
        """Brings back a page of each key's queue. Returns the first key that there were no bytes left for."""
        task, state = self._task, self._state
        if not keys:
            return None
        await state.load(keys)
        pages, left_out = self._pages(keys)
        slots = {key: [(key, self._shelf.slot(ordered(place))) for place in page] for key, page in pages.items()}
        found = await state.read_cold([place for places in slots.values() for place in places])
        for key, places in slots.items():
            # The key may have been in use during the reads, and an earlier record of it parked.
            if (queue := self._queue_of(key)) and queue.head == pages[key].start and key not in task.lanes.tails:
                for place in places:
                    self._bring_back(key, found.get(place))
        task.commons.slots.wake()
        return left_out

    def _pages(self, keys: list[bytes]) -> tuple[dict[bytes, range], bytes | None]:
        pages: dict[bytes, range] = {}
        share, size = self._task.commons.buffer.share_size, float(self._loaded_size)
        now = self._task.commons.environment.wall()
        for key in keys:
            if pages and size >= share / 2:
                return pages, key
            if (queue := self._queue_of(key)) and self._state.keys[key].rows[self._queue_slot][2] <= now:
                length = queue.tail - queue.head
                by_size = share * length // (4 * len(keys) * max(1, queue.size))
                count = max(1, min(length, _PAGE, self._room() // (2 * len(keys)), by_size))
                pages[key] = range(queue.head, queue.head + count)
                size += count * queue.size / length
        return pages, None

    def _queue_of(self, key: bytes) -> ParkedQueue | None:
        if (found := self._state.keys.get(key)) is None:  # It was evicted after it was loaded.
            self.wake()
            return None
        row = found.rows.get(self._queue_slot)
        return rows.unpack_queue(row[0]) if row else None

    def _bring_back(self, key: bytes, row: rows.Row | None) -> None:
        task = self._task
        if row is None:
            raise Unreadable(f"A parked record of {task.id} is missing from {self._shelf.topic}.")
        parked = rows.unpack_parked(row[0])
        reader = next(reader for reader in task.readers if reader.partition.topic == parked.topic)
        job = reader.open(Copy(parked.offset, key, parked.value, parked.timestamp, parked.headers))
        if not isinstance(job, Job):
            raise Unreadable(f"A parked record of {task.id} is damaged.")
        job.state, job.time, job.stamp, job.leads = self._state.keys[key], parked.time, parked.stamp, False
        job.book, job.entry, job.size, job.since = self.loaded, task.next_tick(), -1, task.commons.loop.time()
        self.loaded[job.entry] = job
        self._loaded_size += _size(job)
        if task.lanes.join(job):
            task.start(job)


def _must_stay(head: Job) -> int:
    """How many jobs of its lane cannot leave memory. A timer takes no room, so the job behind it keeps its own."""
    return 2 if head.record is None else 0 if head.stalled else 1


def _size(job: Job) -> int:
    if (record := job.letter or job.record) is None:
        return 0
    headers = sum(len(name.encode()) + len(value or b"") + 8 for name, value in record.headers)
    return len(record.key or b"") + len(record.value or b"") + headers

"""The queues of parked records, as rows of a task's state.

Each stored record falls due, on a clock that never fires, at the earliest event time that it holds back. The least
of those is the floor under the task's watermark. A queue's own row holds the wall time until which it rests, and the
attempts of its first record.
"""

from typing import NamedTuple

from asyncstreams._api.durations import MAX_TIME, MIN_TIME
from asyncstreams._core.inputs import InputQueue
from asyncstreams._core.job import Job
from asyncstreams._core.task import Task
from asyncstreams._formats import rows
from asyncstreams._formats.attempts import Waiting
from asyncstreams._formats.rows import (
    BANDS,
    PARKED_KEY,
    PARKED_RECORD,
    ParkedQueue,
    ParkedRecord,
    Row,
    band_of,
    ordered,
)
from asyncstreams._state.keyed import KeyState
from asyncstreams._state.local import LocalState
from asyncstreams._task.cancelling import conclude_in_turn
from asyncstreams._task.superseding import Superseding
from asyncstreams._topics.layout import PARKED

_FEW = 1000  # With no more parked records than this, the keys that rest may stay in the cache.


class Resting(NamedTuple):
    """A queue that waits for the next attempt of its first record."""

    due: int
    key: bytes
    offset: int
    length: int
    waiting: Waiting | None


class ParkedQueues:
    def __init__(self, task: Task, state: LocalState, superseding: Superseding | None) -> None:
        self.count = state.parked
        self._superseding = superseding
        self._task = task
        self._state = state
        self._cache = state.cache
        self._store = state.cache.stores[PARKED.encode()]
        self._slot = self._store.prefix  # Of a queue's own row.
        self.topic = self._store.topic
        self._saved_floor = MIN_TIME if self.count else MAX_TIME
        self._sealed_floor = MAX_TIME
        self._open_floor = MAX_TIME
        self._open_resting: set[bytes] = set()  # The keys whose rests the open commit holds.
        self._sealed_resting: set[bytes] = set()

    @property
    def floor(self) -> int:
        return min(self._saved_floor, self._sealed_floor, self._open_floor) if self.count else MAX_TIME

    def sealed(self) -> None:
        self._sealed_floor = min(self._sealed_floor, self._open_floor)
        self._open_floor = MAX_TIME
        self._sealed_resting |= self._open_resting
        self._open_resting = set()

    async def saved(self) -> None:
        if self.count > _FEW:
            self._cache.forget(self._sealed_resting)
        self._sealed_resting = set()
        await self.read_floor()
        self._sealed_floor = MAX_TIME

    async def read_floor(self) -> None:
        state = self._state
        first = await state.offload(state.disk.dues, PARKED_RECORD, (MIN_TIME, b""), 1) if self.count else []
        self._saved_floor = first[0][0] if first else MAX_TIME

    def has_queue(self, job: Job) -> bool:
        return job.state is not None and job.state.get(self._slot) is not None

    def queue_of(self, key: bytes) -> ParkedQueue | None:
        row = self._cache.keys[key].get(self._slot)
        return rows.unpack_queue(row[0]) if row else None

    def rests_until(self, key: bytes) -> int:
        value, _, due = self._cache.keys[key].row(self._slot)
        return 0 if 0 < due < BANDS and due == band_of(rows.unpack_queue(value).tenant) else due

    def join_band(self, key: bytes, queue: ParkedQueue) -> None:
        """Puts a queue whose rest is over among the others of its tenant."""
        if self.rests_until(key):
            self._put_queue(self._cache.keys[key], queue, 0)

    def unsaved_keys(self) -> list[bytes]:
        """Those that may be resting though the disk does not say so."""
        return sorted(self._open_resting | self._sealed_resting)

    def fits(self, job: Job) -> bool:
        return job.record is None or stored_size(job) + 1024 <= self._store.limit

    def input_of(self, job: Job) -> InputQueue:
        wanted = (job.partition, job.letter is not None)
        return next(queue for queue in self._task.queues if (queue.origin, queue.replays) == wanted)

    def append(self, job: Job) -> None:
        state = _state_of(job)
        queue = rows.unpack_queue(state.row(self._slot)[0])
        self._put_record(job, queue, queue.tail, queue.time)
        queue.tail += 1
        queue.time = job.time
        rests_until = self.rests_until(state.key)
        if self._superseding and self._superseding.covers(job):
            self._superseding.parked(job)
            rests_until = 0  # The record that it rests for may have been superseded. If not, it rests again.
        self._put_queue(state, queue, rests_until)

    def supersede(self, job: Job, place: int | None) -> bool:
        """Makes a new job finish without running, if its key's queue has a newer record. `place` is its own there."""
        if not (self._superseding and self._superseding.covers(job)):
            return False
        queue = self.queue_of(_state_of(job).key)
        newest = queue.newest.get(job.partition.topic) if queue and queue.newest else None
        # A deploy without the option may have put later records behind the one that is noted.
        if newest is None or (place is not None and place >= newest):
            return False
        conclude_in_turn(job, self._superseding.conclude)
        return True

    def prepend(self, head: Job, jobs: list[Job], waiting: Waiting | None) -> None:
        """Stores the records among `jobs`, which are of `head`'s lane. They came before whatever is in its queue."""
        state = _state_of(head)
        records = [job for job in jobs if job.record is not None]
        queue = self.queue_of(state.key) or ParkedQueue(0, 0, 0, records[-1].time)
        floor = min(head.time, state.due - 1)
        for job in reversed(records):
            queue.head -= 1
            self._put_record(job, queue, queue.head, floor)
        queue.waiting = waiting
        queue.tenant = head.tenant_name or queue.tenant
        self._put_queue(state, queue, waiting.due if waiting else 0)

    def remove_first(self, job: Job) -> None:
        state = _state_of(job)
        queue = rows.unpack_queue(state.row(self._slot)[0])
        self._cache.write_cold(state.key, self._store.slot(ordered(queue.head)), None)
        queue.head += 1
        queue.size -= stored_size(job)
        queue.waiting = None
        if queue.newest:
            queue.newest = {topic: place for topic, place in queue.newest.items() if place >= queue.head} or None
        self.count -= 1
        self._put_queue(state, queue, 0)

    def rest(self, job: Job, waiting: Waiting) -> None:
        """For the job of a queue's first record."""
        state = _state_of(job)
        queue = self.queue_of(state.key)
        if queue and (queue.waiting, self.rests_until(state.key)) != (waiting, waiting.due):
            queue.waiting = waiting
            self._put_queue(state, queue, waiting.due)

    def wake(self, key: bytes, now: int) -> None:
        if queue := self.queue_of(key):
            queue.waiting = queue.waiting and Waiting(now, queue.waiting.attempts)
            self._put_queue(self._cache.keys[key], queue, 0)

    async def read_resting(self, key: bytes) -> Resting | None:
        for _, _, (value, _, due) in await self._state.offload(self._state.disk.pick, [(key, self._slot)]):
            queue = rows.unpack_queue(value)
            if first := (await self.read({key: range(queue.head, queue.head + 1)}))[key][0]:
                return Resting(due, key, rows.unpack_parked(first[0]).offset, queue.tail - queue.head, queue.waiting)
        return None

    async def read(self, pages: dict[bytes, range]) -> dict[bytes, list[Row | None]]:
        places = {key: [(key, self._store.slot(ordered(at))) for at in page] for key, page in pages.items()}
        found = await self._state.read_cold([place for each in places.values() for place in each])
        return {key: [found.get(place) for place in each] for key, each in places.items()}

    def _put_record(self, job: Job, queue: ParkedQueue, at: int, floor: int) -> None:
        record = job.letter or job.record
        if record is None or job.key is None:
            raise RuntimeError("only a record with a key can be parked")
        topic = self.input_of(job).partition.topic
        parked = ParkedRecord(
            topic, record.offset, record.timestamp, record.value, list(record.headers), job.time, job.stamp
        )
        self._cache.write_cold(job.key, self._store.slot(ordered(at)), (rows.pack(parked), PARKED_RECORD, floor))
        self._open_floor = min(self._open_floor, floor)
        if self._superseding and self._superseding.covers(job):
            queue.newest = queue.newest or {}
            queue.newest[topic] = max(at, queue.newest.get(topic, at))
        queue.size += stored_size(job)
        self.count += 1

    def _put_queue(self, state: KeyState, queue: ParkedQueue, rests_until: int) -> None:
        if rests_until:
            self._open_resting.add(state.key)
        due = rests_until or band_of(queue.tenant)
        row = (rows.pack_queue(queue), PARKED_KEY, due) if queue.head < queue.tail else None
        state.put(self._store, self._slot, row)
        self._cache.commit(state, [(self._store, self._slot, None)])
        self._task.touch()
        self._task.relieve_cache(self._cache)


def _state_of(job: Job) -> KeyState:
    if job.state is None:
        raise RuntimeError("only a record with a key can be parked")
    return job.state


def stored_size(job: Job) -> int:
    if (record := job.letter or job.record) is None:
        return 0
    headers = sum(len(name.encode()) + len(value or b"") + 8 for name, value in record.headers)
    return len(record.key or b"") + len(record.value or b"") + headers

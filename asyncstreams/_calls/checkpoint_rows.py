"""A task's checkpoints: rows in its own transaction, so that fencing, restores and standbys need nothing new.

Whoever waits for a row asks for a commit at once, and all that are written by then share it. A record's rows go in
the commit that finishes it.

Memory holds only which rows an unfinished record has, and the results are read back when they are wanted. A record
past the last one that had rows at the takeover has none, so only one that comes by again needs a look at the disk.
"""

import asyncio
from collections.abc import Callable
from enum import Enum
from itertools import islice
from typing import Final, NoReturn, TypeAlias

from asyncstreams._api.errors import Reject
from asyncstreams._core.job import Job, Wait
from asyncstreams._core.ports import Committing
from asyncstreams._core.task import Task
from asyncstreams._formats import checkpoints, names
from asyncstreams._formats.rows import CHECKPOINT, LETTER, Row
from asyncstreams._state.cache import StateCache
from asyncstreams._state.keyed import StoreInfo

_MINUTE: Final = 60_000

Waiter: TypeAlias = Job | asyncio.Future[None]


class Fate(Enum):
    UNFINISHED = "it is running, or is parked"
    LETTER = "it became a dead letter"
    FINISHED = "it is done with"


class RecordCheckpoints:
    """Those of one record or timer."""

    def __init__(self, key: bytes, *, listed: bool) -> None:
        self.key = key
        self.job: Job | None = None
        self.fate = Fate.UNFINISHED
        self.listed = listed  # Whether `results` has every slot.
        self.results: dict[bytes, bytes | None] = {}  # By slot. None for one that must be read first.
        self.calls: dict[bytes, list[asyncio.Future[None]]] = {}  # In progress, with those who wait to share each.
        self.commit = 0  # The commit that holds its latest row.

    def must_read(self, slot: bytes) -> bool:
        return self.results[slot] is None if slot in self.results else not self.listed


class TaskCheckpoints:
    def __init__(
        self,
        task: Task,
        cache: StateCache,
        store: StoreInfo,
        commits: Committing,
        resume: Callable[[Job], None],
        wall: Callable[[], int],
    ) -> None:
        self.store = store
        self.by_key: dict[bytes, RecordCheckpoints] = {}
        self.has_others = True  # Whether there may be rows of records that `by_key` lacks.
        self.must_read = asyncio.Event()
        self._task = task
        self._cache = cache
        self._commits = commits
        self._resume = resume
        self._wall = wall
        self._by_job: dict[Job, RecordCheckpoints] = {}
        self._last_offsets: dict[str, int] | None = None  # The highest with rows at the takeover, once known.
        self.sources = {queue.origin.topic: queue.tracker for queue in task.queues if not queue.replays}
        self._letter_slot = store.slot(checkpoints.LETTER_SUB)
        self._open = 1  # The number of the open commit.
        self._durable = 0
        self._awaited: dict[int, list[Waiter]] = {}  # By commit.
        self._to_read: dict[RecordCheckpoints, list[Waiter]] = {}
        self._has_let_go = False

    # What steps ask.

    def of(self, job: Job) -> RecordCheckpoints:
        record = self._by_job.get(job)
        if record is None:
            key = key_of(job)
            record = self.by_key.get(key)
            if record is None:
                record = self.by_key[key] = RecordCheckpoints(key, listed=not self._may_have_rows(job))
            record.job = job
            record.fate = Fate.UNFINISHED
            self._by_job[job] = record
        return record

    def slot(self, job: Job, path: bytes, step: str, name: str, count: int) -> bytes:
        """A record's id is in its key. Without it, most records have the same slots, which the disk takes faster."""
        return self.store.slot(checkpoints.sub(step, name, count, job.id(path) if job.record is None else path))

    def put(self, record: RecordCheckpoints, slot: bytes, value: bytes, label: object) -> None:
        if len(value) + checkpoints.OVERHEAD > self.store.limit:
            self._refuse(len(value), label)
        record.results[slot] = None
        record.commit = self._open
        self._write(record.key, slot, (value, CHECKPOINT, self._minute()))
        self._commits.hurry()

    def is_durable(self, record: RecordCheckpoints) -> bool:
        return record.commit <= self._durable

    def after_commit(self, record: RecordCheckpoints, waiter: Waiter) -> None:
        """For a record that is not durable."""
        self._awaited.setdefault(record.commit, []).append(_waiting(waiter))

    def after_read(self, record: RecordCheckpoints, waiter: Waiter) -> None:
        self._read_soon(record).append(_waiting(waiter))

    def settle(self, record: RecordCheckpoints) -> None:
        """Does what the fate of a record without a job calls for. A call that outlives the job brings it here again."""
        if record.job is not None or self.by_key.get(record.key) is not record or self._task.closed:
            return
        if record.fate is not Fate.UNFINISHED and not record.listed:
            self._read_soon(record)
            return
        if record.fate is Fate.FINISHED:
            self.delete(record.key, list(record.results))
        elif record.results:
            self.has_others = self._has_let_go = True
            if record.fate is Fate.LETTER:
                record.results[self._letter_slot] = None
                self._write(record.key, self._letter_slot, (b"", LETTER, self._minute()))
        # It is kept until it is durable, or a job that came straight back would take its rows to be so.
        if record.fate is Fate.FINISHED or (not record.calls and self.is_durable(record)):
            del self.by_key[record.key]
        elif not record.calls:
            self._settle_when_durable(record)

    def delete(self, key: bytes, slots: list[bytes]) -> None:
        for slot in slots:
            self._write(key, slot, None)

    # What the task says.

    def keep_for_replay(self, job: Job) -> None:
        if job in self._by_job or self._may_have_rows(job):
            self.of(job).fate = Fate.LETTER

    def finished(self, job: Job) -> None:
        if job in self._by_job or self._may_have_rows(job):
            record = self.of(job)
            if record.fate is Fate.UNFINISHED:
                record.fate = Fate.FINISHED
            self.let_go(job)

    def let_go(self, job: Job) -> None:
        record = self._by_job.pop(job, None)
        if record is not None and record.job is job:
            record.job = None
            self.settle(record)

    # What the driver says.

    def sealed(self) -> None:
        self._open += 1

    def committed(self) -> None:
        self._durable = self._open - 1
        self._wake(self._awaited.pop(self._durable, []))

    def close(self) -> None:
        """A task that a handler has left behind would otherwise wait for ever."""
        for waiters in (*self._awaited.values(), *self._to_read.values()):
            for waiter in waiters:
                if not isinstance(waiter, Job):
                    waiter.cancel()

    # What the reader says.

    def surveyed(self, has_rows: bool, last_offsets: dict[str, int]) -> None:
        """The disk has been looked at, some time after the takeover."""
        self.has_others = has_rows or self._has_let_go
        self._last_offsets = last_offsets

    def begin_read(self, most: int) -> dict[RecordCheckpoints, int]:
        """The records to read, and how many wait for each. Those who ask later may want a newer row."""
        return {record: len(self._to_read[record]) for record in islice(self._to_read, most)}

    def end_read(self, wanted: dict[RecordCheckpoints, int], rows: dict[bytes, dict[bytes, Row]]) -> None:
        for record, count in wanted.items():
            waiters = self._to_read.pop(record)
            if waiters[count:]:
                self._to_read[record] = waiters[count:]
            self._take_in(record, rows[record.key])
            self._wake(waiters[:count])
        if not self._to_read:
            self.must_read.clear()

    def _settle_when_durable(self, record: RecordCheckpoints) -> None:
        durable: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.after_commit(record, durable)
        durable.add_done_callback(lambda _: self.settle(record))

    def _take_in(self, record: RecordCheckpoints, rows: dict[bytes, Row]) -> None:
        record.listed = True
        for slot, row in rows.items():
            record.results[slot] = row[0]
        if record.fate is Fate.UNFINISHED and self._letter_slot in record.results:  # It is being replayed.
            del record.results[self._letter_slot]
            self._write(record.key, self._letter_slot, None)
        self.settle(record)

    def _may_have_rows(self, job: Job) -> bool:
        if job.record is None:
            return bool(job.undo) and (self.has_others or key_of(job) in self.by_key)
        return not self._is_new(job) and (self.has_others or key_of(job) in self.by_key)

    def _is_new(self, job: Job) -> bool:
        """Whether a record is read for the first time. The last commit cannot tell, if an operator has reset it."""
        topic = job.partition.topic
        if self._last_offsets is None or job.ledger is not self.sources[topic].unfinished:
            return False
        return job.entry > self._last_offsets.get(topic, -1)

    def _read_soon(self, record: RecordCheckpoints) -> list[Waiter]:
        self.must_read.set()
        return self._to_read.setdefault(record, [])

    def _write(self, key: bytes, slot: bytes, row: Row | None) -> None:
        self._cache.write_cold(key, slot, row)
        self._task.touch()
        self._task.relieve_cache(self._cache)

    def _minute(self) -> int:
        """Rounded up. The disk takes rows faster if they share their time."""
        return -(-self._wall() // _MINUTE) * _MINUTE

    def _wake(self, waiters: list[Waiter]) -> None:
        for waiter in waiters:
            if isinstance(waiter, Job):
                self._resume(waiter)
            elif not waiter.done():
                waiter.set_result(None)

    def _refuse(self, size: int, label: object) -> NoReturn:
        raise Reject(
            f"{label} takes {size:,} bytes, and the limit is {self.store.limit - checkpoints.OVERHEAD:,}. "
            f"Return less, such as a reference to it, or raise max.message.bytes of {self.store.topic}."
        )


def key_of(job: Job) -> bytes:
    if job.record is not None:
        return checkpoints.record_key(job.partition.topic, job.record.offset, job.id())
    if not job.undo:
        raise RuntimeError("a tick has no checkpoints")
    store, slot, _ = job.undo[0]  # The row that fell due.
    return checkpoints.timer_key(names.row_id(store.topic, job.task.number, job.key or b"", slot, b""))


def _waiting(waiter: Waiter) -> Waiter:
    if isinstance(waiter, Job):
        waiter.waits_for = Wait.CHECKPOINT
    return waiter

"""`overflow="park"`: lanes that fill the buffer move to per-key queues in state.

Parking a record finishes its offset, in the same transaction that stores it. While a key has a queue, its new
records join the queue and its timers wait. Records come back a page at a time into room of their own, and stay
stored until they finish, so one that is still stuck can simply be dropped again to give other keys a turn.

A key's unfinished offsets always come before its queue. So after a takeover they go ahead of it, and until all
of them are back in their lanes, nothing is parked from a lane or loaded into one.
"""

import asyncio

import anyio

from asyncstreams._api.durations import MAX_TIME
from asyncstreams._core.inputs import Copy
from asyncstreams._core.job import Job
from asyncstreams._core.phase import Phase
from asyncstreams._core.task import Task
from asyncstreams._formats import Unreadable, rows
from asyncstreams._formats.rows import PARKED_KEY
from asyncstreams._state.keyed import KEY_COST
from asyncstreams._state.local import LocalState
from asyncstreams._task.background import Background
from asyncstreams._task.context import Capacity, WorkerContext
from asyncstreams._task.parked_queues import ParkedQueues, stored_size

_FIRST = (0, b"")
_PAGE = 500
_TURN = 1.0  # How long a record that is still stuck keeps its room while other keys wait.


class Parking:
    def __init__(
        self, context: WorkerContext, capacity: Capacity, task: Task, state: LocalState, background: Background
    ) -> None:
        self.stored = ParkedQueues(task, state)
        self.loaded: dict[int, Job] = {}
        self._environment = context.environment
        self._capacity = capacity
        self._task = task
        self._state = state
        self._now = asyncio.get_running_loop().time
        self._cursor = _FIRST
        self._entries = 0
        self._loaded_size = 0
        self._pinned: dict[bytes | None, int] = {}  # The size of each loaded key's state, which the cache must keep.
        self._pinned_size = 0
        self._search_at = 0  # After a search that freed little, the next waits for `task.finished` to reach this.
        self._signal = asyncio.Event()
        self._crowded = asyncio.Event()
        background.start(self._keep_loading())
        background.start(self._keep_searching())

    @property
    def count(self) -> int:
        return self.stored.count

    async def saved(self) -> None:
        await self.stored.saved()
        self._signal.set()

    def can_take(self, job: Job) -> bool:
        return not self.stored.has_queue(job) or self.stored.fits(job) or self._is_recovered(job)

    def take(self, job: Job) -> bool:
        if not self.stored.has_queue(job):
            return False
        if self._is_recovered(job):
            self._signal.set()
            return False
        if job.record is not None:  # A tick is dropped. The key is looked at again as its records finish.
            self.stored.append(job)
        return True

    def finished(self, job: Job) -> None:
        if job.ledger is self.loaded:
            self.stored.remove_first(job)
            self._loaded_size -= stored_size(job)
            if job.behind is None:
                self._pinned_size -= self._pinned.pop(job.key)
        if self.count and job.behind is None:
            self._signal.set()

    def make_room(self) -> bool:
        """Parks the longest lanes until half the buffer is free."""
        task = self._task
        if self._recovering:  # It may park nothing before all that was unfinished is back. That fitted before.
            return True
        self._crowded.set()
        if task.finished < self._search_at or not (task.timers or any(queue.inbox for queue in task.queues)):
            return False
        used = task.buffer.used
        before = (used.records, used.size, used.state)

        def is_down_to(share: float) -> list[bool]:
            return [
                now <= then * share for now, then in zip((used.records, used.size, used.state), before, strict=True)
            ]

        lanes = [(self._first_to_park(lane), lane) for lane in self._lanes(loaded=False)]
        for first, lane in sorted(lanes, key=lambda pair: pair[0] - len(pair[1])):
            if all(is_down_to(1 / 2)):
                break
            if any(job.record is not None for job in lane[first:]):  # A tick alone would come straight back.
                self.stored.prepend(lane[0], lane[first:], self._drop(lane, first))
        self._capacity.limits.purge()
        if not any(is_down_to(7 / 8)[:2]):
            self._search_at = task.finished + before[0] // 8 + 1
        return task.buffer.has_room

    @property
    def _recovering(self) -> bool:
        return any(queue.recovering for queue in self._task.queues)

    def _lanes(self, *, loaded: bool) -> list[list[Job]]:
        jobs = [job for job in (*self._task.jobs(), *self.loaded.values()) if job.state is not None]
        followers = {job.behind for job in (*jobs, *self._task.leftovers)}
        lanes = []
        for job in jobs:
            if job not in followers:
                lane = [job]
                while lane[-1].behind is not None:
                    lane.append(lane[-1].behind)
                if any(each.ledger is self.loaded for each in lane) == loaded:
                    lanes.append(lane)
        return lanes

    def _first_to_park(self, lane: list[Job]) -> int:
        return max([_must_stay(lane[0]), *(at + 1 for at, job in enumerate(lane) if not self.stored.fits(job))])

    def _drop(self, lane: list[Job], first: int) -> int:
        """Takes jobs off the end of a lane as if they had never been admitted. Returns when a long wait ends, or 0."""
        self._task.lanes.cut(lane[0].lane, lane[first - 1] if first else None)
        for job in lane[first:]:
            job.roll_back(0)
            job.dropped = True
            job.behind = None
            self._task.unlist(job)
        wait = 0 if first else self._capacity.runners.retry_timers.cancel(lane[0])
        return min(MAX_TIME, self._environment.wall() + round(wait * 1000)) if wait > _TURN else 0

    def _is_recovered(self, job: Job) -> bool:
        return job.record is not None and job.entry < self.stored.input_of(job).tracker.recovered.position

    @property
    def _turn(self) -> float:
        return max(_TURN, self._environment.pace)

    async def _keep_searching(self) -> None:
        """Lanes stall with no job finishing, so nothing else would tell the task to look again."""
        while await self._crowded.wait():
            await asyncio.sleep(self._turn)
            self._crowded.clear()
            self._search_at = 0
            self._task.wake()

    async def _keep_loading(self) -> None:
        await self.stored.read_floor()
        self._signal.set()
        while True:
            with anyio.move_on_after(self._turn if self.count > len(self.loaded) else None):
                await self._signal.wait()
            self._signal.clear()
            if self.count > len(self.loaded) and self._task.life.phase is Phase.RUNNING and not self._recovering:
                self._drop_stalled()
                await self._load_round()

    def _room(self) -> int:
        share = self._capacity.buffer.share
        if self._loaded_size >= share.size / 2 or self._pinned_size >= share.state / 2:
            return 0
        return max(0, share.records // 2 + 1 - len(self.loaded))

    def _drop_stalled(self) -> None:
        if self._room():
            return
        for lane in self._lanes(loaded=True):
            if self._now() >= lane[0].since + _TURN and (first := _must_stay(lane[0])) < len(lane):
                self._loaded_size -= sum(stored_size(job) for job in lane[first:] if job.ledger is self.loaded)
                if not first:
                    self._pinned_size -= self._pinned.pop(lane[0].key)
                if rests_until := self._drop(lane, first):
                    self.stored.rest(lane[0], rests_until)
        self._capacity.limits.purge()

    async def _load_round(self) -> None:
        """Goes once around the parked keys from where it left off, or until there is no room."""
        start = self._cursor
        wrapped = False
        while room := self._room():
            most = min(room, 200)
            found = await self._state.offload(self._state.disk.dues, PARKED_KEY, self._cursor, most)
            now = self._environment.wall()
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
        if not keys:
            return None
        present = await self._state.load(keys)
        pages, left_out = self._pages(present)
        found = await self.stored.read(pages)
        await anyio.lowlevel.checkpoint_if_cancelled()
        for key, page in pages.items():
            if key not in self._state.cache.keys:  # It was evicted during the read.
                self._signal.set()
            # Or it may have been in use meanwhile, and an earlier record of it parked.
            elif (
                (queue := self.stored.queue_of(key)) and queue.head == page.start and not self._task.lanes.is_busy(key)
            ):
                self._pinned[key] = self._state.cache.keys[key].size - KEY_COST
                self._pinned_size += self._pinned[key]
                for row in found[key]:
                    self._bring_back(key, row)
        return next(iter(keys[len(present) :]), None) if left_out is None else left_out

    def _pages(self, keys: list[bytes]) -> tuple[dict[bytes, range], bytes | None]:
        pages: dict[bytes, range] = {}
        share = self._capacity.buffer.share.size
        size = float(self._loaded_size)
        now = self._environment.wall()
        for key in keys:
            if pages and size >= share / 2:
                return pages, key
            if (queue := self.stored.queue_of(key)) and self.stored.rests_until(key) <= now:
                length = queue.tail - queue.head
                by_size = share * length // (4 * len(keys) * max(1, queue.size))
                count = max(1, min(length, _PAGE, self._room() // (2 * len(keys)), by_size))
                pages[key] = range(queue.head, queue.head + count)
                size += count * queue.size / length
        return pages, None

    def _bring_back(self, key: bytes, row: rows.Row | None) -> None:
        task = self._task
        if row is None:
            raise Unreadable(f"A parked record of {task.id} is missing from {self.stored.topic}.")
        parked = rows.unpack_parked(row[0])
        queue = next(queue for queue in task.queues if queue.partition.topic == parked.topic)
        job = queue.open(task, Copy(parked.offset, key, parked.value, parked.timestamp, parked.headers))
        if job is None:
            raise Unreadable(f"A parked record of {task.id} is damaged.")
        self._entries += 1
        job.ledger = self.loaded
        job.entry = self._entries
        job.buffered = False
        job.state = self._state.cache.keys[key]
        job.time = parked.time
        job.stamp = parked.stamp
        job.leads = False
        self._loaded_size += stored_size(job)
        if task.enlist(job):
            task.start(job)


def _must_stay(head: Job) -> int:
    """How many jobs of its lane cannot leave memory. A timer takes no room, so the job behind it keeps its own."""
    return 2 if head.record is None else 0 if head.stalled else 1

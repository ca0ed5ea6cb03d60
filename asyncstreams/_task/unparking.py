"""Brings parked records back when they are due and there is room.

Records come back a page at a time into room of their own, and stay stored until they finish, so one that is still stuck
can simply be dropped again to give other keys a turn. The disk sorts the queues by the time until which they rest.
A lap reads those that are due, and the first that is not says how long there is nothing to do.
"""

import asyncio
import math
from collections import Counter
from collections.abc import Callable

import anyio

from asyncstreams._api.durations import MAX_TIME
from asyncstreams._core.inputs import Copy
from asyncstreams._core.job import Job
from asyncstreams._core.phase import Hold, Phase
from asyncstreams._core.task import Task
from asyncstreams._formats import Unreadable, rows
from asyncstreams._formats.rows import BANDS, PARKED_KEY, ParkedQueue
from asyncstreams._state.keyed import KEY_COST
from asyncstreams._state.local import LocalState
from asyncstreams._task.attempts import StoredAttempts
from asyncstreams._task.context import Capacity, WorkerContext
from asyncstreams._task.fair_loading import FairLoading
from asyncstreams._task.fair_parking import FairParking, first_to_leave, take_from_largest
from asyncstreams._task.lane_moves import LaneMoves, must_stay
from asyncstreams._task.parked_queues import ParkedQueues, Resting, stored_size

TURN = 1.0  # How long a record that is still stuck keeps its room while other keys wait.
_PAGE = 500
_KEYS_A_READ = 200
_BETWEEN_ROUNDS = 0.005  # Each record that finishes asks for another, and few of those would find room.
_LONGEST_REST = 60.0  # The wall clock may be set meanwhile.


class Unparking:
    """`start` is given each job that has come back and is first in its lane."""

    def __init__(
        self,
        context: WorkerContext,
        capacity: Capacity,
        task: Task,
        state: LocalState,
        stored: ParkedQueues,
        attempts: StoredAttempts,
        moves: LaneMoves,
        start: Callable[[Job], None],
        fair_parking: FairParking | None,
    ) -> None:
        self.soonest: Resting | None = None  # The queue whose rest ends first, as of the last lap.
        self._loaded = moves.loaded
        self._environment = context.environment
        self._capacity = capacity
        self._task = task
        self._state = state
        self._stored = stored
        self._attempts = attempts
        self._moves = moves
        self._start = start
        self._now = asyncio.get_running_loop().time
        self._fair_parking = fair_parking
        self._fair: FairLoading | None = None
        if fair_parking is not None:
            paused = capacity.runners.tenants.paused
            slots = capacity.runners.scheduler.slots
            self._fair = FairLoading(state, paused, slots, self.room, task.lanes.is_busy, fair_parking.caught_up)
        self._first = (0 if self._fair is None else BANDS, b"")  # With tenants, rounds read what comes before.
        self._cursor = self._first
        self._made_way_at = self._now()
        self._lap_began = 0  # Queues that fall due after this wait for the next lap, or it might never end.
        self._woken: list[bytes] = []  # Keys that are due, though the disk may not say so yet.
        self._entries = 0
        self._size = 0
        self._pinned: dict[bytes | None, int] = {}  # The size of each loaded key's state, which the cache must keep.
        self._pinned_size = 0
        self._signal = asyncio.Event()
        self._loading = asyncio.Lock()

    @property
    def may_move(self) -> bool:
        """Whether records may go from lanes to queues, and back."""
        return self._task.life.phase is Phase.RUNNING and not self._task.recovering

    @property
    def turn(self) -> float:
        return max(TURN, self._environment.pace)

    def look(self, woken: bytes | None = None) -> None:
        """Something has changed that may let a queue come back."""
        if woken is not None and len(self._woken) < _KEYS_A_READ:
            self._woken.append(woken)
        self._signal.set()

    def room(self) -> int:
        share = self._capacity.buffer.share
        if self._size >= share.size / 2 or self._pinned_size >= share.state / 2:
            return 0
        return max(0, share.records // 2 + 1 - len(self._loaded))

    def take_in(self, job: Job, tenant: str | None = None) -> bool:
        """Lists the job of a stored record. Says whether it is first in its lane."""
        if job.state is not None and job.key not in self._pinned:
            self._pinned[job.key] = job.state.size - KEY_COST
            self._pinned_size += self._pinned[job.key]
        self._entries += 1
        job.ledger = self._loaded
        job.entry = self._entries
        job.buffered = False
        if self._fair is not None:
            self._fair.entered(job, job.tenant_name or tenant)
        self._size += stored_size(job)
        return self._task.enlist(job)

    def finished(self, job: Job) -> None:
        if self._fair is not None:
            self._fair.left(job)
        self._stored.remove_first(job)
        self._size -= stored_size(job)
        if job.behind is None:
            self._pinned_size -= self._pinned.pop(job.key)

    def drop(self, lane: list[Job], first: int) -> None:
        """Lets go of the jobs from `first` on. Their records are still stored."""
        self._size -= sum(stored_size(job) for job in lane[first:] if job.ledger is self._loaded)
        if self._fair is not None:
            for job in lane[first:]:
                self._fair.left(job)
        waiting = self._moves.drop(lane, first)
        if not first:
            self._pinned_size -= self._pinned.pop(lane[0].key)
            if waiting:
                self._stored.rest(lane[0], waiting)

    async def wake(self, key: bytes | None, wanted: Callable[[bytes, ParkedQueue], bool]) -> int:
        """Nothing is loaded meanwhile, since a record that failed again would be met a second time."""
        async with self._loading:
            if key is not None:
                return await self._wake([key], wanted)
            count = await self._wake(self._stored.unsaved_keys(), wanted)
            cursor = (self._environment.wall() + 1, b"")
            while found := await self._state.offload(self._state.disk.dues, PARKED_KEY, cursor, _KEYS_A_READ):
                count += await self._wake([key for _, key in found], wanted)
                cursor = (found[-1][0], found[-1][1] + b"\0")
            return count

    async def run(self) -> None:
        await self._stored.read_floor()
        while True:
            self._signal.clear()
            pause = math.inf
            if self._stored.count <= len(self._loaded):
                self.soonest = None
                if self._fair_parking is not None:
                    self._fair_parking.all_caught_up()
            elif self.may_move:
                async with self._loading:
                    pause = await self._load_due()
                    if self._fair is not None:
                        pause = min(pause, await self._go_round(self._fair))
            else:
                pause = self.turn
            with anyio.move_on_after(pause):
                await self._signal.wait()

    async def _wake(self, keys: list[bytes], wanted: Callable[[bytes, ParkedQueue], bool]) -> int:
        count = 0
        while keys and not self._task.closed:
            present = await self._state.load(keys[:_KEYS_A_READ])
            evicted = [key for key in present if key not in self._state.cache.keys]
            now = self._environment.wall()
            for key in present:
                queue = None if key in evicted else self._stored.queue_of(key)
                if queue and self._stored.rests_until(key) > now and wanted(key, queue):
                    self._stored.wake(key, now)
                    self.look(key)
                    count += 1
            keys = evicted + keys[len(present) :]
            await asyncio.sleep(0)
            while Hold.STATE in self._task.holds and not self._task.closed:
                await asyncio.sleep(0.01)
        return count

    async def _load_due(self) -> float:
        """Returns how long it can be left alone."""
        self._drop_stalled()
        woken, self._woken = self._woken, []
        await self._load(list(dict.fromkeys(woken))[: self.room()])
        is_whole = False
        while room := self.room():
            if self._cursor == self._first:
                self._lap_began = self._environment.wall()
                is_whole = True
            if (due := await self._go_on(min(room, _KEYS_A_READ))) is not None and is_whole:
                return min((due - self._environment.wall()) / 1000, max(_LONGEST_REST, self._environment.pace))
        return self.turn

    async def _go_round(self, fair: FairLoading) -> float:
        """The same, for the tenants' queues that do not rest."""
        if fair.held_back and self._now() >= self._made_way_at + TURN:
            self._make_way(fair)
        before = fair.brought_back
        await fair.go_round(self._load)
        if not fair.held_back:
            return self.turn if self._environment.wall() < BANDS else math.inf  # A test's clock may be that early.
        if fair.brought_back > before:
            return 0
        await asyncio.sleep(_BETWEEN_ROUNDS)
        return self.turn

    def _make_way(self, fair: FairLoading) -> None:
        """A tenant's stuck keys and long lanes must not keep out its other keys."""
        self._made_way_at = now = self._now()
        lanes = [lane for lane in self._moves.lanes(loaded=True) if lane[0].ledger is self._loaded]
        movable = [lane for lane in lanes if now >= lane[0].since + TURN and must_stay(lane[0]) < len(lane)]
        if in_the_way := fair.in_the_way(movable):
            for lane in in_the_way:
                self.drop(lane, must_stay(lane[0]))
            self._moves.settle()

    async def _go_on(self, most: int) -> int | None:
        """Loads the lap's next keys. If that ends the lap, returns when the next queue falls due."""
        found = await self._state.offload(self._state.disk.dues, PARKED_KEY, self._cursor, most)
        dues = {key: due for due, key in found if due <= self._lap_began}
        if (left_out := await self._load(list(dues))) is not None:
            self._cursor = (dues[left_out], left_out)
            return None
        if len(dues) == most:
            self._cursor = (found[-1][0], found[-1][1] + b"\0")
            return None
        self._cursor = self._first
        if len(found) == len(dues):
            self.soonest = None
            return MAX_TIME
        due, key = found[len(dues)]
        if self.soonest is None or (self.soonest.due, self.soonest.key) != (due, key):
            self.soonest = await self._stored.read_resting(key)
        return due

    def _drop_stalled(self) -> None:
        if self.room():
            return
        lanes = [lane for lane in self._moves.lanes(loaded=True) if self._now() >= lane[0].since + TURN]
        if self._fair is None:
            for lane in lanes:
                self._drop_from(lane, must_stay(lane[0]))
        else:
            enough = self._capacity.buffer.share.records // 16
            take_from_largest(lanes, self._drop_unstarted, lambda: self.room() > enough)
        self._moves.settle()

    def _drop_unstarted(self, lane: list[Job]) -> int:
        return self._drop_from(lane, first_to_leave(lane[0], repeat_calls=False))

    def _drop_from(self, lane: list[Job], first: int) -> int:
        if first < len(lane):
            self.drop(lane, first)
        return len(lane[first:])

    async def _load(self, keys: list[bytes]) -> bytes | None:
        """Brings back a page of each key's queue. Returns the first key that there were no bytes left for."""
        if not (keys := [key for key in keys if not self._task.lanes.is_busy(key)]):
            return None
        present = await self._state.load(keys)
        pages, left_out = self._pages(present)
        found = await self._stored.read(pages)
        await anyio.lowlevel.checkpoint_if_cancelled()
        for key, page in pages.items():
            if key not in self._state.cache.keys:  # It was evicted during the read.
                self.look()
            # Or it may have been in use meanwhile, and an earlier record of it parked.
            elif (
                (queue := self._stored.queue_of(key)) and queue.head == page.start and not self._task.lanes.is_busy(key)
            ):
                for place, row in zip(page, found[key], strict=True):
                    self._bring_back(key, row, queue, place)
        return next(iter(keys[len(present) :]), None) if left_out is None else left_out

    def _pages(self, keys: list[bytes]) -> tuple[dict[bytes, range], bytes | None]:
        pages: dict[bytes, range] = {}
        share = self._capacity.buffer.share.size
        size = float(self._size)
        now = self._environment.wall()
        planned: Counter[str | None] = Counter()  # By tenant.
        room = self.room()
        for key in keys:
            if pages and (size >= share / 2 or (planned and room <= 0)):
                return pages, key
            if key not in self._state.cache.keys:
                self.look()
            elif (queue := self._stored.queue_of(key)) and self._stored.rests_until(key) <= now:
                length = queue.tail - queue.head
                by_size = share * length // (4 * len(keys) * max(1, queue.size))
                count = max(1, min(length, _PAGE, self.room() // (2 * len(keys)), by_size))
                if self._fair is not None:
                    count = min(count, self._fair.allowance(queue.tenant) - planned[queue.tenant])
                    if count <= 0:
                        self._stored.join_band(key, queue)
                        continue
                    planned[queue.tenant] += count
                    room -= count
                pages[key] = range(queue.head, queue.head + count)
                size += count * queue.size / length
        return pages, None

    def _bring_back(self, key: bytes, row: rows.Row | None, stored: ParkedQueue, place: int) -> None:
        task = self._task
        if row is None:
            raise Unreadable(f"A parked record of {task.id} is missing from {self._stored.topic}.")
        parked = rows.unpack_parked(row[0])
        queue = next(queue for queue in task.queues if queue.partition.topic == parked.topic)
        job = queue.open(task, Copy(parked.offset, key, parked.value, parked.timestamp, parked.headers))
        if job is None:
            raise Unreadable(f"A parked record of {task.id} is damaged.")
        job.state = self._state.cache.keys[key]
        job.time = parked.time
        job.stamp = parked.stamp
        job.leads = False
        is_superseded = self._stored.supersede(job, place)
        if place == stored.head and stored.waiting and not is_superseded:
            self._attempts.recall(job, stored.waiting)
        if self.take_in(job, stored.tenant):
            self._start(job)

"""`overflow="park"`: lanes that fill the buffer, or wait long for a retry, move to per-key queues in state.

Parking a record finishes its offset, in the same transaction that stores it. While a key has a queue, its new
records join the queue and its timers wait.

A key's unfinished offsets always come before its queue. So after a takeover they go ahead of it, and until all
of them are back in their lanes, nothing is parked from a lane or loaded into one.
"""

import asyncio
from collections.abc import Callable, Sequence

from asyncstreams._calls.call import Call
from asyncstreams._core.job import Job, RetryState
from asyncstreams._core.task import Task
from asyncstreams._formats.rows import ParkedQueue
from asyncstreams._state.local import LocalState
from asyncstreams._task.attempts import StoredAttempts
from asyncstreams._task.background import Background
from asyncstreams._task.context import Capacity, WorkerContext
from asyncstreams._task.fair_parking import FairParking
from asyncstreams._task.lane_moves import LaneMoves, must_stay
from asyncstreams._task.long_waits import LongWaits
from asyncstreams._task.parked_queues import ParkedQueues
from asyncstreams._task.superseding import Superseding
from asyncstreams._task.unparking import Unparking


class Parking:
    def __init__(
        self,
        context: WorkerContext,
        capacity: Capacity,
        task: Task,
        state: LocalState,
        calls: Sequence[Call],
        superseding: Superseding | None,
        background: Background,
        *,
        has_tenants: bool,
    ) -> None:
        self.stored = stored = ParkedQueues(task, state, superseding)
        self.attempts = attempts = StoredAttempts(task.queues, calls, context.environment.wall)
        self.moves = moves = LaneMoves(capacity, task, stored, attempts)
        self.loaded = moves.loaded
        self._fair = FairParking(task, stored, moves) if has_tenants else None
        self.unparking = Unparking(context, capacity, task, state, stored, attempts, moves, self._start, self._fair)
        self._long_waits = LongWaits(capacity, task, calls, stored, attempts, moves, self.unparking)
        self._task = task
        self._search_at = 0  # After a search that freed little, the next waits for `task.finished` to reach this.
        self._crowded = asyncio.Event()
        background.start(self.unparking.run())
        background.start(self._long_waits.run())
        background.start(self._keep_searching())

    @property
    def count(self) -> int:
        return self.stored.count

    async def saved(self) -> None:
        await self.stored.saved()
        self.unparking.look()
        self._long_waits.look()

    async def wake(
        self, key: bytes | None = None, wanted: Callable[[bytes, ParkedQueue], bool] = lambda key, queue: True
    ) -> int:
        """Ends the rest of one key's queue, or of all that are `wanted`. Returns how many there were."""
        return await self.unparking.wake(key, wanted)

    def can_take(self, job: Job) -> bool:
        return not self.stored.has_queue(job) or self.stored.fits(job) or self._is_recovered(job)

    def take(self, job: Job) -> bool:
        if self.attempts.unclaimed and job.record is not None:
            self.attempts.claim(job, self.stored.input_of(job))
        if not (self.stored.count and self.stored.has_queue(job)):
            if self._fair is None or self._task.lanes.is_busy(job.lane) or not self._fair.turns_away(job):
                return False
            self.stored.prepend(job, [job], None)
            return True
        if self._is_recovered(job):
            self.stored.supersede(job, None)
            self.unparking.look()
            return False
        if job.record is not None:  # A tick is dropped. The key is looked at again as its records finish.
            self.stored.append(job)
        return True

    def postponed(self, job: Job, retries: RetryState, delay: float) -> None:
        self._long_waits.postponed(job, retries, delay)

    def resume_wait(self, job: Job) -> bool:
        if self._fair is not None and job.recalled is not None:
            self._fair.learn_tenant(job)
        return self._long_waits.resume_wait(job)

    def finished(self, job: Job) -> None:
        was_loaded = job.ledger is self.loaded
        if was_loaded:
            self.unparking.finished(job)
        if job.behind is None and (was_loaded or job.dropped or self.stored.has_queue(job)):
            self.unparking.look()

    def make_room(self) -> bool:
        """Parks the longest lanes, or those of the largest tenants, until half the buffer is free."""
        task = self._task
        if task.recovering:
            return True  # It may park nothing before all that was unfinished is back. That fitted before.
        self._crowded.set()
        if task.finished < self._search_at or not (task.timers or any(queue.inbox for queue in task.queues)):
            return False
        used = task.buffer.used
        before = (used.records, used.size, used.state)

        def is_down_to(share: float) -> list[bool]:
            return [
                now <= then * share for now, then in zip((used.records, used.size, used.state), before, strict=True)
            ]

        if self._fair is None:
            self._park_longest(lambda: all(is_down_to(1 / 2)))
        else:
            self._fair.make_room(lambda: all(is_down_to(1 / 2)), lambda: any(is_down_to(7 / 8)[:2]))
        self.moves.settle()
        if not any(is_down_to(7 / 8)[:2]):
            self._search_at = task.finished + before[0] // 8 + 1
        return task.buffer.has_room

    def _park_longest(self, is_enough: Callable[[], bool]) -> None:
        lanes = [(self._first_to_park(lane), lane) for lane in self.moves.lanes(loaded=False)]
        for first, lane in sorted(lanes, key=lambda pair: pair[0] - len(pair[1])):
            if is_enough():
                break
            if any(job.record is not None for job in lane[first:]):  # A tick alone would come straight back.
                self.moves.park(lane, first)

    def _first_to_park(self, lane: list[Job]) -> int:
        return max([must_stay(lane[0]), *(at + 1 for at, job in enumerate(lane) if not self.stored.fits(job))])

    def _is_recovered(self, job: Job) -> bool:
        return job.record is not None and job.entry < self.stored.input_of(job).tracker.recovered.position

    def _start(self, job: Job) -> None:
        if not self.resume_wait(job):
            self._task.start(job)

    async def _keep_searching(self) -> None:
        """Lanes stall with no job finishing, so nothing else would tell the task to look again."""
        while await self._crowded.wait():
            await asyncio.sleep(self.unparking.turn)
            self._crowded.clear()
            self._search_at = 0
            self._task.wake()

"""Parks a record as soon as its next attempt is far off, so that the wait holds no offset and no memory.

A parked record starts its stage again, which repeats the calls that it has made before the one that failed. That costs
money, and a record whose children use up a service's quota would never get past the same child. So the jobs of a few
such records stay in memory beside their stored copies, for as long as nothing else needs the room.
"""

import asyncio
from collections.abc import Sequence

import anyio

from asyncstreams._calls.call import Call
from asyncstreams._calls.retries import LONG_WAIT
from asyncstreams._core.job import Job, RetryState, Wait
from asyncstreams._core.task import Task
from asyncstreams._task.attempts import StoredAttempts
from asyncstreams._task.context import Capacity
from asyncstreams._task.lane_moves import LaneMoves, lane_from
from asyncstreams._task.parked_queues import ParkedQueues
from asyncstreams._task.unparking import Unparking

_KEPT_SHARE = 40  # One in so many of the buffer's records.


class LongWaits:
    def __init__(
        self,
        capacity: Capacity,
        task: Task,
        calls: Sequence[Call],
        stored: ParkedQueues,
        attempts: StoredAttempts,
        moves: LaneMoves,
        unparking: Unparking,
    ) -> None:
        self._capacity = capacity
        self._task = task
        self._calls = calls
        self._stored = stored
        self._attempts = attempts
        self._moves = moves
        self._unparking = unparking
        self._to_park: dict[Job, None] = {}
        self._signal = asyncio.Event()

    def postponed(self, job: Job, retries: RetryState, delay: float) -> None:
        waiting = self._attempts.note(job, retries, delay)
        if job.ledger is self._moves.loaded:
            self._stored.rest(job, waiting)
        self._task.touch()
        self._wait(job, delay)

    def resume_wait(self, job: Job) -> bool:
        """Makes a new job, which is first of its key, wait out what its record has left. False if there is nothing."""
        delay = self._attempts.time_left(job)
        if not delay or (job.state is not None and job.state.due <= job.time):
            return False
        self._capacity.runners.retry_timers.start(job, delay)
        job.stalled = True
        self._task.keep(job)
        self._wait(job, delay)
        return True

    def look(self) -> None:
        if self._to_park:
            self._signal.set()

    async def run(self) -> None:
        """A runner is still at work on a job when its wait begins, so it is parked a moment later."""
        while True:
            with anyio.move_on_after(self._unparking.turn if self._to_park else None):
                await self._signal.wait()
            self._signal.clear()
            while self._to_park and self._unparking.may_move:
                job, _ = self._to_park.popitem()
                if job.listed and job.waits_for is Wait.RETRY and not job.dropped:
                    self._park(job)

    def _wait(self, job: Job, delay: float) -> None:
        if delay > LONG_WAIT and job.state is not None:
            self._to_park[job] = None
            self._signal.set()

    def _park(self, job: Job) -> None:
        lane = lane_from(job)
        stays = self._is_worth_keeping(job)
        if job.ledger is self._moves.loaded:
            self._unparking.drop(lane, int(stays))
            self._unparking.look()
        elif not all(map(self._stored.fits, lane)):
            return
        elif stays:
            self._moves.drop(lane, 1)
            self._stored.prepend(job, lane, self._attempts.of(job))
            self._keep_as_loaded(job)
        else:
            self._moves.park(lane, 0)

    def _is_worth_keeping(self, job: Job) -> bool:
        buffer = self._task.buffer
        share = buffer.buffer.share
        if len(self._moves.loaded) >= share.records // _KEPT_SHARE or not self._unparking.room():
            return False
        if job.operator is None or buffer.used.expansion > share.size // 4:
            return False
        index = job.operator.index
        has_many = job.forks or job.batched
        return any(call.awaits and (call.index < index or (call.index == index and has_many)) for call in self._calls)

    def _keep_as_loaded(self, job: Job) -> None:
        since = job.since
        self._task.lanes.leave(job)
        self._task.unlist(job)
        job.expansion = 0
        self._unparking.take_in(job)
        self._task.keep(job)
        job.since = since

"""The worker's slots, and the order in which ready jobs get them.

Tasks' ready queues are served in turn, so partitions share the slots fairly. Runners are woken in doubling surges,
so handlers that never suspend keep only a few busy. They share one slice of time per turn of the loop, and yield
when it is spent, so such handlers cannot starve heartbeats.
"""

from __future__ import annotations

import asyncio
import math
from collections import deque
from collections.abc import Callable, Iterator
from contextvars import Context

from asyncstreams._scheduling.job import Job
from asyncstreams._scheduling.runner import Runner
from asyncstreams._scope import Surroundings

SLICE = 0.01


class Slots:
    def __init__(
        self,
        limit: int,
        surroundings: Surroundings,
        context: Context,
        stopwatch: Callable[[], float],
        fail: Callable[[BaseException], None],
    ) -> None:
        self.limit = limit
        self.busy = 0  # Runners that hold a slot. Above `limit` for a while after a lent slot is taken back.
        self.lent = 0
        self.waking = 0  # Those of them that are about to look for work.
        self.turns: deque[deque[Job]] = deque()  # The ready queues that are not empty.
        self.refills: dict[int, Callable[[], None]] = {}  # By the id of a ready queue: told when it runs dry.
        self.runners: dict[Runner, None] = {}
        self.idle: list[Runner] = []
        self.surge = 1
        self.slice_end = -math.inf
        self.on_rest: Callable[[], None] | None = None  # Called when a runner gives up its slot.
        self.loop = asyncio.get_running_loop()
        self.surroundings = surroundings
        self.context = context
        self.stopwatch = stopwatch
        self.fail = fail
        self.next_check = math.inf
        self.closed = False
        self._resumed: deque[Job] = deque()
        self._resting: dict[Job, tuple[float, asyncio.TimerHandle]] = {}
        self.renewing = False
        self._watchdog: asyncio.TimerHandle | None = None

    def offer(self, queue: deque[Job], job: Job) -> None:
        """Makes a job ready. Anyone but a runner must `wake` afterwards."""
        if not queue:
            self.turns.append(queue)
        queue.append(job)

    def take(self) -> Job:
        """The next ready job, for a runner that holds a slot."""
        turns = self.turns
        queue = turns.popleft()
        job = queue.popleft()
        if queue:
            turns.append(queue)
        elif refill := self.refills.get(id(queue)):
            refill()
        if not self.waking and turns and self.busy < self.limit:
            self.wake()
        return job

    def resume(self, job: Job) -> None:
        """Makes a job ready that has waited already, so that it does not queue behind its task's backlog."""
        job.stalled = False
        self.offer(self._resumed, job)
        self.wake()

    def later(self, job: Job, delay: float) -> None:
        self._resting[job] = self.loop.time() + delay, self.loop.call_later(delay, self._rested, job)

    def forget(self, job: Job) -> float:
        """Lets go of a job that `later` may hold, and says how long it still had to wait."""
        if (rest := self._resting.pop(job, None)) is None:
            return 0
        rest[1].cancel()
        return rest[0] - self.loop.time()

    def _rested(self, job: Job) -> None:
        del self._resting[job]
        self.resume(job)

    def wake(self) -> None:
        if self.waking or not self.turns or self.closed:
            return
        count = min(self.surge, self.limit - self.busy)
        self.surge = max(1, 2 * count)
        for _ in range(count):
            self.busy += 1
            self.waking += 1
            self._fill()

    def _fill(self) -> None:
        while self.idle:
            if self.idle.pop().rouse():
                return
        self.runners[Runner(self)] = None

    def renew_soon(self) -> None:
        """Starts a new slice once the loop has had its turn."""
        self.renewing = True
        self.loop.call_soon(self.renew)

    def watch(self, deadline: float) -> None:
        """One timer serves every timeout: it is set for the earliest, and then looks at all runners."""
        if self._watchdog:
            self._watchdog.cancel()
        self.next_check = deadline
        self._watchdog = self.loop.call_at(deadline, self._check_deadlines)

    def running(self) -> Iterator[tuple[Runner, Job]]:
        """Each job that is in a call, with its runner."""
        for runner in self.runners:
            if runner.step is not None and runner.job is not None:
                for job in runner.step.parts(runner.job):
                    yield runner, job

    def interrupt_dead(self) -> None:
        """Cancels the calls whose results nobody wants any more."""
        for runner in self.runners:
            if runner.step and runner.job and all(job.dead for job in runner.step.parts(runner.job)):
                runner.interrupt(abandon=True)

    def close(self) -> list[asyncio.Task[None]]:
        """Ends every runner, and returns their tasks."""
        self.closed = True
        self.turns.clear()
        if self._watchdog:
            self._watchdog.cancel()
        for runner in self.runners:
            if runner.step:
                runner.interrupt(abandon=True)
            else:
                runner.task.cancel()
        return [runner.task for runner in self.runners]

    def renew(self) -> None:
        self.renewing = False
        self.slice_end = self.stopwatch() + SLICE

    def _check_deadlines(self) -> None:
        now = max(self.loop.time(), self.next_check)
        earliest = self.next_check = math.inf
        for runner in self.runners:
            if runner.deadline <= now:
                runner.interrupt(abandon=False)
            earliest = min(earliest, runner.deadline)
        if earliest != math.inf:  # The floor keeps these scans to a few percent of the loop's time.
            self.watch(max(earliest, now + len(self.runners) * 2e-6))

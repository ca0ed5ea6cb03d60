"""The pooled asyncio tasks that pull jobs from the scheduler and await their calls.

Runners are woken in doubling surges for as long as each of them finds a call to make, so handlers that never
suspend keep only a few busy.
"""

import asyncio
import contextvars
import math
from collections.abc import Callable, Iterator

from asyncstreams._calls.caller import Attempt, Caller
from asyncstreams._calls.retries import RetryTimers
from asyncstreams._calls.scope import Shared
from asyncstreams._calls.tenants import Tenants
from asyncstreams._calls.timing import Deadlines, TimeSlices
from asyncstreams._core.job import Job
from asyncstreams._core.scheduler import Scheduler


class Runners:
    def __init__(
        self, slots: int, shared: Shared, stopwatch: Callable[[], float], fail: Callable[[BaseException], None]
    ) -> None:
        self.scheduler = Scheduler(slots, self._wake)
        self.retry_timers = RetryTimers(shared.loop, self.scheduler.resume)
        self.tenants = Tenants(self.scheduler.resume)
        self.callers: dict[asyncio.Task[None], Caller] = {}
        self._loop = shared.loop
        self._shared = shared
        self._fail = fail
        self._context = contextvars.copy_context()
        self._slices = TimeSlices(self._loop, stopwatch)
        self._deadlines = Deadlines(self._loop, self._time_out)
        self._idle: list[asyncio.Future[None]] = []
        self._rested = asyncio.Event()
        self._surge = 1
        self._closed = False

    def calling(self) -> Iterator[Job]:
        """Each record's or timer's job that is in a call."""
        for caller in self.callers.values():
            yield from _jobs_of(caller.attempt)

    def interrupt_dead(self) -> None:
        """Cancels the calls whose results nobody wants any more."""
        for task, caller in self.callers.items():
            if caller.attempt and caller.attempt.own_job and caller.attempt.own_job.dead:
                _interrupt(task, caller.attempt, abandon=True)

    async def until_at_rest(self) -> None:
        while not self.scheduler.at_rest:
            self._rested.clear()
            await self._rested.wait()

    def close(self) -> list[asyncio.Task[None]]:
        """Ends every runner, and returns their tasks."""
        self._closed = True
        self._deadlines.close()
        for task, caller in self.callers.items():
            if caller.attempt:
                _interrupt(task, caller.attempt, abandon=True)
            else:
                task.cancel()
        return list(self.callers)

    async def _run(self) -> None:
        """Each call is awaited in this frame, since every coroutine between it and the task is resumed with it."""
        task = asyncio.current_task()
        caller = self.callers[task]  # type: ignore[index]
        try:
            while True:
                call = caller.take()
                while call is not None:
                    error = None
                    try:
                        result = await call
                    except BaseException as raised:
                        if isinstance(raised, GeneratorExit) and asyncio.current_task(self._loop) is not task:
                            raise  # This coroutine is being collected.
                        result, error = None, raised
                    call = caller.complete(result, error)
                if caller.retired:
                    self._rest()
                    return
                result = error = None
                await self._idle_until_woken()
        except Exception as failure:
            self._fail(failure)
            self._rest()

    async def _idle_until_woken(self) -> None:
        self._surge = 1
        self._rest()  # First, so that any work that is left goes to another runner, after the loop's turn.
        self._idle.append(wakeup := self._loop.create_future())
        try:
            await wakeup
        except asyncio.CancelledError:
            if not wakeup.cancelled():  # It had been woken already.
                self._rest()
            raise

    def _rest(self) -> None:
        self.scheduler.pulling -= 1
        self.scheduler.wake()
        self._rested.set()

    def _wake(self) -> None:
        """Even with no free slot one is woken, for the plain steps."""
        if self._closed:
            return
        count = max(1, min(self._surge, self.scheduler.slots - self.scheduler.running))
        self._surge = 2 * count
        self.scheduler.pulling += count
        while count and self._idle:
            if not (wakeup := self._idle.pop()).done():
                wakeup.set_result(None)
                count -= 1
        for _ in range(count):
            self._add_runner()

    def _add_runner(self) -> None:
        context = self._context.copy()
        # Not `create_task`: an eager task factory would start it inside whichever handler caused the wake.
        task = asyncio.Task(self._run(), loop=self._loop, context=context, name="asyncstreams runner")
        task.add_done_callback(self.callers.pop)
        self.callers[task] = Caller(
            self.scheduler, self._slices, self._deadlines, self._shared, context, task.cancelling
        )

    def _time_out(self, now: float) -> float:
        earliest = math.inf
        for task, caller in self.callers.items():
            if attempt := caller.attempt:
                if attempt.deadline <= now:
                    _interrupt(task, attempt, abandon=False)
                earliest = min(earliest, attempt.deadline)
        return max(earliest, now + len(self.callers) * 2e-6)  # This keeps the scans to a few percent of the time.


def _jobs_of(attempt: Attempt | None) -> list[Job]:
    return attempt.step.stands_for(attempt.own_job) if attempt and attempt.step and attempt.own_job else []


def _interrupt(task: asyncio.Task[None], attempt: Attempt, *, abandon: bool) -> None:
    attempt.abandoned |= abandon
    attempt.deadline = math.inf
    if not attempt.interrupted:
        attempt.interrupted = True
        task.cancel()

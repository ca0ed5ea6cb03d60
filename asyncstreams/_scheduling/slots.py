"""The worker's slots, and the pooled asyncio tasks that fill them.

A runner with a slot takes jobs from the tasks' ready queues in turn. Reusing runners costs a third of a task per
record, and takes care in three places:

- Isolation. A runner whose context a handler has changed, or that anything has cancelled, retires.
- Waking. Runners are woken in doubling surges, so handlers that never suspend keep only a few busy.
- Starvation. Runners share one slice of time per turn of the loop, and yield when it is spent.
"""

from __future__ import annotations

import asyncio
import math
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import Context
from typing import Any

from asyncstreams._scheduling.calls import Call, Excused, outcome_of, unwrap
from asyncstreams._scheduling.gates import Outcome
from asyncstreams._scheduling.job import SUSPENDED, Job, Operator, advance
from asyncstreams._scope import SCOPE, Scope, Surroundings

SLICE = 0.01


def changed(context: Context, pristine: Context) -> bool:
    try:
        return context != pristine
    except Exception:  # Some value in it cannot be compared, so it is not the one that was there.
        return True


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
        self._renewing = False
        self._watchdog: asyncio.TimerHandle | None = None

    def offer(self, queue: deque[Job], job: Job) -> None:
        """Makes a job ready. Anyone but a runner must `wake` afterwards."""
        if not queue:
            self.turns.append(queue)
        queue.append(job)

    def resume(self, job: Job) -> None:
        """Makes a job ready that has waited already, so that it does not queue behind its task's backlog."""
        job.stalled = False
        self.offer(self._resumed, job)
        self.wake()

    def later(self, job: Job, delay: float) -> None:
        self.loop.call_later(delay, self.resume, job)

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
        if not self._renewing:
            self._renewing = True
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
        self._renewing = False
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


class Runner(Scope):
    __slots__ = (
        "_abandoned", "_borrowers", "_context", "_interrupted", "_pristine", "_remaining", "_slots", "_wakeup",
        "deadline", "started", "step", "task",
    )  # fmt: skip

    def __init__(self, slots: Slots) -> None:
        super().__init__(slots.surroundings)
        self.step: Call | None = None  # Set for the length of a call.
        self.started = 0.0
        self.deadline = math.inf
        self._slots = slots
        self._wakeup: asyncio.Future[None] | None = None
        self._interrupted = self._abandoned = False
        self._borrowers = 0
        self._remaining = math.inf
        self._context = slots.context.copy()
        self._context.run(SCOPE.set, self)
        self._pristine = self._context.copy()
        # Not `create_task`: an eager task factory would start it inside whichever handler caused the wake.
        self.task = asyncio.Task(self._run(), loop=slots.loop, context=self._context, name="asyncstreams runner")

    @property
    def waiting_for_limit(self) -> bool:
        return self._borrowers > 0

    def rouse(self) -> bool:
        wakeup, self._wakeup = self._wakeup, None
        if wakeup is None or wakeup.done():
            return False
        wakeup.set_result(None)
        return True

    def interrupt(self, *, abandon: bool) -> None:
        self._abandoned |= abandon
        self.deadline = math.inf
        if not self._interrupted:
            self._interrupted = True
            self.task.cancel()

    @contextmanager
    def lend_slot(self) -> Iterator[None]:
        slots, job, started = self._slots, self.job, self.started
        if self.step is None:  # Some task that a handler left behind, which has no slot.
            yield
            return
        self._borrowers += 1
        if self._borrowers == 1:
            self._remaining, self.deadline = self.deadline - slots.loop.time(), math.inf
            slots.busy -= 1
            slots.lent += 1
            slots.wake()
        try:
            yield
        finally:
            if self._borrowers and self.job is job and self.started == started:
                self._borrowers -= 1
                if not self._borrowers:
                    self._take_slot_back()
                    self.deadline = slots.loop.time() + self._remaining
                    if self.deadline < slots.next_check:
                        slots.watch(self.deadline)

    def _take_slot_back(self) -> None:
        self._borrowers = 0
        self._slots.busy += 1
        self._slots.lent -= 1

    async def _run(self) -> None:
        slots = self._slots
        try:
            while await self._work():
                self._wakeup = wakeup = slots.loop.create_future()
                slots.idle.append(self)
                try:
                    await wakeup
                except asyncio.CancelledError:
                    if not wakeup.cancelled():  # It had been given a slot already.
                        slots.waking -= 1
                        self._rest()
                    raise
        except Exception as error:
            slots.fail(error)
        finally:
            del slots.runners[self]

    def _rest(self) -> None:
        slots = self._slots
        self.job = None
        slots.busy -= 1
        slots.wake()
        if slots.on_rest:
            slots.on_rest()

    async def _work(self) -> bool:
        """Runs jobs until none is ready. Says whether the runner is fit for more."""
        slots = self._slots
        turns, stopwatch, now = slots.turns, slots.stopwatch, slots.loop.time
        context, pristine, cancelling = self._context, self._pristine, self.task.cancelling
        slots.waking -= 1
        try:
            while turns and slots.busy <= slots.limit:
                if stopwatch() > slots.slice_end:
                    await self._yield()
                    continue
                queue = turns.popleft()
                self.job = job = queue.popleft()
                if queue:
                    turns.append(queue)
                elif refill := slots.refills.get(id(queue)):
                    refill()
                if not slots.waking and turns and slots.busy < slots.limit:
                    slots.wake()
                if job.dropped or (not job.task.starting and job.task.set_aside(job)):
                    continue

                step: Any = job.operator
                if step is None or not step.waits:
                    step = advance(job)
                while step is not None and step is not SUSPENDED:
                    tenant = error = result = None
                    item, gate = job.item, step.gate
                    if gate is not None:
                        try:
                            tenant = step.tenant(item)
                            if not gate.enter(job, tenant):
                                break
                        except Exception as raised:
                            step = step.recover(job, raised)
                            continue
                    self.step = step
                    self.started = started = now()
                    if step.timeout is not None:
                        self.deadline = deadline = started + step.timeout
                        if deadline < slots.next_check:
                            slots.watch(deadline)
                    try:
                        if step.declared_async:
                            result = await (step.function(item.value) if step.maps else step.call(job, item))
                        else:
                            result, job.call = job.call or step.call(job, item), None
                            if step.must_await(result):
                                result = await result
                    except GeneratorExit:
                        raise
                    except BaseException as raised:
                        error = raised
                    self.step, self.deadline = None, math.inf
                    recent = step.latencies.recent
                    recent.append(now() - started)
                    if len(recent) > 2000:
                        step.latencies.fold()
                    if error is not None or gate is not None or self._interrupted or self._borrowers:
                        error = self._end_call(job, step, tenant, error)
                        if self._abandoned:
                            step.abandon(job)
                            return False
                    shortcut = step.shortcut
                    if shortcut and error is None and not job.todo and shortcut(job.task, job, item, result):
                        break
                    step = _go_on(job, step, result, error, started)
                if step is None:
                    job.task.finish(job)
                if self._interrupted or cancelling() or changed(context, pristine):
                    return False
            if not turns:
                slots.surge = 1
            return True
        finally:
            self._rest()

    async def _yield(self) -> None:
        slots = self._slots
        self.job = None
        slots.renew_soon()
        slots.waking += 1
        try:
            await asyncio.sleep(0)
        finally:
            slots.waking -= 1

    def _end_call(self, job: Job, step: Call, tenant: object, error: BaseException | None) -> BaseException | None:
        """Gives back what the call held, and says what it failed with, if it did."""
        if self._borrowers:
            self._take_slot_back()
        if self._interrupted:  # Whatever the handler made of the cancellation, this is no success.
            error = _instead(TimeoutError(f"no result within the step's timeout of {step.timeout or 0:g} s"), error)
        if step.gate is None:
            return error
        outcome = Outcome.UNKNOWN if self._abandoned else outcome_of(error and unwrap(error))
        if step.gate.leave(job, tenant, outcome) and outcome is Outcome.FAILURE:
            excused = Excused()
            excused.__cause__ = error
            return excused
        return error


def _instead(error: Exception, original: BaseException | None) -> Exception:
    """`error`, with a traceback that shows where the handler was."""
    return error.with_traceback(original.__traceback__ if original else None)


def _go_on(job: Job, step: Call, result: object, error: BaseException | None, started: float) -> Operator | None:
    if error is not None:
        return step.recover(job, error, started)
    try:
        following = step.deliver(job, job.item, result)
    except BaseException as raised:
        return step.recover(job, raised, started)
    step.done += 1
    if job.todo:
        job.move_on(following, job.item)
    else:
        job.operator = following
    return advance(job)

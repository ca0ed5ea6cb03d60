"""A pooled asyncio task that makes calls while it holds a slot.

Reusing one costs a third of a task per record, but must not let one record affect the next. So a runner retires
once a handler has changed its context, or anything has cancelled it.
"""

from __future__ import annotations

import asyncio
import math
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import Context
from typing import TYPE_CHECKING, Any

from asyncstreams._scheduling.calls import Call, Excused, outcome_of, unwrap
from asyncstreams._scheduling.gates import Outcome
from asyncstreams._scheduling.job import SUSPENDED, Job, Operator, advance
from asyncstreams._scope import SCOPE, Scope

if TYPE_CHECKING:
    from asyncstreams._scheduling.slots import Slots

# Each runner may begin one job after the slice has ended, so that calls which end in a wave need not all yield.
_MAX_OVERRUN = 0.05


def changed(context: Context, pristine: Context) -> bool:
    try:
        return context != pristine
    except Exception:  # Some value in it cannot be compared, so it is not the one that was there.
        return True


class Runner(Scope):
    __slots__ = (
        "_abandoned", "_borrowers", "_interrupted", "_remaining", "_slots", "_tenant", "_wakeup",
        "context", "deadline", "pristine", "started", "step", "task",
    )  # fmt: skip

    def __init__(self, slots: Slots) -> None:
        super().__init__(slots.surroundings)
        self.step: Call | None = None  # Set for the length of a call.
        self.started = 0.0
        self.deadline = math.inf
        self._slots = slots
        self._wakeup: asyncio.Future[None] | None = None
        self._interrupted = self._abandoned = False
        self._tenant: Hashable = None
        self._borrowers = 0  # How many of the call's coroutines are waiting for a limit.
        self._remaining = math.inf
        self.context = slots.context.copy()
        self.context.run(SCOPE.set, self)
        self.pristine = self.context.copy()
        # Not `create_task`: an eager task factory would start it inside whichever handler caused the wake.
        self.task = asyncio.Task(self._run(), loop=slots.loop, context=self.context, name="asyncstreams runner")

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

    async def sit_out(self, turn: asyncio.Future[None]) -> None:
        if self.step is None:  # A call that began in a sprint has a slot to lend only once it has suspended.
            try:
                await asyncio.sleep(0)
            except BaseException:
                turn.cancel()
                raise
        with self.lend_slot():
            await turn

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
        """Runs jobs until none is ready. Says whether the runner is fit for more.

        The call is made in this frame, since each coroutine between it and the task is resumed at every await.
        """
        slots = self._slots
        turns, take, stopwatch, now = slots.turns, slots.take, slots.stopwatch, slots.loop.time
        context, pristine, cancelling = self.context, self.pristine, self.task.cancelling
        overran = None  # The last slice after whose end it began a job.
        slots.waking -= 1
        try:
            while turns and slots.busy <= slots.limit:
                if (moment := stopwatch()) > (end := slots.slice_end):
                    if not slots.renewing:
                        slots.renew_soon()
                    if end != overran and moment < end + _MAX_OVERRUN:
                        overran = end
                    elif slots.waking:  # One is enough to wait for the next slice. Thousands would use it up.
                        slots.surge = max(1, slots.surge - 2 * (self.job is None))
                        break
                    else:
                        await self._yield()
                        continue
                self.job = job = take()
                if job.dropped or (not job.task.starting and job.task.set_aside(job)):
                    continue

                step: Any = job.operator
                if step is None or not step.waits:
                    step = advance(job)
                while step is not None and step is not SUSPENDED:
                    if step.gate is not None and (waiting := self._ask_gate(job, step)) is not step:
                        step = waiting
                        continue
                    item, error, result = job.item, None, None
                    self.step = step
                    self.started = started = now()
                    if step.timeout is not None:
                        self.deadline = deadline = started + step.timeout
                        if deadline < slots.next_check:
                            slots.watch(deadline)
                    try:
                        if step.declared_async and job.call is None:
                            result = await (step.function(item.value) if step.maps else step.call(job, item))
                        else:
                            result, job.call = job.call or step.call(job, item), None
                            if step.must_await(result):
                                result = await result
                    except BaseException as raised:
                        if isinstance(raised, GeneratorExit) and asyncio.current_task(slots.loop) is not self.task:
                            raise  # This coroutine is being collected.
                        error = raised
                    self.step, self.deadline = None, math.inf
                    recent = step.latencies.recent
                    recent.append(now() - started)
                    if len(recent) > 2000:
                        step.latencies.fold()
                    if error is not None or step.gate is not None or self._interrupted or self._borrowers:
                        error = self._end_call(job, step, error)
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
        slots.waking += 1
        try:
            await asyncio.sleep(0)
        finally:
            slots.waking -= 1

    def _ask_gate(self, job: Job, step: Call) -> Operator | None:
        """Returns `step` if the call may be made, and else what `advance` would."""
        try:
            self._tenant = step.tenant(job.item)
            return step if step.gate is None or step.gate.enter(job, self._tenant) else SUSPENDED
        except BaseException as error:
            if step.gate is not None:
                step.gate.withdraw(job)
            return step.recover(job, error)

    def _end_call(self, job: Job, step: Call, error: BaseException | None) -> BaseException | None:
        """Gives back what the call held, and says what it failed with, if it did."""
        if self._borrowers:
            self._take_slot_back()
        if self._interrupted:  # Whatever the handler made of the cancellation, this is no success.
            error = _instead(TimeoutError(f"no result within the step's timeout of {step.timeout or 0:g} s"), error)
        if step.gate is None:
            return error
        cause = None if error is None else unwrap(error)
        outcome = Outcome.UNKNOWN if self._abandoned else outcome_of(cause)
        if step.gate.leave(job, self._tenant, outcome) and outcome is Outcome.FAILURE and isinstance(cause, Exception):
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

"""An event loop with virtual time and no I/O.

It runs callbacks in the same order, and at the same times, as asyncio's own loop does under the harness's clock.
A run makes thousands of them, so it leaves out their checks for debugging, threads and sockets.
"""

import asyncio
import math
from contextvars import copy_context
from heapq import heapify, heappop, heappush

from asyncstreams._testing.virtual_time import START, Deadlock, _snap

_FEW_TIMERS = 100  # Among so few, asyncio leaves the cancelled ones in its heap.


class _Callback(list):
    """A context, a function and its arguments. Empty once it is cancelled."""

    __slots__ = ()

    def cancel(self):
        self.clear()

    def cancelled(self):
        return not self


class _Timer(float):
    """It is its own time, so the heap compares timers without calling Python code."""

    __slots__ = ("callback", "loop")  # It has a loop only while it is in that loop's heap.

    def when(self):
        return float(self)

    def cancel(self):
        if self.callback and self.loop:
            self.loop.cancelled_timers += 1
        self.callback.clear()

    def cancelled(self):
        return not self.callback


class VirtualLoop(asyncio.BaseEventLoop):
    def __init__(self):
        super().__init__()
        self.cancelled_timers = 0
        self._now = START
        self._timers = []

    get_debug = bool  # Always false. Every future asks, and this costs it no Python call.

    def time(self):
        return self._now

    def call_soon(self, function, *arguments, context=None):
        if self._closed:
            raise RuntimeError("Event loop is closed")
        callback = _Callback((copy_context() if context is None else context, function, arguments))
        self._ready.append(callback)
        return callback

    call_soon_threadsafe = call_soon

    def call_later(self, delay, function, *arguments, context=None):
        when = self._now + delay
        if delay > 0 and when == self._now:
            when = math.nextafter(when, math.inf)
        return self._set_timer(when, function, arguments, context)

    def call_at(self, when, function, *arguments, context=None):
        return self._set_timer(when, function, arguments, context)

    def _set_timer(self, when, function, arguments, context):
        snapped = _snap(when)
        timer = _Timer(snapped if when > self._now < snapped else when)
        timer.callback = _Callback((copy_context() if context is None else context, function, arguments))
        timer.loop = self
        heappush(self._timers, timer)
        return timer

    def _run_once(self):
        """Takes turns until the loop is stopped."""
        ready, timers = self._ready, self._timers
        while not self._stopping:
            if self.cancelled_timers:
                if len(timers) > _FEW_TIMERS and 2 * self.cancelled_timers > len(timers):
                    self._drop_cancelled()
                while timers and not timers[0].callback:
                    heappop(timers)
                    self.cancelled_timers -= 1
            if not ready:
                self._jump()
            while timers and timers[0] <= self._now:
                timer = heappop(timers)
                timer.loop = None
                if not timer.callback:
                    self.cancelled_timers -= 1
                ready.append(timer.callback)
            for _ in range(len(ready)):
                if callback := ready.popleft():
                    context, function, arguments = callback
                    try:
                        context.run(function, *arguments)
                    except (SystemExit, KeyboardInterrupt):
                        raise
                    except BaseException as error:
                        self.call_exception_handler({"message": f"Exception in {function}", "exception": error})

    def _drop_cancelled(self):
        self._timers[:] = [timer for timer in self._timers if timer.callback]
        heapify(self._timers)
        self.cancelled_timers = 0

    def _jump(self):
        when = float(self._timers[0]) if self._timers else math.inf
        if when == math.inf:
            waiting = sorted(repr(task.get_coro()) for task in asyncio.all_tasks(self))
            raise Deadlock("Every task is waiting, and no timer is set:\n  " + "\n  ".join(waiting))
        if when > self._now:
            self._now = when

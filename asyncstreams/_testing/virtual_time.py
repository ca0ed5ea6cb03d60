"""Virtual time on an asyncio loop that is already running.

A test's loop belongs to its runner, so a loop class of our own is no use. The clock instead shadows a few methods on
the loop object. The one that matters is its selector's `select`: the loop calls that with a timeout other than zero
exactly when it has nothing to run. That moment is what `idle` waits for, and when `autojump` moves the time. Otherwise
the loop blocks on real I/O with no timeout, so threads and sockets wake it as ever.

A clock that stands still turns float rounding into hangs, in two ways:
- asyncio fires a timer up to a nanosecond early, and code that then waits for the remainder would spin. So a timer
  fires only once its time has come, and any positive delay ends after now.
- Sums of delays drift, so that ten sleeps of 0.1 may end just after 1. So a deadline that misses a whole microsecond
  only by rounding is put on it.
"""

import asyncio
import math
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any, Self

from asyncstreams._api.errors import UsageError

START = 1000.0
_INTERNALS = ("_selector", "_ready", "_scheduled", "_clock_resolution")
_SHADOWED = ("time", "call_at", "call_later")
_BUSY_RECHECK = 0.05  # Real seconds, in case `threads_busy` turns false and nothing wakes the loop.


class Deadlock(RuntimeError):
    """Raised out of the loop under `autojump`, when every task waits and no timer is left."""


def _snap(when: float) -> float:
    whole = round(when, 6)
    return whole if abs(whole - when) <= 4 * math.ulp(when) else when


class VirtualClock:
    """With `autojump`, time moves to the next timer whenever the loop would block, unless `threads_busy()` is true."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.autojump = False
        self.threads_busy: Callable[[], bool] = lambda: False
        self._loop: Any = loop
        self._now = START
        self._installed = False
        self._advancing = False
        self._idlers: deque[asyncio.Future[None]] = deque()

    def __enter__(self) -> Self:
        self.install()
        return self

    def __exit__(self, *exception: object) -> None:
        self.uninstall()

    def install(self) -> None:
        """Stops the loop's clock at `START`. Timers that are already set keep the time that they have left."""
        loop = self._loop
        self._check_loop()
        self._real_select: Callable[[float | None], list[Any]] = loop._selector.select
        self._real_call_at: Callable[..., asyncio.TimerHandle] = loop.call_at
        self._real_resolution: float = loop._clock_resolution
        self._shift_timers(START - loop.time())
        loop._selector.select = self._select
        loop.time, loop.call_at, loop.call_later = self._time, self._call_at, self._call_later
        self._installed = True
        self._now = START
        self._move_to(START)

    def uninstall(self) -> None:
        """Gives the loop its clock back, if this has it. Timers keep the time that they have left."""
        if not self._installed:
            return
        self._installed = False
        loop = self._loop
        for name in _SHADOWED:
            delattr(loop, name)
        if not loop.is_closed():
            del loop._selector.select
            loop._clock_resolution = self._real_resolution
            self._shift_timers(loop.time() - self._now)
            while self._wake_idler():
                pass

    async def idle(self) -> None:
        """Returns once no callback is ready, no timer is due and no I/O event is waiting."""
        self._check_installed()
        idler = self._loop.create_future()
        self._idlers.append(idler)
        await idler

    async def advance(self, seconds: float, settle: Callable[[], Awaitable[object]] | None = None) -> None:
        """Moves on by `seconds`, from timer to timer. Awaits `settle`, by default `idle`, first and after each step."""
        if not 0 <= seconds < math.inf:
            raise UsageError(f"Time can advance only by a finite number of seconds, 0 or more, not {seconds!r}")
        self._check_installed()
        if self._advancing:
            raise UsageError("Time is already advancing. Await one advance before starting the next.")
        self._advancing = True
        try:
            await self._step_to(_snap(self._now + seconds), settle or self.idle)
        finally:
            self._advancing = False

    async def _step_to(self, target: float, settle: Callable[[], Awaitable[object]]) -> None:
        # Code that insists on its own sum sets its timer again for a hair past the target. That is still this instant.
        horizon = target + max(1e-9, 8 * math.ulp(target))
        while True:
            await settle()
            self._check_installed()
            when = self._next_timer()
            if when <= self._now:
                await self.idle()
            elif self._now < target:
                self._move_to(min(when, target))
            elif when <= horizon:
                self._move_to(when)
            else:
                return

    def _check_loop(self) -> None:
        loop = self._loop
        if not isinstance(loop, asyncio.BaseEventLoop) or not all(hasattr(loop, name) for name in _INTERNALS):
            raise UsageError(
                f"Virtual time needs asyncio's own event loop, not {type(loop).__module__}.{type(loop).__name__}. "
                "Run this test on the default loop, or use the real clock."
            )
        if any(name in vars(loop) for name in _SHADOWED):
            raise UsageError("This event loop's clock is already taken over. Close the other harness or clock first.")

    def _check_installed(self) -> None:
        if not self._installed:
            raise UsageError("The virtual clock is not installed.")

    def _time(self) -> float:
        return self._now

    def _call_at(self, when: float, *args: Any, **options: Any) -> asyncio.TimerHandle:
        snapped = _snap(when)
        return self._real_call_at(snapped if min(when, snapped) > self._now else when, *args, **options)

    def _call_later(self, delay: float, *args: Any, **options: Any) -> asyncio.TimerHandle:
        when = self._now + delay
        if delay > 0 and when == self._now:
            when = math.nextafter(when, math.inf)
        return self._call_at(when, *args, **options)

    def _move_to(self, when: float) -> None:
        self._now = when
        self._loop._clock_resolution = math.ulp(when)  # The loop fires what is strictly before now plus this.

    def _shift_timers(self, seconds: float) -> None:
        for timer in self._loop._scheduled:
            timer._when += seconds

    def _next_timer(self) -> float:
        timers = self._loop._scheduled
        return float(timers[0].when()) if timers else math.inf

    def _wake_idler(self) -> bool:
        """Wakes only one, since what it does next may end the idleness that the others wait for."""
        while self._idlers:
            idler = self._idlers.popleft()
            if not idler.done():
                idler.set_result(None)
                return True
        return False

    def _select(self, timeout: float | None) -> list[Any]:
        events = self._real_select(0)
        if timeout == 0 or events or self._loop._ready or self._wake_idler():
            return events
        if not self.autojump or self._advancing:
            return self._real_select(None)
        if self.threads_busy():
            return self._real_select(_BUSY_RECHECK)
        if (when := self._next_timer()) == math.inf:
            waiting = sorted(repr(task.get_coro()) for task in asyncio.all_tasks(self._loop))
            raise Deadlock("Every task is waiting, and no timer is set:\n  " + "\n  ".join(waiting))
        self._move_to(when)
        return events

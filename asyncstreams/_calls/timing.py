"""The two clocks that runners share: how long they may hold the event loop, and when a call times out."""

import asyncio
import math
from collections.abc import Callable
from typing import Final

_SLICE = 0.01
_MAX_OVERRUN: Final = 0.05


class TimeSlices:
    """A new slice begins only once the loop has had a turn, so steps that never suspend cannot starve heartbeats."""

    def __init__(self, loop: asyncio.AbstractEventLoop, stopwatch: Callable[[], float]) -> None:
        self.end = -math.inf
        self.turns = LoopTurns(loop)
        self._loop = loop
        self._stopwatch = stopwatch
        self._now = 0.0
        self._loop_has_turned = True

    def is_open(self) -> bool:
        self._now = self._stopwatch()
        if self._now <= self.end:
            return True
        if not self._loop_has_turned:
            return False
        self.end = self._now + _SLICE
        self._loop_has_turned = False
        self._loop.call_soon(self._note_turn)
        return True

    def allows_overrun(self) -> bool:
        """Each runner may begin one job after the slice has ended, so that calls which end in a wave all go on."""
        return self._now < self.end + _MAX_OVERRUN

    def _note_turn(self) -> None:
        self._loop_has_turned = True


class LoopTurns:
    """Tells whether a coroutine has been suspended: if so, `count` has changed since `mark` returned it."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.count = 0
        self._loop = loop
        self._is_marked = False

    def mark(self) -> int:
        if not self._is_marked:
            self._is_marked = True
            self._loop.call_soon(self._note_turn)
        return self.count

    def _note_turn(self) -> None:
        self._is_marked = False
        self.count += 1


class Deadlines:
    """One timer serves every timeout. It is set for the earliest, when `expire(now)` says which is next."""

    def __init__(self, loop: asyncio.AbstractEventLoop, expire: Callable[[float], float]) -> None:
        self._loop = loop
        self._expire = expire
        self._next = math.inf
        self._timer: asyncio.TimerHandle | None = None

    def watch(self, deadline: float) -> None:
        if deadline < self._next:
            self.close()
            self._next = deadline
            self._timer = self._loop.call_at(deadline, self._ring)

    def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()

    def _ring(self) -> None:
        now = max(self._loop.time(), self._next)
        self._next = math.inf
        self.watch(self._expire(now))

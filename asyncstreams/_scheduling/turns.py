"""Dispatchers take turns on the loop, within the same slice of time as the runners.

Plain steps run inside a dispatcher, so each turn gets a context of its own, and ends when a step changes it.
"""

from collections import deque
from contextvars import Context
from typing import Protocol

from asyncstreams._scheduling.slots import Slots
from asyncstreams._scope import SCOPE, Scope


class Taker(Protocol):
    queued: bool

    def pump(self, scope: Scope, context: Context, pristine: Context) -> None: ...


class Turns:
    def __init__(self, slots: Slots) -> None:
        self.scope = Scope(slots.surroundings)
        self._slots = slots
        self._waiting: deque[Taker] = deque()
        self._scheduled = False
        self._pristine = slots.context.copy()
        self._pristine.run(SCOPE.set, self.scope)

    def request(self, taker: Taker) -> None:
        if not taker.queued:
            taker.queued = True
            self._waiting.append(taker)
        if not self._scheduled:
            self._scheduled = True
            self._slots.loop.call_soon(self._run)

    def close(self) -> None:
        self._waiting.clear()

    def _run(self) -> None:
        slots = self._slots
        slots.renew()
        try:
            while self._waiting and slots.stopwatch() <= slots.slice_end:
                taker = self._waiting.popleft()
                taker.queued = False
                context = self._pristine.copy()
                context.run(taker.pump, self.scope, context, self._pristine)
        except BaseException as error:  # Nothing is awaited here, so it came from user code. It must not end the turns.
            slots.fail(error)
        self.scope.job = None
        self._scheduled = bool(self._waiting)
        if self._scheduled:
            slots.loop.call_soon(self._run)
        slots.renew()
        slots.wake()

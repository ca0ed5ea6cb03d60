"""How much of their memory the tasks may fill with outputs and changed state between two commits.

Under a quota, a full outbox takes minutes to send. Nothing is committed meanwhile, and a transaction times out before
it ends. A broker tells of its quota only once it is exceeded, so the room starts small, and grows by what is taken.
"""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from asyncstreams._broker.protocol import Broker
from asyncstreams._config.settings import Settings
from asyncstreams._core.outbox import Outbox

_FIRST_FRACTION = 1 / 32
_LEAST_BYTES = 4096
_SEND_WITHIN = 2.0  # Seconds.


class Pace:
    def __init__(self, broker: Broker, settings: Settings) -> None:
        self._total = max(1, settings.buffer_bytes // 2)  # What all outboxes may hold.
        self._state_weight = self._total / settings.cache_bytes  # A full cache counts as much.
        self._broker = broker
        self._fraction = _FIRST_FRACTION

    def allow(self, share: int) -> int:
        return max(min(share, _LEAST_BYTES), int(share * self._fraction))

    @contextmanager
    def sending(self, outbox: Outbox, share: int, state: int = 0, *, cramped: bool = False) -> Iterator[None]:
        """Times the send of what was taken from the outbox, and of `state` bytes from a cache that may be `cramped`."""
        now = asyncio.get_running_loop().time
        began = now()
        size = outbox.sending + state * self._state_weight
        try:
            yield
        finally:
            seconds = now() - began
            throttled = any(holdup.kind == "quota" for holdup in self._broker.holdups())
            if throttled and seconds > _SEND_WITHIN:
                fitting = max(_LEAST_BYTES, size * _SEND_WITHIN / seconds)
                self._fraction = min(self._fraction, fitting / share)
            elif (outbox.full or cramped) and not throttled:
                self._fraction = min(1, self._fraction + size / self._total)

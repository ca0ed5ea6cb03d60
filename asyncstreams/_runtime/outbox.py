"""The outputs of finished records, on their way to one producer, and the pace of their commits."""

import asyncio
import math
from collections import defaultdict
from collections.abc import Callable

from asyncstreams._broker.protocol import Outgoing, Partition


class Outbox:
    """Tasks append to `queues`, add to `size`, and call `alert` when that is above `mark`."""

    def __init__(self, send_at: int, wake: Callable[[], None], hold: Callable[[bool], None]) -> None:
        self.queues: defaultdict[Partition, list[Outgoing]] = defaultdict(list)
        self.size = 0  # The bytes in `queues`.
        self.sending = 0  # The bytes that the broker has not acknowledged yet.
        self.limit = 1 << 20
        self.full = False
        self.mark = self._send_at = send_at
        self._wake = wake
        self._hold = hold

    def alert(self) -> None:
        self.mark = self.limit - self.sending
        self._wake()
        if self.size > self.mark and not self.full:
            self.full = True
            self._hold(True)

    def take(self) -> dict[Partition, list[Outgoing]]:
        batches, self.queues = self.queues, defaultdict(list)
        self.sending, self.size = self.size, 0
        self.mark = min(self._send_at, self.limit - self.sending)
        return batches

    def acknowledged(self) -> None:
        self.sending = 0
        if self.full and self.size <= self.limit:
            self.full = False
            self._hold(False)


class CommitTimer:
    """Says when to commit: an interval after the last time, and only if something has changed."""

    def __init__(self, interval: float) -> None:
        self.due = False
        self.signal = asyncio.Event()
        self._interval = interval
        self._loop = asyncio.get_running_loop()
        self._last = -math.inf
        self._timer: asyncio.TimerHandle | None = None
        self._requests: list[asyncio.Future[None]] = []
        self._serving: list[asyncio.Future[None]] = []

    def changed(self) -> None:
        if self._timer is None and not self.due:
            self._timer = self._loop.call_at(max(self._loop.time(), self._last + self._interval), self.hurry)

    def hurry(self) -> None:
        self.due = True
        self.signal.set()

    async def commit_now(self) -> None:
        """Returns when a commit that begins after this call has ended, well or not."""
        self._requests.append(request := self._loop.create_future())
        self.hurry()
        await request

    def begin(self) -> None:
        if self._timer:
            self._timer.cancel()
        self.due, self._timer, self._last = False, None, self._loop.time()
        self._serving += self._requests
        self._requests = []

    def end(self) -> None:
        for request in self._serving:
            if not request.done():
                request.set_result(None)
        self._serving = []

    def close(self) -> None:
        self.begin()
        self.end()

"""Token buckets: one worker's part of a `Limit`.

Two kinds of caller share a bucket's one line, so that neither starves the other. A handler in `take` is handed its
tokens when its turn comes. A step's gate is only told, since a call must take its token together with its slot.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Hashable

_ROUNDING = 1e-6
_MOMENT = 0.001


class Bucket:
    """Fills at `capacity / per` a second up to `capacity`. A debt makes `level` negative."""

    def __init__(self, level: float, now: float) -> None:
        self.level = level
        self.at = now
        self.paused_until = now
        self.waiters: deque[tuple[float, asyncio.Future[None] | Callable[[], None]]] | None = None
        self.timer: asyncio.TimerHandle | None = None


class Limiter:
    """A full bucket is the same as none, so only keys that were used within `per` have one."""

    def __init__(self, amount: float, per: float, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.amount = self.capacity = amount
        self.per = per
        self.buckets: dict[Hashable, Bucket] = {}
        self.waiting = 0  # Handlers in `take`.
        self.closed = False
        self._sweep: asyncio.TimerHandle | None = None

    def set_share(self, share: float) -> None:
        if self.capacity == self.amount * share:
            return
        buckets = {key: self._bucket(key) for key in self.buckets}
        self.capacity = self.amount * share
        for key, bucket in buckets.items():
            self._serve(key, bucket)

    def available(self, *, in_turn: bool) -> int:
        """How many calls could pass now. None pass the line out of turn."""
        bucket = self._bucket(None)
        if (bucket.waiters and not in_turn) or self._delay(bucket, 1):
            return 0
        return max(1, int(bucket.level))

    def spend(self) -> None:
        """Takes the token of a call that `available` has just allowed."""
        self.buckets[None].level -= 1

    def line_up(self, tell: Callable[[], None]) -> None:
        """Calls `tell` in its turn, once a call could pass."""
        self._join(None, self._bucket(None), 1, tell)

    def take(self, amount: float, key: Hashable) -> asyncio.Future[None] | None:
        """Takes `amount` now, or returns a future that is done once it has been taken."""
        bucket = self._bucket(key)
        if not bucket.waiters and not self._delay(bucket, amount):
            bucket.level -= amount
            return None
        turn: asyncio.Future[None] = self.loop.create_future()
        self.waiting += 1
        turn.add_done_callback(lambda _: self._left(key, bucket, turn))
        self._join(key, bucket, amount, turn)
        return turn

    def refund(self, amount: float, key: Hashable) -> None:
        if key in self.buckets:
            bucket = self._bucket(key)
            bucket.level = min(self.capacity, bucket.level + amount)
            self._serve(key, bucket)

    def pause(self, delay: float, key: Hashable) -> None:
        bucket = self._bucket(key)
        bucket.paused_until = max(bucket.paused_until, bucket.at + delay)

    def close(self) -> None:
        self.closed = True
        for timer in (self._sweep, *[bucket.timer for bucket in self.buckets.values()]):
            if timer:
                timer.cancel()

    def _bucket(self, key: Hashable) -> Bucket:
        now = self.loop.time()
        bucket = self.buckets.get(key)
        if bucket is None:
            bucket = self.buckets[key] = Bucket(self.capacity, now)
            if self._sweep is None:
                self._sweep = self.loop.call_later(max(1, self.per), self._forget_idle)
        bucket.level = min(self.capacity, bucket.level + (now - bucket.at) * self.capacity / self.per)
        bucket.at = now
        return bucket

    def _delay(self, bucket: Bucket, amount: float) -> float:
        missing = min(amount, self.capacity) - bucket.level
        delay = max(bucket.paused_until - bucket.at, missing * self.per / self.capacity)
        return delay if delay > _ROUNDING else 0

    def _join(
        self, key: Hashable, bucket: Bucket, amount: float, turn: asyncio.Future[None] | Callable[[], None]
    ) -> None:
        if bucket.waiters is None:
            bucket.waiters = deque()
        bucket.waiters.append((amount, turn))
        if len(bucket.waiters) == 1:
            self._serve_in(self._delay(bucket, amount), key, bucket)

    def _left(self, key: Hashable, bucket: Bucket, turn: asyncio.Future[None]) -> None:
        self.waiting -= 1
        if turn.cancelled() and bucket.waiters and bucket.waiters[0][1] is turn:
            self._serve(key, bucket)

    def _serve_in(self, delay: float, key: Hashable, bucket: Bucket) -> None:
        if bucket.timer:
            bucket.timer.cancel()
        bucket.timer = self.loop.call_later(max(delay, _MOMENT), self._serve, key, bucket)

    def _serve(self, key: Hashable, bucket: Bucket) -> None:
        if bucket.waiters:
            self._bucket(key)
        while bucket.waiters:
            amount, turn = bucket.waiters[0]
            if isinstance(turn, asyncio.Future) and turn.cancelled():
                bucket.waiters.popleft()
                continue
            if delay := self._delay(bucket, amount):
                self._serve_in(delay, key, bucket)
                return
            bucket.waiters.popleft()
            if not isinstance(turn, asyncio.Future):
                if bucket.waiters:  # The gate's calls get a moment to come for their tokens.
                    self._serve_in(_MOMENT, key, bucket)
                turn()
                return
            bucket.level -= amount
            turn.set_result(None)

    def _forget_idle(self) -> None:
        refilled = [(key, self._bucket(key)) for key in self.buckets]
        self.buckets = {
            key: bucket
            for key, bucket in refilled
            if bucket.waiters or bucket.level < self.capacity or bucket.paused_until > bucket.at
        }
        self._sweep = self.loop.call_later(max(1, self.per), self._forget_idle) if self.buckets else None

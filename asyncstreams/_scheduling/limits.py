"""Token buckets: one worker's part of a `Limit`."""

import asyncio
from collections import deque
from collections.abc import Callable, Hashable

_ROUNDING = 1e-6


class Bucket:
    """Fills at `capacity / per` a second up to `capacity`. A debt makes `level` negative."""

    __slots__ = ("at", "level", "paused_until", "timer", "waiters")

    def __init__(self, level: float, now: float) -> None:
        self.level = level
        self.at = now
        self.paused_until = now
        self.waiters: deque[tuple[float, asyncio.Future[None]]] | None = None
        self.timer: asyncio.TimerHandle | None = None


class Limiter:
    """A full bucket is the same as none, so only keys that were used within `per` have one."""

    def __init__(self, amount: float, per: float, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.amount = self.capacity = amount
        self.per = per
        self.buckets: dict[Hashable, Bucket] = {}
        self.watchers: list[Callable[[], None]] = []  # Told when the keyless bucket may have more to give.
        self.waiting = 0
        self._sweep: asyncio.TimerHandle | None = None

    def set_share(self, share: float) -> None:
        if self.capacity == self.amount * share:
            return
        buckets = {key: self._bucket(key) for key in self.buckets}
        self.capacity = self.amount * share
        for key, bucket in buckets.items():
            self._serve(key, bucket)

    def available(self) -> float:
        """How many calls of amount 1 could pass now."""
        bucket = self._bucket(None)
        if bucket.waiters or self._delay(bucket, 1):
            return 0
        return max(1, bucket.level)

    def delay(self) -> float:
        """How long until a call of amount 1 can pass."""
        bucket = self._bucket(None)
        return max(self._delay(bucket, 1), self._delay(bucket, bucket.waiters[0][0]) if bucket.waiters else 0)

    def take(self, amount: float, key: Hashable) -> asyncio.Future[None] | None:
        """Takes `amount` now, or returns a future that is done once it has been taken."""
        bucket = self._bucket(key)
        if not bucket.waiters and not self._delay(bucket, amount):
            bucket.level -= amount
            return None
        turn: asyncio.Future[None] = self.loop.create_future()
        if bucket.waiters is None:
            bucket.waiters = deque()
        bucket.waiters.append((amount, turn))
        self.waiting += 1
        turn.add_done_callback(lambda _: self._left(key, bucket, turn))
        if len(bucket.waiters) == 1:
            self._serve(key, bucket)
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
        for timer in (self._sweep, *(bucket.timer for bucket in self.buckets.values())):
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

    def _left(self, key: Hashable, bucket: Bucket, turn: asyncio.Future[None]) -> None:
        self.waiting -= 1
        if turn.cancelled() and bucket.waiters and bucket.waiters[0][1] is turn:
            self._serve(key, bucket)

    def _serve(self, key: Hashable, bucket: Bucket) -> None:
        if bucket.timer:
            bucket.timer.cancel()
            bucket.timer = None
        self._bucket(key)
        while bucket.waiters:
            amount, turn = bucket.waiters[0]
            if not turn.done():
                if delay := self._delay(bucket, amount):
                    bucket.timer = self.loop.call_later(max(delay, 0.001), self._serve, key, bucket)
                    return
                bucket.level -= amount
                turn.set_result(None)
            bucket.waiters.popleft()
        if key is None:
            for watcher in self.watchers:
                watcher()

    def _forget_idle(self) -> None:
        refilled = ((key, self._bucket(key)) for key in self.buckets)
        self.buckets = {
            key: bucket
            for key, bucket in refilled
            if bucket.waiters or bucket.level < self.capacity or bucket.paused_until > bucket.at
        }
        self._sweep = self.loop.call_later(max(1, self.per), self._forget_idle) if self.buckets else None

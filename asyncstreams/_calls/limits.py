"""Token buckets: one worker's part of a `Limit`.

Two kinds of caller share a bucket's one line, so that neither starves the other. A handler in `take` is handed its
tokens when its turn comes. A step's gate is only told, since a call must take its token together with its slot.
Tenants take turns in that line.
"""

import asyncio
import logging
from collections.abc import Callable, Hashable
from typing import Final, TypeAlias

from asyncstreams._core.turns import Turns

log = logging.getLogger("asyncstreams")

_ROUNDING = 1e-6
_MOMENT = 0.001
_FIRST_SWEEP: Final = 1000
_MAX_BUCKETS: Final = 200_000

Waiter: TypeAlias = tuple[float, asyncio.Future[None] | Callable[[], None]]


class Bucket:
    """Fills at `capacity / per` a second up to `capacity`. A debt makes `level` negative."""

    def __init__(self, level: float, now: float) -> None:
        self.level = level
        self.at = now
        self.paused_until = now
        self.waiters: Turns[Waiter] | None = None
        self.cancelled = 0  # How many have left the line since it was last cleared of such.
        self.timer: asyncio.TimerHandle | None = None

    @property
    def waiting(self) -> int:
        return 0 if self.waiters is None else self.waiters.count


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
        self._sweep_at = _FIRST_SWEEP  # With so many buckets, it does not wait for that timer.
        self._has_warned = False

    def set_share(self, share: float) -> None:
        if self.capacity == self.amount * share:
            return
        buckets = {key: self._bucket(key) for key in self.buckets}
        self.capacity = self.amount * share
        for key, bucket in buckets.items():
            self._serve(key, bucket)

    def available(self, key: Hashable, *, in_turn: bool) -> int:
        """How many calls could pass now. None pass the line out of turn."""
        bucket = self._bucket(key)
        if (bucket.waiting and not in_turn) or self._delay(bucket, 1):
            return 0
        return max(1, int(bucket.level))

    def spend(self, key: Hashable) -> None:
        """Takes the token of a call that `available` has just allowed."""
        (self.buckets.get(key) or self._bucket(key)).level -= 1

    def line_up(self, tell: Callable[[], None], key: Hashable, tenant: str | None) -> None:
        """Calls `tell` in its turn, once a call could pass."""
        self._join(key, self._bucket(key), tenant, (1, tell))

    def take(self, amount: float, key: Hashable, tenant: str | None) -> asyncio.Future[None] | None:
        """Takes `amount` now, or returns a future that is done once it has been taken."""
        bucket = self._bucket(key)
        if not bucket.waiting and not self._delay(bucket, amount):
            bucket.level -= amount
            return None
        turn: asyncio.Future[None] = self.loop.create_future()
        self.waiting += 1
        turn.add_done_callback(lambda _: self._left(key, bucket, turn))
        self._join(key, bucket, tenant, (amount, turn))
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
            if len(self.buckets) >= self._sweep_at:
                self._make_room()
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

    def _join(self, key: Hashable, bucket: Bucket, tenant: str | None, waiter: Waiter) -> None:
        if bucket.waiters is None:
            bucket.waiters = Turns()
        bucket.waiters.append(tenant, waiter)
        if bucket.waiting == 1:
            self._serve_in(self._delay(bucket, waiter[0]), key, bucket)

    def _left(self, key: Hashable, bucket: Bucket, turn: asyncio.Future[None]) -> None:
        self.waiting -= 1
        if not turn.cancelled() or bucket.waiters is None or not bucket.waiting:
            return
        was_first = bucket.waiters.first()[1] is turn
        bucket.cancelled += 1
        if bucket.cancelled > bucket.waiting // 2:
            was_first = _has_left(bucket.waiters.first())
            bucket.cancelled = 0
            bucket.waiters.keep(lambda waiter: not _has_left(waiter))
        if was_first:
            self._serve(key, bucket)

    def _serve_in(self, delay: float, key: Hashable, bucket: Bucket) -> None:
        if bucket.timer:
            bucket.timer.cancel()
        bucket.timer = self.loop.call_later(max(delay, _MOMENT), self._serve, key, bucket)

    def _serve(self, key: Hashable, bucket: Bucket) -> None:
        if bucket.waiting:
            self._bucket(key)
        while bucket.waiters is not None and bucket.waiting:
            amount, turn = waiter = bucket.waiters.first()
            if _has_left(waiter):
                bucket.waiters.popleft()
                continue
            if delay := self._delay(bucket, amount):
                self._serve_in(delay, key, bucket)
                return
            bucket.waiters.popleft()
            if not isinstance(turn, asyncio.Future):
                if bucket.waiting:  # The gate's calls get a moment to come for their tokens.
                    self._serve_in(_MOMENT, key, bucket)
                turn()
                return
            bucket.level -= amount
            turn.set_result(None)

    def _make_room(self) -> None:
        """Past a limit, the fullest buckets go too. That lets their keys off the least."""
        self._forget_full()
        if len(self.buckets) >= _MAX_BUCKETS:
            idle = [(key, bucket) for key, bucket in self.buckets.items() if not bucket.waiting]
            idle.sort(key=lambda pair: (max(0.0, pair[1].paused_until - pair[1].at), -pair[1].level))
            for key, _ in idle[: len(self.buckets) - _MAX_BUCKETS * 3 // 4]:
                del self.buckets[key]
            if not self._has_warned:
                self._has_warned = True
                message = "A Limit has over %d keys in use. The fullest buckets are forgotten, and so start full again."
                log.warning(message, _MAX_BUCKETS)
        count = len(self.buckets)
        self._sweep_at = max(_FIRST_SWEEP, min(2 * count, max(_MAX_BUCKETS, count + _MAX_BUCKETS // 4)))

    def _forget_idle(self) -> None:
        self._forget_full()
        self._sweep = self.loop.call_later(max(1, self.per), self._forget_idle) if self.buckets else None

    def _forget_full(self) -> None:
        refilled = [(key, self._bucket(key)) for key in self.buckets]
        self.buckets = {
            key: bucket
            for key, bucket in refilled
            if bucket.waiting or bucket.level < self.capacity or bucket.paused_until > bucket.at
        }


def _has_left(waiter: Waiter) -> bool:
    turn = waiter[1]
    return isinstance(turn, asyncio.Future) and turn.cancelled()

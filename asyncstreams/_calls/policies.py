"""How a step is called and what follows a failure: `Retry`, `Limit`, `Breaker` and the step options."""

from __future__ import annotations

import asyncio
import inspect
import logging
import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, fields
from typing import Any, Literal, TypedDict

from asyncstreams._api.durations import Duration, seconds
from asyncstreams._api.errors import UsageError
from asyncstreams._calls.limits import Limiter
from asyncstreams._calls.scope import SCOPE, slot_lent
from asyncstreams._config.settings import POLICIES, nearest, one_of, positive

log = logging.getLogger("asyncstreams")


class _Default(int):
    """A default that can be told from the same number when it is given."""


_USUAL_DELAY, _USUAL_MAX_DELAY = 0.1, _Default(30)


class Retry:
    """Doubling back-off that keeps key order. `attempts` counts the first, and `None` is endless.

    Unless it is given, `max_delay` is 30 seconds, or `delay` if that is longer.
    """

    def __init__(
        self,
        attempts: int | None = 3,
        delay: Duration = _USUAL_DELAY,
        max_delay: Duration = _USUAL_MAX_DELAY,
        jitter: float = 0.2,
        on: type[BaseException] | tuple[type[BaseException], ...] = Exception,
        within: Duration | None = None,
    ) -> None:
        self._attempts = None if attempts is None else positive(attempts, "Retry's attempts")
        self._delay = seconds(delay, "Retry's delay", zero=True)
        if isinstance(max_delay, _Default):
            max_delay = max(max_delay, self._delay)
        self._max_delay = seconds(max_delay, "Retry's max_delay", zero=True)
        if self._max_delay < self._delay and delay != _USUAL_DELAY:
            message = "Retry's delay of %g s is cut to its max_delay of %g s. Raise max_delay, or lower delay."
            log.warning(message, self._delay, self._max_delay)
        self._within = None if within is None else seconds(within, "Retry's within")
        if not isinstance(jitter, int | float) or isinstance(jitter, bool) or not 0 <= jitter <= 1:
            raise UsageError(f"Retry's jitter must be between 0 and 1, not {jitter!r}")
        self._jitter = jitter
        kinds = on if isinstance(on, tuple) else (on,)
        if not kinds or not all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in kinds):
            raise UsageError(f"Retry's on must be an exception class or a tuple of them, not {on!r}")
        self._on = on


class Limit:
    """A token bucket that holds `amount` and refills in `per` seconds, for the whole app or for each worker.

    As a step's `rate`, `key(value)` gives each key its own bucket.
    """

    def __init__(
        self,
        amount: float,
        per: Duration = 1,
        scope: Literal["app", "worker"] = "app",
        key: Callable[[Any], Hashable] | None = None,
    ) -> None:
        if key is not None and (not callable(key) or inspect.iscoroutinefunction(key)):
            raise UsageError(f"Limit's key must be a plain function of the value, not {key!r}")
        self._key = key
        self._amount = _amount(amount, "Limit's amount")
        if not amount:
            raise UsageError("Limit's amount must be above 0")
        self._per = seconds(per, "Limit's per")
        self._scope: str = one_of("app", "worker")(scope, "Limit's scope")
        self._latest: Limiter | None = None  # What code outside any handler gets.
        self._unclaimed = False

    async def take(self, amount: float = 1, key: Hashable = None) -> None:
        """Waits until `amount` is free for `key`. The step's timeout does not run meanwhile."""
        amount = _amount(amount, "The amount taken")
        if (loop := self._loop()) is not asyncio.get_running_loop():
            await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(self.take(amount, key), loop))
            return
        scope = SCOPE.get()
        tenant = scope.job.tenant_name if scope and scope.job else None
        limiter = self._limiter()
        turn = limiter.take(amount, key, tenant)
        if scope:
            is_own_line = key is not None or tenant is not None
            scope.note_take(turn is not None and is_own_line and limiter.buckets[key].waiting > 1)
        if turn is not None:
            with slot_lent():
                await turn

    def refund(self, amount: float, key: Hashable = None) -> None:
        """Gives back what was taken and not used."""
        self._tell(Limiter.refund, _amount(amount, "The amount refunded"), key)

    def pause(self, delay: Duration, key: Hashable = None) -> None:
        """Lets nothing pass for `delay`, as a service asks with Retry-After."""
        self._tell(Limiter.pause, seconds(delay, "The pause", zero=True), key)

    def _tell(self, change: Callable[[Limiter, float, Hashable], None], number: float, key: Hashable) -> None:
        hash(key)  # A key that cannot be one fails its caller, in whichever thread that is.
        if (loop := self._loop()) is asyncio._get_running_loop():
            change(self._limiter(), number, key)
        else:
            loop.call_soon_threadsafe(self._tell, change, number, key)

    def _loop(self) -> asyncio.AbstractEventLoop:
        """The loop that owns the buckets. Other threads go through it."""
        if (scope := SCOPE.get()) is not None:
            return scope.shared.loop
        if self._latest and not self._latest.closed and self._latest.loop.is_running():
            return self._latest.loop
        if (loop := asyncio._get_running_loop()) is None:
            raise UsageError("A Limit needs the event loop. In a step with run_in='process', use rate= instead.")
        return loop

    def _limiter(self) -> Limiter:
        if (scope := SCOPE.get()) is not None:
            return scope.shared.limiter(self, scope.job.task.stage if scope.job else None)
        loop = asyncio.get_running_loop()
        if self._latest is None or self._latest.closed or self._latest.loop is not loop:
            self._latest, self._unclaimed = Limiter(self._amount, self._per, loop), True
        return self._latest

    def _claim(self, loop: asyncio.AbstractEventLoop) -> Limiter:
        """A worker's buckets. They carry on from what was taken or paused before a handler first used them."""
        if self._latest is None or not self._unclaimed or self._latest.loop is not loop:
            self._latest = Limiter(self._amount, self._per, loop)
        self._unclaimed = False
        return self._latest

    def __reduce__(self) -> tuple[Any, ...]:
        return Limit, (self._amount, self._per, self._scope)


def _amount(amount: object, what: str) -> float:
    if isinstance(amount, bool) or not isinstance(amount, int | float) or not 0 <= amount < math.inf:
        raise UsageError(f"{what} must be a number that is not negative, not {amount!r}")
    return amount


class Breaker:
    """After `failures` in a row, calls wait until a probe succeeds. `key(value)` gives one breaker per tenant."""

    def __init__(
        self, failures: int = 20, reset_after: Duration = 5, key: Callable[[Any], Hashable] | None = None
    ) -> None:
        self._failures = positive(failures, "Breaker's failures")
        self._reset_after = seconds(reset_after, "Breaker's reset_after")
        if key is not None and not callable(key):
            raise UsageError(f"Breaker's key must be a function of the value, not {key!r}")
        self._key = key


class StepOptions(TypedDict, total=False):
    name: str
    timeout: Duration | None
    retry: Retry | None
    on_error: Literal["stop", "dead_letter", "skip"] | None
    rate: Limit | None
    concurrency: int | Literal["auto"] | None
    breaker: Breaker | None
    run_in: Literal["thread", "process"] | None
    checkpoint: bool


@dataclass(frozen=True)
class Policy:
    """A step's options, checked."""

    timeout: float | None = None
    retry: Retry | None = None
    on_error: str | None = None
    rate: Limit | None = None
    concurrency: int | Literal["auto"] | None = None
    breaker: Breaker | None = None
    run_in: str | None = None
    checkpoint: bool = False

    @classmethod
    def of(cls, step: str, options: Mapping[str, Any]) -> Policy:
        given = {option: value for option, value in options.items() if option != "name"}
        known = [option.name for option in fields(cls)]
        for option, value in given.items():
            what = f"{option} of step {step}"
            if option not in known:
                raise UsageError(f"Step {step} has no option {option}.{nearest(option, ['name', *known])}")
            if value is None:
                continue
            if kind := {"retry": Retry, "rate": Limit, "breaker": Breaker}.get(option):
                if not isinstance(value, kind):
                    raise UsageError(f"{what} must be a {kind.__name__}(...), not {value!r}")
            elif option == "checkpoint":
                if not isinstance(value, bool):
                    raise UsageError(f"{what} must be True or False, not {value!r}")
            elif option == "timeout":
                given[option] = seconds(value, what)
            elif option == "concurrency":
                given[option] = value if value == "auto" else positive(value, f"{what}, unless it is 'auto',")
            else:
                given[option] = one_of(*(POLICIES if option == "on_error" else ("thread", "process")))(value, what)
        return cls(**given)

    @property
    def gated(self) -> bool:
        return bool(self.rate or self.concurrency or self.breaker)

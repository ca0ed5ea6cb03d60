"""Everything outside the process that a worker depends on, so that tests and the simulation can replace it."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from random import Random
from typing import Any, Protocol, TypeVar

from asyncstreams._broker.protocol import Broker
from asyncstreams._config.settings import Settings

T = TypeVar("T")


class Offload(Protocol):
    """Runs blocking calls off the loop, one at a time and in the order given."""

    def __call__(self, function: Callable[..., T], /, *arguments: Any) -> Awaitable[T]: ...


def wall() -> int:
    return time.time_ns() // 1_000_000


@dataclass
class Environment:
    broker: Callable[[Settings], Broker]
    wall: Callable[[], int] = wall  # Epoch milliseconds.
    stopwatch: Callable[[], float] = time.perf_counter  # Measures how long the loop has been held.
    random: Random = field(default_factory=Random)
    offload: Offload | None = None  # Runs disk work. A thread of the worker's own by default.
    linger: float = 0.003  # How long outputs wait for others to share their request.
    pace: float = 0  # The least time between periodic chores, so that a long virtual wait takes few steps.
    fakes: Mapping[Any, Any] = field(default_factory=dict)  # Values to use in place of resources.
    as_json: bool = False  # Whether sources and sinks hold JSON, whatever their codecs.
    outside: set[asyncio.Future[Any]] = field(default_factory=set)  # Calls that are running in threads or processes.

    async def rest(self, seconds: float) -> None:
        await asyncio.sleep(max(seconds, self.pace))

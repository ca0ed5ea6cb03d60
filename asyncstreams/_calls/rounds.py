"""How `concurrency="auto"` measures a service.

Calls in flight, divided by the time that they take for each success, is goodput. A round samples calls by their
start, since the first to end are the quick ones.
"""

import math
from collections.abc import Hashable
from statistics import fmean, median
from typing import NamedTuple

FEW = 16  # The fewest calls that say anything.
_TAIL = 0.05  # A round does not wait for this share of its calls, and counts them as no slower than the rest.
_SIGNIFICANT = 2.2  # Standard errors.
_SUSPECT = 1.3  # Enough where there was no failure before.
_SLOW = 3  # Times the usual latency.


class Reading(NamedTuple):
    load: float
    latency: float  # Infinite if the round did not see enough calls end to tell.
    goodput: float
    samples: int
    failures: int
    noise: float  # The variance that one sample adds to the logarithm of goodput.

    @property
    def failing(self) -> float:
        return self.failures / self.samples

    def fails_less_than(self, other: "Reading | Round") -> bool:
        """Whether the difference is more than chance."""
        both = (self.failures + other.failures) / (self.samples + other.samples)
        error = math.sqrt(both * (1 - both) * (1 / self.samples + 1 / other.samples))
        return other.failures / other.samples - self.failing > (_SIGNIFICANT if self.failures else _SUSPECT) * error


class Round:
    """The calls that are sampled at one limit."""

    def __init__(self, size: int, skip: int) -> None:
        self.samples = self.failures = 0
        self._size = size
        self._skip = skip  # The calls that fill a raised limit start before the service feels it.
        self._load = 0
        self._running: dict[Hashable, tuple[float, int]] = {}
        self._latencies: list[float] = []

    def start(self, call: Hashable, now: float, load: int) -> None:
        if self._skip:
            self._skip -= 1
        elif self.samples < self._size:
            self._running[call] = now, load
            self.samples += 1
            self._load += load

    def end(self, call: Hashable, now: float, ok: bool | None, last: Reading | None) -> Reading | None:
        """Returns the reading, if this call ends the round."""
        if call not in self._running:
            return None
        started, load = self._running.pop(call)
        if ok is None:
            self.samples -= 1
            self._load -= load
            return None
        if ok:
            self._latencies.append(now - started)
        else:
            self.failures += 1
        complete = self.samples == self._size and len(self._running) <= _TAIL * self._size
        if complete:
            return self._read(now)
        return self._read(now)._replace(latency=math.inf) if last and self._plainly_worse_than(last) else None

    def _plainly_worse_than(self, last: Reading) -> bool:
        """Such a round ends early, since each further sample would be another failed or crawling call."""
        if len(self._latencies) == FEW and median(self._latencies) > 2 * last.latency:
            return True
        return (
            self.failures >= FEW // 2 and last.fails_less_than(self) and self.failures > 2 * last.failing * self.samples
        )

    def _read(self, now: float) -> Reading:
        load = self._load / self.samples
        if not self._latencies:
            return Reading(load, math.inf, 0, self.samples, self.failures, 0)
        times = sorted([*self._latencies, *(now - started for started, _ in self._running.values())])
        cap = times[int(len(times) * (1 - _TAIL))]
        times = [max(min(time, cap), 1e-4) for time in times]
        mean, succeeding = fmean(times), len(times) / self.samples
        noise = fmean((time / mean - 1) ** 2 for time in times) + 1 / succeeding - 1
        return Reading(load, mean, load * succeeding / mean, self.samples, self.failures, noise)


class Slump:
    """Notices when most calls are slow, and for longer than one stall would explain."""

    def __init__(self) -> None:
        self._slow: list[float] = []
        self._lead = 0  # Of slow calls over the others, since the first.
        self._since = 0.0

    def depth(self, started: float, now: float, usual: float) -> float | None:
        """How many times slower than usual the service is, once that is plain."""
        if now - started <= _SLOW * usual:
            self._lead = max(0, self._lead - 2)
            return None
        if not self._lead:
            self._slow, self._since = [], now
        self._lead += 1
        self._slow.append(now - started)
        return median(self._slow) / usual if started >= self._since and self._lead >= FEW else None

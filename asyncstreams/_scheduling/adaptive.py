"""`concurrency="auto"`: a hill climb on goodput.

Calls in flight divided by their latency is throughput. Each round measures that at one limit, and compares it
with the round before. While more calls in flight buy more successes the limit goes up, and when they only buy
latency or errors it goes down. It never rests, so it follows a service that changes, and it needs no unloaded
latency as a baseline, which a busy app never gets to see.
"""

import math
from statistics import median

_FIRST_LIMIT = 8
_SAMPLES = 24  # The fewest in a round.
_STEP = 1.2
_WORTHWHILE = 0.15  # The least gain in goodput, as a share of the rise in the limit, that keeps it rising.


class AdaptiveLimit:
    def __init__(self, most: int) -> None:
        self.limit = min(_FIRST_LIMIT, most)
        self.saturated = False  # Set when a call has to wait. A round in which none did says nothing of the limit.
        self._most = most
        self._doubling = True
        self._began = -math.inf
        self._latencies: list[float] = []
        self._failures = 0
        self._last: tuple[int, float, float] | None = None  # Limit, goodput, share of failures.

    def observe(self, started: float, now: float, ok: bool) -> None:
        if started < self._began:
            return
        if ok:
            self._latencies.append(now - started)
        else:
            self._failures += 1
        if len(self._latencies) + self._failures >= max(_SAMPLES, self.limit):
            self._end_round()
            self._began, self._latencies, self._failures, self.saturated = now, [], 0, False

    def _end_round(self) -> None:
        failing = self._failures / (self._failures + len(self._latencies))
        latency = max(median(self._latencies), 1e-4) if self._latencies else math.inf
        goodput = max(self.limit * (1 - failing) / latency, 1e-9)
        last, self._last = self._last, (self.limit, goodput, failing)
        if failing > 0.5 or (last and failing > last[2] + 0.15):
            self._doubling = False
            factor = max(0.5, min(1 - failing, 0.8))
        elif not self.saturated:
            return
        elif last is None or last[0] == self.limit:
            factor = 1 / _STEP if self.limit == self._most else 2 if self._doubling else _STEP
        else:
            gain = math.log(goodput / last[1]) / math.log(self.limit / last[0])
            self._doubling = self._doubling and gain > 0.5
            factor = 2 if self._doubling else _STEP if gain > _WORTHWHILE else 1 / _STEP
        wanted = math.ceil(self.limit * factor) if factor > 1 else math.floor(self.limit * factor)
        self.limit = max(1, min(self._most, wanted))

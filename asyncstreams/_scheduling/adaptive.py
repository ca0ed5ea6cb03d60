"""`concurrency="auto"`: a hill climb on goodput.

Calls in flight, divided by the time that they take for each success, is goodput. Each round measures that at one
limit and compares it with the round before. While more calls in flight buy more successes the limit goes up, and
when they buy only latency or errors it goes down. It never rests, so it follows a service that changes. It needs no
unloaded latency as a baseline, which a busy app never gets to see, and errors that do not depend on the load cancel
out.

Four things need care:

- A round samples calls by their start, since the first to end are the quick ones.
- The noisier the service, the longer the steps and the rounds, or the climb would be a random walk.
- A service that refuses calls above its capacity has a cliff and no hill, and each step over it fails calls. Once
  failures have shown where it is, the limit closes in on it by halves, and then looks over it only now and again.
- A service that slumps would make rounds last minutes, just when the limit is far too high. That cuts it at once.
"""

import math
from collections import deque
from collections.abc import Hashable
from statistics import fmean, median
from typing import NamedTuple

_FIRST_LIMIT = 8
_SAMPLES = (32, 1000)  # The fewest and the most that noise can ask of a round.
_TAIL = 0.05  # A round does not wait for this share of its calls, and counts them as no slower than the rest.
_STEPS = (1.15, 1.45)  # For a steady service, and for the noisiest.
_OUTAGE = 0.8  # With this share of failures, nothing can be measured.
_LONG_RUN = 6
_FEW = 16
_PATIENCE = 4  # Rounds at the edge of a cliff between looks over it.
# A gain is the relative rise in goodput over the relative rise in the limit.
_PRECISION = 0.17
_WORTHWHILE = 0.08
_STEEP = 0.6


class _Reading(NamedTuple):
    load: float
    latency: float
    goodput: float
    samples: int
    failures: int
    noise: float  # The variance that one sample adds to the logarithm of goodput.

    @property
    def failing(self) -> float:
        return self.failures / self.samples

    def fails_less_than(self, failures: int, samples: int) -> bool:
        """Whether the difference is more than chance."""
        both = (self.failures + failures) / (self.samples + samples)
        error = math.sqrt(both * (1 - both) / min(self.samples, samples) * (1 if self.failures == 0 else 2))
        return failures / samples - self.failing > (2.5 if self.failures else 1) * error


class _Round:
    def __init__(self, size: int, skip: int) -> None:
        self.size = size
        self.skip = skip  # The calls that fill a raised limit start before the service feels it.
        self.running: dict[Hashable, float] = {}
        self.loads: list[int] = []
        self.latencies: list[float] = []
        self.failures = 0

    @property
    def ended(self) -> int:
        return len(self.latencies) + self.failures

    @property
    def complete(self) -> bool:
        return len(self.loads) >= self.size and len(self.running) <= _TAIL * self.size and self.ended > 0

    def read(self, now: float) -> _Reading:
        load, samples = fmean(self.loads), len(self.loads)
        if not self.latencies:
            return _Reading(load, math.inf, 0, samples, self.failures, 0)
        times = sorted([*self.latencies, *(now - started for started in self.running.values())])
        cap = times[int(len(times) * (1 - _TAIL))]
        times = [max(min(time, cap), 1e-4) for time in times]
        mean, succeeding = fmean(times), len(times) / samples
        noise = fmean((time / mean - 1) ** 2 for time in times) + 1 / succeeding - 1
        return _Reading(load, mean, load * succeeding / mean, samples, self.failures, noise)


class _Slump:
    """Notices when most calls are slow, and for longer than one stall would explain."""

    def __init__(self) -> None:
        self._slow: list[float] = []
        self._lead = 0  # Of slow calls over others, since the first.
        self._since = 0.0

    def depth(self, started: float, now: float, usual: float) -> float | None:
        """How many times slower than usual the service is, once that is plain."""
        if now - started <= 3 * usual:
            self._lead = max(0, self._lead - 2)
            return None
        if not self._lead:
            self._slow, self._since = [], now
        self._lead += 1
        self._slow.append(now - started)
        return median(self._slow) / usual if started >= self._since and self._lead >= _FEW else None


class AdaptiveLimit:
    def __init__(self, most: int) -> None:
        self.limit = min(_FIRST_LIMIT, most)
        self._most = most
        self._round = _Round(_SAMPLES[0], 0)
        self._last: _Reading | None = None
        self._started: dict[Hashable, float] = {}
        self._slump = _Slump()
        self._recent: deque[_Reading] = deque(maxlen=3)
        self._noise = 0.0
        self._precision = _PRECISION  # Less will do where the hill is steep.
        self._fall = 1.0  # How steeply goodput has lately fallen past its peak. A sharp peak needs short steps.
        self._run = _LONG_RUN  # How many rounds in a row have clearly asked for more, or below zero, for less.
        self._cliff: int | None = None  # The lowest limit known to cause failures.
        self._safe = 0  # The highest known not to, while there is a cliff.
        self._waited = 0
        self._linger = False  # The last step did harm, so the round that takes it back is a long one.

    def start(self, call: Hashable, now: float, load: int) -> None:
        """`load` counts the calls that are running or about to."""
        round = self._round
        self._started[call] = now
        if round.skip:
            round.skip -= 1
        elif len(round.loads) < round.size:
            round.running[call] = now
            round.loads.append(load)

    def end(self, call: Hashable, now: float, ok: bool | None) -> None:
        """`ok` is None for a call that says nothing of the service."""
        round, started = self._round, self._started.pop(call)
        if ok and self._recent and (depth := self._slump.depth(started, now, self._slowest_expected())):
            self._start_over(self.limit / depth**0.75)
            return
        if round.running.pop(call, None) is None:
            return
        if ok is None:
            round.loads.pop()
            return
        if ok:
            round.latencies.append(now - started)
        else:
            round.failures += 1
        if round.complete or self._plainly_worse(round):
            self._recent.append(reading := round.read(now))
            self._move(self._choose(reading))

    def _slowest_expected(self) -> float:
        """By the best of the recent rounds, since the latest may have caught some of the slump."""
        return min(reading.latency * max(1, self.limit / reading.load) ** 4 for reading in self._recent)

    def _start_over(self, limit: float) -> None:
        self._last, self._cliff, self._slump = None, None, _Slump()
        self._run, self._fall, self._precision = -1, 1, 2 * _PRECISION
        self._recent.clear()
        self._move(limit)

    def _plainly_worse(self, round: _Round) -> bool:
        """Such a round ends early, since each further sample would be another failed or crawling call."""
        if self._last and len(round.latencies) == _FEW and median(round.latencies) > 2 * self._last.latency:
            return True
        return round.failures >= _FEW // 2 and self._failures_rose(round.failures, len(round.loads))

    def _failures_rose(self, failures: int, samples: int) -> bool:
        return self._last is not None and self._last.fails_less_than(failures, samples)

    def _choose(self, reading: _Reading) -> float:
        last = self._last
        if reading.failing > _OUTAGE and not (last and last.load < reading.load and last.failing <= _OUTAGE):
            self._last, self._cliff, self._run = reading, None, 0
            return reading.load / 2
        if last and self._failures_rose(reading.failures, reading.samples):
            return self._back_off(last, reading)
        if self._cliff is not None and self.limit < self._cliff:
            self._safe = self.limit
            return self._close_in(self._cliff)
        self._last, over_a_cliff, self._cliff = reading, self._cliff is not None, None
        if self.limit == 1:
            self._run = max(self._run, 0)
        if reading.load < 0.8 * self.limit:  # Something else holds calls back, so the limit was not put to the test.
            return self.limit
        if last is None or over_a_cliff or not last.goodput or abs(math.log(reading.load / last.load)) < 0.02:
            return self.limit * self._stride() ** (-1 if self._run < 0 or self.limit == self._most else 1)
        return self._climb(last, reading)

    def _back_off(self, last: _Reading, reading: _Reading) -> float:
        safe = self._safe if self._cliff else round(last.load)
        self._run = self._waited = 0
        if safe < round(reading.load):
            self._cliff, self._safe = round(reading.load), safe
            return safe
        self._last, self._cliff = reading, None  # The service has changed, and the climb will tell how.
        return reading.load / _STEPS[1]

    def _close_in(self, cliff: int) -> float:
        if cliff > max(self.limit + 1, self.limit * 1.06):
            return (self.limit + cliff) // 2
        self._waited += 1
        return cliff if self._waited > _PATIENCE else self.limit

    def _climb(self, last: _Reading, reading: _Reading) -> float:
        self._noise += (reading.noise - self._noise) / 3
        rise = math.log(reading.load / last.load)
        if rise < 0 and reading.fails_less_than(last.failures, last.samples):
            gain = 0.0 if reading.failures else _STEEP
        else:
            gain = math.log(max(reading.goodput, 1e-9) / last.goodput) / rise
        self._linger = reading.goodput < 0.8 * last.goodput and (rise < 0 or reading.load < 1.8 * last.load)
        self._precision = min(max(_PRECISION, 0.35 * abs(gain - _WORTHWHILE)), 2 * _PRECISION)
        self._fall = min(max(-gain, 0.96 * self._fall, 1), 3)
        if gain > _WORTHWHILE:
            self._run = max(self._run, 0) + 1 if gain > _STEEP and rise > 0 else 0
            return self.limit * self._stride()
        self._run = min(self._run, 0) - 1 if gain < _WORTHWHILE - math.sqrt(self._noise) and rise < 0 else 0
        return min(self.limit / self._stride(), math.sqrt(self.limit * last.load))

    def _stride(self) -> float:
        """Grows with a run, to cross a long way in few rounds."""
        step = min(_STEPS[0] + math.sqrt(self._noise) / 2, _STEPS[1]) ** (1 / self._fall)
        return min(2, max(step, _STEPS[0]) * 1.3 ** max(0, min(abs(self._run), _LONG_RUN) - 3))

    def _move(self, wanted: float) -> None:
        before = self.limit
        self.limit = max(1, min(self._most, math.ceil(wanted) if wanted > before else math.floor(wanted)))
        rise = max(abs(math.log(self.limit / before)), math.log(self._stride()))
        samples = min(2 * self._noise / (rise * self._precision) ** 2, _SAMPLES[1])
        size = max(_SAMPLES[0], self.limit, round(samples)) * (3 if self._linger else 1)
        self._round, self._linger = _Round(size, max(0, self.limit - before)), False

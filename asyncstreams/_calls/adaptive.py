"""`concurrency="auto"`: a hill climb on goodput.

Each round measures goodput at one limit and compares it with the round before. While more calls in flight buy more
successes the limit goes up, and when they buy only latency or errors it goes down. It never rests, so it follows a
service that changes. It needs no unloaded latency as a baseline, which a busy app never gets to see, and errors that
do not depend on the load cancel out.

The bare climb fails on three kinds of service:

- A noisy one makes it a random walk. So the noisier the service, the longer the steps and the rounds, and a
  limit that has tripled to no purpose is halved.
- One that refuses calls above its capacity has a cliff and no hill, and each step over it fails calls. Once failures
  have shown where it is, the limit closes in on it by halves, and then looks over it only now and again.
- One that slumps makes rounds last minutes, just when the limit is far too high. So a slump cuts it at once.

The constants were tuned against the models in tests/flow/services.py.
"""

import math
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass

from asyncstreams._calls.rounds import Reading, Round, Slump

_FIRST_LIMIT = 8
_FEWEST_SAMPLES, _MAX_SAMPLES = 32, 1000
_SHORT_STEP, _LONG_STEP = 1.15, 1.45  # For a steady service, and for the noisiest.
_LONG_RUN = 6  # Rounds in one direction after which the limit doubles or halves.
_OUTAGE = 0.8  # With this share of failures, nothing can be measured.
_PATIENCE = 4  # Rounds at the edge of a cliff between looks over it.

# A gain is the relative rise in goodput over the relative rise in the limit: 1 at best, and 0 on a plateau.
_WORTHWHILE = 0.08
_STEEP = 0.6
_PRECISION = 0.17  # The standard error that it is measured to, where the hill is flat.


@dataclass
class _Cliff:
    safe: int  # The highest limit known to cause no failures.
    edge: int  # The lowest known to cause some.
    waited: int = 0

    def approach(self, safe: int) -> int:
        self.safe = safe
        if self.edge > max(safe + 1, safe * 1.06):
            return (safe + self.edge) // 2
        self.waited += 1
        return self.edge if self.waited > _PATIENCE else safe


class AdaptiveLimit:
    def __init__(self, most: int) -> None:
        self.limit = min(_FIRST_LIMIT, most)
        self._most = most
        self._started: dict[Hashable, float] = {}
        self._round = Round(_FEWEST_SAMPLES, 0)
        self._noise = 0.0
        self._linger = False  # The last step did harm, so the round that takes it back is a long one.
        self._forget(run=_LONG_RUN)

    def start(self, call: Hashable, now: float, load: int) -> None:
        """`load` counts the calls that are running or about to."""
        self._started[call] = now
        self._round.start(call, now, load)

    def end(self, call: Hashable, now: float, ok: bool | None) -> None:
        """`ok` is None for a call that says nothing of the service."""
        started = self._started.pop(call)
        if ok and self._recent and (depth := self._slump.depth(started, now, self._slowest_expected())):
            self._forget(run=-1)
            self._move(self.limit / depth**0.75)
        elif reading := self._round.end(call, now, ok, self._last):
            if reading.latency < math.inf:
                self._recent.append(reading)
            self._move(self._choose(reading))

    def _forget(self, run: int) -> None:
        self._run = run  # How many rounds in a row have clearly asked for more, or below zero, for less.
        self._last: Reading | None = None  # What the next reading is compared with.
        self._recent: deque[Reading] = deque(maxlen=3)
        self._best: Reading | None = None  # The lowest load that no higher one has proved worth leaving.
        self._cliff: _Cliff | None = None
        self._slump = Slump()
        self._fall = 1.0  # How steeply goodput has lately fallen past its peak. A sharp peak needs short steps.
        self._precision = 2 * _PRECISION

    def _slowest_expected(self) -> float:
        """The latency that a raised limit could explain. The latest round may have caught some of a slump."""
        return min(reading.latency * max(1, self.limit / reading.load) ** 4 for reading in self._recent)

    def _choose(self, reading: Reading) -> float:
        last, cliff = self._last, self._cliff
        overshot = last is not None and last.load < reading.load and last.failing <= _OUTAGE
        if reading.failing > _OUTAGE and not overshot:
            self._last, self._cliff, self._run = reading, None, 0
            return reading.load / 2
        if last and last.fails_less_than(reading):
            return self._back_off(cliff.safe if cliff else round(last.load), reading)
        if cliff and self.limit < cliff.edge:
            return cliff.approach(self.limit)
        self._last, self._cliff = reading, None
        if reading.load < 0.8 * self.limit:  # Something else holds calls back, so the limit was not put to the test.
            return self.limit
        if self._has_wandered(reading):
            self._last, self._run = None, -1
            return self.limit / 2
        if last and last.goodput and not cliff and abs(math.log(reading.load / last.load)) > 0.02:
            return self._climb(last, reading)
        down = self.limit == self._most or (self._run < 0 and self.limit > 1)
        return self.limit / self._stride() if down else self.limit * self._stride()

    def _has_wandered(self, reading: Reading) -> bool:
        """On a plateau each step is close to a coin toss, and only a long baseline shows that they gained nothing."""
        best = self._best or reading
        ratio = reading.load / best.load
        if ratio <= 1 or reading.goodput > best.goodput * ratio**_WORTHWHILE:
            self._best = reading
            return False
        return ratio > 3

    def _back_off(self, safe: int, reading: Reading) -> float:
        self._run = 0
        if safe < round(reading.load):
            self._cliff = _Cliff(safe, round(reading.load))
            return safe
        self._last, self._cliff = reading, None  # The service has changed, and the climb will tell how.
        return reading.load / _LONG_STEP

    def _climb(self, last: Reading, reading: Reading) -> float:
        rise = math.log(reading.load / last.load)
        if rise < 0 and reading.fails_less_than(last):
            gain = 0.0 if reading.failures else _STEEP  # On down until the failures end, and then back up.
        else:
            gain = math.log(max(reading.goodput, 1e-9) / last.goodput) / rise
        self._noise += (reading.noise - self._noise) / 3
        self._linger = reading.goodput < 0.8 * last.goodput and reading.load < 1.8 * last.load
        self._precision = _between(_PRECISION, 0.35 * abs(gain - _WORTHWHILE), 2 * _PRECISION)
        self._fall = _between(1, max(-gain, 0.96 * self._fall), 3)
        if gain > _WORTHWHILE:
            self._run = max(self._run, 0) + 1 if rise > 0 and gain > _STEEP else 0
            return self.limit * self._stride()
        self._run = min(self._run, 0) - 1 if rise < 0 and gain < _WORTHWHILE - math.sqrt(self._noise) else 0
        return min(self.limit / self._stride(), math.sqrt(self.limit * last.load))

    def _stride(self) -> float:
        """The factor of the next step. It grows with a run, to cross a long way in few rounds."""
        step = min(_SHORT_STEP + math.sqrt(self._noise) / 2, _LONG_STEP) ** (1 / self._fall)
        return min(2, max(step, _SHORT_STEP) * 1.3 ** _between(0, abs(self._run) - 3, _LONG_RUN - 3))

    def _move(self, wanted: float) -> None:
        before = self.limit
        self.limit = max(1, min(self._most, math.ceil(wanted) if wanted > before else math.floor(wanted)))
        rise = max(abs(math.log(self.limit / before)), math.log(self._stride()))
        samples = _between(_FEWEST_SAMPLES, 2 * self._noise / (rise * self._precision) ** 2, _MAX_SAMPLES)
        size = max(self.limit, round(samples)) * (3 if self._linger else 1)
        self._round, self._linger = Round(size, max(0, self.limit - before)), False


def _between(least: float, value: float, most: float) -> float:
    return min(max(least, value), most)

"""The arithmetic of a measurement. Times are epoch milliseconds, in rising order."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from benchmarks.errors import Failure

LULL_MS = 50


@dataclass(frozen=True)
class Span:
    """The measured part of a run: the records appended after `start`, up to and including `end`."""

    start: float
    end: float
    records: int

    @property
    def rate(self) -> float:
        return 1000 * self.records / (self.end - self.start)


def measured_span(appended: Sequence[int], batch_starts: Sequence[float] = ()) -> Span:
    """Leaves out the first third of a run.

    Outputs come in bursts, and a span that cut through one would count its records without its time, or the reverse.
    So the edges fall on the starts of batches where those are known, and otherwise on the ends of bursts.
    """
    if not appended:
        raise Failure("wrote no output")
    third = appended[0] + (appended[-1] - appended[0]) / 3
    edges = [start for start in batch_starts if start > appended[0]]
    start: float
    if len(edges) >= 2:
        start, end = min(edges[:-1], key=lambda edge: abs(edge - third)), edges[-1]
    else:
        start, end = _whole_bursts(appended[bisect_right(appended, third) - 1 :])
    records = bisect_right(appended, end) - bisect_right(appended, start)
    if not records:
        raise Failure("wrote too little output to time")
    return Span(start, end, records)


def _whole_bursts(appended: Sequence[int]) -> tuple[int, int]:
    """From the first lull to the last, if the output is bursty. A stall or two in a smooth output move no edge."""
    first, last = appended[0], appended[-1]
    lulls = [(before, after) for before, after in pairwise(appended) if after - before >= LULL_MS]
    silent = sum(after - before for before, after in lulls)
    if len(lulls) >= 2 and silent >= (last - first) / 4:
        return lulls[0][0], lulls[-1][0]
    return first, last


def cpu_per_record(samples: Sequence[tuple[float, float]], span: Span) -> float:
    """Microseconds, from samples of (time, CPU seconds so far)."""
    return 1e6 * (_interpolate(samples, span.end) - _interpolate(samples, span.start)) / span.records


def _interpolate(samples: Sequence[tuple[float, float]], time: float) -> float:
    after = bisect_left(samples, time, key=lambda sample: sample[0])
    if after in (0, len(samples)):
        return samples[min(after, len(samples) - 1)][1]
    (time_before, before), (time_after, value) = samples[after - 1 : after + 1]
    return before + (value - before) * (time - time_before) / (time_after - time_before)


def percentile(values: Sequence[float], percent: int) -> float:
    """By nearest rank."""
    return sorted(values)[math.ceil(len(values) * percent / 100) - 1]

"""Tells a figure that leaks from one that only varies.

The first third of a series is warm-up, and the last is compared with the second. Tasks that move in and out change how
often a figure is high or low. A leak lifts both its lows and its highs, so the lesser of those two rises counts.
"""

from statistics import median, quantiles
from typing import NamedTuple

from tests.support.checkers import Broken

FEWEST = 30  # Samples.


class Allowance(NamedTuple):
    """A figure may rise by this amount or by this share, whichever is more."""

    amount: float
    share: float = 0


class Trend(NamedTuple):
    before: float
    after: float
    rise: float
    allowed: float

    @property
    def is_flat(self):
        return self.rise <= self.allowed

    def __str__(self):
        medians = f"median {self.before:.1f}, then {self.after:.1f}"
        return f"{medians}; lows and highs moved by {self.rise:+.2f} or more, and {self.allowed:.2f} is allowed"


def trend(series, allowance):
    """`series` has samples at even intervals."""
    if len(series) < FEWEST:
        raise Broken(f"{len(series)} samples are too few to judge")
    third = len(series) // 3
    before, after = series[-2 * third : -third], series[-third:]
    old, new = quantiles(before, n=10), quantiles(after, n=10)
    rise = min(new[0] - old[0], new[-1] - old[-1])
    return Trend(median(before), median(after), rise, max(allowance.amount, allowance.share * median(before)))

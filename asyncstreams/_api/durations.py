"""Durations and instants as users write them, turned into the numbers that the engine counts in."""

import math
from datetime import UTC, datetime, timedelta
from typing import Final, TypeAlias

from asyncstreams._api.errors import UsageError

Duration: TypeAlias = float | timedelta

# Event time is whole epoch milliseconds. These two lie outside every real timestamp, and within the integers that
# compiled code keeps in a register.
MIN_TIME: Final = -(1 << 62)
MAX_TIME: Final = (1 << 62) - 1

SECONDS_END = 10**10  # Epoch seconds lie below this.

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MILLISECOND = timedelta(milliseconds=1)


def seconds(duration: object, what: str, *, zero: bool = False) -> float:
    """`duration` in seconds. `what` names the argument in the error, and `zero` admits 0."""
    if isinstance(duration, timedelta):
        duration = duration.total_seconds()
    if isinstance(duration, bool) or not isinstance(duration, int | float) or not math.isfinite(duration):
        raise UsageError(f"{what} must be a number of seconds or a timedelta, not {duration!r}")
    if duration < 0 or (duration == 0 and not zero):
        raise UsageError(f"{what} must be {'0 or more' if zero else 'more than 0'} seconds, not {duration!r}")
    return float(duration)


def milliseconds(duration: object, what: str, *, zero: bool = False) -> int:
    whole = round(seconds(duration, what, zero=zero) * 1000)
    if whole == 0 and not zero:
        raise UsageError(f"{what} must be at least a millisecond, not {duration!r}")
    return whole


def epoch_ms(instant: object) -> int:
    if isinstance(instant, datetime):
        if instant.utcoffset() is None:
            raise ValueError(f"the datetime {instant} has no time zone; give it one, such as datetime.UTC")
        return (instant - _EPOCH) // _MILLISECOND
    if isinstance(instant, bool) or not isinstance(instant, int | float):
        raise TypeError(f"a timestamp is a datetime or epoch milliseconds, not {type(instant).__name__}")
    return int(instant)


def looks_like_seconds(timestamp: int) -> bool:
    """As milliseconds it lies in the first months of 1970, and as seconds between 1973 and 2286."""
    return 10**8 <= timestamp < SECONDS_END


def utc(epoch_milliseconds: int) -> datetime:
    return _EPOCH + epoch_milliseconds * _MILLISECOND

"""The loop that puts outgoing records into a batch."""

from collections.abc import Callable, Sequence
from typing import Any, Final

_NO_HEADERS: Final[list[Any]] = []


def pack(append: Callable[..., object], count: int, records: Sequence[Any], start: int, stop: int) -> int:
    """Appends records to a batch that holds `count`, until it is full. Returns how many it holds then."""
    for at in range(start, stop):
        record: tuple[object, object, object, Any] = records[at]
        key, value, timestamp, headers = record
        if append(count, timestamp, key, value, list(headers) if headers else _NO_HEADERS) is None:
            break
        count += 1
    return count

"""What `distinct` stores: a row for each value and each period of event time in which its key has seen it."""

from typing import Final

from asyncstreams._formats import Unreadable, check_version
from asyncstreams._formats.rows import number_at, ordered

VERSION: Final = 1
_HEAD: Final = bytes([VERSION])


def pack_sighting(first: int) -> bytes:
    """The stamp of the first in the period. That of the last follows from the row's due time."""
    return _HEAD + ordered(first)


def unpack_sighting(data: bytes) -> int:
    check_version(data[0] if data else None, VERSION, "A row of distinct")
    if len(data) != 9:
        raise Unreadable("A row of distinct is damaged.")
    return number_at(data, 1)

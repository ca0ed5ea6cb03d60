"""What a join by foreign key stores and sends, besides the pairs of `tables.py`."""

from typing import Final, TypeAlias

import msgspec

from asyncstreams._formats import check_version
from asyncstreams._formats.tables import unreadable

VERSION: Final = 1

TICKET_BYTES: Final = 8
NO_TICKET: Final = b""  # That of a row which refers to nothing.
MAX_KEY_BYTES: Final = 65_000  # A dependant's key goes into a sub, whose length is stored in two bytes.

# Subs.
DEPENDANT: Final = b"d"  # The dependant's key follows.
LEFT: Final = b""
RIGHT: Final = b"r"

# By the id of the update that began it: the last sub that it has answered, and whether a whole round is to follow.
Sweeps: TypeAlias = dict[bytes, tuple[bytes, bool]]

_pack: Final = msgspec.msgpack.Encoder().encode
_unpack_side: Final = msgspec.msgpack.Decoder(tuple[int, bool, bytes, bytes | None, int]).decode
_unpack_referent: Final = msgspec.msgpack.Decoder(tuple[int, bytes | None, Sweeps]).decode


def pack_side(is_left: bool, ticket: bytes, value: bytes | None, timestamp: int) -> bytes:
    """A row of the left table, or the answer to its ticket."""
    return _pack((VERSION, is_left, ticket, value, timestamp))


def unpack_side(data: bytes) -> tuple[bool, bytes, bytes | None, int]:
    try:
        version, is_left, ticket, value, timestamp = _unpack_side(data)
    except msgspec.DecodeError as error:
        raise unreadable("A side of a join", data, error) from None
    if version != VERSION:
        check_version(version, VERSION, "A side of a join")
    return is_left, ticket, value, timestamp


def pack_referent(value: bytes | None, sweeps: Sweeps) -> bytes:
    """A row of the right table, and how far its updates have got through its dependants."""
    return _pack((VERSION, value, sweeps))


def unpack_referent(data: bytes) -> tuple[bytes | None, Sweeps]:
    try:
        version, value, sweeps = _unpack_referent(data)
    except msgspec.DecodeError as error:
        raise unreadable("A join's right-hand row", data, error) from None
    if version != VERSION:
        check_version(version, VERSION, "A join's right-hand row")
    return value, sweeps

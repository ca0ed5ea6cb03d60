"""State as it is stored: rows, their changelog records, and what operators keep in them.

A row belongs to one key of one store, and is told from the key's other rows by its `sub`. It may fall due on a
clock, which is all there is to timers, window ends and expiry.
"""

import struct
import zlib
from collections.abc import Callable
from typing import Final, TypeAlias, TypeVar

import msgspec

from asyncstreams._formats import Unreadable, check_version
from asyncstreams._formats.attempts import Waiting

T = TypeVar("T")

VERSION = 1

NO_CLOCK: Final = 0
EVENT: Final = 1
WALL: Final = 2
PARKED_KEY: Final = 3
PARKED_RECORD: Final = 4
CHECKPOINT: Final = 5
LETTER: Final = 6

BANDS: Final = 1 << 20  # A parked queue that does not rest is due at a time below this: see `band_of`.

# Value, clock, due time.
Row: TypeAlias = tuple[bytes, int, int]

_KEY = struct.Struct(">BH")
_TIMED = struct.Struct(">BBq")
_BARE_KEY = _KEY.pack(VERSION, 0)
_UNTIMED = bytes((VERSION, NO_CLOCK))
_BIAS = 1 << 63
MAX_SUB_BYTES = 1024
OVERHEAD = _KEY.size + _TIMED.size


def encode_key(key: bytes, sub: bytes) -> bytes:
    return _KEY.pack(VERSION, len(sub)) + sub + key if sub else _BARE_KEY + key


def decode_key(data: bytes | None) -> tuple[bytes, bytes]:
    if data is None or len(data) < 3:
        raise Unreadable("A changelog record has no valid key.")
    if data.startswith(_BARE_KEY):
        return data[3:], b""
    version, size = _KEY.unpack_from(data)
    check_version(version, VERSION, "A changelog key")
    if len(data) < 3 + size:
        raise Unreadable("A changelog key is cut short.")
    return data[3 + size :], data[3 : 3 + size]


def encode_row(row: Row) -> bytes:
    value, clock, due = row
    return _TIMED.pack(VERSION, clock, due) + value if clock else _UNTIMED + value


def decode_row(data: bytes) -> Row:
    if data.startswith(_UNTIMED):
        return data[2:], NO_CLOCK, 0
    check_version(data[0] if data else None, VERSION, "A changelog value")
    if len(data) < _TIMED.size:
        raise Unreadable("A changelog value is cut short.")
    _, clock, due = _TIMED.unpack_from(data)
    if clock > LETTER:
        raise Unreadable(f"A changelog value is damaged: there is no clock {clock}.")
    return data[_TIMED.size :], clock, due


def shifted(row: Row | None, shift: int) -> Row | None:
    """The row, due that much later if it goes by event time."""
    return (row[0], EVENT, row[2] + shift) if row is not None and row[1] == EVENT else row


def band_of(tenant: str | None) -> int:
    """The due time, long past, that keeps a tenant's parked queues together on the disk."""
    return 0 if tenant is None else 1 + zlib.crc32(tenant.encode()) % (BANDS - 1)


def ordered(number: int) -> bytes:
    """Eight bytes that sort as the number does."""
    return (number + _BIAS).to_bytes(8)


def number_at(data: bytes, start: int) -> int:
    return int.from_bytes(data[start : start + 8]) - _BIAS


class TimerRow(msgspec.Struct, array_like=True):
    """The sub is the timer's name."""

    due: int
    stamp: int  # Of the record that set it.
    parent: bytes  # That record's id.


class JoinRow(msgspec.Struct, array_like=True):
    """The sub is the side, the timestamp, a count that keeps equal timestamps in order, and the record's id."""

    value: bytes | None
    headers: list[tuple[str, bytes | None]]
    owed: bool  # Whether an unmatched result is still to come.


class ParkedQueue(msgspec.Struct, array_like=True):
    """The sub is empty. The records have subs from `head` up to `tail`."""

    head: int
    tail: int
    size: int
    time: int  # The task's time at the last record.
    # The first release passes over what follows, and leaves it out whenever it changes the queue.
    waiting: Waiting | None = None  # The failed attempts of the first record.
    newest: dict[str, int] | None = None  # The place of the last record of each source that has `supersede`.
    tenant: str | None = None


class ParkedRecord(msgspec.Struct, array_like=True):
    topic: str
    offset: int
    timestamp: int
    value: bytes | None
    headers: list[tuple[str, bytes | None]]
    time: int
    stamp: int


def _unpacker(kind: type[T], what: str) -> Callable[[bytes], T]:
    decode = msgspec.msgpack.Decoder(kind).decode

    def unpack(data: bytes) -> T:
        try:
            return decode(data)
        except (ValueError, msgspec.DecodeError) as error:
            raise Unreadable(f"A stored {what} is damaged ({error}).") from None

    return unpack


pack = msgspec.msgpack.Encoder().encode


def pack_queue(queue: ParkedQueue) -> bytes:
    fields = msgspec.structs.astuple(queue)
    while fields[-1] is None:
        fields = fields[:-1]
    return pack(fields)


unpack_timer = _unpacker(TimerRow, "timer")
unpack_join = _unpacker(JoinRow, "record of a join")
unpack_queue = _unpacker(ParkedQueue, "queue of parked records")
unpack_parked = _unpacker(ParkedRecord, "parked record")

"""The headers of a repartition topic: a stamp on each record, and watermarks between them."""

import struct
from typing import Final, NamedTuple

from asyncstreams._broker.protocol import Incoming
from asyncstreams._formats import Unreadable, check_version

VERSION: Final = 1
RESERVED: Final = "asyncstreams."
STAMP: Final = "asyncstreams.stamp"
WATERMARK: Final = "asyncstreams.watermark"

# Flags of a stamp.
LEADS: Final = 1  # Nothing before this record was unfinished, so its stamp is a watermark too.
REPLAYED: Final = 2  # It comes from a dead letter.

# What a watermark says of its task.
BEHIND: Final = 0
BUSY: Final = 1
IDLE: Final = 2

_STAMP: Final = struct.Struct(">BBqQ16s")
_WATERMARK: Final = struct.Struct(">BBqQq")


class Watermark(NamedTuple):
    origin: int
    time: int
    state: int
    read: int  # The sum of the task's positions in its inputs, and of the `read` of the tasks before it.


def encode_stamp(flags: int, stamp: int, origin: int, record_id: bytes) -> bytes:
    return _STAMP.pack(VERSION, flags, stamp, origin, record_id)


def decode_stamp(data: bytes | None) -> tuple[int, int, int, bytes]:
    """Flags, stamp, origin and id."""
    _, flags, stamp, origin, record_id = _STAMP.unpack(_checked(data, _STAMP, STAMP))
    return flags, stamp, origin, record_id


def encode_watermark(mark: Watermark) -> bytes:
    return _WATERMARK.pack(VERSION, mark.state, mark.time, mark.origin, mark.read)


def decode_watermark(data: bytes | None) -> Watermark:
    _, state, time, origin, read = _WATERMARK.unpack(_checked(data, _WATERMARK, WATERMARK))
    return Watermark(origin, time, state, read)


def _checked(data: bytes | None, layout: struct.Struct, header: str) -> bytes:
    if data and data[0] != VERSION:
        check_version(data[0], VERSION, f"The header {header}")
    if data is None or len(data) != layout.size:
        raise Unreadable(f"The header {header} is damaged.")
    return data


def is_watermark(record: Incoming) -> bool:
    headers = record.headers
    return bool(headers) and headers[-1][0] == WATERMARK

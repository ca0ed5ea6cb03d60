"""What a worker tells the rest of its group about itself. A record's key is the worker's id, and no value a goodbye."""

import zlib
from typing import Any

import msgspec

from asyncstreams._formats import Unreadable, check_version

VERSION = 1
_LARGEST = 16 << 20  # Once inflated.


class Report(msgspec.Struct):
    name: str
    started: int
    status: dict[str, Any]  # The fields of `/status`, less all that comes from records.


def encode(report: Report) -> bytes:
    return bytes([VERSION]) + zlib.compress(msgspec.json.encode(report))


def decode(data: bytes) -> Report:
    check_version(data[0] if data else None, VERSION, "A worker's report")
    try:
        return msgspec.json.decode(zlib.decompressobj().decompress(data[1:], _LARGEST), type=Report)
    except (zlib.error, ValueError, msgspec.DecodeError) as error:
        raise Unreadable(f"A worker's report is damaged: {error}") from None

"""Checkpoints as rows. The key says whose they are, and the sub which one it is."""

import struct
import zlib
from hashlib import blake2b
from typing import Final

from asyncstreams._formats import Unreadable, check_version

VERSION: Final = 1
LETTER_SUB: Final = b"letter"  # Of the row that says that the record became a dead letter.
GIVEN: Final = "given"  # The name of the row that tells which value a step's own result came of.

_RECORD_KEY: Final = struct.Struct(">BIq16s")
_NONE: Final = bytes((VERSION, 0))
_SOME: Final = bytes((VERSION, 1))
OVERHEAD: Final = _RECORD_KEY.size + 16 + len(_SOME)


def record_key(topic: str, offset: int, record_id: bytes) -> bytes:
    """The id alone would not do: behind a `key_by`, two branches of one record can share it."""
    return _RECORD_KEY.pack(VERSION, zlib.crc32(topic.encode()), offset, record_id)


def key_range(topic: str) -> tuple[bytes, bytes]:
    """The keys of a topic's records lie between these, in the order of their offsets."""
    return record_key(topic, 0, b""), record_key(topic, -1, b"")


def offset_of(key: bytes) -> int:
    offset: int = _RECORD_KEY.unpack(key)[2]
    return offset


def timer_key(row_id: bytes) -> bytes:
    return _RECORD_KEY.pack(VERSION, 0, -1, row_id)


def sub(step: str, name: str, count: int, item: bytes) -> bytes:
    """`item` tells the item from the others under its key. `count` is how often the name was used before."""
    text = name.encode(errors="surrogatepass")
    return blake2b(b"%s %d %d %s%s" % (step.encode(), count, len(text), text, item), digest_size=16).digest()


def nested(outer: str, count: int, name: str) -> str:
    """The name of a checkpoint inside another. Skipping the outer one must not change the counts of those after it."""
    return f"{outer}\0{count}\0{name}"


def encode_result(data: bytes | None) -> bytes:
    return _NONE if data is None else _SOME + data


def decode_result(value: bytes) -> bytes | None:
    if value.startswith(_SOME):
        return value[2:]
    check_version(value[0] if value else None, VERSION, "A checkpoint")
    if value != _NONE:
        raise Unreadable("A checkpoint is damaged.")
    return None

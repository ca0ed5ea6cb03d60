"""What joined and regrouped tables store and send. A table's value is always carried as the bytes that it has there."""

from typing import Final

import msgspec

from asyncstreams._formats import Unreadable, check_version

VERSION: Final = 1

_pack: Final = msgspec.msgpack.Encoder().encode
_unpack_pair: Final = msgspec.msgpack.Decoder(tuple[int, bytes | None, bytes | None]).decode
_unpack_group: Final = msgspec.msgpack.Decoder(tuple[int, int, int, bytes | None]).decode


def pack_pair(first: bytes | None, second: bytes | None) -> bytes:
    """The two sides of a join's row, or the value that leaves a group and the one that enters it."""
    return _pack((VERSION, first, second))


def unpack_pair(data: bytes) -> tuple[bytes | None, bytes | None]:
    try:
        version, first, second = _unpack_pair(data)
    except msgspec.DecodeError as error:
        raise unreadable("A stored pair", data, error) from None
    if version != VERSION:
        check_version(version, VERSION, "A stored pair")
    return first, second


def pack_group(members: int, checksum: int, total: bytes | None) -> bytes:
    """`checksum` is the sum of the CRC-32 of the members' values, modulo 2**32."""
    return _pack((VERSION, members, checksum, total))


def unpack_group(data: bytes) -> tuple[int, int, bytes | None]:
    try:
        version, members, checksum, total = _unpack_group(data)
    except msgspec.DecodeError as error:
        raise unreadable("A stored group", data, error) from None
    if version != VERSION:
        check_version(version, VERSION, "A stored group")
    return members, checksum, total


def unreadable(what: str, data: bytes, error: Exception) -> Unreadable:
    """The version is the array's first item, so it is the second byte whatever follows."""
    check_version(data[1] if len(data) > 1 else None, VERSION, what)
    return Unreadable(f"{what} is damaged ({error}).")

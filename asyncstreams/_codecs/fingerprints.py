"""Sixteen bytes that stand for a value: the same for values that are equal, and different for those that are not.

A value's encoding will not do. Equal values are written differently, as 2.5 and 2.50 are, and unequal ones alike, as
two classes with the same fields are. `distinct` stores fingerprints, so they must never change.
"""

import dataclasses
from collections import deque
from collections.abc import Mapping, Set
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from hashlib import blake2b
from ipaddress import IPv4Address, IPv6Address
from typing import Any
from uuid import UUID

import msgspec

from asyncstreams._codecs.annotations import is_protobuf
from asyncstreams._codecs.contents import fields_of

_PLAIN_DIGITS = 18  # MessagePack holds every whole number with so many.
_PLAIN_BELOW = 10**_PLAIN_DIGITS
_pack = msgspec.msgpack.Encoder().encode


def fingerprint(value: Any) -> bytes:
    return blake2b(_packed(value), digest_size=16).digest()


def _packed(value: Any) -> bytes:
    return _pack(_form(value))


def _form(value: Any) -> Any:
    """Text, bytes, None and small whole numbers stand for themselves. The rest are arrays that start with a kind."""
    if value is None or type(value) is str or (type(value) is int and abs(value) < _PLAIN_BELOW):
        return value
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    if isinstance(value, int | float | Decimal):
        return _number(Decimal(value))
    if isinstance(value, Enum):
        return "member", type(value).__name__, _form(value.value)
    if isinstance(value, datetime) and value.utcoffset() is not None:
        return "instant", value.astimezone(UTC).isoformat()
    if isinstance(value, date | time):
        return "local", value.isoformat()
    if isinstance(value, timedelta):
        return "span", value.days, value.seconds, value.microseconds
    if isinstance(value, UUID | IPv4Address | IPv6Address):
        return "identifier", str(value)
    return _composite(value)


def _number(number: Decimal) -> Any:
    """NaN is one value here. An exponent may be huge, so only a small number is written out."""
    sign, digits, exponent = number.as_tuple()
    if not isinstance(exponent, int):
        return "number", "NaN" if number.is_nan() else str(number)
    written = "".join(map(str, digits))
    significant = written.rstrip("0")
    exponent += len(written) - len(significant)
    if not significant or (exponent >= 0 and number.adjusted() < _PLAIN_DIGITS):
        return int(number)
    return "number", sign, significant, exponent


def _composite(value: Any) -> Any:
    if isinstance(value, tuple):
        return "tuple", [_form(each) for each in value]
    if isinstance(value, list | deque):
        return "list", [_form(each) for each in value]
    if isinstance(value, Set):
        return "set", sorted(map(_packed, value))
    if isinstance(value, Mapping):
        return "mapping", sorted(map(_packed, value.items()))
    kind = type(value)
    if is_protobuf(kind):
        return "message", kind.__name__, value.SerializeToString(deterministic=True)
    if dataclasses.is_dataclass(kind):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(kind) if field.compare}
        return "object", kind.__name__, _form(fields)
    if (found := fields_of(value)) is not None:
        return "object", kind.__name__, _form(found)
    if value is msgspec.UNSET:
        return ("unset",)
    raise TypeError(f"distinct cannot compare a {kind.__name__}. Give it by=, a plain function that returns an id.")

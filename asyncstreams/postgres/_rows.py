"""Turns a record into a row, as JSON.

PostgreSQL then reads each cell as its column's type. So a date may be a `date` or the text that a `dict` has from
Kafka, a key of type `str` fits an integer column, and enums, domains and arrays need no codecs.
"""

import dataclasses
import ipaddress
import math
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime, timedelta
from enum import Enum
from pathlib import PurePath
from typing import Any, NamedTuple

import msgspec

from asyncstreams import Record, Reject

Row = dict[str, Any]

_PLAIN = frozenset({str, int, bool, type(None)})
_READ_AS_TEXT = (
    *(ipaddress.IPv4Address, ipaddress.IPv4Network, ipaddress.IPv6Address, ipaddress.IPv6Network),
    PurePath,
)


class Column(NamedTuple):
    type: str  # As SQL, which PostgreSQL has quoted.
    kind: str  # The name of the type under its domain or in its array.


def fields_of(value: Any) -> Row | None:
    """By their names in Python. None for a value that has no fields."""
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, msgspec.Struct):
        fields = msgspec.structs.asdict(value)
    elif dataclasses.is_dataclass(value):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif hasattr(value, "model_dump"):
        fields = value.model_dump(by_alias=False)
    elif hasattr(value, "_asdict"):
        fields = value._asdict()
    else:
        return None
    if not isinstance(fields, dict):  # A pydantic root model.
        return None
    return {name: field for name, field in fields.items() if field is not msgspec.UNSET}


def row_of(record: Record[Any, Any], key: Sequence[str]) -> Row:
    """The value's fields, and from the record's key those of `key` that it lacks. A tombstone has only these."""
    row = {} if record.value is None else fields_of(record.value)
    if row is None:
        raise Reject(
            f"upsert takes a dict, Struct, dataclass, pydantic model or named tuple, not {type(record.value).__name__}."
        )
    if missing := [column for column in key if row.get(column) is None]:
        offered = _key_fields(record, key, missing)
        for column in missing:
            if offered.get(column) is None:
                raise Reject(f"Neither the record's value nor its key gives the key column {column!r}.")
            row[column] = offered[column]
    return row


def _key_fields(record: Record[Any, Any], key: Sequence[str], missing: Sequence[str]) -> Row:
    try:
        given = record.key
    except Exception as error:
        if record.topic and not isinstance(error, ValueError | TypeError | msgspec.MsgspecError):
            raise  # Its schema may be on the way.
        raise Reject(f"The record's key cannot be decoded: {error}") from error
    if (fields := fields_of(given)) is not None:
        return fields
    if isinstance(given, tuple | list):
        return dict(zip(key, given, strict=True)) if len(given) == len(key) else {}
    return {missing[0]: given} if len(missing) == 1 else {}


def encode(rows: Sequence[Row], columns: Mapping[str, Column]) -> str:
    try:
        cells = [{name: _cell(value, columns[name].kind) for name, value in row.items()} for row in rows]
        return _ENCODER.encode(cells).decode()
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        raise Reject(f"The row cannot be sent to PostgreSQL: {error}") from error


def _cell(value: Any, kind: str) -> Any:
    """Spells for PostgreSQL what JSON would lose, or would spell in another way."""
    if type(value) in _PLAIN or kind in ("json", "jsonb"):
        return value
    if isinstance(value, Enum):
        return _cell(value.value, kind)
    if isinstance(value, float) and not math.isfinite(value):
        return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    if isinstance(value, bytes | bytearray | memoryview):
        return "\\x" + value.hex() if kind == "bytea" else bytes(value).decode()
    if isinstance(value, timedelta):
        return f"{value.days} days +{value.seconds}.{value.microseconds:06d} seconds"
    if isinstance(value, datetime) and kind == "timestamp" and value.utcoffset() is not None:
        return value.astimezone(UTC)  # The column would just drop the offset.
    if isinstance(value, list | tuple | set | frozenset):
        return [_cell(each, kind) for each in value]
    if hasattr(value, "get_secret_value"):
        return _cell(value.get_secret_value(), kind)
    return value


def _unknown(value: Any) -> Any:
    if hasattr(value, "model_dump"):
        return value.model_dump(by_alias=False)
    if hasattr(value, "get_secret_value"):
        return value.get_secret_value()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, _READ_AS_TEXT) or hasattr(value, "unicode_string"):  # The last is a URL of pydantic's.
        return str(value)
    for plain in (float, int, str):
        if isinstance(value, plain):
            return plain(value)
    raise TypeError(f"no column takes a {type(value).__name__}. Convert it in a map before the step.")


_ENCODER = msgspec.json.Encoder(enc_hook=_unknown)

"""Makes equal keys one key.

Kafka places a record, and a task finds its state, by the key's bytes. But equal keys may be written differently:
2.5 and 2.50, a dict in two orders, one instant in two zones, JSON with and without spaces. Where the app writes the
bytes, it picks one canonical form. A global table is on every worker, so it can be indexed by what its keys mean.
Anywhere else the bytes have already picked a partition, and all that can be done is to say so.
"""

import copy
import logging
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from functools import lru_cache
from typing import Any, get_args, get_origin
from uuid import UUID

import msgspec

from asyncstreams._codecs.annotations import field_types, has_fields, is_made_of, take_apart
from asyncstreams._codecs.changes import equal
from asyncstreams._codecs.choice import codec_for
from asyncstreams._codecs.codec import Codec
from asyncstreams._codecs.contents import SETS, fields_of, is_model
from asyncstreams._codecs.exact import exact_codec, is_own_serde
from asyncstreams._codecs.key_formats import Agreement, agreement
from asyncstreams._codecs.spelling import in_full

log = logging.getLogger("asyncstreams")

_ONE_FORM = (str, int, bool, bytes, UUID, date, timedelta)
_MAX_EXACT = 2**53  # Up to here a float holds every whole number.
_MAX_EXPONENT = 100  # A Decimal with more zeros than this is not written out.
_KEYS_SAMPLED = 1000
_KEYS_REMEMBERED = 4096
_UNDECODED = b"\xc1"  # MessagePack never uses this byte.
_pack = msgspec.msgpack.Encoder(enc_hook=in_full).encode


def has_one_form(annotation: Any, within: tuple[Any, ...] = ()) -> bool:
    """Whether equal values of the type are always written alike."""
    base = take_apart(annotation).base
    if is_made_of(base, _ONE_FORM) or base is Ellipsis or base in within:
        return True
    if get_origin(base) in (tuple, list):
        inner = list(get_args(base))
    elif has_fields(base) and issubclass(base, msgspec.Struct | tuple):  # A dataclass has no fixed order.
        inner = list(field_types(base).values())
    else:
        inner = []
    return bool(inner) and all(has_one_form(each, (*within, base)) for each in inner)


def key_codec(annotation: Any, topic: str, step: str, *, canonical: bool) -> Codec:
    """The codec of a `key_by`. Unless `canonical`, keys keep the bytes that they have always had, with a warning."""
    codec = exact_codec(annotation, topic, f"The key of {step}", is_key=True)
    form, warned = CanonicalForm(annotation, topic), False
    if not form.matters:
        return codec

    def encode(key: Any) -> bytes:
        nonlocal warned
        data = codec.encode(key)
        if type(key) is str or (warned and not canonical):
            return data
        preferred = form.of(key, data)
        if canonical and preferred is not None:
            return preferred
        if preferred != data and not warned:
            warned = True
            log.warning(
                "Step %s gives keys that can be equal and still be written differently, like 2.5 and 2.50, and those "
                "count as different keys. Make its function give each key in one form, for instance as a str.",
                step,
            )
        return data

    return Codec(codec.name, codec.decode, encode, nullable=codec.nullable)


class CanonicalForm:
    """The one way to write each key of a type. State is stored under these bytes, so they must never change."""

    def __init__(self, annotation: Any, topic: str) -> None:
        self.matters = not (has_one_form(annotation) or is_own_serde(take_apart(annotation).serde))
        self._codec = codec_for(annotation, topic, is_key=True)
        self._remembered = lru_cache(_KEYS_REMEMBERED)(self._work_out)

    def of(self, key: Any, data: bytes) -> bytes | None:
        """Given the key and its usual bytes. None if the codec takes no canonical form of it."""
        if not self.matters:
            return data
        try:
            decoded, preferred = self._remembered(data)
        except Exception:
            return None
        return preferred if equal(decoded, key) else data  # A lossy decoding could make two keys one.

    def _work_out(self, data: bytes) -> tuple[Any, bytes]:
        """Whole floats become ints, and the type then turns back those that it declares as floats."""
        decode, encode = self._codec.decode, self._codec.encode
        try:
            decoded = decode(data)
        except Exception:
            return None, data
        typed = decode(encode(_normal(decoded, whole=True)))
        return decoded, encode(_normal(typed, whole=False))


def _normal(value: Any, *, whole: bool) -> Any:
    """One value for all that equal this one. A set becomes a sorted list, which encoders take in its place."""
    if isinstance(value, float):
        return int(value) if whole and value.is_integer() and abs(value) <= _MAX_EXACT else value
    if isinstance(value, Decimal):
        return _normal_decimal(value)
    if isinstance(value, datetime):
        return value if value.utcoffset() is None else value.astimezone(UTC)
    if isinstance(value, Mapping):
        pairs = [(_normal(key, whole=whole), _normal(held, whole=whole)) for key, held in value.items()]
        return dict(sorted(pairs, key=lambda pair: _rank(pair[0])))
    if isinstance(value, SETS):
        return sorted((_normal(member, whole=whole) for member in value), key=_rank)
    if isinstance(value, list | tuple | deque):
        items = [_normal(item, whole=whole) for item in value]
        return getattr(value, "_make", tuple)(items) if isinstance(value, tuple) else items
    if (fields := fields_of(value)) is not None:
        return _with_fields(value, {name: _normal(held, whole=whole) for name, held in fields.items()})
    return value


def _normal_decimal(number: Decimal) -> Decimal:
    """Without trailing zeros. `normalize` would also round to the context's precision, and write 100 as 1E+2."""
    sign, digits, exponent = number.as_tuple()
    if not isinstance(exponent, int):
        return number
    if not number:
        return Decimal(0)
    while digits[-1] == 0:
        digits, exponent = digits[:-1], exponent + 1
    if 0 < exponent <= _MAX_EXPONENT:
        digits, exponent = digits + (0,) * exponent, 0
    return Decimal((sign, digits, exponent))


def _rank(value: Any) -> tuple[int, Any]:
    if isinstance(value, str):
        return 0, value
    return (1, value) if isinstance(value, int) else (2, _pack(value))


def _with_fields(value: Any, fields: dict[str, Any]) -> Any:
    if is_model(type(value)):
        return value.model_copy(update=fields)
    twin = copy.copy(value)
    assign = msgspec.structs.force_setattr if isinstance(value, msgspec.Struct) else object.__setattr__
    for name, held in fields.items():
        getattr(twin, "__dict__", {}).pop(name, None)  # So that the fields end up in the order of the class.
        assign(twin, name, held)
    return twin


class KeyIndex:
    """Gives the bytes under which a global table holds a key: the same for equal keys, whoever wrote them."""

    def __init__(self, annotation: Any, topic: str) -> None:
        parts = take_apart(annotation)
        self.codec = codec_for(annotation, topic, is_key=True)
        self.as_written = is_own_serde(parts.serde) or (parts.serde is None and parts.base in (str, bytes))
        self._one_form = has_one_form(annotation)
        self._remembered = lru_cache(_KEYS_REMEMBERED)(self._work_out)
        self._annotation = annotation
        self._topic = topic
        self._warned = False

    def of_bytes(self, data: bytes) -> bytes:
        """Bytes that do not decode still match the very same bytes."""
        return data if self.as_written else self._remembered(data)

    def of_key(self, key: Any) -> bytes:
        return self.of_bytes(self.codec.encode(key))

    def of_stream(self, annotation: Any, topic: str) -> Callable[[bytes], bytes]:
        """Like `of_bytes`, for the keys of a stream that has a key type of its own."""
        if agreement(annotation, self._annotation) is not Agreement.NEVER:
            return self.of_bytes
        decode = codec_for(annotation, topic, is_key=True).decode

        def translated(data: bytes) -> bytes:
            with suppress(Exception):
                data = self.codec.encode(decode(data))
            return self.of_bytes(data)

        return translated

    def _work_out(self, data: bytes) -> bytes:
        try:
            key = self.codec.decode(data)
            return _pack(key if self._one_form else _normal(key, whole=True))
        except Exception:
            self._warn_once()
            return _UNDECODED + data

    def _warn_once(self) -> None:
        if not self._warned:
            self._warned = True
            log.warning(
                "The global table %s holds or is asked for a key that is no %s, which may miss its match. "
                "Check key= of the table, and the key that its joins look up.",
                self._topic,
                self.codec.name,
            )


class KeyFormCheck:
    """Samples the keys that a stage keeps state by, and warns if their producer writes them in another form."""

    def __init__(self, annotation: Any, topic: str) -> None:
        parts = take_apart(annotation)
        self._form = CanonicalForm(annotation, topic)
        self._codec = codec_for(annotation, topic, is_key=True)
        self._topic = topic
        self._left = _KEYS_SAMPLED if parts.serde is None and parts.base not in (str, bytes) else 0

    def check(self, data: bytes) -> bool:
        """Returns whether it wants to see more."""
        if not self._left:
            return False
        self._left -= 1
        try:
            key = self._codec.decode(data)
            rewritten = self._codec.encode(key)
        except Exception:  # That fails the record only if a step reads its key.
            return True
        if (self._form.of(key, rewritten) or rewritten) != data:
            self._left = 0
            log.warning(
                "The keys of %s are not written as this app would write them, with other spacing, order or digits. "
                "State and joins go by a key's bytes, so get and other producers' records may miss them. "
                "Put a key_by after the source.",
                self._topic,
            )
        return True

"""Picks the codec of a type.

Null is Kafka's, not the format's: a tombstone has no bytes at all. So `| None` is taken off before a format sees the
type, and the four bytes `null` never stand for a tombstone, or a stray one would delete a key.
"""

import base64
import types
from enum import Enum
from typing import Any, NoReturn

import msgspec

from asyncstreams._api.errors import UsageError
from asyncstreams._codecs.annotations import Parts, is_pydantic, take_apart, type_name
from asyncstreams._codecs.codec import Codec, Decode, Encode
from asyncstreams._codecs.json import check_type, encode_json, json_pair


def codec_for(annotation: Any, topic: str, *, is_key: bool = False, as_json: bool = False) -> Codec:
    """The codec of an annotation. `as_json` ignores serdes, and reads and writes every type as a line of JSON."""
    parts = take_apart(annotation)
    name = type_name(parts.base)
    if parts.serde is not None and not as_json:
        serde = _bind(parts.serde, parts.constrained, topic, is_key)
        decode, encode = serde.decode, _writing_bytes(serde)
    elif parts.base is bytes:
        decode, encode = _checked(bytes, parts), _bytes_as_json if as_json else _encode_bytes
    elif parts.base is str and not as_json:
        decode, encode = _checked(bytes.decode, parts), _encode_str
    else:
        decode, encode = json_pair(parts.constrained)
    if parts.nullable and parts.base in (Any, object, types.NoneType):
        decode = _refusing_null(decode)
    return Codec(name, decode, encode, nullable=parts.nullable)


def by_own_type(topic: str, *, as_json: bool = False) -> Codec:
    """A codec that only writes, each value as its own type says."""
    encoders: dict[type, Encode] = {}

    def encode(value: Any) -> bytes:
        try:
            encoder = encoders[type(value)]
        except KeyError:
            encoder = encoders[type(value)] = _own_encoder(type(value), as_json)
        return encoder(value)

    def decode(data: bytes) -> NoReturn:
        raise UsageError(f"Reading {topic!r} needs a type: give value=.")

    return Codec("Any", decode, encode)


def _bind(serde: Any, annotation: Any, topic: str, is_key: bool) -> Any:
    if isinstance(serde, type):
        try:
            serde = serde()
        except TypeError as error:
            raise UsageError(f"Write {serde.__name__}(...) with its arguments in Annotated: {error}") from error
    return serde.bind(annotation, topic, is_key) if hasattr(serde, "bind") else serde


def _writing_bytes(serde: Any) -> Encode:
    """The core takes only `bytes`, and a serde may give any buffer, even one that it goes on to reuse."""
    write = serde.encode

    def encode(value: Any) -> Any:
        data = write(value)
        if type(data) is bytes or data is None:
            return data
        try:
            return bytes(memoryview(data))
        except TypeError:
            raise TypeError(f"{type(serde).__name__}.encode must return bytes, not {type(data).__name__}.") from None

    return encode


def _checked(decode: Decode, parts: Parts) -> Decode:
    constrained = parts.constrained
    if not any(isinstance(item, msgspec.Meta) for item in parts.metadata):
        return decode
    check_type(constrained)
    return lambda data: msgspec.convert(decode(data), constrained)


def _refusing_null(decode: Decode) -> Decode:
    def checked(data: bytes) -> Any:
        value = decode(data)
        if value is None:
            raise ValueError("Got an encoded `null`, which is not a tombstone: a tombstone has no bytes at all.")
        return value

    return checked


def _encode_str(value: Any) -> bytes:
    try:
        return str.encode(value)
    except TypeError:
        raise TypeError(f"Expected str, got {type(value).__name__}. Convert it, or declare its type.") from None


def _encode_bytes(value: Any) -> bytes:
    if isinstance(value, (bytes, bytearray, memoryview)):
        return bytes(value)
    raise TypeError(f"Expected bytes, got {type(value).__name__}. Convert it, or declare its type.")


def _bytes_as_json(value: Any) -> bytes:
    data = _encode_bytes(value)
    try:
        return msgspec.json.encode(data.decode())
    except UnicodeDecodeError:
        return b'"' + base64.b64encode(data) + b'"'


def _own_encoder(kind: type, as_json: bool) -> Encode:
    if issubclass(kind, (bytes, bytearray, memoryview)):
        return _bytes_as_json if as_json else _encode_bytes
    if issubclass(kind, str) and not issubclass(kind, Enum) and not as_json:
        return str.encode
    if kind is float or is_pydantic(kind):
        return json_pair(kind)[1]
    return encode_json

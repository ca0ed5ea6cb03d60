"""From a type annotation to the pair of functions that turn its values into bytes and back.

Codecs are synchronous, because an await for each record would cost more than the decoding does. The rare codec that
needs I/O raises `Pending`, and is called again once the I/O is done.

Null is Kafka's, not the format's: a tombstone has no bytes at all. So `| None` is taken off before a format sees the
type, and the four bytes `null` never stand for a tombstone, or a stray one would delete a key.

pydantic and protobuf are looked up in `sys.modules`: if the user has not imported them, no type can be theirs.
"""

import base64
import dataclasses
import math
import sys
import types
import typing
from collections.abc import Awaitable, Callable, Iterator
from enum import Enum
from typing import Annotated, Any, NamedTuple, NoReturn, Union, get_args, get_origin

import msgspec
import msgspec.inspect
import typing_extensions

from asyncstreams._api.errors import UsageError

Decode = Callable[[bytes], Any]
Encode = Callable[[Any], bytes]

_ALIASES = (typing_extensions.TypeAliasType, getattr(typing, "TypeAliasType", typing_extensions.TypeAliasType))


class Pending(BaseException):
    """The codec needs I/O first: await `wait()`, then call it again.

    It is no `Exception`, so that no error policy can take it for a bad record. `wait` may be awaited by many records
    at once and may be cancelled. It outlasts outages, and raises `AsyncStreamsError` only for what must stop the app.
    """

    def __init__(self, wait: Callable[[], Awaitable[None]]) -> None:
        super().__init__()
        self.wait = wait


class Codec:
    """`decode` and `encode` are the hot path and never see null. `load` and `dump` handle it."""

    __slots__ = ("decode", "encode", "name", "nullable")

    def __init__(self, name: str, decode: Decode, encode: Encode, *, nullable: bool = False) -> None:
        self.name = name
        self.decode = decode
        self.encode = encode
        self.nullable = nullable

    def load(self, data: bytes | None) -> Any:
        if data is not None:
            return self.decode(data)
        if self.nullable:
            return None
        raise ValueError(f"Got null, but the type is {self.name}. Declare it as `{self.name} | None` to accept nulls.")

    def dump(self, value: Any) -> bytes | None:
        if value is not None:
            return self.encode(value)
        if self.nullable:
            return None
        raise ValueError(
            f"Got None, but the type is {self.name}. Is a `return` missing? "
            f"To write nulls, which delete keys, declare it as `{self.name} | None`."
        )


def codec_for(annotation: Any, topic: str, *, is_key: bool = False, as_json: bool = False) -> Codec:
    """The codec of an annotation. `as_json` ignores serdes, and reads and writes every type as a line of JSON."""
    parts = take_apart(annotation)
    name = type_name(parts.base)
    if parts.serde is not None and not as_json:
        serde = _bind(parts.serde, parts.constrained, topic, is_key)
        decode, encode = serde.decode, serde.encode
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


def admits_none(annotation: Any) -> bool:
    return take_apart(annotation).nullable


class Parts(NamedTuple):
    """An annotation without its wrappers. `metadata` is what `Annotated` held besides serdes."""

    base: Any
    nullable: bool = False
    serde: Any = None
    metadata: tuple[Any, ...] = ()

    @property
    def constrained(self) -> Any:
        return Annotated[(self.base, *self.metadata)] if self.metadata else self.base


def take_apart(annotation: Any) -> Parts:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if annotation is None or annotation is types.NoneType:
        return Parts(types.NoneType, nullable=True)
    if isinstance(annotation, typing.NewType):
        return take_apart(annotation.__supertype__)
    if isinstance(annotation, _ALIASES):
        return take_apart(annotation.__value__)
    if isinstance(origin, _ALIASES):
        return take_apart(_substituted(origin, arguments))
    if origin is Annotated:
        inner = take_apart(arguments[0])
        serdes = [inner.serde, *filter(_is_serde, arguments[1:])]
        others = [item for item in arguments[1:] if not _is_serde(item)]
        return inner._replace(serde=serdes[-1], metadata=(*inner.metadata, *others))
    if origin in (Union, types.UnionType):
        return _take_union_apart(annotation)
    return Parts(annotation)


def _take_union_apart(union: Any) -> Parts:
    every = [take_apart(member) for member in get_args(union)]
    nullable = any(parts.nullable for parts in every)
    members = [parts for parts in every if parts.base is not types.NoneType]
    serde = members[0].serde
    if any(parts.serde is not serde for parts in members):
        raise UsageError(f"The members of {union} differ in serde. Give the union one: Annotated[A | B, serde].")
    if len(members) == 1:
        return members[0]._replace(nullable=nullable)
    return Parts(Union[tuple(parts.constrained for parts in members)], nullable, serde)  # noqa: UP007


def _substituted(alias: Any, arguments: tuple[Any, ...]) -> Any:
    given = dict(zip(alias.__type_params__, arguments, strict=False))
    value = alias.__value__
    if isinstance(value, typing.TypeVar):
        return given[value]
    free = getattr(value, "__parameters__", ())
    return value[tuple(given[parameter] for parameter in free)] if free else value


def type_name(annotation: Any) -> str:
    if annotation is types.NoneType:
        return "None"
    return annotation.__name__ if isinstance(annotation, type) else str(annotation).replace("typing.", "")


def _is_serde(item: Any) -> bool:
    return hasattr(item, "encode") and hasattr(item, "decode")


def _bind(serde: Any, annotation: Any, topic: str, is_key: bool) -> Any:
    if isinstance(serde, type):
        try:
            serde = serde()
        except TypeError as error:
            raise UsageError(f"Write {serde.__name__}(...) with its arguments in Annotated: {error}") from error
    return serde.bind(annotation, topic, is_key) if hasattr(serde, "bind") else serde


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


def _encode_float(value: Any) -> bytes:
    # msgspec would write `null`, which could never be read back.
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError(f"JSON cannot hold {value}. Annotated[float, Double] from asyncstreams.serdes can.")
    return _encode_json(value)


def _own_encoder(kind: type, as_json: bool) -> Encode:
    if issubclass(kind, (bytes, bytearray, memoryview)):
        return _bytes_as_json if as_json else _encode_bytes
    if issubclass(kind, str) and not issubclass(kind, Enum) and not as_json:
        return str.encode
    if kind is float or is_pydantic(kind):
        return json_pair(kind)[1]
    return _encode_json


def json_pair(annotation: Any) -> tuple[Decode, Encode]:
    """The JSON decoder and encoder of a type that has been taken apart."""
    if (adapter := pydantic_adapter(annotation)) is not None:
        return adapter.validate_json, _pydantic_encoder(adapter, take_apart(annotation).base)
    check_type(annotation)
    decoder = msgspec.json.Decoder(Any if annotation is object else annotation, dec_hook=from_plain)
    return decoder.decode, _encode_float if take_apart(annotation).base is float else _encode_json


def _pydantic_encoder(adapter: Any, base: Any) -> Encode:
    expected = base if is_pydantic(base) else object

    def encode(value: Any) -> bytes:
        # Given another model, pydantic would write whichever fields it could and not complain.
        if not isinstance(value, expected):
            raise TypeError(f"Expected {type_name(base)}, got {type(value).__name__}. Convert it, or declare its type.")
        data: bytes = adapter.dump_json(value, by_alias=True, warnings="error")
        return data

    return encode


def is_pydantic(kind: Any) -> bool:
    return isinstance(kind, type) and hasattr(kind, "__pydantic_validator__")


def is_protobuf(kind: Any) -> bool:
    module = sys.modules.get("google.protobuf.message")
    return module is not None and isinstance(kind, type) and issubclass(kind, module.Message)


def pydantic_adapter(annotation: Any) -> Any:
    """A TypeAdapter if the type holds a pydantic model and pydantic can handle all the rest of it, or else None."""
    pydantic = sys.modules.get("pydantic")
    if pydantic is None or not any(map(is_pydantic, _mentioned(annotation, {}))):
        return None
    try:
        adapter = pydantic.TypeAdapter(annotation)
        adapter.rebuild()
    except (pydantic.PydanticUserError, NameError) as error:
        if is_pydantic(take_apart(annotation).base):
            raise UsageError(f"{type_name(annotation)} has no codec: {error}") from error
        return None  # A Struct around a model, say. msgspec takes the outside, and the hooks take the model.
    return adapter


def _mentioned(annotation: Any, seen: dict[int, Any]) -> Iterator[Any]:
    """Every type within an annotation, fields included."""
    if id(annotation) in seen:
        return
    seen[id(annotation)] = annotation
    yield annotation
    inner = [get_origin(annotation), *get_args(annotation)]
    if isinstance(annotation, _ALIASES):
        inner.append(annotation.__value__)
    elif isinstance(annotation, typing.NewType):
        inner.append(annotation.__supertype__)
    elif _has_fields(annotation):
        try:
            inner += typing.get_type_hints(annotation).values()
        except NameError:
            return  # check_type reports it.
    for item in inner:
        yield from _mentioned(item, seen)


def _has_fields(kind: Any) -> bool:
    if not isinstance(kind, type) or is_pydantic(kind):
        return False
    return dataclasses.is_dataclass(kind) or issubclass(kind, (msgspec.Struct, dict, tuple))


def check_type(annotation: Any) -> None:
    """Refuse now a type that msgspec would fail on at the first record."""
    advice = "Use a Struct, dataclass, TypedDict or pydantic model, or give a serde: Annotated[T, serde]."
    if isinstance(annotation, str):
        raise UsageError(f"Expected a type, got the string {annotation!r}. Drop the quotes.")
    try:
        msgspec.json.Decoder(annotation)
        unknown = list(_custom_classes(msgspec.inspect.type_info(annotation), set()))
    except (TypeError, NameError) as error:
        raise UsageError(f"{type_name(annotation)} has no codec: {error}. {advice}") from error
    for kind in unknown:
        if not (kind is object or is_pydantic(kind) or is_protobuf(kind)):
            raise UsageError(f"{type_name(annotation)} has no codec: {type_name(kind)} cannot be decoded. {advice}")


def _custom_classes(node: Any, seen: set[int]) -> Iterator[Any]:
    if id(node) in seen:
        return
    seen.add(id(node))
    if isinstance(node, msgspec.inspect.CustomType):
        yield node.cls
    elif isinstance(node, msgspec.inspect.Field):
        yield from _custom_classes(node.type, seen)
    elif isinstance(node, msgspec.inspect.Type):
        for value in msgspec.structs.astuple(node):
            for item in value if isinstance(value, tuple) else [value]:
                yield from _custom_classes(item, seen)


def from_plain(kind: Any, plain: Any) -> Any:
    """msgspec's hook for a model or message inside another type."""
    if is_pydantic(kind):
        return kind.__pydantic_validator__.validate_json(msgspec.json.encode(plain))
    if is_protobuf(kind):
        from google.protobuf import json_format

        return json_format.ParseDict(plain, kind())
    return plain


def to_plain(value: Any) -> Any:
    """The reverse of `from_plain`."""
    if is_pydantic(type(value)):
        return value.__pydantic_serializer__.to_python(value, mode="json", by_alias=True)
    if is_protobuf(type(value)):
        from google.protobuf import json_format

        return json_format.MessageToDict(value, preserving_proto_field_name=True)
    raise TypeError(f"{type(value).__name__} cannot be encoded. Convert it, or give a serde: Annotated[T, serde].")


_encode_json = msgspec.json.Encoder(enc_hook=to_plain).encode

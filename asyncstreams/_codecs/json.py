"""JSON for a type: through pydantic if the type holds a model, and else through msgspec."""

import math
import sys
from codecs import BOM_UTF8
from collections import Counter, deque
from collections.abc import Iterator
from types import GenericAlias
from typing import Any, get_args, get_origin

import msgspec
import msgspec.inspect

from asyncstreams._api.errors import UsageError
from asyncstreams._codecs.annotations import is_protobuf, is_pydantic, mentioned, take_apart, type_name
from asyncstreams._codecs.codec import Decode, Encode


def json_pair(annotation: Any) -> tuple[Decode, Encode]:
    """The JSON decoder and encoder of a type that has been taken apart."""
    if (adapter := pydantic_adapter(annotation)) is not None:
        return _past_bom(adapter.validate_json), _pydantic_encoder(adapter, take_apart(annotation).base)
    check_type(annotation)
    decoder = msgspec.json.Decoder(Any if annotation is object else annotation, dec_hook=from_plain)
    return _past_bom(decoder.decode), encode_float if take_apart(annotation).base is float else encode_json


def _past_bom(decode: Decode) -> Decode:
    """Lets the data start with a byte order mark, as that of .NET producers does."""

    def tolerant(data: bytes) -> Any:
        try:
            return decode(data)
        except (ValueError, msgspec.DecodeError):
            if data[:3] != BOM_UTF8:
                raise
        return decode(data[3:])

    vars(tolerant)["quick"] = decode
    return tolerant


def encode_float(value: Any) -> bytes:
    # msgspec would write `null`, which could never be read back.
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError(f"JSON cannot hold {value}. Annotated[float, Double] from asyncstreams.serdes can.")
    return encode_json(value)


def _pydantic_encoder(adapter: Any, base: Any) -> Encode:
    expected = base if is_pydantic(base) else object

    def encode(value: Any) -> bytes:
        # Given another model, pydantic would write whichever fields it could and not complain.
        if not isinstance(value, expected):
            raise TypeError(f"Expected {type_name(base)}, got {type(value).__name__}. Convert it, or declare its type.")
        data: bytes = adapter.dump_json(value, by_alias=True, warnings="error")
        return data

    return encode


def pydantic_adapter(annotation: Any) -> Any:
    """A TypeAdapter if the type holds a pydantic model and pydantic can handle all the rest of it, or else None."""
    pydantic = sys.modules.get("pydantic")
    if pydantic is None or not any(map(is_pydantic, mentioned(annotation))):
        return None
    try:
        adapter = pydantic.TypeAdapter(annotation)
        adapter.rebuild()
    except (pydantic.PydanticUserError, NameError) as error:
        if is_pydantic(take_apart(annotation).base):
            raise UsageError(f"{type_name(annotation)} has no codec: {error}") from error
        return None  # A Struct around a model, say. msgspec takes the outside, and the hooks take the model.
    return adapter


def check_type(annotation: Any) -> None:
    """Refuse now a type that msgspec would fail on at the first record."""
    advice = "Use a Struct, dataclass, TypedDict or pydantic model, or give a serde: Annotated[T, serde]."
    if isinstance(annotation, str):
        raise UsageError(f"Expected a type, got the string {annotation!r}. Drop the quotes.")
    try:
        unknown: list[Any] = []
        for form in (annotation, *filter(None, map(_plain_form, filter(get_args, mentioned(annotation))))):
            msgspec.json.Decoder(form)
            unknown += _custom_classes(msgspec.inspect.type_info(form), set())
    except (TypeError, NameError) as error:
        raise UsageError(f"{type_name(annotation)} has no codec: {error}. {advice}") from error
    for kind in unknown:
        if not (kind in (object, Counter, deque) or is_pydantic(kind) or is_protobuf(kind)):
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


def _plain_form(kind: Any) -> Any:
    """The type that JSON holds a Counter or a deque as, or None for any other type."""
    origin = get_origin(kind) or kind
    if origin is not Counter and origin is not deque:
        return None
    (item,) = get_args(kind) or (Any,)
    return GenericAlias(dict, (item, int | float)) if origin is Counter else GenericAlias(list, item)


def _collection(kind: Any, form: Any, plain: Any) -> Counter[Any] | deque[Any]:
    """A deque with a `maxlen` is stored as an object, so that it keeps that too."""
    is_counter = (get_origin(kind) or kind) is Counter
    maxlen = None
    if not is_counter and isinstance(plain, dict) and plain.keys() == {"maxlen", "items"}:
        maxlen, plain = plain["maxlen"], plain["items"]
    items = msgspec.convert(plain, form, str_keys=True, dec_hook=from_plain)
    return Counter(items) if is_counter else deque(items, maxlen)


def from_plain(kind: Any, plain: Any) -> Any:
    """msgspec's hook for a model, a message, a Counter or a deque."""
    if is_pydantic(kind):
        return kind.__pydantic_validator__.validate_json(msgspec.json.encode(plain))
    if is_protobuf(kind):
        from google.protobuf import json_format

        return json_format.ParseDict(plain, kind())
    form = _plain_form(kind)
    return plain if form is None else _collection(kind, form, plain)


def to_plain(value: Any) -> Any:
    """The reverse of `from_plain`."""
    if isinstance(value, deque):
        return list(value)
    if is_pydantic(type(value)):
        return value.__pydantic_serializer__.to_python(value, mode="json", by_alias=True)
    if is_protobuf(type(value)):
        from google.protobuf import json_format

        return json_format.MessageToDict(value, preserving_proto_field_name=True)
    raise TypeError(f"{type(value).__name__} cannot be encoded. Convert it, or give a serde: Annotated[T, serde].")


encode_json = msgspec.json.Encoder(enc_hook=to_plain).encode

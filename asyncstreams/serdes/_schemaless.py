"""JSON and MessagePack, checked against the annotated type alone."""

from typing import Any

import msgspec

from asyncstreams._codecs import check_type, json_pair, pydantic_adapter
from asyncstreams.serdes._plain import build_nested, builder, flatten_nested
from asyncstreams.serdes._serde import Bound, Serde

_decode_json, _encode_json = json_pair(Any)
_encode_msgpack = msgspec.msgpack.Encoder(enc_hook=flatten_nested).encode


class Json:
    """JSON, also for `str` and `bytes`, which are otherwise written as they are."""

    @staticmethod
    def encode(value: Any, /) -> bytes:
        return _encode_json(value)

    @staticmethod
    def decode(data: bytes, /) -> Any:
        return _decode_json(data)

    @staticmethod
    def bind(annotation: Any, topic: str, is_key: bool, /) -> Serde:
        return Bound(*json_pair(annotation))


class MsgPack:
    """MessagePack, for the same types as JSON."""

    @staticmethod
    def encode(value: Any, /) -> bytes:
        return _encode_msgpack(value)

    @staticmethod
    def decode(data: bytes, /) -> Any:
        return msgspec.msgpack.decode(data)

    @staticmethod
    def bind(annotation: Any, topic: str, is_key: bool, /) -> Serde:
        if pydantic_adapter(annotation) is not None:
            build = builder(annotation)
            return Bound(lambda data: build(msgspec.msgpack.decode(data)), _encode_msgpack)
        check_type(annotation)
        return Bound(msgspec.msgpack.Decoder(annotation, dec_hook=build_nested).decode, _encode_msgpack)

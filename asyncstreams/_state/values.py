"""A store's codec, with its commonest cases taken without a call through Python."""

from typing import Any

from asyncstreams._codecs import StateCodec
from asyncstreams._codecs.json import encode_json


class StoredValues:
    def __init__(self, codec: StateCodec) -> None:
        self.codec = codec
        self._decode = codec.quick_decode
        self._encode = codec.encode
        self._holds_ints = codec.holds_ints

    def decode(self, data: bytes) -> Any:
        try:
            return self._decode(data)
        except Exception:
            pass
        return self.codec.decode(data)

    def encode(self, value: Any) -> bytes:
        return encode_json(value) if self._holds_ints and type(value) is int else self._encode(value)

    def dump(self, value: Any) -> bytes | None:
        return self.codec.dump(None) if value is None else self.encode(value)

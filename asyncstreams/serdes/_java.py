"""The bytes of the serdes that come with Kafka's Java client."""

import struct
import uuid
from typing import Any, ClassVar

from asyncstreams._api.errors import UsageError
from asyncstreams._codecs import take_apart, type_name
from asyncstreams.serdes._plain import builder
from asyncstreams.serdes._serde import Bound, Serde


class _Scalar:
    _holds: ClassVar[type]
    _layout: ClassVar[struct.Struct]

    @classmethod
    def encode(cls, value: Any, /) -> bytes:
        try:
            return cls._layout.pack(value)
        except struct.error as error:
            if isinstance(value, int):
                raise ValueError(f"The number does not fit the {cls._layout.size} bytes of {cls.__name__}.") from error
            raise cls._wrong_type(value) from None

    @classmethod
    def decode(cls, data: bytes, /) -> Any:
        try:
            return cls._layout.unpack(data)[0]
        except struct.error:
            raise ValueError(f"{cls.__name__} is {cls._layout.size} bytes long, but got {len(data)}.") from None

    @classmethod
    def bind(cls, annotation: Any, topic: str, is_key: bool, /) -> Serde:
        if annotation in (cls._holds, Any):
            return Bound(cls.decode, cls.encode)
        base = take_apart(annotation).base
        if not (isinstance(base, type) and issubclass(base, cls._holds)):
            raise UsageError(
                f"{cls.__name__} cannot hold {type_name(base)}. Write Annotated[{cls._holds.__name__}, {cls.__name__}]."
            )
        build = builder(annotation)
        return Bound(lambda data: build(cls.decode(data)), cls.encode)

    @classmethod
    def _wrong_type(cls, value: Any) -> TypeError:
        return TypeError(f"{cls.__name__} expected {cls._holds.__name__}, got {type(value).__name__}.")


class Long(_Scalar):
    """An `int` as 8 bytes, big-endian: Java's `Serdes.Long()`."""

    _holds = int
    _layout = struct.Struct(">q")


class Int(_Scalar):
    """An `int` as 4 bytes, big-endian: Java's `Serdes.Integer()`."""

    _holds = int
    _layout = struct.Struct(">i")


class Double(_Scalar):
    """A `float` as 8 bytes, big-endian: Java's `Serdes.Double()`."""

    _holds = float
    _layout = struct.Struct(">d")


class Uuid(_Scalar):
    """A `UUID` as its 36 characters: Java's `Serdes.UUID()`."""

    _holds = uuid.UUID

    @classmethod
    def encode(cls, value: Any, /) -> bytes:
        if not isinstance(value, uuid.UUID):
            raise cls._wrong_type(value)
        return str(value).encode()

    @classmethod
    def decode(cls, data: bytes, /) -> Any:
        try:
            return uuid.UUID(data.decode())
        except ValueError:
            raise ValueError(f"Uuid is 36 characters of text, but these {len(data)} bytes are no UUID.") from None

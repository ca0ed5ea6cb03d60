"""Protobuf: after the registry's header, the path to the message within its file, and then the message.

The generated class reads older and newer records by itself. The writer's schema is fetched all the same, because
most bytes parse as most messages: only its name tells a Refund from an Order.
"""

import base64
from collections.abc import Iterator
from typing import Any

from asyncstreams._api.errors import UsageError
from asyncstreams._codecs import Decode, Encode, is_protobuf, type_name
from asyncstreams.serdes._framing import RegistrySerde, record_classes, stopping
from asyncstreams.serdes._registry import Definition, Reference, Schema

_KNOWN_TO_REGISTRY = ("google/protobuf/", "google/type/", "confluent/")


class Protobuf(RegistrySerde):
    """A generated message class, or a union of them, in the Schema Registry's wire format."""

    _kind, _extra, _library = "PROTOBUF", "protobuf", "google.protobuf"

    def _check(self, annotation: Any) -> None:
        members = record_classes(annotation)
        if not members or not all(map(is_protobuf, members)):
            raise UsageError(f"Protobuf needs a class that protoc generated, not {type_name(annotation)}.")

    def _define(self, annotation: Any) -> tuple[Definition, str | None]:
        return _definition(annotation.DESCRIPTOR.file), annotation.DESCRIPTOR.full_name

    def _writer(self, schema: Schema, annotation: Any, declared: Any) -> Encode:
        for path, name in _messages(schema).items():
            if _is_called(annotation, name):
                prefix = b"\0" if path == (0,) else b"".join(map(_varint, (len(path), *path)))
                return lambda message: prefix + message.SerializeToString()
        raise UsageError(f"the subject's schema has no message called {annotation.DESCRIPTOR.name}.")

    def _reader(self, schema: Schema, annotation: Any) -> Decode:
        try:
            names = _messages(schema)
        except UsageError as error:
            raise stopping(f"Cannot read {type_name(annotation)}: {error}") from error
        members: tuple[Any, ...] = record_classes(annotation)
        classes = {path: member for path, name in names.items() for member in members if _is_called(member, name)}
        # Where two packages have a message of one name, the full name decides.
        classes |= {path: m for path, name in names.items() for m in members if m.DESCRIPTOR.full_name == name}

        def read(payload: bytes) -> Any:
            path, start = ((0,), 1) if payload[:1] == b"\0" else _read_path(payload)
            if path not in classes:
                found = names.get(path, "message that its schema lacks")
                raise ValueError(f"The record is a {found}, but the type is {type_name(annotation)}.")
            return classes[path].FromString(payload[start:])

        return read


def _is_called(message_class: Any, full_name: str) -> bool:
    """Whether the class is that message. A copy of a .proto file under another package still is."""
    descriptor = message_class.DESCRIPTOR
    return f".{full_name}".endswith("." + descriptor.full_name.removeprefix(f"{descriptor.file.package}."))


def _definition(file: Any) -> Definition:
    references = (
        Reference(imported.name, imported.name, definition=_definition(imported))
        for imported in file.dependencies
        if not imported.name.startswith(_KNOWN_TO_REGISTRY)
    )
    return Definition("PROTOBUF", base64.b64encode(file.serialized_pb).decode(), tuple(references))


def _messages(schema: Schema) -> dict[tuple[int, ...], str]:
    """The full name of every message in the file by its path, outer ones first."""
    from google.protobuf.descriptor_pb2 import FileDescriptorProto
    from google.protobuf.message import DecodeError

    def walk(messages: Any, path: tuple[int, ...], scope: str) -> Iterator[tuple[tuple[int, ...], str]]:
        for index, message in enumerate(messages):
            name = f"{scope}.{message.name}".lstrip(".")
            yield (*path, index), name
            yield from walk(message.nested_type, (*path, index), name)

    try:
        file = FileDescriptorProto.FromString(base64.b64decode(schema.text, validate=True))
    except (ValueError, DecodeError) as error:
        raise UsageError("the registry did not give the schema as a descriptor (format=serialized).") from error
    return dict(sorted(walk(file.message_type, (), file.package), key=lambda item: len(item[0])))


def _varint(number: int) -> bytes:
    out, rest = bytearray(), number << 1  # Zigzag, of a number that is never negative.
    while rest > 0x7F:
        out.append(rest & 0x7F | 0x80)
        rest >>= 7
    return bytes([*out, rest])


def _read_path(payload: bytes) -> tuple[tuple[int, ...], int]:
    """The path, which is a count and that many indexes, and where the message starts."""
    numbers: list[int] = []
    number = shift = 0
    for position, byte in enumerate(payload[:256]):
        number |= (byte & 0x7F) << shift
        shift += 7
        if byte < 0x80:
            numbers.append(number >> 1 ^ -(number & 1))
            number = shift = 0
            if len(numbers) == numbers[0] + 1:
                return tuple(numbers[1:]), position + 1
    raise ValueError("The Protobuf data has no message index after its schema id.")

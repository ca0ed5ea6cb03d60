"""Avro through fastavro.

A record is always read with the schema that it was written with. With `schema=`, Avro's own rules then resolve it to
that one. Without, the type is the reader: fields match by name, and its defaults fill the gaps. That spares a class
from having the name and namespace of the writer's record, except in a union.
"""

import datetime
import decimal
import functools
import io
import json
from typing import Any

import msgspec

from asyncstreams._api.errors import UsageError
from asyncstreams._codecs import Decode, Encode
from asyncstreams.serdes._avro_branches import Branches
from asyncstreams.serdes._avro_schemas import derive, inline, is_called, record_name
from asyncstreams.serdes._avro_unions import UnionReader, no_class_error, rival_classes, with_names
from asyncstreams.serdes._framing import (
    References,
    RegistrySerde,
    SchemaText,
    Subject,
    given_definition,
    record_classes,
    stopping,
)
from asyncstreams.serdes._plain import Convert, builder, flatten_nested
from asyncstreams.serdes._registry import Definition, Schema, SchemaRegistry, Use

# fastavro takes these as they are where the schema has the logical type. Anywhere else they are written as text.
_LOGICAL = {
    "timestamp-": datetime.datetime,
    "local-timestamp-": datetime.datetime,
    'date"': datetime.date,
    "time-": datetime.time,
    'decimal"': decimal.Decimal,
}


class Avro(RegistrySerde):
    """Avro in the Schema Registry's wire format. Without `schema`, one is derived from the type, in `namespace`."""

    _kind, _extra, _library = "AVRO", "avro", "fastavro"

    def __init__(
        self,
        registry: SchemaRegistry,
        schema: SchemaText | None = None,
        *,
        subject: Subject = "topic",
        use: Use = "register",
        references: References | None = None,
        namespace: str | None = None,
    ) -> None:
        super().__init__(registry, subject=subject, use=use)
        self._given = given_definition(self._kind, schema, references)
        self._namespace = namespace
        if self._given and namespace:
            raise UsageError("namespace= is for derived schemas. Put it in the schema that you give.")
        if self._given and not self._given.references:
            _standing_alone(Schema(self._kind, self._given.text))

    def _check(self, annotation: Any) -> None:
        for member in record_classes(annotation) or [annotation]:
            builder(member)

    def _define(self, annotation: Any) -> tuple[Definition, str | None]:
        definition = self._given or Definition(self._kind, json.dumps(derive(annotation, self._namespace)))
        return definition, record_name(json.loads(definition.text))

    def _writer(self, schema: Schema, annotation: Any, declared: Any) -> Encode:
        import fastavro
        from fastavro.validation import ValidationError

        whole = _standing_alone(schema)
        parsed, named = _parse(whole)
        if _is_bytes(parsed):
            return _raw_bytes
        text = json.dumps(whole)
        native = (bytes, bytearray, *(kind for name, kind in _LOGICAL.items() if f'"logicalType": "{name}' in text))
        flatten = functools.partial(msgspec.to_builtins, builtin_types=native, enc_hook=flatten_nested)
        branches = Branches(parsed, named, declared)

        def write(value: Any) -> bytes:
            plain, out = flatten(value), io.BytesIO()
            if branches.is_needed:
                plain = branches.name(value, plain)
            try:
                # The writer alone would round a float into a long, and take anything for a boolean.
                fastavro.validate(plain, parsed)
            except ValidationError as error:
                fields = sorted({str(item.field or "the value") for item in error.errors})
                raise ValueError(f"The Avro schema does not admit what is in {', '.join(fields)}.") from None
            fastavro.schemaless_writer(out, parsed, plain)
            return out.getvalue()

        return write

    def _reader(self, schema: Schema, annotation: Any) -> Decode:
        import fastavro

        written, wanted = _standing_alone(schema), self._reader_schema()
        if wanted == written:
            wanted = None
        members = record_classes(annotation)
        if len(members) > 1 and (name := record_name(wanted or written)):
            annotation = _member_named(name, members)
        if _is_bytes(written):
            return builder(annotation)
        build: Convert
        if rival_classes(annotation):
            build = UnionReader(annotation, _parse(wanted or written)[1]).build
            written, wanted = (written, with_names(wanted)) if wanted else (with_names(written), None)
        else:
            build = builder(annotation)
        writers, readers = _parse(written)[0], wanted and _parse(wanted)[0]

        def read(payload: bytes) -> Any:
            try:
                plain = fastavro.schemaless_reader(io.BytesIO(payload), writers, readers)
            except (EOFError, IndexError) as error:
                raise ValueError("The Avro data is cut short, or does not follow the schema that it names.") from error
            return build(plain)

        return read

    def _reader_schema(self) -> Any:
        if self._given is None:
            return None
        try:
            return _standing_alone(self._registry._catalog.resolve(self._given))
        except UsageError as error:
            raise stopping(str(error)) from error


def _standing_alone(schema: Schema) -> Any:
    """The schema as valid data, with its references in it."""
    try:
        whole = inline(schema)
        _parse(whole)
    except Exception as error:
        raise UsageError(
            f"The Avro schema is not valid ({type(error).__name__}: {error}). A type from another subject must be "
            "in references=."
        ) from error
    return whole


def _parse(schema: Any) -> tuple[Any, dict[str, Any]]:
    """The schema as fastavro uses it, and its named types."""
    import fastavro

    named: dict[str, Any] = {}
    return fastavro.parse_schema(schema, named), named


def _member_named(name: str, members: tuple[type, ...]) -> type:
    named = [member for member in members if is_called(member, name)]
    if not named:
        raise no_class_error(name, members)
    if len(named) > 1:
        raise stopping(f"Two classes of one union are called {name}, so Avro cannot tell them apart. Rename one.")
    return named[0]


def _is_bytes(parsed: Any) -> bool:
    """Confluent's serializers write such a value as it is, without Avro's length before it."""
    return parsed in ("bytes", {"type": "bytes"})


def _raw_bytes(value: Any) -> bytes:
    if not isinstance(value, (bytes, bytearray)):
        raise TypeError(f"Expected bytes, got {type(value).__name__}.")
    return bytes(value)

"""What the registry's three formats share: a zero byte and a schema id before each payload, and subjects.

A format compiles one reader for each schema id that it meets, and one writer for each class that it is given. After
that a record costs one dict look-up. A union of classes is several kinds of record on one topic, each with a schema.

Whatever keeps a writer from being compiled would fail every record alike. It is raised through `Pending`, which
stops the app, because an ordinary exception would drain the topic into dead letters.
"""

import functools
import json
import types
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, ClassVar, Literal, NoReturn, Union, get_args, get_origin

from asyncstreams._api.errors import UsageError
from asyncstreams._codecs import Decode, Encode, Pending, take_apart, type_name
from asyncstreams._config.extras import require
from asyncstreams.serdes._registry import Definition, Reference, Schema, SchemaId, SchemaRegistry, Use
from asyncstreams.serdes._serde import Serde

Subject = Literal["topic", "record", "topic-record"] | Callable[[str, str | None, bool], str]
References = Mapping[str, str | tuple[str, int]]
SchemaText = str | Mapping[str, Any] | list[Any]

_MAX_ID = 2**31 - 1


class RegistrySerde(ABC):
    _kind: ClassVar[str]
    _extra: ClassVar[str]
    _library: ClassVar[str]

    def __init__(self, registry: SchemaRegistry, *, subject: Subject = "topic", use: Use = "register") -> None:
        require(self._library, self._extra)
        require("confluent_kafka.schema_registry", self._extra)
        if not isinstance(registry, SchemaRegistry):
            raise UsageError(f"{type(self).__name__} takes a SchemaRegistry(url) first, not {type(registry).__name__}.")
        if not callable(subject) and subject not in ("topic", "record", "topic-record"):
            raise UsageError(f'subject= is "topic", "record", "topic-record" or a function, not {subject!r}.')
        if use not in get_args(Use):
            raise UsageError(f'use= is "register", "lookup" or "latest", not {use!r}.')
        self._registry = registry
        self._subject = subject
        self._use = use

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._registry!r})"

    def bind(self, annotation: Any, topic: str, is_key: bool, /) -> Serde:
        self._check(annotation)
        return _Framed(self, annotation, topic, is_key)

    def encode(self, value: Any, /) -> NoReturn:
        raise self._unbound()

    def decode(self, data: bytes, /) -> NoReturn:
        raise self._unbound()

    def _unbound(self) -> UsageError:
        return UsageError(f"This serde needs a type and a topic: use it as Annotated[T, {type(self).__name__}(...)].")

    @abstractmethod
    def _check(self, annotation: Any) -> None:
        """Raise `UsageError` unless the type can be read."""

    @abstractmethod
    def _define(self, annotation: Any) -> tuple[Definition, str | None]:
        """The schema to write the type with, and its record name."""

    @abstractmethod
    def _writer(self, schema: Schema, annotation: Any, declared: Any) -> Encode:
        """`annotation` is the member of the `declared` type that is to be written."""

    @abstractmethod
    def _reader(self, schema: Schema, annotation: Any) -> Decode: ...


class _Framed:
    def __init__(self, serde: RegistrySerde, annotation: Any, topic: str, is_key: bool) -> None:
        self._serde = serde
        self._catalog = serde._registry._catalog
        self._annotation = annotation
        self._topic = topic
        self._is_key = is_key
        self._by_topic = f"{topic}-{'key' if is_key else 'value'}"
        self._readers: dict[bytes, Decode] = {}
        self._writers: dict[type, tuple[bytes, Encode]] = {}
        self._definitions: dict[type, tuple[str, Definition]] = {}

    def decode(self, data: bytes, /) -> Any:
        header = data[:5]
        reader = self._readers.get(header)
        if reader is None:
            reader = self._readers[header] = self._compile_reader(header)
        return reader(data[5:])

    def encode(self, value: Any, /) -> bytes:
        found = self._writers.get(type(value))
        if found is None:
            found = self._writers[type(value)] = self._compile_writer(type(value))
        return found[0] + found[1](value)

    def _compile_reader(self, header: bytes) -> Decode:
        if len(header) < 5 or header[0] != 0:
            raise ValueError(
                "The data does not start with a zero magic byte and a schema id, "
                f"so no Schema Registry serializer wrote it. Is {type(self._serde).__name__} the topic's format?"
            )
        schema_id = int.from_bytes(header[1:])
        if schema_id > _MAX_ID:  # A registry would not say that it is unknown, but that the URL is wrong.
            raise ValueError(f"The record's schema id, {schema_id}, is too large for any registry to have given it.")
        schema = self._catalog.by_id(SchemaId(schema_id, self._by_topic, self._serde._kind), self._subject_to_read)
        if schema.kind != self._serde._kind:
            raise ValueError(f"The record's schema, {schema_id}, is {schema.kind} and not {self._serde._kind}.")
        return self._serde._reader(schema, self._annotation)

    @functools.cached_property
    def _subject_to_read(self) -> str | None:
        """The subject that this place would write. The registry needs it only to find the context of an id."""
        strategy = self._serde._subject
        if strategy == "topic":
            return self._by_topic
        # An app that only reads need not be able to name its records.
        with suppress(Exception):
            return self._place(next(iter(record_classes(self._annotation)), self._annotation))[0]
        with suppress(Exception):
            return strategy(self._topic, None, self._is_key) if callable(strategy) else None
        return None

    def _compile_writer(self, kind: type) -> tuple[bytes, Encode]:
        member = self._member_for(kind)
        try:
            if kind not in self._definitions:
                self._definitions[kind] = self._place(member)
            subject, definition = self._definitions[kind]
            schema_id, schema = self._catalog.for_writing(subject, definition, self._serde._use)
            if schema.kind != definition.kind:
                raise UsageError(f"the schema of subject {subject!r} is {schema.kind} and not {definition.kind}.")
            self._catalog.remember(SchemaId(schema_id, self._by_topic, schema.kind), schema)
            return b"\0" + schema_id.to_bytes(4), self._serde._writer(schema, member, self._annotation)
        except Exception as error:
            raise stopping(f"Cannot write {type_name(member)} to {self._topic!r}: {error}") from error

    def _member_for(self, kind: type) -> Any:
        members = record_classes(self._annotation)
        for ancestor in kind.__mro__:
            if ancestor in members:
                return ancestor
        if members:
            raise TypeError(f"Expected {type_name(self._annotation)}, got {kind.__name__}.")
        return self._annotation

    def _place(self, member: Any) -> tuple[str, Definition]:
        strategy = self._serde._subject
        if self._serde._use == "latest" and strategy == "topic":
            return self._by_topic, Definition(self._serde._kind, "")
        try:
            definition, record = self._serde._define(member)
        except UsageError:
            if not (self._serde._use == "latest" and callable(strategy)):
                raise
            definition, record = Definition(self._serde._kind, ""), None
        if callable(strategy):
            return strategy(self._topic, record, self._is_key), definition
        if strategy == "topic":
            return self._by_topic, definition
        if record is None:
            raise UsageError(f'subject="{strategy}" needs a record name (in JSON Schema, a title), and it has none.')
        return record if strategy == "record" else f"{self._topic}-{record}", definition


def stopping(message: str) -> Pending:
    """What a codec raises to stop the app, and to leave the record as it is."""

    async def wait() -> None:
        raise UsageError(message)

    return Pending(wait)


def record_classes(annotation: Any) -> tuple[type, ...]:
    """The classes that a value must be an instance of, if the type is a class with fields or a union of them."""
    base = take_apart(annotation).base
    members = get_args(base) if get_origin(base) in (Union, types.UnionType) else (base,)
    signs = ("__struct_fields__", "__dataclass_fields__", "__pydantic_validator__", "DESCRIPTOR")
    if all(isinstance(member, type) and any(hasattr(member, sign) for sign in signs) for member in members):
        return members
    return ()


def given_definition(kind: str, schema: SchemaText | None, references: References | None) -> Definition | None:
    """The `schema=` and `references=` arguments of a format whose schemas are JSON."""
    if schema is None:
        if references:
            raise UsageError("references= needs the schema= that refers to them.")
        return None
    try:
        text = schema if isinstance(schema, str) else json.dumps(schema)
        json.loads(text)
    except (TypeError, ValueError) as error:
        raise UsageError(f"schema= takes the schema itself, as JSON text or a dict: {error}") from error
    found = (
        Reference(name, target) if isinstance(target, str) else Reference(name, *target)
        for name, target in (references or {}).items()
    )
    return Definition(kind, text, tuple(found))

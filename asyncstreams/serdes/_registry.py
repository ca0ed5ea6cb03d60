"""A Schema Registry, and everything that this process has learnt from it."""

import asyncio
import base64
import os
import re
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, Literal
from urllib.parse import unquote, urlsplit

from asyncstreams._api.durations import seconds
from asyncstreams._api.errors import AsyncStreamsError, UsageError
from asyncstreams._codecs import Pending
from asyncstreams.serdes._connection import Connection
from asyncstreams.serdes._flight import Flights

Use = Literal["register", "lookup", "latest"]
Path = str | os.PathLike[str]

_SCHEMA_NOT_FOUND = 40403
# An id that is unknown now may be registered later, and its dead letters replayed.
_UNKNOWN_FOR = 5.0


@dataclass(frozen=True, slots=True)
class Reference:
    """A schema that another names. With a `definition` it is ours to register; without, it is there already."""

    name: str
    subject: str
    version: int | Literal["latest"] = "latest"
    definition: "Definition | None" = None


@dataclass(frozen=True, slots=True)
class Definition:
    """A schema as the app has it. `kind` is the registry's name for the format."""

    kind: str
    text: str
    references: tuple[Reference, ...] = ()


@dataclass(frozen=True, slots=True)
class Schema:
    """A schema with the text of all that it refers to, by name."""

    kind: str
    text: str
    referenced: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class SchemaId:
    """Each of a registry's contexts counts from 1, so a number names a schema only in its `place`, as `orders-key`."""

    number: int
    place: str
    kind: str  # The format that is expected, and so the form in which the schema is asked for.


class SchemaRegistry:
    """The address of a Confluent-compatible Schema Registry. It connects on a cache miss, and needs no closing.

    `url` may list several nodes, with commas between them.
    """

    def __init__(
        self,
        url: str,
        *,
        username: str | None = None,
        password: str | None = None,
        ssl_cafile: Path | None = None,
        ssl_certfile: Path | None = None,
        ssl_keyfile: Path | None = None,
        ssl_password: str | None = None,
        timeout: float | timedelta = 10,
    ) -> None:
        url, username, password = _split_credentials(url, username, password)
        if ssl_certfile is None and (ssl_keyfile or ssl_password):
            raise UsageError("The registry's ssl_keyfile= and ssl_password= need ssl_certfile=.")
        if (ssl_cafile or ssl_certfile) and "http://" in url:
            raise UsageError(f"TLS options need an https:// URL, but the registry's is {url}.")
        login = None if username is None else f"{username}:{password}"
        config = {
            "timeout": seconds(timeout, "The registry's timeout"),
            "basic.auth.user.info": login,
            "ssl.ca.location": ssl_cafile and os.fspath(ssl_cafile),
            "ssl.certificate.location": ssl_certfile and os.fspath(ssl_certfile),
            "ssl.key.location": ssl_keyfile and os.fspath(ssl_keyfile),
            # Given no password at all, OpenSSL would ask the terminal for that of an encrypted key.
            "ssl.key.password": (ssl_password or "") if ssl_certfile else None,
        }
        secrets = [login and base64.b64encode(login.encode()).decode(), password, ssl_password]
        config = {name: value for name, value in config.items() if value is not None}
        self._catalog = Catalog(Connection(url, config, [secret for secret in secrets if secret]))

    def __repr__(self) -> str:
        return f"SchemaRegistry({self._catalog.url!r})"


def _split_credentials(urls: str, username: str | None, password: str | None) -> tuple[str, str | None, str | None]:
    """Take `user:password@` out of the URLs, which are logged."""
    clean = []
    for url in urls.split(","):
        try:
            parts = urlsplit(url.strip())
            valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            valid = False
        if not valid or parts.query or parts.fragment or "@" in parts.path:
            raise UsageError(
                "A registry's URL looks like http://host:8081 or https://host. "
                "Give a password with special characters as password=."
            )
        if parts.username is not None:
            login = unquote(parts.username), unquote(parts.password or "")
            if (username, password) not in ((None, None), login):
                raise UsageError("Give the registry's credentials once: in the URL, or as username= and password=.")
            username, password = login
        clean.append(parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl().rstrip("/"))
    if (username is None) != (password is None):
        raise UsageError("The registry's username= and password= go together.")
    return ",".join(clean), username, password


class Catalog:
    """Each question is answered from memory, or raises `Pending` and is answered the next time that it is asked."""

    def __init__(self, connection: Connection) -> None:
        self.url = connection.url
        self._connection = connection
        self._flights = Flights()
        self._answers: dict[Hashable, Any] = {}
        self._unknown: dict[SchemaId, tuple[asyncio.AbstractEventLoop, float]] = {}

    def by_id(self, schema_id: SchemaId, subject: str | None) -> Schema:
        if schema_id in self._answers:
            schema: Schema = self._answers[schema_id]
            return schema
        if self._is_unknown(schema_id):
            raise ValueError(
                f"The schema registry at {self.url} has no schema with the record's id, {schema_id.number}."
            )

        async def request(client: Any) -> None:
            try:
                found = await client.get_schema(schema_id.number, subject, fmt=_text_format(schema_id.kind))
            except Exception as error:
                # Only this code speaks of the id. A bare 404 is more likely a wrong URL.
                if getattr(error, "error_code", None) != _SCHEMA_NOT_FOUND:
                    raise
                self._note_unknown(schema_id)
            else:
                self._answers[schema_id] = await _with_references(client, found, subject)

        raise self._pending(schema_id, f"fetch schema {schema_id.number}", request)

    def remember(self, schema_id: SchemaId, schema: Schema) -> None:
        """What this process writes, it can read with no wait."""
        self._answers.setdefault(schema_id, schema)

    def for_writing(self, subject: str, definition: Definition, use: Use) -> tuple[int, Schema]:
        """The id and schema that records under `subject` are written with."""
        key = (subject, definition, use)
        if key in self._answers:
            answer: tuple[int, Schema] = self._answers[key]
            return answer

        async def request(client: Any) -> None:
            if use == "latest":
                found = await client.get_latest_version(subject, fmt=_text_format(definition.kind))
            else:
                found = await _enrol(client, subject, definition, use)
            if found.schema.rule_set is not None:
                raise AsyncStreamsError(
                    f"The schema of subject {subject!r} has rules, such as field encryption, which asyncstreams "
                    "does not run. Writing without them could expose data, so use a subject that has none."
                )
            self._answers[key] = found.schema_id, await _with_references(client, found.schema, subject)

        verb = {"register": "register the", "lookup": "look up the", "latest": "fetch the latest"}[use]
        raise self._pending(key, f"{verb} schema of subject {subject!r}", request, writes=True)

    def resolve(self, definition: Definition) -> Schema:
        """One of the app's own schemas, with its references."""
        if not definition.references:
            return Schema(definition.kind, definition.text)
        if definition in self._answers:
            schema: Schema = self._answers[definition]
            return schema

        async def request(client: Any) -> None:
            self._answers[definition] = await _with_references(client, await _pinned(client, definition, "lookup"))

        subjects = ", ".join(repr(reference.subject) for reference in definition.references)
        raise self._pending(definition, f"fetch the referenced subjects {subjects}", request)

    def _pending(
        self, key: Hashable, purpose: str, request: Callable[[Any], Awaitable[None]], *, writes: bool = False
    ) -> Pending:
        async def wait() -> None:
            if key not in self._answers and not (isinstance(key, SchemaId) and self._is_unknown(key)):
                await self._flights.join(key, lambda: self._connection.call(purpose, request, writes=writes))

        return Pending(wait)

    def _is_unknown(self, schema_id: SchemaId) -> bool:
        if schema_id not in self._unknown:
            return False
        loop, until = self._unknown[schema_id]
        return not loop.is_closed() and loop.time() < until

    def _note_unknown(self, schema_id: SchemaId) -> None:
        self._unknown.pop(schema_id, None)
        while self._unknown and not self._is_unknown(oldest := next(iter(self._unknown))):
            del self._unknown[oldest]
        loop = asyncio.get_running_loop()
        self._unknown[schema_id] = loop, loop.time() + _UNKNOWN_FOR


def _text_format(kind: str) -> str | None:
    """Protobuf schemas come as descriptors, since Python cannot parse .proto text."""
    return "serialized" if kind == "PROTOBUF" else None


async def _enrol(client: Any, subject: str, definition: Definition, use: Use) -> Any:
    """The registry's entry for a definition, which is registered first if `use` allows."""
    from confluent_kafka.schema_registry import RegisteredSchema

    schema = await _pinned(client, definition, use)
    if use == "lookup":
        return await client.lookup_schema(subject, schema)
    found = await client.register_schema_full_response(subject, schema)
    if found.schema.rule_set is not None:
        return found
    return RegisteredSchema(subject=subject, version=found.version, schema_id=found.schema_id, guid=None, schema=schema)


async def _pinned(client: Any, definition: Definition, use: Use) -> Any:
    """The definition as Confluent's client takes it, with a version number on every reference."""
    from confluent_kafka.schema_registry import Schema, SchemaReference

    references = []
    for reference in definition.references:
        if reference.definition is None:
            found = await client.get_version(reference.subject, reference.version)
        else:
            schema = await _pinned(client, reference.definition, use)
            if use == "register":
                await client.register_schema(reference.subject, schema)
            found = await client.lookup_schema(reference.subject, schema)
        references.append(SchemaReference(reference.name, reference.subject, found.version))
    return Schema(definition.text, definition.kind, references)


async def _with_references(client: Any, schema: Any, subject: str | None = None) -> Schema:
    kind = schema.schema_type or "AVRO"
    referenced: dict[str, str] = {}
    # A Protobuf message is read by its generated class, which has its imports already.
    queue = [] if kind == "PROTOBUF" else [(each, subject) for each in schema.references or ()]
    for reference, parent in queue:
        if reference.name not in referenced:
            target = _in_context_of(parent, reference.subject)
            found = await client.get_version(target, reference.version, deleted=True)
            referenced[reference.name] = found.schema.schema_str
            queue.extend((each, target) for each in found.schema.references or ())
    return Schema(kind, schema.schema_str, referenced)


def _in_context_of(parent: str | None, subject: str) -> str:
    """A context is a prefix like `:.eu:`. A reference that has none is in that of the schema which makes it."""
    context = re.match(r":\.[^:]*:", parent or "")
    return context[0] + subject if context and not subject.startswith(":.") else subject

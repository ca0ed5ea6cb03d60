"""From a record's bytes to JSON, by the codecs that the topology has for its topic."""

import base64
from contextlib import suppress

import msgspec

from asyncstreams._api.errors import AsyncStreamsError, UsageError
from asyncstreams._broker.protocol import Headers
from asyncstreams._cli.daily.shell import Row
from asyncstreams._codecs import Codec, Pending, by_own_type, codec_for
from asyncstreams._config.settings import Settings, topic_name
from asyncstreams._formats import names
from asyncstreams._operators.routes import Routes
from asyncstreams._plan import Plan

_encode = by_own_type("", as_json=True).encode
_LONGEST_ERROR = 500


class Decoder:
    def __init__(self, plan: Plan, settings: Settings) -> None:
        self._routes = Routes(plan, settings)
        self._group = settings.group
        entries = [entry for stage in plan.stages for _, entry in stage.entries if entry.kind == "repartition"]
        self.repartitions = {entry.topics[0]: entry for entry in entries}
        self._codecs: dict[str, tuple[Codec, Codec]] = {}

    async def key(self, topic: str, data: bytes | None) -> Row:
        return await _field("key", self._codecs_of(topic)[0], data)

    async def value(self, topic: str, data: bytes | None) -> Row:
        return await _field("value", self._codecs_of(topic)[1], data)

    async def fields(self, topic: str, key: bytes | None, value: bytes | None) -> Row:
        return await self.key(topic, key) | await self.value(topic, value)

    def _codecs_of(self, topic: str) -> tuple[Codec, Codec]:
        if topic not in self._codecs:
            self._codecs[topic] = self._find(topic_name(topic, "The topic"))
        return self._codecs[topic]

    def _find(self, topic: str) -> tuple[Codec, Codec]:
        if entry := self.repartitions.get(topic):
            return codec_for(entry.key, topic, is_key=True), codec_for(entry.value, topic)
        if topic not in self._routes.named and names.is_internal(self._group, topic):
            return by_own_type(topic), by_own_type(topic)
        route = self._routes.of(topic)
        return route.key_codec, route.value_codec


async def _field(name: str, codec: Codec, data: bytes | None) -> Row:
    """Bytes that do not decode are shown as they are, and a second field says why."""
    if data is None:
        return {name: None}
    while True:
        try:
            return {name: as_json(codec.decode(data))}
        except Pending as pending:
            await pending.wait()
        except UsageError:  # The topology gives no type.
            return {name: _guessed(data)}
        except AsyncStreamsError:
            raise
        except Exception as error:
            problem = f"It is no {codec.name}: {error}"[:_LONGEST_ERROR]
            return {name: _raw(data), f"{name}_error": problem.encode(errors="backslashreplace").decode()}


def as_json(value: object) -> object:
    """A value that JSON cannot hold is shown as Python would show it."""
    if isinstance(value, bytes):
        return _raw(value)
    try:
        return msgspec.Raw(_encode(value).replace(b"\n", b" "))
    except (TypeError, ValueError):
        return ascii(value)


def header_rows(headers: Headers) -> list[tuple[str, object]]:
    return [(name, None if value is None else _raw(value)) for name, value in headers]


def _guessed(data: bytes) -> object:
    with suppress(ValueError, RecursionError, msgspec.DecodeError):
        return msgspec.Raw(msgspec.json.format(data.decode(), indent=-1))
    return _raw(data)


def _raw(data: bytes) -> object:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return {"base64": base64.b64encode(data).decode()}

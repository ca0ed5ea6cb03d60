"""The codecs that a topology has for a topic, for records that are sent there directly.

A topic that the app reads is written as its source reads it, and one that a sink writes as that sink does. Any other
takes each key and value as its own type says.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from asyncstreams._api.errors import UsageError
from asyncstreams._codecs import Codec, by_own_type, codec_for
from asyncstreams._config.settings import Settings, topic_name
from asyncstreams._formats import names
from asyncstreams._plan import UNKNOWN, Input, Node, Plan


class OwnKey(NamedTuple):
    """The key of the record that a handler has in hand."""

    data: bytes | None
    codec: Codec


@dataclass(frozen=True)
class Route:
    topic: str
    key_codec: Codec
    value_codec: Codec
    reader: Input | None = None  # The app's own source or table.
    keeps_keys: bool = False  # Whether an `OwnKey` goes out as the bytes that it is.
    takes_none: bool = True

    def encode(self, key: Any, value: Any) -> tuple[bytes | None, bytes | None]:
        """Raises `UsageError` for what does not fit the topic, and `Pending` if a codec needs I/O first."""
        data = self._written("key", self.key_codec, self._key, key)
        if data is None and self.reader and self.reader.kind != "source":
            raise UsageError(f"Cannot send to {self.topic}. It is read as a table, so each record needs a key.")
        return data, self._written("value", self.value_codec, self._value, value)

    def _key(self, key: Any) -> bytes | None:
        if isinstance(key, OwnKey):
            if self.keeps_keys or key.data is None:
                return key.data
            key = key.codec.decode(key.data)
        return None if key is None else self.key_codec.encode(key)

    def _value(self, value: Any) -> bytes | None:
        return None if value is None and self.takes_none else self.value_codec.dump(value)

    def _written(self, what: str, codec: Codec, encode: Callable[[Any], bytes | None], given: Any) -> bytes | None:
        """Encoders take more than their type. What the app could not read back would stop it, so that is tried too."""
        try:
            data = encode(given)
            if self.reader and data is not None:
                codec.decode(data)
        except Exception as error:
            fault = "cannot be encoded" if codec.name == "Any" else f"does not fit its type, {codec.name}"
            raise UsageError(f"Cannot send to {self.topic}. The {what} {fault}: {error}") from error
        return data


class Routes:
    """`as_json` writes every type as a line of JSON, for a run on files."""

    def __init__(self, plan: Plan, settings: Settings, *, as_json: bool = False) -> None:
        self._readers = plan.outside_inputs
        self._sinks = [node for node in plan.nodes if node.kind == "sink" and node.topic]
        self._settings = settings
        self._as_json = as_json
        self.named = sorted({*plan.sinks, *(topic for reader in self._readers for topic in reader.topics)})

    def of(self, topic: str) -> Route:
        topic_name(topic, "The topic to send to")
        if topic not in self.named and names.is_internal(self._settings.group, topic):
            raise UsageError(f"Cannot send to {topic}. That is the name of an internal topic of the app.")
        if reader := self._reader(topic):
            value = self._codec(reader.value, topic)
            takes_none = value.nullable or reader.kind != "source"
            return Route(topic, self._codec(reader.key, topic, is_key=True), value, reader, takes_none=takes_none)
        return self._written_by([sink for sink in self._sinks if sink.topic == topic], topic)

    def _reader(self, topic: str) -> Input | None:
        if named := [reader for reader in self._readers if topic in reader.topics]:
            return named[0]
        if topic in self.named or topic == self._settings.dead_letter:  # No pattern takes these.
            return None
        return next((each for each in self._readers if any(one.fullmatch(topic) for one in each.patterns)), None)

    def _written_by(self, sinks: list[Node], topic: str) -> Route:
        """A sink without `key=` passes keys on in the format of the topic that they came from."""
        declared = [(sink.writes[0], topic) for sink in sinks if sink.writes[0] is not UNKNOWN]
        passed_on = [(sink.key_type, sink.key_topic) for sink in sinks if sink.key_type is not UNKNOWN]
        key, key_topic = [*declared, *passed_on, (UNKNOWN, topic)][0]
        value = next((sink.writes[1] for sink in sinks if sink.writes[1] is not UNKNOWN), UNKNOWN)
        return Route(
            topic,
            self._codec(key, key_topic, is_key=True),
            self._codec(value, topic),
            keeps_keys=not (declared or self._as_json),
            takes_none=value is UNKNOWN,
        )

    def _codec(self, annotation: Any, topic: str, *, is_key: bool = False) -> Codec:
        if annotation is UNKNOWN:
            return by_own_type(topic, as_json=self._as_json)
        return codec_for(annotation, topic, is_key=is_key, as_json=self._as_json)

"""Where a stream ends: encoding a value for its topic."""

from collections.abc import Callable
from typing import Any

from asyncstreams._api.record import HeaderPairs, header_pairs
from asyncstreams._broker.protocol import Headers
from asyncstreams._codecs import Codec, admits_none, by_own_type, codec_for
from asyncstreams._config.settings import topic_name
from asyncstreams._core.job import Item, Job, Operator
from asyncstreams._formats import stamps
from asyncstreams._operators.context import OperatorContext
from asyncstreams._operators.destination import Destination
from asyncstreams._plan import UNKNOWN


def passed_on(headers: Headers) -> list[tuple[str, bytes | None]]:
    return [header for header in headers if not header[0].startswith(stamps.RESERVED)]


class _Route:
    def __init__(self, destination: Destination, key_codec: Codec | None, codec: Codec) -> None:
        self.destination = destination
        self.key_codec = key_codec
        self.codec = codec
        self.encode: Callable[[Any], bytes | None] = codec.encode  # A user's serde may make a tombstone.


class Sink(Operator):
    def __init__(
        self,
        context: OperatorContext,
        topic: str | Callable[[Any], Any],
        key: Any,
        value: Any,
        headers: HeaderPairs | Callable[[Any], Any],
        upstream_nullable: bool,
    ) -> None:
        super().__init__(*context.identity)
        self._environment = context.environment
        self._destination = context.destination
        self._types = key, value
        self._headers = headers
        self._adds_headers = bool(headers)
        self._nullable = upstream_nullable if value is UNKNOWN else admits_none(value)
        self._routes: dict[str, _Route] = {}
        self._choose = topic if callable(topic) else None
        self._route = None if callable(topic) else self._route_to(topic)

    def apply(self, job: Job, item: Item) -> Operator | None:
        value = item.value
        key = item.key
        headers = item.headers
        route = self._route or self._chosen(value)
        if route.key_codec is not None and key is not None:
            key = route.key_codec.encode(item.key_codec.decode(key))
        if headers:
            headers = passed_on(headers)
        if self._adds_headers:
            added = self._headers
            headers = [*headers, *(header_pairs(added(value)) if callable(added) else added)]
        data = self._null(route) if value is None else route.encode(value)
        route.destination.send(job, key, data, item.timestamp, headers)
        return None

    def _null(self, route: _Route) -> bytes | None:
        return None if self._nullable else route.codec.dump(None)

    def _chosen(self, value: Any) -> _Route:
        topic: Any = self._choose(value) if self._choose else ""
        if not isinstance(topic, str) or topic not in self._routes:
            self._routes[topic] = self._route_to(topic_name(topic, "The topic that the sink's function returns"))
        return self._routes[topic]

    def _route_to(self, topic: str) -> _Route:
        key, value = self._types
        as_json = self._environment.as_json
        codec = by_own_type(topic, as_json=as_json) if value is UNKNOWN else codec_for(value, topic, as_json=as_json)
        if key is not UNKNOWN:
            key_codec: Codec | None = codec_for(key, topic, is_key=True, as_json=as_json)
        else:
            key_codec = by_own_type(topic, as_json=True) if as_json else None
        return _Route(self._destination(topic), key_codec, codec)

"""Where a stream ends: encoding a value for its topic."""

from collections.abc import Callable
from typing import Any

from asyncstreams._api.record import GivenHeaders, HeaderPairs, header_pairs
from asyncstreams._broker.protocol import Headers
from asyncstreams._codecs import Codec, admits_none, by_own_type, codec_for
from asyncstreams._config.settings import topic_name
from asyncstreams._formats import stamps
from asyncstreams._operators.context import OperatorContext
from asyncstreams._operators.destination import Destination
from asyncstreams._plan import UNKNOWN
from asyncstreams._scheduling.job import Item, Job, Operator


def passed_on(headers: Headers) -> list[tuple[str, bytes | None]]:
    return [header for header in headers if not header[0].startswith(stamps.RESERVED)]


class Sink(Operator):
    def __init__(
        self,
        site: OperatorContext,
        topic: str | Callable[[Any], str],
        key: Any,
        value: Any,
        headers: HeaderPairs | Callable[[Any], GivenHeaders],
        upstream_nullable: bool,
    ) -> None:
        super().__init__(*site.identity)
        self._host = site.host
        self._types = key, value
        self._headers = headers
        self._nullable = upstream_nullable if value is UNKNOWN else admits_none(value)
        self._routes: dict[str, tuple[Destination, Codec | None, Codec]] = {}
        self._choose = topic if callable(topic) else None
        self._route = None if callable(topic) else self._route_to(topic)
        # Set if records go out with their keys and headers as they came.
        self.direct: tuple[Destination, Callable[[Any], bytes]] | None = None
        if self._route and self._route[1] is None and not headers:
            self.direct = self._route[0], self._route[2].encode

    def apply(self, job: Job, item: Item) -> Operator | None:
        value, key, headers = item.value, item.key, item.headers
        destination, key_codec, codec = self._route or self._chosen(value)
        if key_codec is not None and key is not None:
            key = key_codec.encode(item.key_codec.decode(key))
        if headers:
            headers = passed_on(headers)
        if added := self._headers:
            headers = [*headers, *(header_pairs(added(value)) if callable(added) else added)]
        data = codec.encode(value) if value is not None else None if self._nullable else codec.dump(None)
        destination.send(job, key, data, item.timestamp, headers)
        return None

    def _chosen(self, value: Any) -> tuple[Destination, Codec | None, Codec]:
        topic = self._choose(value) if self._choose else ""
        if not isinstance(topic, str) or topic not in self._routes:
            self._routes[topic] = self._route_to(topic_name(topic, "The topic that the sink's function returns"))
        return self._routes[topic]

    def _route_to(self, topic: str) -> tuple[Destination, Codec | None, Codec]:
        key, value = self._types
        as_json = self._host.environment.as_json
        codec = by_own_type(topic, as_json=as_json) if value is UNKNOWN else codec_for(value, topic, as_json=as_json)
        if key is not UNKNOWN:
            key_codec: Codec | None = codec_for(key, topic, is_key=True, as_json=as_json)
        else:
            key_codec = by_own_type(topic, as_json=True) if as_json else None
        return self._host.destination(topic), key_codec, codec

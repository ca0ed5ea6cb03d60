"""Where a stage begins and ends: decoding, sinks and repartitions."""

from collections.abc import Callable
from typing import Any

from asyncstreams._broker.protocol import Headers
from asyncstreams._codecs import Codec, admits_none, by_own_type, codec_for
from asyncstreams._durations import DAWN, epoch_ms
from asyncstreams._formats import stamps
from asyncstreams._operators.destination import Destination
from asyncstreams._operators.site import Site
from asyncstreams._plan import Input
from asyncstreams._record import GivenHeaders, HeaderPairs, header_pairs
from asyncstreams._scheduling.job import Item, Job, Operator
from asyncstreams._settings import topic_name

UNKNOWN: Any = type("Unknown", (), {"__repr__": lambda _: "..."})()  # A type that nothing tells.

# Kafka's own default for how far ahead a record's timestamp may be.
_MOST_AHEAD = 3_600_000


def passed_on(headers: Headers) -> list[tuple[str, bytes | None]]:
    return [header for header in headers if not header[0].startswith(stamps.RESERVED)]


class Source(Operator):
    """Decodes the values of one topic."""

    def __init__(self, site: Site, entry: Input, topic: str) -> None:
        super().__init__(*site.identity)
        as_json = site.host.environment.as_json and entry.kind != "repartition"
        self.key_codec = codec_for(entry.key, topic, is_key=True)
        self.codec = codec_for(entry.value, topic, as_json=as_json)
        self.decode = self.codec.decode
        self._host = site.host
        self._topic = topic
        self.expects_keys = entry.order == "key"
        self._timestamp = entry.timestamp
        self.timed = entry.timestamp is not None or (site.stage.timed and entry.kind != "repartition")
        self._latest = -1

    def apply(self, job: Job, item: Item) -> Operator | None:
        data = item.value
        value = self.codec.load(None) if data is None else self.decode(data)
        if self.timed:
            timestamp = item.timestamp if self._timestamp is None or data is None else epoch_ms(self._timestamp(value))
            if not 0 <= timestamp <= self._latest:
                self._check(timestamp)
            item.timestamp = timestamp
        if item.key is None and self.expects_keys:
            self.expects_keys = False
            message = "%s has records with a null key, which run in no order. Give them keys, or set order=."
            self._host.warn_rarely(self, message, self._topic)
        item.value = value
        return self.next

    def _check(self, timestamp: int) -> None:
        self._latest = self._host.environment.wall() + _MOST_AHEAD
        if timestamp < 0:
            raise ValueError(f"The timestamp {timestamp} is before 1970. Check the producer, or timestamp=.")
        if timestamp > self._latest:
            raise ValueError(
                f"The timestamp {timestamp} is more than an hour ahead of the clock, and would close every window. "
                "It must be in epoch milliseconds. Check the producer's clock, or timestamp=."
            )


class Sink(Operator):
    def __init__(
        self,
        site: Site,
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


class Repartition(Operator):
    def __init__(self, site: Site, topic: str, value: Any) -> None:
        super().__init__(*site.identity)
        self._codec = codec_for(value, topic)
        self._destination = site.host.destination(topic)
        self._lag = site.node.lag

    def apply(self, job: Job, item: Item) -> Operator | None:
        flags = (stamps.LEADS if job.leads else 0) | (stamps.REPLAYED if job.replayed else 0)
        stamp = stamps.encode_stamp(flags, max(DAWN, job.stamp - self._lag), job.task.origin, job.id(item.path))
        headers = [*passed_on(item.headers), (stamps.STAMP, stamp)]
        self._destination.send(job, item.key, self._codec.dump(item.value), item.timestamp, headers)
        return None

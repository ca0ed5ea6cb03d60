"""The requests that ask one node who leads what: Metadata, and FindCoordinator for many keys at once."""

from collections.abc import Collection
from io import BytesIO
from struct import Struct
from typing import Any, NamedTuple

from aiokafka.protocol.types import CompactString, UnsignedVarInt32
from aiokafka.structs import BrokerMetadata

from asyncstreams._broker.kafka.wire import INT, Answers, Packed, text

COMPACT = CompactString("utf-8")
NO_TAGS = b"\0"
_NO_ID = bytes(16)


def compact_count(count: int) -> bytes:
    encoded: bytes = UnsignedVarInt32.encode(count + 1)
    return encoded


class Leadership(NamedTuple):
    leader: int  # Negative if there is none.
    epoch: int  # Negative if the broker is too old to say.
    replicas: bytes  # This and the next are node ids of four bytes each.
    in_sync: bytes


class TopicView(NamedTuple):
    code: int
    id: bytes  # Empty if the broker is too old to say.
    internal: bool
    partitions: dict[int, Leadership]


class View(NamedTuple):
    """The cluster as one node believes it to be."""

    throttle_time_ms: int
    brokers: list[Any]
    controller: int
    topics: dict[str, TopicView]

    def __repr__(self) -> str:
        return f"View({len(self.brokers)} brokers, {len(self.topics)} topics)"

    def to_object(self) -> dict[str, Any]:
        """In the shape that aiokafka's admin client returns."""
        brokers = [dict(zip(("node_id", "host", "port", "rack"), broker, strict=True)) for broker in self.brokers]
        topics = [_describe(name, topic) for name, topic in self.topics.items()]
        return {"brokers": brokers, "controller_id": self.controller, "topics": topics}


def _describe(name: str, topic: TopicView) -> dict[str, Any]:
    partitions = [
        {"error_code": 0, "partition": number, "leader": leader, "replicas": _nodes(replicas), "isr": _nodes(in_sync)}
        for number, (leader, _, replicas, in_sync) in topic.partitions.items()
    ]
    return {"error_code": topic.code, "topic": name, "is_internal": topic.internal, "partitions": partitions}


def _nodes(packed: bytes) -> list[int]:
    return [node for (node,) in INT.iter_unpack(packed)]


class Fields:
    """Reads the fields whose encoding differs in the flexible versions."""

    def __init__(self, data: BytesIO, flexible: bool) -> None:
        self.read = data.read
        self._data = data
        self._flexible = flexible

    def short(self) -> int:
        return int.from_bytes(self.read(2), signed=True)

    def integer(self) -> int:
        return int.from_bytes(self.read(4), signed=True)

    def count(self) -> int:
        return self._varint() - 1 if self._flexible else self.integer()

    def text(self) -> str:
        size = self._varint() - 1 if self._flexible else self.short()
        return self.read(max(size, 0)).decode()

    def nodes(self) -> bytes:
        return self.read(INT.size * max(self.count(), 0))

    def skip_tags(self) -> None:
        for _ in range(self._varint() if self._flexible else 0):
            self._varint()
            self.read(self._varint())

    def _varint(self) -> int:
        (first,) = self.read(1)
        return first if first < 0x80 else first & 0x7F | self._varint() << 7


class Metadata(Packed):
    """Asks about the topics, or about all for None. It creates nothing."""

    API_KEY = 3
    VERSIONS = range(4, 13)
    FLEXIBLE_FROM = 9
    _PARTITION = Struct(">2xii")  # Number and leader, after an error code that only repeats that there is no leader.

    def __init__(self, topics: Collection[str] | None) -> None:
        self._topics = topics

    def encode(self) -> bytes:
        version, topics = self.API_VERSION, self._topics
        count = -1 if topics is None else len(topics)
        # Whether to create topics, and whether to list the operations allowed on the cluster and on each topic.
        refusals = bytes(1 + (8 <= version <= 10) + (version >= 8))
        if not self.flexible:
            return b"".join((INT.pack(count), *map(text, topics or ()), refusals))
        names = [(_NO_ID if version >= 10 else b"") + COMPACT.encode(topic) + NO_TAGS for topic in topics or ()]
        return b"".join((compact_count(count), *names, refusals, NO_TAGS))

    def decode(self, data: BytesIO) -> View:
        fields = Fields(data, self.flexible)
        throttle_ms = fields.integer()
        brokers = []
        for _ in range(fields.count()):
            brokers.append(BrokerMetadata(fields.integer(), fields.text(), fields.integer(), fields.text() or None))
            fields.skip_tags()
        fields.text()  # The cluster's id.
        controller = fields.integer()
        return View(throttle_ms, brokers, controller, dict(self._topic(fields) for _ in range(fields.count())))

    def _topic(self, fields: Fields) -> tuple[str, TopicView]:
        version = self.API_VERSION
        code = fields.short()
        name = fields.text()
        identity = fields.read(len(_NO_ID)) if version >= 10 else _NO_ID
        internal = fields.read(1) != b"\0"
        partitions = {}
        for _ in range(fields.count()):
            number, leader = self._PARTITION.unpack(fields.read(self._PARTITION.size))
            epoch = fields.integer() if version >= 7 else -1
            partitions[number] = Leadership(leader, epoch, fields.nodes(), fields.nodes())
            if version >= 5:
                fields.nodes()  # Those that are offline.
            fields.skip_tags()
        if version >= 8:
            fields.integer()  # The allowed operations.
        fields.skip_tags()
        return name, TopicView(code, b"" if identity == _NO_ID else identity, internal, partitions)


class FindCoordinators(Packed):
    """Its answer has each key, error code and node."""

    API_KEY = 10
    VERSIONS = range(4, 5)
    FLEXIBLE_FROM = 3

    def __init__(self, kind: int, keys: Collection[str]) -> None:
        self._kind = kind
        self._keys = keys

    def encode(self) -> bytes:
        count = compact_count(len(self._keys))
        return b"".join((bytes([self._kind]), count, *map(COMPACT.encode, self._keys), NO_TAGS))

    def decode(self, data: BytesIO) -> Answers:
        fields = Fields(data, flexible=True)
        throttle_ms = fields.integer()
        found = []
        for _ in range(fields.count()):
            key = fields.text()
            node = fields.integer()
            fields.text()  # Its host and port, which the metadata has too.
            fields.integer()
            found.append((key, fields.short(), node))
            fields.text()  # The error's message.
            fields.skip_tags()
        return Answers(throttle_ms, found)

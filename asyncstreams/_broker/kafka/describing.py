"""The requests that show a transaction from its two sides: the coordinator's, and a partition's. Kafka 3.0 has both."""

from collections.abc import Mapping, Sequence
from io import BytesIO
from struct import Struct
from typing import NamedTuple

from asyncstreams._broker.kafka.views import COMPACT, NO_TAGS, Fields, compact_count
from asyncstreams._broker.kafka.wire import INT, Answers, Packed


class Standing(NamedTuple):
    """What the coordinator knows of a transactional id."""

    throttle_time_ms: int
    error_code: int
    state: str
    producer: int
    epoch: int


class Open(NamedTuple):
    """A transaction whose end a partition has not seen."""

    epoch: int  # That of its producer's last write there.
    offset: int  # Its first.


class DescribeTransaction(Packed):
    API_KEY = 65
    VERSIONS = range(1)
    FLEXIBLE_FROM = 0
    _PRODUCER = Struct(">12xqh")  # Id and epoch, after the timeout and the start time.

    def __init__(self, transactional_id: str) -> None:
        self._id = transactional_id

    def encode(self) -> bytes:
        return b"".join((compact_count(1), COMPACT.encode(self._id), NO_TAGS))

    def decode(self, data: BytesIO) -> Standing:
        fields = Fields(data, flexible=True)
        throttle_ms = fields.integer()
        fields.count()
        code = fields.short()
        fields.text()  # The id.
        state = fields.text()
        return Standing(throttle_ms, code, state, *self._PRODUCER.unpack(fields.read(self._PRODUCER.size)))


class DescribeProducers(Packed):
    """Its answer has each partition, error code, and the open transactions by producer id."""

    API_KEY = 61
    VERSIONS = range(1)
    FLEXIBLE_FROM = 0
    _PRODUCER = Struct(">qi16xq")  # Id, epoch, and the first offset of its open transaction.

    def __init__(self, topics: Mapping[str, Sequence[int]]) -> None:
        self._topics = topics

    def encode(self) -> bytes:
        parts = [compact_count(len(self._topics))]
        for topic, numbers in self._topics.items():
            parts += (COMPACT.encode(topic), compact_count(len(numbers)), *map(INT.pack, numbers), NO_TAGS)
        return b"".join((*parts, NO_TAGS))

    def decode(self, data: BytesIO) -> Answers:
        fields = Fields(data, flexible=True)
        throttle_ms = fields.integer()
        partitions = []
        for _ in range(fields.count()):
            topic = fields.text()
            for _ in range(fields.count()):
                number, code = fields.integer(), fields.short()
                fields.text()  # The error's message.
                partitions.append(((topic, number), code, self._open(fields)))
                fields.skip_tags()
            fields.skip_tags()
        return Answers(throttle_ms, partitions)

    def _open(self, fields: Fields) -> dict[int, Open]:
        found = {}
        for _ in range(fields.count()):
            producer, epoch, offset = self._PRODUCER.unpack(fields.read(self._PRODUCER.size))
            fields.skip_tags()
            if offset >= 0:
                found[producer] = Open(epoch, offset)
        return found

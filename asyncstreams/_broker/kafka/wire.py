"""The requests that name many partitions, and their answers, packed a partition at a time.

aiokafka's codec makes a Python call for each field. With 200 partitions that costs milliseconds on every request,
even one that brings a single record. It also lacks the versions that carry leader epochs and topic ids.

Each class has what aiokafka's connection asks of a request, and of its answer's type.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from io import BytesIO
from struct import Struct
from typing import Any, ClassVar, NamedTuple, Self, TypeAlias

from aiokafka import errors
from aiokafka.protocol.api import RequestHeader_v1, RequestHeader_v2, ResponseHeader_v0, ResponseHeader_v1

SHORT, INT = Struct(">h"), Struct(">i")


class Packed:
    API_KEY: ClassVar[int]
    VERSIONS: ClassVar[range]
    FLEXIBLE_FROM: ClassVar[int] = 1000  # The first version with compact strings and tagged fields.
    API_VERSION: int

    def __repr__(self) -> str:
        return type(self).__name__

    def prepare(self, offered: Mapping[int, tuple[int, int]]) -> Self:
        """Chooses the latest version that both sides speak."""
        lowest, highest = offered.get(self.API_KEY, (0, -1))
        self.API_VERSION = min(highest, self.VERSIONS[-1])
        if max(lowest, self.VERSIONS[0]) > self.API_VERSION:
            has = f"versions {lowest} to {highest}" if self.API_KEY in offered else "none"
            needed = f"one of versions {self.VERSIONS[0]} to {self.VERSIONS[-1]}"
            raise errors.IncompatibleBrokerVersion(f"{self!r} requests need {needed}, and this broker offers {has}")
        return self

    @property
    def flexible(self) -> bool:
        return self.API_VERSION >= self.FLEXIBLE_FROM

    @property
    def RESPONSE_TYPE(self) -> Self:
        return self

    def build_request_header(self, correlation_id: int, client_id: str) -> Any:
        return (RequestHeader_v2 if self.flexible else RequestHeader_v1)(self, correlation_id, client_id)

    def parse_response_header(self, data: BytesIO) -> Any:
        return (ResponseHeader_v1 if self.flexible else ResponseHeader_v0).decode(data)


def text(value: str | None) -> bytes:
    if value is None:
        return SHORT.pack(-1)
    encoded = value.encode()
    return SHORT.pack(len(encoded)) + encoded


def by_topic(entries: Iterable[tuple[str, Any]]) -> list[tuple[str, list[Any]]]:
    """The entries of each topic together, as requests list them."""
    topics = defaultdict(list)
    for topic, entry in entries:
        topics[topic].append(entry)
    return list(topics.items())


def _topics(data: BytesIO) -> Iterator[tuple[str, int]]:
    """The name and partition count of each topic in an answer. The caller reads the partitions."""
    for _ in range(*INT.unpack(data.read(4))):
        name = data.read(*SHORT.unpack(data.read(2))).decode()
        yield name, INT.unpack(data.read(4))[0]


class Answers(NamedTuple):
    throttle_time_ms: int
    partitions: list[Any]

    def __repr__(self) -> str:
        return f"Answers({len(self.partitions)} partitions)"


# A topic, and the number, leader epoch, offset and most bytes of each partition.
Wanted: TypeAlias = tuple[str, Sequence[tuple[int, int, int, int]]]
# Topic and number, error code, high watermark, last stable offset, aborted transactions, records.
FetchAnswer: TypeAlias = tuple[tuple[str, int], int, int, int, Sequence[tuple[int, int]], bytes]


class Fetch(Packed):
    API_KEY = 1
    VERSIONS = range(4, 12)
    _LIMITS = Struct(">iiiib")  # Replica, wait, least bytes, most bytes, isolation.
    _NO_SESSION = Struct(">ii").pack(0, -1)
    _WANTED_V4, _WANTED_V5, _WANTED_V9 = Struct(">iqi"), Struct(">iqqi"), Struct(">iiqqi")
    _ANSWER_V4, _ANSWER_V5 = Struct(">ihqqi"), Struct(">ihqq8xi")  # Number, error, end, stable end, aborted count.
    _ABORTED = Struct(">qq")  # Producer, first offset.
    _SIZE_V11 = Struct(">4xi")  # After the preferred replica.

    def __init__(self, wait_ms: int, least: int, most: int, isolation: int, topics: Sequence[Wanted]) -> None:
        self.wait = wait_ms / 1000
        self._limits = self._LIMITS.pack(-1, wait_ms, least, most, isolation)
        self._topics = topics

    def encode(self) -> bytes:
        version = self.API_VERSION
        parts = [self._limits, self._NO_SESSION if version >= 7 else b"", INT.pack(len(self._topics))]
        for topic, wanted in self._topics:
            parts += (text(topic), INT.pack(len(wanted)))
            if version >= 9:
                parts += [self._WANTED_V9.pack(number, epoch, at, -1, size) for number, epoch, at, size in wanted]
            elif version >= 5:
                parts += [self._WANTED_V5.pack(number, at, -1, size) for number, _, at, size in wanted]
            else:
                parts += [self._WANTED_V4.pack(number, at, size) for number, _, at, size in wanted]
        if version >= 7:
            parts.append(INT.pack(0))  # No forgotten topics.
        if version >= 11:
            parts.append(text(""))  # No rack.
        return b"".join(parts)

    def decode(self, data: BytesIO) -> Answers:
        read = data.read
        (throttle_ms,) = INT.unpack(read(4))
        if self.API_VERSION >= 7:
            read(6)  # The session and its error.
        answer = self._ANSWER_V5 if self.API_VERSION >= 5 else self._ANSWER_V4
        records_size = self._SIZE_V11 if self.API_VERSION >= 11 else INT
        partitions: list[FetchAnswer] = []
        for topic, count in _topics(data):
            for _ in range(count):
                number, code, end, stable, aborts = answer.unpack(read(answer.size))
                aborted = list(self._ABORTED.iter_unpack(read(aborts * self._ABORTED.size))) if aborts > 0 else ()
                (size,) = records_size.unpack(read(records_size.size))
                partitions.append(((topic, number), code, end, stable, aborted, read(size) if size > 0 else b""))
        return Answers(throttle_ms, partitions)


class Produce(Packed):
    """Its answer has each partition, error code, first offset, append time and log start."""

    API_KEY = 0
    VERSIONS = range(3, 8)
    _OPTIONS = Struct(">hii")  # Acknowledgements, timeout, topic count.
    _BATCH = Struct(">ii")  # Number, size.
    _ANSWER_V3, _ANSWER_V5 = Struct(">ihqq"), Struct(">ihqqq")

    def __init__(
        self, transactional_id: str | None, timeout_ms: int, topics: Mapping[str, Sequence[tuple[int, bytes]]]
    ) -> None:
        self._start = text(transactional_id) + self._OPTIONS.pack(-1, timeout_ms, len(topics))
        self._topics = topics

    def encode(self) -> bytes:
        parts = [self._start]
        for topic, batches in self._topics.items():
            parts += (text(topic), INT.pack(len(batches)))
            for number, batch in batches:
                parts += (self._BATCH.pack(number, len(batch)), batch)
        return b"".join(parts)

    def decode(self, data: BytesIO) -> Answers:
        answer = self._ANSWER_V5 if self.API_VERSION >= 5 else self._ANSWER_V3
        partitions = [
            ((topic, number), *fields)
            for topic, count in _topics(data)
            for number, *fields in answer.iter_unpack(data.read(count * answer.size))
        ]
        (throttle_ms,) = INT.unpack(data.read(4))
        return Answers(throttle_ms, partitions)


class ListOffsets(Packed):
    """Takes each partition's number and leader epoch. Its answer has each partition, error code and offset."""

    API_KEY = 2
    VERSIONS = range(2, 6)
    EARLIEST, LATEST = -2, -1
    _OPTIONS = Struct(">ibi")  # Replica, isolation, topic count.
    _WANTED_V2, _WANTED_V4 = Struct(">iq"), Struct(">iiq")
    _ANSWER_V2, _ANSWER_V4 = Struct(">ih8xq"), Struct(">ih8xq4x")

    def __init__(self, which: int, committed: bool, topics: Mapping[str, Sequence[tuple[int, int]]]) -> None:
        self._which = which
        self._committed = committed
        self._topics = topics

    def encode(self) -> bytes:
        parts = [self._OPTIONS.pack(-1, self._committed, len(self._topics))]
        for topic, wanted in self._topics.items():
            parts += (text(topic), INT.pack(len(wanted)))
            if self.API_VERSION >= 4:
                parts += [self._WANTED_V4.pack(number, epoch, self._which) for number, epoch in wanted]
            else:
                parts += [self._WANTED_V2.pack(number, self._which) for number, _ in wanted]
        return b"".join(parts)

    def decode(self, data: BytesIO) -> Answers:
        (throttle_ms,) = INT.unpack(data.read(4))
        answer = self._ANSWER_V4 if self.API_VERSION >= 4 else self._ANSWER_V2
        partitions = [
            ((topic, number), code, offset)
            for topic, count in _topics(data)
            for number, code, offset in answer.iter_unpack(data.read(count * answer.size))
        ]
        return Answers(throttle_ms, partitions)

"""Version 11 of Kafka's fetch request and its answer, packed a partition at a time.

aiokafka's codec makes a Python call for each field. With 200 partitions that costs milliseconds on every fetch,
even one that brings a single record.
"""

from collections.abc import Sequence
from io import BytesIO
from struct import Struct
from typing import Any, NamedTuple, TypeAlias

from aiokafka.protocol.api import Request
from aiokafka.protocol.fetch import FetchRequest_v11

# A topic, and the number, offset and most bytes of each partition.
Wanted: TypeAlias = tuple[str, Sequence[tuple[int, int, int]]]
# Topic and number, error code, high watermark, last stable offset, aborted transactions, records.
Answer: TypeAlias = tuple[tuple[str, int], int, int, int, Sequence[tuple[int, int]], bytes]

_SHORT, _INT = Struct(">h"), Struct(">i")
_REQUEST = Struct(">iiiibiii")  # Replica, wait, least bytes, most bytes, isolation, session, its epoch, topic count.
_WANTED = Struct(">iiqqi")  # Number, leader epoch, offset, log start, most bytes.
_NO_FORGOTTEN_TOPICS_OR_RACK = bytes(6)
_RESPONSE = Struct(">ihii")  # Throttle, error, session, topic count.
_ANSWER = Struct(">ihqq8xi")  # Number, error, high watermark, last stable offset, aborted count.
_ABORTED = Struct(">qq")  # Producer, first offset.
_RECORDS = Struct(">4xi")  # Size, after the preferred replica.


class Answers(NamedTuple):
    throttle_ms: int
    partitions: list[Answer]

    def __repr__(self) -> str:
        return f"Answers({len(self.partitions)} partitions)"

    @classmethod
    def decode(cls, data: BytesIO) -> "Answers":
        read = data.read
        throttle_ms, _, _, topics = _RESPONSE.unpack(read(_RESPONSE.size))
        partitions: list[Answer] = []
        for _ in range(topics):
            topic = read(*_SHORT.unpack(read(2))).decode()
            for _ in range(*_INT.unpack(read(4))):
                number, code, high_watermark, stable, count = _ANSWER.unpack(read(_ANSWER.size))
                aborted = list(_ABORTED.iter_unpack(read(count * _ABORTED.size))) if count > 0 else ()
                (size,) = _RECORDS.unpack(read(_RECORDS.size))
                records = read(size) if size > 0 else b""
                partitions.append(((topic, number), code, high_watermark, stable, aborted, records))
        return cls(throttle_ms, partitions)


class _Packed(FetchRequest_v11):  # type: ignore[misc]
    RESPONSE_TYPE = Answers

    def __init__(self, body: bytes) -> None:
        self._body = body

    def __repr__(self) -> str:
        return f"Fetch({len(self._body)} bytes)"

    def encode(self) -> bytes:
        return self._body


class Fetch(Request[_Packed]):  # type: ignore[misc]
    API_KEY = FetchRequest_v11.API_KEY

    def __init__(self, wait_ms: int, least: int, most: int, isolation: int, topics: Sequence[Wanted]) -> None:
        parts = [_REQUEST.pack(-1, wait_ms, least, most, isolation, 0, -1, len(topics))]
        for topic, partitions in topics:
            name = topic.encode()
            parts += (_SHORT.pack(len(name)), name, _INT.pack(len(partitions)))
            parts += [_WANTED.pack(number, -1, offset, -1, size) for number, offset, size in partitions]
        self._body = b"".join(parts) + _NO_FORGOTTEN_TOPICS_OR_RACK

    def build(self, request_struct_class: Any) -> Any:
        return request_struct_class(self._body)

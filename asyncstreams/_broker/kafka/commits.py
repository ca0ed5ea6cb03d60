"""Version 7 of Kafka's request for a group's offsets, which can insist that no transaction holds any of them."""

from collections.abc import Collection
from typing import Any

from aiokafka.protocol.api import Request, RequestStruct, Response
from aiokafka.protocol.commit import OffsetFetchRequest_v3
from aiokafka.protocol.types import Boolean, CompactArray, CompactString, Int16, Int32, Int64, Schema

from asyncstreams._broker.kafka.wire import by_topic
from asyncstreams._broker.protocol import Partition

_TEXT = CompactString("utf-8")


class _AnswerV7(Response):  # type: ignore[misc]
    API_KEY = OffsetFetchRequest_v3.API_KEY
    API_VERSION = 7
    _PARTITIONS = CompactArray(
        ("number", Int32), ("offset", Int64), ("epoch", Int32), ("metadata", _TEXT), ("code", Int16), tagged_fields=()
    )
    SCHEMA = Schema(
        ("throttle_time_ms", Int32),
        ("topics", CompactArray(("topic", _TEXT), ("partitions", _PARTITIONS), tagged_fields=())),
        ("error_code", Int16),
        tagged_fields=(),
    )


class _RequestV7(RequestStruct):  # type: ignore[misc]
    API_KEY = OffsetFetchRequest_v3.API_KEY
    API_VERSION = 7
    RESPONSE_TYPE = _AnswerV7
    SCHEMA = Schema(
        ("group", _TEXT),
        ("topics", CompactArray(("topic", _TEXT), ("partitions", CompactArray(Int32)), tagged_fields=())),
        ("require_stable", Boolean),
        tagged_fields=(),
    )


class FetchCommits(Request[OffsetFetchRequest_v3 | _RequestV7]):  # type: ignore[misc]
    """Brokers before 2.5 get version 3, and answer at once."""

    API_KEY = OffsetFetchRequest_v3.API_KEY

    def __init__(self, group: str, partitions: Collection[Partition], settled: bool) -> None:
        self._fields = (group, by_topic(set(partitions)), settled)

    def build(self, request_struct_class: Any) -> Any:
        return request_struct_class(*self._fields[: len(request_struct_class.SCHEMA)])

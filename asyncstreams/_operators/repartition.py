"""Writes records to the topic behind a `key_by`."""

from typing import Any

from asyncstreams._api.durations import MIN_TIME
from asyncstreams._codecs import exact_codec
from asyncstreams._core.job import Item, Job, Operator
from asyncstreams._formats import stamps
from asyncstreams._operators.context import OperatorContext
from asyncstreams._operators.sinks import passed_on


class Repartition(Operator):
    def __init__(self, context: OperatorContext, topic: str, value: Any) -> None:
        super().__init__(*context.identity)
        self._codec = exact_codec(value, topic, f"The value for {topic}")
        self._takes_bytes = value is bytes
        self._destination = context.destination(topic)
        self._lag = context.node.lag

    def apply(self, job: Job, item: Item) -> Operator | None:
        flags = (stamps.LEADS if job.leads else 0) | (stamps.REPLAYED if job.replayed else 0)
        stamp = stamps.encode_stamp(flags, max(MIN_TIME, job.stamp - self._lag), job.task.origin, job.id(item.path))
        headers = passed_on(item.headers) if item.headers else []
        headers.append((stamps.STAMP, stamp))
        value = item.value
        data = value if self._takes_bytes and type(value) is bytes else self._codec.dump(value)
        self._destination.send(job, item.key, data, item.timestamp, headers)
        return None

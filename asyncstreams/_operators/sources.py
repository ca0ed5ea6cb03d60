"""Where a stage begins: decoding a record and reading its event time."""

import logging

from asyncstreams._api.durations import SECONDS_END, epoch_ms, looks_like_seconds, utc
from asyncstreams._calls.record_tenant import TenantFinder
from asyncstreams._codecs import codec_for
from asyncstreams._codecs.keys import KeyFormCheck
from asyncstreams._core.job import Item, Job, Operator
from asyncstreams._operators.context import OperatorContext
from asyncstreams._plan import Input

log = logging.getLogger("asyncstreams")

# Kafka's own default for how far ahead a record's timestamp may be.
_MAX_AHEAD = 3_600_000


class Source(Operator):
    """Decodes the values of one topic."""

    def __init__(self, context: OperatorContext, entry: Input, topic: str) -> None:
        super().__init__(*context.identity)
        as_json = context.environment.as_json and entry.kind != "repartition"
        self.key_codec = codec_for(entry.key, topic, is_key=True)
        self.codec = codec_for(entry.value, topic, as_json=as_json)
        self.superseded = 0
        self.cancels = entry.supersede == "running"  # Whether a newer record of its key ends a running call.
        self._decode = self.codec.quick_decode
        self._warnings = context.warnings
        self._environment = context.environment
        self._topic = topic
        self._expects_keys = entry.order == "key"
        self._timestamp = entry.timestamp
        self._tenants: TenantFinder | None = None
        if entry.tenancy is not None:
            self._tenants = TenantFinder(entry.tenancy.function, entry.tenancy.concurrency, context.runners.tenants)
        self._timed = entry.timestamp is not None or (context.stage.timed and entry.kind != "repartition")
        self._earliest = SECONDS_END  # Timestamps between these two need no closer look.
        self._latest = -1
        stores_by_given_keys = context.stage.joint and entry.kind != "repartition" and not as_json
        self._key_check = KeyFormCheck(entry.key, topic) if stores_by_given_keys else None

    def apply(self, job: Job, item: Item) -> Operator | None:
        data = item.value
        try:
            value = self.codec.load(None) if data is None else self._decode(data)
        except Exception:
            if self._decode is self.codec.decode:
                raise
            value = self.codec.load(data)
        if self._tenants is not None:
            job.tenant = self._tenants.of(value)
        if self._timed:
            timestamp = item.timestamp if self._timestamp is None or data is None else epoch_ms(self._timestamp(value))
            if not self._earliest <= timestamp <= self._latest:
                self._check(timestamp)
            item.timestamp = timestamp
        if item.key is None and self._expects_keys:
            self._expects_keys = False
            message = "%s has records with a null key, which run in no order. Give them keys, or set order=."
            self._warnings.rarely(self, message, self._topic)
        if self._key_check is not None and item.key is not None and not self._key_check.check(item.key):
            self._key_check = None
        item.value = value
        return self.next

    def _check(self, timestamp: int) -> None:
        if timestamp > self._latest:
            self._latest = self._environment.wall() + _MAX_AHEAD
        if self._earliest and looks_like_seconds(timestamp):
            self._earliest = 0
            log.warning(
                "The timestamp %d in %s is %s, and looks like epoch seconds. Event time is in milliseconds, so windows "
                "and timers would take a thousand times too long. Have timestamp= return milliseconds or a datetime.",
                timestamp,
                self._topic,
                utc(timestamp).date(),
            )
        if timestamp < 0:
            raise ValueError(f"The timestamp {timestamp} is before 1970. Check the producer, or timestamp=.")
        if timestamp > self._latest:
            raise ValueError(
                f"The timestamp {timestamp} is more than an hour ahead of the clock, and would close every window. "
                "It must be in epoch milliseconds. Check the producer's clock, or timestamp=."
            )

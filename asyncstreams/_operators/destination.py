"""A topic that records are written to. What the broker would refuse is refused here, as one record's error."""

import logging
from collections.abc import Callable, Mapping

from asyncstreams._api.durations import MAX_TIME
from asyncstreams._broker.protocol import HEADER_OVERHEAD, RECORD_OVERHEAD, Headers, Partition
from asyncstreams._core.job import Job, Output
from asyncstreams._formats.partitioner import partition_of

log = logging.getLogger("asyncstreams")

_HOUR = 3_600_000


def headers_size(headers: Headers) -> int:
    size = 0
    for name, value in headers:
        size += HEADER_OVERHEAD + len(name.encode()) + len(value or b"")
    return size


def record_size(key: bytes | None, value: bytes | None, headers: Headers) -> int:
    return RECORD_OVERHEAD + len(key or b"") + len(value or b"") + headers_size(headers)


def _timestamp_limit(config: Mapping[str, str], side: str) -> tuple[int, str]:
    """How far to that side of its clock the broker takes a timestamp, and the setting that says so.

    Before Kafka 3.6 one setting served both sides, and until 4.0 it serves any side that has no limit of its own.
    """
    if config.get("message.timestamp.type") != "LogAppendTime":
        for setting in (f"message.timestamp.{side}.max.ms", "message.timestamp.difference.max.ms"):
            if (limit := int(config.get(setting, MAX_TIME))) < MAX_TIME:
                return limit, setting
    return MAX_TIME, ""


def _retention(config: Mapping[str, str]) -> int:
    """How old a timestamp must be for Kafka to delete its record."""
    retention = int(config.get("retention.ms", -1))
    by_age = "delete" in config.get("cleanup.policy", "delete") and retention >= 0
    return retention if by_age and config.get("message.timestamp.type") != "LogAppendTime" else MAX_TIME


class Destination:
    def __init__(self, topic: str, partitions: int, config: Mapping[str, str], wall: Callable[[], int]) -> None:
        self.topic = topic
        self.limit = int(config["max.message.bytes"])
        self.resize(partitions)
        self._wall = wall
        self._compacted = "compact" in config.get("cleanup.policy", "")
        self._most_ahead, self._ahead_setting = _timestamp_limit(config, "after")
        self._most_behind, self._behind_setting = _timestamp_limit(config, "before")
        self._retention = _retention(config)
        self.earliest = 0  # Timestamps between these two need no closer look.
        self.latest = -1

    def resize(self, partitions: int) -> None:
        self.partitions = [Partition(self.topic, number) for number in range(partitions)]

    def send(self, job: Job, key: bytes | None, value: bytes | None, timestamp: int, headers: Headers) -> None:
        """Adds a record to the job's outputs."""
        size = RECORD_OVERHEAD if value is None else RECORD_OVERHEAD + len(value)
        if key is None:
            number = self._place_keyless(job)
        else:
            number = partition_of(key, len(self.partitions))
            size += len(key)
        if headers:
            size += headers_size(headers)
        if size > self.limit:
            raise self._too_large(size)
        if not self.earliest <= timestamp <= self.latest:
            timestamp = self._checked(timestamp)
        job.outputs.append(Output(self.partitions[number], key, value, timestamp, headers))
        job.output_size += size

    def output(self, key: bytes | None, value: bytes | None, timestamp: int, headers: Headers, spread: int) -> Output:
        """A record that belongs to no job. `spread` places it if it has no key."""
        if not self.fits(key, value, headers):
            raise self._too_large(record_size(key, value, headers))
        if key is None and self._compacted:
            raise ValueError("It is compacted, so each record needs a key.")
        number = spread % len(self.partitions) if key is None else partition_of(key, len(self.partitions))
        if not self.earliest <= timestamp <= self.latest:
            timestamp = self._checked(timestamp)
        return Output(self.partitions[number], key, value, timestamp, headers)

    def fits(self, key: bytes | None, value: bytes | None, headers: Headers) -> bool:
        return record_size(key, value, headers) <= self.limit

    def _too_large(self, size: int) -> ValueError:
        return ValueError(
            f"The output takes {size:,} bytes, and {self.topic} takes at most {self.limit:,}. "
            "Make it smaller, or raise the topic's max.message.bytes."
        )

    def _place_keyless(self, job: Job) -> int:
        if self._compacted:
            raise ValueError(f"{self.topic} is compacted, and takes no record with a null key. Use key_by first.")
        spread = job.record.offset >> 6 if job.record and job.lane is None else 0
        return (job.partition.number + spread) % len(self.partitions)

    def _checked(self, timestamp: int) -> int:
        now = self._wall()
        if timestamp < 0:
            return now
        # The margins allow for the time until the record is sent, and for a broker whose clock differs.
        latest = now + self._most_ahead * 99 // 100
        if not now - self._most_behind * 99 // 100 <= timestamp <= latest:
            side, setting = ("after", self._ahead_setting) if timestamp > now else ("before", self._behind_setting)
            raise ValueError(
                f"The event time is {abs(timestamp - now) / 1000:,.0f} s {side} the present, which is more than "
                f"{setting} of {self.topic} allows."
            )
        if timestamp < now - self._retention:
            self._warn_of_retention(now - timestamp)
        if self._most_behind == MAX_TIME:
            self.earliest, self.latest = max(0, now - self._retention), min(latest, now + _HOUR)
        return timestamp

    def _warn_of_retention(self, age: int) -> None:
        log.warning(
            "An output to %s has an event time %s hours ago, and the topic's retention.ms is %s hours. Kafka goes by "
            "that time, so it may delete such records within minutes. Raise retention.ms, or set the topic's "
            "message.timestamp.type to LogAppendTime.",
            self.topic,
            f"{age / _HOUR:,.1f}",
            f"{self._retention / _HOUR:,.1f}",
        )
        self._retention = MAX_TIME  # Once is enough.

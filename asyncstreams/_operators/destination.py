"""A topic that records are written to. What the broker would refuse is refused here, as one record's error."""

from collections.abc import Callable, Mapping
from functools import cache

from asyncstreams._api.durations import MAX_TIME
from asyncstreams._broker.protocol import HEADER_OVERHEAD, RECORD_OVERHEAD, Headers, Partition
from asyncstreams._formats.names import murmur2
from asyncstreams._scheduling.job import Job

_MAX_KEYS = 150_000
_LONGEST_KEY = 128


@cache
def _placements(partitions: int) -> dict[bytes | None, int]:
    """Remembers the partitions of recent keys, for all topics of one size. Hashing in Python is slow."""
    return {}


def headers_size(headers: Headers) -> int:
    size = 0
    for name, value in headers:
        size += HEADER_OVERHEAD + len(name.encode()) + len(value or b"")
    return size


class Destination:
    def __init__(self, topic: str, partitions: int, config: Mapping[str, str], wall: Callable[[], int]) -> None:
        self.topic = topic
        self.limit = int(config["max.message.bytes"])
        self.resize(partitions)
        self._wall = wall
        self._compacted = "compact" in config.get("cleanup.policy", "")
        checked = config.get("message.timestamp.type") != "LogAppendTime"
        self._most_ahead = min(
            MAX_TIME, int(config.get("message.timestamp.after.max.ms", MAX_TIME)) if checked else MAX_TIME
        )
        self._most_behind = min(
            MAX_TIME, int(config.get("message.timestamp.before.max.ms", MAX_TIME)) if checked else MAX_TIME
        )
        self.latest = -1  # Timestamps from 0 to this need no closer look.

    def resize(self, partitions: int) -> None:
        self.partitions = [Partition(self.topic, number) for number in range(partitions)]
        self.placed = _placements(partitions)

    def send(self, job: Job, key: bytes | None, value: bytes | None, timestamp: int, headers: Headers) -> None:
        """Adds a record to the job's outputs."""
        size = RECORD_OVERHEAD if value is None else RECORD_OVERHEAD + len(value)
        if key is not None:
            size += len(key)
        if (number := self.placed.get(key)) is None:
            number = self.place(job, key)
        if headers:
            size += headers_size(headers)
        if size > self.limit:
            raise ValueError(
                f"The output takes {size:,} bytes, and {self.topic} takes at most {self.limit:,}. "
                "Make it smaller, or raise the topic's max.message.bytes."
            )
        if not 0 <= timestamp <= self.latest:
            timestamp = self._checked(timestamp)
        job.outputs.append((self.partitions[number], (key, value, timestamp, headers)))
        job.weight += size

    def place(self, job: Job, key: bytes | None) -> int:
        """The partition of a key that is not in `placed`."""
        if key is None:
            return self._place_keyless(job)
        number = murmur2(key) % len(self.partitions)
        if len(key) <= _LONGEST_KEY:
            if len(self.placed) >= _MAX_KEYS:
                self.placed.clear()
            self.placed[key] = number
        return number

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
            side = "after" if timestamp > now else "before"
            raise ValueError(
                f"The event time is {abs(timestamp - now) / 1000:,.0f} s {side} the present, which is more than "
                f"message.timestamp.{side}.max.ms of {self.topic} allows."
            )
        if self._most_behind == MAX_TIME:
            self.latest = latest
        return timestamp

"""One partition's log. Only records are stored: a marker, a compacted record or a jump in offsets is just a hole."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import NamedTuple

from asyncstreams._broker.protocol import HEADER_OVERHEAD, RECORD_OVERHEAD, Headers, Outgoing, Partition, Refused

_OFFSET = attrgetter("offset")


class Stored(NamedTuple):
    offset: int
    key: bytes | None
    value: bytes | None
    timestamp: int
    headers: Headers
    sequence: int  # Orders all the cluster's records by when they were appended.


class Log:
    def __init__(self, partition: Partition, config: Mapping[str, str]) -> None:
        self.partition = partition
        self.start = 0
        self.expects_more = False
        self.announced = 0  # The committed end that watchers have been told of.
        self._end = 0
        self._max_bytes = int(config["max.message.bytes"])
        self._policies = [policy.strip() for policy in config["cleanup.policy"].split(",")]
        self._records: list[Stored] = []
        self._open: dict[str, list[range]] = {}  # What each open transaction wrote, oldest transaction first.
        self._aborted: set[int] = set()

    @property
    def may_be_trimmed(self) -> bool:
        return "delete" in self._policies

    def end(self, committed: bool) -> int:
        """The last stable offset if `committed`, or else the high watermark."""
        if committed and self._open:
            return max(self.start, next(iter(self._open.values()))[0].start)
        return self._end

    def holds(self, offset: int) -> bool:
        return self.start <= offset <= self._end

    def append(
        self, records: Sequence[Outgoing], sequence: int, *, offset: int | None = None, transaction: str | None = None
    ) -> int:
        """Appends all of the records or none, and returns the offset after them."""
        first = self._end if offset is None else offset
        if first < self._end:
            raise ValueError(f"offset {first} is below the end of {self.partition}, which is {self._end}")
        self._check(records)
        self._records += [
            Stored(first + index, key, value, timestamp, tuple(headers), sequence + index)
            for index, (key, value, timestamp, headers) in enumerate(records)
        ]
        self._end = first + len(records)
        if transaction is not None:
            self._open.setdefault(transaction, []).append(range(first, self._end))
        return self._end

    def _check(self, records: Sequence[Outgoing]) -> None:
        needs_keys = "compact" in self._policies
        for key, value, _, headers in records:
            if key is None and needs_keys:
                raise Refused(f"{self.partition} is compacted, so it takes no record without a key")
            size = RECORD_OVERHEAD + len(key or b"") + len(value or b"")
            for name, content in headers:
                size += HEADER_OVERHEAD + len(name.encode()) + len(content or b"")
            if size > self._max_bytes:
                raise Refused(
                    f"a record of {size} bytes does not fit {self.partition}: max.message.bytes is {self._max_bytes}"
                )

    def write_marker(self, transaction: str, *, commit: bool) -> None:
        written = self._open.pop(transaction, [])
        if not commit:
            self._aborted.update(offset for offsets in written for offset in offsets if offset >= self.start)
        self._end += 1

    def between(self, start: int, end: int, limit: int | None, committed: bool) -> tuple[list[Stored], int]:
        """At most `limit` records from `start` up to `end`, and the position after them."""
        first = bisect_left(self._records, start, key=_OFFSET)
        last = bisect_left(self._records, end, first, key=_OFFSET)
        position = max(start, end)
        if limit is not None and last - first > limit:
            last = first + limit
            position = self._records[last - 1].offset + 1
        records = self._records[first:last]
        if committed and self._aborted:
            records = [record for record in records if record.offset not in self._aborted]
        return records, position

    def trim(self, offset: int) -> None:
        if offset > self._end:
            raise Refused(f"{self.partition} ends at {self._end}, so it cannot be trimmed to {offset}")
        if offset > self.start:
            self.start = offset
            del self._records[: bisect_left(self._records, offset, key=_OFFSET)]
            self._aborted = {aborted for aborted in self._aborted if aborted >= offset}

    def compact(self, *, tombstones: bool) -> None:
        stable = self.end(committed=True)
        clean, _ = self.between(self.start, stable, None, committed=True)
        latest = {record.key: record for record in clean if record.key is not None}
        kept = sorted((record for record in latest.values() if tombstones or record.value is not None), key=_OFFSET)
        self._records[: bisect_left(self._records, stable, key=_OFFSET)] = kept
        self._aborted = {aborted for aborted in self._aborted if aborted >= stable}

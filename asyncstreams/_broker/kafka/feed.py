"""What has been fetched from one partition and not yet delivered. No I/O."""

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import chain, dropwhile, islice
from typing import Any, NamedTuple

from aiokafka import errors
from aiokafka.record.control_record import ABORT_MARKER, ControlRecord
from aiokafka.record.default_records import DefaultRecord, DefaultRecordBatch
from aiokafka.record.memory_records import MemoryRecords

from asyncstreams._broker.protocol import Incoming, Partition


class _Chunk(NamedTuple):
    records: Iterator[Incoming]  # Decodes as it goes, without leaving C.
    size: int
    next_offset: int


class Feed:
    """Lasts from one seek to the next, so an answer for a feed that is no longer current is known to be stale."""

    def __init__(self, partition: Partition, offset: int, state: Any) -> None:
        self.partition = partition
        self.state = state  # aiokafka's, which says whether the partition is paused.
        self.position = offset  # The next offset to deliver.
        self.fetch_offset = offset
        self.end = -1  # Unknown until the leader first answers.
        self.held = 0  # Bytes.
        self.batch_size = 0  # The mean in the last answer. Asking for less than a batch gets nothing.
        self.out_of_range = False
        self.evicted = False
        self.tailed_at = -1  # The offset in the long poll that is waiting on this partition, if one is.
        self.answered = float("-inf")
        self.served = 0.0  # When it last got records.
        self.retry_at = 0.0
        self.failures = 0
        self._chunks: deque[_Chunk] = deque()

    @property
    def caught_up(self) -> bool:
        return 0 <= self.end <= self.fetch_offset

    def add(self, data: bytes, aborted: Sequence[tuple[int, int]] | None, check_crcs: bool) -> None:
        """Takes the bytes fetched at `fetch_offset`. `aborted` has each aborted transaction's producer and start."""
        batches = _split(data, check_crcs)
        if not batches or batches[-1].next_offset <= self.fetch_offset:
            return
        start, self.fetch_offset = self.fetch_offset, batches[-1].next_offset
        self.batch_size = len(data) // len(batches)
        self.held += len(data)
        # Popping lets go of each batch, and of its decompressed copy, once it has been read.
        stack = [None, *reversed(_visible(batches, aborted))]
        records: Iterator[Incoming] = chain.from_iterable(iter(stack.pop, None))
        if not isinstance(batches[0], DefaultRecordBatch):
            records = map(_modernized, records)
        if getattr(batches[0], "base_offset", -1) < start:
            records = dropwhile(lambda record: record.offset < start, records)
        self._chunks.append(_Chunk(records, len(data), self.fetch_offset))

    def take(self, limit: int) -> list[Incoming]:
        records: list[Incoming] = []
        while self._chunks:
            chunk = self._chunks[0]
            records += islice(chunk.records, limit - len(records))
            if len(records) == limit and records[-1].offset + 1 < chunk.next_offset:
                self.position = records[-1].offset + 1
                break
            self._chunks.popleft()
            self.held -= chunk.size
            self.position = chunk.next_offset
            if len(records) == limit:
                break
        return records

    def evict(self) -> None:
        """Gives up what is held, to fetch it again when it is wanted."""
        self._chunks.clear()
        self.held = 0
        self.fetch_offset = self.position
        self.out_of_range = False
        self.evicted = True


def _split(data: bytes, check_crcs: bool) -> list[Any]:
    batches = list(iter(MemoryRecords(data).next_batch, None))
    if check_crcs and not all(batch.validate_crc() for batch in batches):
        raise errors.CorruptRecordException("a batch fails its checksum")
    return batches


def _visible(batches: list[Any], aborted: Sequence[tuple[int, int]] | None) -> list[Any]:
    """Leaves out transaction markers, and batches of aborted transactions."""
    if not aborted:
        return [batch for batch in batches if not batch.is_control_batch]
    upcoming = sorted(aborted, key=lambda transaction: -transaction[1])
    aborting: set[int] = set()
    visible = []
    for batch in batches:
        while upcoming and upcoming[-1][1] < batch.next_offset:
            aborting.add(upcoming.pop()[0])
        if batch.is_control_batch:
            marker = next(batch, None)  # Compaction can leave the batch and remove its marker.
            if marker is not None and ControlRecord.parse(marker.key) == ABORT_MARKER:
                aborting.discard(batch.producer_id)
        elif not (batch.is_transactional and batch.producer_id in aborting):
            visible.append(batch)
    return visible


def _modernized(record: Any) -> Any:
    """The oldest message format has no timestamps."""
    return record if record.timestamp is not None else DefaultRecord(record.offset, -1, 0, record.key, record.value, [])

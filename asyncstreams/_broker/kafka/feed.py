"""What has been fetched from one partition and not yet delivered. No I/O.

Records are decoded only as they are taken, without leaving C. A compressed batch stays compressed until its first
record is wanted, so a feed holds little more than one inflated batch, and can let go of it at any time.
"""

import sys
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import chain, dropwhile, islice
from operator import attrgetter
from typing import Any, NamedTuple

from aiokafka import errors
from aiokafka.record.control_record import ABORT_MARKER, ControlRecord
from aiokafka.record.default_records import DefaultRecord, DefaultRecordBatch
from aiokafka.record.memory_records import MemoryRecords

from asyncstreams._broker.kafka.batches import Inflater, TooLarge, read_leniently, record_count, slices
from asyncstreams._broker.protocol import Incoming, Partition

_COMPRESSION = attrgetter("compression_type")
_INFLATED_TOGETHER = 64 << 10  # Small batches are inflated in runs of this many bytes.


class _Piece(NamedTuple):
    """An answer, or a part of one. It has only the batches that the reader may see."""

    size: int
    next_offset: int
    batches: list[Any]
    packed: list[bytes] | None  # The bytes of each batch, if any is compressed or in an old format.
    data: bytes = b""  # Otherwise the whole answer.


class Feed:
    """Lasts from one seek to the next, so an answer for a feed that is no longer current is known to be stale."""

    def __init__(self, partition: Partition, offset: int, state: Any, inflater: Inflater) -> None:
        self.partition = partition
        self.state = state  # aiokafka's, which says whether the partition is paused.
        self.position = offset  # The next offset to deliver.
        self.fetch_offset = offset
        self.stop = sys.maxsize  # Where a read ends.
        self.epoch = -1  # The leader's, when it was last asked.
        self.topic_id = b""  # As at the first answer.
        self.failure: BaseException | None = None
        self.end = -1  # Unknown until the leader first answers.
        self.held = 0  # Bytes, as they were fetched.
        self.inflated = 0  # The bytes of the inflated batch that is being read.
        self.batch_size = 0  # The mean in the last answer. Asking for less than a batch gets nothing.
        self.out_of_range = False
        self.evicted = False
        self.tailed_at = -1  # The offset in the long poll that is waiting on this partition, if one is.
        self.answered = float("-inf")
        self.served = 0.0  # When it last got records.
        self.retry_at = 0.0
        self.failures = 0
        self._inflater = inflater
        self._pieces: deque[_Piece] = deque()
        self._reading: Iterator[Incoming] | None = None  # The rest of the first piece.
        self._record_size = 1  # The mean in that piece.

    @property
    def caught_up(self) -> bool:
        return 0 <= self.end <= self.fetch_offset

    def add(self, data: bytes, aborted: Sequence[tuple[int, int]] | None, check_crcs: bool) -> None:
        """Takes the bytes fetched at `fetch_offset`. `aborted` has each aborted transaction's producer and start."""
        batches = _split(data, check_crcs)
        if not batches or batches[-1].next_offset <= self.fetch_offset:
            return
        self.fetch_offset = batches[-1].next_offset
        self.batch_size = len(data) // len(batches)
        visible = _visible(batches, aborted)
        self.held += len(data)
        if set(map(type, batches)) == {DefaultRecordBatch} and not any(map(_COMPRESSION, batches)):
            self._pieces.append(_Piece(len(data), self.fetch_offset, visible, None, data))
        else:
            parts = dict(zip(batches, slices(data), strict=True))
            self._pieces.append(_Piece(len(data), self.fetch_offset, visible, [parts[batch] for batch in visible]))

    def take(self, limit: int, allowance: int) -> list[Incoming]:
        """At most `limit` records, and no more than the one that passes about `allowance` inflated bytes."""
        records: list[Incoming] = []
        while self._pieces and len(records) < limit and allowance > 0:
            try:
                reading = self._reading or self._open()
            except TooLarge:
                if records:  # What comes before the batch is delivered before it is refused.
                    break
                raise
            piece = self._pieces[0]
            before = len(records)
            wanted = min(limit - before, allowance // self._record_size + 1)
            self._read(piece, reading, records, wanted)
            allowance -= (len(records) - before) * self._record_size
            if len(records) - before == wanted and records[-1].offset + 1 < piece.next_offset:
                self.position = records[-1].offset + 1
                break
            self._pieces.popleft()
            self.held -= piece.size
            self.position = max(self.position, piece.next_offset)
            self.deflate()
        return records

    def deflate(self) -> None:
        """Gives up the inflated batch, to inflate it again when it is wanted."""
        self._reading = None
        self.inflated = 0

    def evict(self) -> None:
        """Gives up what is held, to fetch it again when it is wanted."""
        self.deflate()
        self._pieces.clear()
        self.held = 0
        self.fetch_offset = self.position
        self.out_of_range = False
        self.evicted = True

    def _open(self) -> Iterator[Incoming]:
        piece = self._pieces[0]
        if not piece.batches:
            return iter(())
        first = getattr(piece.batches[0], "base_offset", -1)
        if piece.packed is None:
            batches = piece.batches
            self._record_size = piece.size // (piece.next_offset - first) + 1
        else:
            batches = self._inflate(piece.batches, piece.packed)
            self._cut(piece, piece.packed, len(batches))
        self._reading = chain.from_iterable(batches)
        if first < self.position:
            self._reading = _from(self.position, self._reading)
        return self._reading

    def _inflate(self, batches: list[Any], packed: list[bytes]) -> list[Any]:
        """Readable copies of the first few batches."""
        readable: list[Any] = []
        size = count = 0
        for batch, part in zip(batches, packed, strict=True):
            try:
                if type(batch) is DefaultRecordBatch:
                    part = self._inflater.inflate(part)
                    readable.append(DefaultRecordBatch(part))
                    size += len(part)
                    count += record_count(part)
                else:
                    size += self._inflater.measure_old(part)
                    readable.append(list(map(_modernized, MemoryRecords(part).next_batch())))
                    count += len(readable[-1])
            except TooLarge:
                if not readable:
                    raise
                break
            if size >= _INFLATED_TOGETHER:
                break
        self.inflated = size
        self._record_size = size // (count or 1) + 1
        return readable

    def _cut(self, piece: _Piece, packed: list[bytes], count: int) -> None:
        """Makes the first `count` batches a piece of their own."""
        if count < len(packed):
            size = sum(map(len, packed[:count]))
            self._pieces[0] = _Piece(piece.size - size, piece.next_offset, piece.batches[count:], packed[count:])
            next_offset = piece.batches[count - 1].next_offset
            self._pieces.appendleft(_Piece(size, next_offset, piece.batches[:count], packed[:count]))

    def _read(self, piece: _Piece, reading: Iterator[Incoming], records: list[Incoming], wanted: int) -> None:
        total = len(records) + wanted
        try:
            records += islice(reading, wanted)
        except UnicodeDecodeError:  # A header's name. The compiled reader cannot get past it.
            start = max(self.position, records[-1].offset + 1) if records else self.position
            self._reading = _from(start, self._read_leniently(piece))
            records += islice(self._reading, total - len(records))

    def _read_leniently(self, piece: _Piece) -> Iterator[Incoming]:
        shown = {batch.next_offset for batch in piece.batches}
        for part in piece.packed or slices(piece.data):
            batch = MemoryRecords(part).next_batch()
            if type(batch) is not DefaultRecordBatch:
                yield from map(_modernized, batch)
            elif batch.next_offset in shown:
                yield from read_leniently(self._inflater.inflate(part))


def _from(offset: int, records: Iterator[Incoming]) -> Iterator[Incoming]:
    return dropwhile(lambda record: record.offset < offset, records)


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

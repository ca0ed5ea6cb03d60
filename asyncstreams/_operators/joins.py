"""Stream-stream joins. Each side keeps its records as rows, and looks through the other's.

A record's window closes once event time is more than `within + grace` past it, and only then is it reported as
unmatched. Its row stays for another `within`, since a partner that far ahead of it can still be on time.

A late record is counted, but as in Kafka Streams it is not dropped: it meets the rows that are still there.
Which those are is judged by its stamp, so it does not matter how far behind the sweeping is.
"""

from typing import Any, ClassVar, NamedTuple

from asyncstreams._codecs import detached, state_codec
from asyncstreams._core.job import ROOT, Item, Job, Operator
from asyncstreams._formats import rows
from asyncstreams._formats.rows import EVENT, JoinRow, Row, number_at, ordered
from asyncstreams._operators.context import OperatorContext
from asyncstreams._operators.stateful import Expiring, write
from asyncstreams._state.keyed import KeyState

_SIDES = (b"l", b"r")
_ID_SIZE = 16


class JoinShape(NamedTuple):
    name: str
    within: int
    grace: int
    types: tuple[Any, Any]
    keeps_unmatched: tuple[bool, bool]


class JoinSide(Expiring):
    """`side` is 0 for the left and 1 for the right. Either can expire the rows of both."""

    late_warning: ClassVar[str] = (
        "Step %s got a late record, %g s behind event time (%d so far). Raise grace, or matches are missed."
    )

    def __init__(self, context: OperatorContext, shape: JoinShape, side: int) -> None:
        super().__init__(context, shape.name)
        topic = self.store.topic
        self._codecs = (
            state_codec(shape.types[0], f"{topic}.left", f"the left side of {shape.name}"),
            state_codec(shape.types[1], f"{topic}.right", f"the right side of {shape.name}"),
        )
        self.missed = 0
        self.results = 0
        self._side = side
        self._within = shape.within
        self._keeps_unmatched = shape.keeps_unmatched[side]
        self._open_for = shape.within + shape.grace + self.lag + 1
        self._kept_for = self._open_for + shape.within

    def update(self, job: Job, item: Item, state: KeyState) -> Operator | None:
        timestamp, own_id = item.timestamp, job.id(item.path)
        stamp, time = job.stamp, job.time
        if self.store.raised:
            stamp, time = self.closed_by(job, item, stamp), self.closed_by(job, item, time)
        if timestamp + self._open_for <= stamp:
            self.count_late(job, item)
        results = [self._match(job, item, state, slot, own_id) for slot in self._partners(state, timestamp, job.stamp)]
        owed = self._keeps_unmatched and not results
        if owed and timestamp + self._open_for <= time:
            self.missed += 1
            owed, results = False, [self._result(item, self._side, (item.value, own_id), (None, b""))]
        if timestamp + self._kept_for > job.time:
            kept = JoinRow(self._codecs[self._side].dump(item.value), list(item.headers) if owed else [], owed)
            self._keep(job, state, self._free_slot(state, timestamp) + own_id, kept)
        self.results += len(results)
        for result in results:
            job.fork(self.next, result)
        return None

    def expire(self, job: Job, item: Item, state: KeyState, slot: bytes, row: Row) -> Operator | None:
        kept = rows.unpack_join(row[0])
        if kept.owed:
            side = _SIDES.index(slot[len(self.prefix) : len(self.prefix) + 1])
            own = (self._codecs[side].load(kept.value), slot[-_ID_SIZE:])
            self._keep(job, state, slot, JoinRow(kept.value, [], owed=False))
            self.missed += 1
            self.results += 1
            item.timestamp, item.headers = self._timestamp(slot), kept.headers
            job.fork(self.next, self._result(item, side, own, (None, b"")))
        return None

    def _partners(self, state: KeyState, timestamp: int, stamp: int) -> list[bytes]:
        other = self.prefix + _SIDES[1 - self._side]
        earliest = max(timestamp - self._within, stamp - self._kept_for + 1)
        return state.between(other + ordered(earliest), other + ordered(timestamp + self._within + 1))

    def _match(self, job: Job, item: Item, state: KeyState, slot: bytes, own_id: bytes) -> Item:
        partner = rows.unpack_join(state.row(slot)[0])
        if partner.owed:
            self._keep(job, state, slot, JoinRow(partner.value, [], owed=False))
        other = (self._codecs[1 - self._side].load(partner.value), slot[-_ID_SIZE:])
        match = self._result(item, self._side, (detached(item.value), own_id), other)
        match.timestamp = max(item.timestamp, self._timestamp(slot))
        return match

    def _result(self, item: Item, side: int, own: tuple[Any, bytes], other: tuple[Any, bytes]) -> Item:
        """Its id comes from those of both records, since a rerun may take them in the other order."""
        (left, left_id), (right, right_id) = (other, own) if side else (own, other)
        result = item.child((left, right), b"")
        result.path = b"%s%s%s+%s" % (ROOT, self.prefix, left_id, right_id)
        return result

    def _free_slot(self, state: KeyState, timestamp: int) -> bytes:
        """Records with one timestamp are numbered, to keep them in the order in which they came."""
        side = self.prefix + _SIDES[self._side]
        start, last = side + ordered(timestamp), state.before(side + ordered(timestamp + 1))
        return start + ordered(number_at(last, len(start)) + 1 if last and last.startswith(start) else 0)

    def _keep(self, job: Job, state: KeyState, slot: bytes, kept: JoinRow) -> None:
        due = self._timestamp(slot) + (self._open_for if kept.owed else self._kept_for)
        write(job, state, self.store, slot, (rows.pack(kept), EVENT, due))

    def _timestamp(self, slot: bytes) -> int:
        return number_at(slot, len(self.prefix) + 1)

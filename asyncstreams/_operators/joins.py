"""Stream-stream joins. Each side keeps its records as rows, and looks through the other's.

A record's window closes once event time is more than `within + grace` past it, and only then is it reported as
unmatched. Its row stays for another `within`, since a partner that far ahead of it can still be on time.
"""

from typing import Any, NamedTuple

from asyncstreams._codecs import codec_for
from asyncstreams._formats import rows
from asyncstreams._formats.rows import EVENT, Row, number_at, ordered
from asyncstreams._operators.site import Site
from asyncstreams._operators.stateful import Expiring, write
from asyncstreams._scheduling.job import Item, Job, Operator
from asyncstreams._state.keyed import KeyState

_SIDES = (b"l", b"r")


class JoinShape(NamedTuple):
    name: str
    within: int
    grace: int
    types: tuple[Any, Any]
    keeps_unmatched: tuple[bool, bool]


class JoinSide(Expiring):
    """`side` is 0 for the left and 1 for the right. Either can expire the rows of both."""

    def __init__(self, site: Site, shape: JoinShape, side: int) -> None:
        super().__init__(site, shape.name)
        topic = self.shelf.topic
        self._codecs = (codec_for(shape.types[0], f"{topic}.left"), codec_for(shape.types[1], f"{topic}.right"))
        self._shape = shape
        self._side = side
        self._open_for = shape.within + shape.grace + self.lag + 1

    def update(self, job: Job, item: Item, state: KeyState) -> Operator | None:
        timestamp, within, side = item.timestamp, self._shape.within, self._side
        if timestamp + self._open_for <= job.stamp:
            self.count_late(job, item)
            return None
        own, other = self.prefix + _SIDES[side], self.prefix + _SIDES[1 - side]
        matches = []
        for slot in state.between(other + ordered(timestamp - within), other + ordered(timestamp + within + 1)):
            partner, at = rows.unpack_join(state.rows[slot][0]), number_at(slot, len(other))
            match = item.child(
                self._pair(side, item.value, self._codecs[1 - side].load(partner.value)), self.tag + slot
            )
            match.timestamp = max(timestamp, at)
            matches.append(match)
            if partner.owed:
                self._keep(job, state, slot, at, rows.JoinRow(partner.value, [], owed=False))
        start = own + ordered(timestamp)
        last = state.before(own + ordered(timestamp + 1))
        count = number_at(last, len(start)) + 1 if last is not None and last.startswith(start) else 0
        owed = self._shape.keeps_unmatched[side] and not matches
        kept = rows.JoinRow(self._codecs[side].dump(item.value), list(item.headers) if owed else [], owed)
        self._keep(job, state, start + ordered(count), timestamp, kept)
        for match in matches:
            job.fork(self.next, match)
        return None

    def expire(self, job: Job, item: Item, state: KeyState, slot: bytes, row: Row) -> Operator | None:
        kept = rows.unpack_join(row[0])
        if not kept.owed:
            return None
        at = len(self.prefix)
        side, timestamp = _SIDES.index(slot[at : at + 1]), number_at(slot, at + 1)
        value = self._codecs[side].load(kept.value)
        self._keep(job, state, slot, timestamp, rows.JoinRow(kept.value, [], owed=False))
        item.value, item.timestamp, item.headers = self._pair(side, value, None), timestamp, kept.headers
        return self.next

    def _keep(self, job: Job, state: KeyState, slot: bytes, timestamp: int, kept: rows.JoinRow) -> None:
        due = timestamp + self._open_for + (0 if kept.owed else self._shape.within)
        write(job, state, self.shelf, slot, (rows.pack(kept), EVENT, due))

    @staticmethod
    def _pair(side: int, own: Any, other: Any) -> tuple[Any, Any]:
        return (other, own) if side else (own, other)

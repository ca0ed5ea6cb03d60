"""`distinct`: drops a record if its key has seen the same value less than `within` away in event time.

The last sighting alone would not do. Behind a repartition a backfill delivers records hours out of order, and one
from the evening would hide the morning's. So time is cut into periods of `within`, and a value has a row for each
period in which it was seen. Only a record's own period and the two beside it can hold a sighting that is near enough.
"""

from collections.abc import Callable
from typing import Any, Final

from asyncstreams._codecs.fingerprints import fingerprint
from asyncstreams._core.job import Item, Job, Operator
from asyncstreams._formats.rows import EVENT, ordered
from asyncstreams._formats.sightings import pack_sighting, unpack_sighting
from asyncstreams._operators.context import OperatorContext
from asyncstreams._operators.maps import check_room
from asyncstreams._operators.stateful import Stateful, write
from asyncstreams._state.keyed import KeyState

_FIX: Final = "Use a shorter within under a new name or put a key_by of what is compared before it"


class Distinct(Stateful):
    def __init__(self, context: OperatorContext, by: Callable[[Any], Any] | None, within: int) -> None:
        super().__init__(context)
        self._by = by
        self._within = within
        self._large_keys = context.large_keys

    def update(self, job: Job, item: Item, state: KeyState) -> Operator | None:
        member = self.prefix + fingerprint(item.value if self._by is None else self._by(item.value))
        stamp = job.stamp if job.stamp >= 0 else item.timestamp
        period = stamp // self._within
        slot = member + ordered(period)
        row = state.entries(self.store).get(slot)
        if row is not None:
            widened = (pack_sighting(min(stamp, unpack_sighting(row[0]))), EVENT, max(row[2], stamp + self._within))
            if widened != row:
                write(job, state, self.store, slot, widened)
            return None
        row = (pack_sighting(stamp), EVENT, stamp + self._within)
        check_room(self._large_keys, state, self.store, state.entry_cost(slot, row), _FIX)
        write(job, state, self.store, slot, row)
        return None if self._is_seen_beside(state, member, period, stamp) else self.next

    def _is_seen_beside(self, state: KeyState, member: bytes, period: int, stamp: int) -> bool:
        entries = state.entries(self.store)
        before = entries.get(member + ordered(period - 1))
        if before is not None and before[2] > stamp:
            return True
        after = entries.get(member + ordered(period + 1))
        return after is not None and unpack_sighting(after[0]) - stamp < self._within

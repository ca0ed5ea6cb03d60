"""`history=`: the values that a table's keys have had, by the timestamps of their updates.

They have a store of their own, so a deploy can add or drop the option. A version falls due `history` after the next
one began. A key's versions therefore go oldest first, and a lookup finds the right one or none.
"""

from typing import Final

from asyncstreams._api.durations import MAX_TIME
from asyncstreams._core.job import Job
from asyncstreams._formats.rows import EVENT, NO_CLOCK, number_at, ordered
from asyncstreams._operators.stateful import write
from asyncstreams._state.keyed import KeyState, StoreInfo

_ABOVE: Final = b"\xff" * 9  # Above every sub that holds a time.


def as_version(data: bytes | None) -> bytes:
    return b"" if data is None else b"=" + data


def in_version(version: bytes) -> bytes | None:
    return version[1:] if version else None


class History:
    """The version with no sub is the value that a key had before the table kept history."""

    def __init__(self, store: StoreInfo, kept_for: int, ttl: int) -> None:
        self._store = store
        self._prefix = store.prefix
        self._kept_for = kept_for
        self._ttl = ttl

    def add(self, job: Job, state: KeyState, timestamp: int, data: bytes | None, present: bytes | None) -> bool:
        """Takes an update of a key whose value is `present`. Says whether no other has a later timestamp."""
        slot = self._prefix + ordered(timestamp)
        earlier = self._own(state.before(slot))
        later = self._own(state.after(slot))
        if earlier is not None:
            self._keep(job, state, earlier, state.row(earlier)[0], timestamp)
        elif later is None and present is not None and state.get(slot) is None:
            self._keep(job, state, self._prefix, as_version(present), timestamp)
        self._keep(job, state, slot, as_version(data), MAX_TIME if later is None else self._start(later))
        return later is None

    def at(self, state: KeyState, timestamp: int, present: bytes | None) -> bytes | None:
        slot = self._own(state.before(self._prefix + ordered(timestamp + 1)))
        if slot is None:
            return present if self._own(state.before(self._prefix + _ABOVE)) is None else None
        version = state.row(slot)[0]
        return in_version(version) if timestamp < self._lasts_until(slot, version) else None

    def _keep(self, job: Job, state: KeyState, slot: bytes, version: bytes, replaced_at: int) -> None:
        """A deletion that nothing has replaced is kept only so that an earlier update cannot undo it."""
        end = replaced_at if replaced_at != MAX_TIME else self._lasts_until(slot, version)
        row = (version, NO_CLOCK, 0) if end == MAX_TIME else (version, EVENT, max(end + self._kept_for, job.time))
        write(job, state, self._store, slot, row)

    def _lasts_until(self, slot: bytes, version: bytes) -> int:
        """When the value ends, if no update comes."""
        if not version:
            return self._start(slot)
        return self._start(slot) + self._ttl if self._ttl and slot != self._prefix else MAX_TIME

    def _start(self, slot: bytes) -> int:
        return number_at(slot, len(self._prefix))

    def _own(self, slot: bytes | None) -> bytes | None:
        return slot if slot is not None and slot.startswith(self._prefix) else None

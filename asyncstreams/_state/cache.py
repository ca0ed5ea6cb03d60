"""A task's state in memory: the keys in use, and the writes that the disk does not have yet.

Handlers read synchronously, so a key is loaded before its job is admitted. A key stays while a job of its is
unfinished or a write of its is unsaved. For every other key the disk is current.
"""

from collections.abc import Collection, Iterable
from typing import TypeAlias

from asyncstreams._api.durations import MAX_TIME
from asyncstreams._broker.spool import Spool
from asyncstreams._formats import rows
from asyncstreams._formats.rows import Row
from asyncstreams._state.keyed import ROW_COST, KeyState, StoreInfo, Undo, split
from asyncstreams._state.large_keys import Home, LargeKeys
from asyncstreams._state.timer_index import TimerIndex

Changes: TypeAlias = dict[tuple[bytes, bytes], Row | None]


class StateCache(Home):
    def __init__(self, stores: Iterable[StoreInfo], *, empty: bool) -> None:
        super().__init__()
        self.stores = {store.name.encode(): store for store in stores}
        self.keys: dict[bytes, KeyState] = {}
        self.complete = empty  # Whether every key that has state is in `keys`, so that a miss needs no read.
        self.timers = TimerIndex(complete=empty)
        self.wall_timers = TimerIndex(complete=empty)
        self.budget = 1 << 20
        self.max_unsaved = self.budget
        self.large_keys: LargeKeys | None = None  # Only if it has a map.
        self.size = 0
        self.unsaved = 0  # Bytes that the open commit keeps in memory.
        self._open: Changes = {}
        self._changed: list[KeyState] = []  # The keys that hold a row of the open commit themselves.
        self.sealed: Changes = {}
        self._version = 1
        self._saved = 0
        self._evict_above = 0

    @property
    def open(self) -> Changes:
        """The rows of the open commit."""
        for state in self._changed:
            if state.changed_slot:
                self._open[state.key, state.changed_slot] = state.changed_row
                state.changed_slot = b""
                state.changed_row = (b"", 0, 0)
        self._changed = []
        return self._open

    def find(self, key: bytes) -> KeyState | None:
        """The key's state, unless it must be loaded first."""
        state = self.keys.get(key)
        if state is None and self.complete:
            if self.size > self.budget:
                self.complete = False
                return None
            state = self._adopt(KeyState(key))
        if self.large_keys is not None and state is not None and state.maps is not None:
            self.large_keys.use(self, state)
        return state

    def fill(self, keys: list[bytes], found: list[tuple[bytes, bytes, Row]]) -> None:
        """Takes in keys that were missing, with all the rows that the disk has of them."""
        loaded = {key: KeyState(key) for key in keys if key not in self.keys}
        for key, slot, row in found:
            if key in loaded:
                loaded[key].put(self.stores[split(slot)[0]], slot, row)
        for state in loaded.values():
            self._adopt(state)

    def commit(self, state: KeyState, undo: Undo) -> None:
        """Adds the rows that a finished job changed to the open commit."""
        for _, slot, _ in undo:
            self._note_change(state, slot, state.get(slot))
        grown = state.size - state.counted
        state.counted = state.size
        self.size += grown
        is_counted = state.version == self._version and not state.resident
        state.version = self._version
        if self.large_keys is not None and (state.maps is not None or state.resident):
            self.large_keys.use(self, state)
        if not (is_counted or state.resident):  # A resident key would stay in memory even if it were saved.
            self.unsaved += min(state.size, self.budget >> 4)
        self.unsaved += max(grown, 0)

    def note_dues(self, state: KeyState) -> bool:
        """Lists the key under its first due time on each clock. Says whether it has any."""
        if state.due != state.noted_due:
            state.noted_due = state.due
            self.timers.note(state.key, state.due)
        if state.wall_due != MAX_TIME:
            self.wall_timers.note(state.key, state.wall_due)
        return state.due != MAX_TIME or state.wall_due != MAX_TIME

    def forget_noted_dues(self) -> None:
        """A noted time can be that of a row which is gone. Neither a new page nor its next job would list the key."""
        for state in self.keys.values():
            state.noted_due = MAX_TIME

    def write_cold(self, key: bytes, slot: bytes, row: Row | None) -> None:
        self._open[key, slot] = row
        self.unsaved += ROW_COST + (0 if row is None else len(row[0]))

    def seal(self, now: int) -> dict[str, Spool]:
        """Closes the open commit, and returns its changelog records by topic."""
        self.sealed = self.open
        self._open = {}
        self.unsaved = 0
        self._version += 1
        records: dict[str, Spool] = {}
        places: dict[bytes, tuple[StoreInfo, bytes]] = {}
        for (key, slot), row in self.sealed.items():
            if slot not in places:
                name, sub = split(slot)
                places[slot] = (self.stores[name], sub)
            store, sub = places[slot]
            logged = rows.shifted(row, -store.shift) if store.shift else row
            value = None if logged is None else rows.encode_row(logged)
            if store.topic not in records:
                records[store.topic] = Spool()
            records[store.topic].append(rows.encode_key(key, sub), value, now, ())
        return records

    def mark_saved(self) -> None:
        """The disk has the sealed commit."""
        self.sealed = {}
        self._saved = self._version - 1
        self._evict_above = 0
        if self.large_keys is not None:
            self.large_keys.trim()
        if self._evictable() > 2 * self.budget:  # Keys can grow with no new key coming in to cause a load.
            self.evict(())

    def evict(self, wanted: Collection[bytes]) -> None:
        """Drops the keys that came in first, down to three quarters of the budget."""
        size = self._evictable()
        if size <= max(self.budget, self._evict_above):
            return
        self.complete = False
        kept = set(wanted)
        leaving = []
        for key, state in self.keys.items():
            if self.is_unneeded(state) and not state.resident and key not in kept:
                leaving.append(key)
                self.size -= state.counted
                size -= state.counted
                if size <= self.budget * 3 // 4:
                    break
        for key in leaving:
            del self.keys[key]
        self._evict_above = size + self.budget // 4

    def forget(self, keys: Iterable[bytes]) -> None:
        """Drops those of the keys that nothing needs, whatever the budget."""
        for key in keys:
            self.forget_key(key)

    def is_unneeded(self, state: KeyState) -> bool:
        return state.version <= self._saved and not state.users

    def forget_key(self, key: bytes) -> None:
        state = self.keys.get(key)
        if state is not None and self.is_unneeded(state) and not state.resident:
            self.complete = False
            self.size -= state.counted
            del self.keys[key]

    def close(self) -> None:
        if self.large_keys is not None:
            self.large_keys.leave(self)
            self.large_keys = None

    def _evictable(self) -> int:
        """The bytes that count against the budget."""
        return self.size - sum([state.counted for state in self.residents])

    def _note_change(self, state: KeyState, slot: bytes, row: Row | None) -> None:
        """What the key holds itself is newer than anything in `_open` under the same slot."""
        if row is not None and not state.changed_slot:
            state.changed_slot = slot
            self._changed.append(state)
            self.unsaved += ROW_COST
        if slot == state.changed_slot:
            if row is not None:
                state.changed_row = row
                return
            state.changed_slot = b""
        before = len(self._open)
        self._open[state.key, slot] = row
        self.unsaved += (len(self._open) - before) * ROW_COST

    def _adopt(self, state: KeyState) -> KeyState:
        state.size += len(state.key)
        state.counted = state.size
        self.size += state.size
        self.keys[state.key] = state
        return state

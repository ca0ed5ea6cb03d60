"""A task's state: the keys in use, and the writes that the disk does not have yet.

Handlers read synchronously, so the dispatcher loads a key before it admits the key's job. A key stays while a job
of its is unfinished or a write of its is unsaved. For every other key the disk is current.
"""

from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping
from typing import Any, Protocol, TypeAlias, TypeVar

from asyncstreams._api.durations import MAX_TIME
from asyncstreams._broker.protocol import Outgoing
from asyncstreams._formats import rows
from asyncstreams._formats.rows import EVENT, Row
from asyncstreams._state.keyed import ROW_COST, KeyState, StoreInfo, Undo, split
from asyncstreams._state.sqlite import Checkpoint, SqliteStore
from asyncstreams._state.timer_index import TimerIndex

T = TypeVar("T")
Changes: TypeAlias = dict[tuple[bytes, bytes], Row | None]


class Offload(Protocol):
    """Runs blocking calls off the loop, one at a time and in the order given."""

    def __call__(self, function: Callable[..., T], /, *arguments: Any) -> Awaitable[T]: ...


class State:
    def __init__(self, shelves: Iterable[StoreInfo], disk: SqliteStore, offload: Offload, *, empty: bool) -> None:
        self.shelves = {shelf.name.encode(): shelf for shelf in shelves}
        self.disk = disk
        self.offload = offload
        self.keys: dict[bytes, KeyState] = {}
        self.complete = empty  # Whether every key that has state is in `keys`, so that a miss needs no read.
        self.timers = TimerIndex(complete=empty)
        self.wall_timers = TimerIndex(complete=empty)
        self.parked = 0  # How many parked records there were when it was restored.
        self.budget = 1 << 20
        self.size = 0
        self.unsaved = 0  # Bytes that the open commit keeps in memory.
        self.open: Changes = {}
        self.sealed: Changes = {}
        self.in_use: Callable[[], set[bytes | None]] = set
        self._version = 1
        self._saved = 0
        self._evict_above = 0

    def find(self, key: bytes) -> KeyState | None:
        """The key's state, unless it must be loaded first."""
        state = self.keys.get(key)
        if state is None and self.complete:
            if self.size > self.budget:
                self.complete = False
                return None
            state = self._adopt(key, KeyState({}))
        return state

    async def load(self, keys: Collection[bytes]) -> None:
        """Makes room, and brings in those of `keys` that are missing."""
        missing = [key for key in keys if key not in self.keys]
        found = await self.offload(self.disk.load, missing) if missing else []
        self._evict(keys)
        loaded = {key: KeyState({}) for key in missing if key not in self.keys}
        for key, slot, row in found:
            if key in loaded:
                loaded[key].put(self.shelves[split(slot)[0]], slot, row)
        for key, state in loaded.items():
            self._adopt(key, state)

    def commit(self, key: bytes, state: KeyState, undo: Undo) -> None:
        """Adds the rows that a finished job changed to the open commit."""
        changes, current = self.open, state.rows
        before = len(changes)
        for _, slot, _ in undo:
            changes[key, slot] = current.get(slot)
        grown = state.size - state.counted
        if grown:
            state.counted = state.size
            self.size += grown
        if state.version != self._version:
            state.version = self._version
            self.unsaved += min(state.size, self.budget >> 4)
        self.unsaved += (len(changes) - before) * ROW_COST + (grown if grown > 0 else 0)

    def note_dues(self, key: bytes, state: KeyState) -> None:
        if state.due != MAX_TIME:
            self.timers.note(key, state.due)
        if state.wall_due != MAX_TIME:
            self.wall_timers.note(key, state.wall_due)

    def write_cold(self, key: bytes, slot: bytes, row: Row | None) -> None:
        self.open[key, slot] = row
        self.unsaved += ROW_COST + (len(row[0]) if row else 0)

    async def read_cold(self, places: list[tuple[bytes, bytes]]) -> Changes:
        unsaved = {place: part[place] for part in (self.sealed, self.open) for place in places if place in part}
        found = await self.offload(self.disk.pick, [place for place in places if place not in unsaved])
        return {(key, slot): row for key, slot, row in found} | unsaved

    def seal(self, now: int) -> dict[str, list[Outgoing]]:
        """Closes the open commit, and returns its changelog records by topic."""
        self.sealed, self.open, self.unsaved = self.open, {}, 0
        self._version += 1
        records: dict[str, list[Outgoing]] = {}
        places: dict[bytes, tuple[list[Outgoing], bytes, int]] = {}
        for (key, slot), row in self.sealed.items():
            if (place := places.get(slot)) is None:
                name, sub = split(slot)
                shelf = self.shelves[name]
                place = places[slot] = (records.setdefault(shelf.topic, []), sub, shelf.shift)
            logged = rows.shifted(row, -place[2]) if place[2] else row
            place[0].append((rows.encode_key(key, place[1]), logged and rows.encode_row(logged), now, ()))
        return records

    async def save(self, checkpoints: Mapping[str, Checkpoint]) -> None:
        """Writes the sealed commit to disk, once the broker has it."""
        if checkpoints:
            await self.offload(self.disk.write, self.sealed, checkpoints)
        self.sealed = {}
        self._saved = self._version - 1
        self._evict_above = 0
        if self.size > 2 * self.budget:  # Keys can grow with no new key coming in to cause a load.
            self._evict(())

    async def turn_page(self, clock: int) -> None:
        """Moves the horizon of a clock's agenda on."""
        timers = self.timers if clock == EVENT else self.wall_timers
        start = timers.begin_page()
        for changes in (self.sealed, self.open):
            for (key, _), row in changes.items():
                # Earlier rows have fired. Listing them again could push the horizon back to where it was.
                if row and row[1] == clock and (row[2], key) >= start:
                    timers.note(key, row[2])
        page = await self.offload(self.disk.dues, clock, start, timers.PAGE + 1)
        timers.end_page(page[: timers.PAGE], page[-1] if len(page) > timers.PAGE else None)

    def _adopt(self, key: bytes, state: KeyState) -> KeyState:
        state.size += len(key)
        state.counted = state.size
        self.size += state.size
        self.keys[key] = state
        return state

    def _evict(self, wanted: Collection[bytes]) -> None:
        """Drops the keys that came in first, down to three quarters of the budget."""
        if self.size <= max(self.budget, self._evict_above):
            return
        self.complete = False
        kept = self.in_use().union(wanted)
        leaving = []
        for key, state in self.keys.items():
            if state.version <= self._saved and key not in kept:
                leaving.append(key)
                self.size -= state.counted
                if self.size <= self.budget * 3 // 4:
                    break
        for key in leaving:
            del self.keys[key]
        self._evict_above = self.size + self.budget // 4

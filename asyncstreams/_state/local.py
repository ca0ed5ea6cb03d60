"""A task's cache together with its file, and what passes between the two."""

from collections.abc import Mapping

from asyncstreams._environment import Offload
from asyncstreams._formats.rows import EVENT, Row
from asyncstreams._state import timer_index
from asyncstreams._state.cache import Changes, StateCache
from asyncstreams._state.keyed import COLD, KEY_COST, ROW_COST, StoreInfo
from asyncstreams._state.sqlite import Bookmark, SqliteStore


class LocalState:
    def __init__(self, cache: StateCache, disk: SqliteStore, offload: Offload, parked: int = 0) -> None:
        self.cache = cache
        self.disk = disk
        self.offload = offload
        self.parked = parked  # How many parked records there were when it was restored.

    async def load(self, keys: list[bytes]) -> list[bytes]:
        """Brings in the first key, and after it as many as fit in half the cache. Returns those that it got to."""
        room = self.cache.budget // 2
        wanted = list(dict.fromkeys(keys))[: 16 + room // (KEY_COST + ROW_COST)]
        missing = [key for key in wanted if key not in self.cache.keys]
        count, found = await self.offload(self.disk.load_within, missing, room) if missing else (0, [])
        if count < len(missing):
            wanted = wanted[: wanted.index(missing[count])]
        self.cache.evict(wanted)
        self.cache.fill(missing[:count], found)
        return wanted

    async def read_cold(self, places: list[tuple[bytes, bytes]]) -> Changes:
        parts = (self.cache.sealed, self.cache.open)
        unsaved = {place: part[place] for part in parts for place in places if place in part}
        found = await self.offload(self.disk.pick, [place for place in places if place not in unsaved])
        return {(key, slot): row for key, slot, row in found} | unsaved

    async def read_all_cold(self, store: StoreInfo, keys: list[bytes]) -> dict[bytes, dict[bytes, Row]]:
        """Each key's cold rows in the store, by slot, as they are at the time of the call."""
        prefix = COLD + store.prefix
        found: dict[bytes, dict[bytes, Row]] = {key: {} for key in keys}
        parts = (self.cache.sealed, self.cache.open)
        unsaved = {place: row for part in parts for place, row in part.items() if place[0] in found}
        saved = {(key, slot): row for key, slot, row in await self.offload(self.disk.load_under, keys, prefix)}
        for (key, slot), row in (saved | unsaved).items():
            if row is not None and slot.startswith(prefix):
                found[key][slot] = row
        return found

    async def save(self, bookmarks: Mapping[str, Bookmark]) -> None:
        """Writes the sealed commit to disk, once the broker has it."""
        if bookmarks:
            await self.offload(self.disk.write, self.cache.sealed, bookmarks)
        self.cache.mark_saved()

    async def turn_page(self, clock: int) -> None:
        """Moves the horizon of a clock's timer index on."""
        timers = self.cache.timers if clock == EVENT else self.cache.wall_timers
        start = timers.begin_page()
        if clock == EVENT:
            self.cache.forget_noted_dues()
        for changes in (self.cache.sealed, self.cache.open):
            for (key, _), row in changes.items():
                # Earlier rows have fired. Listing them again could push the horizon back to where it was.
                if row and row[1] == clock and (row[2], key) >= start:
                    timers.note(key, row[2])
        page = await self.offload(self.disk.dues, clock, start, timer_index.PAGE + 1)
        timers.end_page(page[: timer_index.PAGE], page[-1] if len(page) > timer_index.PAGE else None)

"""Cold rows that are written without being read, and read back a page at a time.

A key may have millions of them. Jobs that ask at about the same time share a trip to the disk.
"""

from collections.abc import Callable
from itertools import islice

from asyncstreams._formats.rows import Row
from asyncstreams._state.cache import StateCache
from asyncstreams._state.keyed import COLD, StoreInfo
from asyncstreams._state.local import LocalState

PAGE = 1000  # The most rows in one.
_PAGES_A_READ = 16
_KEYS_A_QUERY = 250

_Unsaved = dict[bytes, Row | None]


class Page:
    """Up to `most` of a key's cold rows, from the first whose sub is above `after`."""

    def __init__(self, key: bytes, after: bytes, most: int) -> None:
        self.key = key
        self.after = after
        self.most = min(most, PAGE)
        self.rows: list[tuple[bytes, bytes]] | None = None  # Subs and values, once it has been read.
        self.end: bytes | None = None  # The `after` of the next page. None if this is the last.


class ColdPages:
    def __init__(self, state: LocalState, store: StoreInfo, relieve: Callable[[StateCache], None]) -> None:
        self._state = state
        self._cache = state.cache
        self._prefix = COLD + store.prefix
        self._relieve = relieve
        self._asked: dict[Page, None] = {}  # Oldest first.

    def write(self, key: bytes, sub: bytes, row: Row | None) -> None:
        """It goes into the open commit at once, so it must do no harm if its job runs again."""
        self._cache.write_cold(key, self._prefix + sub, row)
        self._relieve(self._cache)

    def ask(self, page: Page) -> None:
        self._asked[page] = None

    async def read(self) -> None:
        """Fills the pages that have waited longest. Each has at least what was written before it was asked for."""
        waiting = dict(self._asked)
        unsaved = self._unsaved({page.key for page in waiting})
        room = _PAGES_A_READ * PAGE
        while waiting and room > 0:
            for page in await self._read_some(list(islice(waiting, _KEYS_A_QUERY)), unsaved):
                room -= len(page.rows or ())
                del waiting[page]
                del self._asked[page]

    def _unsaved(self, keys: set[bytes]) -> dict[bytes, _Unsaved]:
        found: dict[bytes, _Unsaved] = {key: {} for key in keys}
        for changes in (self._cache.sealed, self._cache.open):
            for (key, slot), row in changes.items():
                if key in found and slot.startswith(self._prefix):
                    found[key][slot] = row
        return found

    async def _read_some(self, candidates: list[Page], unsaved: dict[bytes, _Unsaved]) -> list[Page]:
        """One query fills the first page, and as many more as then fit in that many rows."""
        pages: dict[bytes, Page] = {}
        for page in candidates:
            pages.setdefault(page.key, page)
        starts = [(key, self._prefix + page.after) for key, page in pages.items()]
        limit = candidates[0].most + 1
        found = await self._state.offload(self._state.disk.load_after, starts, self._prefix, limit)
        saved: dict[bytes, _Unsaved] = {key: {} for key in pages}
        for key, slot, row in found:
            saved[key][slot] = row
        keys = list(pages)
        if len(found) == limit:
            cut_short = max(at for at, key in enumerate(keys) if saved[key])
            keys = keys[: max(1, cut_short)]
        for key in keys:
            self._fill(pages[key], saved[key], unsaved[key])
        return [pages[key] for key in keys]

    def _fill(self, page: Page, saved: _Unsaved, unsaved: _Unsaved) -> None:
        """`saved` has all of the key's further rows on the disk, or else more than the page takes."""
        start = self._prefix + page.after
        rows = saved | {slot: row for slot, row in unsaved.items() if slot > start}
        slots = sorted(rows)[: page.most]
        skip = len(self._prefix)
        page.rows = [(slot[skip:], row[0]) for slot in slots if (row := rows[slot]) is not None]
        page.end = slots[-1][skip:] if len(rows) > page.most else None

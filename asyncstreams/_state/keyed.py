"""All the state of one key, in memory.

Only the job at the head of the key's lane touches it, so a job changes rows in place and keeps what they held
before. Reads and range scans then need no overlay, and a failed job puts the old rows back.
"""

from bisect import bisect_left, bisect_right, insort
from heapq import heapify, heappop, heappush, heapreplace
from typing import Any, Final, TypeAlias

from asyncstreams._api.durations import MAX_TIME
from asyncstreams._formats.rows import EVENT, WALL, Row

# Rough sizes in memory, for the cache's budget.
KEY_COST: Final = 200
ROW_COST: Final = 130
_ENTRY_COST: Final = 190
_DUE_COST: Final = 110
_MAP_COST: Final = 400
COLD: Final = b"\xff"


class StoreInfo:
    """One store's rows. A row's slot is the store's prefix and the row's sub, so a key's slots sort by store."""

    def __init__(self, name: str, topic: str, rank: int, *, cold: bool = False) -> None:
        self.name = name
        self.topic = topic
        self.rank = rank  # Rows that fall due together are handled in this order.
        self.prefix = name.encode() + b"\0"
        self.cold = cold  # Whether rows with a sub stay on disk, and are not loaded with their key.
        self.is_map = False  # Whether a key may have any number of rows, which are never scanned in order.
        self.limit = 0  # The most bytes of key, sub and value that the changelog takes.
        self.on_due: Any = None  # The operator that is given a row when it falls due. Without one it just goes.
        self.key_codec: Any = None
        self.misses: Any = None  # For a table that is read from a topic, what its joins have not found.
        self.shift = 0  # How much later rows fall due than their changelog says, since a grace has changed.
        # For a task whose grace was raised: the event time at each change, and by how much it is longer now.
        self.raised: dict[int, list[tuple[int, int]]] = {}

    def slot(self, sub: bytes) -> bytes:
        return COLD + self.prefix + sub if self.cold and sub else self.prefix + sub


def split(slot: bytes) -> tuple[bytes, bytes]:
    """The store's name and the sub."""
    name, _, sub = slot.removeprefix(COLD).partition(b"\0")
    return name, sub


Undo: TypeAlias = list[tuple[StoreInfo, bytes, Row | None]]
_Dues: TypeAlias = list[tuple[int, int, bytes]]


class KeyState:
    """Most keys have one row, which is kept in this object: each further object would be a miss in the CPU's cache."""

    _slot: bytes = b""  # Of that row, or empty.
    _row: Row = (b"", 0, 0)
    _rank: int = 0  # Of that row's store.
    _others: dict[bytes, Row] | None = None
    # The rows of maps, by prefix. They are left out of `order`, where a write would cost more the more there are.
    maps: dict[bytes, dict[bytes, Row]] | None = None
    order: list[bytes] | None = None  # The sorted slots, once something has scanned several.
    due: int = MAX_TIME  # No row falls due on the event clock before this.
    wall_due: int = MAX_TIME
    size: int = KEY_COST

    # The cache's notes.
    counted: int = 0  # `size` as it last saw it.
    version: int = 0  # The commit that holds its last write.
    changed_slot: bytes = b""  # A row that the open commit holds, or empty.
    changed_row: Row = (b"", 0, 0)
    noted_due: int = MAX_TIME  # `due` as the timer index was last told it.
    users: int = 0  # The unfinished jobs that hold it.
    pinned: int = 0  # What the buffer counts for it meanwhile.
    resident: int = 0  # What `LargeKeys` counts for it.

    # Heaps of (due, rank, slot), for the rows but `_row`.
    # An entry may be early or orphaned, so that moving a row's time on costs nothing.
    dues: _Dues | None = None
    wall_dues: _Dues | None = None

    def __init__(self, key: bytes) -> None:
        self.key = key

    @property
    def rows(self) -> dict[bytes, Row]:
        """A copy of all of them, but for those of maps."""
        return ({self._slot: self._row} if self._slot else {}) | (self._others or {})

    def get(self, slot: bytes) -> Row | None:
        if slot == self._slot:
            return self._row
        row = None if self._others is None else self._others.get(slot)
        if row is None and self.maps is not None:
            entries = self.maps.get(slot[: slot.find(0) + 1])
            return None if entries is None else entries.get(slot)
        return row

    def entries(self, store: StoreInfo) -> dict[bytes, Row]:
        """A map's rows, to read."""
        entries = None if self.maps is None else self.maps.get(store.prefix)
        return {} if entries is None else entries

    def entry_cost(self, slot: bytes, row: Row | None) -> int:
        """While a key is being loaded, each of its rows has a copy of it."""
        return 0 if row is None else _ENTRY_COST + len(self.key) + len(slot) + len(row[0]) + _DUE_COST * bool(row[1])

    def row(self, slot: bytes) -> Row:
        if (row := self.get(slot)) is None:
            raise KeyError(slot)
        return row

    def put(self, store: StoreInfo, slot: bytes, row: Row | None) -> Row | None:
        """Sets or deletes a row, and returns what it replaced."""
        old = self.get(slot)
        if store.is_map:
            self._put_entry(store, slot, old, row)
        elif row is None:
            if old is not None:
                self._delete(slot, old)
        elif old is None:
            self._insert(store, slot, row)
        else:
            self.size += len(row[0]) - len(old[0])
            if slot == self._slot:
                self._slot = slot  # The next look-up then meets the same object, and compares no bytes.
                self._row = row
            elif self._others is not None:
                self._others[slot] = row
        if row is not None and row[1] and (old is None or row[2] < old[2] or row[1] != old[1]):
            self._schedule(row[1], (row[2], store.rank, slot))
        return old

    def between(self, low: bytes, high: bytes) -> list[bytes]:
        """The slots from `low` up to but not including `high`, in order."""
        order = self._sorted()
        return order[bisect_left(order, low) : bisect_left(order, high)]

    def before(self, slot: bytes) -> bytes | None:
        order = self._sorted()
        at = bisect_left(order, slot)
        return order[at - 1] if at else None

    def after(self, slot: bytes) -> bytes | None:
        order = self._sorted()
        at = bisect_right(order, slot)
        return order[at] if at < len(order) else None

    def next_due(self, clock: int, time: int) -> bytes | None:
        """The slot of the first row that is due by `time`, if any."""
        dues = (self.dues if clock == EVENT else self.wall_dues) or []
        while dues and dues[0][0] <= time:
            due, rank, slot = dues[0]
            row = self.get(slot)
            if row is None or row[1] != clock or row[2] < due:
                heappop(dues)
            elif row[2] > due:
                heapreplace(dues, (row[2], rank, slot))
            else:
                break
        first = dues[0] if dues else (MAX_TIME, 0, b"")
        if self._row[1] == clock and self._row[2] <= first[0]:
            first = min(first, (self._row[2], self._rank, self._slot))
        if clock == EVENT:
            self.due = first[0]
        else:
            self.wall_due = first[0]
        return first[2] if first[2] and first[0] <= time else None

    def count_due(self, store: StoreInfo, time: int) -> int:
        """How many rows of a map are due by an event time. Only the top of the heap is looked at."""
        dues = self.dues or []
        entries = self.entries(store)
        found: set[bytes] = set()
        waiting = [0]
        while waiting:
            at = waiting.pop()
            if at < len(dues) and dues[at][0] <= time:
                waiting += [2 * at + 1, 2 * at + 2]
                row = entries.get(dues[at][2])
                if row is not None and row[1] == EVENT and row[2] <= time:
                    found.add(dues[at][2])
        return len(found)

    def roll_back(self, undo: Undo, keep: int) -> None:
        while len(undo) > keep:
            self.put(*undo.pop())

    def _put_entry(self, store: StoreInfo, slot: bytes, old: Row | None, row: Row | None) -> None:
        self.size += self.entry_cost(slot, row) - self.entry_cost(slot, old)
        maps = self.maps or {}
        entries = self.entries(store)
        if row is not None:
            if not entries:
                maps[store.prefix] = entries
                self.size += _MAP_COST
            entries[slot] = row
        elif entries.pop(slot, None) is not None and not entries:
            del maps[store.prefix]
            self.size -= _MAP_COST
        self.maps = maps or None

    def _insert(self, store: StoreInfo, slot: bytes, row: Row) -> None:
        self.size += ROW_COST + len(slot) + len(row[0])
        if self.order is not None:
            insort(self.order, slot)
        if not self._slot:
            self._slot = slot
            self._row = row
            self._rank = store.rank
        elif self._others is None:
            self._others = {slot: row}
        else:
            self._others[slot] = row

    def _delete(self, slot: bytes, row: Row) -> None:
        self.size -= ROW_COST + len(slot) + len(row[0])
        if self.order is not None:
            del self.order[bisect_left(self.order, slot)]
        if slot == self._slot:
            self._slot = b""
            self._row = (b"", 0, 0)
        elif self._others is not None:
            del self._others[slot]
            self._others = self._others or None

    def _sorted(self) -> list[bytes]:
        if self.order is None:
            if self._others is None:
                return [self._slot] if self._slot else []
            self.order = sorted(self.rows)
        return self.order

    def _schedule(self, clock: int, entry: tuple[int, int, bytes]) -> None:
        if clock == EVENT:
            self.due = min(self.due, entry[0])
        elif clock == WALL:
            self.wall_due = min(self.wall_due, entry[0])
        else:
            return
        if entry[2] == self._slot:
            return
        if clock == EVENT:
            dues = self.dues = self.dues or []
        else:
            dues = self.wall_dues = self.wall_dues or []
        heappush(dues, entry)
        count = len(self._others or ())
        if self.maps is not None:
            for entries in self.maps.values():
                count += len(entries)
        if len(dues) > 2 * count + 10:
            ranks = {slot: rank for _, rank, slot in dues}
            rows = [(self.get(slot), rank, slot) for slot, rank in ranks.items()]
            dues[:] = [(row[2], rank, slot) for row, rank, slot in rows if row is not None and row[1] == clock]
            heapify(dues)

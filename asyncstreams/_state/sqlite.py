"""The local copy of a task's committed state: an ordered key-value table in SQLite.

These calls block, and run on the worker's disk thread. That thread must retake the GIL from a busy loop for every
row that crosses into or out of SQLite, at up to 5 ms a time. So writes bind thousands of rows to one statement,
and reads come back as a single row.
"""

import struct
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import apsw
import msgspec

from asyncstreams._formats.rows import Row
from asyncstreams._state.database import Corrupt, Database
from asyncstreams._state.keyed import COLD, ROW_COST
from asyncstreams._state.statements import AT_PLACES, Place, Statement, listing, writing

__all__ = ["Bookmark", "Corrupt", "SqliteStore"]

_FIRST_STEP = 8
_FEW_ROWS = 8
_FEW_BYTES = 2048
_WARM = f"key IN carray(?) AND slot < x'{COLD.hex()}'"
# The bytes of all the rows, the `struct` format that cuts them apart, and the rows' numbers as JSON.
_PACKED_FROM = """SELECT CAST(group_concat(key || slot || value, '') AS BLOB),
    group_concat(format('%ds%ds%ds', length(key), length(slot), length(value)), ''),
    json_group_array(clock), json_group_array(due) FROM """
_PACKED = _PACKED_FROM + "rows WHERE "


class Bookmark(NamedTuple):
    """How much of one changelog partition the file holds."""

    token: str
    position: int
    at: int  # The wall time when that was the changelog's end.


class SqliteStore:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._database = Database(path)

    def open(self) -> dict[str, Bookmark]:
        self._database.open()
        return {topic: Bookmark(*rest) for topic, *rest in self._query("SELECT * FROM changelogs")}

    def close(self) -> None:
        self._database.close()

    def remove(self) -> None:
        self._database.remove()

    def is_empty(self) -> bool:
        return not self._query("SELECT 1 FROM rows LIMIT 1")

    def write(self, changes: Mapping[Place, Row | None], bookmarks: Mapping[str, Bookmark]) -> None:
        """Applies rows, each under its key and slot, together with the positions that they reach."""
        positions = [(topic, *mark) for topic, mark in bookmarks.items()]
        with self._database.use() as connection:
            variables = connection.limit(apsw.SQLITE_LIMIT_VARIABLE_NUMBER)
            connection.execute("BEGIN")
            try:
                _run(connection, writing(changes, variables), cache=_is_small(changes))
                _run(connection, listing("REPLACE INTO changelogs VALUES {}", positions, variables), cache=True)
                connection.execute("COMMIT")
            finally:
                if connection.in_transaction:  # After some errors SQLite has rolled back by itself.
                    connection.execute("ROLLBACK")

    def load(self, keys: Sequence[bytes]) -> list[tuple[bytes, bytes, Row]]:
        """The rows of these keys, but for the cold ones."""
        return _unpack(*self._query(_PACKED + _WARM, apsw.carray(tuple(keys)))[0]) if keys else []

    def load_within(self, keys: Sequence[bytes], size: int) -> tuple[int, list[tuple[bytes, bytes, Row]]]:
        """Loads as many of the first keys as take `size` bytes, and at least one. Says how many that was.

        To find a key, SQLite reads whole rows. So keys are measured in growing steps, and few beyond those that fit.
        """
        count, used, step = 0, 0.0, _FIRST_STEP
        while step and (following := keys[count : count + step]):
            needed = self._size_of(following)
            if used + needed <= size:
                count += len(following)
                used += needed
                step = min(_FIRST_STEP * count, int(count * (size - used) / max(1, used)))
            else:
                step = min(len(following) * 3 // 4, int(len(following) * (size - used) / needed))
        if count and not used:
            return count, []
        return max(1, count), self.load(keys[: max(1, count)])

    def _size_of(self, keys: Sequence[bytes]) -> float:
        query = f"SELECT total(length(value) + {ROW_COST}) FROM rows WHERE {_WARM}"
        [(size,)] = self._query(query, apsw.carray(tuple(keys)))
        return float(size)

    def pick(self, places: Sequence[Place]) -> list[tuple[bytes, bytes, Row]]:
        with self._database.use() as connection:
            variables = connection.limit(apsw.SQLITE_LIMIT_VARIABLE_NUMBER)
            found = _run(connection, listing(_PACKED + AT_PLACES, places, variables))
        return [row for packed in found for row in _unpack(*packed)]

    def load_under(self, keys: Sequence[bytes], prefix: bytes) -> list[tuple[bytes, bytes, Row]]:
        """The rows of these keys whose slots start with `prefix`, which ends in a zero byte."""
        query = _PACKED + "key IN carray(?) AND slot >= ? AND slot < ?"
        return _unpack(*self._query(query, apsw.carray(tuple(keys)), prefix, prefix[:-1] + b"\1")[0]) if keys else []

    def pass_rows(self, start: Place, end: bytes | None, most: int) -> tuple[int, Place | None]:
        """Passes up to `most` rows whose keys are below `end`. Says how many there were, and where the last one is."""
        below, ends = ("", ()) if end is None else ("AND key < ?", (end,))
        following = f"SELECT key, slot FROM rows WHERE (key, slot) >= (?, ?) {below} ORDER BY key, slot"
        [(count,)] = self._query(f"SELECT count(*) FROM ({following} LIMIT ?)", *start, *ends, most)
        return count, self._query(f"{following} LIMIT 1 OFFSET ?", *start, *ends, count - 1)[0] if count else None

    def size_where(self, condition: str, *values: bytes) -> int:
        query = f"SELECT total(length(key) + length(slot) + length(value)) FROM rows WHERE {condition}"
        return int(self._query(query, *values)[0][0])

    def rows_where(self, condition: str, *values: bytes) -> list[tuple[bytes, bytes, Row]]:
        return _unpack(*self._query(_PACKED + condition, *values)[0])

    def load_after(self, starts: Sequence[Place], prefix: bytes, most: int) -> list[tuple[bytes, bytes, Row]]:
        """The rows after each place whose slots start with `prefix`, one key after another, up to `most` in all.

        A cross join keeps the order of its loops. ORDER BY would sort all of a key's rows, however few are wanted.
        """
        places = ",".join(["(?,?)"] * len(starts))
        rows = f"SELECT rows.* FROM (VALUES {places}) CROSS JOIN rows ON key = column1 AND slot > column2 AND slot < ?"
        values = [part for place in starts for part in place]
        query = (f"{_PACKED_FROM}({rows} LIMIT ?)", [*values, prefix[:-1] + b"\1", most])
        with self._database.use() as connection:
            return _unpack(*_run(connection, [query])[0])

    def last_key(self, low: bytes, high: bytes, prefix: bytes) -> bytes | None:
        """The greatest key in a range that has a row whose slot starts with `prefix`, which ends in a zero byte."""
        query = "SELECT key FROM rows WHERE key >= ? AND key < ? AND slot >= ? AND slot < ? ORDER BY key DESC LIMIT 1"
        found = self._query(query, low, high, prefix, prefix[:-1] + b"\1")
        return bytes(found[0][0]) if found else None

    def dues(self, clock: int, start: tuple[int, bytes], most: int) -> list[tuple[int, bytes]]:
        """The first `most` distinct pairs of due time and key on `clock`, from `start` on."""
        query = """SELECT CAST(group_concat(key, '') AS BLOB), group_concat(length(key) || 's', ''),
            json_group_array(due) FROM (
                SELECT DISTINCT due, key FROM rows WHERE clock > 0 AND clock = ? AND (due, key) >= (?, ?)
                ORDER BY due, key LIMIT ?)"""
        [(keys, layout, dues)] = self._query(query, clock, *start, most)
        return sorted(zip(msgspec.json.decode(dues), _cut(keys, layout), strict=True))

    def count(self, clock: int) -> int:
        [(count,)] = self._query("SELECT count(*) FROM rows WHERE clock > 0 AND clock = ?", clock)
        return int(count)

    def _query(self, query: str, *values: Any) -> list[Any]:
        with self._database.use() as connection:
            return connection.execute(query, values).fetchall()


def _is_small(changes: Mapping[Place, Row | None]) -> bool:
    """Whether their statements are worth caching. A cached statement keeps hold of its last values."""
    sizes = (len(key) + len(slot) + (len(row[0]) if row else 0) for (key, slot), row in changes.items())
    return len(changes) <= _FEW_ROWS and sum(sizes) <= _FEW_BYTES


def _run(connection: apsw.Connection, statements: Iterable[Statement], *, cache: bool = False) -> list[Any]:
    """A statement of thousands of rows would keep megabytes for each task if it were cached."""
    return [row for query, values in statements for row in connection.execute(query, values, can_cache=cache)]


def _unpack(data: bytes | None, layout: str | None, clocks: str, dues: str) -> list[tuple[bytes, bytes, Row]]:
    fields = _cut(data, layout)
    rows = zip(fields[2::3], msgspec.json.decode(clocks), msgspec.json.decode(dues), strict=True)
    return list(zip(fields[0::3], fields[1::3], rows, strict=True))


def _cut(data: bytes | None, layout: str | None) -> tuple[bytes, ...]:
    """`struct.unpack` would cache each layout."""
    return struct.Struct(layout or "").unpack(data or b"")

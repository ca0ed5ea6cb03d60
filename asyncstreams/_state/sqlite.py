"""The local copy of a task's committed state: an ordered key-value table in SQLite.

These calls block, and run on the worker's disk thread. That thread must retake the GIL from a busy loop for every
row that crosses into or out of SQLite, at up to 5 ms a time. So writes bind thousands of rows to one statement,
and reads come back as a single value.
"""

import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from asyncstreams._api.errors import AsyncStreamsError
from asyncstreams._formats.rows import Row
from asyncstreams._state.keyed import COLD, ROW_COST

VERSION = 1
_SCHEMA = f"""
BEGIN;
CREATE TABLE rows (
    key BLOB, slot BLOB, value BLOB NOT NULL, clock INTEGER NOT NULL, due INTEGER NOT NULL, PRIMARY KEY (key, slot)
) WITHOUT ROWID;
CREATE INDEX dues ON rows (clock, due, key) WHERE clock > 0;
CREATE TABLE changelogs (topic TEXT PRIMARY KEY, token TEXT NOT NULL, position INTEGER NOT NULL, at INTEGER NOT NULL);
PRAGMA user_version = {VERSION};
COMMIT;
"""
_MAX_ROWS = 4096


class Corrupt(AsyncStreamsError):
    """The file is damaged. It has been removed, and the changelog can rebuild it."""


class Checkpoint(NamedTuple):
    """How much of one changelog partition the file holds."""

    token: str
    position: int
    at: int  # The wall time when that was the changelog's end.


class SqliteStore:
    _db: sqlite3.Connection

    def __init__(self, path: Path) -> None:
        self.path = path
        self._open = False

    def open(self) -> dict[str, Checkpoint]:
        with self._explained():
            # A statement of thousands of rows is quick to prepare, and would keep megabytes for each task if cached.
            self._db = sqlite3.connect(self.path, isolation_level=None, check_same_thread=False, cached_statements=0)
            self._open = True
            self._db.executescript(
                "PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;"
                "PRAGMA cache_size = -1000;"
            )
            (version,) = self._db.execute("PRAGMA user_version").fetchone()
            if version == 0:
                self._db.executescript(_SCHEMA)
            elif version != VERSION:
                raise sqlite3.DatabaseError(f"it has format version {version}")
            return {topic: Checkpoint(*rest) for topic, *rest in self._db.execute("SELECT * FROM changelogs")}

    def close(self) -> None:
        if self._open:
            self._open = False
            self._db.close()

    def remove(self) -> None:
        self.close()
        for suffix in ("", "-wal", "-shm"):
            Path(f"{self.path}{suffix}").unlink(missing_ok=True)

    def is_empty(self) -> bool:
        with self._explained():
            return self._db.execute("SELECT 1 FROM rows LIMIT 1").fetchone() is None

    def write(self, changes: Mapping[tuple[bytes, bytes], Row | None], checkpoints: Mapping[str, Checkpoint]) -> None:
        """Applies rows, each under its key and slot, together with the positions that they reach."""
        upserts = [(*place, *row) for place, row in changes.items() if row is not None]
        deletes = [place for place, row in changes.items() if row is None]
        with self._explained(), self._db:
            self._db.execute("BEGIN")
            self._run("REPLACE INTO rows VALUES {}", upserts)
            self._run("DELETE FROM rows WHERE (key, slot) IN (SELECT column1, column2 FROM (VALUES {}))", deletes)
            self._run("REPLACE INTO changelogs VALUES {}", [(topic, *mark) for topic, mark in checkpoints.items()])

    def load(self, keys: Sequence[bytes]) -> list[tuple[bytes, bytes, Row]]:
        """The rows of these keys, but for the cold ones."""
        return self._rows(f"rows WHERE key IN ({{}}) AND slot < x'{COLD.hex()}'", [(key,) for key in keys])

    def load_within(self, keys: Sequence[bytes], size: int) -> tuple[int, list[tuple[bytes, bytes, Row]]]:
        """Loads as many of the first keys as take `size` bytes, and at least one. Says how many that was."""
        query = f"SELECT total(length(value) + {ROW_COST}) FROM rows WHERE key IN ({{}}) AND slot < x'{COLD.hex()}'"
        while len(keys) > 1:
            with self._explained():
                needed = sum(total for (total,) in self._run(query, [(key,) for key in keys]))
            if not needed:
                return len(keys), []
            if needed <= size:
                break
            keys = keys[: max(1, min(len(keys) * 3 // 4, int(len(keys) * size / needed)))]
        return len(keys), self.load(keys)

    def pick(self, places: Sequence[tuple[bytes, bytes]]) -> list[tuple[bytes, bytes, Row]]:
        return self._rows("rows WHERE (key, slot) IN (SELECT column1, column2 FROM (VALUES {}))", places)

    def dues(self, clock: int, start: tuple[int, bytes], most: int) -> list[tuple[int, bytes]]:
        """The first `most` distinct pairs of due time and key on `clock`, from `start` on."""
        query = """SELECT group_concat(due || ' ' || hex(key)) FROM (
            SELECT DISTINCT due, key FROM rows WHERE clock > 0 AND clock = ? AND (due, key) >= (?, ?)
            ORDER BY due, key LIMIT ?)"""
        with self._explained():
            (text,) = self._db.execute(query, (clock, *start, most)).fetchone()
        pairs = (pair.split(" ") for pair in text.split(",")) if text else ()
        return sorted((int(due), bytes.fromhex(key)) for due, key in pairs)

    def count(self, clock: int) -> int:
        with self._explained():
            return int(
                self._db.execute("SELECT count(*) FROM rows WHERE clock > 0 AND clock = ?", (clock,)).fetchone()[0]
            )

    def _rows(self, source: str, wanted: Sequence[tuple[bytes, ...]]) -> list[tuple[bytes, bytes, Row]]:
        fields = "hex(key) || ' ' || hex(slot) || ' ' || hex(value) || ' ' || clock || ' ' || due"
        with self._explained():
            texts = self._run(f"SELECT group_concat({fields}) FROM {source}", wanted)
        unhex = bytes.fromhex
        return [
            (unhex(key), unhex(slot), (unhex(value), int(clock), int(due)))
            for found in texts
            if found and found[0]
            for key, slot, value, clock, due in (row.split(" ") for row in found[0].split(","))
        ]

    def _run(self, template: str, rows: Sequence[tuple[Any, ...]]) -> list[Any]:
        results = []
        for start in range(0, len(rows), _MAX_ROWS):
            chunk = rows[start : start + _MAX_ROWS]
            values = list(chain.from_iterable(chunk))
            marks = "?" if len(chunk[0]) == 1 else f"({','.join('?' * len(chunk[0]))})"
            results.append(self._db.execute(template.format(",".join([marks] * len(chunk))), values).fetchone())
        return results

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            damaged = type(error) is sqlite3.DatabaseError or getattr(error, "sqlite_errorname", "") == "SQLITE_ERROR"
            if damaged:
                self.remove()
                raise Corrupt(f"The local state in {self.path} is damaged ({error}).") from None
            raise AsyncStreamsError(
                f"The local state in {self.path} cannot be used: {error}. "
                "Make sure that its disk is writable and has room, or set state_dir to another."
            ) from None

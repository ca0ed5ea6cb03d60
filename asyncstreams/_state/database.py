"""A local file of state: its tables, its checksums, its versions, and what its errors mean.

Every page has a checksum, which SQLite's own `cksumvfs` writes and verifies. A checksum in each row would cost Python
work for each row, and would miss a changed key or pointer, after which the row is simply not found.
"""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import cache
from pathlib import Path

import apsw
import apsw.sqlite_extra

from asyncstreams._api.errors import AsyncStreamsError
from asyncstreams._state.descriptors import shortage

VERSION = 2
_UNCHECKED = 1  # The version that has the same tables and no checksums.
_TABLES = """
CREATE TABLE rows (
    key BLOB, slot BLOB, value BLOB NOT NULL, clock INTEGER NOT NULL, due INTEGER NOT NULL, PRIMARY KEY (key, slot)
) WITHOUT ROWID;
CREATE INDEX dues ON rows (clock, due, key) WHERE clock > 0;
CREATE TABLE changelogs (topic TEXT PRIMARY KEY, token TEXT NOT NULL, position INTEGER NOT NULL, at INTEGER NOT NULL);
"""
_CHECKSUM_BYTES = 8
_WAL_PAGES = 1000


class Corrupt(AsyncStreamsError):
    """The file is damaged. It has been removed, and the changelog can rebuild it."""


class Database:
    _connection: apsw.Connection

    def __init__(self, path: Path) -> None:
        self.path = path
        self._open = False
        self._damage: str | None = None
        self._unchecked = Path(f"{path}-unchecked")  # Where a file of that version is while it is copied.

    def open(self) -> None:
        self._damage = None
        with self._explained():
            self.path.parent.mkdir(parents=True, exist_ok=True)
            try:
                self._connect()
                self._bring_up_to_date()
            except (apsw.SQLError, apsw.ConstraintError, UnicodeDecodeError) as error:
                raise apsw.CorruptError(str(error)) from None  # Its tables are not ours.
            self._unchecked.unlink(missing_ok=True)
            self._connection.execute("PRAGMA journal_mode = WAL").fetchall()
            self._connection.pragma("synchronous", "NORMAL")
            self._connection.set_wal_hook(_empty_long_wal)

    def close(self) -> None:
        if self._open:
            self._open = False
            self._connection.close()

    def remove(self) -> None:
        self.close()
        for suffix in ("", "-wal", "-shm", "-journal", "-unchecked"):
            Path(f"{self.path}{suffix}").unlink(missing_ok=True)

    @contextmanager
    def use(self) -> Iterator[apsw.Connection]:
        """Whoever comes after the one that found damage is told of it too, until the file is opened anew."""
        if self._damage:
            raise Corrupt(self._damage)
        with self._explained():
            yield self._connection

    def _connect(self) -> None:
        self._connection = apsw.Connection(str(self.path), vfs=_checksum_vfs(), statementcachesize=16)
        self._open = True
        self._connection.reserve_bytes("main", _CHECKSUM_BYTES)
        self._connection.execute(
            "PRAGMA locking_mode = EXCLUSIVE; PRAGMA synchronous = NORMAL; PRAGMA cache_size = -1000;"
            "PRAGMA temp_store = MEMORY"
        ).fetchall()

    def _bring_up_to_date(self) -> None:
        version = self._connection.pragma("user_version")
        if version == 0:
            self._create()
        elif version == _UNCHECKED:
            self._add_checksums()
        elif version != VERSION:
            raise apsw.CorruptError(f"it has format version {version}")
        if self._connection.pragma("checksum_verification") != "1":
            raise apsw.CorruptError("its header says that it has no checksums")

    def _create(self) -> None:
        """Pages get checksums only once the header is on disk, so this must be a commit of its own."""
        # An empty file has nothing to lose, and syncing hundreds of them would take seconds.
        self._connection.pragma("synchronous", "OFF")
        with self._connection:
            self._connection.execute(f"{_TABLES} PRAGMA user_version = {VERSION}")

    def _add_checksums(self) -> None:
        """Copies the rows to a new file. A crash meanwhile leaves an empty one, which the changelog fills."""
        self._connection.pragma("journal_mode", "DELETE")  # Moves what the WAL holds into the file.
        self.close()
        self.path.replace(self._unchecked)
        self._connect()
        self._create()
        self._connection.pragma("synchronous", "NORMAL")
        self._connection.execute("ATTACH ? AS old", (str(self._unchecked),))
        with self._connection:
            self._connection.execute("INSERT INTO rows SELECT * FROM old.rows")
            self._connection.execute("INSERT INTO changelogs SELECT * FROM old.changelogs")
        self._connection.execute("DETACH old")

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (apsw.Error, OSError) as error:
            wrong_checksum = getattr(error, "extendedresult", None) == apsw.SQLITE_IOERR_DATA
            if wrong_checksum or isinstance(error, apsw.CorruptError | apsw.NotADBError):
                self.remove()
                reason = "a page fails its checksum" if wrong_checksum else error
                self._damage = f"The local state in {self.path} is damaged ({reason})."
                raise Corrupt(self._damage) from None
            advice = shortage() or "Make sure that its disk is writable and has room, or set state_dir to another."
            raise AsyncStreamsError(f"The local state in {self.path} cannot be used: {error}. {advice}") from None


def _empty_long_wal(connection: apsw.Connection, name: str, pages: int) -> int:
    """SQLite would leave the copied pages in the WAL. If one were damaged, a restart would replay only those before
    it, over a file that is newer than they are."""
    if pages >= _WAL_PAGES:
        connection.wal_checkpoint(name, apsw.SQLITE_CHECKPOINT_TRUNCATE)
    return apsw.SQLITE_OK


@cache
def _checksum_vfs() -> str:
    """Loads it, and leaves the default as it was for the program's own databases."""
    default = apsw.vfs_names()[0]
    try:
        with closing(apsw.Connection(":memory:")) as loader:
            apsw.sqlite_extra.load(loader, "cksumvfs")
    except apsw.sqlite_extra.NotAvailable:
        raise AsyncStreamsError("This build of apsw cannot checksum local state. Install apsw from PyPI.") from None
    apsw.set_default_vfs(default)
    return "cksmvfs"

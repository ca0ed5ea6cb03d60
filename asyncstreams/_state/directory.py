"""A worker's own folder under `state_dir`, which several workers on one host may share."""

import sqlite3
from itertools import count
from pathlib import Path

from asyncstreams._api.errors import AsyncStreamsError


class StateDirectory:
    """Claims the first numbered folder that no live process holds. The lock goes with the process."""

    def __init__(self, root: Path) -> None:
        try:
            for number in count():
                self.path = root / str(number)
                self.path.mkdir(parents=True, exist_ok=True)
                if lock := _lock(self.path / "lock"):
                    self._lock = lock
                    return
        except (OSError, sqlite3.Error) as error:
            raise AsyncStreamsError(
                f"The state directory {root} cannot be used: {error}. Make it writable, or set state_dir to another."
            ) from None

    def release(self) -> None:
        self._lock.close()


def _lock(path: Path) -> sqlite3.Connection | None:
    lock = sqlite3.connect(path, timeout=0, isolation_level=None, check_same_thread=False)
    try:
        lock.execute("BEGIN EXCLUSIVE")
    except sqlite3.DatabaseError as error:
        lock.close()
        if error.sqlite_errorname == "SQLITE_BUSY":
            return None
        if error.sqlite_errorname not in ("SQLITE_NOTADB", "SQLITE_CORRUPT"):
            raise
        path.write_bytes(b"")
        return _lock(path)
    return lock

"""A worker's own folder under `state_dir`, which several workers on one host may share."""

import os
import sqlite3
from itertools import count
from pathlib import Path

from asyncstreams._api.errors import AsyncStreamsError
from asyncstreams._state.descriptors import shortage


class StateDirectory:
    """Claims the first numbered folder that no live process holds. The lock goes with the process."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._path = root
        self._lock: sqlite3.Connection | None = None

    @property
    def path(self) -> Path:
        """The first use claims it. So does the first after it was deleted, since its lock then keeps nobody out."""
        if not self._is_held():
            self.release()
            self._claim()
        return self._path

    def release(self) -> None:
        if self._lock:
            self._lock.close()
            self._lock = None

    def _is_held(self) -> bool:
        try:
            return self._lock is not None and os.path.samestat(self._locked, (self._path / "lock").stat())
        except OSError:
            return False

    def _claim(self) -> None:
        try:
            for number in count():
                self._path = self._root / str(number)
                self._path.mkdir(parents=True, exist_ok=True)
                if lock := _lock(self._path / "lock"):
                    self._lock = lock
                    self._locked = (self._path / "lock").stat()
                    return
        except (OSError, sqlite3.Error) as error:
            advice = shortage() or "Make it writable, or set state_dir to another."
            raise AsyncStreamsError(f"The state directory {self._root} cannot be used: {error}. {advice}") from None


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

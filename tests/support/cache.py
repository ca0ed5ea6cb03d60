"""What the tests download or build once, and keep for later runs."""

import fcntl
import os
import shutil
from pathlib import Path

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "asyncstreams"


def cached(name, make):
    """The directory of that name. If it is missing, one process calls `make(path)` to create it, and others wait."""
    directory, partial = CACHE / name, CACHE / f"{name}.partial"
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(CACHE / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not directory.is_dir():
            shutil.rmtree(partial, ignore_errors=True)
            make(partial)
            partial.rename(directory)
    return directory

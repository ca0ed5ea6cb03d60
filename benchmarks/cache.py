"""The directory that holds what is slow to make. Several benchmarks, from several checkouts, may use it at once."""

import fcntl
import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "asyncstreams" / "benchmarks"


def short_digest(value: object) -> str:
    return hashlib.sha256(str(value).encode()).hexdigest()[:12]


@contextmanager
def locked(path: Path) -> Iterator[None]:
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(f"{path}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield

"""The process's limit on open files. A stateful task takes two for its state, and a share of the connections."""

import errno
import os
import sys

if sys.platform != "win32":
    import resource

_MOST = 1 << 20
_MOST_ON_MACOS = 10_240  # It reports no hard limit, and may refuse a soft one above this.


def raise_limit() -> None:
    """Raises the soft limit to the hard one. The usual 1,024 is a courtesy to `select`, which asyncio does not use."""
    if sys.platform != "win32":
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = _MOST_ON_MACOS if hard == resource.RLIM_INFINITY else min(hard, _MOST)
        if soft != resource.RLIM_INFINITY and soft < wanted:
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def shortage() -> str | None:
    """What to do, if no more files can be opened. SQLite does not tell why it could not open one."""
    try:
        for descriptor in os.pipe():
            os.close(descriptor)
    except OSError as error:
        if error.errno in (errno.EMFILE, errno.ENFILE):
            return (
                "The process has too many open files, and each stateful partition needs two or three. "
                "Raise the hard limit (ulimit -Hn, or LimitNOFILE under systemd), or run more workers."
            )
    return None

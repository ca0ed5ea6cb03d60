"""The `asyncstreams` command."""

import os
import signal
import sys
from typing import NoReturn


def main() -> NoReturn:
    # Until a worker has something to drain, a signal has nothing to wait for and nothing to explain.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    if os.getcwd() not in sys.path and "" not in sys.path:
        sys.path.insert(0, os.getcwd())

    from asyncstreams._cli.commands import execute
    from asyncstreams._cli.process import leave

    leave(execute(sys.argv[1:]))

"""The `asyncstreams` command. It imports next to nothing until it has taken care of Ctrl-C."""

import os
import signal
import sys


def main() -> None:
    # Until a worker has something to drain, a signal has nothing to wait for and nothing to explain.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    if os.getcwd() not in sys.path and "" not in sys.path:
        sys.path.insert(0, os.getcwd())

    from asyncstreams._cli.commands import execute
    from asyncstreams._cli.process import leave

    leave(execute(sys.argv[1:]))

"""How requests to stop reach whatever the process is doing, and how it ends even if that does not listen.

There are two levels: drain, and stop at once. Alone, a process counts its signals. Under a supervisor it cannot,
since a terminal or systemd signals the whole family and the supervisor passes the same request on. There a signal
only ever means drain, and the levels come as bytes on standard input, whose end says that the supervisor has died.
"""

import logging
import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from asyncstreams._cli.exits import CLEAN, FAILED
from asyncstreams._cli.process import after, leave_now

DRAIN, AT_ONCE = 1, 2

_ORPHAN_DRAIN = 3.0
_TO_STOP_AT_ONCE = 5.0
_TO_COMMIT_AND_CLOSE = 20.0
log = logging.getLogger("asyncstreams.cli")


class Stopper:
    def __init__(self, *, supervised: bool) -> None:
        self._supervised = supervised
        self._level = 0
        self._lock = threading.RLock()
        self._pass_on: Callable[[int], object] | None = None
        self._patience = 0.0
        self._listen()
        if supervised:
            lifeline = os.dup(0)
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            threading.Thread(target=self._follow, args=[lifeline], daemon=True).start()

    def attach(self, pass_on: Callable[[int], object], shutdown_timeout: float) -> None:
        """From now on each level calls `pass_on` with a signal's number, on any thread. Until now it just exits."""
        self._pass_on, self._patience = pass_on, shutdown_timeout + _TO_COMMIT_AND_CLOSE
        self._listen()

    def wrap_handler(self, shutdown_timeout: float) -> None:
        """Attaches the signal handler that a running app has just installed."""
        handler: Any = signal.getsignal(signal.SIGTERM)
        self.attach(lambda number: handler(number, None), shutdown_timeout)

    def _listen(self) -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda number, _: self._reach(DRAIN if self._supervised else self._level + 1, number))

    def _reach(self, level: int, number: int = signal.SIGTERM) -> None:
        if self._pass_on is None:
            os._exit(CLEAN)
        with self._lock:
            while self._level < min(level, AT_ONCE):
                self._level += 1
                after(self._patience if self._level == DRAIN else _TO_STOP_AT_ONCE, _give_up)
                with suppress(RuntimeError):  # The loop is closed, and the process about to end.
                    self._pass_on(number)

    def _follow(self, lifeline: int) -> None:
        while order := os.read(lifeline, 1):
            self._reach(order[0])
        self._reach(DRAIN)
        time.sleep(_ORPHAN_DRAIN)
        self._reach(AT_ONCE)


def _give_up() -> None:
    after(1, lambda: os._exit(FAILED))  # Even the log may be stuck.
    log.error("The app did not stop in time. Does a handler block the event loop, or a resource never close?")
    leave_now(FAILED)

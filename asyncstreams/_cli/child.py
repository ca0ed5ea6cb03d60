"""This same command in a supervised process. `stopping` describes its side of the line."""

import asyncio
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from asyncstreams._cli.exits import CLEAN, FAILED, MISUSED

# Added to the status of a child that has said why it stops, to tell that from a crash.
DELIBERATE = 100


class Child:
    def __init__(self, words: Sequence[str], name: str, environ: Mapping[str, str] | None = None) -> None:
        command = [sys.executable, "-m", "asyncstreams", *words, f"--supervised={name}"]
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, bufsize=0, env={**os.environ, **(environ or {})}
        )
        self.pid = self._process.pid
        waiter = ThreadPoolExecutor(1)
        self.ended = asyncio.get_running_loop().run_in_executor(waiter, self._process.wait)
        self.ended.add_done_callback(lambda _: self._process.stdin and self._process.stdin.close())
        waiter.shutdown(wait=False)

    @property
    def status(self) -> int | None:
        """The exit status that it meant, or None if it crashed."""
        code = self.ended.result()
        return CLEAN if code == CLEAN else code - DELIBERATE if code - DELIBERATE in (FAILED, MISUSED) else None

    @property
    def fate(self) -> str:
        code = self.ended.result()
        return f"was killed by signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with status {code}"

    def stop(self, level: int) -> None:
        if self._process.stdin and not self.ended.done():
            with suppress(OSError):
                self._process.stdin.write(bytes([level]))

    def kill(self) -> None:
        self._process.kill()

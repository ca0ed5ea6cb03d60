"""The command as a user runs it, in a folder of its own."""

import json
import os
import signal
import subprocess
import sys
import textwrap
from contextlib import suppress
from typing import NamedTuple

from tests.support.outsider import eventually

PRELUDE = "import asyncio, os, time; from asyncstreams import *; topology = Topology('app')\n"


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def rows(self):
        assert self.status == 0, self.err
        return printed(self.out)

    @property
    def message(self):
        """The one line that a failure printed."""
        assert "Traceback" not in self.err
        (line,) = [line for line in self.err.splitlines() if line.startswith("error: ")]
        return line


def printed(text):
    return [(row["topic"], row["key"], row["value"]) for row in map(json.loads, text.splitlines())]


def is_alive(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout
    return state.strip()[:1] not in ("", "Z")


class Shell:
    def __init__(self, folder, zygote):
        self.folder = folder
        self._zygote = zygote
        self._processes = []

    def app(self, code, name="app.py"):
        """Line 1 is the prelude, which defines `topology`."""
        self.write(name, PRELUDE + textwrap.dedent(code).strip() + "\n")

    def write(self, name, content):
        """Takes bytes, text, or values for JSON Lines."""
        if not isinstance(content, str | bytes):
            content = "".join(json.dumps(value) + "\n" for value in content)
        (path := self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)

    def read(self, name):
        return (self.folder / name).read_text() if (self.folder / name).exists() else ""

    def __call__(self, line, stdin="", **variables):
        self.write(".stdin", stdin)
        print(json.dumps([str(self.folder), line.split(), variables]), file=self._zygote.stdin, flush=True)
        return Result(int(self._zygote.stdout.readline()), self.read(".stdout"), self.read(".stderr"))

    def start(self, line, log="log", **options):
        """A process of its own, whose standard error goes to the file `log`."""
        with open(self.folder / log, "w") as errors:
            streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": errors}
            streams |= {"env": os.environ | {"TMPDIR": str(self.folder), "TERM": "xterm"}} | options
            command = [sys.executable, "-m", "asyncstreams", *line.split()]
            self._processes.append(subprocess.Popen(command, cwd=self.folder, start_new_session=True, **streams))
        return self._processes[-1]

    def wait_for(self, text, name="log", count=1):
        try:
            eventually(lambda: self.read(name).count(text) >= count)
        except TimeoutError:
            raise AssertionError(f"{text!r} never came in {name}. The log:\n{self.read('log')}") from None

    def close(self):
        for process in self._processes:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            with suppress(OSError), process:
                pass

"""Workers in processes of their own, and the journal in which their handlers note each call."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path

from tests.support.checkers import Call

ROOT = Path(__file__).parents[2]


class WorkerProcess:
    """`asyncstreams run target`, with keywords as flags. Its output is added to the file `log_path`."""

    def __init__(self, target, log_path, environ=None, **settings):
        with open(log_path, "ab") as log:
            self._log_path, self._log_start = log_path, log.tell()
            self.process = subprocess.Popen(
                [sys.executable, "-m", *self._arguments(target, settings)],
                env=os.environ | {name: str(value) for name, value in (environ or {}).items()},
                cwd=ROOT,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        self.pid = self.process.pid

    @property
    def log(self):
        return Path(self._log_path).read_bytes()[self._log_start :].decode(errors="replace")

    def kill(self):
        self.process.kill()
        self.process.wait()

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)

    def is_frozen(self):
        return os.waitid(os.P_PID, self.pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT) is not None

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def wait(self, timeout=60):
        return self.process.wait(timeout)

    def stop(self, timeout=60):
        """Sends SIGTERM, and returns the exit status."""
        self.process.terminate()
        return self.wait(timeout)

    def _arguments(self, target, settings):
        flags = [
            f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}") for name, value in settings.items()
        ]
        return ["asyncstreams", "run", target, *flags]


@contextmanager
def noted(journal, id, step=""):
    """Notes a call as it starts and as it ends, unbuffered, so that `kill -9` loses nothing."""
    started = time.time()

    def note(ended):
        with open(journal, "ab", buffering=0) as file:
            file.write(json.dumps([id, started, ended, threading.get_native_id(), step]).encode() + b"\n")

    note(None)
    try:
        yield
    finally:
        note(time.time())


def read_journal(path):
    lines = Path(path).read_text().split("\n")[:-1] if Path(path).exists() else []
    calls = (Call(*json.loads(line)) for line in lines)
    return list({call._replace(ended=None): call for call in calls}.values())

"""A throwaway PostgreSQL server on loopback."""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path


def find_binaries():
    """The directory of the server's programs, or None. Debian keeps them off the PATH."""
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"), key=lambda path: float(path.parts[-3]))
    found = shutil.which("initdb") or (debian[-1] if debian else None)
    return found and Path(found).resolve().parent


@contextmanager
def running_postgres(binaries):
    """Yields the URL of an empty database."""
    user = "nobody" if os.geteuid() == 0 else None  # PostgreSQL refuses to run as root.
    with tempfile.TemporaryDirectory(prefix="asyncstreams-postgres-") as directory:
        if user:
            shutil.chown(directory, user)
        log, port = Path(directory, "log"), str(_free_port())
        with log.open("w") as output:
            how = {"user": user, "cwd": directory, "stdout": output, "stderr": output}
            options = ["--username=test", "--auth=trust", "--encoding=UTF8", "--no-locale", "--no-sync"]
            if subprocess.run([binaries / "initdb", *options, "data"], **how).returncode:
                raise RuntimeError(f"initdb failed:\n{log.read_text()}")
            options = ["-h", "127.0.0.1", "-p", port, "-k", "", "-c", "fsync=off"]
            with subprocess.Popen([binaries / "postgres", "-D", "data", *options], **how) as server:
                try:
                    _wait_until_ready(server, log)
                    yield f"postgresql://test@127.0.0.1:{port}/postgres"
                finally:
                    server.send_signal(signal.SIGQUIT)


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def _wait_until_ready(server, log):
    deadline = time.monotonic() + 60
    while "ready to accept connections" not in log.read_text():
        if server.poll() is not None or time.monotonic() > deadline:
            raise RuntimeError(f"PostgreSQL did not start:\n{log.read_text()}")
        time.sleep(0.02)

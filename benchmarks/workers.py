"""Starts a contender's processes, and watches their CPU time and memory from outside."""

import os
import shutil
import subprocess
import threading
import time
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil

from benchmarks.environments import APPS, JAVA, Environment
from benchmarks.errors import Failure
from benchmarks.workloads import Contender
from tests.support.kafka import free_port

STOP_TIMEOUT = 40


def now_ms() -> float:
    return 1000 * time.time()


def command(contender: Contender, environment: Environment, flags: Sequence[str]) -> list[str]:
    """`flags` are for asyncstreams. The other contenders read the same facts from variables."""
    python, home = str(environment.python), environment.directory
    if contender.is_asyncstreams:
        return [python, "-m", "asyncstreams", "run", f"{contender.app}:topology", *flags, *contender.flags]
    if contender.environment == JAVA:
        options = ["-Xmx1g", "-XX:+UseParallelGC", "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn"]
        return ["java", *options, "-cp", f"{home}{os.pathsep}{home}/jars/*", contender.app]
    arguments = ["-L", "uvloop", "worker", "--without-web"] if contender.environment == "faust" else []
    return [python, str(APPS / f"{contender.app}.py"), *arguments]


def variables(environment: Environment, facts: Mapping[str, object]) -> dict[str, str]:
    """A contender's whole environment. Each fact becomes a BENCH_ variable."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("ASYNCSTREAMS_")}
    inherited.pop("PYTHONDONTWRITEBYTECODE", None)
    path = os.pathsep.join(str(place) for place in (APPS, environment.package) if place)
    return {**inherited, **{f"BENCH_{name}": str(value) for name, value in facts.items()}, "PYTHONPATH": path}


class Workers:
    def __init__(self, command: Sequence[str], variables: Mapping[str, str], directory: Path, count: int) -> None:
        self._variables = variables
        self._command = command
        self._homes = [directory / f"worker-{number}" for number in range(count)]
        self._log = directory / "log"
        self.processes: list[psutil.Popen] = []
        self.cpu: list[tuple[float, float]] = []
        self.peak_bytes = 0

    def start(self) -> None:
        self.cpu = []
        with self._log.open("ab") as log:
            for home in self._homes:
                home.mkdir(exist_ok=True)
                streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
                self.processes.append(psutil.Popen(self._command, cwd=home, env=self._variables, **streams))

    def sample(self) -> None:
        cpu, resident = 0.0, 0
        for process in self.processes:
            if (status := process.poll()) is not None:
                raise self.failure(f"exited with status {status}")
            cpu += sum(process.cpu_times()[:2])
            resident += process.memory_info().rss
        self.cpu.append((now_ms(), cpu))
        self.peak_bytes = max(self.peak_bytes, resident)

    def batch_starts(self) -> list[float]:
        marks = self._homes[0] / "batches"
        return [1000 * float(line) for line in marks.read_text().split("\n")[:-1]] if marks.exists() else []

    def stop(self) -> None:
        for process in self.processes:
            process.terminate()
        for process in self.processes:
            try:
                status = process.wait(STOP_TIMEOUT)
            except psutil.TimeoutExpired:
                raise self.failure(f"did not stop within {STOP_TIMEOUT} s") from None
            if status:
                raise self.failure(f"stopped with status {status}")
        self.processes = []

    def kill(self) -> None:
        for process in self.processes:
            if process.poll() is None:
                process.kill()
                process.wait()
        self.processes = []

    def wipe_disks(self) -> None:
        for home in self._homes:
            shutil.rmtree(home)

    def failure(self, message: str) -> Failure:
        return Failure(message, self._log.read_text(errors="replace")[-3000:])


@contextmanager
def service(environment: Environment, seconds: float, capacity: int) -> Iterator[str]:
    """Runs the HTTP server that handlers call, and gives its URL."""
    port = free_port()
    arguments = [environment.python, APPS / "service.py", port, seconds, capacity]
    with subprocess.Popen(list(map(str, arguments)), stdout=subprocess.PIPE) as server:
        try:
            if not server.stdout or not server.stdout.readline():
                raise Failure("the HTTP service did not start")
            yield f"http://127.0.0.1:{port}/"
        finally:
            server.kill()


@contextmanager
def scraping(port: int) -> Iterator[None]:
    """Fetches a worker's metrics and status each second."""
    done, errors = threading.Event(), []
    client = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def scrape() -> None:
        while True:
            for path in ("metrics", "status"):
                try:
                    with client.open(f"http://127.0.0.1:{port}/{path}", timeout=5) as reply:
                        reply.read()
                except OSError as error:
                    errors.append(f"/{path}: {error}")
            if done.wait(1):
                return

    scraper = threading.Thread(target=scrape)
    scraper.start()
    try:
        yield
    finally:
        done.set()
        scraper.join()
    if errors:
        raise Failure("did not answer a scrape", errors[0])

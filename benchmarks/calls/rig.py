"""What one run of a row has: topics and workers of its own, which go when the run ends."""

import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path

from benchmarks import workers
from benchmarks.environments import Environment
from benchmarks.errors import Failure
from benchmarks.feeds import CHUNK
from benchmarks.results import Results, machine
from benchmarks.targets import Row
from benchmarks.topics import Broker, client_errors_as_failures
from benchmarks.workers import Workers
from benchmarks.workloads import OURS

TICK = 0.1
PATIENCE = 120

Figures = dict[str, float]


def row(name: str) -> tuple[Row, ...]:
    """How a `Target` names a row."""
    return ((name, OURS),)


class Rig:
    def __init__(self, broker: Broker, environment: Environment, smoke: bool) -> None:
        self.broker, self.smoke = broker, smoke
        self.environment = environment
        self.group = broker.new_name()
        self.source, self.sink = f"{self.group}-in", f"{self.group}-out"
        self.partitions = 0
        self.workers: list[Workers] = []
        self.stack = ExitStack()  # A row puts its own servers and clients here.

    def __enter__(self) -> "Rig":
        self.directory = Path(self.stack.enter_context(tempfile.TemporaryDirectory(prefix="benchmark-")))
        self.stack.callback(self.broker.delete, self.group)
        return self

    def __exit__(self, *_: object) -> None:
        self.stack.close()

    def create_topics(self, partitions: int = 4) -> None:
        """Makes the source and the sink. The broker stamps their records."""
        self.partitions = partitions
        for topic in (self.source, self.sink):
            self.broker.create(topic, partitions)

    def send(self, records: Iterable[tuple[bytes | None, bytes | None]]) -> None:
        """Writes pairs of a key and a value to the source, and waits until the broker has them."""
        producer = self.broker.producer
        for n, (key, value) in enumerate(records, 1):
            producer.produce(self.source, value, key)
            if n % CHUNK == 0:
                producer.flush()
        producer.flush()

    def start(self, app: str, *flags: str, **facts: object) -> Workers:
        """Runs the `topology` of a module in benchmarks/apps, with an empty disk.

        The app finds SOURCE, SINK, GROUP, BROKERS and each of `facts` in a BENCH_ variable.
        """
        address = self.broker.address
        facts = {"BROKERS": address, "GROUP": self.group, "SOURCE": self.source, "SINK": self.sink, **facts}
        command = [str(self.environment.python), "-m", "asyncstreams", "run", f"{app}:topology"]
        command += ["--brokers", address, "--group", self.group, *flags]
        home = self.directory / str(len(self.workers))
        home.mkdir()
        worker = Workers(command, workers.variables(self.environment, facts), home, 1)
        self.stack.callback(worker.kill)
        self.workers.append(worker)
        worker.start()
        return worker

    def committed(self) -> int:
        """The sum of the group's offsets in the source."""
        return sum(self.broker.committed(self.group, self.source, self.partitions))

    def outputs(self) -> list:
        """The sink's committed messages."""
        return [message for chunk in self.broker.read(self.sink, self.partitions) for message in chunk]

    def watch(self, done: Callable[[], bool], complaint: str) -> None:
        """Waits for `done`. Meanwhile it samples the workers' CPU time and memory, and fails if one exits."""
        deadline = time.monotonic() + PATIENCE
        while not done():
            if time.monotonic() > deadline:
                logs = [worker.failure(complaint).detail for worker in self.workers]
                raise Failure(f"{complaint} in {PATIENCE} s", "\n".join(logs))
            self.idle(TICK)

    def idle(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        while (left := end - time.monotonic()) > 0:
            time.sleep(min(TICK, left))
            for worker in self.workers:
                worker.sample()


def measure(name: str, run: Callable[[Rig], Figures], rig: Rig, results: Results) -> bool:
    """Runs a row once, saves its figures or its failure, and returns whether it ended well."""
    conditions = {"machine": machine(), "kafka": rig.broker.description, "versions": rig.environment.versions}
    began = time.monotonic()
    try:
        with client_errors_as_failures(), rig:
            figures = run(rig)
    except Failure as failure:
        results.add(f"{name}/{OURS}", conditions, str(failure))
        print(f"{name:28} FAILED: {failure}", flush=True)
        print(failure.detail, file=sys.stderr, flush=True)
        return False
    results.add(f"{name}/{OURS}", conditions, figures)
    shown = ", ".join(f"{metric} {value:,.2f}" for metric, value in figures.items())
    print(f"{name:28} {shown}  [{time.monotonic() - began:.0f} s]", flush=True)
    return True

"""What an event happens to: an app's topics, its workers, the network between them, and the probes."""

import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from benchmarks import workers
from benchmarks.environments import Environment
from benchmarks.errors import Failure
from benchmarks.events.catalog import SESSION_TIMEOUT, Event
from benchmarks.events.probes import Prober
from benchmarks.feeds import CHUNK
from benchmarks.topics import Broker
from benchmarks.workers import Workers
from benchmarks.workloads import Contender
from tests.support.proxy import Proxy

TICK = 0.1
PATIENCE = 300  # Seconds. It covers storing 1.5 GB, and Kafka Streams' minute between looks at a new worker.
CALM_CORES, CALM_PATIENCE = 0.3, 20


class Scene:
    def __init__(self, event: Event, contender: Contender, environment: Environment, broker: Broker, standbys: int):
        self.event, self.contender, self.broker = event, contender, broker
        self._environment, self._standbys = environment, standbys
        self.group = broker.new_name()
        self.source, self.sink = f"{self.group}-in", f"{self.group}-out"
        self.workers: list[Workers] = []

    def __enter__(self) -> "Scene":
        event, broker = self.event, self.broker
        with ExitStack() as stack:
            self._directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="benchmark-")))
            stack.callback(broker.delete, self.group)
            for topic in (self.source, self.sink):
                broker.create(topic, event.partitions)
            self.proxy = None if event.round_trip is None else stack.enter_context(Proxy(broker.advertised()))
            answers = None if event.script == "regroup" else self.sink
            self.prober = Prober(broker, self.source, answers, event.partitions, event.probe_interval)
            self.ledger = self.prober.ledger
            self.prober.start()
            stack.callback(self.prober.close)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def start_worker(self) -> int:
        """Starts one with an empty disk, and gives its number."""
        number = len(self.workers)
        brokers = self.proxy.brokers if self.proxy else self.broker.address
        flags = ["--brokers", brokers, "--group", self.group]
        if self._standbys:
            flags += ["--standby-replicas", str(self._standbys)]
        facts = {
            "BROKERS": brokers,
            "GROUP": self.group,
            "SOURCE": self.source,
            "SINK": self.sink,
            "JOB": self.event.script,
            "WORKER": number,
            "STANDBYS": self._standbys,
            "SESSION_MS": 1000 * SESSION_TIMEOUT,
        }
        home = self._directory / str(number)
        home.mkdir()
        command = workers.command(self.contender, self._environment, flags)
        worker = Workers(command, workers.variables(self._environment, facts), home, 1)
        self._stack.callback(worker.kill)
        self.workers.append(worker)
        worker.start()
        return number

    def add_delay(self) -> None:
        """The set-up runs without it, to save time."""
        if self.proxy:
            self.proxy.round_trip = self.event.round_trip

    def store_state(self) -> None:
        """Has the app store its keys, and waits until that is committed and standbys and compaction are done."""
        event, producer = self.event, self.broker.producer
        if not event.stored_keys:
            return
        for n in range(event.stored_keys):
            request = b'{"n":%d,"size":%d}' % (n, event.value_bytes)
            producer.produce(self.source, request, b"stored-%08d" % n, n % event.partitions)
            if n % CHUNK == 0:
                producer.flush()
        self.await_answers()
        written = event.stored_keys + self.ledger.sent
        self.watch(lambda: self._committed() >= written, "did not commit its state")
        self._await_calm()

    def await_share(self, worker: int) -> None:
        """Waits until the worker answers for half of the partitions, give or take a twentieth."""
        half, slack = self.event.partitions // 2, self.event.partitions // 20
        self.watch(
            lambda: abs(self.ledger.owners.count(worker) - half) <= slack, "did not give a worker half of the work"
        )

    def await_answers(self) -> None:
        """Waits for an answer to every probe that has been sent."""
        now = time.monotonic()
        self.watch(lambda: self.ledger.answered_through(now), "left a probe unanswered")

    def watch(self, done: Callable[[], bool], complaint: str) -> None:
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
            self.prober.check()
            for worker in self.workers:
                worker.sample()

    def _committed(self) -> int:
        return sum(self.broker.committed(self.group, self.source, self.event.partitions))

    def _await_calm(self) -> None:
        """No contender says when it has settled, but its use of the processor shows it."""
        for _ in range(CALM_PATIENCE):
            before = self._cpu_seconds()
            self.idle(1)
            if self._cpu_seconds() - before < CALM_CORES * len(self.workers):
                return

    def _cpu_seconds(self) -> float:
        return sum(worker.cpu[-1][1] for worker in self.workers)

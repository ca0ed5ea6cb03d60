"""Feeds the app while hurting its workers and brokers, then lets it drain and judges what it wrote.

Records are fed a slice at a time, just before each fault, so that every fault finds work in flight. A fault is not
waited out before the next, but the storm holds back while the app is more than a few slices behind.
"""

import json
import shutil
import time
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path
from random import Random

from tests.chaos.app import GROUP, JOURNAL, REPARTITION, SINKS, SOURCE, key_of
from tests.support.checkers import Broken, ExactlyOnce, History, Input, KeyOrder, NoLoss, Output, SerialResults
from tests.support.outsider import Outsider, eventually
from tests.support.processes import WorkerProcess, read_journal

WORKER_FAULTS = ["kill", "kill", "wipe", "wipe", "freeze", "freeze", "terminate"]
BROKER_FAULTS = ["restart broker", "freeze broker"]
# Small segments and an eager cleaner, so that restores read changelogs that have been compacted.
BROKER_SETTINGS = {"log.roll.ms": 20_000, "log.cleaner.backoff.ms": 5000, "log.cleaner.min.cleanable.ratio": 0.2}
_SLICES_AHEAD = 2


@dataclass
class Options:
    faults: int = 100
    records: int = 1_000_000
    nodes: int = 3
    workers: int = 3
    partitions: int = 6
    session_timeout: int = 4
    seed: int = 0
    time_limit: int = 3600


class Storm:
    def __init__(self, options, cluster, directory, say=lambda line: None):
        self.options = options
        self.dealt = Counter()
        self._cluster = cluster
        self._directory = Path(directory)
        self._say = say
        self._random = Random(options.seed)
        self._kafka = Outsider(cluster.brokers)
        self._deadline = time.monotonic() + options.time_limit
        self._workers = {}
        self._healing = {}  # For each victim: when its fault ends, and how.
        self._fed = 0

    def run(self):
        """Raises `Broken` or `TimeoutError` unless every promise was kept."""
        try:
            self._kafka.create(SOURCE, self.options.partitions)
            for number in range(self.options.workers):
                self._start(number)
            self._wait(lambda: len(self._kafka.assignments(GROUP)) == self.options.workers)
            for number, fault in enumerate(self._deck(), 1):
                self._strike(fault, number)
            self._drain()
        finally:
            for worker in self._workers.values():
                worker.kill()
            self._kafka.close()
        self._judge()

    def _deck(self):
        """Every kind of fault comes up once in each round."""
        kinds, deck = WORKER_FAULTS + BROKER_FAULTS, []
        while len(deck) < self.options.faults:
            deck += self._random.sample(kinds, len(kinds))
        return deck[: self.options.faults]

    def _strike(self, fault, number):
        options, random = self.options, self._random
        ahead = _SLICES_AHEAD * options.records // options.faults
        self._wait(lambda: self._fed - self._committed() <= ahead)
        if fault in BROKER_FAULTS:
            self._wait(lambda: "broker" not in self._healing and self._kafka.is_replicated())
            victim = random.randrange(options.nodes)
        else:
            victim = random.randrange(options.workers)
            awaited = "Assigned" if random.random() < 0.8 else ""  # Some are struck while they start.
            self._wait(lambda: victim not in self._healing and awaited in self._workers[victim].log)
        self._feed(options.records * number // options.faults)
        time.sleep(random.uniform(0, 0.8))
        self._say(f"{number}: {fault} {victim}, with {self._fed:,} records fed")
        self._hurt(fault, victim)
        self.dealt[fault] += 1

    def _hurt(self, fault, victim):
        cluster, random = self._cluster, self._random
        soon, late = random.uniform(0, 1), random.uniform(0.5, 2) * self.options.session_timeout
        if fault == "restart broker":
            cluster.kill(victim)
            self._heal("broker", soon, lambda: cluster.start(victim))
        elif fault == "freeze broker":
            cluster.freeze(victim)
            self._heal("broker", late, lambda: cluster.thaw(victim))
        elif fault == "freeze":
            self._workers[victim].freeze()
            self._heal(victim, late, self._workers[victim].thaw)
        else:
            self._check_workers()
            worker = self._workers.pop(victim)
            if fault == "terminate":
                self._terminate(victim, worker)
            worker.kill()
            if fault == "wipe":
                shutil.rmtree(self._directory / f"state-{victim}", ignore_errors=True)
            self._heal(victim, soon, lambda: self._start(victim))

    def _heal(self, victim, after, cure):
        self._healing[victim] = (time.monotonic() + after, cure)

    def _start(self, number):
        self._workers[number] = WorkerProcess(
            "tests.chaos.app:topology",
            self._directory / f"worker-{number}.log",
            {JOURNAL: self._directory / "journal"},
            brokers=self._cluster.brokers,
            state_dir=self._directory / f"state-{number}",
            session_timeout=self.options.session_timeout,
            commit_interval=0.5,
        )

    def _terminate(self, number, worker):
        worker.process.terminate()
        self._wait(lambda: worker.process.poll() is not None)
        if worker.wait() and worker.log:  # One that has said nothing may have been stopped while Python was starting.
            raise Broken(f"Worker {number} answered SIGTERM with status {worker.wait()}:\n{worker.log[-3000:]}")

    def _check_workers(self):
        for number, worker in self._workers.items():
            if (status := worker.process.poll()) is None:
                continue
            # A worker does not wait for a cluster that it has never reached, and leaves that to its supervisor.
            if "Assigned" in worker.log or "Cannot connect" not in worker.log:
                raise Broken(f"Worker {number} exited by itself with status {status}:\n{worker.log[-3000:]}")
            self._start(number)

    def _cure(self):
        for victim, (when, cure) in list(self._healing.items()):
            if time.monotonic() >= when:
                del self._healing[victim]
                cure()

    def _wait(self, condition):
        def tend():
            self._cure()
            self._check_workers()
            return condition()

        eventually(tend, self._deadline - time.monotonic(), pace=0.4)

    def _feed(self, total):
        if self.options.nodes < 3:  # Nothing can be written until the broker is back.
            self._wait(lambda: "broker" not in self._healing)
        self._kafka.send(SOURCE, ((str(key_of(id)), str(id)) for id in range(self._fed, total)))
        self._fed = total

    def _committed(self):
        if self.options.nodes < 3 and "broker" in self._healing:
            return 0
        return sum(offset or 0 for offset in self._kafka.committed(GROUP, SOURCE))

    def _drain(self):
        self._say("draining")
        self._wait(lambda: not self._healing)
        self._feed(self.options.records)
        self._wait(lambda: self._kafka.has_finished(GROUP, SOURCE) and self._kafka.has_finished(GROUP, REPARTITION))
        for number in list(self._workers):
            self._terminate(number, self._workers.pop(number))

    def _judge(self):
        self._say("judging")
        inputs, outputs = [Input(id, key_of(id)) for id in range(self._fed)], []
        for sink in SINKS:
            counts = defaultdict(list)
            for message in self._kafka.scan(sink):
                id, checksum, count = json.loads(message.value())
                outputs.append(Output(id, checksum, sink))
                counts[message.key()].append(count)
            serial = {key: list(range(1, len(found) + 1)) for key, found in counts.items()}
            History().check(SerialResults(serial, counts))
        History(inputs, outputs=outputs, branches=SINKS).check(
            NoLoss(), ExactlyOnce(), KeyOrder(repeats=False), SerialResults()
        )
        calls = read_journal(self._directory / "journal")
        History(inputs, calls).check(KeyOrder())
        reruns = len(calls) - len({(call.id, call.step) for call in calls})
        self._say(f"{len(outputs):,} outputs are exact. Of {len(calls):,} sampled calls, {reruns:,} were reruns.")

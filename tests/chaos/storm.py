"""Feeds the app while hurting its workers, their networks and the brokers, then lets it drain and judges it.

Records are fed a slice at a time, just before each fault, so that every fault finds work in flight. A fault is not
waited out before the next, but the storm holds back while the app is more than a few slices behind. One broker is hurt
at a time, and only once every replica is in sync.
"""

import json
import math
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from random import Random

from tests.chaos.app import EPOCH, GROUP, LATE, REPARTITION, SINKS, SLICE, SOURCE, WINDOWS, key_of, windows_of
from tests.chaos.calls import JOURNAL
from tests.chaos.calls_trial import CallsTrial
from tests.chaos.crew import Crew
from tests.support.checkers import Broken, ExactlyOnce, History, Input, KeyOrder, Loud, NoLoss, Output, SerialResults
from tests.support.elections import elect_other_leaders, live_nodes
from tests.support.outsider import Outsider, eventually
from tests.support.processes import read_journal
from tests.support.quotas import quota
from tests.support.receipts import DurableOnce, Receipt

WORKER_FAULTS = ["kill", "kill", "wipe", "wipe", "freeze", "freeze", "terminate"]
BROKER_FAULTS = ["restart broker", "freeze broker"]
CLUSTER_FAULTS = ["isolate broker", "election", "quota"]  # These and "silence" are dealt on three nodes or more.
BROKER_SETTINGS = {
    # Small segments and an eager cleaner, so that restores read changelogs that have been compacted.
    "log.roll.ms": 20_000,
    "log.cleaner.backoff.ms": 5000,
    "log.cleaner.min.cleanable.ratio": 0.2,
    "quota.window.num": 2,  # A quota bites at once, and is forgotten soon.
    "broker.session.timeout.ms": 2500,
}
_QUOTA_BYTES_A_RECORD = 20  # For each second, of a slice that takes several times as much.


@dataclass
class Options:
    faults: int = 200
    records: int = 100_000
    nodes: int = 3
    workers: int = 3
    partitions: int = 6
    standbys: int = 1
    delay_ms: int = 20
    slices_ahead: int = 3
    session_timeout: int = 3
    long_wait: int = 31  # Seconds between the attempts of an order that is delayed.
    seed: int = 0
    time_limit: int = 3600


class Storm:
    """The cluster must be separable if it has three nodes or more."""

    crew_class = Crew

    def __init__(self, options, cluster, directory, say=lambda line: None):
        self.options = options
        self.dealt = Counter()
        self._cluster = cluster
        self._directory = Path(directory)
        self._say = say
        self._random = Random(options.seed)
        self._kafka = Outsider(cluster.brokers)
        self._deadline = time.monotonic() + options.time_limit
        self._slice = math.ceil(options.records / options.faults)
        self._quota = _QUOTA_BYTES_A_RECORD * self._slice
        environ = {JOURNAL: self._directory / "journal", SLICE: self._slice, EPOCH: int(time.time() - 86_400) * 1000}
        self._calls = CallsTrial(options, self._kafka, environ[JOURNAL], say)
        self._crew = self.crew_class(options, cluster, self._directory, environ | self._calls.environ)
        self._healing = {}  # For each victim: what tells that its fault may end, and how it ends.
        self._feeder = ThreadPoolExecutor(1)  # A write waits while a leader is down, and the storm does not.
        self._operator = ThreadPoolExecutor(1)  # Hurts and heals the brokers.
        self._feeding = []
        self._broker_fault = self._operator.submit(int)
        self._fed = 0

    def run(self):
        """Raises `Broken` or `TimeoutError` unless every promise was kept."""
        with self._running():
            for number, fault in enumerate(self._deck(), 1):
                self._strike(fault, number)
            self._drain()
        self._judge()
        self._judge_windows()
        self._calls.judge()
        self._judge_reports()

    @contextmanager
    def _running(self):
        with ExitStack() as stack:
            stack.callback(self._kafka.close)
            stack.callback(self._feeder.shutdown, cancel_futures=True)
            stack.callback(self._operator.shutdown)
            stack.callback(self._crew.close)
            self._kafka.create(SOURCE, self.options.partitions)
            self._calls.create_topics()
            for number in range(self.options.workers):
                self._crew.start(number)
            self._wait(lambda: len(self._kafka.assignments(GROUP)) == self.options.workers)
            self._wait(lambda: None not in self._kafka.committed(GROUP, SOURCE))
            yield

    def _deck(self):
        """Every kind of fault comes up in each round. The brokers' are spread out, since each waits for the last."""
        of_workers, of_brokers, deck = WORKER_FAULTS, BROKER_FAULTS, []
        if self.options.nodes >= 3:
            of_workers, of_brokers = [*of_workers, "silence"], of_brokers + CLUSTER_FAULTS
        while len(deck) < self.options.faults:
            places = [
                ((place + 0.5) / len(kinds), fault)
                for kinds in (of_workers, of_brokers)
                for place, fault in enumerate(self._random.sample(kinds, len(kinds)))
            ]
            deck += [fault for _, fault in sorted(places)]
        return deck[: self.options.faults]

    def _strike(self, fault, number):
        options, random, workers = self.options, self._random, self._crew.workers
        self._wait(lambda: self._fed - self._committed() <= options.slices_ahead * self._slice)
        if fault in WORKER_FAULTS or fault == "silence":
            victim = random.randrange(options.workers)
            awaited = "Assigned" if random.random() < 0.8 or fault == "silence" else ""  # Some are still starting.
            self._wait(lambda: victim not in self._healing and awaited in workers[victim].log)
        else:
            self._wait(lambda: self._broker_fault.done() and self._kafka.is_replicated())
            victim = random.randrange(options.nodes)
        self._feed(options.records * number // options.faults)
        time.sleep(random.uniform(0, 0.8))
        self._say(f"{number}: {fault} {victim}, with {self._fed:,} records fed")
        self._deal(fault, victim)

    def _deal(self, fault, victim):
        soon, late = self._random.uniform(0, 1), self._random.uniform(0.5, 2) * self.options.session_timeout
        if fault == "silence":
            self._silence(victim)
        elif fault in WORKER_FAULTS:
            self._hurt_worker(fault, victim, soon, late)
        else:
            self._broker_fault.result()
            self._broker_fault = self._operator.submit(self._hurt_broker, fault, victim, soon, late)
        self.dealt[fault] += 1

    def _silence(self, victim):
        """As at a NAT reset: open connections carry nothing for good, and new ones work."""
        networks = self._crew.networks
        if self._random.random() < 0.5:
            networks[victim].silence()
        else:
            node = self._random.randrange(self.options.nodes)
            for network in networks:
                network.silence(node)

    def _hurt_worker(self, fault, victim, soon, late):
        crew, now = self._crew, time.monotonic()
        if fault == "freeze":
            crew.freeze(victim)
            self._healing[victim] = (lambda: time.monotonic() >= now + late, crew.thaw)
        elif fault == "terminate":
            crew.terminate(victim)
            self._healing[victim] = (lambda: victim not in crew.workers, crew.start)
        else:
            crew.kill(victim, wipe=fault == "wipe")
            self._healing[victim] = (lambda: time.monotonic() >= now + soon, crew.start)

    def _hurt_broker(self, fault, node, soon, late):
        cluster = self._cluster
        if fault == "restart broker":
            cluster.kill(node)
            if self.options.nodes == 1:
                cluster.end_session()
            time.sleep(soon)
            cluster.start(node)
        elif fault == "freeze broker":
            cluster.freeze(node)
            time.sleep(late)
            cluster.thaw(node)
        elif fault == "isolate broker":
            self._isolate(node, 1 + 2 * soon)
        elif fault == "election":
            elect_other_leaders(cluster.brokers)
        else:
            with quota(cluster.brokers, GROUP, self._quota):
                time.sleep(late)

    def _isolate(self, node, seconds):
        """It stays cut off for so long after the others have replaced it as a leader."""
        cluster = self._cluster
        other = f"127.0.0.1:{cluster.ports[node - 1]}"
        cluster.isolate(node)
        try:
            eventually(lambda: node not in live_nodes(other))
            time.sleep(seconds)
        finally:
            cluster.reunite()
        eventually(lambda: node in live_nodes(other))

    def _wait(self, condition):
        def tend():
            self._crew.check()
            for victim, (is_due, cure) in list(self._healing.items()):
                if is_due():
                    del self._healing[victim]
                    cure(victim)
            for work in (*self._feeding, self._broker_fault):
                if work.done() and work.exception():
                    raise RuntimeError("The storm itself has failed.") from work.exception()
            return condition()

        eventually(tend, self._deadline - time.monotonic())

    def _feed(self, total):
        def send(ids):
            places = self._kafka.send(SOURCE, ((str(key_of(id)), str(id)) for id in ids))
            self._crew.fed |= {partition: offset + 1 for partition, offset in places}
            self._calls.feed(ids.stop)

        if self.options.nodes < 3:  # Nothing can be written until the broker is back.
            self._wait(self._broker_fault.done)
        self._feeding.append(self._feeder.submit(send, range(self._fed, total)))
        self._fed = total

    def _committed(self):
        """As the workers report it. Asking Kafka would hold the storm up whenever the coordinator is hurt."""
        return sum(self._crew.committed.values())

    def _drain(self):
        self._say("draining")
        self._wait(lambda: not self._healing and self._broker_fault.done() and self._feeding[-1].done())
        self._wait(lambda: self._kafka.has_finished(GROUP, SOURCE) and self._kafka.has_finished(GROUP, REPARTITION))
        closed = len(windows_of(self._fed, self._slice))
        self._wait(lambda: len(self._kafka.read(WINDOWS)) >= closed or self._kafka.read(LATE))
        self._wait(self._calls.has_drained)
        for number in self._crew.workers:
            self._crew.terminate(number)
        self._wait(lambda: not self._crew.workers)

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
        self._judge_checkpoints()

    def _judge_checkpoints(self):
        lines = (self._directory / "journal-receipts").read_text().splitlines()
        receipts = [Receipt(*json.loads(line)) for line in lines]
        History(calls=read_journal(self._directory / "journal-charges")).check(DurableOnce(receipts, zombies=True))
        paid = len({receipt.id for receipt in receipts})
        self._say(f"{paid:,} checkpoints kept their results, and {len(receipts) - paid:,} were read again.")

    def _judge_windows(self):
        if late := self._kafka.read(LATE):
            raise Broken(f"{len(late)} records were late, the first of them {late[0].value()}")
        expected = windows_of(self._fed, self._slice)
        found = Counter(tuple(json.loads(message.value())) for message in self._kafka.scan(WINDOWS))
        if found != expected:
            raise Broken(f"Windows are missing: {list(expected - found)[:5]}, and extra: {list(found - expected)[:5]}")
        self._say(f"{found.total():,} windows are exact.")

    def _judge_reports(self):
        witnesses = self._crew.witnesses
        endings = [ending for witness in witnesses for ending in witness.endings]
        kinds = Counter(kind for witness in witnesses for kind in witness.kinds)
        exits = sum(ending.exit_status is not None for ending in endings)
        self._say(f"{len(endings):,} reports: {exits} exits, and stalls with these verdicts: {dict(kinds)}.")
        History(endings=endings).check(Loud())
        self._say(f"Quotas delayed {self._crew.throttled:,} writes.")
        if self.dealt["quota"] > 2 and not self._crew.throttled:
            raise Broken("No quota had any effect")

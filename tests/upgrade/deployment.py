"""The shop on real Kafka, with workers of either version. It is driven by the command, and watched from outside."""

import difflib
import re
import time
from contextlib import ExitStack
from itertools import count, islice

import httpx
from confluent_kafka import OFFSET_BEGINNING, Consumer, TopicPartition

from tests.support.outsider import Outsider, eventually
from tests.support.processes import WorkerProcess
from tests.upgrade.app import GROUP, MENDED, SOURCES, Shop
from tests.upgrade.release import PRESENT
from tests.upgrade.story import PARTITIONS, arrange

APP = "tests.upgrade.app:topology"


def progress(status):
    """The release counts what has finished behind a key_by in `finished`."""
    return status["finished"] + status.get("repartitioned", 0)


class Deployment:
    def __init__(self, brokers, group, directory, guarantee):
        self.shop = Shop(group, directory)
        self.start_ms = (int(time.time()) // 3600 - 24) * 3_600_000  # Yesterday: past, and within any retention.
        self.workers = []
        self.settings = {"brokers": brokers, "guarantee": guarantee, "state_dir": str(directory / "state")}
        self._environ = {GROUP: group, MENDED: str(directory)}
        self._environ |= {f"ASYNCSTREAMS_{name.upper()}": value for name, value in self.settings.items()}
        self._directory = directory
        self._kafka = Outsider(brokers)
        self._numbers = count()
        self._stack = ExitStack()
        self._http = self._stack.enter_context(httpx.Client(trust_env=False, verify=False, timeout=30))
        self._results, self._letters = [], []
        for name in (*SOURCES, "results", "dead"):
            self._kafka.create(self.shop.topic(name), PARTITIONS)
        self._reader = Consumer({"bootstrap.servers": brokers, "group.id": f"{group}-reader", "fetch.wait.max.ms": 50})
        self._stack.callback(self._reader.close)
        topics = [self.shop.topic("results"), self.shop.topic("dead")]
        self._reader.assign([TopicPartition(topic, n, OFFSET_BEGINNING) for topic in topics for n in range(PARTITIONS)])

    def close(self):
        self._stack.close()

    def start(self, version):
        """Returns once every worker in the group is at work on partitions of its own."""
        log = self._directory / f"{next(self._numbers)}-{version.name}.log"
        environ = self._environ | version.environ
        if version is PRESENT:
            environ["ASYNCSTREAMS_STANDBY_REPLICAS"] = "1"
        worker = WorkerProcess(APP, log, environ, http=0, commit_interval=0.2, shutdown_timeout=0.1, session_timeout=6)
        self._stack.callback(lambda: print(f"--- {log.name}\n{worker.log}"))
        self._stack.callback(worker.kill)
        self.workers.append(worker)
        self._wait(lambda: all(map(self._is_at_work, self.workers)))

    def stop_oldest(self):
        assert self.workers.pop(0).stop() == 0

    def send(self, inputs):
        producer = self._kafka.producer()
        for each in inputs:
            timestamp = self.start_ms + 1000 * each.second
            producer.produce(
                self.shop.topic(each.source), each.data, each.key, timestamp=timestamp, headers=each.headers
            )
        assert producer.flush(60) == 0

    def mend(self, troubles):
        for trouble in troubles:
            (self._directory / trouble).touch()

    def replay(self, version):
        version.run("asyncstreams", "replay", APP, environ=self._environ)

    def statuses(self):
        return [self._status(worker) for worker in self.workers]

    def await_parking(self):
        def parked():
            return sum(bool(each["parked"]) for status in self.statuses() for each in status["partitions"])

        self._wait(lambda: parked() == PARTITIONS)

    def await_finished_more_than(self, counts):
        self._wait(lambda: all(progress(now) > then for now, then in zip(self.statuses(), counts, strict=True)))

    def await_written(self, expected, *, at_the_end=False):
        """Waits until there is as much of every kind as expected, and compares.

        Behind `key_by` it is not fixed how far a stuck record holds time back, so those windows count only at the end.
        """

        def comparable(written):
            return {name: rows for name, rows in written.items() if at_the_end or not name.startswith("tumbling")}

        def has_enough():
            found = self._written_so_far()
            return all(len(found.get(name, ())) >= len(rows) for name, rows in comparable(expected).items())

        try:
            self._wait(has_enough)
        finally:
            check_equal(comparable(self._written_so_far()), comparable(expected))

    def all_written(self):
        topics = self.shop.topic("results"), self.shop.topic("dead")
        eventually(lambda: all(map(self._kafka.is_settled, topics)))
        results, letters = map(self._kafka.read, topics)
        return arrange(
            [(each.key(), each.value()) for each in results], [(each.key(), each.headers()) for each in letters]
        )

    def _written_so_far(self):
        for message in self._reader.consume(10_000, 0.02):
            assert not message.error()
            if message.topic() == self.shop.topic("dead"):
                self._letters.append((message.key(), message.headers()))
            else:
                self._results.append((message.key(), message.value()))
        return arrange(self._results, self._letters)

    def _wait(self, condition):
        def watch():
            assert all(worker.process.poll() is None for worker in self.workers), "A worker has exited."
            return condition()

        eventually(watch)

    def _status(self, worker):
        url = re.search(r"http://127\.0\.0\.1:\d+", worker.log)
        return url and self._http.get(f"{url[0]}/status").raise_for_status().json()

    def _is_at_work(self, worker):
        if not (status := self._status(worker)):
            return False
        states = {each["state"] for each in status["partitions"]}
        return status["ready"] and status["workers"] == len(self.workers) and states == {"active"}


def check_equal(written, expected):
    def lines(results):
        return [f"{name}: {row}" for name in sorted(results) for row in results[name]]

    if written != expected:
        difference = difflib.unified_diff(lines(expected), lines(written), "unbroken run", "deployed", lineterm="")
        raise AssertionError("\n".join(islice(difference, 80)))

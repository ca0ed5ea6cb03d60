"""A steady trickle of probes into every partition, and how long each waited for its answer."""

import math
import threading
import time
from dataclasses import dataclass

import msgspec

from benchmarks.topics import Broker


class Answer(msgspec.Struct):
    n: int
    seen: int
    worker: int


@dataclass
class Probe:
    sent: float
    answered: float = math.inf


class Ledger:
    """Each partition has one probed key, and its probes are numbered from 0. Times are seconds on any one clock."""

    def __init__(self, partitions: int) -> None:
        self.probes: list[list[Probe]] = [[] for _ in range(partitions)]
        self.owners: list[int | None] = [None] * partitions  # The worker that answered last.
        self.undercounted = self.overcounted = 0
        self._unanswered = [0] * partitions  # The number of the oldest probe without an answer.

    def send(self, partition: int, now: float) -> int:
        self.probes[partition].append(Probe(now))
        return len(self.probes[partition]) - 1

    def receive(self, partition: int, answer: Answer, now: float) -> None:
        probes = self.probes[partition]
        probes[answer.n].answered = min(probes[answer.n].answered, now)
        self.owners[partition] = answer.worker
        self.undercounted += answer.seen < answer.n
        self.overcounted += answer.seen > answer.n
        while self._unanswered[partition] < len(probes) and probes[self._unanswered[partition]].answered <= now:
            self._unanswered[partition] += 1

    @property
    def sent(self) -> int:
        return sum(map(len, self.probes))

    def answered_through(self, moment: float) -> bool:
        """Whether every partition has answered all its probes, up to one that was sent after `moment`."""
        return all(
            oldest and probes[oldest - 1].sent > moment
            for probes, oldest in zip(self.probes, self._unanswered, strict=True)
        )

    def longest_wait(self, start: float, end: float, since: float = -math.inf) -> float:
        """Among the probes that were sent by `end` and had no answer yet at `start`. No wait counts before `since`."""
        return max(
            probe.answered - max(probe.sent, since)
            for probes in self.probes
            for probe in probes
            if probe.sent <= end and probe.answered > start
        )


class Prober:
    """Sends probes from a thread of its own. Given a sink, it reads the committed answers from there as they come."""

    def __init__(self, broker: Broker, source: str, sink: str | None, partitions: int, interval: float) -> None:
        self.ledger = Ledger(partitions)
        self._broker, self._source = broker, source
        self._partitions, self._interval = partitions, interval
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run)
        self._error: Exception | None = None
        self._consumer = broker.consumer(sink, partitions) if sink else None

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join()
        self._broker.producer.flush()

    def close(self) -> None:
        self.stop()
        if self._consumer:
            self._consumer.close()

    def check(self) -> None:
        if self._error:
            raise self._error

    def _run(self) -> None:
        began, sent = time.monotonic(), 0
        try:
            while not self._stopping.wait(0.005):
                due = int((time.monotonic() - began) / self._interval * self._partitions)
                for serial in range(sent, due):
                    self._send(serial % self._partitions)
                sent = due
                self._broker.producer.poll(0)
                self._receive()
        except Exception as error:
            self._error = error

    def _send(self, partition: int) -> None:
        n = self.ledger.send(partition, time.monotonic())
        self._broker.producer.produce(self._source, b'{"n":%d,"size":0}' % n, b"%d" % partition, partition)

    def _receive(self) -> None:
        for message in self._consumer.consume(10_000, timeout=0) if self._consumer else ():
            if not message.error():
                answer = msgspec.json.decode(message.value(), type=Answer)
                self.ledger.receive(int(message.key()), answer, time.monotonic())

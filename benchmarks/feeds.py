"""Input topics, which can stay on a broker from one benchmark to the next."""

import pickle
import random
from array import array
from collections import Counter
from collections.abc import Sequence
from itertools import count
from pathlib import Path

from benchmarks.cache import CACHE, locked, short_digest
from benchmarks.errors import Failure
from benchmarks.topics import Broker
from benchmarks.workloads import DRAWS, Input

CHUNK = 50_000
KEPT_PREFIX = "benchmark-input-v1-"  # The version changes with what a record holds.


class Feed:
    """An input topic, and the memory of what was written to it."""

    def __init__(self, broker: Broker, shape: Input) -> None:
        self.shape = shape
        self.topic = broker.new_name()
        self._broker = broker
        self._reset()

    def _reset(self) -> None:
        self.records = 0
        self.sent = array("I", [0]) * ((self.shape.keys or 0) + self.shape.idle_keys)
        self._keys_by_partition = [array("I") for _ in range(self.shape.partitions)]
        self._random = random.Random(0)

    def fill(self, records: int) -> bool:
        """Makes the topic, or grows it, so that it has that many records. Returns whether it wrote any."""
        if self.records >= records:
            return False
        if not self.records:
            self._broker.create(self.topic, self.shape.partitions)
        self._random.seed(self.records)
        if self.shape.idle_keys and not self.records:
            self.add_keys(range(len(self.sent) - self.shape.idle_keys, len(self.sent)))
            self._broker.producer.flush()
        while self.records < records:
            self.add(min(CHUNK, records - self.records))
            self._broker.producer.flush()
        if self._broker.length(self.topic, self.shape.partitions) != self.records:
            raise Failure("the broker did not take the whole input")
        return True

    def add(self, records: int) -> None:
        if self.shape.keys:
            self.add_keys(self._random.choices(range(self.shape.keys), k=records))
        else:
            self.sent.extend([0] * records)
            self.add_keys(range(len(self.sent) - records, len(self.sent)))

    def add_keys(self, keys: Sequence[int]) -> None:
        draws = self._random.choices(range(DRAWS), k=len(keys))
        if not self.records:
            draws[0] = DRAWS
        produce, sent, placed = self._broker.producer.produce, self.sent, self._keys_by_partition
        topic, partitions, width = self.topic, self.shape.partitions, self.shape.value_bytes - 2
        for serial, key, draw in zip(count(self.records), keys, draws):
            value = b'{"id":%d,"n":%d,"draw":%d,"pad":"' % (serial, sent[key], draw)
            produce(topic, value.ljust(width, b"x") + b'"}', b"%08d" % key, key % partitions)
            sent[key] += 1
            placed[key % partitions].append(key)
        self.records += len(keys)

    def below(self, offsets: Sequence[int]) -> Sequence[int]:
        """How many records of each key lie below the given offset of their partition."""
        if sum(offsets) == self.records:
            return self.sent
        counts = [0] * len(self.sent)
        for keys, offset in zip(self._keys_by_partition, offsets, strict=True):
            for key, records in Counter(keys[:offset]).items():
                counts[key] += records
        return counts


class KeptFeed(Feed):
    """A feed that outlasts the benchmark. A file holds its memory, and is believed if the topic has that length."""

    def __init__(self, broker: Broker, shape: Input) -> None:
        super().__init__(broker, shape)
        self.topic = KEPT_PREFIX + short_digest(shape)
        self._file = _memories(broker) / self.topic

    def fill(self, records: int) -> bool:
        with locked(self._file):
            if not self._recall():
                self._broker.delete(self.topic)
                self._reset()
            if wrote := super().fill(records):
                partial = self._file.with_suffix(".partial")
                partial.write_bytes(pickle.dumps((self.records, self.sent, self._keys_by_partition)))
                partial.replace(self._file)
            return wrote

    def _recall(self) -> bool:
        if not self._file.exists() or not self._broker.topics(self.topic):
            return False
        self.records, self.sent, self._keys_by_partition = pickle.loads(self._file.read_bytes())
        return self.records == self._broker.length(self.topic, self.shape.partitions)


def delete_kept(broker: Broker) -> None:
    broker.delete(KEPT_PREFIX)
    for file in _memories(broker).glob(f"{KEPT_PREFIX}*"):
        file.unlink()


def _memories(broker: Broker) -> Path:
    return CACHE / "inputs" / short_digest(broker.address)

"""One seeded run of a topology: a backlog, slow handlers that finish in any order, and crashes."""

import asyncio
import os
from collections import defaultdict
from random import Random

import pytest

from asyncstreams import Hopping, Session, Sliding, Topology, Tumbling
from asyncstreams._api.durations import epoch_ms
from asyncstreams._formats.partitioner import murmur2
from asyncstreams.testing import Harness
from tests.event_time import model
from tests.event_time.model import Event
from tests.support.checkers import History, SerialResults

END = 10_000  # Event time is taken here last, which closes everything.
WINDOW_KINDS = ("tumbling", "hopping", "sliding", "session")


def seeds(quick):
    """TEST_TIME_SEEDS=500 runs that many in place of the quick number."""
    return pytest.mark.parametrize("seed", range(int(os.environ.get("TEST_TIME_SEEDS", quick))))


def random_events(random, topics, count, keys, disorder):
    """Events with unique values. None is more than `disorder` behind an earlier one."""
    clock, events = random.choice([0, 40]), []
    for value in range(count):
        clock += random.choice([0, 0, 1, 1, 1, 2, 3, random.randrange(25)])
        time = max(0, clock - random.choice([0, random.randint(0, disorder)]))
        events.append(Event(random.choice(topics), f"k{random.randrange(keys)}", time, value))
    return events


def random_shape(random, kind):
    """Size, step and grace."""
    size = random.randint(1, 12)
    return size, random.randint(1, size) if kind == "hopping" else size, random.choice([0, random.randint(1, 10)])


def collect(stream, kind, size, step, grace, name="totals"):
    """The windows, and their table of all values."""
    size, step, grace = size / 1000, step / 1000, grace / 1000
    shapes = {"tumbling": Tumbling, "sliding": Sliding, "session": Session}
    windows = stream.window(Hopping(size, step, grace) if kind == "hopping" else shapes[kind](size, grace))
    return windows, windows.aggregate(list, _append, merge=list.__add__, name=name, value=list[int])


def _append(total, value):
    return [*total, value]


def join(kind, left, right, within, grace):
    method = {"inner": left.join, "left": left.left_join, "outer": left.outer_join}[kind]
    return method(right, within=within / 1000, grace=grace / 1000, name="pairs")


def as_window(windowed):
    return epoch_ms(windowed.start), epoch_ms(windowed.end), tuple(windowed.value)


def assert_serial(expected, actual):
    History().check(SerialResults(*({key: each for key, each in side.items() if each} for side in (expected, actual))))


def stored_rows(harness):
    """How many rows the changelogs hold, once they are compacted."""
    topics = [topic for topic in harness._cluster.topics() if topic.endswith(".changelog")]
    assert topics
    latest = {(each.topic, each.key): each.value for topic in topics for each in harness.read(topic, bytes, key=bytes)}
    return sum(value is not None for value in latest.values())


class Trial:
    def __init__(self, *seed):
        self.random = random = Random(repr(seed))
        self.partitions = random.choice([1, 2, 3])
        self.topology = Topology(
            "trial",
            cache_bytes=random.choice([1, 1 << 20]),
            buffer_records=random.choice([3, 12, 1000]),
            concurrency=random.choice([2, 1000]),
            commit_interval=random.choice([0.1, 1]),
        )
        self._sources = []
        self._asleep = 0

    def events(self, topics, disorder):
        return random_events(self.random, topics, self.random.randint(10, 60), self.random.choice([2, 12]), disorder)

    def source(self, topic):
        self._sources.append(topic)
        return self.slowed(self.topology.source(topic, value=int).filter(lambda value: value >= 0))

    def slowed(self, stream):
        async def dawdle(_):
            self._asleep += 1
            try:
                await asyncio.sleep(self.random.choice([0, 0.01, 0.1, 0.1, 2]) * self.random.random())
            finally:
                self._asleep -= 1

        return stream.for_each(dawdle) if self.random.random() < 0.8 else stream

    def rekeyed(self, stream, name, key_of, times):
        """`key_of(value)` is the key at the end. On the way it has others, which lie in other partitions."""
        for left in reversed(range(times)):
            key = lambda value, left=left: key_of(value) + "'" * left  # noqa: E731
            stream = self.slowed(stream.key_by(key, name=f"{name}{left}", key=str))
        return stream

    def partition_of(self, key):
        return murmur2(key.encode()) % self.partitions

    def split(self, events, topic):
        """The events of each partition of a topic."""
        mine = [event for event in events if event.topic == topic]
        return [[each for each in mine if self.partition_of(each.key) == n] for n in range(self.partitions)]

    def stamped(self, events, topic):
        return [event for part in self.split(events, topic) for event in model.stamped(part)]

    async def run(self, events, earlier=()):
        """Returns the harness, closed but readable."""
        async with Harness(self.topology, partitions=self.partitions, start=END) as harness:
            for event in earlier:
                await harness.send(event.topic, event.value, event.key, timestamp=event.time)
            for event in events:
                await harness.send(event.topic, event.value, event.key, timestamp=event.time, wait=False)
            for topic in self._sources:
                for key in {self.partition_of(f"end{n}"): f"end{n}" for n in range(30)}.values():
                    await harness.send(topic, -1, key, timestamp=END, wait=False)
            for _ in range(self.random.choice([0, 1, 4])):
                await harness._clock.advance(self.random.random())  # Unlike `advance`, it leaves work uncommitted.
                await harness.restart(crash=True)
            await harness.advance()
            while self._asleep:
                await harness.advance(2)
        return harness


def results(harness, topic, value, view):
    """`view` of each record, by key."""
    found = defaultdict(list)
    for record in harness.read(topic, value):
        found[record.key].append(view(record))
    return found

"""Several workers on one in-memory cluster, each behind a network that a test can script."""

import asyncio
from collections import Counter
from contextlib import suppress
from random import Random

import msgspec

from asyncstreams import AsyncStreamsError
from asyncstreams._app import Launch
from asyncstreams._broker.memory import MemoryBroker, MemoryCluster
from asyncstreams._broker.protocol import Partition
from asyncstreams._environment import Environment
from asyncstreams._formats.partitioner import murmur2
from asyncstreams._testing.repeatable import counting_stopwatch, inline
from tests.support.checkers import History, Input, Output

EPOCH = 1_700_000_000_000


def now():
    return asyncio.get_running_loop().time()


async def until(condition, within=60):
    deadline = now() + within
    while not condition():
        assert now() < deadline, f"it did not happen within {within} s"
        await asyncio.sleep(within / 600)


class Script:
    """Carries requests perfectly, but for those that a test has asked for."""

    def __init__(self):
        self.seen = Counter()
        self._turns = {}
        self._rules = {}

    def once(self, operation, *carriers):
        """Each of the next requests of this kind goes to the next of `carriers`."""
        self._turns.setdefault(operation, []).extend(carriers)

    def always(self, operation, carrier):
        self._rules[operation] = carrier

    def is_spent(self):
        return not any(self._turns.values())

    async def carry(self, request):
        self.seen[request.operation] += 1
        turns = self._turns.get(request.operation)
        carrier = turns.pop(0) if turns else self._rules.get(request.operation)
        return await carrier(request) if carrier else request.apply()


class Member(Launch):
    def __init__(self, fleet, topology, settings):
        plan, self.settings = topology._compile(settings, {})
        self.network = Script()
        self.broker = MemoryBroker(fleet.cluster, self.settings, self.network, batch_records=50)
        environment = Environment(lambda _: self.broker, fleet.wall, counting_stopwatch(), Random(0), inline)
        super().__init__(plan, self.settings, environment, observed=False)

    @property
    def tasks(self):
        return self.worker.membership.tasks() if self.worker.started.is_set() else []

    async def idle_for(self, seconds, then):
        """Waits for both spans. In the second, the worker's chores are spaced out so that it passes quickly."""
        await asyncio.sleep(seconds)
        self.worker.context.environment.pace = then / 20
        await asyncio.sleep(then * 0.9)
        self.worker.context.environment.pace = 0
        await asyncio.sleep(then * 0.1)

    async def crash(self):
        self.broker.disconnect(expire=True)
        self.abort()
        await asyncio.wait([self.task])


class Fleet:
    def __init__(self, directory):
        self.cluster = MemoryCluster()
        self.inputs = []
        self._directory = directory
        self._members = []
        self._failing = {}

    def wall(self):
        return EPOCH + round(1000 * now())

    def start(self, topology, **settings):
        """Each worker gets a disk of its own."""
        state_dir = self._directory / str(len(self._members))
        self._members.append(member := Member(self, topology, {"state_dir": state_dir} | settings))
        return member

    def expect_failure(self, member, kind=AsyncStreamsError):
        self._failing[member] = kind

    def send(self, *keys, timestamp=EPOCH, topic="in"):
        """Sends a record for each key. Its value is its id, which counts up from 0."""
        for key in keys:
            id, partition = len(self.inputs), Partition(topic, murmur2(key.encode()) % self.cluster.topics()[topic])
            offset = self.cluster.append(partition, key.encode(), b"%d" % id, timestamp)
            self.inputs.append(Input(id, key, partition, offset, now()))

    def read(self, topic="out", committed=True):
        partitions = (Partition(topic, number) for number in range(self.cluster.topics().get(topic, 0)))
        records = (record for partition in partitions for record in self.cluster.records(partition, 0, committed))
        return [msgspec.json.decode(record.value) for record in records]

    def offset(self, number=0, topic="in"):
        commit = self.cluster.committed("app", Partition(topic, number))
        return commit and commit.offset

    async def drained(self, within=60):
        await until(lambda: len({output.id for output in self.history().outputs}) == len(self.inputs), within)

    def history(self, calls=()):
        """The values in "out" are ids, or pairs of id and checksum."""
        outputs = [Output(*value) if isinstance(value, list) else Output(value) for value in self.read()]
        return History(self.inputs, calls, outputs)

    async def close(self):
        """Raises what has stopped any worker, unless that was expected."""
        for member in self._members:
            member.worker.patient = False
            with suppress(self._failing.get(member, ())):
                await member.stop()

"""What the contract tests share: a rig that is the same for either broker, and a member that records all it is told."""

import asyncio
import contextlib
import json

import pytest

from asyncstreams._broker.memory import MemoryBroker, MemoryCluster
from asyncstreams._broker.protocol import Partition, Share, TopicSpec
from asyncstreams._config.settings import Settings
from asyncstreams._testing.virtual_time import VirtualClock

PATIENCE = 20
TIMESTAMP = 1_700_000_000_000


def outgoing(*values):
    return [(b"key", value.encode(), TIMESTAMP, ()) for value in values]


def values_of(fetches):
    return [record.value.decode() for fetched in fetches for record in fetched.records]


async def until(condition):
    """Waits until `condition()`, which may be async, is true."""
    async with asyncio.timeout(PATIENCE):
        while True:
            answer = condition()
            if await answer if asyncio.iscoroutine(answer) else answer:
                return
            await asyncio.sleep(0.01)


async def becomes(ask, expected):
    """Kafka acknowledges some changes, a transaction's among them, a moment before it shows them."""
    answers = []

    async def matches():
        answers.append(await ask())
        return answers[-1] == expected

    with contextlib.suppress(TimeoutError):
        await until(matches)
    assert answers[-1] == expected


async def long_enough():
    """Gives something that must not happen the time to."""
    await asyncio.sleep(0.3)


class Worker:
    """A `Member` that polls all the time, as the runtime does. As leader, it deals the partitions out in turn."""

    def __init__(self, name):
        self.name = name
        self.consumer = None
        self.polling = None
        self.calls = []
        self.share = None
        self.generation = None
        self.counts = None
        self.polls = []
        self.on_revoked = None

    def describe(self):
        self.calls.append("describe")
        return self.name.encode()

    def assign(self, members, partition_counts):
        self.counts = dict(partition_counts)
        ranked = sorted(members, key=members.get)
        everything = [Partition(topic, n) for topic, count in sorted(partition_counts.items()) for n in range(count)]
        names = [members[member].decode() for member in ranked]
        return {
            member: Share(everything[rank :: len(ranked)], json.dumps({"you": names[rank], "all": names}).encode())
            for rank, member in enumerate(ranked)
        }

    async def revoked(self):
        self.calls.append("revoked")
        self.share = None
        if self.on_revoked:
            await self.on_revoked()

    def assigned(self, share, generation):
        self.calls.append("assigned")
        self.share, self.generation = share, generation

    async def poll_forever(self, limit):
        while True:
            self.polls.append(await self.consumer.poll(limit))

    async def stop(self):
        self.polling.cancel()
        await asyncio.gather(self.polling, return_exceptions=True)
        await self.consumer.close()

    async def until(self, condition):
        await until(lambda: self.polling.done() or condition())
        if self.polling.done():
            self.polling.result()

    async def until_among(self, *names):
        await self.until(lambda: self.share and json.loads(self.share.data)["all"] == list(names))

    async def until_after(self, generation):
        await self.until(lambda: self.share and self.generation > generation)

    async def until_at(self, partition, position):
        await self.until(lambda: self.fetched(partition) and self.fetched(partition)[-1].position == position)

    def fetched(self, partition):
        return [fetched for poll in self.polls for fetched in poll if fetched.partition == partition]

    def values(self, partition):
        return values_of(self.fetched(partition))


class Rig:
    def __init__(self, prefix, make_broker, stack, cluster=None):
        self.prefix = prefix
        self.cluster = cluster
        self.broker = None
        self._make_broker = make_broker
        self._stack = stack
        self._producer = None

    async def connect(self, *extra, **settings):
        broker = self._make_broker({"group": self.prefix} | settings, *extra)
        self._stack.push_async_callback(broker.close)
        await broker.start()
        return broker

    async def topic(self, partitions=1, config=None, name="topic"):
        topic = f"{self.prefix}-{name}"
        await self.broker.create_topics([TopicSpec(topic, partitions, {"retention.ms": "-1"} | (config or {}))])
        return [Partition(topic, number) for number in range(partitions)]

    async def write(self, partition, *values):
        self._producer = self._producer or await self.broker.producer()
        return (await self._producer.send({partition: outgoing(*values)}))[partition]

    async def transactional(self, name="writer"):
        """A producer that has fenced the last one of this name."""
        return await self.broker.producer(f"{self.prefix}-{name}")

    async def read(self, partition, start, end, **options):
        async with asyncio.timeout(PATIENCE):
            return [fetched async for fetched in self.broker.read(partition, start, end, **options)]

    async def join(self, worker, *topics, broker=None, limit=100):
        worker = Worker(worker) if isinstance(worker, str) else worker
        worker.broker = broker or await self.connect()
        worker.consumer = await worker.broker.consumer(worker)
        worker.consumer.subscribe(topics)
        worker.polling = asyncio.create_task(worker.poll_forever(limit))
        self._stack.push_async_callback(worker.stop)
        return worker

    async def alone(self, *topics, **options):
        worker = await self.join("a", *topics, **options)
        await worker.until_among("a")
        return worker


@contextlib.asynccontextmanager
async def memory_rig():
    cluster = MemoryCluster()
    with VirtualClock(asyncio.get_running_loop()) as clock:
        clock.autojump = True
        async with contextlib.AsyncExitStack() as stack:
            rig = Rig("app", lambda given, *extra: MemoryBroker(cluster, Settings(**given), *extra), stack, cluster)
            rig.clock, rig.broker = clock, await rig.connect()
            yield rig


@contextlib.asynccontextmanager
async def kafka_rig(brokers, prefix):
    from asyncstreams._broker.kafka import KafkaBroker

    async with contextlib.AsyncExitStack() as stack:
        rig = Rig(prefix, lambda given: KafkaBroker(Settings(brokers=brokers, **given)), stack)
        rig.broker = await rig.connect()
        yield rig


def rig_on_both_brokers():
    @pytest.fixture(params=["memory", pytest.param("kafka", marks=pytest.mark.kafka)])
    async def rig(request, unique):
        on_kafka = request.param == "kafka"
        async with kafka_rig(request.getfixturevalue("kafka"), unique) if on_kafka else memory_rig() as rig:
            yield rig

    return rig

"""The `clients` factory, and the fetching that goes on behind the consumer that it makes."""

import asyncio
import dataclasses
import logging

import pytest
from aiokafka import AIOKafkaConsumer, TopicPartition

from asyncstreams._api.errors import UsageError
from asyncstreams._broker.kafka import Clients
from asyncstreams._broker.protocol import Committed
from tests.broker.test_contract_support import Worker, long_enough, outgoing, until, values_of
from tests.broker.test_kafka_defects import Spy, tidy_rig


@pytest.fixture
async def rig(kafka, unique):
    async with tidy_rig(kafka, unique) as rig:
        yield rig


class Wrapper:
    """Forwards public names only, and notes which were used."""

    def __init__(self, client, used):
        self.client, self.used = client, used

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        self.used.add(name)
        return getattr(self.client, name)


def consumers(make):
    clients = Clients()
    clients.consumer = make
    return clients


async def test_wrappers_see_the_traffic(rig):
    used = set()

    class Wrapping(Clients):
        def consumer(self, **config):
            return Wrapper(super().consumer(**config), used)

        def producer(self, **config):
            return Wrapper(super().producer(**config), used)

        def admin(self, **config):
            return Wrapper(super().admin(**config), used)

    rig.broker = await rig.connect(clients=Wrapping())
    (partition,) = await rig.topic()
    producer = await rig.transactional()
    await producer.send({partition: outgoing("a")})
    await producer.commit({partition: Committed(0, "")})
    worker = await rig.alone(partition.topic, broker=rig.broker)
    worker.consumer.seek(partition, 0)
    await worker.until(lambda: worker.values(partition) == ["a"])
    await worker.consumer.commit({partition: Committed(1, "")})
    await rig.broker.close()
    assert used >= {"start", "stop", "close", "create_topics", "subscribe", "seek", "getmany", "commit"}
    assert used >= {"begin_transaction", "send_batch", "send_offsets_to_transaction", "commit_transaction"}


async def test_a_subclass_gets_ordinary_records_and_may_change_or_drop_them(rig):
    (partition,) = await rig.topic()

    class Labelling(AIOKafkaConsumer):
        async def getmany(self, *partitions, **options):
            return {
                tp: [dataclasses.replace(r, value=f"{r.topic}:{r.offset}".encode()) for r in records if r.value]
                for tp, records in (await super().getmany(*partitions, **options)).items()
            }

    await rig.write(partition, "a", "", "c", "")
    worker = await rig.alone(partition.topic, broker=await rig.connect(clients=consumers(Labelling)))
    worker.consumer.seek(partition, 0)
    await worker.until_at(partition, 4)
    assert worker.values(partition) == [f"{partition.topic}:0", f"{partition.topic}:2"]


async def test_serializers_given_to_the_clients_are_applied(rig):
    class Reversing(Clients):
        def consumer(self, **config):
            return super().consumer(**config, value_deserializer=lambda value: value[::-1])

        def producer(self, **config):
            return super().producer(**config, value_serializer=lambda value: value[::-1])

    (partition,), plain = await rig.topic(), rig.broker
    rig.broker = await rig.connect(clients=Reversing())
    await rig.write(partition, "abc")
    assert values_of(await rig.read(partition, 0, 1)) == ["abc"]
    rig.broker = plain
    assert values_of(await rig.read(partition, 0, 1)) == ["cba"]


async def test_records_that_a_slow_wrapper_held_across_a_seek_or_pause_are_not_delivered_stale(rig):
    (partition,), holding, release = await rig.topic(), asyncio.Queue(), asyncio.Semaphore(0)

    class Slow(AIOKafkaConsumer):
        async def getmany(self, *partitions, **options):
            records = await super().getmany(*partitions, **options)
            holding.put_nowait(None)
            await release.acquire()
            return records

    await rig.write(partition, "a", "b", "c")
    worker = await rig.alone(partition.topic, broker=await rig.connect(clients=consumers(Slow)))
    worker.consumer.seek(partition, 0)
    for interrupt in (lambda: worker.consumer.seek(partition, 1), lambda: worker.consumer.pause(partition)):
        await holding.get()
        interrupt()
        release.release()
    await long_enough()
    assert worker.polls == []
    worker.consumer.resume(partition)
    release.release()
    await worker.until_at(partition, 3)
    assert worker.values(partition) == ["b", "c"]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda **config: AIOKafkaConsumer(**config | {"enable_auto_commit": True}), "leave enable_auto_commit"),
        (lambda **config: AIOKafkaConsumer(**config, client_rack="a"), "leave client_rack"),
        (lambda **config: None, "must return an AIOKafkaConsumer"),
    ],
)
async def test_a_consumer_that_cannot_work_is_rejected(rig, make, message):
    with pytest.raises(UsageError, match=message):
        await (await rig.connect(clients=consumers(make))).consumer(Worker("a"))


async def test_only_our_own_clients_are_kept_out_of_the_log(rig, kafka, caplog):
    caplog.set_level(logging.INFO, "aiokafka")
    (partition,), worker = await rig.topic(), Worker("a")

    async def log_as_the_user():
        logging.getLogger("aiokafka").info("from a handler")

    worker.on_revoked = log_as_the_user
    await (await rig.join(worker, partition.topic)).until_among("a")
    generation = worker.generation
    worker.consumer.subscribe([partition.topic])
    await worker.until_after(generation)
    assert caplog.messages == ["from a handler"]
    async with AIOKafkaConsumer(bootstrap_servers=kafka) as theirs:
        theirs.assign([TopicPartition(*partition)])
        await theirs.position(TopicPartition(*partition))
    assert len(caplog.messages) > 1


@pytest.mark.parametrize("per_batch", [2, 100], ids=["small-batches", "batches-above-a-share"])
async def test_prefetched_bytes_stay_within_the_budget_and_paused_partitions_starve_none(rig, per_batch):
    partitions, spy, budget = await rig.topic(40), Spy(), 1 << 20
    producer = await rig.broker.producer()
    values = [f"{number:01000}" for number in range(100)]
    for start in range(0, 100, per_batch):
        await producer.send(dict.fromkeys(partitions, outgoing(*values[start : start + per_batch])))
    worker = await rig.alone(partitions[0].topic, broker=await rig.connect(clients=spy, buffer_bytes=2 * budget))
    feeds, held = spy.consumers[0]._fetcher._feeds, []

    def measured(condition):
        held.append(sum(feed.held for feed in feeds.values()))
        return condition

    for partition in partitions:
        worker.consumer.seek(partition, 0)
        worker.consumer.pause(partition)
    await until(lambda: measured(len(held) > 30 and held[-1] > budget // 3))
    for partition in partitions:
        worker.consumer.resume(partition)
        await worker.until(lambda at=partition: measured(worker.values(at) == values))
    assert max(held) < 1.25 * budget


async def test_a_long_poll_on_quiet_partitions_does_not_hold_up_a_busy_one(rig):
    quiet, busy = await rig.topic(2)
    await rig.write(busy, "a")
    patient = consumers(lambda **config: AIOKafkaConsumer(**config | {"fetch_max_wait_ms": 10_000}))
    worker = await rig.alone(quiet.topic, broker=await rig.connect(clients=patient))
    worker.consumer.seek(quiet, 0)
    await worker.until_at(quiet, 0)
    await long_enough()
    async with asyncio.timeout(5):
        worker.consumer.seek(busy, 0)
        await worker.until_at(busy, 1)
        await rig.write(busy, "b")
        await worker.until_at(busy, 2)

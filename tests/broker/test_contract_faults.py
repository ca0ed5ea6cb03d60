"""Quotas, silent connections and stale leaders, as both brokers must show them to the runtime."""

import asyncio
import contextlib
from functools import partial

import pytest

from asyncstreams._broker.protocol import Committed, Unavailable
from tests.broker.test_contract_support import TIMESTAMP, becomes, memory_rig, outgoing, until
from tests.broker.test_contract_support import rig_on_both_brokers as on_both
from tests.broker.test_kafka_defects import tidy_rig
from tests.support.proxy import Proxy
from tests.support.quotas import quota

plain = on_both()


@pytest.fixture(params=["memory", pytest.param("kafka", marks=pytest.mark.kafka)])
async def rig(request, unique):
    """With `silence()` and `throttle(rate)`, which act on `rig.broker`."""
    async with contextlib.AsyncExitStack() as stack:
        if request.param == "memory":
            rig = await stack.enter_async_context(memory_rig())
            rig.silence, rig.throttle = rig.broker.silence, rig.broker.throttle
        else:
            kafka = request.getfixturevalue("kafka")
            proxy = stack.enter_context(Proxy(kafka))
            rig = await stack.enter_async_context(tidy_rig(proxy.brokers, unique))
            rig.silence = proxy.silence
            rig.throttle = lambda rate: stack.enter_context(quota(kafka, unique, rate))
        yield rig


async def test_a_topic_has_a_new_id_only_when_it_is_made_again(plain):
    (partition,), broker = await plain.topic(), plain.broker
    names = [partition.topic, f"{plain.prefix}-missing"]
    first = await broker.topic_ids(names)
    assert list(first) == [partition.topic]
    await broker.grow_topic(partition.topic, 2)
    assert await broker.topic_ids(names) == first
    assert await broker.topics(names) == {partition.topic: 2}
    await broker.delete_topics(names)
    assert await broker.topic_ids(names) == await broker.topics(names) == {}
    await plain.topic()
    assert (await broker.topic_ids(names))[partition.topic] != first[partition.topic]


async def test_a_quota_is_named_and_holds_back_writes_but_no_commit(rig):
    (partition,), producer, clock = await rig.topic(), await rig.transactional(), asyncio.get_running_loop().time
    assert not rig.broker.holdups()
    rig.throttle(50_000)
    written = 0
    while not rig.broker.holdups():
        written = (await producer.send({partition: [(None, bytes(100_000), TIMESTAMP, ())]}))[partition]
    (holdup,) = rig.broker.holdups()
    assert holdup.kind == "quota"
    assert "producer_byte_rate" in holdup.message
    await producer.commit({partition: Committed(1, "")})
    began = clock()
    for _ in range(2):
        end = (await producer.send({partition: [(None, bytes(100_000), TIMESTAMP, ())]}))[partition]
    assert end == written + 3
    assert clock() - began > 0.5


async def test_silence_loses_the_commit_that_meets_it_and_nothing_else(rig):
    (partition,) = await rig.topic()
    worker = await rig.alone(partition.topic, broker=rig.broker)
    worker.consumer.seek(partition, 0)
    producer = await rig.transactional()
    await producer.commit({partition: Committed(1, "")})
    await producer.send({partition: outgoing("lost")})
    await rig.write(partition, "before")
    rig.silence()
    calls = [producer.commit({}), rig.write(partition, "during"), rig.broker.committed([partition])]
    lost, end, commits = await asyncio.gather(*calls, return_exceptions=True)
    assert (type(lost), end, commits) == (Unavailable, 3, {partition: Committed(1, "")})
    await rig.transactional()
    await worker.until(lambda: worker.values(partition) == ["before", "during"])


async def check_that_a_stale_leader_is_not_believed(rig, partition, strand, reunite):
    """`strand(broker)` cuts the leader off, and leaves that broker with no other node."""
    await rig.write(partition, "a")
    unlucky = await rig.connect_unlucky()
    worker = await rig.alone(partition.topic, broker=unlucky)
    worker.consumer.seek(partition, 0)
    await worker.until_at(partition, 1)
    await strand(unlucky)
    await rig.write(partition, "b")
    with pytest.raises(Unavailable):
        await unlucky.end_offsets([partition], committed=False)
    assert worker.values(partition) == ["a"]
    reunite(unlucky)

    async def end():
        with contextlib.suppress(Unavailable):
            return await unlucky.end_offsets([partition], committed=False)

    await becomes(end, {partition: 2})
    await until(worker.consumer.confirm)
    worker.consumer.seek(partition, 1)
    await worker.until(lambda: worker.values(partition)[-1] == "b")


async def test_a_stale_leader_is_not_believed_in_memory():
    """`test_kafka_clusters.py` holds three real nodes to the same check."""
    async with memory_rig() as rig:
        (partition,), rig.connect_unlucky = await rig.topic(), rig.connect

        async def strand(broker):
            broker.strand([partition])

        await check_that_a_stale_leader_is_not_believed(rig, partition, strand, lambda broker: broker.reunite())


async def test_a_stale_leader_that_is_believed_gives_its_old_end_in_memory():
    async with memory_rig() as rig:
        (partition,), unlucky = await rig.topic(), await rig.connect()
        unlucky.strand([partition], believed=True)
        await rig.write(partition, "a")
        end = partial(unlucky.end_offsets, [partition], committed=True)
        assert await end() == {partition: 0}
        worker = await rig.alone(partition.topic, broker=unlucky)
        worker.consumer.seek(partition, 1)
        await worker.until(lambda: any(fetched.out_of_range for fetched in worker.fetched(partition)))
        unlucky.reunite()
        assert await end() == {partition: 1}

"""Faults that take three real nodes, and more time than CI has. `make clusters` runs them."""

import asyncio
import contextlib

import pytest

from asyncstreams._broker.kafka import KafkaBroker
from asyncstreams._broker.protocol import Committed, Unavailable
from asyncstreams._config.settings import Settings
from tests.broker.test_contract_faults import check_that_a_stale_leader_is_not_believed
from tests.broker.test_contract_support import becomes, outgoing
from tests.broker.test_kafka_defects import tidy_rig
from tests.support.outsider import Outsider, eventually

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]


@pytest.fixture(scope="module")
def nodes(module_kafka):
    return module_kafka(3, separable=True)


@pytest.fixture
def cluster(nodes):
    with contextlib.closing(Outsider(nodes.brokers)) as nodes.outsider:
        eventually(nodes.outsider.is_replicated)
        yield nodes
    nodes.reunite()


@pytest.fixture
async def rig(cluster, unique):
    async with tidy_rig(cluster.brokers, unique) as rig:
        yield rig


def leader(rig, partition):
    return rig.broker._link.cluster.leadership(*partition).leader


async def isolate(rig, cluster, node):
    """Returns when the other nodes have fenced it."""
    cluster.isolate(node)
    async with asyncio.timeout(60):
        while node in rig.broker._link.pool.brokers:
            rig.broker._link.cluster.refresh_soon()
            await asyncio.sleep(0.2)


async def connect(rig, brokers, deadline=30):
    broker = KafkaBroker(Settings(brokers=brokers, group=rig.prefix), deadline=deadline)
    rig._stack.push_async_callback(broker.close)
    await broker.start()
    return broker


async def test_a_stale_leader_is_not_believed(rig, cluster):
    (partition,), proxy = await rig.topic(), cluster.proxy()
    await rig.transactional()
    await rig.broker.committed([partition])
    stale = leader(rig, partition)
    rig.connect_unlucky = lambda: connect(rig, proxy.brokers, deadline=10)

    async def strand(_):
        proxy.cut(*(node for node in cluster.nodes if node != stale))
        await isolate(rig, cluster, stale)

    await check_that_a_stale_leader_is_not_believed(rig, partition, strand, lambda _: proxy.mend())


async def test_clients_leave_a_stale_leader_and_coordinator_even_if_they_started_from_it(rig, cluster):
    partitions = await rig.topic(3)
    producer = await rig.transactional()
    await producer.send(dict.fromkeys(partitions, outgoing("before")))
    await producer.commit(dict.fromkeys(partitions, Committed(1, "")))
    worker = await rig.alone(partitions[0].topic, broker=await rig.connect(session_timeout=30))
    for partition in partitions:
        worker.consumer.seek(partition, 0)
    stale = await rig.broker._coordinator()
    assert stale in {leader(rig, partition) for partition in partitions}

    await isolate(rig, cluster, stale)
    await producer.send(dict.fromkeys(partitions, outgoing("after")))
    await producer.commit(dict.fromkeys(partitions, Committed(2, "")))
    await becomes(lambda: rig.broker.end_offsets(partitions, committed=True), dict.fromkeys(partitions, 4))
    await worker.until(lambda: all(worker.values(partition) == ["before", "after"] for partition in partitions))
    for _ in range(10):
        newcomer = await connect(rig, f"127.0.0.1:{cluster.ports[stale]}")
        assert await newcomer.end_offsets(partitions, committed=False) == dict.fromkeys(partitions, 4)
        assert await newcomer.committed(partitions, settled=True) == dict.fromkeys(partitions, Committed(2, ""))
    await worker.consumer.commit({partitions[0]: Committed(3, "")})


async def test_too_few_replicas_are_named(rig, cluster):
    (partition,) = await rig.topic(config={"min.insync.replicas": "3"})
    await rig.write(partition, "a")
    await isolate(rig, cluster, (leader(rig, partition) + 1) % 3)
    broker = await connect(rig, cluster.brokers, deadline=10)
    with pytest.raises(Unavailable, match="NOT_ENOUGH_REPLICAS"):
        await (await broker.producer()).send({partition: outgoing("b")})
    assert [holdup.kind for holdup in broker.holdups()] == ["replicas"]


async def test_sixty_four_tasks_start_on_a_broker_that_takes_four_connections_a_second(own_kafka, unique):
    node = await asyncio.to_thread(own_kafka, settings={"listener.name.plaintext.max.connection.creation.rate": 4})
    proxy = node.proxy()
    async with tidy_rig(proxy.brokers, unique) as rig:
        partitions = await rig.topic(64)

        async def start(partition):
            producer = await rig.transactional(f"task-{partition.number}")
            end = (await producer.send({partition: outgoing("a")}))[partition]
            await producer.commit({partition: Committed(0, "")})
            return len(await rig.read(partition, 0, end))

        assert all(await asyncio.gather(*map(start, partitions)))
    assert proxy.accepted < 32

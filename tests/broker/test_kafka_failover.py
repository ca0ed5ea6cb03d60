"""Three replicated nodes, one of which is lost under a running consumer and producer."""

import asyncio

import pytest

from asyncstreams._broker.protocol import Committed
from tests.broker.test_contract_support import becomes, outgoing, until
from tests.broker.test_kafka_defects import Spy, tidy_rig


@pytest.mark.slow
async def test_losing_the_groups_coordinator_costs_no_record_and_no_client(own_kafka, unique):
    cluster, spy = await asyncio.to_thread(own_kafka, 3), Spy()
    async with tidy_rig(cluster.brokers, unique) as rig:
        partitions = await rig.topic(3)
        broker = await rig.connect(clients=spy, session_timeout=30)
        producer = await broker.producer(f"{unique}.task")
        worker = await rig.alone(partitions[0].topic, broker=broker)
        for partition in partitions:
            worker.consumer.seek(partition, 0)
        await producer.send(dict.fromkeys(partitions, outgoing("before")))

        cluster.kill(spy.consumers[0]._coordinator.coordinator_id)
        await producer.send(dict.fromkeys(partitions, outgoing("after")))
        commits = dict.fromkeys(partitions, Committed(2, "progress"))
        await producer.commit(commits)

        await becomes(lambda: broker.committed(partitions), commits)
        await worker.until(lambda: all(worker.values(partition) == ["before", "after"] for partition in partitions))
        await until(worker.consumer.confirm)
        assert (len(spy.consumers), len(spy.producers), worker.calls.count("assigned")) == (1, 1, 1)

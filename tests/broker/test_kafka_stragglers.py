"""Requests that get no answer and reach Kafka later, and offsets that a transaction has yet to settle."""

import asyncio

import pytest
from aiokafka import TopicPartition, errors
from aiokafka.protocol.commit import OffsetCommitRequest
from aiokafka.protocol.transaction import EndTxnRequest, TxnOffsetCommitRequest

from asyncstreams._broker.kafka.connection import Connection
from asyncstreams._broker.protocol import Committed, Unavailable
from tests.broker.test_contract_support import kafka_rig, long_enough, outgoing, values_of
from tests.broker.test_kafka_defects import Spy


@pytest.fixture
async def rig(kafka, unique):
    async with kafka_rig(kafka, unique) as rig:
        yield rig


@pytest.fixture
def hold(monkeypatch):
    """`hold(kind)` keeps the next such request from the broker and drops its connection. Gives a list with it."""

    def hold(kind):
        held, send = [], Connection.send

        def intercept(connection, request, *arguments, **options):
            if isinstance(request, kind) and not held:
                held.append(request)
                raise errors.KafkaConnectionError("reset by peer")
            return send(connection, request, *arguments, **options)

        monkeypatch.setattr(Connection, "send", intercept)
        return held

    return hold


async def deliver(rig, request):
    await rig.broker._link.send(await rig.broker._coordinator(), request)


async def test_an_end_of_transaction_that_arrives_late_does_not_commit_half_of_the_next(rig, hold):
    (partition,), held = await rig.topic(), hold(EndTxnRequest)
    producer = await rig.transactional()
    await producer.send({partition: outgoing("first")})
    try:
        await producer.commit({partition: Committed(1, "")})
    except Unavailable:
        producer = await rig.transactional()
    await producer.send({partition: outgoing("whole")})
    await producer.commit({partition: Committed(2, "")})

    await producer.send({partition: outgoing("torn")})
    await deliver(rig, held[0])
    await rig.transactional()
    end = (await rig.broker.end_offsets([partition], committed=False))[partition]
    assert values_of(await rig.read(partition, 0, end))[-1] == "whole"


async def test_offsets_that_got_no_answer_end_the_producer(rig, hold):
    """Arriving late, they would replace those of a later transaction."""
    (partition,), producer = await rig.topic(), await rig.transactional()
    hold(TxnOffsetCommitRequest)
    with pytest.raises(Unavailable, match="lost the connection"):
        await producer.commit({partition: Committed(1, "")})


async def test_a_plain_commit_that_got_no_answer_says_so(rig, hold):
    (partition,) = await rig.topic()
    worker = await rig.alone(partition.topic)
    hold(OffsetCommitRequest)
    with pytest.raises(Unavailable, match="lost the connection"):
        await worker.consumer.commit({partition: Committed(1, "")})
    await worker.consumer.commit({partition: Committed(2, "")})
    assert await rig.broker.committed([partition]) == {partition: Committed(2, "")}


async def test_settled_offsets_wait_for_a_transaction_that_holds_some(rig):
    (partition, untouched), spy = await rig.topic(2), Spy()
    producer = await (await rig.connect(clients=spy)).producer(f"{rig.prefix}-writer")
    await producer.commit({partition: Committed(1, "one")})
    await spy.producers[0].begin_transaction()
    await spy.producers[0].send_offsets_to_transaction({TopicPartition(*partition): (2, "two")}, rig.prefix)
    reading = asyncio.create_task(rig.broker.committed([partition, untouched], settled=True))
    await long_enough()
    assert not reading.done()
    assert await rig.broker.committed([partition]) == {partition: Committed(1, "one")}
    await producer.commit({})
    assert await reading == {partition: Committed(2, "two")}

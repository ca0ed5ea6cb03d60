"""Producers, transactions and `read`, on both brokers."""

import asyncio
from contextlib import aclosing

import pytest

from asyncstreams._broker.protocol import (
    HEADER_OVERHEAD,
    RECORD_OVERHEAD,
    Committed,
    Fenced,
    MetadataTooLarge,
    OutOfRange,
    Refused,
    Unavailable,
)
from tests.broker.test_contract_support import (
    PATIENCE,
    TIMESTAMP,
    becomes,
    long_enough,
    outgoing,
    rig_on_both_brokers,
    values_of,
)

rig = rig_on_both_brokers()


async def ends(rig, partition):
    """The committed end, and the uncommitted one."""
    return [(await rig.broker.end_offsets([partition], committed=level))[partition] for level in (True, False)]


async def test_records_come_back_as_they_were_sent(rig):
    [partition] = await rig.topic()
    sent = [
        (b"key", b"value", TIMESTAMP, [("twice", b"1"), ("twice", b""), ("nöne", None)]),
        (None, b"", TIMESTAMP - 5000, []),
        (b"", None, 0, []),
    ]
    assert await (await rig.broker.producer()).send({partition: sent}) == {partition: 3}
    records = [record for fetched in await rig.read(partition, 0, 3) for record in fetched.records]
    assert [record.offset for record in records] == [0, 1, 2]
    assert [(r.key, r.value, r.timestamp, [tuple(h) for h in r.headers]) for r in records] == sent


async def test_a_send_of_any_length_keeps_its_order(rig):
    long, short = await rig.topic(2, {"max.message.bytes": "20000"})
    many = [f"{number:0100}" for number in range(3000)]
    producer = await rig.broker.producer()
    assert await producer.send({long: outgoing(*many), short: outgoing("a")}) == {long: 3000, short: 1}
    assert await producer.send({short: outgoing("b", "c")}) == {short: 3}
    assert values_of(await rig.read(long, 0, 3000)) == many


async def test_records_that_just_fit_are_taken_and_a_larger_one_is_refused(rig):
    [partition] = await rig.topic(config={"max.message.bytes": "2000"})
    room = 2000 - RECORD_OVERHEAD - len(b"key") - 2 * (HEADER_OVERHEAD + len("name") + 200)
    fitting = (b"key", bytes(room), TIMESTAMP, [("name", bytes(200))] * 2)
    producer = await rig.broker.producer()
    assert await producer.send({partition: [fitting] * 3}) == {partition: 3}
    with pytest.raises(Refused):
        await producer.send({partition: [(b"key", bytes(2000), TIMESTAMP, ())]})
    assert await ends(rig, partition) == [3, 3]


async def test_a_compacted_topic_refuses_a_null_key(rig):
    [partition] = await rig.topic(config={"cleanup.policy": "compact"})
    with pytest.raises(Refused):
        await (await rig.broker.producer()).send({partition: [(None, b"value", TIMESTAMP, ())]})
    assert await ends(rig, partition) == [0, 0]


async def test_read_keeps_to_its_bounds(rig):
    [partition] = await rig.topic()
    assert values_of(await rig.read(partition, 0, 0)) == []
    await rig.write(partition, "a", "b", "c", "d")
    fetches = await rig.read(partition, 1, 3)
    assert values_of(fetches) == ["b", "c"]
    assert fetches[-1].position == 3
    assert all(fetched.partition == partition and fetched.end >= fetched.position for fetched in fetches)
    assert values_of(await rig.read(partition, 4, 4)) == []
    with pytest.raises(OutOfRange):
        await rig.read(partition, 5, 6)


async def test_read_without_an_end_follows_the_log(rig):
    [partition] = await rig.topic()
    async with asyncio.timeout(PATIENCE), aclosing(rig.broker.read(partition, 0, None)) as reading:

        async def next_records():
            while not (fetched := await anext(reading)).records:
                pass
            return values_of([fetched]), fetched.position, fetched.end

        for end, value in enumerate("ab", start=1):
            waiting = asyncio.create_task(next_records())
            await rig.write(partition, value)
            assert await waiting == ([value], end, end)


async def test_a_transaction_shows_records_and_offsets_only_once_committed(rig):
    source, one, two = await rig.topic(3)
    producer = await rig.transactional()
    assert await producer.send({one: outgoing("a"), two: outgoing("x")}) == {one: 1, two: 1}
    assert await producer.send({one: outgoing("b")}) == {one: 2}
    assert await ends(rig, one) == [0, 2]
    assert values_of(await rig.read(one, 0, 2, committed=False)) == ["a", "b"]
    await producer.commit({source: Committed(7, "progress")})
    await becomes(lambda: rig.broker.committed([source, one]), {source: Committed(7, "progress")})
    await becomes(lambda: ends(rig, one), [3, 3])
    fetches = await rig.read(one, 0, 3)
    assert (values_of(fetches), fetches[-1].position) == (["a", "b"], 3)
    assert values_of(await rig.read(two, 0, 2)) == ["x"]


async def test_transactions_follow_one_another_with_or_without_records_or_offsets(rig):
    source, sink = await rig.topic(2)
    producer = await rig.transactional()
    await producer.commit({})
    await producer.send({sink: outgoing("a")})
    await producer.commit({})
    await producer.commit({source: Committed(1, "")})
    assert await producer.send({sink: outgoing("b")}) == {sink: 3}
    await producer.commit({source: Committed(2, "last")})
    await rig.transactional()
    assert await rig.broker.committed([source]) == {source: Committed(2, "last")}
    assert await ends(rig, sink) == [4, 4]
    assert await ends(rig, source) == [0, 0]
    only_a_marker = await rig.read(sink, 3, 4)
    assert (values_of(only_a_marker), only_a_marker[-1].position) == ([], 4)


async def test_read_waits_out_an_open_transaction_that_holds_later_records_back(rig):
    [partition] = await rig.topic()
    producer = await rig.transactional()
    await rig.write(partition, "before")
    await producer.send({partition: outgoing("inside")})
    await rig.write(partition, "after")
    assert await ends(rig, partition) == [1, 3]
    reading = asyncio.create_task(rig.read(partition, 0, 3))
    await long_enough()
    assert not reading.done()
    await producer.commit({})
    fetches = await reading
    assert (values_of(fetches), fetches[-1].position) == (["before", "inside", "after"], 3)


async def test_closing_leaves_a_transaction_open_and_the_next_producer_aborts_it(rig):
    [partition] = await rig.topic()
    await rig.write(partition, "kept")
    producer = await rig.transactional()
    await producer.send({partition: outgoing("lost", "lost too")})
    await producer.close()
    await producer.close()
    assert await ends(rig, partition) == [1, 3]
    await rig.transactional()
    assert await ends(rig, partition) == [4, 4]
    for end in (2, 3, 4):
        fetches = await rig.read(partition, 0, end)
        assert (values_of(fetches), fetches[-1].position) == (["kept"], end)
    assert values_of(await rig.read(partition, 2, 4)) == []
    assert values_of(await rig.read(partition, 0, 4, committed=False)) == ["kept", "lost", "lost too"]


async def test_an_abort_spares_another_transaction_woven_through_it(rig):
    [partition] = await rig.topic()
    loser, winner = await rig.transactional("loser"), await rig.transactional("winner")
    for producer, value in [(loser, "x"), (winner, "a"), (loser, "y"), (winner, "b")]:
        await producer.send({partition: outgoing(value)})
    await rig.transactional("loser")
    assert await ends(rig, partition) == [1, 5]
    await winner.commit({})
    assert values_of(await rig.read(partition, 0, 6)) == ["a", "b"]


@pytest.mark.parametrize("began", [True, False], ids=["in a transaction", "between transactions"])
@pytest.mark.parametrize("attempt", ["send", "commit"])
async def test_a_fenced_producer_changes_nothing(rig, began, attempt):
    source, sink = await rig.topic(2)
    zombie = await rig.transactional()
    if began:
        await zombie.send({sink: outgoing("zombie")})
    heir = await rig.transactional()
    with pytest.raises(Fenced):
        await (
            zombie.send({sink: outgoing("late")}) if attempt == "send" else zombie.commit({source: Committed(9, "")})
        )
    await zombie.close()
    end = (await heir.send({sink: outgoing("heir")}))[sink]
    await heir.commit({})
    assert values_of(await rig.read(sink, 0, end + 1)) == ["heir"]
    assert await rig.broker.committed([source]) == {}


async def test_oversized_metadata_fails_the_whole_transaction(rig):
    small, large, sink = await rig.topic(3)
    producer = await rig.transactional()
    await producer.commit({large: Committed(1, "m" * 4096)})
    await producer.send({sink: outgoing("lost")})
    with pytest.raises(MetadataTooLarge):
        await producer.commit({small: Committed(2, ""), large: Committed(2, "m" * 4097)})
    await producer.close()
    await rig.transactional()
    assert await rig.broker.committed([small, large]) == {large: Committed(1, "m" * 4096)}
    assert values_of(await rig.read(sink, 0, 2)) == []


async def test_a_cancelled_commit_is_all_or_nothing_once_the_next_producer_starts(rig):
    source, sink = await rig.topic(2)
    producer = await rig.transactional()
    await producer.send({sink: outgoing("a")})
    committing = asyncio.create_task(producer.commit({source: Committed(1, "")}))
    for _ in range(2):
        await asyncio.sleep(0)
    committing.cancel()
    with pytest.raises(asyncio.CancelledError):
        await committing
    await producer.close()
    await rig.transactional()
    outcome = values_of(await rig.read(sink, 0, 2)), await rig.broker.committed([source])
    assert outcome in [([], {}), (["a"], {source: Committed(1, "")})]


async def test_closing_the_broker_closes_its_producers_and_readers(rig):
    [partition] = await rig.topic()
    broker = await rig.connect()
    producer = await broker.producer()
    reading = broker.read(partition, 0, None)
    assert (await anext(reading))[2:4] == (0, 0)
    waiting = asyncio.create_task(anext(reading))
    await asyncio.sleep(0)
    async with asyncio.timeout(2):
        await broker.close()
    with pytest.raises(Unavailable):
        await asyncio.wait_for(waiting, PATIENCE)
    with pytest.raises(Unavailable):
        await producer.send({partition: outgoing("late")})
    assert await ends(rig, partition) == [0, 0]

"""What only the in-memory cluster offers: direct access to its state, and a clock that need not move."""

import asyncio
import tracemalloc

import pytest

from asyncstreams._broker.memory import MemoryCluster
from asyncstreams._broker.protocol import Committed, Fenced, MetadataTooLarge, Partition, Refused
from asyncstreams._testing.virtual_time import START
from tests.broker.test_contract_support import memory_rig, outgoing, values_of


@pytest.fixture
async def rig():
    async with memory_rig() as rig:
        yield rig


def stored(rig, partition, **options):
    return [(record.offset, record.value) for record in rig.cluster.records(partition, **options)]


async def test_nothing_needs_the_clock_and_no_timer_is_left(rig):
    loop = asyncio.get_running_loop()
    source, sink = await rig.topic(2)
    workers = [await rig.join(name, source.topic) for name in "abc"]
    await rig.clock.idle()
    await workers.pop().stop()
    await rig.clock.idle()
    rig.cluster.rebalance("app")
    await rig.clock.idle()
    workers[0].consumer.seek(source, 0)
    await rig.write(source, "a")
    producer = await rig.transactional()
    await producer.send({sink: outgoing("b")})
    await producer.commit({source: Committed(1, "")})
    await rig.clock.idle()
    assert [worker.share.partitions for worker in workers] == [[source], [sink]]
    assert workers[0].values(source) == ["a"]
    assert loop.time() == START
    assert [timer for timer in loop._scheduled if not timer.cancelled()] == []


async def test_records_are_ordered_across_partitions_and_may_jump(rig):
    one, two = await rig.topic(2)
    append = rig.cluster.append
    offsets = [append(two, None, b"a", 1), append(one, None, b"b", 1, offset=10**15), append(two, None, b"c", 1)]
    assert offsets == [0, 10**15, 1]
    merged = sorted(rig.cluster.records(one) + rig.cluster.records(two), key=lambda record: record.sequence)
    assert [record.value for record in merged] == [b"a", b"b", b"c"]
    assert values_of(await rig.read(one, 0, 10**15 + 1)) == ["b"]
    with pytest.raises(ValueError, match="below the end"):
        append(one, None, b"d", 1, offset=5)
    with pytest.raises(Refused, match=r"missing\[0\] does not exist"):
        append(Partition("missing", 0), None, b"d", 1)


async def test_trim_frees_memory(rig):
    [partition] = await rig.topic()
    tracemalloc.start()
    try:
        for _ in range(20):
            producer = await rig.transactional()
            await producer.send({partition: [(None, bytes(1000), 1, ()) for _ in range(500)]})
            rig.cluster.trim(partition, rig.cluster.end_offset(partition, committed=False))
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held < 200_000


async def test_compaction_keeps_each_keys_last_stable_record(rig):
    [partition] = await rig.topic()
    for key, value in [(b"a", b"1"), (b"b", b"1"), (b"a", b"2"), (b"b", None)]:
        rig.cluster.append(partition, key, value, 1)
    for value in (b"aborted", b"open"):
        producer = await rig.transactional()
        await producer.send({partition: [(b"a", value, 1, ())]})
    rig.cluster.compact(partition)
    assert stored(rig, partition, committed=False) == [(2, b"2"), (3, None), (6, b"open")]
    await producer.commit({})
    rig.cluster.compact(partition, tombstones=False)
    assert stored(rig, partition) == [(6, b"open")]
    assert (rig.cluster.start_offset(partition), rig.cluster.end_offset(partition)) == (0, 8)


async def test_watchers_hear_of_records_when_they_become_visible(rig):
    [partition] = await rig.topic()
    heard = []
    stop = rig.cluster.watch(lambda changed: heard.append(stored(rig, changed)))
    producer = await rig.transactional()
    await producer.send({partition: outgoing("a")})
    assert heard == []
    await producer.commit({})
    stop()
    await rig.write(partition, "b")
    assert heard == [[(0, b"a")]]


async def test_a_feeder_can_wait_for_the_groups_fetches(rig):
    [partition] = await rig.topic()
    await rig.write(partition, "a", "b")
    worker = await rig.alone(partition.topic)
    waiting = asyncio.create_task(rig.cluster.wait_fetched("app", partition, 2))
    worker.consumer.seek(partition, 1)
    worker.consumer.pause(partition)
    await rig.clock.idle()
    assert (waiting.done(), rig.cluster.fetch_position("app", partition)) == (False, 1)
    worker.consumer.resume(partition)
    await waiting
    assert rig.cluster.fetch_position("app", partition) == 2


async def test_expecting_more_raises_only_the_fetched_end(rig):
    [partition] = await rig.topic()
    await rig.write(partition, "a")
    rig.cluster.expect_more(partition, True)
    worker = await rig.alone(partition.topic)
    worker.consumer.seek(partition, 0)
    await rig.clock.idle()
    assert await rig.broker.end_offsets([partition], committed=True) == {partition: 1}
    rig.cluster.expect_more(partition, False)
    await rig.clock.idle()
    assert [(fetched.position, fetched.end) for fetched in worker.fetched(partition)] == [(1, 2), (1, 1)]


async def test_a_transaction_times_out_a_minute_after_it_began(rig):
    [partition] = await rig.topic()
    producer = await rig.transactional()
    await rig.clock.advance(1000)
    await producer.send({partition: outgoing("a")})
    await rig.clock.advance(59)
    await producer.send({partition: outgoing("b")})
    assert rig.cluster.end_offset(partition) == 0
    await rig.clock.advance(1)
    assert (rig.cluster.end_offset(partition), stored(rig, partition)) == (3, [])
    with pytest.raises(Fenced):
        await producer.commit({})


async def test_late_markers_are_written_after_their_delay_or_by_the_next_producer(rig):
    source, sink = await rig.topic(2)
    rig.cluster.marker_delay = 1
    producer = await rig.transactional()
    for count, settle in enumerate([lambda: rig.clock.advance(1), rig.transactional], start=1):
        await producer.send({sink: outgoing("a")})
        await producer.commit({source: Committed(count, "")})
        assert len(stored(rig, sink)) == count - 1
        assert rig.cluster.committed("app", source) != Committed(count, "")
        await settle()
        assert (len(stored(rig, sink)), rig.cluster.committed("app", source)) == (count, Committed(count, ""))


async def test_the_offset_sent_last_wins_over_a_transaction_that_ends_later(rig):
    [partition] = await rig.topic()
    rig.cluster.marker_delay = 1
    await (await rig.transactional()).commit({partition: Committed(9, "")})
    rig.cluster.set_committed("app", partition, Committed(2, ""))
    await rig.clock.advance(1)
    assert rig.cluster.committed("app", partition) == Committed(2, "")


def test_the_clusters_limits_can_be_set():
    cluster, partition = MemoryCluster(metadata_limit=2, max_message_bytes=100), Partition("topic", 0)
    cluster.create_topic("topic", 1)
    cluster.append(partition, b"ab", b"cd", 1)
    with pytest.raises(Refused, match="101 bytes"):
        cluster.append(partition, b"ab", b"cde", 1)
    with pytest.raises(MetadataTooLarge):
        cluster.group("app").offsets.commit({partition: Committed(0, "abc")})


async def test_a_producer_refuses_what_the_protocol_forbids(rig):
    [partition] = await rig.topic()
    with pytest.raises(RuntimeError, match="without a transactional id"):
        await (await rig.broker.producer()).commit({})
    producer = await rig.broker.producer()
    with pytest.raises(RuntimeError, match="empty sequence"):
        await producer.send({partition: []})
    with pytest.raises(RuntimeError, match="after one that failed"):
        await producer.send({partition: outgoing("a")})
    producer = await rig.broker.producer()
    both = await asyncio.gather(*(producer.send({partition: outgoing(v)}) for v in "ab"), return_exceptions=True)
    assert (both[0], type(both[1])) == ({partition: 1}, RuntimeError)

"""What one member of a group is delivered, on both brokers."""

import asyncio

from asyncstreams._broker.protocol import Committed
from tests.broker.test_contract_support import long_enough, outgoing, rig_on_both_brokers

rig = rig_on_both_brokers()


async def test_a_partition_is_silent_until_its_seek_whatever_was_committed(rig):
    sought, silent = await rig.topic(2)
    for partition in (sought, silent):
        await rig.write(partition, "a", "b", "c")
    await (await rig.transactional()).commit({sought: Committed(2, ""), silent: Committed(1, "")})
    worker = await rig.alone(sought.topic)
    worker.consumer.resume(silent)
    worker.consumer.seek(sought, 1)
    await worker.until_at(sought, 3)
    await long_enough()
    assert worker.values(sought) == ["b", "c"]
    assert worker.fetched(sought)[-1].end == 3
    assert worker.fetched(silent) == []


async def test_a_quiet_partition_reports_its_end_and_then_only_news(rig):
    [partition] = await rig.topic()
    worker = await rig.alone(partition.topic)
    assert not worker.consumer.in_touch(partition)
    worker.consumer.seek(partition, 0)
    await worker.until(lambda: worker.polls and worker.consumer.in_touch(partition))
    await long_enough()
    assert [[(list(f.records), f.position, f.end) for f in poll] for poll in worker.polls] == [[([], 0, 0)]]
    await rig.write(partition, "a")
    await worker.until_at(partition, 1)
    assert worker.values(partition) == ["a"]


async def test_polls_keep_to_the_limit_and_serve_every_partition(rig):
    long, short = await rig.topic(2)
    many = [str(number) for number in range(2000)]
    await rig.write(long, *many)
    await rig.write(short, *many[:20])
    worker = await rig.alone(long.topic, limit=7)
    for partition in (long, short):
        worker.consumer.seek(partition, 0)
    await worker.until_at(long, 2000)
    await worker.until_at(short, 20)
    assert (worker.values(long), worker.values(short)) == (many, many[:20])
    for poll in worker.polls:
        assert len({fetched.partition for fetched in poll}) == len(poll)
    for fetched in worker.fetched(long):
        assert len(fetched.records) <= 7
        assert fetched.end == 2000
        assert not fetched.records or fetched.position == fetched.records[-1].offset + 1
    served = [fetched.partition for poll in worker.polls for fetched in poll if fetched.records]
    assert served[-1] == long, "the short partition waited for the whole of the long one"


async def paused_after_one_poll(rig, partition):
    """A worker that holds the first two records, while the rest have been fetched and not delivered."""
    await rig.write(partition, *"abcdef")
    worker = await rig.alone(partition.topic)
    poll = worker.consumer.poll

    async def poll_and_pause(_):
        results = await poll(2)
        if any(fetched.records for fetched in results):
            worker.consumer.pause(partition)
            worker.consumer.poll = poll
        return results

    worker.consumer.poll = poll_and_pause
    worker.consumer.seek(partition, 6)  # Ends the poll that is already waiting.
    await worker.until_at(partition, 6)
    worker.consumer.seek(partition, 0)
    await worker.until_at(partition, 2)
    return worker


async def test_pause_stops_one_partition_and_resume_loses_nothing(rig):
    paused, flowing = await rig.topic(2)
    worker = await paused_after_one_poll(rig, paused)
    await rig.write(paused, "g")
    await rig.write(flowing, "x")
    worker.consumer.seek(flowing, 0)
    await worker.until_at(flowing, 1)
    await long_enough()
    assert worker.values(paused) == list("ab")
    worker.consumer.resume(paused)
    await worker.until_at(paused, 7)
    assert worker.values(paused) == list("abcdefg")


async def test_seek_ends_a_pause_and_drops_what_was_fetched(rig):
    [partition] = await rig.topic()
    worker = await paused_after_one_poll(rig, partition)
    worker.consumer.seek(partition, 0)
    await asyncio.sleep(0)
    worker.polls.clear()
    worker.consumer.seek(partition, 4)
    await worker.until_at(partition, 6)
    assert worker.values(partition) == list("ef")


async def test_markers_and_aborted_batches_move_the_position(rig):
    [partition] = await rig.topic()
    worker = await rig.alone(partition.topic)
    worker.consumer.seek(partition, 0)
    producer = await rig.transactional()
    await producer.send({partition: outgoing("a")})
    await producer.commit({})
    await worker.until_at(partition, 2)
    await producer.send({partition: outgoing("x", "y")})
    await long_enough()
    assert worker.fetched(partition)[-1][2:4] == (2, 2)
    await rig.transactional()
    await worker.until_at(partition, 5)
    assert worker.values(partition) == ["a"]
    assert all(fetched.end >= fetched.position for fetched in worker.fetched(partition))


async def test_read_uncommitted_is_not_held_back(rig):
    [partition] = await rig.topic()
    await (await rig.transactional()).send({partition: outgoing("x", "y")})
    worker = await rig.alone(partition.topic, broker=await rig.connect(isolation_level="read_uncommitted"))
    worker.consumer.seek(partition, 0)
    await worker.until_at(partition, 2)
    assert (worker.values(partition), worker.fetched(partition)[-1].end) == (["x", "y"], 2)
    await rig.transactional()
    await worker.until_at(partition, 3)


async def test_a_seek_into_an_open_transaction_is_in_range(rig):
    [partition] = await rig.topic()
    producer = await rig.transactional()
    await producer.send({partition: outgoing("a", "b")})
    worker = await rig.alone(partition.topic)
    worker.consumer.seek(partition, 1)
    await long_enough()
    await producer.commit({})
    await worker.until_at(partition, 3)
    assert worker.values(partition) == ["b"]
    assert all(f.end >= f.position and not f.out_of_range for f in worker.fetched(partition))


async def test_an_offset_out_of_range_is_reported_once_and_silences_only_its_partition(rig):
    below, above, sound = await rig.topic(3)
    for partition in (below, above, sound):
        await rig.write(partition, "a", "b")
    await rig.broker.trim({below: 1})
    worker = await rig.alone(below.topic)
    for partition, offset in [(below, 0), (above, 3), (sound, 0)]:
        worker.consumer.seek(partition, offset)
    await worker.until(lambda: worker.fetched(below) and worker.fetched(above))
    await worker.until_at(sound, 2)
    await rig.write(above, "c", "d")
    worker.consumer.resume(above)
    await long_enough()
    for partition, offset in [(below, 0), (above, 3)]:
        [fetched] = worker.fetched(partition)
        assert (fetched.out_of_range, fetched.position, list(fetched.records)) == (True, offset, [])
        assert fetched.end >= offset
    worker.consumer.seek(below, 1)
    await worker.until_at(below, 2)
    assert worker.values(below) == ["b"]

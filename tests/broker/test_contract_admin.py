"""Topics and their settings, on both brokers."""

import asyncio

import pytest

from asyncstreams._broker.protocol import Committed, OutOfRange, Partition, Refused, TopicSpec
from tests.broker.test_contract_support import TIMESTAMP, becomes, outgoing, rig_on_both_brokers, values_of

rig = rig_on_both_brokers()


async def test_created_topics_are_listed_and_those_that_exist_are_left_alone(rig):
    one, two = f"{rig.prefix}-one", f"{rig.prefix}-two"
    await rig.broker.create_topics([TopicSpec(one, 2, {})])
    await rig.broker.create_topics([TopicSpec(one, 5, {"cleanup.policy": "compact"}), TopicSpec(two, 1, {})])
    topics = await rig.broker.topics()
    assert (topics[one], topics[two]) == (2, 1)
    assert "__consumer_offsets" not in topics
    assert "__transaction_state" not in topics
    defaults = {
        "cleanup.policy": "delete",
        "max.message.bytes": "1048588",
        "retention.ms": "604800000",
        "delete.retention.ms": "86400000",
    }
    config = await rig.broker.topic_config(one)
    assert {name: config[name] for name in defaults} == defaults


async def test_a_topic_has_the_settings_it_was_made_with(rig):
    given = {"cleanup.policy": "compact", "max.message.bytes": "2000"}
    [partition] = await rig.topic(config=given)
    assert (await rig.broker.topic_config(partition.topic)).items() >= given.items()


async def test_names_that_kafka_does_not_take_are_refused(rig):
    await rig.topic(name="a.b")
    for name in ("a b", "a_b"):
        with pytest.raises(Refused):
            await rig.topic(name=name)


async def test_asking_about_a_missing_topic_is_refused_and_creates_nothing(rig):
    missing = f"{rig.prefix}-missing"
    partition, broker, producer = Partition(missing, 0), rig.broker, await rig.broker.producer()
    outcomes = await asyncio.gather(
        broker.topic_config(missing),
        broker.grow_topic(missing, 2),
        broker.trim({partition: 0}),
        broker.start_offsets([partition]),
        broker.end_offsets([partition], committed=True),
        producer.send({partition: outgoing("a")}),
        return_exceptions=True,
    )
    assert [type(outcome) for outcome in outcomes] == [Refused] * 6
    assert await broker.committed([partition]) == {}
    assert missing not in await rig.broker.topics()


async def test_a_topic_grows_and_never_shrinks(rig):
    [first] = await rig.topic()
    await rig.write(first, "before")
    for count in (3, 3, 2):
        await rig.broker.grow_topic(first.topic, count)
    assert (await rig.broker.topics())[first.topic] == 3
    assert await rig.write(Partition(first.topic, 2), "after") == 1


async def test_a_deleted_topic_takes_its_records_and_commits_along(rig):
    [partition] = await rig.topic()
    await rig.write(partition, "old")
    await (await rig.transactional()).commit({partition: Committed(1, "")})
    await becomes(lambda: rig.broker.committed([partition]), {partition: Committed(1, "")})
    await rig.broker.delete_topics([partition.topic, f"{rig.prefix}-missing"])
    assert partition.topic not in await rig.broker.topics()
    await rig.topic()
    assert await rig.broker.end_offsets([partition], committed=False) == {partition: 0}
    await becomes(lambda: rig.broker.committed([partition]), {})


async def test_trim_moves_the_start_and_never_back(rig):
    trimmed, untouched = await rig.topic(2)
    await rig.write(trimmed, "a", "b", "c")
    for offset in (2, 1):
        await rig.broker.trim({trimmed: offset})
        assert await rig.broker.start_offsets([trimmed, untouched]) == {trimmed: 2, untouched: 0}
    assert values_of(await rig.read(trimmed, 2, 3)) == ["c"]
    with pytest.raises(OutOfRange):
        await rig.read(trimmed, 1, 3)
    await rig.broker.trim({trimmed: 3})
    assert await rig.broker.start_offsets([trimmed]) == await rig.broker.end_offsets([trimmed], committed=True)


async def test_trim_is_refused_past_the_end_and_on_a_compacted_topic(rig):
    [plain], [compacted] = await rig.topic(), await rig.topic(config={"cleanup.policy": "compact"}, name="compacted")
    await rig.write(compacted, "a")
    for partition in (plain, compacted):
        with pytest.raises(Refused):
            await rig.broker.trim({partition: 1})
    assert await rig.broker.start_offsets([plain, compacted]) == {plain: 0, compacted: 0}


async def test_asking_for_nothing_gives_nothing(rig):
    broker = rig.broker
    await broker.create_topics([])
    await broker.delete_topics([])
    await broker.trim({})
    assert await broker.start_offsets([]) == await broker.end_offsets([], committed=True) == {}
    assert await broker.committed([]) == {}


async def test_a_group_that_never_existed_is_empty_and_can_be_deleted(rig):
    partitions = await rig.topic()
    await rig.broker.delete_group()
    assert await rig.broker.group_members() == 0
    assert await rig.broker.committed(partitions) == {}


async def test_offsets_at_gives_the_first_record_that_is_as_late_or_else_the_end(rig):
    [partition] = await rig.topic(config={"retention.ms": "-1"})
    producer = await rig.broker.producer()
    await producer.send({partition: [(b"key", b"", TIMESTAMP + after, ()) for after in (10, 30, 20, 40)]})
    found = [await rig.broker.offsets_at([partition], TIMESTAMP + after) for after in (0, 10, 20, 31, 41)]
    assert [each[partition] for each in found] == [0, 0, 1, 3, 4]
    assert await rig.broker.offsets_at([partition], -1) == {partition: 0}
    await rig.broker.trim({partition: 2})
    assert await rig.broker.offsets_at([partition], TIMESTAMP) == {partition: 2}


async def test_offsets_are_set_from_outside_only_while_the_group_is_empty(rig):
    [partition] = await rig.topic()
    await rig.broker.set_committed({partition: Committed(2, "before")})
    worker = await rig.alone(partition.topic)
    with pytest.raises(Refused, match="has members"):
        await rig.broker.set_committed({partition: Committed(5, "")})
    assert await rig.broker.committed([partition]) == {partition: Committed(2, "before")}
    await worker.stop()
    await rig.broker.set_committed({partition: Committed(1, "after")})
    assert await rig.broker.committed([partition]) == {partition: Committed(1, "after")}

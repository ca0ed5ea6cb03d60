"""Rebalances and commits, on both brokers."""

import asyncio
import json

import pytest

from asyncstreams._broker.protocol import Committed, Fenced, MetadataTooLarge, Partition, Refused
from tests.broker.test_contract_support import PATIENCE, Worker, becomes, long_enough, rig_on_both_brokers

rig = rig_on_both_brokers()


def changes(worker):
    return [call for call in worker.calls if call != "describe"]


async def test_two_members_share_the_partitions_until_one_leaves(rig):
    partitions = await rig.topic(3)
    first = await rig.alone(partitions[0].topic)
    began = first.generation
    assert sorted(first.share.partitions) == partitions

    second = await rig.join("b", partitions[0].topic)
    for worker in (first, second):
        await worker.until_among("a", "b")
        assert json.loads(worker.share.data)["you"] == worker.name
        assert worker.generation == began + 1
        assert await worker.consumer.confirm()
    assert (sorted(first.share.partitions), list(second.share.partitions)) == (partitions[::2], [partitions[1]])
    assert await rig.broker.group_members() == 2

    async with asyncio.timeout(2):
        await second.stop()
    assert await rig.broker.group_members() == 1
    await first.until_among("a")
    assert (sorted(first.share.partitions), first.generation) == (partitions, began + 2)
    assert changes(first) == ["assigned", "revoked", "assigned", "revoked", "assigned"]
    assert first.calls.count("describe") >= 3
    assert changes(second) == ["assigned"]


async def test_the_leader_is_told_of_every_members_topics_that_exist(rig):
    [one], two = await rig.topic(name="one"), await rig.topic(2, name="two")
    missing = f"{rig.prefix}-missing"
    leader = await rig.alone(one.topic, missing)
    assert leader.counts == {one.topic: 1}

    def assign_nothing(members, counts):
        shares = Worker.assign(leader, members, counts)
        return {member: share._replace(partitions=[]) for member, share in shares.items()}

    leader.assign = assign_nothing
    follower = await rig.join("b", two[0].topic)
    await follower.until_among("a", "b")
    assert leader.counts == {one.topic: 1, two[0].topic: 2}
    assert list(follower.share.partitions) == []
    assert missing not in await rig.broker.topics()


async def test_subscribe_rebalances_on_fresh_counts_even_from_a_follower(rig):
    topic = (await rig.topic(2))[0].topic
    leader = await rig.alone(topic)
    follower = await rig.join("b", topic)
    for worker in (leader, follower):
        await worker.until_among("a", "b")
    await rig.broker.grow_topic(topic, 4)
    generation = follower.generation
    follower.consumer.subscribe([topic])
    for worker in (leader, follower):
        await worker.until_after(generation)
    assert sorted([*leader.share.partitions, *follower.share.partitions]) == [Partition(topic, n) for n in range(4)]


async def test_a_consumer_joins_only_when_it_subscribes_and_leaves_with_its_broker(rig):
    [partition] = await rig.topic()
    broker, worker = await rig.connect(), Worker("a")
    consumer = await broker.consumer(worker)
    await long_enough()
    assert (await rig.broker.group_members(), worker.calls) == (0, [])
    worker = await rig.alone(partition.topic, broker=broker)
    await consumer.close()
    assert await rig.broker.group_members() == 1
    worker.polling.cancel()
    await asyncio.wait([worker.polling])
    async with asyncio.timeout(2):
        await broker.close()
    assert await rig.broker.group_members() == 0
    assert changes(worker) == ["assigned"]


async def test_a_rebalance_silences_kept_partitions_and_ignores_seeks_made_in_it(rig):
    [partition] = await rig.topic()
    await rig.write(partition, "a")
    worker = await rig.alone(partition.topic)
    worker.consumer.seek(partition, 0)
    await worker.until_at(partition, 1)

    async def meddle():
        await rig.write(partition, "b")
        worker.consumer.pause(partition)
        worker.consumer.seek(partition, 0)
        worker.consumer.resume(partition)
        await long_enough()

    generation, worker.on_revoked = worker.generation, meddle
    worker.consumer.subscribe([partition.topic])
    await worker.until_after(generation)
    await long_enough()
    assert (worker.values(partition), worker.generation) == (["a"], generation + 1)
    worker.consumer.seek(partition, 1)
    await worker.until_at(partition, 2)
    assert worker.values(partition) == ["a", "b"]


async def test_the_next_owner_waits_for_revoked_and_sees_its_commit(rig):
    _, moving = await rig.topic(2)
    first = await rig.alone(moving.topic)
    confirmed = []

    async def hand_over():
        await long_enough()
        confirmed.append(await first.consumer.confirm())
        await first.consumer.commit({moving: Committed(5, "parting")})

    first.on_revoked = hand_over
    second = await rig.join("b", moving.topic)
    await second.until_among("a", "b")
    assert await second.broker.committed([moving]) == {moving: Committed(5, "parting")}
    await first.until_among("a", "b")
    assert confirmed == [False]


async def test_a_consumer_outside_the_generation_cannot_commit(rig):
    [partition] = await rig.topic()
    await rig.alone(partition.topic)
    outsider = await (await rig.connect()).consumer(Worker("c"))
    with pytest.raises(Fenced):
        await outsider.commit({partition: Committed(1, "")})
    assert not await outsider.confirm()
    assert await rig.broker.committed([partition]) == {}


async def test_commits_keep_their_metadata_may_go_back_and_belong_to_one_group(rig):
    one, two, never = await rig.topic(3)
    worker = await rig.alone(one.topic)
    await worker.consumer.commit({one: Committed(9, "nine"), two: Committed(0, "")})
    await worker.consumer.commit({one: Committed(4, "m" * 4096)})
    assert await rig.broker.committed([one, two, never]) == {one: Committed(4, "m" * 4096), two: Committed(0, "")}
    assert await (await rig.connect(group=f"{rig.prefix}-other")).committed([one]) == {}


async def test_an_empty_commit_does_nothing(rig):
    [partition] = await rig.topic()
    worker = await rig.alone(partition.topic)
    await worker.consumer.commit({})
    assert await rig.broker.committed([partition]) == {}


async def test_a_commit_for_a_partition_that_has_moved_is_fenced_and_a_rebalance_follows(rig):
    kept, moved = await rig.topic(2)
    first = await rig.alone(kept.topic)
    await rig.join("b", kept.topic)
    await first.until_among("a", "b")
    generation = first.generation
    with pytest.raises(Fenced):
        await first.consumer.commit({kept: Committed(1, ""), moved: Committed(1, "")})
    await first.until_after(generation)
    assert await rig.broker.committed([kept, moved]) == {}


@pytest.mark.parametrize("during", ["describe", "assign", "assigned"])
async def test_a_subscribe_in_the_middle_of_a_rebalance_is_not_lost(rig, during):
    [one], [two] = await rig.topic(name="one"), await rig.topic(name="two")
    worker = Worker("a")
    method = getattr(worker, during)

    def subscribe_once(*arguments):
        setattr(worker, during, method)
        worker.consumer.subscribe([one.topic, two.topic])
        return method(*arguments)

    setattr(worker, during, subscribe_once)
    await rig.join(worker, one.topic)
    await worker.until(lambda: worker.share and sorted(worker.share.partitions) == [one, two])


async def test_oversized_metadata_is_refused_and_the_consumer_lives_on(rig):
    small, large = await rig.topic(2)
    worker = await rig.alone(small.topic)
    with pytest.raises(MetadataTooLarge):
        await worker.consumer.commit({small: Committed(1, ""), large: Committed(1, "m" * 4097)})
    assert await rig.broker.committed([small, large]) == {small: Committed(1, "")}
    await worker.consumer.commit({large: Committed(2, "short")})
    assert await rig.broker.committed([large]) == {large: Committed(2, "short")}
    assert changes(worker) == ["assigned"]


async def test_a_group_can_be_deleted_only_once_it_is_empty(rig):
    [partition] = await rig.topic()
    worker = await rig.alone(partition.topic)
    await worker.consumer.commit({partition: Committed(3, "")})
    with pytest.raises(Refused):
        await rig.broker.delete_group()
    await worker.stop()
    assert await rig.broker.committed([partition]) == {partition: Committed(3, "")}
    await rig.broker.delete_group()
    await becomes(lambda: rig.broker.committed([partition]), {})


@pytest.mark.parametrize("method", ["describe", "assign", "assigned", "revoked"])
async def test_poll_raises_what_the_member_raised(rig, method):
    [partition] = await rig.topic()

    def fail(*_):
        raise ZeroDivisionError(method)

    worker = Worker("a")
    setattr(worker, method, fail)
    await rig.join(worker, partition.topic)
    if method == "revoked":
        await worker.until_among("a")
        worker.consumer.subscribe([partition.topic])
    with pytest.raises(ZeroDivisionError, match=method):
        await asyncio.wait_for(worker.polling, PATIENCE)

"""The faults that a test can inject into the in-memory broker."""

import asyncio
import contextlib
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest

from asyncstreams._broker.protocol import Committed, Fenced, Refused, Unavailable
from tests.broker.test_contract_support import memory_rig, outgoing, values_of


@pytest.fixture
async def rig():
    async with memory_rig() as rig:
        yield rig


class Scripted:
    """A network that gives each operation in `faults` to its function, and carries the rest at once."""

    def __init__(self, **faults):
        self.faults = faults

    async def carry(self, request):
        fault = self.faults.get(request.operation)
        return await fault(request) if fault else request.apply()


async def lose(request):
    raise Unavailable("lost")


async def hang(request):
    await asyncio.Event().wait()


async def slow_answer(request):
    answer = request.apply()
    await asyncio.sleep(1)
    return answer


async def pair(rig, network=None):
    """Workers a and b, with one partition each. The network is a's."""
    partitions = await rig.topic(2)
    a = await rig.alone(partitions[0].topic, broker=await rig.connect(network))
    b = await rig.join("b", partitions[0].topic)
    await rig.clock.idle()
    a.consumer.seek(partitions[0], 0)
    await rig.clock.idle()
    return a, b, partitions


@pytest.mark.parametrize(("expire", "delay"), [(False, 10), (True, 0)])
async def test_a_killed_worker_does_nothing_more_and_is_dropped(rig, expire, delay):
    a, b, partitions = await pair(rig)
    producer, calls = await a.broker.producer("writer"), list(a.calls)
    await producer.send({partitions[1]: outgoing("open")})
    a.broker.disconnect(expire=expire)
    await rig.write(partitions[0], "unseen")
    for request in (producer.commit({}), a.consumer.commit({partitions[0]: Committed(1, "")}), a.broker.topics()):
        with pytest.raises(Unavailable):
            await request
    await a.broker.close()
    if delay:
        await rig.clock.advance(delay - 0.001)
        assert b.share.partitions == partitions[1:]
    await rig.clock.advance(0.001 if delay else 0)
    assert b.share.partitions == partitions
    assert (a.calls, a.values(partitions[0])) == (calls, [])
    assert (rig.cluster.end_offset(partitions[1]), rig.cluster.committed("app", partitions[0])) == (0, None)


async def test_a_short_freeze_only_holds_things_up(rig):
    a, _, (partition, _) = await pair(rig)
    generation = a.generation
    a.broker.freeze()
    await rig.write(partition, "held")
    committing = asyncio.create_task(a.consumer.commit({partition: Committed(1, "")}))
    await rig.clock.advance(9)
    assert (a.values(partition), committing.done(), a.consumer.in_touch(partition)) == ([], False, False)
    a.broker.thaw()
    await rig.clock.advance(100)
    await committing
    assert (a.values(partition), a.generation, a.consumer.in_touch(partition)) == (["held"], generation, True)


@pytest.mark.parametrize("learns_by", ["heartbeat", "commit", "confirm"])
async def test_a_long_freeze_makes_a_zombie(rig, learns_by):
    a, b, partitions = await pair(rig)
    generation = a.generation
    a.broker.freeze()
    await rig.write(partitions[0], "stolen")
    await rig.clock.advance(11)
    assert b.share.partitions == partitions
    a.broker.thaw()
    await rig.clock.idle()
    assert (a.values(partitions[0]), a.calls[-1]) == (["stolen"], "assigned")
    if learns_by == "commit":
        with pytest.raises(Fenced):
            await a.consumer.commit({partitions[0]: Committed(1, "")})
    elif learns_by == "confirm":
        assert not await a.consumer.confirm()
    await rig.clock.advance(1)
    assert a.calls[-3:] == ["revoked", "describe", "assigned"]
    assert a.generation == b.generation == generation + 2


async def test_a_dropped_member_sees_a_gap_in_generations_even_if_nobody_else_came(rig):
    worker = await rig.alone((await rig.topic())[0].topic)
    generation = worker.generation
    worker.broker.freeze()
    await rig.clock.advance(11)
    worker.broker.thaw()
    await worker.until_after(generation)
    assert worker.generation == generation + 2


@pytest.mark.parametrize("operation", ["heartbeat", "join", "sync"])
async def test_a_member_that_holds_up_a_rebalance_is_dropped_and_comes_back(rig, operation):
    network = Scripted()
    a, b, partitions = await pair(rig, network)

    async def delay(request):
        await asyncio.sleep(40)
        return request.apply()

    network.faults[operation] = delay
    rig.cluster.rebalance("app")
    await rig.clock.advance(30)
    assert b.share.partitions == partitions
    network.faults.clear()
    await rig.clock.advance(10)
    assert [a.share.partitions, b.share.partitions] == [partitions[:1], partitions[1:]]


async def test_close_gives_up_on_leaving_and_the_session_runs_out(rig):
    a, b, partitions = await pair(rig, Scripted(leave=hang))
    async with asyncio.timeout(2):
        await a.stop()
    assert await rig.broker.group_members() == 2
    await rig.clock.advance(10)
    assert b.share.partitions == partitions


async def test_fetches_are_retried_and_a_long_failure_loses_touch(rig):
    network = Scripted()
    a, _, (partition, _) = await pair(rig, network)
    network.faults.update(fetch=lose, read=lose)
    await rig.write(partition, "a")
    reading = asyncio.create_task(anext(a.broker.read(partition, 0, 1)))
    await rig.clock.advance(6)
    assert (a.consumer.in_touch(partition), reading.done()) == (False, False)
    network.faults.clear()
    await rig.clock.advance(1)
    assert a.consumer.in_touch(partition)
    assert a.values(partition) == values_of([reading.result()]) == ["a"]


@pytest.mark.parametrize("operation", ["fetch", "join"])
async def test_a_refusal_is_fatal(rig, operation):
    async def refuse(request):
        raise Refused("no ACL")

    network = Scripted()
    a, _, (partition, _) = await pair(rig, network)
    network.faults[operation] = refuse
    await rig.write(partition, "a")
    await rig.clock.idle()
    rig.cluster.rebalance("app")
    with pytest.raises(Refused):
        await a.polling


@pytest.mark.parametrize(("meanwhile", "delivered"), [("seek", ["b"]), ("pause", []), ("rebalance", [])])
async def test_a_slow_fetch_delivers_nothing_stale(rig, meanwhile, delivered):
    network = Scripted()
    a, _, (partition, _) = await pair(rig, network)
    network.faults["fetch"] = slow_answer
    await rig.write(partition, "a", "b")
    await rig.clock.advance(0.5)
    {
        "seek": lambda: a.consumer.seek(partition, 1),
        "pause": lambda: a.consumer.pause(partition),
        "rebalance": lambda: rig.cluster.rebalance("app"),
    }[meanwhile]()
    await rig.clock.advance(5)
    assert a.values(partition) == delivered


async def test_a_send_can_land_in_part(rig):
    whole, cut = await rig.topic(2)

    async def lose_a_second_batch(request):
        return await lose(request) if request.partition == cut and rig.cluster.end_offset(cut) else request.apply()

    producer = await (await rig.connect(Scripted(send=lose_a_second_batch))).producer()
    with pytest.raises(Unavailable):
        await producer.send({whole: outgoing("a"), cut: outgoing(*"x" * 1200)})
    await rig.clock.idle()
    assert [rig.cluster.end_offset(partition) for partition in (whole, cut)] == [1, 500]


@pytest.mark.parametrize(
    ("transactional_id", "killed", "error"), [(None, False, None), ("id", False, Fenced), (None, True, Unavailable)]
)
async def test_a_late_send_lands_unless_it_is_fenced_or_its_worker_was_killed(rig, transactional_id, killed, error):
    [partition], held = await rig.topic(), []

    async def time_out(request):
        held.append(request.apply)
        raise Unavailable("timed out")

    broker = await rig.connect(Scripted(send=time_out))
    producer = await broker.producer(transactional_id)
    with pytest.raises(Unavailable):
        await producer.send({partition: outgoing("late")})
    await producer.close()
    await broker.producer(transactional_id)
    if killed:
        broker.disconnect()
    if error:
        with pytest.raises(error):
            held[0]()
    else:
        held[0]()
    assert rig.cluster.end_offset(partition, committed=False) == (0 if error else 1)


class Stormy:
    def __init__(self, chance):
        self.chance = chance
        self.calm = False
        self.trace = []

    async def carry(self, request):
        self.trace.append((asyncio.get_running_loop().time(), request.operation))
        if self.calm:
            return request.apply()
        await asyncio.sleep(self.chance.random())
        fate = self.chance.random()
        if fate < 0.1:
            asyncio.get_running_loop().call_later(self.chance.uniform(0, 5), self.land, request)
        if fate < 0.2:
            raise Unavailable("lost")
        answer = request.apply()
        if fate < 0.3:
            raise Unavailable("answer lost")
        return answer

    def land(self, request):
        with contextlib.suppress(Unavailable):
            request.apply()


async def storm(seed):
    """Batters a group, and checks that it heals. Returns every request that was made, with its time."""
    chance = random.Random(seed)
    network = Stormy(chance)
    async with memory_rig() as rig:
        topics = {(await rig.topic(2, name=name))[0].topic for name in "xyz"}

        async def start(name):
            network.calm = True
            broker = await rig.connect(network)
            network.calm = False
            return await rig.join(name, *topics, broker=broker)

        workers = {name: await start(name) for name in "abc"}
        for _ in range(30):
            worker = workers[chance.choice("abc")]
            action = chance.choice(["freeze", "thaw", "thaw", "subscribe", "kill", "stop"])
            if action == "kill":
                worker.broker.disconnect(expire=chance.random() < 0.5)
            if action in ("kill", "stop"):
                await worker.stop()
                workers[worker.name] = await start(worker.name)
            elif action == "subscribe":
                worker.consumer.subscribe(topics)
            else:
                getattr(worker.broker, action)()
            await asyncio.sleep(chance.uniform(0, 8))
        network.calm = True
        for worker in workers.values():
            worker.broker.thaw()
        await asyncio.sleep(60)
        assert await rig.broker.group_members() == 3
        assert len({partition for worker in workers.values() for partition in worker.share.partitions}) == 6
        for worker in workers.values():
            assert await worker.consumer.confirm()
            changes = [call for call in worker.calls if call != "describe"]
            assert changes == ["assigned", "revoked"] * (len(changes) // 2) + ["assigned"]
    return network.trace


@pytest.mark.parametrize("seed", range(10))
async def test_a_group_heals_after_a_storm(seed):
    assert await storm(seed)


def test_a_seed_gives_the_same_run_in_any_process():
    script = "import asyncio, tests.broker.test_memory_faults as faults; print(asyncio.run(faults.storm(1)))"
    runs = [
        subprocess.check_output(
            [sys.executable, "-c", script], cwd=Path(__file__).parents[2], env=os.environ | {"PYTHONHASHSEED": salt}
        )
        for salt in "12"
    ]
    assert b"sync" in runs[0]
    assert runs[0] == runs[1]

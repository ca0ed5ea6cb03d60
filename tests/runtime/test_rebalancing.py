"""Calls and restores that are under way when partitions move."""

import asyncio

import pytest

from asyncstreams._broker.memory import MemoryBroker
from asyncstreams._broker.protocol import Partition
from asyncstreams._formats import names
from tests.runtime.apps import instant, noting, passing, summing
from tests.runtime.fleet import until
from tests.support.checkers import Bounded, ExactlyOnce, History, KeyOrder, NoLoss, SerialResults

EXACT = (KeyOrder(), NoLoss(), ExactlyOnce(), SerialResults())
either_app = pytest.mark.parametrize("app", [passing, summing])


def keys(count):
    return [f"k{number}" for number in range(count)]


async def test_four_workers_start_a_second_apart_during_a_slow_restore(fleet):
    async def slowly(request):
        await asyncio.sleep(1.5)
        return request.apply()

    fleet.cluster.create_topic("in", 4)
    first = fleet.start(summing(instant))
    fleet.send(*keys(800))
    await fleet.drained()
    await first.stop()

    fleet.send(*keys(800))
    workers = []
    for _ in range(4):
        workers.append(worker := fleet.start(summing(instant)))
        await worker.started()
        worker.network.always("read", slowly)
        await asyncio.sleep(1)
        assert not worker.tasks
    await fleet.drained()

    fleet.history().check(*EXACT)
    assert [len(worker.tasks) for worker in workers] == [1, 1, 1, 1]
    # The task that stayed with the first worker went on restoring through three rebalances.
    assert [lifecycle.takeovers for lifecycle in workers[0].worker.membership.lifecycles.values()] == [1]
    assert workers[0].network.seen["init_producer"] == 4


@either_app
async def test_a_key_waits_for_its_cancelled_call_when_the_partition_comes_back(fleet, app):
    calls, hanging = [], {0, 1, 2, 3, 4, 5}

    async def stubborn(id):
        if id in hanging:
            hanging.remove(id)
            try:
                await asyncio.Event().wait()
            finally:
                await asyncio.sleep(20)

    async def stuck(id):
        await asyncio.Event().wait()

    fleet.cluster.create_topic("in", 2)
    fleet.send(*keys(6), *keys(6))
    home = fleet.start(app(noting(calls, stubborn)))
    await until(lambda: not hanging)
    visitor = fleet.start(app(stuck))
    await until(lambda: len(home.tasks) == 1 and visitor.tasks)
    moved = visitor.tasks[0].id
    await visitor.crash()
    await until(lambda: len(home.tasks) == 2)
    fleet.send(*(f"other{number}" for number in range(6)))
    await until(lambda: len(fleet.read()) == 6, within=5)

    returned = [record for record in fleet.inputs if record.partition == moved]
    await until(lambda: {record.id for record in returned} <= {output.id for output in fleet.history().outputs})
    history = fleet.history(calls)
    history.check(KeyOrder(), ExactlyOnce())
    assert [call.id for call in calls].count(returned[0].id) == 2


@either_app
async def test_filling_the_buffer_rebalancing_and_releasing_ten_times_leaks_no_room(fleet, app):
    gate, samples = asyncio.Event(), []

    async def held(id):
        samples.append(home.worker.capacity.buffer.used.records)
        await gate.wait()
        return id

    fleet.cluster.create_topic("in", 2)
    home, visitor = fleet.start(app(held, buffer_records=20)), None
    buffer = home.worker.capacity.buffer.used
    for _ in range(10):
        gate.clear()
        fleet.send(*keys(100))
        await until(lambda: buffer.records >= 20)
        if visitor:
            visitor = await visitor.crash()
        else:
            visitor = fleet.start(app(held, buffer_records=20))
        await until(lambda visitor=visitor: len(home.tasks) == (1 if visitor else 2))
        gate.set()
        await fleet.drained()
        await asyncio.sleep(2)
        assert (buffer.records, buffer.size, home.worker.capacity.runners.scheduler.running) == (0, 0, 0)

    fleet.history().check(KeyOrder(), NoLoss(), ExactlyOnce())
    History(samples={"buffered": samples}).check(Bounded(buffered=30))  # The budget, and a late task's share.


@pytest.mark.parametrize("guarantee", ["at_least_once", "exactly_once"])
async def test_a_60_s_call_holds_no_transaction_open_and_survives_a_rebalance(fleet, guarantee):
    calls = []
    fleet.cluster.create_topic("in", 1)
    fleet.send("slow")
    topology = passing(noting(calls, lambda id: asyncio.sleep(0 if id else 60)), guarantee=guarantee)
    fleet.start(topology)
    for second in range(0, 56, 2):
        if second == 30:
            fleet.start(topology)
        fleet.send("quick")
        await asyncio.sleep(2)
        assert len(fleet.read()) == len(fleet.inputs) - 1
        out = Partition("out", 0)
        assert fleet.cluster.end_offset(out) == fleet.cluster.end_offset(out, committed=False)
    await fleet.drained(within=6)

    fleet.history(calls).check(KeyOrder(repeats=False), NoLoss(), ExactlyOnce())
    assert [call.ended - call.started for call in calls if call.id == 0] == [pytest.approx(60)]


async def test_a_worker_that_is_aborted_while_it_closes_leaves_nothing_running(fleet):
    fleet.cluster.create_topic("in", 1)
    before = asyncio.all_tasks()
    for turns in range(60):
        worker = fleet.start(summing(instant))
        fleet.send("k")
        await fleet.drained()
        worker.worker.stop()
        for _ in range(turns):
            await asyncio.sleep(0)
        if worker.task.done():
            break
        await worker.crash()
        await asyncio.sleep(2)
        assert asyncio.all_tasks() == before
    assert turns > 10


async def test_an_idle_task_takes_its_commit_back_from_a_worker_that_woke_in_a_takeover(fleet):
    source = Partition("in", 0)
    fleet.cluster.create_topic("in", 1)
    owner = fleet.start(summing(instant))
    await until(lambda: fleet.offset() == 0)
    stale = fleet.cluster.committed("app", source)
    fleet.send("k", "k")
    await until(lambda: fleet.offset() == 2)
    await asyncio.sleep(5)
    own, commits = fleet.cluster.committed("app", source), owner.network.seen["commit_transaction"]
    await asyncio.sleep(3 * owner.settings.session_timeout)
    assert owner.network.seen["commit_transaction"] == commits

    intruder = await MemoryBroker(fleet.cluster, owner.settings).producer(names.transactional_id("app", *source))
    await intruder.commit({source: own._replace(metadata=stale.metadata)})
    assert fleet.cluster.committed("app", source) != own
    await until(lambda: owner.network.seen["commit_transaction"] > commits, within=owner.settings.session_timeout + 2)
    fleet.send("k")
    await fleet.drained()
    fleet.history().check(NoLoss(), ExactlyOnce(), SerialResults())

"""Checkpoints when tasks move, and when the broker is slow."""

import asyncio

import pytest

from asyncstreams import Retry, Topology
from tests.checkpoints.rig import Paid, handling, stored
from tests.runtime.fleet import until
from tests.support.checkers import ExactlyOnce, NoLoss

KEYS = [f"k{number}" for number in range(20)]


def held(paid, up, **options):
    async def handle(record, ctx):
        await paid.through(ctx, record.value)
        await up.wait()
        ctx.emit(record.value)

    return handling(handle, settings={"shutdown_timeout": 1}, **options)


@pytest.mark.parametrize("standbys", [0, 1])
@pytest.mark.parametrize("leave", ["crash", "stop"])
async def test_the_next_owner_repeats_no_durable_call(fleet, leave, standbys):
    paid, up = Paid(), asyncio.Event()
    fleet.cluster.create_topic("in", 4)
    fleet.send(*KEYS)
    first = fleet.start(held(paid, up), standby_replicas=standbys)
    await until(lambda: len(paid.receipts) == 20)
    second = fleet.start(held(paid, up), standby_replicas=standbys)
    await until(lambda: len(second.tasks) == 2)
    await getattr(first, leave)()
    await until(lambda: len(paid.receipts) >= 40)
    up.set()
    await fleet.drained()
    paid.check()
    fleet.history().check(NoLoss(), ExactlyOnce())
    assert stored(fleet.cluster) == 0


async def test_a_result_is_not_returned_before_the_broker_has_it_and_the_wait_is_no_timeout(fleet):
    paid, up, answer = Paid(), asyncio.Event(), asyncio.Event()

    async def slowly(request):
        await answer.wait()
        return request.apply()

    up.set()
    fleet.cluster.create_topic("in", 1)
    worker = fleet.start(held(paid, up, timeout=1))
    await until(lambda: worker.tasks)
    worker.network.always("commit_transaction", slowly)
    fleet.send("k")
    await until(lambda: paid.calls)
    await asyncio.sleep(5)
    assert not paid.receipts
    answer.set()
    await fleet.drained()
    assert len(paid.calls) == 1


async def test_waiting_checkpoints_share_a_commit_that_does_not_wait_for_the_interval(fleet):
    paid = Paid()
    fleet.cluster.create_topic("in", 1)
    worker = fleet.start(held(paid, asyncio.Event()), commit_interval=10)
    await until(lambda: worker.tasks)
    before = worker.network.seen["commit_transaction"]
    fleet.send(*KEYS)
    await until(lambda: len(paid.receipts) == 20, within=1)
    assert worker.network.seen["commit_transaction"] - before <= 3


async def test_the_topic_of_checkpoints_grows_with_its_source(fleet):
    paid, up = Paid(), asyncio.Event()
    fleet.cluster.create_topic("in", 1)
    fleet.send(*KEYS)
    worker = fleet.start(held(paid, up))
    await until(lambda: len(paid.receipts) == 20)
    fleet.cluster.grow_topic("in", 3)
    fleet.send(*KEYS)
    await until(lambda: len(worker.tasks) == 3, within=600)
    await worker.crash()
    fleet.start(held(paid, up))
    up.set()
    await fleet.drained()
    paid.check()
    assert fleet.cluster.topics()["app.in.checkpoints"] == 3


@pytest.mark.parametrize("leave", ["crash", "stop"])
async def test_a_checkpoint_inside_a_part_of_a_parked_tenant_is_made_once_across_a_move(fleet, leave):
    paid, up = Paid(), False

    def tenant(id):
        return "down" if id < 20 else "well"

    async def call(part) -> int:
        id, number = part
        if tenant(id) == "down" and number == 2 and not up:
            raise OSError
        return await paid.call(id, str(number))

    def hand_over(pair):
        id, results = pair
        for number, result in enumerate(results):
            paid.got(id, result, str(number))
        return id

    def app():
        topology = Topology("app", buffer_records=8)
        source = topology.source("in", value=int, tenant=tenant, tenant_concurrency=2, overflow="park")
        retry = Retry(None, delay=120, max_delay=120)
        parts = source.gather(lambda id: [(id, n) for n in range(3)], call, checkpoint=True, name="parts", retry=retry)
        parts.map(hand_over).sink("out")
        return topology

    fleet.cluster.create_topic("in", 2)
    fleet.send(*KEYS, "another", "and another")
    first = fleet.start(app())
    await until(lambda: len(fleet.read()) == 2 and stored(fleet.cluster) == 40)
    await until(lambda: sum(task.parked for task in first.tasks) == 20)
    second = fleet.start(app())
    await getattr(first, leave)()
    await until(lambda: sum(task.parked for task in second.tasks) == 20)
    up = True
    await fleet.drained(within=600)
    assert paid.counts == {"0": 22, "1": 22, "2": 22}
    paid.check()
    fleet.history().check(NoLoss(), ExactlyOnce())
    assert stored(fleet.cluster) == 0

"""Commits that are turned down, get no answer, or land when their sender has given up."""

import asyncio
from contextlib import suppress

import pytest

from asyncstreams import Topology
from asyncstreams._broker.protocol import Committed, Fenced, Partition, Unavailable
from tests.runtime.apps import instant, noting, passing, summing
from tests.runtime.fleet import until
from tests.support.checkers import ExactlyOnce, KeyOrder, NoLoss, SerialResults


def landing_after(delay, landed):
    def land(request):
        with suppress(Fenced):
            landed.append(request.apply())

    async def carry(request):
        asyncio.get_running_loop().call_later(delay, land, request)
        raise Unavailable("timed out")

    return carry


@pytest.mark.parametrize(("delay", "lands"), [(0, True), (0.5, False), (5, False)])
async def test_an_end_of_transaction_that_times_out_and_arrives_late(fleet, delay, lands):
    landed = []
    fleet.cluster.create_topic("in", 1)
    worker = fleet.start(summing(instant))
    await until(lambda: fleet.offset() == 0)
    worker.network.once("commit_transaction", landing_after(delay, landed))
    for _ in range(80):  # Later transactions are open whenever it arrives.
        fleet.send("a", "b")
        await asyncio.sleep(0.1)
    await fleet.drained()

    assert worker.network.is_spent()
    assert bool(landed) == lands
    fleet.history().check(KeyOrder(repeats=False), NoLoss(), ExactlyOnce(), SerialResults())


async def test_a_commit_meets_a_rebalance_in_progress_and_then_an_illegal_generation(fleet):
    async def rebalance_in_progress(request):
        fleet.cluster.rebalance("app")
        raise Fenced("REBALANCE_IN_PROGRESS")

    async def illegal_generation(request):
        raise Fenced("ILLEGAL_GENERATION")

    calls = []
    fleet.cluster.create_topic("in", 1)
    worker = fleet.start(passing(noting(calls, lambda id: asyncio.sleep(10 if id == 2 else 0))))
    await until(lambda: fleet.offset() == 0)
    worker.network.once("commit", rebalance_in_progress, illegal_generation)
    fleet.send("a", "b", "slow", "c")
    await until(lambda: fleet.offset() == 2, within=5)
    assert worker.network.is_spent()
    await until(lambda: fleet.offset() == 4)

    fleet.history(calls).check(KeyOrder(repeats=False), NoLoss(), ExactlyOnce())
    assert len(calls) == 4


async def test_a_commit_that_lands_after_a_later_one_is_set_right(fleet):
    landed = []
    fleet.cluster.create_topic("in", 1)
    worker = fleet.start(passing(instant))
    await until(lambda: fleet.offset() == 0)
    worker.network.once("commit", landing_after(10, landed))
    for offset in (1, 2):
        fleet.send("k")
        await until(lambda offset=offset: fleet.offset() == offset, within=3)
    await until(lambda: landed)
    assert fleet.offset() == 1
    await until(lambda: fleet.offset() == 2, within=10)
    assert fleet.read() == [0, 1]


@pytest.mark.parametrize("offset_reset", ["latest", "error"])
async def test_offset_reset_never_skips_repartitioned_records(fleet, offset_reset):
    """A late commit can set the offset of a repartition topic back behind what has been trimmed."""
    gate = asyncio.Event()

    async def held(id):
        await gate.wait()
        return id

    topology = Topology("app", offset_reset=offset_reset, shutdown_timeout=0)
    topology.source("in", value=int).key_by(str, name="by", key=str).map(held).sink("out")
    repartition = Partition("app.by.repartition", 0)
    fleet.cluster.create_topic("in", 1)
    fleet.cluster.set_committed("app", Partition("in", 0), Committed(0, ""))
    worker = fleet.start(topology)
    gate.set()
    fleet.send("a")
    await until(lambda: fleet.read() and fleet.cluster.start_offset(repartition))
    gate.clear()
    fleet.send("b")
    await until(lambda: fleet.offset() == 2)
    await worker.crash()

    fleet.cluster.set_committed("app", repartition, Committed(0, ""))
    gate.set()
    fleet.start(topology)
    await fleet.drained()
    assert fleet.read() == [0, 1]

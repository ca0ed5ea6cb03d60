"""What a worker does when its own code fails, or when it is stopped in the middle of something."""

import asyncio

import pytest

from asyncstreams import Topology
from asyncstreams._task.failures import FailurePolicy
from tests.runtime.apps import instant, passing
from tests.runtime.fleet import until


@pytest.mark.parametrize("guarantee", ["at_least_once", "exactly_once"])
async def test_a_fault_of_the_engine_commits_no_record_that_it_had_in_hand(fleet, monkeypatch, guarantee):
    def broken(*_):
        raise RuntimeError("a bug")

    def app(step):
        topology = Topology("app", guarantee=guarantee)
        topology.source("in", value=int).map(step).sink("out")
        return topology

    fleet.cluster.create_topic("in", 1)
    monkeypatch.setattr(FailurePolicy, "give_up", broken)
    worker = fleet.start(app(lambda id: id // (id != 1)))
    fleet.expect_failure(worker, RuntimeError)
    fleet.send("a", "b", "c")
    with pytest.raises(RuntimeError, match="a bug"):
        await worker.task

    fleet.start(app(int))
    await fleet.drained()
    assert fleet.read() == [0, 1, 2]


async def test_a_stop_is_clean_while_the_commit_before_a_rebalance_has_no_answer(fleet):
    async def no_answer(request):
        await asyncio.sleep(3600)

    fleet.cluster.create_topic("in", 2)
    worker = fleet.start(passing(instant), shutdown_timeout=1, commit_interval=60)
    await until(lambda: fleet.offset() == 0)
    worker.network.always("commit", no_answer)
    fleet.send(*"abcdef")
    await fleet.drained(within=1)
    fleet.start(passing(instant))
    await until(lambda: not worker.worker.membership.stable.is_set(), within=20)
    await worker.stop()
    assert worker.worker.context.shutdown.failure is None

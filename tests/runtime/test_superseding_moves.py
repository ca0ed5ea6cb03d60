"""`supersede=` without transactions, which the simulation leaves out, through a move and a crash."""

import asyncio

import pytest

from asyncstreams import Retry, Topology
from tests.runtime.apps import noting
from tests.runtime.fleet import until
from tests.support.waits import LastRuns, OneAtATime


@pytest.mark.parametrize("mode", ["waiting", "running"])
async def test_each_keys_last_record_is_the_last_to_be_written(fleet, mode):
    calls = []
    topology = Topology("app", session_timeout=3)
    topology.source("in", value=int, supersede=mode).map(noting(calls, lambda id: asyncio.sleep(1))).sink("out")
    fleet.cluster.create_topic("in", 2)
    first = fleet.start(topology)
    for round in range(20):
        fleet.send(*"abcdef"[round % 3 :])
        await asyncio.sleep(0.4)
        if round == 5:
            fleet.start(topology)
    await first.crash()
    await until(lambda: sum(fleet.offset(number) or 0 for number in (0, 1)) == len(fleet.inputs))
    fleet.history(calls).check(LastRuns(), OneAtATime())
    written = fleet.read()
    assert {fleet.inputs[id].key: id for id in written} == {record.key: record.id for record in fleet.inputs}
    assert len(written) < len(fleet.inputs) / 2


async def test_a_record_that_a_deploy_without_the_option_has_parked_is_not_taken_for_an_older_one(fleet):
    def deploy(is_down, **options):
        async def call(id: int) -> int:
            if is_down:
                raise OSError("down")
            return id

        topology = Topology("app")
        stream = topology.source("in", value=int, overflow="park", **options)
        stream.map(call, retry=Retry(None, delay=3600, jitter=0)).sink("out")
        return fleet.start(topology)

    fleet.cluster.create_topic("in", 1)
    for options in ({"supersede": "waiting"}, {}):
        worker = deploy(True, **options)
        fleet.send("k")
        await until(lambda: fleet.offset() == len(fleet.inputs))
        await worker.stop()
    deploy(False, supersede="waiting")
    await asyncio.sleep(4000)
    assert fleet.read()[-1:] == [1]

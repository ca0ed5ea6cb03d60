"""Parking takes the largest tenant first, and tenants take turns to come back."""

from functools import partial

import pytest

from asyncstreams import Limit, Retry, Topology
from asyncstreams._task.fair_loading import FairLoading
from asyncstreams.testing import Harness
from tests.support.checkers import Broken, KeyOrder
from tests.support.fairness import FairTurns
from tests.tenants.rig import Service, tenant_of


def parking(**settings):
    topology = Topology("parking", **{"buffer_records": 40} | settings)
    return topology, topology.source("in", value=str, tenant=tenant_of, overflow="park")


async def test_a_flood_of_many_keys_is_parked_and_a_smaller_tenants_long_lane_is_not():
    service = Service()
    topology, stream = parking(concurrency=4)
    stream.for_each(service.call)
    async with Harness(topology) as service.harness:
        await service.send("small", 8, keys=1)
        await service.send("flood", 300)
        status = service.harness.status()
        assert status.partitions[0].parked >= 260
        assert [each.running + each.waiting for each in status.tenants if each.name == "small"] == [8]
        await service.send("quiet")
        await service.harness.advance(80)
    assert service.waited("quiet-0") <= 1
    assert len(service.called()) == len(set(service.called())) == 309
    service.history.check(KeyOrder())


async def two_floods():
    service = Service()
    topology, stream = parking(concurrency=2)
    stream.for_each(service.call)
    async with Harness(topology) as service.harness:
        await service.send("a", 250)
        await service.send("b", 250)
        await service.harness.restart()
        await service.harness.advance(40)
    service.history.check(FairTurns(tenant_of, slack=6))


async def test_parked_tenants_take_turns_to_come_back():
    await two_floods()


@pytest.mark.plain
async def test_a_tenant_that_may_take_all_the_room_is_caught(monkeypatch):
    monkeypatch.setattr(FairLoading, "_allowance", lambda self, band: 0 if set(self._counts) - {band} else 1000)
    with pytest.raises(Broken, match="FairTurns"):
        await two_floods()


@pytest.mark.parametrize("start", [None, 0])
async def test_a_retry_that_falls_due_does_not_wait_for_the_retries_of_a_flood(start):
    service, failed = Service(), set()

    async def fail_once(value):
        if value not in failed:
            failed.add(value)
            raise OSError
        await service.call(value)

    topology, stream = parking(concurrency=2)
    stream.for_each(fail_once, retry=Retry(2, delay=60, jitter=0))
    async with Harness(topology, start=start) as service.harness:
        await service.send("flood", 100)
        await service.harness.advance(1)
        await service.send("quiet")
        await service.harness.advance(120)
    assert 60 <= service.waited("quiet-0") < 65
    assert len(service.called()) == 101


async def test_few_of_a_floods_calls_are_repeated_when_a_later_step_is_the_scarce_one():
    service = Service(latency=0.25)
    topology, stream = parking()
    stream.map(partial(service.call, step="first")).for_each(service.call, concurrency=1)
    async with Harness(topology) as service.harness:
        await service.send("flood", 200)
        await service.harness.advance(3)
        await service.send("quiet")
        await service.harness.advance(60)
    assert service.waited("quiet-0") < 1
    assert len(service.called()) == 201
    assert len(service.called(step="first")) <= 201 + 10


async def test_a_checkpoint_inside_a_part_of_a_parked_tenant_is_made_once():
    service = Service(latency=0.25)
    topology, stream = parking(concurrency=8)
    parts = stream.gather(lambda value: [f"{value}.0", f"{value}.1"], service.call, name="parts", checkpoint=True)
    parts.map(lambda pair: pair[0]).for_each(partial(service.call, step="last"), concurrency=1).sink("out")
    async with Harness(topology) as service.harness:
        await service.send("flood", 100)
        await service.send("quiet")
        await service.harness.advance(2.1)
        assert service.called("quiet", step="last")
        assert service.harness.status().partitions[0].parked
        await service.harness.restart()
        await service.harness.advance(40)
        assert len(service.harness.read("out", str)) == 101
    assert len(service.called()) == len(set(service.called())) == 202


async def test_a_tenants_stuck_keys_do_not_keep_its_other_keys_parked():
    service = Service(latency=0.1)
    topology, stream = parking()
    stream.for_each(service.call, rate=Limit(1, per=3600, key=lambda value: value == "flood-99"))
    async with Harness(topology) as service.harness:
        await service.send("flood", 100)
        await service.harness.advance(60)
    assert service.called() == ["flood-0", "flood-99"]


async def test_a_tenant_that_has_caught_up_is_no_longer_parked():
    service = Service(latency=0.1)
    topology, stream = parking(concurrency=4)
    stream.for_each(service.call)
    async with Harness(topology) as service.harness:
        await service.send("flood", 100)
        await service.harness.advance(10)
        await service.send("flood")
        assert service.harness.status().partitions[0].parked == 0


async def test_a_worker_remembers_nothing_of_tenants_that_are_done():
    service = Service(latency=0.1)
    topology = Topology("many", buffer_records=40, concurrency=4)
    topology.source("in", value=str, tenant=str, tenant_concurrency=1, overflow="park").for_each(service.call)
    async with Harness(topology) as service.harness:
        await service.send("each", 300)
        assert len(service.harness.status().tenants) == 20
        await service.harness.advance(20)
        worker = service.harness._launch.worker
        assert not worker.capacity.runners.tenants._calls
        assert not worker.membership.drivers()[0].parking.unparking._fair._counts
    assert len(service.called()) == 300

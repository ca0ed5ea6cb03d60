"""`failure_limit` counts each tenant apart, and pauses the one that reaches it."""

import pytest

from asyncstreams import RecordError, Reject, Topology
from asyncstreams._observe.merge import merge
from asyncstreams.testing import Harness
from tests.tenants.rig import Service, tenant_of


def rejecting(service, kind="map", **settings):
    def plain(value):
        if tenant_of(value) in service.rejects:
            raise Reject("no")
        return value

    topology = Topology("pauses", dead_letter="dead", failure_limit=3, **settings)
    stream = topology.source("in", value=str, tenant=tenant_of, overflow="park")
    steps = {
        "map": lambda: stream.map(service.call, name="call"),
        "plain": lambda: stream.map(plain, name="call"),
        "batch": lambda: stream.map_batch(lambda values: list(map(plain, values)), name="call"),
        "parts": lambda: stream.gather(lambda value: [value] * 2, service.call, name="call"),
        "checkpoint": lambda: stream.map(service.call, name="call", checkpoint=True),
    }
    steps[kind]().sink("out")
    return topology


@pytest.mark.parametrize("kind", ["map", "plain", "batch", "parts", "checkpoint"])
async def test_a_tenant_is_paused_by_its_own_failures_in_a_row(kind):
    service = Service()
    async with Harness(rejecting(service, kind)) as service.harness:
        harness = service.harness
        for is_rejected in (True, True, False, True, True, True, False, False):
            service.rejects = {"bad"} if is_rejected else set()
            await service.send("bad", keys=1)
            await service.send("good")
            await harness.advance(2)
        assert len(harness.dead_letters) == 5
        assert len(harness.read("out", bytes)) == 8 + 1
        status = harness.status()
        assert [(each.name, each.waiting, each.paused_by) for each in status.tenants] == [("bad", 2, "call")]
        assert (status.verdict.kind, status.verdict.step, status.paused_tenants) == ("paused_tenant", "call", 1)
        assert status.verdict.commands[0].endswith("resume --tenant bad")
        await harness.control.resume(tenant="bad")
        await harness.advance(5)
        assert len(harness.read("out", bytes)) == 8 + 3


async def test_a_paused_tenant_is_parked_and_loses_nothing(caplog):
    service = Service()
    service.rejects = {"bad"}
    async with Harness(rejecting(service, buffer_records=20)) as service.harness:
        harness = service.harness
        await service.send("bad", 3)
        await harness.advance(2)
        await service.send("bad", 200)
        await service.send("good", 100)
        await harness.advance(60)
        assert (len(harness.read("out", bytes)), len(harness.dead_letters)) == (100, 3)
        status = harness.status()
        assert "Tenant 'bad' is paused" in status.verdict.summary
        assert merge([status, status]).tenants[0].waiting == 2 * status.tenants[0].waiting
        service.rejects = set()
        await harness.restart(crash=True)
        await harness.advance(100)
        assert len(harness.read("out", bytes)) == 300
    assert "3 records of tenant 'bad' in a row, so that tenant is paused" in caplog.text


async def test_records_whose_tenant_is_unknown_still_stop_the_app():
    with pytest.raises(RecordError, match="3 records in a row"):
        async with Harness(rejecting(Service())) as harness:
            for _ in range(3):
                await harness.send("in", b"\xff", key="a")

"""Tenants take turns at whatever is scarce, and `tenant_concurrency` caps each."""

import asyncio
from functools import partial
from random import Random

import pytest

from asyncstreams import Breaker, Limit, Retry, Topology, UsageError
from asyncstreams._calls.lines import CallsLine
from asyncstreams._core.turns import Turns
from asyncstreams.testing import Harness
from tests.support.checkers import Broken, KeyOrder
from tests.support.fairness import FairTurns, TenantCap
from tests.tenants.rig import Service, tenant_of

SCARCE = ("slots", "permits", "rate", "one bucket", "take")


async def contend(scarce, seed=0):
    random, service, limit = Random(seed), Service(), Limit(2, per=1)

    async def take_and_call(value):
        await limit.take()
        await service.call(value)

    topology = Topology("turns", concurrency=2 if scarce == "slots" else 100)
    options = {
        "permits": {"concurrency": 2},
        "rate": {"rate": limit},
        "one bucket": {"rate": Limit(2, per=1, key=lambda value: "shared")},
    }
    stream = topology.source("in", value=str, tenant=tenant_of)
    stream.for_each(take_and_call if scarce == "take" else service.call, **options.get(scarce, {}))
    async with Harness(topology, partitions=2) as service.harness:
        await service.send("flood", 60)
        for tenant in ("a", "b", "a"):
            await service.harness.advance(0.1 + 3 * random.random())
            await service.send(tenant, random.randint(1, 6), keys=random.choice((None, 2)))
        await service.harness.advance(60)
    assert len(service.called()) == len(service.history.inputs)
    service.history.check(KeyOrder(), FairTurns(tenant_of, slack=2))


@pytest.mark.parametrize("scarce", SCARCE)
async def test_tenants_take_turns_however_long_a_backlog_is(scarce):
    for seed in range(2):
        await contend(scarce, seed)


@pytest.mark.plain
@pytest.mark.parametrize("scarce", ["slots", "permits", "take"])
async def test_one_line_for_all_tenants_is_caught(scarce, monkeypatch):
    append = Turns.append
    monkeypatch.setattr(Turns, "append", lambda self, _, entry, ahead=False: append(self, None, entry, ahead))
    with pytest.raises(Broken, match="FairTurns: flood started"):
        await contend(scarce)


async def test_a_record_with_many_calls_does_not_keep_its_slot():
    service = Service()
    topology = Topology("turns", concurrency=2)
    stream = topology.source("in", value=str, tenant=tenant_of)
    stream.flat_map(lambda value: [value] * (50 if "flood" in value else 1)).for_each(service.call)
    async with Harness(topology) as service.harness:
        await service.send("flood", 2)
        await service.send("quiet")
        await service.harness.advance(60)
    assert service.waited("quiet-0") <= 1
    assert len(service.called()) == 101


async def test_records_without_a_tenant_are_not_starved():
    service = Service()
    topology = Topology("turns", concurrency=1)
    topology.source("in", value=str, tenant=tenant_of).for_each(service.call)
    topology.source("other", value=str).for_each(service.call)
    async with Harness(topology) as service.harness:
        await service.send("flood", 30)
        await service.harness.send("other", "plain-0", key="a")
        await service.harness.advance(3.5)
        assert service.called("plain") == ["plain-0"]


async def capped():
    service = Service()
    topology = Topology("capped")
    stream = topology.source("in", value=str, tenant=tenant_of, tenant_concurrency=3)
    stream.map(partial(service.call, step="first")).gather(lambda value: [value] * 2, service.call).sink("out")
    async with Harness(topology, partitions=3) as service.harness:
        await service.send("flood", 30)
        await service.send("quiet")
        status = service.harness.status()
        await service.harness.advance(31)
        assert len(service.harness.read("out", str)) == 31
    service.history.check(TenantCap(tenant_of, 3))
    return service, status


async def test_the_cap_covers_all_steps_parts_and_partitions_and_wastes_no_place():
    service, status = await capped()
    assert service.waited("quiet-0") == 0
    assert [(each.name, each.running, each.waiting) for each in status.tenants] == [("flood", 3, 27), ("quiet", 1, 0)]
    assert status.verdict.summary == "Tenant 'flood' is at its tenant_concurrency of 3, with 27 records waiting."


@pytest.mark.plain
async def test_a_cap_that_forgets_running_calls_is_caught(monkeypatch):
    monkeypatch.setattr(CallsLine, "_room", lambda self, in_turn: 3)
    with pytest.raises(Broken, match="TenantCap"):
        await capped()


async def test_records_at_an_open_breaker_take_none_of_their_tenants_places():
    called = []

    async def call(value):
        if "down" in value:
            raise OSError
        called.append(value)

    topology = Topology("capped")
    breaker = Breaker(1, reset_after=100, key=lambda value: "down" in value)
    stream = topology.source("in", value=str, tenant=tenant_of, tenant_concurrency=1)
    stream.for_each(call, breaker=breaker, retry=Retry(None))
    async with Harness(topology) as harness:
        for value in ("a-down1", "a-down2", "a-down3", "a-up"):
            await harness.send("in", value, key=value)
    assert called == ["a-up"]


async def test_a_call_that_times_out_or_moves_gives_its_place_back():
    service = Service(latency=10)
    topology = Topology("capped", dead_letter="dead")
    topology.source("in", value=str, tenant=tenant_of, tenant_concurrency=1).for_each(service.call, timeout=1)
    async with Harness(topology) as service.harness:
        await service.send("a", 4)
        await service.harness.advance(1.5)
        await service.harness.restart()
        await service.harness.advance(5)
        assert len(service.harness.dead_letters) == 4


async def test_key_by_gives_its_stage_tenants():
    service = Service()
    topology = Topology("rekeyed")
    stream = topology.source("in", value=str)
    stream.key_by(str.upper, name="up", key=str, tenant=tenant_of, tenant_concurrency=2).for_each(service.call)
    async with Harness(topology) as service.harness:
        await service.send("flood", 10)
        await service.harness.advance(8)
    assert len(service.called()) == 10
    service.history.check(TenantCap(tenant_of, 2))


@pytest.mark.parametrize(
    ("name", "error"), [(7, "must return a str, not int"), ("x" * 256, "255 bytes"), ("\ud800", "UnicodeEncodeError")]
)
async def test_a_bad_name_is_the_records_error(name, error):
    topology = Topology("names", dead_letter="dead")
    topology.source("in", value=str, tenant=lambda value: name if value == "bad" else value).sink("out")
    async with Harness(topology) as harness:
        await harness.send("in", "bad", key="a")
        await harness.send("in", "good", key="a")
        assert error in harness.dead_letters[0].error
        assert [record.value for record in harness.read("out", str)] == ["good"]


def test_misuse_is_refused():
    stream = Topology("misuse").source("in", value=str)
    with pytest.raises(UsageError, match="needs tenant="):
        Topology("misuse").source("in", tenant_concurrency=2)
    with pytest.raises(UsageError, match="tenant_concurrency"):
        Topology("misuse").source("in", tenant=str, tenant_concurrency=0)
    with pytest.raises(UsageError, match="plain function"):
        stream.key_by(str, tenant=asyncio.sleep)
    with pytest.raises(UsageError, match="plain function"):
        Limit(1, key="tenant")
    with pytest.raises(UsageError, match="cannot have a key"):
        stream.map_batch(print, rate=Limit(1, key=str))
    topology = Topology("misuse")
    topology.source("in", value=str).key_by(str, tenant=str).sink("out")
    with pytest.raises(UsageError, match="nothing for tenant= to do"):
        topology._compile({}, {})

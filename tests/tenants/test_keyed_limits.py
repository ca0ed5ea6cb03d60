"""`Limit(key=)`, and records that are parked while they wait for a bucket."""

import asyncio

import pytest

from asyncstreams import Limit, Topology
from asyncstreams._calls import limits
from asyncstreams.testing import Harness
from tests.support.checkers import KeyOrder
from tests.tenants.rig import Service, tenant_of


async def test_each_key_has_its_own_rate_and_waits_without_a_slot_or_a_permit():
    service = Service(latency=0.01)
    topology = Topology("keyed", concurrency=1)
    topology.source("in", value=str).for_each(service.call, rate=Limit(1, per=10, key=tenant_of), concurrency=1)
    async with Harness(topology) as service.harness:
        await service.send("busy", 5)
        await service.harness.advance(1)
        await service.send("quiet")
        assert "rate limit of 1 in 10 s for each key" in service.harness.status().verdict.summary
        await service.harness.advance(60)
    assert service.waited("quiet-0") == 0
    assert [round(service.waited(f"busy-{number}")) for number in range(5)] == [0, 10, 20, 30, 40]


async def test_a_handler_can_pause_the_bucket_of_its_key():
    service, limit = Service(latency=0.01), Limit(100, key=tenant_of)
    topology = Topology("keyed")
    topology.source("in", value=str).map(service.call, rate=limit).for_each(lambda value: limit.pause(30, key="a"))
    async with Harness(topology) as service.harness:
        await service.send("a")
        await service.harness.advance(1)
        await service.send("a")
        await service.send("b")
        await service.harness.advance(60)
    assert (round(service.waited("a-1")), service.waited("b-0")) == (30, 0)


async def test_a_key_that_fails_is_the_records_error_and_a_timer_needs_none():
    fired = []
    topology = Topology("keyed", dead_letter="dead")
    topology.source("in").process(
        lambda record, ctx: ctx.schedule("later", after=1, clock="wall"),
        on_timer=lambda timer, ctx: fired.append(timer.key),
        name="remind",
        rate=Limit(5, key=lambda value: value["host"]),
    )
    async with Harness(topology) as harness:
        await harness.send("in", {"host": []}, key="a")
        await harness.send("in", {"host": "example"}, key="b")
        await harness.advance(2)
        assert ["unhashable" in letter.error for letter in harness.dead_letters] == [True]
    assert fired == ["b"]


@pytest.mark.parametrize("where", ["rate", "take"])
@pytest.mark.parametrize("tenant", [None, tenant_of])
async def test_records_that_wait_for_one_bucket_are_parked_to_let_others_in(where, tenant):
    service, limit = Service(latency=0.01), Limit(1, per=1, key=tenant_of)

    async def take_and_call(value):
        await limit.take(key=tenant_of(value))
        await service.call(value)

    topology = Topology("keyed", buffer_records=20)
    stream = topology.source("in", value=str, overflow="park", tenant=tenant)
    stream.for_each(service.call, rate=limit) if where == "rate" else stream.for_each(take_and_call)
    async with Harness(topology) as service.harness:
        await service.send("busy", 70, keys=50)
        await service.send("quiet")
        await service.harness.advance(75)
    assert service.waited("quiet-0") < 2
    assert len(service.called("busy")) == len(set(service.called("busy"))) == 70
    service.history.check(KeyOrder())


async def test_a_handler_that_has_awaited_something_before_take_is_not_started_over():
    service, limit = Service(latency=0.01), Limit(1, per=1)

    async def call_and_take(value):
        await service.call(value)
        await limit.take(key="one")

    topology = Topology("keyed", buffer_records=10)
    topology.source("in", value=str, overflow="park").for_each(call_and_take).sink("out")
    async with Harness(topology) as service.harness:
        await service.send("busy", 40)
        await service.harness.advance(45)
        assert len(service.harness.read("out", str)) == len(service.called()) == 40


async def test_a_parked_handler_ends_before_its_record_runs_again():
    limit, inside, overlaps, cancelled = Limit(1, per=1), set(), [], []

    async def slow_to_leave(value):
        overlaps.extend({value} & inside)
        inside.add(value)
        try:
            await limit.take(key="one")
        except asyncio.CancelledError:
            cancelled.append(value)
            await asyncio.sleep(8)
        inside.remove(value)

    topology = Topology("keyed", buffer_records=10)
    topology.source("in", value=str, overflow="park").for_each(slow_to_leave).sink("out")
    async with Harness(topology) as harness:
        for number in range(20):
            await harness.send("in", str(number), key=str(number), wait=False)
        await harness.advance(100)
        assert sorted(int(record.value) for record in harness.read("out", str)) == list(range(20))
    assert cancelled
    assert not overlaps


@pytest.mark.slow
async def test_a_limit_forgets_its_fullest_buckets_past_a_bound(caplog):
    limit = Limit(2, per=86_400)
    await limit.take(2, key="empty")
    for key in range(limits._MAX_BUCKETS + 10):
        await limit.take(key=key)
    buckets = limit._limiter().buckets
    assert len(buckets) <= limits._MAX_BUCKETS
    assert "empty" in buckets
    assert caplog.text.count("keys in use") == 1

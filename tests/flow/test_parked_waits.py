"""`overflow="park"` beside limits, timers and large records."""

import asyncio

from asyncstreams import Limit, Retry, RetryAfter, Topology
from asyncstreams._task.lane_moves import LaneMoves
from asyncstreams.testing import Harness
from tests.flow.rig import Spy, first, one_step, outputs, send_all

PARK = {"overflow": "park"}


def jobs(harness):
    return [job for driver in harness._launch.worker.membership.drivers() for job in driver.jobs()]


def counted(monkeypatch, method, most):
    """Fails once the method has been called too often, which also ends a loop that would never rest."""
    calls, original = [], getattr(LaneMoves, method)

    def counting(*arguments, **keywords):
        calls.append(None)
        assert len(calls) <= most
        return original(*arguments, **keywords)

    monkeypatch.setattr(LaneMoves, method, counting)


def with_timers(handle, on_timer, **settings):
    topology = Topology("flow", **settings)
    stream = topology.source("in", value=int, **PARK)
    stream.process(handle, on_timer=on_timer, name="timers", retry=Retry(None, delay=5, max_delay=5)).sink("out")
    return topology


async def test_a_buffer_with_nothing_to_park_is_not_searched_for_each_record(monkeypatch):
    counted(monkeypatch, "lanes", 100)
    topology = one_step(Spy(), source=PARK, settings={"buffer_records": 200}, rate=Limit(1, per=0.01))
    async with Harness(topology) as harness:
        await send_all(harness, range(700))
        await harness.advance(10)
        assert outputs(harness) == list(range(700))


async def test_timers_fire_while_stuck_records_just_fill_the_buffer():
    async def handle(record, ctx):
        if record.key == "stuck":
            await asyncio.Event().wait()
        ctx.schedule("soon", after=10, clock="wall")

    async with Harness(with_timers(handle, lambda timer, ctx: ctx.emit([timer.key]), buffer_records=4)) as harness:
        await harness.send("in", 0, "free")
        await send_all(harness, range(4), key=lambda _: "stuck")
        await harness.advance(15)
        assert outputs(harness) == [["free"]]


async def test_stuck_timers_fill_no_more_than_the_buffer_and_leave_the_loop_at_rest(monkeypatch):
    counted(monkeypatch, "drop", 200)
    up = False

    def handle(record, ctx):
        if record.value < 30:
            ctx.schedule("soon", after=1)

    async def on_timer(timer, ctx):
        if not up:
            raise OSError("down")
        ctx.emit(int(timer.key))

    async with Harness(with_timers(handle, on_timer, buffer_records=6)) as harness:
        for value in range(30):
            await harness.send("in", value, str(value), timestamp=value * 10, wait=False)
        for value in range(30):
            await harness.send("in", 30 + value, str(value), timestamp=1000 + value * 10, wait=False)
        await harness.advance(20)
        assert len(jobs(harness)) <= 12
        up = True
        await harness.advance(20)
        assert sorted(outputs(harness)) == list(range(30))


async def test_large_stuck_records_all_make_way_and_come_back_within_the_buffers_bytes():
    up, held = False, []

    async def call(value):
        held.append(len(jobs(harness)))
        if not up:
            raise OSError("down")
        return len(value)

    topology = Topology("flow", buffer_bytes=40_000)
    topology.source("in", value=bytes, **PARK).map(call, retry=Retry(None, delay=1, max_delay=1)).sink("out")
    async with Harness(topology) as harness:
        for key in range(60):
            await harness.send("in", bytes(10_000), str(key), wait=False)
        await harness.advance(40)
        assert harness.status().partitions[0].position == 60
        up = True
        await harness.advance(30)
        assert outputs(harness) == [10_000] * 60
        assert max(held) <= 8


async def test_a_parked_record_waits_out_its_retry_after():
    spy = Spy(first(2, RetryAfter(100)))
    async with Harness(one_step(spy, source=PARK, settings={"buffer_records": 4})) as harness:
        await send_all(harness, range(20))
        await harness.advance(50)
        assert sorted(spy.values) == list(range(20))
        assert harness.status().verdict.kind == "stuck_key"
        await harness.advance(100)
        assert sorted(spy.values) == sorted([*range(20)] * 2)
        await harness.advance(100)
        assert sorted(outputs(harness)) == list(range(20))

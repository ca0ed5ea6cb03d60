"""Order, slots, backpressure and isolation."""

import asyncio
import contextvars
import random

import anyio
import pytest

from asyncstreams import Retry, Topology
from asyncstreams.testing import Harness


class Gauge:
    """A handler that takes a second, and remembers how many ran at once."""

    def __init__(self):
        self.running = self.most = 0

    async def __call__(self, value):
        self.running += 1
        self.most = max(self.most, self.running)
        await asyncio.sleep(1)
        self.running -= 1
        return value


@pytest.mark.parametrize(
    ("order", "keyed", "most"), [("key", True, 10), ("partition", True, 2), ("none", True, 40), ("key", False, 40)]
)
async def test_order_sets_what_runs_at_once(order, keyed, most):
    gauge, topology = Gauge(), Topology("app")
    topology.source("in", value=int, order=order).map(gauge).sink("out")
    async with Harness(topology, partitions=2) as harness:
        for n in range(40):
            await harness.send("in", n, key=f"k{n % 10}" if keyed else None, partition=n % 2, wait=False)
        await harness.advance(40 / most)
        assert (gauge.most, len(harness.read("out"))) == (most, 40)


@pytest.mark.parametrize("wrap", [lambda gauge: gauge, lambda gauge: lambda value: gauge(value)])
async def test_thousands_of_calls_run_in_one_partition_up_to_the_limit(wrap):
    gauge, topology = Gauge(), Topology("app", concurrency=3000)
    topology.source("in", value=int).map(wrap(gauge)).sink("out")
    async with Harness(topology) as harness:
        for n in range(6000):
            await harness.send("in", n, key=str(n), wait=False)
        await harness.advance(2)
        assert (gauge.most, len(harness.read("out"))) == (3000, 6000)


async def test_plain_steps_run_in_offset_order():
    topology = Topology("app")
    topology.source("in", value=int).map(lambda n: n).sink("out")
    async with Harness(topology) as harness:
        for n in range(3000):
            await harness.send("in", n, key=f"k{n % 7 // 2}", wait=False)
        await harness.advance()
        assert [record.value for record in harness.read("out")] == list(range(3000))


async def test_a_retried_plain_step_keeps_the_partitions_order_through_key_by():
    failures = {3, 4, 17}

    def flaky(number: int) -> int:
        if number in failures:
            failures.remove(number)
            raise OSError
        return number

    topology = Topology("app")
    stream = topology.source("in", value=int).map(flaky, retry=Retry(2))
    stream.key_by(lambda _: "all", key=str, name="all").map(lambda n: n).sink("out")
    async with Harness(topology) as harness:
        for n in range(30):
            await harness.send("in", n, key=str(n), wait=False)
        await harness.advance(5)
        assert [record.value for record in harness.read("out")] == list(range(30))


async def test_a_hot_key_in_one_partition_does_not_hold_up_another():
    async def handle(seconds):
        await asyncio.sleep(seconds)
        return seconds

    topology = Topology("app", buffer_records=500)
    topology.source("in", value=float).map(handle).sink("out")
    async with Harness(topology, partitions=2) as harness:
        for _ in range(10_000):
            await harness.send("in", 0.1, key="hot", partition=0, wait=False)
        for n in range(100):
            await harness.send("in", 0.001, key=str(n), partition=1, wait=False)
        await harness.advance(0.05)
        assert len(harness.read("out")) == 100


async def test_partitions_share_slots_fairly():
    topology = Topology("app", concurrency=10)
    topology.source("in", value=int).map(Gauge()).sink("out")
    async with Harness(topology, partitions=2) as harness:
        for n in range(1000):
            await harness.send("in", 0, key=str(n), partition=0)
        for n in range(10):
            await harness.send("in", 1, key=str(n), partition=1)
        await harness.advance(3)
        assert sum(record.value for record in harness.read("out")) == 10


@pytest.mark.parametrize("limit", [{"buffer_records": 50}, {"buffer_bytes": 50 * 1005}])
async def test_the_buffer_is_bounded_by_records_and_by_bytes(limit):
    gauge, topology = Gauge(), Topology("app", **limit)
    topology.source("in", value=str).map(gauge).map(len).sink("out")
    async with Harness(topology) as harness:
        for n in range(500):
            await harness.send("in", "x" * 1000, key=f"{n:05}", wait=False)
        await harness.advance(10)
        assert (gauge.most, len(harness.read("out"))) == (50, 500)


async def test_a_stuck_key_holds_only_its_own_place_in_the_buffer():
    async def handle(number):
        await asyncio.sleep(3600 if number == 0 else 0)
        return number

    topology = Topology("app", buffer_records=3)
    topology.source("in", value=int).map(handle).sink("out")
    async with Harness(topology) as harness:
        for n in range(200):
            await harness.send("in", n, key=str(n), wait=False)
        await harness.advance()
        assert len(harness.read("out")) == 199


@pytest.mark.parametrize("crash", [False, True])
async def test_a_restart_reruns_only_what_was_unfinished(crash):
    calls, seconds = [], random.Random(1)

    async def handle(number):
        calls.append(number)
        await asyncio.sleep(100 if number % 50 == 0 else seconds.random())
        return number

    topology = Topology("app")
    topology.source("in", value=int).map(handle).sink("out")
    async with Harness(topology) as harness:
        for n in range(200):
            await harness.send("in", n, key=str(n), wait=False)
        await harness.advance(2)
        for _ in range(2):
            calls.clear()
            await harness.restart(crash=crash)
            assert calls == [0, 50, 100, 150]
        await harness.advance(100)
        assert sorted(record.value for record in harness.read("out")) == list(range(200))


TENANT = contextvars.ContextVar("tenant", default="unset")


def swap(number):
    found = TENANT.get()
    TENANT.set(f"record {number}")
    return found


async def swap_async(number):
    return swap(number)


@pytest.mark.parametrize("function", [swap, swap_async])
@pytest.mark.parametrize("timed", [False, True])
async def test_a_record_sees_the_apps_context_and_no_other_records(function, timed):
    TENANT.set("the app's")
    topology = Topology("app", concurrency=2)
    source = topology.source("in", value=int)
    source.map(function).sink("out")
    if timed:
        source.process(lambda record, ctx: None, on_timer=print, name="timers")
    async with Harness(topology) as harness:
        for n in range(20):
            await harness.send("in", n, key=str(n % 3), wait=False)
        await harness.advance()
        assert [record.value for record in harness.read("out", str)] == ["the app's"] * 20


async def test_timeouts_and_cancel_scopes_work_inside_handlers():
    async def handle(number):
        with anyio.move_on_after(1):
            await anyio.sleep(10)
        try:
            async with asyncio.timeout(1):
                await asyncio.sleep(number)
        except TimeoutError:
            return "late"
        return "prompt"

    topology = Topology("app", concurrency=1)
    topology.source("in", value=float).map(lambda number: handle(number)).sink("out")
    async with Harness(topology) as harness:
        for seconds in (5, 0.5, 5, 0.5):
            await harness.send("in", seconds, key="k")
        await harness.advance(10)
        assert [record.value for record in harness.read("out", str)] == ["late", "prompt"] * 2


@pytest.mark.parametrize("plain", [False, True])
async def test_handlers_that_never_suspend_leave_the_loop_its_turns(plain):
    handled, gaps = [], []

    async def handle(number):
        handled.append(number)

    async def heartbeat():
        while (before := len(handled)) < 10_000:
            await asyncio.sleep(0)
            gaps.append(len(handled) - before)

    topology = Topology("app")
    topology.source("in", value=int).for_each(handled.append if plain else handle)
    async with Harness(topology, partitions=4) as harness:
        for n in range(10_000):
            await harness.send("in", n, key=str(n), wait=False)
        await heartbeat()
    assert max(gaps) <= 3000

import asyncio
import gc
import weakref
from itertools import pairwise

import pytest

from asyncstreams import Limit, Retry, Topology
from asyncstreams.testing import Harness
from tests.flow.rig import Spy, dead, first, now, one_step, outputs, send_all
from tests.flow.workers import Workers


def taking(limit, spy, amount=lambda value: 1, key=lambda value: None):
    async def handler(value):
        await limit.take(amount(value), key(value))
        return await spy(value)

    return handler


def limited(how, limit, spy, **options):
    return one_step(spy, rate=limit, **options) if how == "rate" else one_step(taking(limit, spy), **options)


async def run(topology, values, seconds=100, **options):
    async with Harness(topology) as harness:
        await send_all(harness, values, **options)
        await harness.advance(seconds)
        assert sorted(outputs(harness)) == sorted(values)


both_ways = pytest.mark.parametrize("how", ["rate", "take"])


@both_ways
async def test_a_full_bucket_passes_at_once_and_the_rest_evenly_in_order(how):
    spy = Spy()
    await run(limited(how, Limit(3, per=6), spy), range(7))
    assert (spy.times, spy.values) == ([0, 0, 0, 2, 4, 6, 8], list(range(7)))


@both_ways
async def test_a_high_rate_is_reached(how):
    spy = Spy(seconds=0.05)
    await run(limited(how, Limit(100, per=0.02), spy), range(2600), 1)
    assert spy.times[-1] == pytest.approx(0.5, abs=0.01)


async def test_every_attempt_takes_a_token():
    spy = Spy(first(2, OSError()))
    await run(one_step(spy, rate=Limit(1, per=10), retry=Retry(3)), [1])
    assert spy.times == [0, 10, 20]


async def test_calls_that_waited_for_a_slot_do_not_burst_past_the_rate():
    spy, topology = Spy(), Topology("flow", concurrency=1)
    topology.source("hog", value=int).for_each(asyncio.sleep)
    topology.source("in", value=int).map(spy, rate=Limit(2, per=2)).sink("out")
    async with Harness(topology) as harness:
        await send_all(harness, range(7))
        await harness.send("hog", 20, key="k")
        await harness.advance(30)
    assert spy.times == [0, 0, 20, 20, 21, 22, 23]


@pytest.mark.parametrize("ways", [("rate", "rate"), ("rate", "take"), ("take", "rate")])
async def test_steps_share_a_limit_and_a_backlog_starves_neither(ways):
    limit, spy, topology = Limit(1, per=1), Spy(), Topology("flow")
    for topic, how in zip(("busy", "in"), ways, strict=True):
        source = topology.source(topic, value=int)
        stream = source.map(spy, rate=limit) if how == "rate" else source.map(taking(limit, spy), concurrency=2)
        stream.sink(f"{topic}-out")
    async with Harness(topology) as harness:
        await send_all(harness, range(100), topic="busy")
        await send_all(harness, range(3))
        await harness.advance(12)
        assert outputs(harness, "in-out") == [0, 1, 2]
    assert min(later - earlier for earlier, later in pairwise(spy.times)) > 0.998
    assert len(spy.times) >= 12


@both_ways
async def test_waiting_for_a_limit_is_not_on_the_clock_and_leaves_the_slot_to_others(how):
    topology = limited(how, Limit(1, per=60), Spy(), timeout=1, settings={"concurrency": 1})
    topology.source("other", value=int).map(Spy()).sink("others")
    async with Harness(topology) as harness:
        await send_all(harness, range(3))
        await harness.send("other", 9, key="k")
        assert (outputs(harness), outputs(harness, "others")) == ([0], [9])
        await harness.advance(120)
        assert (outputs(harness), dead(harness)) == ([0, 1, 2], [])


@pytest.mark.parametrize(("after", "letters"), [(1.9, []), (2.1, [0])])
async def test_the_clock_goes_on_from_where_take_stopped_it(after, letters):
    limit = Limit(1, per=60)

    async def handler(value):
        await asyncio.sleep(3)
        await asyncio.gather(limit.take(), limit.take(), limit.take())
        return await asyncio.sleep(after, value)

    async with Harness(one_step(handler, timeout=5)) as harness:
        await harness.send("in", 0, key="k")
        await harness.advance(200)
        assert (dead(harness), len(outputs(harness))) == (letters, 1 - len(letters))


async def test_a_call_resumes_from_take_without_a_slot_and_new_calls_wait_for_the_count_to_fall():
    spy, other = Spy(seconds=20), Spy(seconds=10)
    topology = one_step(taking(limit := Limit(5), spy), settings={"concurrency": 1})
    topology.source("other", value=int).map(other).sink("others")
    async with Harness(topology) as harness:
        limit.pause(1)
        await harness.send("in", 0, key="k")
        await send_all(harness, range(2), topic="other")
        await harness.advance(1)
        assert (spy.running, other.running) == (1, 1)
        await harness.advance(40)
    assert other.times == [0, 21]


async def test_a_call_in_take_keeps_its_steps_permit():
    entered, limit = [], Limit(1, per=60)

    async def handler(value):
        entered.append(value)
        await limit.take()
        return value

    async with Harness(one_step(handler, concurrency=2)) as harness:
        await send_all(harness, range(9))
        assert entered == [0, 1, 2]


async def test_each_key_has_its_own_bucket():
    spy = Spy()
    await run(one_step(taking(Limit(1, per=10), spy, key=lambda value: value // 10)), [0, 1, 2, 10, 11, 20])
    assert sorted(spy.calls) == [(0, 0), (0, 10), (0, 20), (10, 1), (10, 11), (20, 2)]


async def test_an_amount_above_the_limit_passes_on_a_full_bucket_and_leaves_a_debt():
    spy = Spy()
    await run(one_step(taking(Limit(10, per=10), spy, amount=int)), [4, 30, 1])
    assert spy.calls == [(0, 4), (4, 30), (25, 1)]


async def test_a_refund_wakes_waiters_and_never_overfills():
    limit, spy = Limit(10, per=1000), Spy()
    async with Harness(one_step(taking(limit, spy, amount=int, key=lambda _: "model"))) as harness:
        await send_all(harness, [10, 6, 9, 2])
        limit.refund(6, key="other")
        await harness.advance()
        assert spy.values == [10]
        limit.refund(6, key="model")
        await harness.advance()
        assert spy.values == [10, 6]
        limit.refund(500, key="model")
        await harness.advance()
        assert spy.values == [10, 6, 9]


@both_ways
async def test_a_pause_holds_all_calls_and_a_shorter_one_does_not_cut_it(how):
    limit = Limit(100)

    def ask_for_a_pause(value, call):
        if value == 0:
            limit.pause(30)
            limit.pause(5)
            limit.pause(90, key="another")

    spy = Spy(ask_for_a_pause)
    await run(limited(how, limit, spy), range(3), key=lambda _: "k")
    assert spy.times == [0, 30, 30]


@both_ways
async def test_code_outside_the_handlers_can_pause_a_running_app(how):
    limit = Limit(100)
    async with Harness(limited(how, limit, Spy())) as harness:
        for value in range(2):
            limit.pause(30)
            await harness.send("in", value, key="k")
            await harness.advance(29)
            assert len(outputs(harness)) == value
            await harness.advance(1)
            assert len(outputs(harness)) == value + 1


async def test_a_waiter_that_leaves_takes_nothing():
    limit, spy = Limit(10, per=10), Spy()

    async def impatient(value):
        async with asyncio.timeout(2 if value == 9 else None):
            await limit.take(value)
        return await spy(value)

    async with Harness(one_step(impatient)) as harness:
        await send_all(harness, [10, 9, 1])
        await harness.advance(20)
    assert spy.calls == [(0, 10), (2, 1)]


async def test_idle_keys_are_forgotten():
    class Tenant:
        pass

    limit, tenants = Limit(5, per=10), weakref.WeakSet()

    async def handler(value):
        tenants.add(tenant := Tenant())
        await limit.take(5, key=tenant)
        await limit.take(1, key=tenant)
        return value

    async with Harness(one_step(handler)) as harness:
        await send_all(harness, range(100))
        await harness.advance(5)
        assert len(tenants) == 100
        await harness.advance(20)
        gc.collect()
        assert len(tenants) == 0


async def test_a_thread_can_pause_and_refund():
    limit, times, loop = Limit(1, per=1000), [], asyncio.get_running_loop()

    def handler(value):
        times.append(loop.time())
        limit.pause(7)
        limit.refund(1)
        return value

    await run(one_step(handler, run_in="thread", rate=limit), range(3))
    assert [time - times[0] for time in times] == pytest.approx([0, 7, 14])


async def test_threads_that_take_share_the_workers_bucket():
    limit = Limit(1, per=0.05)

    def handler(value):
        asyncio.run(limit.take())
        return value

    async with Harness(one_step(handler, run_in="thread"), clock="real") as harness:
        began = now()
        await send_all(harness, range(5))
        assert now() - began >= 0.19
        assert len(outputs(harness)) == 5


@both_ways
@pytest.mark.parametrize(("scope", "shares"), [("app", [1 / 3, 2 / 3]), ("worker", [1, 1])])
async def test_workers_split_an_app_wide_limit_by_their_partitions(how, scope, shares, tmp_path):
    spies = [Spy(), Spy()]
    async with Workers(tmp_path, partitions=3) as workers:
        for spy in spies:
            await workers.start(limited(how, Limit(6, scope=scope), spy))
        await workers.clock.advance(15)
        for value in range(1500):
            workers.send(value, str(value), value % 3)
        await workers.clock.advance(20)
        assert sorted(len(spy.calls) for spy in spies) == pytest.approx([21 * 6 * share for share in shares], rel=0.04)

        await workers.stop(0)
        await workers.clock.advance(15)
        before = len(spies[1].calls)
        await workers.clock.advance(10)
        assert len(spies[1].calls) - before == pytest.approx(60, abs=1)

import asyncio
from random import Random
from statistics import fmean

import pytest

from asyncstreams import Breaker, Retry, RetryAfter
from asyncstreams._calls.adaptive import AdaptiveLimit
from asyncstreams.testing import Harness
from tests.flow import services
from tests.flow.rig import Spy, dead, now, one_step, only, outputs, send_all
from tests.flow.services import BASE, MODELS, drive, goodput

MOST = 1000
UNLUCKY = [("refusing, lognormal", 7), ("queueing, pareto", 1)]  # A false slump, and a walk along a plateau.
HARDEST = "collapsing, lognormal"  # A sharp peak under heavy noise. It gets about 80%, more or less by the seed.


def limits(log):
    return [limit for _, _, limit in log]


@pytest.mark.parametrize(("name", "seed"), [*((name, 0) for name in MODELS), *UNLUCKY])
def test_it_comes_close_to_the_best_fixed_concurrency_without_running_away(name, seed):
    service = MODELS[name](Random(seed))
    capacity = service.capacity(0)
    seconds = 4 if capacity > 100 else 15 if capacity > 10 and service.noise is services.steady else 60
    log = drive(service, AdaptiveLimit(MOST), seconds)
    assert goodput(log, seconds / 4, seconds) >= (0.7 if name == HARDEST else 0.8) * service.best(0)
    # A linear slowdown never stops rewarding more calls: 80% of its best takes four times its capacity.
    assert fmean(limits(log)) < 2 + capacity * (14 if isinstance(service, services.Linear) else 3)
    assert fmean(not ok for _, ok, _ in log) < service.errors + 0.08


@pytest.mark.parametrize("kind", [services.Queueing, services.Linear, services.Quadratic, services.Refusing])
def test_the_models_best_is_what_a_fixed_concurrency_reaches(kind):
    fixed = (goodput(drive(kind(Random(0), 4), services.Fixed(n), 10), 2, 10) for n in (2, 3, 4, 6, 8, 120))
    assert max(fixed) == pytest.approx(kind(Random(0), 4).best(0), rel=0.05)


@pytest.mark.parametrize("noise", [services.steady, services.lognormal])
@pytest.mark.parametrize("kind", [services.Queueing, services.Quadratic, services.Refusing])
def test_it_follows_a_capacity_that_rises_and_falls(kind, noise):
    service = kind(Random(0), lambda time: (10, 40, 8, 20, 20)[int(time // 60)], noise)
    log = drive(service, AdaptiveLimit(MOST), 240)
    for start in range(30, 240, 60):
        assert goodput(log, start, start + 30) >= 0.8 * service.best(start)


def test_it_backs_off_in_an_outage_and_comes_back():
    class Interrupted(services.Queueing):
        def serve(self, now, *load):
            return (BASE, False) if 5 < now < 20 else super().serve(now, *load)

    log = drive(service := Interrupted(Random(0), 40), AdaptiveLimit(MOST), 40)
    assert max(limit for at, _, limit in log if 15 < at < 20) <= 2
    assert goodput(log, 30, 40) >= 0.8 * service.best(0)


def test_a_short_stall_does_not_throw_it_back():
    class Stalling(services.Queueing):
        def serve(self, now, *load):
            latency, ok = super().serve(now, *load)
            return latency + 0.3 * (now % 2 < BASE), ok

    control, fixed = AdaptiveLimit(MOST), services.Fixed(60)
    auto, best = (goodput(drive(Stalling(Random(0), 40), each, 30), 5, 30) for each in (control, fixed))
    assert auto >= 0.8 * best


@pytest.mark.parametrize("kind", [services.Quadratic, services.Refusing])
async def test_a_step_finds_the_capacity_of_its_service(kind):
    service, running, ends = kind(Random(0), 20), set(), []

    async def call(value):
        running.add(value)
        latency, ok = service.answer(now(), len(running))
        await asyncio.sleep(latency)
        running.remove(value)
        if not ok:
            raise RetryAfter(0.1)
        ends.append(now())
        return value

    async with Harness(one_step(call, concurrency="auto")) as harness:
        await send_all(harness, range(2500))
        await harness.advance(20)
    assert 1500 / (ends[2300] - ends[800]) >= 0.8 * service.best(0)


async def test_it_stays_within_the_workers_slots_and_does_not_grow_while_unused():
    spy = Spy(seconds=1)
    async with Harness(one_step(spy, concurrency="auto"), concurrency=30) as harness:
        await send_all(harness, range(400), key=lambda value: str(value % 2))
        await harness.advance(200)
        await send_all(harness, range(900))
        assert spy.running == 8
        await harness.advance(100)
        assert (spy.peak, len(outputs(harness))) == (30, 1300)


async def test_it_works_behind_a_breaker():
    down = set(range(300))
    topology = one_step(Spy(only(down, OSError()), 0.1), concurrency="auto", breaker=Breaker(), retry=Retry())
    async with Harness(topology) as harness:
        await send_all(harness, range(300))
        await harness.advance(600)
        down.clear()
        await harness.advance(40)
        assert (len(outputs(harness)), dead(harness)) == (300, [])

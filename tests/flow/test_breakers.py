from asyncstreams import Breaker, Reject, Retry, RetryAfter, Topology
from asyncstreams.testing import Harness
from tests.flow.rig import Spy, dead, first, one_step, only, outputs, send_all

PATIENT = Retry(5, delay=0.01, jitter=0)


async def test_an_open_breaker_makes_one_probe_a_period_until_one_succeeds():
    down = set(range(10))
    spy = Spy(only(down, OSError()))
    async with Harness(one_step(spy, breaker=Breaker(3, reset_after=10), retry=PATIENT, concurrency=1)) as harness:
        await send_all(harness, range(10))
        await harness.advance(35)
        assert spy.times == [0, 0, 0, 10, 20, 30]
        down.clear()
        await harness.advance(5)
        assert (sorted(outputs(harness)), spy.times[6:]) == (list(range(10)), [40] * 10)


async def test_a_long_outage_spends_no_attempts_and_trips_no_failure_limit():
    down = set(range(300))
    spy = Spy(only(down, OSError()), seconds=1)
    topology = one_step(spy, breaker=Breaker(reset_after=60), retry=Retry(2), settings={"failure_limit": 1})
    async with Harness(topology, partitions=2) as harness:
        await send_all(harness, range(300), key=lambda value: str(value % 100))
        await harness.advance(7200)
        down.clear()
        await harness.advance(70)
        assert (sorted(outputs(harness)), dead(harness)) == (list(range(300)), [])


async def test_without_retries_only_the_failures_that_open_it_are_given_up():
    down = set(range(50))
    async with Harness(one_step(Spy(only(down, OSError()), seconds=1), breaker=Breaker(4))) as harness:
        await send_all(harness, range(50))
        await harness.advance(600)
        down.clear()
        await harness.advance(10)
        assert (len(dead(harness)), len(outputs(harness))) == (4, 46)


async def test_only_failures_in_a_row_open_it():
    spy = Spy(lambda value, call: OSError() if value % 3 else None)
    async with Harness(one_step(spy, breaker=Breaker(3))) as harness:
        await send_all(harness, range(30), key=lambda _: "k")
        assert len(spy.calls) == 30


async def test_rejections_and_requests_for_a_pause_do_not_open_it():
    spy = Spy(lambda value, call: Reject() if value % 2 else RetryAfter(1) if call == 1 else None)
    async with Harness(one_step(spy, breaker=Breaker(1, reset_after=100))) as harness:
        await send_all(harness, range(10))
        await harness.advance(1)
        assert (len(dead(harness)), len(outputs(harness))) == (5, 5)


async def test_timeouts_open_it():
    spy = Spy(seconds=100)
    async with Harness(one_step(spy, breaker=Breaker(2, reset_after=10), timeout=1, concurrency=1)) as harness:
        await send_all(harness, range(5))
        await harness.advance(25)
    assert spy.times == [0, 1, 12, 23]


async def test_one_tenants_outage_holds_no_slot_or_permit_from_the_others():
    down = set(range(100, 120))
    breaker = Breaker(2, key=lambda value: value // 100)
    topology = one_step(Spy(only(down, OSError())), breaker=breaker, retry=PATIENT, concurrency=1)
    async with Harness(topology, concurrency=1) as harness:
        await send_all(harness, [*sorted(down), *range(20)])
        await harness.advance(60)
        assert outputs(harness) == list(range(20))
        down.clear()
        await harness.advance(5)
        assert (len(outputs(harness)), dead(harness)) == (40, [])


async def test_a_tenant_function_that_fails_is_that_records_error():
    breaker = Breaker(key=lambda value: [] if value == 1 else 1 // value)
    async with Harness(one_step(Spy(), breaker=breaker, concurrency=1)) as harness:
        await send_all(harness, range(3))
        assert (dead(harness), outputs(harness)) == ([0, 1], [2])


async def test_steps_that_share_a_breaker_open_and_close_together():
    breaker, other = Breaker(2, reset_after=10), Spy()
    topology = one_step(Spy(first(2, OSError())), breaker=breaker, retry=PATIENT)
    topology.source("other", value=int).map(other, breaker=breaker).sink("out")
    topology.source("apart", value=int).map(Spy(), breaker=Breaker(2)).sink("out")
    async with Harness(topology) as harness:
        await harness.send("in", 1, key="k")
        await harness.advance(1)
        await harness.send("other", 2, key="k")
        await harness.send("apart", 3, key="k")
        assert outputs(harness) == [3]
        await harness.advance(10)
        assert outputs(harness) == [3, 2, 1]


async def test_poison_records_do_not_keep_it_open_once_a_good_one_comes():
    poison = set(range(30))
    topology = one_step(Spy(only(poison, ValueError()), 1), breaker=Breaker(20, reset_after=10), retry=Retry(2))
    async with Harness(topology) as harness:
        await send_all(harness, poison)
        await harness.advance(15)
        await harness.send("in", 99, key="good")
        await harness.advance(11)
        assert outputs(harness) == [99]
        assert dead(harness)


async def test_a_probe_that_is_rejected_shows_that_the_service_is_back():
    spy = Spy(lambda value, call: None if value else OSError() if call == 1 else Reject())
    async with Harness(one_step(spy, breaker=Breaker(1), retry=PATIENT)) as harness:
        await send_all(harness, range(3), key=lambda _: "k")
        await harness.advance(5)
        assert (dead(harness), outputs(harness)) == ([0], [1, 2])


async def test_records_behind_an_open_breaker_survive_a_restart():
    down, topology = {0, 1, 2}, Topology("flow")
    topology.source("in", value=int).map(Spy(only(down, OSError())), breaker=Breaker(1), retry=PATIENT).sink("out")
    async with Harness(topology) as harness:
        await send_all(harness, range(3))
        await harness.advance(12)
        down.clear()
        await harness.restart()
        assert outputs(harness) == [0, 1, 2]


async def test_a_record_that_changes_tenant_while_it_waits_leaves_the_probe_to_another():
    tenants, spy = dict.fromkeys(range(3), "old"), Spy(only({0}, OSError()))
    async with Harness(one_step(spy, breaker=Breaker(1, reset_after=5, key=tenants.get))) as harness:
        await send_all(harness, [0])
        await send_all(harness, [1, 2])
        tenants[1] = "new"
        await harness.advance(11)
        assert outputs(harness) == [1, 2]

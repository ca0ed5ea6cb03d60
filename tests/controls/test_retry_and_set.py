"""`retry`, `set` and `unset`."""

import pytest

from asyncstreams import Breaker, Limit, Retry, RetryAfter, Topology
from asyncstreams.testing import Harness
from tests.flow.rig import Spy, dead, one_step, outputs, send_all

DAY = 86_400


def failing_once(error=OSError):
    return Spy(lambda value, call: error() if call == 1 else None)


@pytest.mark.parametrize("overflow", ["wait", "park"])
@pytest.mark.parametrize(
    ("selector", "tried"),
    [({}, [1, 2, 3]), ({"key": "1"}, [1]), ({"tenant": "0"}, [2]), ({"step": "last"}, [3]), ({"topic": "in"}, [1, 2])],
)
async def test_retry_ends_the_waits_that_it_selects(selector, tried, overflow):
    topology = Topology("app")
    for topic, step in (("in", "first"), ("other", "last")):
        source = topology.source(topic, value=int, overflow=overflow, tenant=lambda n: str(n % 2))
        source.map(failing_once(), name=step, retry=Retry(delay=DAY)).sink("out")
    async with Harness(topology) as harness:
        await send_all(harness, [1, 2])
        await send_all(harness, [3], topic="other")
        await harness.advance(5)
        await harness.control.retry(**selector)
        assert sorted(outputs(harness)) == tried


async def test_a_retry_is_not_repeated_at_the_next_start():
    spy = Spy(lambda value, call: OSError())
    async with Harness(one_step(spy, retry=Retry(None, delay=DAY), source={"overflow": "park"})) as harness:
        await send_all(harness, [1])
        await harness.control.retry()
        await harness.restart()
        await harness.advance(60)
        assert len(spy.calls) == 2


@pytest.mark.parametrize(
    "topology",
    [
        lambda: one_step(failing_once(lambda: RetryAfter(DAY))),
        lambda: one_step(failing_once(), kind="map_batch", size=2, retry=Retry(delay=DAY)),
        lambda: one_step(failing_once(), retry=Retry(), breaker=Breaker(1, reset_after=DAY)),
        lambda: one_step(failing_once(), retry=Retry(delay=DAY), breaker=Breaker(1, reset_after=DAY, key=bool)),
    ],
    ids=["RetryAfter", "a batch", "a breaker", "a retry under a breaker"],
)
async def test_retry_reaches_every_kind_of_wait(topology):
    async with Harness(topology()) as harness:
        await send_all(harness, [1, 2])
        await harness.advance(5)
        assert outputs(harness) == []
        await harness.control.retry()
        await harness.advance(1)
        assert sorted(outputs(harness)) == [1, 2]


@pytest.mark.parametrize(("usual", "peak"), [(None, 40), (5, 5), ("auto", 8)])
async def test_concurrency_is_overridden_through_a_restart_and_given_back(usual, peak):
    async with Harness(one_step(spy := Spy(seconds=1), name="call", concurrency=usual)) as harness:
        await harness.control.set("call", concurrency=2, reason="the database is hot")
        await harness.restart()
        await send_all(harness, range(48))
        await harness.advance(4.5)
        assert spy.peak == harness.status().steps[1].concurrency == 2
        await harness.control.unset("call")
        assert spy.running == peak


async def test_a_step_that_had_no_limit_counts_the_calls_that_were_running():
    async with Harness(one_step(spy := Spy(seconds=lambda n: 1 + n), name="call")) as harness:
        await send_all(harness, range(4))
        await harness.control.set("call", concurrency=2)
        await send_all(harness, range(4, 10))
        await harness.advance(2.5)
        assert (spy.running, len(spy.calls)) == (2, 4)
        spy.peak = 0
        await harness.advance(60)
        assert (spy.peak, len(outputs(harness))) == (2, 10)


@pytest.mark.parametrize("usual", [None, Limit(1, per=DAY)])
async def test_a_rate_is_overridden_for_the_records_that_wait_already(usual):
    async with Harness(one_step(spy := Spy(), name="call", rate=usual)) as harness:
        await harness.control.set("call", rate=Limit(1, per=100))
        await send_all(harness, range(100))
        assert len(spy.calls) == 1
        await harness.control.set("call", rate=Limit(10))
        await harness.advance(2.05)
        assert len(spy.calls) == 31
        assert [control.rate for control in await harness.control.list()] == ["10/1s"]
        await harness.control.unset("call")
        await harness.advance(60)
        assert len(spy.calls) == (32 if usual else 100)


async def test_a_rate_keeps_the_key_that_the_code_gives_it():
    async with Harness(one_step(spy := Spy(), name="call", rate=Limit(1, DAY, key=lambda n: n % 2))) as harness:
        await send_all(harness, range(20))
        await harness.control.set("call", rate=Limit(3, DAY))
        assert sorted(value for _, value in spy.calls) == list(range(8))


async def test_a_rate_holds_for_a_plain_function_and_for_batches():
    topology = Topology("app")
    stream = topology.source("in", value=int)
    stream.map(abs, name="plain").map_batch(spy := Spy(), size=2, wait=5, name="batch").sink("out")
    async with Harness(topology) as harness:
        await harness.control.set("plain", rate=Limit(6, DAY))
        await harness.control.set("batch", rate=Limit(2, DAY))
        await send_all(harness, range(10))
        assert (harness.status().steps[1].done, [len(batch) for _, batch in spy.calls]) == (6, [2, 2])


@pytest.mark.parametrize("usual", [None, DAY])
async def test_a_timeout_ends_a_call_that_hangs_already(usual):
    async with Harness(one_step(Spy(seconds=2 * DAY), name="call", timeout=usual)) as harness:
        await send_all(harness, [1])
        await harness.advance(20)
        await harness.control.set("call", timeout=30)
        await harness.advance(9)
        assert dead(harness) == []
        await harness.advance(2)
        assert "timeout of 30 s" in harness.dead_letters[0].error


async def test_options_are_set_one_by_one_and_unset_together():
    async with Harness(one_step(Spy(seconds=50), name="call")) as harness:
        await harness.control.set("call", timeout=30, reason="first")
        await send_all(harness, [1])
        await harness.advance(20)
        await harness.control.set("call", concurrency=3, reason="second")
        listed = await harness.control.list()
        assert [(each.timeout, each.concurrency, each.reason) for each in listed] == [
            (30, None, "first"),
            (None, 3, "second"),
        ]
        assert harness.status().controls == tuple(listed)
        await harness.control.unset("call")
        await harness.advance(60)
        assert (outputs(harness), harness.status().controls) == ([1], ())

import asyncio
from datetime import timedelta
from itertools import pairwise

import pytest

from asyncstreams import Breaker, Limit, Reject, Retry, RetryAfter, Store, Topology, UsageError
from asyncstreams.testing import Harness
from tests.flow.rig import Spy, always, dead, first, one_step, outputs, send_all


async def run_one(handler, seconds=1000, **options):
    async with Harness(one_step(handler, **options)) as harness:
        await harness.send("in", 1, key="k")
        await harness.advance(seconds)
        return outputs(harness), harness.dead_letters


async def test_a_timeout_is_per_attempt_and_leads_to_a_dead_letter():
    spy = Spy(seconds=3600)
    results, [letter] = await run_one(spy, timeout=timedelta(seconds=5), retry=Retry(3, delay=1, jitter=0))
    assert (results, spy.times, spy.running) == ([], [0, 6, 13], 0)
    assert (letter.attempts, letter.error) == (3, "TimeoutError: no result within the step's timeout of 5 s")


async def test_each_call_times_out_at_its_own_deadline():
    topology = Topology("flow", dead_letter="dead")
    topology.source("slow", value=int).map(Spy(seconds=99), timeout=10).sink("out")
    topology.source("in", value=int).map(Spy(seconds=lambda value: value), timeout=3).sink("out")
    async with Harness(topology) as harness:
        await harness.send("slow", 99, key="a")
        await send_all(harness, [2, 4])
        await harness.advance(2.9)
        assert (outputs(harness), dead(harness)) == ([2], [])
        await harness.advance(0.2)
        assert dead(harness) == [4]
        await harness.advance(7)
        assert dead(harness) == [4, 99]


@pytest.mark.parametrize("reaction", ["return", "uncancel", "linger", "reject"])
async def test_a_timeout_is_never_a_success_whatever_the_handler_makes_of_it(reaction):
    async def stubborn(value):
        try:
            await asyncio.sleep(100 if value == 0 else 0.1)
        except asyncio.CancelledError:
            if reaction == "uncancel":
                asyncio.current_task().uncancel()
            elif reaction == "linger":
                await asyncio.sleep(5)
            elif reaction == "reject":
                raise Reject("cancelled") from None
        return value

    async with Harness(one_step(stubborn, timeout=1, settings={"concurrency": 1})) as harness:
        await send_all(harness, range(3), key=lambda _: "k")
        await harness.advance(10)
        assert (outputs(harness), dead(harness)) == ([1, 2], [0])
        assert harness.dead_letters[0].error.startswith("TimeoutError")


async def test_a_handlers_own_timeout_works_beside_the_steps():
    async def patient(value):
        try:
            async with asyncio.timeout(1):
                await asyncio.sleep(10)
        except TimeoutError:
            await asyncio.sleep(1)
        return value

    assert await run_one(patient, timeout=5) == ([1], [])


async def test_a_timeout_covers_an_awaitable_from_a_plain_function():
    results, [letter] = await run_one(lambda value: asyncio.sleep(10, value), timeout=1)
    assert results == []
    assert letter.error.startswith("TimeoutError")


@pytest.mark.parametrize(
    ("retry", "times"),
    [
        (None, [0]),
        (Retry(1), [0]),
        (Retry(jitter=0), [0, 0.1, 0.3]),
        (Retry(5, delay=timedelta(seconds=1), jitter=0), [0, 1, 3, 7, 15]),
        (Retry(6, delay=1, max_delay=3, jitter=0), [0, 1, 3, 6, 9, 12]),
        (Retry(3, delay=0), [0, 0, 0]),
        (Retry(None, delay=1, jitter=0, within=10), [0, 1, 3, 7]),
        (Retry(2, delay=1, jitter=0, within=10), [0, 1]),
        (Retry(2, delay=1, jitter=0, on=(KeyError, OSError)), [0, 1]),
        (Retry(2, on=KeyError), [0]),
    ],
)
async def test_when_attempts_are_made(retry, times):
    spy = Spy(always(ConnectionError("down")))
    _, [letter] = await run_one(spy, retry=retry)
    assert spy.times == times
    assert (letter.attempts, letter.error) == (len(times), "ConnectionError: down")


async def test_endless_retries_outlast_any_outage():
    spy = Spy(first(200, OSError()))
    assert await run_one(spy, 6000, retry=Retry(None)) == ([1], [])
    gaps = [later - earlier for earlier, later in pairwise(spy.times[20:])]
    assert 23.99 <= min(gaps) < 25 and 29 < max(gaps) <= 30.01


async def test_jitter_spreads_records_that_failed_together():
    spy = Spy(first(1, OSError()))
    async with Harness(one_step(spy, retry=Retry(delay=10, jitter=0.5))) as harness:
        await send_all(harness, range(100))
        await harness.advance(20)
    assert 5 <= spy.times[100] < 6 and 14 < spy.times[199] <= 15


@pytest.mark.parametrize("error", [OSError(), RetryAfter(10)])
async def test_a_waiting_record_keeps_its_keys_order_and_holds_no_slot(error):
    spy = Spy(lambda value, call: error if value == 0 and call == 1 else None)
    topology = one_step(spy, retry=Retry(delay=10, jitter=0), concurrency=1, settings={"concurrency": 1})
    async with Harness(topology) as harness:
        await send_all(harness, range(4), key=lambda value: str(value % 2))
        assert outputs(harness) == [1, 3]
        await harness.advance(10)
        assert outputs(harness) == [1, 3, 0, 2]


async def test_a_retry_repeats_only_the_failed_item_and_discards_its_effects():
    before, attempts, total = Spy(), [], Store("total", int)

    def add(record, ctx):
        attempts.append((record.value, ctx.attempt))
        ctx.state(total).set(ctx.state(total).get(0) + record.value)
        ctx.emit(ctx.state(total).get())
        if record.value == 20 and ctx.attempt < 3:
            raise OSError

    topology = Topology("flow")
    children = topology.source("in", value=int).map(before).flat_map(lambda _: [10, 20, 30])
    children.process(add, stores=[total], retry=Retry()).sink("out")
    async with Harness(topology) as harness:
        await harness.send("in", 1, key="k")
        await harness.advance(1)
        assert outputs(harness) == [10, 30, 60]
    assert (before.values, attempts) == ([1], [(10, 1), (20, 1), (20, 2), (20, 3), (30, 1)])


@pytest.mark.parametrize("retry", [None, Retry(1, on=KeyError)])
async def test_retry_after_spends_no_attempt(retry):
    spy = Spy(first(3, RetryAfter(timedelta(seconds=100))))
    assert await run_one(spy, retry=retry) == ([1], [])
    assert spy.times == [0, 100, 200, 300]


async def test_within_also_ends_retry_after():
    spy = Spy(always(RetryAfter(4)))
    _, [letter] = await run_one(spy, retry=Retry(within=10))
    assert spy.times == [0, 4, 8]
    assert letter.error.startswith("RetryAfter")


async def test_reject_is_never_retried():
    spy = Spy(always(Reject("no such customer")))
    _, [letter] = await run_one(spy, retry=Retry(None))
    assert (spy.times, letter.attempts, letter.error) == ([0], 1, "Reject: no such customer")


@pytest.mark.parametrize(
    ("errors", "times"),
    [
        ([Reject()], [0]),
        ([RetryAfter(1), Reject()], [0]),
        ([RetryAfter(3), RetryAfter(7)], [0, 7]),
        ([OSError(), OSError()], [0, 1]),
        ([OSError(), KeyError()], [0]),
    ],
)
async def test_errors_count_as_themselves_inside_an_exception_group(errors, times):
    spy = Spy(first(1, ExceptionGroup("from a task group", errors)))
    await run_one(spy, retry=Retry(delay=1, jitter=0, on=OSError))
    assert spy.times == times


async def awaits_a_cancelled_future(value):
    future = asyncio.get_running_loop().create_future()
    future.cancel()
    await future


async def cancels_its_task(value):
    asyncio.current_task().cancel()
    await asyncio.sleep(1)


def raises_cancelled(value):
    raise asyncio.CancelledError


@pytest.mark.parametrize(
    ("handler", "run_in"),
    [
        (awaits_a_cancelled_future, None),
        (cancels_its_task, None),
        (raises_cancelled, None),
        (raises_cancelled, "thread"),
    ],
)
async def test_a_stray_cancellation_is_a_failed_attempt(handler, run_in):
    _, [letter] = await run_one(handler, retry=Retry(3), run_in=run_in)
    assert letter.attempts == 3
    assert "not by asyncstreams" in letter.error


async def test_a_steps_concurrency_spans_partitions_and_its_waiters_hold_no_slot():
    narrow, other = Spy(seconds=1), Spy(seconds=1)
    topology = one_step(narrow, concurrency=3, settings={"concurrency": 10})
    topology.source("other", value=int).map(other).sink("others")
    async with Harness(topology, partitions=4) as harness:
        await send_all(harness, range(30))
        await send_all(harness, range(30), topic="other")
        await harness.advance(15)
        assert (len(outputs(harness)), narrow.peak, other.times.count(0)) == (30, 3, 7)


async def test_narrow_steps_in_a_row_do_not_deadlock_on_one_slot():
    topology = Topology("flow", concurrency=1)
    stream = topology.source("in", value=int)
    for _ in range(3):
        stream = stream.map(Spy(seconds=1), concurrency=1, rate=Limit(2))
    stream.sink("out")
    async with Harness(topology) as harness:
        await send_all(harness, range(10))
        await harness.advance(30)
        assert sorted(outputs(harness)) == list(range(10))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Retry(0), "attempts"),
        (lambda: Retry(2.5), "attempts"),
        (lambda: Retry(delay=-1), "delay"),
        (lambda: Retry(max_delay="1m"), "max_delay"),
        (lambda: Retry(jitter=2), "jitter"),
        (lambda: Retry(on=[OSError]), "exception class"),
        (lambda: Retry(on=()), "exception class"),
        (lambda: Retry(within=0), "within"),
        (lambda: Limit(0), "above 0"),
        (lambda: Limit(float("nan")), "amount"),
        (lambda: Limit(1, per=0), "per"),
        (lambda: Limit(1, scope="cluster"), "scope"),
        (lambda: Limit(1).refund(-1), "refunded"),
        (lambda: Limit(1).pause(None), "pause"),
        (lambda: Limit(1).pause(1), "event loop"),
        (lambda: Breaker(0), "failures"),
        (lambda: Breaker(reset_after=0), "reset_after"),
        (lambda: Breaker(key="tenant"), "function of the value"),
        (lambda: one_step(abs, retries=3), "retry"),
        (lambda: one_step(abs, retry=3), r"step abs must be a Retry\("),
        (lambda: one_step(abs, rate=100), r"Limit\("),
        (lambda: one_step(abs, breaker=True), r"Breaker\("),
        (lambda: one_step(abs, timeout=0), "timeout of step abs"),
        (lambda: one_step(abs, concurrency=0), "concurrency of step abs"),
        (lambda: one_step(abs, concurrency="max"), "auto"),
        (lambda: one_step(abs, on_error="ignore"), "skip"),
        (lambda: one_step(abs, run_in="fork"), "process"),
        (lambda: one_step(Spy(), run_in="thread"), "is async"),
        (lambda: one_step(lambda value: value, run_in="process"), "top of a module"),
        (lambda: one_step(abs, kind="map_batch", size=0), "size"),
        (lambda: one_step(abs, kind="map_batch", wait=-1), "wait"),
        (lambda: one_step(abs, kind="map_batch", breaker=Breaker(key=abs)), "mixes tenants"),
    ],
)
def test_a_bad_argument_is_named(build, message):
    with pytest.raises(UsageError, match=message):
        build()


@pytest.mark.parametrize("kind", ["map", "map_batch"])
async def test_a_record_in_endless_retries_shows_with_its_error(kind):
    async with Harness(one_step(Spy(always(OSError())), kind=kind, name="call", retry=Retry(None))) as harness:
        await send_all(harness, [7, 8])
        await harness.advance(100)
        [stuck] = [partition.oldest for partition in harness.status().partitions if partition.oldest]
    assert ("7" in stuck.key, stuck.offset, stuck.step, round(stuck.age)) == (True, 0, "call", 100)
    assert "OSError" in stuck.error


async def test_a_handler_that_never_returns_shows_with_its_key_offset_and_age():
    async with Harness(one_step(Spy(seconds=lambda value: value))) as harness:
        await send_all(harness, [1, 999_999, 2])
        await harness.advance(100)
        [stuck] = [partition.oldest for partition in harness.status().partitions if partition.oldest]
        assert outputs(harness) == [1, 2]
    assert ("999999" in stuck.key, stuck.offset, round(stuck.age)) == (True, 1, 100)

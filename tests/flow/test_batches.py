import asyncio
import threading

import pytest

from asyncstreams import Breaker, Limit, Reject, Retry, RetryAfter, Topology
from asyncstreams.testing import Harness
from tests.flow.rig import Spy, dead, first, one_step, outputs, send_all
from tests.flow.workers import Workers


def batched(handler, **options):
    return one_step(handler, kind="map_batch", **{"size": 8, "wait": 1, **options})


def spoiled_by(bad, error):
    return lambda values, call: error if bad & set(values) else None


async def run(topology, values, seconds=100, **options):
    async with Harness(topology) as harness:
        await send_all(harness, values, **options)
        await harness.advance(seconds)
        return outputs(harness), harness.dead_letters


async def test_batches_fill_across_partitions_and_only_the_last_waits():
    spy = Spy()
    async with Harness(batched(spy), partitions=5) as harness:
        await send_all(harness, range(20))
        await harness.advance(1)
        assert {(record.key, record.value) for record in harness.read("out")} == {(str(n), n) for n in range(20)}
    assert [(time, len(values)) for time, values in spy.calls] == [(0, 8), (0, 8), (1, 4)]


@pytest.mark.parametrize("order", ["key", "none"])
async def test_a_batch_holds_one_record_of_a_key(order):
    spy = Spy()
    await run(batched(spy, source={"order": order}), range(6), key=lambda value: str(value % 2))
    assert spy.values == [[0, 1], [2, 3], [4, 5]]


async def test_a_batch_takes_one_slot_and_one_token():
    spy = Spy(seconds=1)
    await run(batched(spy, rate=Limit(2, per=20), settings={"concurrency": 1}), range(24))
    assert [(time, len(values)) for time, values in spy.calls] == [(0, 8), (1, 8), (10, 8)]


async def test_a_batch_goes_on_filling_while_it_waits_for_the_service():
    spy = Spy(seconds=10)
    async with Harness(batched(spy, concurrency=1)) as harness:
        for value in range(5):
            await harness.send("in", value, key=str(value))
            await harness.advance(2)
        await harness.advance(20)
    assert spy.values == [[0], [1, 2, 3, 4]]


@pytest.mark.parametrize(
    ("handler", "results"),
    [
        (lambda values: None, [1, 2]),
        (lambda values: (-value for value in values), [-1, -2]),
        (lambda values: asyncio.sleep(1, (7, 8)), [7, 8]),
    ],
)
async def test_what_the_function_may_return(handler, results):
    assert await run(batched(handler), [1, 2]) == (results, [])


async def test_a_generator_runs_in_the_steps_thread():
    def where(values):
        for _ in values:
            yield threading.current_thread() is threading.main_thread()

    assert await run(batched(where, run_in="thread"), [1, 2]) == ([False, False], [])


@pytest.mark.parametrize("result", [[], [1, 2, 3], "ab", {1: 1, 2: 2}, 2])
async def test_results_that_do_not_match_the_inputs_are_never_passed_on(result):
    results, letters = await run(batched(lambda values: result), [1, 2])
    assert (results, len(letters)) == ([], 2)
    assert "one result per input" in letters[0].error


async def test_an_exception_among_the_results_is_that_records_alone():
    calls = []
    errors = {1: [Reject("bad")], 2: [OSError()], 3: [RetryAfter(9)] * 3, 4: [asyncio.CancelledError()] * 2}

    def handler(values):
        calls.extend(values)
        return [errors[value].pop() if errors.get(value) else value for value in values]

    results, letters = await run(batched(handler, retry=Retry(2)), range(6))
    assert results == [0, 5, 2, 3]
    assert [(letter.record.value, letter.attempts) for letter in letters] == [(b"1", 1), (b"4", 2)]
    assert [calls.count(value) for value in range(6)] == [1, 1, 2, 4, 2, 1]


@pytest.mark.parametrize(("bad", "calls"), [({37}, 13), ({0, 63}, 23), (set(range(64)), 127)])
async def test_reject_halves_a_batch_down_to_the_records_at_fault(bad, calls):
    spy = Spy(spoiled_by(bad, Reject("bad row")))
    results, letters = await run(batched(spy, size=64, retry=Retry(None)), range(64))
    assert (set(results), {int(letter.record.value) for letter in letters}) == (set(range(64)) - bad, bad)
    assert (len(results) + len(letters), spy.times) == (64, [0] * calls)


@pytest.mark.parametrize(("error", "retry"), [(OSError(), Retry(3, delay=1, jitter=0)), (RetryAfter(1), None)])
async def test_a_failed_batch_is_tried_again_whole(error, retry):
    spy = Spy(first(1, error))
    assert await run(batched(spy, size=3, retry=retry), range(3)) == ([0, 1, 2], [])
    assert spy.calls == [(0, [0, 1, 2]), (1, [0, 1, 2])]


@pytest.mark.parametrize("attempts", [1, 3])
async def test_a_batch_that_is_out_of_attempts_runs_its_records_singly(attempts):
    spy = Spy(spoiled_by({1}, ValueError()))
    results, [letter] = await run(batched(spy, retry=Retry(attempts)), range(3))
    assert spy.values == [[0, 1, 2]] * attempts + [[0], [1], [2]]
    assert (results, letter.record.value, letter.attempts) == ([0, 2], b"1", attempts + 1)


async def test_a_record_that_hangs_its_batch_is_found_by_the_timeout():
    spy = Spy(seconds=lambda values: 999 if 1 in values else 1)
    results, [letter] = await run(batched(spy, timeout=5), range(3))
    assert (results, letter.record.value) == ([0, 2], b"1")
    assert letter.error.startswith("TimeoutError")


async def test_a_breaker_keeps_batches_whole_through_an_outage():
    down = set(range(24))
    spy = Spy(spoiled_by(down, OSError()))
    async with Harness(batched(spy, breaker=Breaker(2), retry=Retry(2))) as harness:
        await send_all(harness, range(24))
        await harness.advance(600)
        down.clear()
        await harness.advance(6)
        assert (sorted(outputs(harness)), dead(harness)) == (list(range(24)), [])
    assert {len(values) for values in spy.values} == {8}


def with_children(handler, **options):
    topology = Topology("flow", dead_letter="dead")
    children = topology.source("in", value=int).flat_map(lambda value: range(value, value + 6))
    children.map_batch(handler, size=4, wait=1, **options).sink("out")
    return topology


async def test_a_records_children_are_batched_together_and_keep_their_order():
    spy = Spy()
    results, _ = await run(with_children(spy), [10, 20])
    assert spy.values == [[10, 11, 12, 13], [20, 21, 22, 23], [14, 15, 24, 25]]
    assert results == [*range(10, 16), *range(20, 26)]


async def test_only_the_failed_child_is_tried_again_and_a_rejected_one_takes_its_record():
    calls = []

    def handler(values):
        calls.extend(values)
        return [Reject() if n == 25 else OSError() if n == 11 and calls.count(n) == 1 else n for n in values]

    results, [letter] = await run(with_children(handler, retry=Retry()), [10, 20])
    assert (results, letter.record.value) == (list(range(10, 16)), b"20")
    assert sorted(calls) == [10, 11, *range(11, 16), *range(20, 26)]


@pytest.mark.parametrize("crash", [False, True])
async def test_a_restart_runs_batches_again_that_were_in_flight_or_filling(crash):
    spy = Spy(seconds=10)
    async with Harness(batched(spy), partitions=2) as harness:
        await send_all(harness, range(11))
        await harness.restart(crash=crash)
        assert outputs(harness) == []
        await harness.advance(11)
        assert (sorted(outputs(harness)), spy.running) == (list(range(11)), 0)


async def test_a_shutdown_finishes_the_batch_in_flight_and_starts_no_other(tmp_path):
    spies = [Spy(seconds=0.3), Spy()]
    async with Workers(tmp_path, partitions=1) as workers:
        await workers.start(batched(spies[0], concurrency=1))
        await workers.clock.advance(5)
        for value in range(24):
            workers.send(value, str(value), 0)
        await workers.clock.advance(0.1)
        await workers.stop(0)
        await workers.start(batched(spies[1]))
        await workers.clock.advance(5)
    assert spies[0].values == [list(range(8))]
    assert spies[1].values == [list(range(8, 16)), list(range(16, 24))]


async def test_a_batch_goes_on_for_the_partitions_that_a_rebalance_leaves(tmp_path):
    done = []

    async def slow(values):
        await asyncio.sleep(30)

    def build():
        topology = Topology("flow")
        topology.source("in", value=int).map_batch(slow, size=4, concurrency=1).for_each(done.append)
        return topology

    async with Workers(tmp_path, partitions=2) as workers:
        await workers.start(build())
        await workers.clock.advance(5)
        for value in range(10):
            workers.send(value, str(value), value % 2)
            await workers.clock.advance(0.001)
        await workers.start(build())
        await workers.clock.advance(200)
    assert sorted(done) == list(range(10))

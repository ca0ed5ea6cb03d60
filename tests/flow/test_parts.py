"""`gather`: the parts of one record as calls of their own."""

import asyncio
import logging
import threading
import tracemalloc

import pytest

from asyncstreams import Breaker, Limit, Record, RecordError, Reject, Retry, Topology, UsageError
from asyncstreams._operators.gathering import Gathering
from asyncstreams.monitoring import PositionFilter
from asyncstreams.testing import Harness
from tests.flow.rig import Spy, always, dead, now, only, outputs, send_all
from tests.support.checkers import Broken, Call, History, Input
from tests.support.parts import Gathered, WholeParts


def three(value):
    return [10 * value + number for number in range(3)]


def gathering(handler, split=three, *, settings=None, source=None, **options):
    topology = Topology("flow", **{"dead_letter": "dead", **(settings or {})})
    topology.source("in", value=int, **(source or {})).gather(split, handler, **options).sink("out")
    return topology


def step_status(harness):
    return next(step for step in harness.status().steps if step.kind == "gather")


async def test_parts_run_at_once_and_their_results_keep_their_order():
    spy = Spy(seconds=lambda part: 1 - part / 1000)
    async with Harness(gathering(spy, range)) as harness:
        await send_all(harness, [200, 0, 1])
        assert (spy.running, step_status(harness).running) == (201, 2)
        await harness.advance(1)
        assert sorted(outputs(harness)) == [[0, []], [1, [0]], [200, list(range(200))]]
        assert step_status(harness).done == 3


async def test_a_key_s_next_record_waits_for_the_last_part():
    spy = Spy(seconds=lambda part: 5 if part == 11 else 1)
    async with Harness(gathering(spy)) as harness:
        await send_all(harness, [1, 2], key=lambda _: "k")
        await harness.advance(10)
        assert spy.calls == [(0, 10), (0, 11), (0, 12), (5, 20), (5, 21), (5, 22)]


@pytest.mark.parametrize("limit", [{"settings": {"concurrency": 4}}, {"concurrency": 4}, {"rate": Limit(4, per=1)}])
async def test_each_part_takes_a_slot_a_permit_and_a_token(limit):
    spy = Spy(seconds=1)
    async with Harness(gathering(spy, **limit)) as harness:
        await send_all(harness, range(8))
        assert spy.running == 4
        await harness.advance(2.1)
        assert len(spy.calls) == 12
        assert len(outputs(harness)) >= 2  # The oldest records' parts go first.
        await harness.advance(5)
        assert sorted(outputs(harness)) == [[value, three(value)] for value in range(8)]


async def test_one_slot_is_enough():
    async with Harness(gathering(Spy(seconds=1), settings={"concurrency": 1})) as harness:
        await send_all(harness, range(4))
        await harness.advance(12)
        assert len(outputs(harness)) == 4


async def test_a_record_of_many_parts_lets_a_small_one_by():
    async with Harness(gathering(Spy(seconds=1), range, settings={"concurrency": 10})) as harness:
        await send_all(harness, [1000, 2])
        await harness.advance(3)
        assert outputs(harness) == [[2, [0, 1]]]


async def test_only_the_part_that_failed_or_timed_out_is_called_again():
    spy = Spy(lambda part, call: OSError() if (part, call) == (10, 1) else None)
    spy.seconds = lambda part: 9 if part == 11 and spy.counts["11"] == 1 else 0
    async with Harness(gathering(spy, timeout=2, retry=Retry(2, delay=1, jitter=0))) as harness:
        await send_all(harness, [1])
        await harness.advance(5)
        assert spy.calls == [(0, 10), (0, 11), (0, 12), (1, 10), (3, 11)]
        assert outputs(harness) == [[1, [10, 11, 12]]]
        assert (step_status(harness).failed, step_status(harness).retried, step_status(harness).done) == (2, 2, 1)


async def test_a_part_that_is_given_up_gives_up_the_record_and_cancels_the_rest():
    """Part 0 runs, 1 waits for a retry, 2 is rejected, and others wait at the gate or have not been started."""
    faults = {1: OSError(), 2: Reject("no")}
    spy = Spy(lambda part, call: faults.get(part), seconds=lambda part: {1: 0, 2: 1}.get(part, 100))
    options = {"concurrency": 3, "retry": Retry(5, delay=10), "settings": {"concurrency": 6}}
    async with Harness(gathering(spy, lambda value: range(50) if value == 1 else [-1], **options)) as harness:
        await send_all(harness, [1, 2], key=lambda _: "k")
        await harness.advance(1)
        assert [(letter.step, letter.error, letter.attempts) for letter in harness.dead_letters] == [
            ("Spy", "Reject: no", 1)
        ]
        assert spy.running == 1
        await harness.advance(200)
        assert spy.values == [0, 1, 2, 3, -1]
        assert outputs(harness) == [[2, [-1]]]


async def test_parts_that_fail_together_make_one_letter_and_count_as_one_record():
    async with Harness(
        gathering(Spy(always(OSError())), retry=Retry(2, jitter=0), settings={"failure_limit": 3})
    ) as harness:
        await send_all(harness, [1, 2])
        await harness.advance(1)
        assert sorted(dead(harness)) == [1, 2]
        assert [letter.attempts for letter in harness.dead_letters] == [2, 2]


async def test_records_that_each_lose_one_part_reach_the_failure_limit():
    spy = Spy(lambda part, call: Reject("no") if part % 10 == 2 else None)
    async with Harness(gathering(spy, settings={"failure_limit": 3})) as harness:
        with pytest.raises(RecordError, match="given up 3 records in a row"):
            await send_all(harness, range(5), key=lambda _: "k")


async def test_a_failing_part_stops_the_app_with_its_record_s_place():
    async with Harness(gathering(Spy(only({11}, OSError("down"))), on_error="stop", name="embed")) as harness:
        with pytest.raises(RecordError, match="Step embed failed on topic in, partition 0, offset 0, key '1': OSError"):
            await send_all(harness, [1])


async def check_parts_that_are_slow_to_end():
    """The first part of record 1 is rejected, and the others take some seconds to be cancelled."""
    calls, gathered = [], []

    async def slow_to_end(part):
        value, number = divmod(part, 10)
        started = now()
        try:
            await asyncio.sleep(1 + number)
            if part == 10:
                raise Reject("no")
            return number
        except asyncio.CancelledError:
            await asyncio.sleep(number)
            raise
        finally:
            calls.append(Call((value, number), started, now()))

    topology = Topology("flow", dead_letter="dead")
    pairs = topology.source("in", value=int).gather(three, slow_to_end)
    pairs.for_each(lambda pair: gathered.append(Gathered(pair[0], 3, pair[1], now())))
    async with Harness(topology) as harness:
        await send_all(harness, [1, 2], key=lambda _: "k")
        await harness.advance(10)
    assert (dead(harness), len(gathered)) == ([1], 1)
    History([Input(1, "k"), Input(2, "k")], calls).check(WholeParts(gathered))


async def test_a_key_stays_taken_until_the_last_cancelled_part_has_ended():
    await check_parts_that_are_slow_to_end()


@pytest.mark.plain
async def test_freeing_the_key_at_once_is_caught(monkeypatch):
    def wind_up_at_once(self, wind_up=Gathering._wind_up):
        self._calling.clear()
        wind_up(self)

    monkeypatch.setattr(Gathering, "_wind_up", wind_up_at_once)
    with pytest.raises(Broken, match="WholeParts: key 'k' ran twice at once"):
        await check_parts_that_are_slow_to_end()


@pytest.mark.parametrize(
    ("split", "error"),
    [
        (lambda value: 1 / 0, "ZeroDivisionError"),
        (lambda value: (1 / number for number in (1, 0)), "ZeroDivisionError"),
        (lambda value: "text", "must return a list or yield parts, not str"),
        (lambda value: {1, 2}, "not set"),
        (lambda value: None, "not NoneType"),
        (lambda value: asyncio.sleep(0), "not coroutine"),
    ],
)
async def test_an_error_in_split_is_the_record_s_and_starts_no_call(split, error):
    spy = Spy()
    async with Harness(gathering(spy, split, retry=Retry(None))) as harness:
        await send_all(harness, [1])
        assert error in harness.dead_letters[0].error
        assert (spy.calls, step_status(harness).failed, step_status(harness).given_up) == ([], 1, 1)


def test_misuse_is_refused_when_the_topology_is_built():
    def yields(part):
        yield part

    with pytest.raises(UsageError, match="split function of gather must be a plain function"):
        gathering(abs, Spy())
    with pytest.raises(UsageError, match="gather takes a function"):
        gathering(None)
    with pytest.raises(UsageError, match="yields"):
        gathering(yields)


async def test_a_part_that_changes_its_input_leaves_the_value_alone():
    topology = Topology("flow")
    topology.source("in", value=list[list[int]]).gather(lambda value: value, list.pop).sink("out")
    async with Harness(topology) as harness:
        await harness.send("in", [[1, 2], [3]])
        assert outputs(harness) == [[[[1, 2], [3]], [2, 3]]]


async def test_the_pair_s_type_is_known_behind_a_key_by_and_gathers_follow_each_other():
    async def double(part: int) -> float:
        return 2.0 * part

    topology = Topology("flow")
    pairs = topology.source("in", value=int).flat_map(lambda value: [value, value + 1]).map(int).gather(range, double)
    moved = pairs.key_by(lambda pair: "all", key=str, name="all")
    moved.gather(lambda pair: [pair, *pair[1]], repr).map(lambda pair: pair[1]).sink("out")
    async with Harness(topology) as harness:
        await send_all(harness, [1])
        assert outputs(harness) == [["(1, [0.0])", "0.0"], ["(2, [0.0, 2.0])", "0.0", "2.0"]]


async def test_parts_run_in_threads():
    meeting = threading.Barrier(3, timeout=30)
    async with Harness(gathering(lambda part: meeting.wait() >= 0, run_in="thread")) as harness:
        await send_all(harness, [1])
        assert outputs(harness) == [[1, [True] * 3]]


async def test_a_breaker_goes_by_the_part_and_holds_only_the_records_that_have_such_parts():
    down = {10}
    spy = Spy(only(down, OSError()))
    breaker = Breaker(2, reset_after=5, key=lambda part: part)
    async with Harness(gathering(spy, breaker=breaker, retry=Retry(3))) as harness:
        await send_all(harness, [1, 2])
        await harness.advance(2)
        assert (len(outputs(harness)), harness.status().verdict.kind) == (1, "breaker")
        down.clear()
        await harness.advance(10)
        assert (len(outputs(harness)), spy.counts["11"]) == (2, 1)


async def test_the_status_and_the_log_name_the_record_of_a_part(caplog):
    async def embed(part):
        logging.getLogger("app").warning("calling")
        if part == 11:
            raise OSError("down")

    caplog.handler.addFilter(PositionFilter())
    async with Harness(gathering(embed, retry=Retry(None, delay=4, max_delay=4, jitter=0))) as harness:
        await send_all(harness, [1])
        await harness.advance(10)
        status = harness.status()
    oldest = status.partitions[0].oldest
    assert (oldest.step, oldest.activity, oldest.attempt, oldest.error) == ("embed", "retry", 3, "OSError")
    assert status.verdict.kind == "stuck_key"
    assert {each.position for each in caplog.records if each.name == "app"} == {"[embed in[0]@0] "}


@pytest.mark.parametrize("crash", [False, True])
async def test_a_restart_cancels_the_parts_and_gives_them_the_same_idempotency_keys(crash):
    def with_ids(record: Record[str, int]) -> list[str]:
        return [f"{record.id}-{number}" for number in range(record.value)]

    spy = Spy(seconds=10)
    topology = Topology("flow")
    topology.source("in", value=int).records().gather(with_ids, spy).map(lambda pair: len(pair[1])).sink("out")
    async with Harness(topology) as harness:
        await send_all(harness, [3])
        await harness.restart(crash=crash)
        assert spy.running == 3
        await harness.advance(10)
        assert (list(spy.counts.values()), outputs(harness)) == ([2, 2, 2], [3])


async def test_many_parts_need_no_more_tasks_or_jobs_than_there_are_slots():
    tasks, memory = [], []

    async def look(part):
        await asyncio.sleep(0)
        if part == 5000:
            tasks.append(len(asyncio.all_tasks()))
            memory.append(tracemalloc.get_traced_memory()[0])
            tracemalloc.stop()

    def split(count):
        tracemalloc.start()
        return range(count)

    async with Harness(gathering(look, split, settings={"concurrency": 50})) as harness:
        await send_all(harness, [20_000])
        assert outputs(harness) == [[20_000, [None] * 20_000]]
    assert tasks[0] < 100
    assert memory[0] < 100 * 20_000


async def test_records_are_split_only_while_the_buffer_has_room():
    splits = []

    def split(value):
        splits.append(value)
        return range(100)

    settings = {"buffer_bytes": 1_000_000}
    async with Harness(gathering(Spy(seconds=1), split, settings=settings)) as harness:
        await send_all(harness, range(40))
        assert len(splits) < 10
        await harness.advance(40)
        assert len(outputs(harness)) == 40


@pytest.mark.parametrize("limit", [{"concurrency": 1}, {"rate": Limit(1, per=1)}])
async def test_cancelled_parts_that_wait_at_the_gate_delay_no_other_record(limit):
    spy = Spy(only({0}, Reject("no")), seconds=0.5)
    async with Harness(gathering(spy, lambda value: range(100) if value == 1 else [-1], **limit)) as harness:
        await send_all(harness, [1, 2])
        await harness.advance(2)
        assert (spy.values, outputs(harness)) == ([0, -1], [[2, [-1]]])

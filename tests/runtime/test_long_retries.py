"""With `overflow="park"`, a record's attempts outlast its worker, and a long wait holds no offset and no memory."""

import asyncio

import pytest

from asyncstreams import Retry, RetryAfter, Topology
from asyncstreams.testing import Harness
from tests.flow.rig import Spy, always, first, one_step, outputs, send_all
from tests.flow.test_parked_waits import PARK, jobs
from tests.runtime.fleet import now, until
from tests.support.checkers import ExactlyOnce, History, KeyOrder, NoLoss
from tests.support.waits import KeptSchedule, Try

DAY = 86_400


def steady(delay, attempts=None, **more):
    return Retry(attempts, delay=delay, max_delay=delay, jitter=0, **more)


def failing(tries, retry, until_attempt=99, **settings):
    """Each attempt is committed well before the next."""

    async def deliver(record, ctx):
        tries.append(Try(record.value, ctx.attempt, now(), sum(each.id == record.value for each in tries)))
        if ctx.attempt < until_attempt:
            raise OSError("down")
        ctx.emit(record.value)

    topology = Topology("app", dead_letter="dead", **settings)
    topology.source("in", value=int, **PARK).process(deliver, retry=retry, name="deliver").sink("out")
    return topology


@pytest.mark.parametrize("crash", [False, True])
@pytest.mark.parametrize(("key", "delay"), [("k", 20), ("k", 50), (None, 50)])
async def test_the_count_and_the_next_time_survive_restarts(key, delay, crash):
    tries = []
    async with Harness(failing(tries, steady(delay, 3))) as harness:
        await harness.send("in", 0, key)
        for _ in range(4):
            await harness.advance(delay * 0.6)
            await harness.restart(crash=crash)
        assert [each.attempt for each in tries] == [1, 2, 3]
        assert [each.at - tries[0].at for each in tries] == pytest.approx([0, delay, 2 * delay], abs=5)
        [letter] = harness.dead_letters
        assert (letter.attempts, letter.error) == (3, "OSError: down")


@pytest.mark.parametrize("delay", [20, 50])
async def test_within_counts_from_the_first_attempt_through_restarts(delay):
    tries = []
    async with Harness(failing(tries, steady(delay, within=2.5 * delay))) as harness:
        await harness.send("in", 0, "k")
        for _ in range(4):
            await harness.advance(delay * 0.6)
            await harness.restart(crash=True)
        assert [letter.attempts for letter in harness.dead_letters] == [3]


@pytest.mark.parametrize("kind", ["map", "map_batch"])
async def test_the_back_off_goes_on_doubling_through_restarts(kind):
    spy = Spy(always(OSError()))
    topology = one_step(spy, kind=kind, source=PARK, retry=Retry(4, delay=20, max_delay=DAY, jitter=0))
    async with Harness(topology) as harness:
        await harness.send("in", 0, "k")
        for _ in range(5):
            await harness.advance(32)
            await harness.restart(crash=True)
        assert spy.times[:4] == pytest.approx([0, 20, 60, 140], abs=5)
        assert len(harness.dead_letters) == 1


@pytest.mark.parametrize(("error", "delay"), [(OSError(), DAY), (RetryAfter(50), 50)], ids=["retry", "retry after"])
async def test_a_long_wait_holds_no_offset_and_no_job_and_its_key_keeps_its_order(error, delay):
    spy = Spy(lambda value, call: error if value < 50 and call == 1 else None)
    async with Harness(one_step(spy, source=PARK, retry=steady(DAY))) as harness:
        await send_all(harness, range(100), key=lambda value: str(value % 50))
        await harness.advance(2)
        [partition] = harness.status().partitions
        assert (partition.lag, partition.parked, jobs(harness), len(spy.calls)) == (0, 100, [], 50)
        await harness.advance(delay - 10)
        assert outputs(harness) == []
        await harness.advance(20)
        assert sorted(outputs(harness), key=lambda value: value % 50) == [n + m for n in range(50) for m in (0, 50)]


async def test_a_record_that_comes_back_and_fails_at_an_earlier_step_keeps_the_later_steps_count():
    earlier, later = Spy(lambda value, call: OSError() if call == 2 else None), Spy(always(OSError()))
    topology = Topology("app", dead_letter="dead")
    stream = topology.source("in", value=int, **PARK).map(earlier, name="earlier", retry=steady(40))
    stream.map(later, name="later", retry=steady(40, 2))
    async with Harness(topology) as harness:
        await harness.send("in", 0, "k")
        for _ in range(3):
            await harness.advance(32)
            await harness.restart()
        assert later.times == pytest.approx([0, 80], abs=5)
        assert [(letter.step, letter.attempts) for letter in harness.dead_letters] == [("later", 2)]


async def test_the_next_record_of_a_key_starts_with_no_attempts():
    spy = Spy(first(1, OSError()))
    async with Harness(one_step(spy, source=PARK, retry=steady(40, 2))) as harness:
        await send_all(harness, range(3), key=lambda _: "k")
        await harness.advance(130)
        assert outputs(harness) == [0, 1, 2]


@pytest.mark.parametrize("delay", [20, 50], ids=["in the commit", "parked"])
async def test_the_schedule_goes_with_a_task_that_moves(fleet, delay):
    tries = []
    topology = failing(tries, steady(delay), until_attempt=3, session_timeout=6)
    fleet.cluster.create_topic("in", 2)
    old = fleet.start(topology)
    fleet.send(*"abcdefgh")
    await until(lambda: len(tries) == 8)
    new = fleet.start(topology)
    await until(lambda: len(old.tasks) == len(new.tasks) == 1, within=15)
    await until(lambda: len(tries) == 16)
    await asyncio.sleep(3)
    await old.crash()
    await fleet.drained(within=2 * delay)
    assert len(tries) == 24
    fleet.history().check(KeptSchedule(tries, delay), NoLoss(), ExactlyOnce(), KeyOrder())


@pytest.mark.parametrize(("second", "fault"), [(Try(0, 1, 60, 1), "forgotten"), (Try(0, 2, 30, 1), "less than")])
def test_the_checker_finds_a_schedule_that_was_not_kept(second, fault):
    with pytest.raises(AssertionError, match=fault):
        History().check(KeptSchedule([Try(0, 1, 0, 0), second], delay=60))

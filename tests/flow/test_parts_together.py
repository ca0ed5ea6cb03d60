"""`gather` together with the other features for paid calls."""

from functools import partial

import pytest

from asyncstreams import Limit, Reject, Retry, RetryAfter
from asyncstreams.testing import Harness
from tests.flow.rig import Spy, dead, only, outputs, send_all
from tests.flow.test_parts import gathering, three

DAY = 86_400

# With parking.

PARK = {"overflow": "park"}


async def test_a_long_wait_of_parts_parks_the_record_and_keeps_the_finished_parts():
    spy = Spy(lambda part, call: OSError() if part > 10 and call == 1 else None, seconds=lambda part: part - 9)
    async with Harness(gathering(spy, source=PARK, retry=Retry(3, delay=DAY, jitter=0))) as harness:
        await send_all(harness, [1])
        await harness.advance(2.5)
        assert harness.status().partitions[0].parked == 0  # A part is still in its call.
        await harness.advance(10)
        partition = harness.status().partitions[0]
        assert (partition.parked, partition.committed) == (1, 1)
        await harness.advance(DAY)
        assert spy.calls[3:] == [(DAY + 3, 11), (DAY + 3, 12)]
        assert outputs(harness) == [[1, [10, 11, 12]]]


@pytest.mark.parametrize("delay", [20, DAY])
async def test_each_part_s_attempts_survive_restarts(delay):
    spy = Spy(only({11, 12}, OSError()), seconds=lambda part: part - 9)
    retry = Retry(3, delay=delay, max_delay=delay, jitter=0)
    async with Harness(gathering(spy, source=PARK, retry=retry)) as harness:
        await send_all(harness, [1])
        for _ in range(2):
            await harness.advance(8)
            await harness.restart(crash=True)
            await harness.advance(delay - 5)
        await harness.advance(8)
        assert (spy.counts["11"], spy.counts["12"]) == (3, 3)
        assert [letter.attempts for letter in harness.dead_letters] == [3]


async def test_records_whose_parts_are_stuck_make_room_for_others():
    down = set(range(200))
    spy = Spy(lambda part, call: RetryAfter(5) if part in down else None)
    async with Harness(gathering(spy, source=PARK, settings={"buffer_records": 8})) as harness:
        await send_all(harness, [*range(20), 50])
        await harness.advance(20)
        assert outputs(harness) == [[50, three(50)]]
        down.clear()
        await harness.advance(60)
        assert sorted(outputs(harness)) == [[value, three(value)] for value in [*range(20), 50]]


# With checkpoints.


def checkpointed(spy, split=three, **options):
    async def embed(part: int) -> int:
        return await spy(part)

    return gathering(embed, split, checkpoint=True, name="embed", **options)


@pytest.mark.parametrize("source", [{}, PARK])
async def test_a_crash_repeats_only_the_parts_that_had_no_checkpoint(source):
    spy = Spy(seconds=lambda part: 10 if part == 11 else 1)
    async with Harness(checkpointed(spy, source=source)) as harness:
        await send_all(harness, [1])
        await harness.advance(2)
        await harness.restart(crash=True)
        await harness.advance(10)
        assert (spy.values, outputs(harness)) == ([10, 11, 12, 11], [[1, [10, 11, 12]]])


async def test_a_parked_record_and_a_replayed_letter_keep_their_parts_checkpoints():
    down = {12}
    spy = Spy(only(down, OSError()))
    async with Harness(checkpointed(spy, source=PARK, retry=Retry(2, delay=DAY, jitter=0))) as harness:
        await send_all(harness, [1])
        await harness.restart(crash=True)
        await harness.advance(DAY + 1)
        assert dead(harness) == [1]
        down.clear()
        await harness.replay()
        assert (spy.values, outputs(harness)) == ([10, 11, 12, 12, 12], [[1, [10, 11, 12]]])


async def test_a_split_into_another_number_of_parts_meets_no_old_checkpoint():
    parts = [1, 2]
    spy = Spy(seconds=lambda part: 10 if part == 2 else 0)
    async with Harness(checkpointed(spy, lambda _: parts)) as harness:
        await send_all(harness, [1])
        parts = [3, 4, 5]
        await harness.restart()
        assert outputs(harness) == [[1, [3, 4, 5]]]


# With supersede=.


@pytest.mark.parametrize("build", [gathering, checkpointed])
async def test_a_newer_record_cancels_the_running_parts(build):
    spy = Spy(seconds=lambda part: part % 10 * 5)
    async with Harness(build(spy, source={"supersede": "running"})) as harness:
        await harness.send("in", 1, key="k")
        await harness.advance(1)
        await harness.send("in", 2, key="k")
        await harness.advance(10)
        assert (spy.peak, outputs(harness)) == (3, [[2, three(2)]])


@pytest.mark.parametrize(("fails_after", "starts_at"), [(0, 1), (2, 2), (None, 5)])
async def test_a_newer_record_waits_for_running_parts_until_one_fails(fails_after, starts_at):
    spy = Spy(only({10} if fails_after is not None else (), OSError()))
    spy.seconds = lambda part: fails_after or 0 if part == 10 else 5
    async with Harness(gathering(spy, source={"supersede": "waiting"}, retry=Retry(None, delay=DAY))) as harness:
        await harness.send("in", 1, key="k")
        await harness.advance(1)
        await harness.send("in", 2, key="k")
        await harness.advance(10)
        assert (starts_at, 20) in spy.calls
        assert [value for value, _ in outputs(harness)] == ([1, 2] if fails_after is None else [2])


# With tenants.

BY_HUNDREDS = {"tenant": lambda value: f"t{value // 100}"}


async def test_parts_count_towards_their_tenant_s_concurrency():
    spy = Spy(seconds=1)
    async with Harness(gathering(spy, source=BY_HUNDREDS | {"tenant_concurrency": 2})) as harness:
        await send_all(harness, [1, 2, 100])
        assert sorted(spy.values) == [10, 11, 1000, 1001]
        await harness.advance(3)
        assert len(outputs(harness)) == 3


@pytest.mark.parametrize("limit", [{"settings": {"concurrency": 4}}, {"concurrency": 4}, {"rate": Limit(4, per=1)}])
async def test_a_quiet_tenant_s_parts_take_turns_with_a_flood_of_parts(limit):
    async with Harness(gathering(Spy(seconds=1), source=BY_HUNDREDS, **limit)) as harness:
        await send_all(harness, range(60))
        await harness.advance(1)
        await send_all(harness, [100])
        await harness.advance(4)
        assert [100, three(100)] in outputs(harness)


async def test_a_keyed_limit_goes_by_the_part():
    spy = Spy()
    async with Harness(gathering(spy, rate=Limit(1, per=10, key=lambda part: part % 10))) as harness:
        await send_all(harness, [1, 2])
        await harness.advance(11)
        assert [round(time) for time in spy.times] == [0, 0, 0, 10, 10, 10]


async def test_a_tenant_whose_records_each_lose_a_part_is_paused_until_it_is_resumed():
    down = {10 * value + 2 for value in range(100)}
    spy = Spy(only(down, Reject("no")))
    async with Harness(gathering(spy, source=BY_HUNDREDS, settings={"failure_limit": 3})) as harness:
        await send_all(harness, [1, 2, 3, 4, 5, 100], key=lambda value: str(value // 100))
        assert (dead(harness), len(outputs(harness)), harness.status().paused_tenants) == ([1, 2, 3], 1, 1)
        down.clear()
        await harness.control.resume(tenant="t0")
        assert (len(outputs(harness)), harness.status().paused_tenants) == (3, 0)


async def test_a_checkpointed_part_of_a_parked_tenant_is_called_once_across_a_restart():
    spy = Spy(lambda part, call: RetryAfter(40) if part % 10 == 2 and call == 1 else None, seconds=1)
    source = PARK | BY_HUNDREDS | {"tenant_concurrency": 3}
    async with Harness(checkpointed(spy, source=source, settings={"buffer_records": 4})) as harness:
        await send_all(harness, range(10))
        await harness.advance(30)
        assert harness.status().partitions[0].parked == 10
        await harness.restart(crash=True)
        await harness.advance(60)
        assert sorted(outputs(harness)) == [[value, three(value)] for value in range(10)]
        assert spy.counts == {repr(part): 1 + (part % 10 == 2) for value in range(10) for part in three(value)}


async def test_parking_repeats_no_part_of_a_record_that_only_waits_for_tokens():
    spy = Spy()
    rate = Limit(1, per=3, key=lambda part: part % 10 > 0)
    async with Harness(gathering(spy, source=PARK, rate=rate, settings={"buffer_records": 4})) as harness:
        await send_all(harness, range(12))
        await harness.advance(100)
        assert (len(outputs(harness)), set(spy.counts.values())) == (12, {1})


# With controls.


@pytest.mark.parametrize(
    ("selector", "checkpoint"), [({"key": "1"}, True), ({"step": "embed"}, True), ({"tenant": "t0"}, False)]
)
async def test_a_pause_lets_running_parts_end_and_starts_no_more(selector, checkpoint):
    spy = Spy(seconds=10)
    build = checkpointed if checkpoint else partial(gathering, name="embed")
    async with Harness(build(spy, source=BY_HUNDREDS, concurrency=1)) as harness:
        await send_all(harness, [1])
        await harness.control.pause(**selector)
        await harness.advance(60)
        assert (spy.values, spy.running, harness.status().partitions[0].oldest.activity) == ([10], 0, "paused")
        await harness.control.resume(**selector)
        await harness.advance(21)
        assert (sorted(spy.values), outputs(harness)) == ([10, 11, 12], [[1, three(1)]])


@pytest.mark.parametrize("build", [gathering, checkpointed])
async def test_a_skip_cancels_all_the_parts_and_makes_one_letter(build):
    spy = Spy(only({10}, OSError()), seconds=lambda part: DAY if part in (11, 12) else 0)
    async with Harness(build(spy, retry=Retry(None, delay=20))) as harness:
        await send_all(harness, [1, 2], key=lambda _: "k")
        await harness.control.skip(key="k")
        await harness.advance(60)
        assert (dead(harness), outputs(harness), spy.running, spy.counts["10"]) == ([1], [[2, three(2)]], 0, 1)


@pytest.mark.parametrize("source", [{}, PARK])
async def test_retry_ends_the_wait_of_every_part(source):
    spy = Spy(lambda part, call: OSError() if part > 10 and call == 1 else None)
    async with Harness(gathering(spy, source=source, retry=Retry(delay=DAY))) as harness:
        await send_all(harness, [1])
        await harness.control.retry(key="1")
        await harness.advance(2)
        assert (spy.values, outputs(harness)) == ([10, 11, 12, 11, 12], [[1, three(1)]])


async def test_an_override_applies_to_the_parts():
    spy = Spy(seconds=10)
    async with Harness(gathering(spy, name="embed")) as harness:
        await harness.control.set("embed", concurrency=2)
        await send_all(harness, [1])
        assert spy.running == 2

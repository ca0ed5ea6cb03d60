"""`gather` together with the other features for paid calls."""

import pytest

from asyncstreams import Retry, RetryAfter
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

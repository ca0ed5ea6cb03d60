"""Controls that meet checkpoints, parts, stored waits and replays."""

import asyncio

import pytest

from asyncstreams import Retry, Topology
from asyncstreams.testing import Harness
from tests.checkpoints.rig import Paid, handling
from tests.flow.rig import Spy, dead, first, one_step, outputs

DAY = 86_400


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize("overflow", ["wait", "park"])
async def test_a_skipped_records_checkpoints_stay_for_its_replay(overflow, restart):
    paid = Paid()
    is_down = True

    async def handle(record, ctx):
        result = await paid.through(ctx, record.value)
        if is_down:
            raise OSError("down")
        ctx.emit(result)

    async with Harness(handling(handle, source={"overflow": overflow}, retry=Retry(None, delay=DAY))) as harness:
        await harness.send("in", 7, key="k")
        await harness.advance(2)
        if restart:
            await harness.restart(crash=True)
        await harness.control.skip(key="k")
        await harness.advance(2)
        is_down = False
        assert await harness.replay() == 1
        assert outputs(harness) == [1]
    paid.check()


async def test_a_skip_that_is_still_in_force_does_not_hold_the_parts_of_its_replayed_record():
    """Without transactions, a skip stays until the offset has passed its record, which another key can prevent."""
    stuck = {0, 1}

    async def call(part: int) -> int:
        await asyncio.sleep(DAY * (part in stuck))
        return part

    topology = Topology("app", dead_letter="dead")
    topology.source("in", value=int).gather(lambda value: [value], call).map(lambda pair: pair[0]).sink("out")
    async with Harness(topology) as harness:
        await harness.send("in", 0, key="other")
        await harness.send("in", 1, key="k")
        await harness.control.skip(key="k")
        stuck.remove(1)
        await harness.replay()
        await harness.advance(5)
        assert (dead(harness), outputs(harness)) == ([1], [1])


@pytest.mark.parametrize(("selector", "is_tried"), [("step", True), ("tenant", True), ("other", False)])
@pytest.mark.parametrize(("key", "delay"), [(None, DAY), ("k", 25)])
async def test_retry_finds_a_wait_that_was_taken_over(key, delay, selector, is_tried):
    source = {"overflow": "park", "tenant": lambda value: "ann"}
    topology = one_step(Spy(first(1, OSError("down"))), name="call", retry=Retry(2, delay=delay), source=source)
    selectors = {"step": {"step": "call"}, "tenant": {"tenant": "ann"}, "other": {"tenant": "bob"}}
    async with Harness(topology) as harness:
        await harness.send("in", 1, key=key)
        await harness.restart()
        await harness.control.retry(**selectors[selector])
        await harness.advance(1)
        assert outputs(harness) == [1] * is_tried

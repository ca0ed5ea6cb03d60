"""`harness.end()`."""

import asyncio

import pytest

from asyncstreams import Retry, Topology, Tumbling, UsageError
from asyncstreams.testing import Harness


async def test_every_window_closes_once_the_records_have_finished():
    async def slow(value: int) -> int:
        await asyncio.sleep(30)
        return value

    topology = Topology("t", buffer_records=2)
    parities = topology.source("in", value=int).map(slow).key_by(lambda value: value % 2, name="parity", key=int)
    counts = parities.window(Tumbling(60)).count(name="counts")
    counts.final().map(lambda window: window.value).map(slow).sink("out")
    async with Harness(topology, partitions=2) as harness:
        for value in range(7):
            await harness.send("in", value, f"k{value}", timestamp=1000)
        await harness.end()
        assert sorted((record.key, record.value) for record in harness.read("out", key=int)) == [(0, 4), (1, 3)]
        with pytest.raises(UsageError, match="run out"):
            await harness.send("in", 1, "k")


@pytest.mark.slow
async def test_a_record_that_never_finishes_is_reported():
    async def fail(value):
        raise ConnectionError

    topology = Topology("t")
    topology.source("in").map(fail, retry=Retry(None, delay=20_000, max_delay=20_000))
    async with Harness(topology) as harness:
        await harness.send("in", 1, "k")
        with pytest.raises(UsageError, match="1 of its records or timers have not finished"):
            await harness.end()

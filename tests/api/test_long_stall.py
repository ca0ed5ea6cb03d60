import asyncio
import tracemalloc
from random import Random

from asyncstreams import Topology
from asyncstreams.testing import Harness

BUFFER = 200


async def test_when_one_record_in_a_hundred_never_finishes_memory_levels_off_and_the_stall_is_reported(caplog):
    """A small buffer stands in for the million records that it takes to fill the default one this way."""
    random = Random(0)
    stuck = sorted(random.sample(range(200 * BUFFER), 2 * BUFFER))
    hanging, started = set(stuck), []

    async def handle(value: bytes) -> None:
        started.append(number := int(value))
        if number in hanging:
            await asyncio.Event().wait()

    async def send(numbers):
        for number in numbers:
            await harness.send("in", b"%1000d" % number, key=str(number), wait=False)

    topology = Topology("stall", buffer_records=BUFFER)
    topology.source("in", value=bytes).for_each(handle)
    async with Harness(topology) as harness:
        await send(range(150 * BUFFER))
        await harness.advance(1)
        full, taken = harness.status(), len(started)
        assert stuck[BUFFER // 2] < taken < 150 * BUFFER and full.buffered <= 2 * BUFFER

        await send(range(150 * BUFFER, 200 * BUFFER))
        tracemalloc.start()
        try:
            await harness.advance(40)
            grown, _ = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
        later = harness.status()
        assert (len(started), later.buffered) == (taken, full.buffered) and grown < 1 << 20
        assert (later.partitions[0].committed, later.partitions[0].oldest.key) == (stuck[0], str(stuck[0]))
        assert later.verdict.kind != "none" and later.verdict.step == "handle" and "handle" in caplog.text

        started.clear()
        await harness.restart(crash=True)
        assert [number for number in started if number < taken] == [number for number in stuck if number < taken]

"""A record costs the same however much is open. Cost is counted in lines of Python run, which no load can change."""

import sys

import pytest

from asyncstreams import Hopping, Session, Sliding, Topology, Tumbling
from asyncstreams.testing import Harness

SPACING = 10  # Milliseconds between records.
MEASURED = 100


def windowed(shape):
    return lambda topology, stream, held: stream.window(shape(held)).count(name="n").final()


def timers(topology, stream, held):
    def wait(record, ctx):
        ctx.schedule(str(record.value), after=held)

    return stream.process(wait, on_timer=lambda _, ctx: ctx.emit(1), name="timers")


def joined(topology, stream, held):
    return stream.left_join(topology.source("right", value=int), within=0.001, grace=held, name="pairs")


# Each keeps something for every record, for `held` seconds, and then gives a result.
HOLDERS = {
    "tumbling": windowed(lambda held: Tumbling(0.01, grace=held)),
    "hopping": windowed(lambda held: Hopping(0.02, 0.01, grace=held)),
    "sliding": windowed(lambda held: Sliding(0.015, grace=held)),
    "session": windowed(lambda held: Session(0.005, grace=held)),
    "timers": timers,
    "join": joined,
}


async def lines_per_record(holder, size, key_of):
    lines = 0

    def count(frame, event, argument):
        nonlocal lines
        lines += 1
        return count

    async def feed(numbers):
        for number in numbers:
            await harness.send("in", number, key_of(number), timestamp=number * SPACING, wait=False)

    topology = Topology("t")
    holder(topology, topology.source("in", value=int), size * SPACING / 1000).sink("out")
    async with Harness(topology) as harness:
        await feed(range(size + 10))
        await harness.advance()
        before = len(harness.read("out"))
        await feed(range(size + 10, size + 10 + MEASURED))
        previous = sys.gettrace()
        sys.settrace(count)
        try:
            await harness.advance()
        finally:
            sys.settrace(previous)
        assert len(harness.read("out")) >= before + MEASURED
    return lines / MEASURED


@pytest.mark.parametrize("key_of", [lambda _: "a", str], ids=["per key", "per task"])
@pytest.mark.parametrize("kind", HOLDERS)
async def test_ten_times_as_much_open_costs_a_record_no_more(kind, key_of):
    few, many = [await lines_per_record(HOLDERS[kind], size, key_of) for size in (100, 1000)]
    assert many < few * 1.1

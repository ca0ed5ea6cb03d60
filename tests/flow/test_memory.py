"""Memory follows `buffer_bytes` and `cache_bytes`, whatever the backlog and however much one record makes."""

import asyncio
import tracemalloc
from contextlib import contextmanager

import pytest

from asyncstreams import Limit, Retry, Store, Topology
from asyncstreams._state.sqlite import SqliteStore
from asyncstreams.testing import Harness
from tests.flow.rig import outputs, send_all

MB = 1_000_000
PHOTOS = Store("photos", bytes)
KEYS, PHOTO = 160, 100_000


@contextmanager
def traced():
    """Gives a function that says the most megabytes that were in use so far."""
    tracemalloc.start()
    try:
        yield lambda: tracemalloc.get_traced_memory()[1] / MB
    finally:
        tracemalloc.stop()


def gallery(before_reading, overflow="wait", on_timer=None, **options):
    """A negative number stores a photo under its key, and any other gives that photo's size."""

    async def handle(record, ctx):
        if record.value < 0:
            ctx.state(PHOTOS).set(bytes(PHOTO))
            if on_timer:
                ctx.schedule("look", after=60, clock="wall")
        else:
            await before_reading()
            ctx.emit(len(ctx.state(PHOTOS).get()))

    topology = Topology("gallery", cache_bytes=MB)
    source = topology.source("in", value=int, overflow=overflow)
    source.process(handle, stores=[PHOTOS], on_timer=on_timer, name="view", **options).sink("out")
    return Harness(topology)


async def store_photos(harness):
    await send_all(harness, range(-KEYS, 0), key=lambda value: str(value + KEYS))


@pytest.mark.parametrize("restarted", [False, True])
async def test_the_state_of_waiting_records_counts_towards_the_cache(restarted):
    released = asyncio.Event()
    async with gallery(released.wait) as harness:
        await store_photos(harness)
        if restarted:  # Nothing tells it then how large a key's state is.
            await harness.restart()
        with traced() as peak:
            await send_all(harness, range(KEYS))
            await harness.advance(2)
            assert peak() < 5
        assert "cache_bytes" in harness.status().verdict.remedy
        released.set()
        await harness.advance()
        assert outputs(harness) == [PHOTO] * KEYS


async def test_a_load_measures_few_more_keys_than_it_takes(monkeypatch):
    """Measuring a large value costs as much as reading it, so the whole backlog must not be measured each time."""
    measured = []

    def size_of(self, keys, size_of=SqliteStore._size_of):
        measured.extend(keys)
        return size_of(self, keys)

    async with gallery(lambda: asyncio.sleep(0)) as harness:
        await store_photos(harness)
        await harness.restart()
        monkeypatch.setattr(SqliteStore, "_size_of", size_of)
        await send_all(harness, range(KEYS))
        assert outputs(harness) == [PHOTO] * KEYS
    assert KEYS / 2 < len(measured) < 5 * KEYS


async def test_the_state_of_timers_that_are_firing_counts_too():
    released = asyncio.Event()

    async def on_timer(timer, ctx):
        await released.wait()
        ctx.emit(len(ctx.state(PHOTOS).get()))

    async with gallery(released.wait, on_timer=on_timer) as harness:
        await store_photos(harness)
        await harness.advance(59)
        with traced() as peak:
            await harness.advance(2)
            assert peak() < 5
        released.set()
        await harness.advance()
        assert outputs(harness) == [PHOTO] * KEYS


async def test_the_state_of_records_that_come_back_from_parking_counts_too():
    released = asyncio.Event()

    async def down_until_released():
        if not released.is_set():
            raise ConnectionError

    async with gallery(down_until_released, "park", retry=Retry(None, delay=1, max_delay=1)) as harness:
        await store_photos(harness)
        with traced() as peak:
            await send_all(harness, range(KEYS))
            await harness.advance(3)
            assert peak() < 6
        assert harness.status().partitions[0].parked > KEYS / 2
        released.set()
        await harness.advance(10)
        assert outputs(harness) == [PHOTO] * KEYS


class Lines:
    """Splits an order into lines and ships them, and knows how many were ever between the two."""

    EACH = 100

    def __init__(self):
        self.made = self.shipped = self.most = 0

    def split(self, order):
        self.made += self.EACH
        self.most = max(self.most, self.made - self.shipped)
        return range(order * self.EACH, (order + 1) * self.EACH)

    def emit(self, record, ctx):
        for line in self.split(record.value):
            ctx.emit(line)

    async def ship(self, line):
        await asyncio.sleep(0.01 * (line % self.EACH == 0))
        self.shipped += 1
        return line

    async def ship_all(self, lines):
        await asyncio.sleep(0.01)
        self.shipped += len(lines)


async def look_up(order):
    await asyncio.sleep(1)
    return order


EXPANSIONS = {
    "flat_map": lambda orders, lines: orders.flat_map(lines.split),
    "emit": lambda orders, lines: orders.process(lines.emit),
    "flat_map after a call": lambda orders, lines: orders.map(look_up).flat_map(lines.split),
}
NEXT_STEPS = {
    "slow": lambda stream, lines: stream.map(lines.ship),
    "gated": lambda stream, lines: stream.map(lines.ship, concurrency=1, rate=Limit(5000)),
    "small batches": lambda stream, lines: stream.map_batch(lines.ship_all, size=30),
    "large batches": lambda stream, lines: stream.map_batch(lines.ship_all, size=200, concurrency=1),
}


@pytest.mark.parametrize("expansion", EXPANSIONS)
@pytest.mark.parametrize("next_step", NEXT_STEPS)
async def test_records_are_expanded_only_as_the_buffer_has_room(expansion, next_step):
    lines, topology = Lines(), Topology("orders", buffer_bytes=100_000)
    NEXT_STEPS[next_step](EXPANSIONS[expansion](topology.source("in", value=int), lines), lines).sink("out")
    async with Harness(topology) as harness:
        await send_all(harness, range(30), key=lambda order: str(order % 25))
        await harness.advance(5)
        shipped = harness.read("out")
        assert harness.status().buffered == 0
    assert lines.most <= 700
    for key in ("0", "24"):
        orders = range(int(key), 30, 25)
        assert [line.value for line in shipped if line.key == key] == [n for each in orders for n in lines.split(each)]
    assert len(shipped) == 30 * lines.EACH


async def test_calls_that_return_together_are_expanded_only_as_the_buffer_has_room():
    async def split(order):
        await asyncio.sleep(1)
        return [order] * 200

    topology = Topology("orders", buffer_bytes=100_000)
    topology.source("in", value=int).flat_map(split).map(look_up).sink("out")
    async with Harness(topology) as harness:
        await send_all(harness, range(200))
        with traced() as peak:
            await harness.advance(1.5)
            assert peak() < 3
        assert harness.status().buffered == 200


async def test_a_record_that_makes_more_than_the_whole_buffer_still_passes():
    lines, topology = Lines(), Topology("orders", buffer_bytes=1000)
    halves = topology.source("in", value=int).flat_map(lines.split).map(lines.ship).flat_map(lambda line: [line] * 2)
    halves.map(look_up).sink("out")
    async with Harness(topology, partitions=2) as harness:
        await send_all(harness, range(3))
        await harness.advance(700)
        assert sorted(outputs(harness)) == sorted(2 * [*range(3 * lines.EACH)])

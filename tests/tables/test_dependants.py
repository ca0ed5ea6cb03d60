"""A right-hand row with more dependants than fit in a page."""

import asyncio
from collections import Counter
from contextlib import asynccontextmanager

import pytest

from asyncstreams import Topology
from asyncstreams._state import pages
from asyncstreams._task import headroom
from asyncstreams.testing import Harness

MANY = 60
READ = 0.1  # Seconds for each page.


@pytest.fixture(autouse=True)
def _small_pages(monkeypatch):
    monkeypatch.setattr(pages, "PAGE", 3)


@pytest.fixture
def slow_pages(monkeypatch):
    async def read(self, read=pages.ColdPages.read):
        await asyncio.sleep(READ)
        await read(self)

    monkeypatch.setattr(pages.ColdPages, "read", read)


@pytest.fixture
async def harness(slow_pages):
    topology = Topology("t", commit_interval=0.01)
    customers = topology.table("customers", value=int)
    pairs = topology.table("orders", value=str).left_join(customers, on=lambda name: name, name="pairs")
    pairs.changes().map(lambda pair: pair and pair[1]).sink("out", value=int | None)
    async with Harness(topology) as harness:
        await harness.send("customers", 0, "big")
        await harness.advance(1)
        for number in range(MANY):
            await harness.send("orders", "big", f"{number:02}", wait=False)
        await harness.advance(1)
        yield harness


def tally(harness):
    return Counter({record.key: record.value for record in harness.read("out")}.values())


async def test_pages_are_committed_as_they_go_and_nothing_waits_for_the_last(harness):
    await harness.send("customers", 1, "big")
    await harness.advance(3.5 * READ)
    await harness.send("customers", 7, "small")
    await harness.send("orders", "small", "other")
    await harness.send("orders", "big", "new")
    await harness.send("orders", None, "59")
    await harness.advance(2 * READ)
    rows = {record.key: record.value for record in harness.read("out")}
    assert [rows[key] for key in ("00", "58", "59", "other", "new")] == [1, 0, None, 7, 1]
    await harness.advance(10)
    assert tally(harness) == {1: MANY, None: 1, 7: 1}


@pytest.mark.parametrize("crash", [True, False])
async def test_a_restart_goes_on_from_the_last_page(harness, crash):
    await harness.send("customers", 1, "big")
    await harness.advance(5.5 * READ)
    done = tally(harness)[1]
    assert 0 < done < MANY
    await harness.restart(crash=crash)
    await harness.advance(10)
    assert tally(harness) == {1: MANY}
    steps = harness.status().steps
    assert sum(step.done for step in steps if step.name.startswith("sink:t.pairs.repartition")) == MANY - done


@pytest.mark.parametrize("last", [2, 0, None])
async def test_an_overtaken_update_does_not_come_back_after_a_crash(harness, last):
    await harness.send("customers", 1, "big")
    await harness.advance(5.5 * READ)
    await harness.send("customers", last, "big")
    await harness.advance(READ)
    await harness.restart(crash=True)
    await harness.advance(10)
    await harness.send("orders", "big", "new")
    assert tally(harness) == {last: MANY + 1}


async def test_a_row_that_keeps_changing_still_reaches_every_dependant(harness):
    for value in range(1, 16):
        await harness.send("customers", value, "big")
        await harness.advance(3 * READ)
    assert 0 not in tally(harness)
    await harness.advance(10)
    assert tally(harness) == {15: MANY}


@pytest.fixture
def updating(monkeypatch):
    """Gives a harness just after an update, with `call` in a step behind the join."""
    monkeypatch.setattr(headroom, "_STRIDE", 3)
    monkeypatch.setattr(headroom, "_MOST_UNREAD", 6)

    @asynccontextmanager
    async def start(call, partitions, concurrency=None):
        async def version(record):
            await call(record)
            return record.value[1]

        topology = Topology("t", commit_interval=0.05, buffer_records=12)
        customers = topology.table("customers", value=int)
        pairs = topology.table("orders", value=str).join(customers, on=lambda name: name, name="pairs")
        pairs.changes().records().map(version, concurrency=concurrency).sink("out", value=int)
        async with Harness(topology, partitions=partitions) as harness:
            await harness.send("customers", 0, "big")
            await harness.send("customers", 7, "small")
            for number in range(MANY):
                await harness.send("orders", "big", f"{number:02}", wait=False)
            await harness.advance(5)
            assert tally(harness) == {0: MANY}
            await harness.send("customers", 1, "big")
            yield harness

    return start


@pytest.mark.parametrize("crash", [True, False])
async def test_another_key_does_not_queue_behind_all_the_answers(updating, crash):
    async def call(record):
        await asyncio.sleep(1 if record.value[1] == 1 else 0)

    async with updating(call, partitions=1, concurrency=1) as harness:
        await harness.advance(5)
        await harness.send("orders", "small", "other")
        await harness.advance(25)
        assert tally(harness)[7] == 1 and tally(harness)[0] > MANY / 3
        await harness.restart(crash=crash)
        await harness.advance(2 * MANY)
        assert tally(harness) == {1: MANY, 7: 1}


async def test_a_partition_that_stands_still_does_not_keep_the_update_from_the_others(updating):
    mended = asyncio.Event()

    async def call(record):
        if record.value[1] == 1 and record.partition == 0:
            await mended.wait()

    async with updating(call, partitions=2) as harness:
        await harness.advance(30)
        latest = {record.key: record for record in harness.read("out")}.values()
        assert {(record.partition, record.value) for record in latest} == {(0, 0), (1, 1)}
        mended.set()
        await harness.advance(5)
        assert tally(harness) == {1: MANY}


async def test_a_harness_finishes_the_update_without_time_passing(updating):
    async with updating(lambda record: asyncio.sleep(0), partitions=2) as harness:
        assert tally(harness) == {1: MANY}

"""Stores, aggregates and `key_by`."""

import asyncio
from dataclasses import dataclass

import pytest

from asyncstreams import Context, Record, RecordError, Retry, Store, Topology, UsageError
from asyncstreams.testing import Harness

counts = Store("counts", int)


async def count(record, ctx):
    seen = ctx.state(counts).get(0)
    await asyncio.sleep(record.value)
    ctx.state(counts).set(seen + 1)
    ctx.emit(seen + 1)


def by_key(harness, topic="out"):
    found = {}
    for record in harness.read(topic):
        found.setdefault(record.key, []).append(record.value)
    return found


@pytest.mark.parametrize("cache_bytes", [1, 1 << 20])
async def test_state_is_exact_through_crashes_whatever_the_cache(cache_bytes):
    topology = Topology("app", cache_bytes=cache_bytes)
    topology.source("in", value=float).process(count, stores=[counts]).sink("out")
    async with Harness(topology, partitions=3) as harness:
        for n in range(1500):
            await harness.send("in", n % 7 / 10, key=f"k{n % 300}", wait=False)
        for _ in range(4):
            await harness.advance(0.7)
            await harness.restart(crash=True)
        await harness.advance(60)
        assert by_key(harness) == {f"k{n}": [1, 2, 3, 4, 5] for n in range(300)}
        assert (await harness.get(counts, "k7"), await harness.get(counts, "other")) == (5, None)


async def test_a_value_changes_only_through_set_and_delete():
    lists = Store("lists", list[int])

    def handle(record, ctx):
        state = ctx.state(lists)
        state.get([]).append(99)
        if record.value:
            state.set(kept := [*state.get([]), record.value])
            kept.append(98)
        else:
            state.delete()
        ctx.emit(state.get("nothing"))

    topology = Topology("app")
    topology.source("in", value=int).process(handle, stores=[lists]).sink("out", value=object)
    async with Harness(topology) as harness:
        for value in (1, 2, 0, 3):
            await harness.send("in", value, key="k")
        assert by_key(harness) == {"k": [[1], [1, 2], "nothing", [3]]}


async def test_a_failed_attempt_or_record_leaves_no_state():
    def handle(record, ctx):
        ctx.state(counts).set(ctx.state(counts).get(0) + 1)
        ctx.emit(record.value)
        if ctx.attempt == 1:
            raise OSError

    topology = Topology("app", on_error="skip")
    stream = topology.source("in", value=int).process(handle, stores=[counts], retry=Retry(2))
    total = stream.reduce(lambda a, b: a + b, name="total", value=int)
    stream.map(lambda number: 1 / number)
    async with Harness(topology) as harness:
        for value in (5, 0, 7):
            await harness.send("in", value, key="k")
        await harness.advance(5)
        assert (await harness.get(counts, "k"), await harness.get(total, "k")) == (2, 12)


async def test_get_shows_only_finished_records():
    async def later(value):
        await asyncio.sleep(10)

    topology = Topology("app")
    topology.source("in", value=int).process(count, stores=[counts]).for_each(later)
    async with Harness(topology) as harness:
        await harness.send("in", 0, key="k")
        assert await harness.get(counts, "k") is None
        await harness.advance(10)
        assert await harness.get(counts, "k") == 1


async def test_steps_on_two_topics_share_a_store():
    topology = Topology("app")
    for topic in ("a", "b"):
        topology.source(topic, value=int).process(count, stores=[counts]).sink("out")
    async with Harness(topology, partitions=2) as harness:
        for topic in "abba":
            await harness.send(topic, 0, key="k")
        assert by_key(harness) == {"k": [1, 2, 3, 4]}


@dataclass
class Sale:
    shop: str
    region: int
    amount: float


def region(sale: Sale) -> int:
    return sale.region


async def test_key_by_repartitions_as_often_as_it_is_asked():
    def add(total: float, sale: Sale) -> float:
        return total + sale.amount

    def tag(record: Record[int, float], ctx: Context[str]):
        ctx.emit("large" if record.value > 10 else "small")

    topology = Topology("app")
    sales = topology.source("in", value=Sale)
    shops = sales.key_by(lambda sale: sale.shop, key=str, name="shops").count(name="sold")
    regions = sales.key_by(region, name="regions").aggregate(float, add, name="takings")
    sizes = regions.changes().process(tag).key_by(str, name="sizes").count(name="updates")
    async with Harness(topology, partitions=4) as harness:
        for n in range(12):
            await harness.send("in", Sale(f"shop{n % 3}", n % 2, 2.5), key=str(n), wait=False)
        await harness.advance()
        assert [await harness.get(shops, f"shop{n}") for n in range(3)] == [4, 4, 4]
        assert [await harness.get(regions, n) for n in range(2)] == [15, 15]
        assert [await harness.get(sizes, size) for size in ("small", "large")] == [8, 4]


@pytest.mark.parametrize(
    ("handle", "key", "message"),
    [
        (lambda record, ctx: ctx.state(counts).get(), None, "null key"),
        (lambda record, ctx: ctx.state(counts).set(1), None, "null key"),
        (lambda record, ctx: ctx.state(counts).set(None), "k", "Got None"),
        (lambda record, ctx: ctx.state(Store("other", int)), "k", r"Add it to process\(..., stores="),
        (lambda record, ctx: ctx.schedule("x", after=1), "k", "on_timer="),
        (lambda record, ctx: ctx.emit(1, headers={"n": 5}), "k", "A header is"),
    ],
)
async def test_misusing_the_context_is_a_record_error_that_gives_the_fix(handle, key, message):
    topology = Topology("app")
    topology.source("in").process(handle, stores=[counts])
    async with Harness(topology) as harness:
        with pytest.raises(RecordError, match=message):
            await harness.send("in", 1, key=key)


@pytest.mark.parametrize("fails", [False, True])
async def test_a_context_cannot_be_used_after_its_attempt(fails):
    kept = []

    def keep(record, ctx):
        kept.append(ctx)
        if fails:
            raise OSError

    topology = Topology("app", on_error="skip")
    topology.source("in").process(keep)
    async with Harness(topology) as harness:
        await harness.send("in", 1, key="k")
        with pytest.raises(UsageError, match="after its handler had returned"):
            kept[0].emit(1)

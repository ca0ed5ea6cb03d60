"""A value that is changed in one place stays as it was in every other."""

import threading
from dataclasses import dataclass

import msgspec
import pydantic
import pytest

from asyncstreams import Hopping, Sliding, Topology
from asyncstreams.testing import Harness
from tests.values import handlers
from tests.values.driving import errors, values


class Basket(msgspec.Struct, frozen=True):
    items: list[str]


@dataclass(slots=True)
class SlottedBasket:
    items: list[str]


class BasketModel(pydantic.BaseModel):
    items: list[str]


@dataclass
class Connected:
    items: list[str]
    lock: object


@pytest.mark.parametrize("run_in", [None, "thread", "process"])
async def test_a_value_goes_out_as_it_was_at_its_emit(run_in):
    topology = Topology("t", dead_letter="dead")
    notices = topology.source("in", value=dict)
    notices.process(handlers.address, stores=[handlers.tallies], run_in=run_in, concurrency=1).sink("out")
    async with Harness(topology) as harness:
        await harness.send("in", {"people": ["ada", "bo"]}, key="k")
        await harness.send("in", {"people": ["cy"], "status": 404}, key="k")
        assert values(harness) == [{"to": ["ada"]}, {"to": ["bo"]}]
        assert ["int keys" in error for error in errors(harness)] == [True]


@pytest.mark.parametrize("kind", [Basket, SlottedBasket, BasketModel])
@pytest.mark.parametrize("style", ["plain", "async"])
async def test_a_value_goes_out_as_it_was_at_its_yield(kind, style):
    def fill(items):
        basket = kind(items=[])
        for item in items:
            basket.items.append(item)
            yield basket

    async def fill_async(items):
        for basket in fill(items):
            yield basket

    topology = Topology("t")
    topology.source("in").flat_map(fill if style == "plain" else fill_async).sink("out")
    async with Harness(topology) as harness:
        await harness.send("in", ["tea", "jam"], key="k")
        assert values(harness) == [{"items": ["tea"]}, {"items": ["tea", "jam"]}]


async def test_a_batch_result_goes_out_as_it_was_at_its_yield():
    def number(rows):
        result = {}
        for row in rows:
            result["row"] = row
            yield result

    topology = Topology("t")
    topology.source("in").flat_map(list).map_batch(number).sink("out")
    async with Harness(topology) as harness:
        await harness.send("in", [1, 2], key="k")
        await harness.advance(1)
        assert values(harness) == [{"row": 1}, {"row": 2}]


def touch(order):
    order["touched"].append(1)
    return order


async def test_the_children_of_one_list_and_the_branches_of_one_stream_are_apart():
    topology = Topology("t")
    orders = topology.source("in", value=dict)
    orders.flat_map(lambda order: [order] * 2).map(touch).sink("children")
    orders.map(touch).sink("touched")
    records = orders.records()
    for topic in ("first", "second"):
        records.map(lambda record: [touch(record.value), record.key]).sink(topic)
    orders.sink("untouched")
    async with Harness(topology) as harness:
        await harness.send("in", {"touched": []}, key="k")
        once = {"touched": [1]}
        assert values(harness, "children") == [once, once]
        assert values(harness, "touched") == [once]
        assert values(harness, "first") == values(harness, "second") == [[once, "k"]]
        assert values(harness, "untouched") == [{"touched": []}]


async def test_what_is_not_data_is_passed_on_as_it_is():
    lock, seen, circle = threading.Lock(), [], []
    circle.append(circle)
    topology = Topology("t")
    stream = topology.source("in").flat_map(lambda items: [Connected(items, lock), circle])
    stream.for_each(seen.append)
    async with Harness(topology) as harness:
        await harness.send("in", ["tea"], key="k")
    assert seen[0] == Connected(["tea"], lock)
    assert seen[1] is not circle and seen[1][0] is seen[1]


@pytest.mark.parametrize(("shape", "expected"), [(Hopping(10, 5), [3, 3]), (Sliding(10), [1, 2, 3, 2, 1])])
async def test_overlapping_windows_each_fold_the_record_as_it_came(shape, expected):
    def newest_with_total(total, sale):
        sale["units"] += total["units"]
        return sale

    topology = Topology("t")
    totals = topology.source("in", value=dict).window(shape).reduce(newest_with_total, name="units")
    totals.final().map(lambda window: window.value["units"]).sink("out")
    async with Harness(topology) as harness:
        for second in (100, 101, 102):
            await harness.send("in", {"units": 1}, key="shop", timestamp=1000 * second)
        await harness.send("in", {"units": 1}, key="other", timestamp=200_000)
        assert values(harness) == expected


async def test_the_pairs_of_one_record_are_apart():
    topology = Topology("t")
    pairs = topology.source("orders", value=dict).join(topology.source("payments", value=int), within=60, name="paid")
    pairs.map(lambda pair: touch(pair[0])).sink("out")
    async with Harness(topology) as harness:
        for amount in (1, 2):
            await harness.send("payments", amount, key="k")
        await harness.send("orders", {"touched": []}, key="k")
        assert values(harness) == [{"touched": [1]}] * 2

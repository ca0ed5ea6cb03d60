"""The stateless steps, through the harness."""

import asyncio
import functools
import re
from collections.abc import AsyncIterator
from dataclasses import dataclass
from datetime import UTC, datetime

import pydantic
import pytest

from asyncstreams import Context, Record, RecordError, Topology
from asyncstreams.testing import Harness


def values(harness, topic="out", kind=object):
    return [record.value for record in harness.read(topic, kind)]


async def outputs(build, inputs, kind=int):
    topology = Topology("app")
    build(topology.source("in", value=kind)).sink("out")
    async with Harness(topology) as harness:
        for value in inputs:
            await harness.send("in", value, key="k", wait=False)
        await harness.advance(60)
        return values(harness)


async def double_slowly(number):
    await asyncio.sleep(1)
    return 2 * number


class Doubler:
    async def __call__(self, number):
        return await double_slowly(number)


@pytest.mark.parametrize(
    "function",
    [
        double_slowly,
        lambda number: 2 * number,
        lambda number: double_slowly(number),
        lambda number: double_slowly(number) if number % 2 else 2 * number,
        lambda number: asyncio.ensure_future(double_slowly(number)),
        functools.partial(double_slowly),
        Doubler(),
    ],
)
async def test_map_takes_every_kind_of_function(function):
    assert await outputs(lambda stream: stream.map(function), range(5)) == [0, 2, 4, 6, 8]


async def test_filter_and_for_each():
    seen = []

    async def is_odd(number):
        return number % 2

    found = await outputs(lambda stream: stream.filter(is_odd).filter(lambda n: n > 1).for_each(seen.append), range(6))
    assert found == seen == [3, 5]


def generator(number):
    yield from range(number)


async def async_generator(number):
    for each in range(number):
        await asyncio.sleep(1)
        yield each


async def async_list(number):
    return list(range(number))


@pytest.mark.parametrize("function", [range, generator, async_generator, async_list, lambda n: async_generator(n)])
async def test_flat_map_takes_lists_and_generators(function):
    assert await outputs(lambda stream: stream.flat_map(function), [2, 0, 3]) == [0, 1, 0, 1, 2]


@pytest.mark.parametrize("result", [None, "text", {"a": 1}, 5])
async def test_flat_map_refuses_what_is_no_list(result):
    with pytest.raises(RecordError, match="must yield values or return a list"):
        await outputs(lambda stream: stream.flat_map(lambda _: result), [1])


async def test_a_step_handles_all_of_a_records_items_before_the_next():
    calls = []

    async def first(number):
        calls.append(("first", number))

    await outputs(lambda s: s.flat_map(range).for_each(first).for_each(lambda n: calls.append(("second", n))), [2])
    assert calls == [("first", 0), ("first", 1), ("second", 0), ("second", 1)]


async def test_branch_sends_each_record_to_its_first_match():
    async def is_even(number):
        return number % 2 == 0

    topology = Topology("app")
    streams = topology.source("in", value=int).branch(lambda number: number > 3, is_even)
    for stream, topic in zip(streams, ["big", "even", "rest"], strict=True):
        stream.sink(topic)
    async with Harness(topology) as harness:
        for number in range(6):
            await harness.send("in", number, key="k")
        assert [values(harness, topic) for topic in ("big", "even", "rest")] == [[4, 5], [0, 2], [1, 3]]


async def test_fan_out_and_merge():
    found = await outputs(lambda s: s.map(double_slowly).merge(s.map(lambda number: -number), s), [1, 10])
    assert found == [1, 2, -1, 10, 20, -10]


async def test_a_record_that_fails_on_one_branch_leaves_nothing_on_another():
    topology = Topology("app", on_error="skip")
    source = topology.source("in", value=int)
    source.sink("copy")
    source.map(double_slowly).map(lambda number: 10 // number).sink("out")
    async with Harness(topology) as harness:
        await harness.send("in", 0, key="a")
        await harness.send("in", 1, key="b")
        assert values(harness, "copy") == []
        await harness.advance(1)
        assert (values(harness, "copy"), values(harness)) == ([1], [5])


async def test_sources_merge_and_patterns_find_new_topics():
    topology = Topology("app")
    matched = topology.source(re.compile(r"log\..*"), value=int)
    matched.merge(topology.source("a", "b", value=int)).records().map(lambda record: record.topic).sink("log.all")
    async with Harness(topology, partitions=2) as harness:
        for topic in ("a", "log.web", "b", "log.db"):
            await harness.send(topic, 1, key="k")
        assert values(harness, "log.all", str) == ["a", "log.web", "b", "log.db"]


async def test_a_record_shows_where_it_came_from():
    seen = []
    topology = Topology("app")
    topology.source("in", key=int, value=str).records().for_each(seen.append)
    when = datetime(2024, 5, 1, tzinfo=UTC)
    async with Harness(topology, partitions=2) as harness:
        await harness.send(
            "in", "x", key=7, timestamp=when, partition=1, headers=[("h", b"1"), ("h", "2"), ("n", None)]
        )
    (record,) = seen
    headers = (("h", b"1"), ("h", b"2"), ("n", None))
    assert record == Record(7, "x", headers, 1714521600000, "in", 1, 0, record.id)
    assert (record.timestamp, record.header("h"), record.header("missing")) == (when, b"2", None)


async def test_outputs_keep_key_headers_and_time_but_not_reserved_headers():
    def handle(record, ctx):
        ctx.emit(record.value, headers={"emitted": "yes"})

    topology = Topology("app")
    topology.source("in", value=int).process(handle).sink("out", headers=lambda value: {"value": str(value)})
    async with Harness(topology) as harness:
        await harness.send("in", 5, key="k", timestamp=1234, headers={"kept": "1", "asyncstreams.step": "x"})
        (record,) = harness.read("out", int)
    assert (record.key, record.timestamp_ms) == ("k", 1234)
    assert record.headers == (("kept", b"1"), ("emitted", b"yes"), ("value", b"5"))


async def test_a_sink_can_choose_its_topic_and_recode_its_key():
    topology = Topology("app", dead_letter="dead")
    topology.source("in", key=bytes, value=str).key_by(len).sink(lambda word: f"words-{word}", key=int)
    async with Harness(topology) as harness:
        for word in ("a", "bb", "no spaces", "a"):
            await harness.send("in", word, key=b"k")
        assert [(record.key, record.value) for record in harness.read("words-a", str, key=int)] == [(1, "a")] * 2
        assert values(harness, "words-bb", str) == ["bb"]
        (letter,) = harness.dead_letters
        assert "'words-no spaces'" in letter.error


async def test_ids_differ_between_children_and_survive_retries_crashes_and_repartitions():
    before, after = [], []

    async def split(record: Record[str, int], ctx: Context[int]):
        ctx.emit(1)
        ctx.emit(2)

    async def note(record) -> int:
        before.append(record.id)
        await asyncio.sleep(1)
        return record.value

    topology = Topology("app")
    stream = topology.source("in", value=int).flat_map(range).process(split).records().map(note)
    stream.key_by(str, name="again").records().for_each(lambda record: after.append(record.id))
    async with Harness(topology) as harness:
        await harness.send("in", 2, key="k")
        await harness.restart(crash=True)
        await harness.advance(10)
    assert before[0] == before[1]
    assert len(set(after)) == 4
    assert set(after) == set(before)


@dataclass
class Point:
    x: int


class Model(pydantic.BaseModel):
    x: int


@pytest.mark.parametrize(
    ("value", "written"),
    [(b"\xff", b"\xff"), ("é", "é".encode()), (Point(1), b'{"x":1}'), (Model(x=1), b'{"x":1}'), ([1.5], b"[1.5]")],
)
async def test_a_sink_without_a_type_goes_by_the_values_own(value, written):
    topology = Topology("app")
    topology.source("in").map(lambda _: value).sink("out")
    async with Harness(topology) as harness:
        await harness.send("in", 1, key="k")
        assert values(harness, kind=bytes) == [written]


async def forgets(number: int) -> int:
    pass


async def deletes(number: int) -> int | None:
    return None


async def yields_none(number: int) -> AsyncIterator[int | None]:
    yield None


async def test_a_forgotten_return_does_not_delete_keys():
    with pytest.raises(RecordError, match="Is a `return` missing"):
        await outputs(lambda stream: stream.map(forgets), [1])


@pytest.mark.parametrize("build", [lambda s: s.map(deletes).filter(lambda _: True), lambda s: s.flat_map(yields_none)])
async def test_an_annotation_that_admits_none_writes_tombstones(build):
    assert await outputs(build, [1]) == [None]

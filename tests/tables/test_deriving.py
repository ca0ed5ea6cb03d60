"""`to_table`, `map`, `filter` and joins of two tables."""

import asyncio
from dataclasses import dataclass
from typing import Annotated

import pytest

from asyncstreams import RecordError, Topology, UsageError
from asyncstreams.serdes import Long, MsgPack
from asyncstreams.testing import Harness


@dataclass
class User:
    city: str
    age: int


def written(harness, topic):
    return [(record.key, record.value) for record in harness.read(topic)]


async def test_to_table_deletes_once_and_only_a_row_that_existed():
    async def unwrap(event: dict) -> int | None:
        await asyncio.sleep(event["wait"])
        return event["after"]

    topology = Topology("t")
    table = topology.source("feed", value=dict).map(unwrap).to_table(name="rows")
    table.changes().sink("out")
    async with Harness(topology) as harness:
        for wait, after in [(5, None), (4, 1), (3, 0), (2, None), (1, None), (0, 3)]:
            await harness.send("feed", {"wait": wait, "after": after}, "a")
        await harness.advance(20)
        assert written(harness, "out") == [("a", 1), ("a", 0), ("a", None), ("a", 3)]
        assert await harness.get(table, "a") == 3


async def test_a_row_that_stops_passing_is_deleted_from_all_that_follows():
    topology = Topology("t")
    adults = topology.table("users", value=User).filter(lambda user: user.age >= 18, name="adults")
    ages = adults.map(lambda user: user.age, name="ages", value=int)
    ages.changes().sink("out")
    topology.source("visits", value=int).left_join(ages).sink("seen")
    async with Harness(topology) as harness:
        for age in (10, 20, 21, 11, 12, None, 30, None, None):
            await harness.send("users", age and User("Oslo", age), "a")
            await harness.send("visits", 0, "a")
            await harness.restart(crash=age == 21) if age in (21, 11) else None
        assert [value for _, value in written(harness, "out")] == [20, 21, None, 30, None]
        assert [pair[1] for _, pair in written(harness, "seen")] == [None, 20, 21, None, None, None, 30, None, None]


@pytest.mark.parametrize(
    ("join", "expected"),
    [
        ("join", [[1, 10], [2, 10], None]),
        ("left_join", [[1, None], [1, 10], [2, 10], None]),
        ("outer_join", [[1, None], [1, 10], [2, 10], [None, 10], [None, 11], None]),
    ],
)
async def test_a_join_follows_both_sides(join, expected):
    topology = Topology("t")
    pairs = getattr(topology.table("l", value=int), join)(topology.table("r", value=int), name="pairs")
    pairs.changes().sink("out")
    async with Harness(topology, partitions=2) as harness:
        for topic, value in [("r", None), ("l", 1), ("r", 10), ("l", 2), ("l", None), ("r", 11), ("r", None)]:
            await harness.send(topic, value, "a")
        assert [value for _, value in written(harness, "out")] == expected


async def test_a_record_that_changes_both_sides_gives_one_change():
    async def double(value: int | None) -> int | None:
        await asyncio.sleep(1)
        return value and value * 2

    topology = Topology("t")
    numbers = topology.table("numbers", value=int)
    doubles = numbers.changes().map(double).to_table(name="doubles")
    numbers.outer_join(doubles, name="pairs").changes().sink("out")
    numbers.join(numbers, name="twins").changes().sink("twins")
    async with Harness(topology) as harness:
        for value in (1, 2, None):
            await harness.send("numbers", value, "a")
        await harness.advance(5)
        assert [value for _, value in written(harness, "out")] == [[1, 2], [2, 4], None]
        assert [value for _, value in written(harness, "twins")] == [[1, 1], [2, 2], None]


async def test_each_side_of_a_pair_keeps_its_serde_and_a_total_can_be_one():
    topology = Topology("t")
    scores = topology.table("scores", value=Annotated[float, MsgPack])
    counts = topology.source("clicks", value=bytes).count(name="counts")
    pairs = scores.join(counts, name="pairs").filter(lambda pair: pair[1] > 1, name="busy")
    async with Harness(topology) as harness:
        await harness.send("scores", float("inf"), "a")
        await harness.send("clicks", b"", "a")
        assert await harness.get(pairs, "a") is None
        await harness.send("clicks", b"", "a")
        assert await harness.get(pairs, "a") == (float("inf"), 2)


async def test_a_function_that_alters_its_value_affects_no_other_table():
    def spoil(user: User) -> bool:
        user.city = "spoilt"
        return True

    topology = Topology("t")
    users = topology.table("users", value=User)
    users.filter(spoil, name="all").changes().sink("all")
    users.changes().sink("plain")
    async with Harness(topology) as harness:
        await harness.send("users", User("Oslo", 1), "a")
        assert written(harness, "all") == written(harness, "plain") == [("a", {"city": "Oslo", "age": 1})]


async def test_a_dead_letter_leaves_every_table_of_its_stage_as_it_was():
    topology = Topology("t", dead_letter="letters")
    numbers = topology.table("numbers", value=int)
    shares = numbers.map(lambda number: 12 // number, name="shares", value=int)
    async with Harness(topology) as harness:
        await harness.send("numbers", 3, "a")
        await harness.send("numbers", 0, "a")
        assert (await harness.get(numbers, "a"), await harness.get(shares, "a")) == (3, 4)
        assert [letter.step for letter in harness.dead_letters] == ["shares"]


async def test_the_changes_of_one_record_have_ids_of_their_own():
    topology = Topology("t")
    numbers = topology.table("numbers", value=int)
    same = numbers.filter(bool, name="same")
    streams = [same.changes(), same.join(numbers, name="pairs").map(sum, name="sums", value=int).changes()]
    numbers.changes().merge(*streams).records().map(lambda record: record.id).sink("ids")
    async with Harness(topology) as harness:
        await harness.send("numbers", 1, "a")
        assert len({record.value for record in harness.read("ids", str)}) == 3


async def test_a_filter_that_hides_an_async_call_is_an_error():
    async def check(value):
        return False

    topology = Topology("t")
    topology.table("numbers", value=int).filter(lambda value: check(value), name="checked")
    async with Harness(topology) as harness:
        with pytest.raises(RecordError, match="must be a plain function"):
            await harness.send("numbers", 1, "a")


async def later(value):
    return value


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda t, table: table.map(later, name="m", value=int), r"changes\(\).map"),
        (lambda t, table: table.map(lambda value: value, name="m"), "give value="),
        (lambda t, table: table.changes().map(lambda value: value).to_table(name="m"), "give value="),
        (lambda t, table: table.changes().to_table(name="m", ttl=0), "ttl"),
        (lambda t, table: table.filter(bool, name="numbers"), "Two steps"),
        (lambda t, table: table.join(t.source("s"), name="j"), "to_table"),
        (lambda t, table: table.join(t.global_table("g"), name="j"), "global_table"),
        (lambda t, table: table.join(Topology("u").table("s"), name="j"), "same Topology"),
        (lambda t, table: table.join(t.table("s", key=Annotated[int, Long]), name="j"), "can never match"),
        (lambda t, table: table.group_by(lambda value: value, name="g"), "give key="),
        (lambda t, table: table.group_by(str, name="g"), "needs a count"),
        (lambda t, table: table.group_by(str, name="g").aggregate(int, max, later, name="a"), "subtract"),
    ],
)
def test_misuse_is_refused_with_advice(build, message):
    topology = Topology("t")
    with pytest.raises(UsageError, match=message):
        build(topology, topology.table("numbers", key=int, value=int))
        topology._compile({}, {})

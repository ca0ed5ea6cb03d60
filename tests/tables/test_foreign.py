"""Joins of tables by foreign key."""

from dataclasses import dataclass
from decimal import Decimal
from uuid import UUID

import pytest

from asyncstreams import AsyncStreamsError, Record, RecordError, Retry, Topology, Tumbling, UsageError, Windowed
from asyncstreams.testing import Harness


@dataclass
class Order:
    customer: str | None
    cents: int = 0


def customer(order: Order) -> str | None:
    return order.customer


def shop(kind="join", on=customer, **settings):
    topology = Topology("t", **settings)
    orders, customers = topology.table("orders", value=Order), topology.table("customers", value=str)
    pairs = getattr(orders, kind)(customers, on=on, name="pairs")
    pairs.changes().map(lambda pair: pair and [pair[0].cents, pair[1]]).sink("out", value=list | None)
    return topology, pairs


def written(harness, topic="out"):
    return [(record.key, record.value) for record in harness.read(topic)]


def stored_rows(harness, name):
    latest = {record.key: record.value for record in harness.read(f"t.{name}.changelog", bytes | None, key=bytes)}
    return [key for key, value in latest.items() if value is not None]


# A record, and the changes of the join and of the left join.
STORY = [
    ("orders", "1", Order("ann", 1), {}, {"1": [1, None]}),
    ("customers", "ann", "NO", {"1": [1, "NO"]}, {"1": [1, "NO"]}),
    ("customers", "bob", "SE", {}, {}),
    ("orders", "2", Order("ann", 2), {"2": [2, "NO"]}, {"2": [2, "NO"]}),
    ("orders", "2", Order("ann", 3), {"2": [3, "NO"]}, {"2": [3, "NO"]}),
    ("orders", "2", Order("ann", 3), {}, {}),
    ("customers", "ann", "DK", {"1": [1, "DK"], "2": [3, "DK"]}, {"1": [1, "DK"], "2": [3, "DK"]}),
    ("customers", "ann", "DK", {}, {}),
    ("orders", "1", Order("bob", 4), {"1": [4, "SE"]}, {"1": [4, "SE"]}),
    ("customers", "ann", "FI", {"2": [3, "FI"]}, {"2": [3, "FI"]}),
    ("orders", "1", Order(None, 5), {"1": None}, {"1": [5, None]}),
    ("customers", "bob", "IS", {}, {}),
    ("orders", "1", Order(None, 6), {}, {"1": [6, None]}),
    ("orders", "1", Order("bob", 7), {"1": [7, "IS"]}, {"1": [7, "IS"]}),
    ("orders", "1", Order("nobody", 8), {"1": None}, {"1": [8, None]}),
    ("orders", "1", None, {}, {"1": None}),
    ("orders", "1", None, {}, {}),
    ("orders", "3", Order(None, 9), {}, {"3": [9, None]}),
    ("orders", "3", None, {}, {"3": None}),
    ("customers", "ann", None, {"2": None}, {"2": [3, None]}),
    ("customers", "ann", None, {}, {}),
    ("orders", "2", None, {}, {"2": None}),
    ("customers", "bob", None, {}, {}),
]


@pytest.mark.parametrize("kind", ["join", "left_join"])
async def test_each_change_of_either_side_and_nothing_is_left_behind(kind):
    harness = Harness(shop(kind)[0], partitions=3)
    harness._cluster.create_topic("customers", 2)
    async with harness:
        seen = 0
        for topic, key, value, *changes in STORY:
            await harness.send(topic, value, key)
            expected = sorted(changes[kind == "left_join"].items())
            assert sorted(written(harness)[seen:]) == expected, (topic, key, value)
            seen += len(expected)
        for name in ("pairs", "pairs-references", "pairs-dependants", "pairs-sides"):
            assert stored_rows(harness, name) == []


async def test_answers_for_earlier_references_are_dropped_even_when_the_row_has_come_back():
    async with Harness(shop()[0], partitions=2) as harness:
        await harness.send("customers", "NO", "ann")
        await harness.send("customers", "SE", "bob")
        await harness.control.pause(step="pairs-dependants")
        await harness.send("orders", Order("ann", 1), "1")
        await harness.send("orders", Order("bob", 2), "1")
        await harness.send("customers", "DK", "ann")
        await harness.send("orders", Order("ann", 3), "1")
        await harness.send("orders", Order("bob", 4), "2")
        await harness.send("orders", None, "2")
        assert written(harness) == []
        await harness.control.resume(step="pairs-dependants")
        assert written(harness) == [("1", [3, "DK"])]


async def test_a_table_joins_itself_twice_over():
    topology = Topology("t")
    bosses = topology.table("bosses", value=str)
    second = bosses.join(bosses, on=lambda boss: boss, name="second")
    third = second.left_join(bosses, on=lambda pair: pair[1], name="third")
    async with Harness(topology, partitions=2) as harness:
        for person, boss in ("ab", "bc", "cd", "zz"):
            await harness.send("bosses", boss, person)
        assert [await harness.get(third, key) for key in "abcz"] == [
            (("b", "c"), "d"),
            (("c", "d"), None),
            None,
            (("z", "z"), "z"),
        ]
        await harness.send("bosses", "z", "b")
        assert await harness.get(third, "a") == (("b", "z"), "z")


async def test_windows_after_it_close_and_lose_nothing_of_a_backlog():
    topology, pairs = shop()
    countries = pairs.changes().key_by(lambda pair: pair[1], name="countries", key=str)
    countries.window(Tumbling(60)).count(name="counts").final().sink("counts")
    start = 1_700_000_040_000
    async with Harness(topology, partitions=3) as harness:
        for number in range(5):
            await harness.send("customers", "NO", f"c{number}", timestamp=start, wait=False)
        for number in range(40):
            order = Order(f"c{number % 5}")
            await harness.send("orders", order, str(number), timestamp=start + 6000 * number, wait=False)
        await harness.advance(5)
        assert [each.value.value for each in harness.read("counts", Windowed[int])] == [10, 10, 10]
        await harness.end()
        assert [each.value.value for each in harness.read("counts", Windowed[int])] == [10, 10, 10, 10]


async def test_a_pair_has_the_later_time_when_the_row_came_first():
    async with Harness(shop()[0]) as harness:
        await harness.send("orders", Order("ann"), "1", timestamp=1_700_000_005_000)
        await harness.send("customers", "NO", "ann", timestamp=1_700_000_001_000)
        await harness.send("customers", "SE", "ann", timestamp=1_700_000_009_000)
        assert [each.timestamp_ms for each in harness.read("out")] == [1_700_000_005_000, 1_700_000_009_000]


async def test_keys_meet_however_they_are_spelled_and_the_result_keeps_the_left_ones():
    topology = Topology("t")
    prices = topology.table("prices", key=Decimal, value=Decimal)
    pairs = prices.join(topology.table("names", key=Decimal, value=str), on=lambda price: price, name="pairs")
    async with Harness(topology, partitions=4) as harness:
        await harness.send("names", "half", Decimal("0.500"))
        await harness.send("prices", Decimal("0.50"), Decimal("7.10"))
        assert await harness.get(pairs, Decimal("7.10")) == (Decimal("0.5"), "half")


@pytest.mark.parametrize(("key", "reference"), [(str, 5), (int, "5")])
async def test_a_reference_of_another_type_is_an_error(key, reference):
    topology = Topology("t")
    customers = topology.table("customers", key=key, value=str)
    topology.table("orders", value=int).join(customers, on=lambda _: reference, name="pairs")
    with pytest.raises(RecordError, match=f"type {type(reference).__name__}, and the other table's keys are"):
        async with Harness(topology) as harness:
            await harness.send("orders", 1, "1")


async def test_a_key_that_is_too_long_is_that_record_s_error():
    async with Harness(shop(dead_letter="dead")[0]) as harness:
        await harness.send("customers", "NO", "ann")
        for key in ("k" * 65_001, "k" * 65_000, ""):
            await harness.send("orders", Order("ann"), key)
        await harness.send("customers", "SE", "ann")
        assert ["allows 65,000" in letter.error for letter in harness.dead_letters] == [True]
        assert dict(written(harness)) == {"k" * 65_000: [0, "SE"], "": [0, "SE"]}


def test_on_must_be_plain():
    async def later(order: Order) -> str:
        return ""

    with pytest.raises(UsageError, match="plain function"):
        shop(on=later)


def failing(refused, **options):
    async def check(record: Record) -> None:
        if record.value and (record.value[0].cents in refused or record.value[1] in refused):
            raise ValueError("refused")

    topology, pairs = shop(dead_letter="dead")
    pairs.changes().records().for_each(check, **options)
    return topology, pairs


async def test_dead_letters_after_it_hold_up_no_later_change_and_never_put_an_old_one_back():
    refused = {"XX", 13}
    topology, pairs = failing(refused)
    async with Harness(topology) as harness:
        await harness.send("customers", "XX", "ann")
        for key in "123":
            await harness.send("orders", Order("ann", 1), key)
        await harness.send("orders", None, "3")
        await harness.send("orders", Order("ann", 13), "2")
        await harness.send("customers", "NO", "ann")
        assert written(harness) == [("1", [1, "NO"])]
        refused.clear()
        assert await harness.replay() == 5
        assert written(harness) == [("1", [1, "NO"]), ("2", [13, "NO"])]
        assert await harness.get(pairs, "3") is None


async def test_a_skip_takes_only_what_the_join_has_stored():
    refused = {13}
    topology, pairs = failing(refused, retry=Retry(None, delay=60))
    async with Harness(topology) as harness:
        await harness.send("customers", "NO", "ann")
        await harness.control.pause(step="pairs")
        await harness.send("orders", Order("ann", 13), "1")
        await harness.control.skip(key="1")
        await harness.control.resume(step="pairs")
        await harness.advance(5)
        assert harness.dead_letters == []
        await harness.control.skip(key="1")
        refused.clear()
        assert await harness.replay() == 1
        assert await harness.get(pairs, "1") == (Order("ann", 13), "NO")


async def test_a_row_leaves_the_reference_that_an_earlier_deploy_gave_it(deploy):
    async with deploy(shop()[0]) as harness:
        await harness.send("customers", "NO", "ann")
        await harness.send("customers", "SE", "ANN")
        await harness.send("orders", Order("ann", 1), "1")
    async with deploy(shop(on=lambda order: order.customer.upper())[0]) as harness:
        await harness.send("orders", Order("ann", 2), "1")
        await harness.send("customers", "DK", "ann")
        assert written(harness) == [("1", [1, "NO"]), ("1", [2, "SE"])]
        assert len(stored_rows(harness, "pairs-dependants")) == 3
    with pytest.raises(AsyncStreamsError, match="needs a left join by foreign key"):
        async with deploy(shop("left_join")[0]):
            pass


async def test_a_join_with_a_table_that_has_rows_warns(deploy, caplog):
    topology = Topology("t")
    topology.table("customers", value=str)
    async with deploy(topology):
        pass
    for _ in range(2):
        async with deploy(shop()[0]):
            pass
    assert caplog.text.count("is new") == caplog.text.count("pairs-referred is new, and customers has been") == 1


@pytest.mark.parametrize(("key", "reference"), [(UUID(int=10), UUID(int=10).hex), (Decimal("2.5"), "2.50")])
async def test_a_reference_that_reads_as_a_key_matches_it(key, reference):
    topology = Topology("t")
    customers = topology.table("customers", key=type(key), value=str)
    pairs = topology.table("orders", value=str).join(customers, on=lambda text: text, name="pairs")
    async with Harness(topology) as harness:
        await harness.send("customers", "NO", key)
        for order in "12":
            await harness.send("orders", reference, order)
            assert await harness.get(pairs, order) == (reference, "NO")


async def test_the_parts_of_every_reference_are_checked():
    topology = Topology("t")
    customers = topology.table("customers", key=tuple[str, int], value=str)
    topology.table("orders", value=list).join(customers, on=tuple, name="pairs")
    async with Harness(topology) as harness:
        await harness.send("orders", ["ann", 1], "1")
        with pytest.raises(RecordError, match="the other table's keys are"):
            await harness.send("orders", ["ann", "1"], "2")


async def test_a_side_that_cannot_be_stored_stops_the_app():
    harness = Harness(shop(dead_letter="dead")[0])
    config = {"cleanup.policy": "compact", "max.message.bytes": "2000"}
    harness._cluster.create_topic("t.pairs-sides.changelog", 1, config)
    async with harness:
        await harness.send("customers", "N" * 3000, "ann")
        with pytest.raises(RecordError, match=r"raise max\.message\.bytes of t\.pairs-sides"):
            await harness.send("orders", Order("ann"), "1")


async def test_the_replay_of_an_answer_that_was_too_large_brings_no_old_ticket_back():
    harness = Harness(shop(dead_letter="dead")[0])
    config = {"retention.ms": "-1", "max.message.bytes": "2000"}
    harness._cluster.create_topic("t.pairs.repartition", 1, config)
    async with harness:
        await harness.send("customers", "N" * 3000, "ann")
        await harness.send("orders", Order("ann", 1), "1")
        await harness.send("orders", None, "1")
        await harness.send("customers", "NO", "ann")
        await harness.send("orders", Order("ann", 2), "1")
        assert await harness.replay() == 1
        await harness.send("customers", "SE", "ann")
        assert written(harness) == [("1", [2, "NO"]), ("1", [2, "SE"])]

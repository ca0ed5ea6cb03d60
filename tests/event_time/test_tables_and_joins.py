"""Tables, and what joins do that the model does not cover."""

import asyncio
import zlib

import pytest

from asyncstreams import AsyncStreamsError, BrokerError, RecordError, Topology, Tumbling
from asyncstreams.testing import Harness
from tests.event_time.sending import send, values, windows
from tests.event_time.trial import stored_rows

both_tables = pytest.mark.parametrize("kind", ["table", "global_table"])


def enriching(kind, *, rekeyed=False, **settings):
    topology = Topology("t", **settings)
    names, orders = getattr(topology, kind)("names", value=str), topology.source("orders", value=str)
    (orders.key_by(str, name="by", key=str) if rekeyed else orders).left_join(names).sink("out")
    return topology, names


@both_tables
@pytest.mark.parametrize("rekeyed", [False, True])
async def test_a_table_follows_updates_and_tombstones(kind, rekeyed):
    topology, names = enriching(kind, rekeyed=rekeyed)
    async with Harness(topology, partitions=2) as harness:
        for name in ("Ada", "", None, "Bo"):
            await harness.send("names", name, "a")
            await send(harness, "orders", ("a", 1, "a"))  # An update counts once it is read, whatever its timestamp.
            assert (values(harness, "out")[-1], await harness.get(names, "a")) == (["a", name], name)
            await harness.restart(crash=True)


async def test_a_crash_does_not_move_an_update_ahead_of_a_record_that_went_first():
    async def slowly(order):
        await asyncio.sleep(10)
        return order

    topology = Topology("t")
    topology.source("orders", value=str).map(slowly).left_join(topology.table("names", value=str)).sink("out")
    async with Harness(topology, partitions=1) as harness:
        await send(harness, "orders", ("a", 5, "order"), wait=False)
        await send(harness, "names", ("b", 9, "holds the next back"), ("a", 1, "Ada"), wait=False)
        await harness.advance(2)
        await harness.restart(crash=True)
        await harness.advance(30)
        assert values(harness, "out") == [["order", None]]


@both_tables
async def test_a_table_can_be_larger_than_its_cache(kind):
    topology, names = enriching(kind, cache_bytes=8000)
    keys = [f"k{number}" for number in range(300)]
    async with Harness(topology) as harness:
        await send(harness, "names", *((key, 0, key * 20) for key in keys), wait=False)
        await harness.advance()
        await send(harness, "orders", *((key, 1, key) for key in [*keys, "unknown"]), wait=False)
        await harness.advance()
        assert dict(values(harness, "out")) == {key: key * 20 for key in keys} | {"unknown": None}
        assert await harness.get(names, "k0") == "k0" * 20


async def test_a_global_table_is_loaded_before_any_record_is_handled():
    topology, _ = enriching("global_table")
    async with Harness(topology, partitions=3) as harness:
        await send(harness, "orders", ("k1999", 1, "first"), wait=False)
        await send(harness, "names", *((f"k{number}", 100, "known") for number in range(2000)), wait=False)
        harness._broker.disconnect(expire=True)  # So that this worker fetches neither.
        await harness.restart(crash=True)
        assert values(harness, "out") == [["first", "known"]]


async def test_a_lookup_of_no_key_finds_nothing():
    topology = Topology("t")
    countries = topology.global_table("countries", key=int, value=str)
    topology.source("orders").left_join(countries, on=lambda order: order.get("country")).sink("out")
    async with Harness(topology) as harness:
        await harness.send("countries", "Peru", 51)
        await send(harness, "orders", ("a", 1, {"country": 51}), ("a", 1, {}))
        assert [country for _, country in values(harness, "out")] == ["Peru", None]


async def test_the_changes_of_a_table_include_deletions_and_move_no_time():
    topology = Topology("t")
    names = topology.table("names", value=str)
    names.changes().sink("changes")
    topology.source("orders").join(names).window(Tumbling(10)).count(name="n").final().sink("final")
    async with Harness(topology) as harness:
        await send(harness, "names", ("a", 1000, "Ada"), ("b", 1000, None))
        await send(harness, "orders", ("a", 1), ("a", 2), ("a", 10))
        assert [(each.key, each.value) for each in harness.read("changes", str)] == [("a", "Ada"), ("b", None)]
        assert windows(harness, "final") == [("a", 0, 10, 2)]


async def test_a_slow_record_sees_the_table_as_it_was_in_its_turn():
    async def dawdle(_):
        await asyncio.sleep(5)

    topology = Topology("t")
    topology.source("orders").for_each(dawdle).join(topology.table("names", value=str)).sink("out")
    async with Harness(topology) as harness:
        await send(harness, "names", ("a", 0, "old"))
        await send(harness, "orders", ("a", 1))
        await send(harness, "names", ("a", 2, "new"))
        await harness.restart(crash=True)
        await harness.advance(6)
        assert values(harness, "out") == [[1, "old"]]


async def test_running_aggregates_are_tables():
    topology = Topology("t")
    orders = topology.source("orders", value=int)
    count, most = orders.count(name="n"), orders.reduce(max, name="most")
    every = orders.aggregate(list, lambda total, value: [*total, value], name="every", value=list[int])
    orders.join(count).sink("numbered")
    most.changes().sink("most")
    async with Harness(topology) as harness:
        await send(harness, "orders", ("a", 5), ("a", 3))
        await harness.restart(crash=True)
        await send(harness, "orders", ("a", 8))
        assert [await harness.get(table, "a") for table in (count, most, every)] == [3, 8, [5, 3, 8]]
        assert await harness.get(count, "b") is None
        assert values(harness, "numbered") == [[5, 1], [3, 2], [8, 3]]
        assert values(harness, "most") == [5, 5, 8]


def joining(method="outer_join", **settings):
    topology = Topology("t", **settings)
    left, right = topology.source("left", key=str | None, value=int), topology.source("right", value=int)
    return topology, getattr(left, method)(right, within=3, name="pairs")


async def test_a_left_join_gives_a_match_and_no_unmatched_row_before_it():
    topology, pairs = joining("left_join")
    pairs.sink("out")
    async with Harness(topology) as harness:
        await send(harness, "left", ("a", 17))
        await send(harness, "right", ("a", 19), ("other", 100))
        assert values(harness, "out") == [[17, 19]]


async def test_an_unmatched_row_comes_when_its_window_has_closed_with_its_own_time_and_headers():
    topology, pairs = joining()
    pairs.sink("out")
    async with Harness(topology) as harness:
        await harness.send("left", 1, "a", timestamp=1000, headers={"from": "a"})
        await harness.send("right", 4, "b", timestamp=4000, headers={"from": "b"})
        assert values(harness, "out") == []
        await harness.send("left", 3, "b", timestamp=3000, headers={"from": "second"})
        await send(harness, "right", ("c", 4.001, 0))
        assert [(each.key, each.value, each.timestamp_ms, each.header("from")) for each in harness.read("out")] == [
            ("b", [3, 4], 4000, b"second"),
            ("a", [1, None], 1000, b"a"),
        ]


async def test_a_late_record_meets_the_rows_that_are_left_or_is_unmatched_at_once(caplog):
    topology, pairs = joining("left_join")
    pairs.sink("out")
    async with Harness(topology) as harness:
        await send(harness, "right", ("a", 1), ("a", 6), ("other", 10))
        await send(harness, "left", ("a", 3), ("b", 2))
        assert values(harness, "out") == [[3, 6], [2, None]]
        assert "Step pairs got a late record" in caplog.text


async def test_a_row_whose_unmatched_result_is_skipped_can_still_match():
    topology, pairs = joining("left_join")
    pairs.map(lambda pair: pair[0] + pair[1], on_error="skip").sink("out")
    async with Harness(topology) as harness:
        await send(harness, "left", ("a", 1))
        await send(harness, "right", ("other", 5), ("a", 4), ("other", 100))
        assert (values(harness, "out"), stored_rows(harness)) == ([5], 1)


async def test_each_result_has_its_own_id_in_whichever_order_the_sides_are_read():
    async def ids(*sides):
        topology, pairs = joining()
        pairs.records().map(lambda record: [record.id, record.value]).sink("out")
        async with Harness(topology) as harness:
            for side in sides:
                await send(harness, side, ("a", 1), ("a", 1), (side, 1))
            await send(harness, "left", ("other", 100))
            return dict(values(harness, "out"))

    found = await ids("left", "right")
    assert len(found) == 6
    assert found == await ids("right", "left")


async def test_a_join_of_streams_needs_keys():
    topology, _ = joining()
    async with Harness(topology) as harness:
        with pytest.raises(RecordError, match=r"null key.*key_by"):
            await harness.send("left", 1)


@pytest.mark.parametrize("rekeyed", [False, True])
async def test_inputs_with_different_partition_counts_are_refused_until_the_stream_is_repartitioned(rekeyed):
    topology, _ = enriching("table", rekeyed=rekeyed)
    harness = Harness(topology, partitions=2)
    harness._cluster.create_topic("names", 3)
    if not rekeyed:
        with pytest.raises(BrokerError, match=r"names has 3 and orders has 2.*key_by"):
            await harness.__aenter__()
        return
    async with harness:
        keys = [f"k{number}" for number in range(10)]
        await send(harness, "names", *((key, 0, key) for key in keys))
        await send(harness, "orders", *((key, 1, key) for key in keys))
        assert values(harness, "out") == [[key, key] for key in keys]


async def send_both(harness, *by_crc32):
    for topic in ("names", "orders"):
        for key in (f"k{number}" for number in range(60)):
            partition = zlib.crc32(key.encode()) % 4 if topic in by_crc32 else None
            await harness.send(topic, key, key, partition=partition, wait=False)
        await harness.advance()


@pytest.mark.parametrize(("by_crc32", "rekeyed"), [("orders", False), ("names", False), ("names", True)])
async def test_a_join_notices_that_one_side_is_partitioned_by_crc32(by_crc32, rekeyed):
    async with Harness(enriching("table", rekeyed=rekeyed)[0], partitions=4) as harness:
        advice = "Put key_by on the stream from orders" if by_crc32 == "orders" else "Read names with global_table"
        with pytest.raises(AsyncStreamsError, match=f"is partitioned by .* {advice}") as raised:
            await send_both(harness, by_crc32)
        assert ("key_by" in str(raised.value)) == (by_crc32 == "orders")
        assert all(name for _, name in values(harness, "out"))


@pytest.mark.parametrize(("by_crc32", "rekeyed"), [(["names", "orders"], False), (["orders"], True)])
async def test_a_join_is_right_once_both_sides_are_partitioned_alike(by_crc32, rekeyed):
    topology, names = enriching("table", rekeyed=rekeyed)
    async with Harness(topology, partitions=4) as harness:
        await send_both(harness, *by_crc32)
        assert dict(values(harness, "out")) == {f"k{number}": f"k{number}" for number in range(60)}
        assert [await harness.get(names, f"k{number}") for number in range(5)] == [f"k{number}" for number in range(5)]

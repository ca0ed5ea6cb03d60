"""`scan` on one worker."""

from dataclasses import dataclass
from decimal import Decimal

import pytest

from asyncstreams import AsyncStreamsError, MapStore, NotLocal, Store, Topology, Tumbling, UsageError
from asyncstreams._state import scanning
from asyncstreams.testing import Harness
from tests.observe.rig import keyed, until
from tests.queries.group import counting, pairs

pytestmark = pytest.mark.usefixtures("small_pages")


async def test_each_kind_of_state_gives_what_get_gives():
    seen = Store("seen", list[int], ttl=60)

    async def remember(record, ctx):
        ctx.state(seen).set([])

    def parity(value: int) -> int:
        return value % 2

    topology = Topology("kinds")
    events = topology.source("in", value=int)
    events.process(remember, stores=[seen])
    counts = events.count(name="counts")
    windows = events.window(Tumbling(10, grace=3600)).count(name="windows")
    table = topology.table("rows", value=int)
    even = table.filter(lambda value: value % 2 == 0, name="even")
    groups = table.group_by(parity, name="by-parity").count(name="groups")
    everywhere = topology.global_table("global", value=int)
    keys = [f"k{number:02}" for number in range(12)]
    async with Harness(topology, partitions=2) as harness:
        for number, key in enumerate(keys):
            for topic in ("rows", "global"):
                await harness.send(topic, number, key, wait=False)
            for window in range(9):  # More of one key's rows than a page holds.
                await harness.send("in", 0, key, timestamp=10_000 * window, wait=False)
        await harness.send("rows", None, "k00")
        await harness.send("global", None, "k00")
        await harness.send("in", 0, "k01", timestamp=500_000)
        for state, size in ((counts, 12), (windows, 12), (table, 11), (even, 5), (everywhere, 11)):
            found = await pairs(harness.scan(state))
            assert len(found) == size
            assert sorted(found) == [
                (key, value) for key in keys if (value := await harness.get(state, key)) is not None
            ]
        assert sorted(await pairs(harness.scan(groups))) == [(0, 5), (1, 6)]
        alive = [(key, []) for key in keys if await harness.get(seen, key) == []]
        assert sorted(await pairs(harness.scan(seen))) == alive and 0 < len(alive) < 12


@pytest.mark.parametrize("kind", ["table", "global_table"])
@pytest.mark.parametrize(
    ("key_type", "keys", "prefixes"),
    [
        (str, ["", "a", "a\0", "ab", "aé", "a\U0010ffff", "b", "é"], ["", "a", "aé", "é", "z"]),
        (bytes, [b"", b"a", b"a\xff", b"a\xff\xff", b"b", b"\xff", b"\xff\0"], [b"", b"a", b"a\xff", b"\xff"]),
        (tuple[str, int], [("a", 1), ("a", 10), ("ab", 1), ("b", 2)], [(), ("a",), ("a", 1), ("c",)]),
    ],
    ids=["str", "bytes", "tuple"],
)
async def test_a_prefix_picks_the_keys_that_start_with_it(kind, key_type, keys, prefixes):
    topology = Topology("prefixes")
    topology.source("in").sink("out")
    table = getattr(topology, kind)("rows", key=key_type, value=int)
    async with Harness(topology) as harness:
        for key in keys:
            await harness.send("rows", 1, key)
        for prefix in prefixes:
            found = [key async for key, _ in harness.scan(table, prefix=prefix)]
            assert sorted(found) == [key for key in keys if key[: len(prefix)] == prefix]


@pytest.mark.parametrize("rekeyed", [False, True])
async def test_a_join_by_foreign_key_gives_its_pairs_under_the_left_keys(rekeyed):
    keys = [(shop, number) for shop in "ab" for number in range(6)]
    topology = Topology("shop")
    if rekeyed:
        by_key = topology.source("orders", value=int).key_by(keys.__getitem__, key=tuple[str, int], name="by-key")
        orders = by_key.to_table(name="rows")
    else:
        orders = topology.table("orders", key=tuple[str, int], value=int)
    placed = orders.join(topology.table("countries", key=int, value=str), on=lambda order: order % 2, name="placed")
    async with Harness(topology, partitions=2) as harness:
        await harness.send("countries", "NO", 1)
        for order, key in enumerate(keys):  # The even ones find no match, and are stored without a pair.
            await harness.send("orders", order, str(order) if rekeyed else key)
        expected = [(key, (order, "NO")) for order, key in enumerate(keys) if order % 2]
        assert sorted(await pairs(harness.scan(placed))) == expected
        assert sorted(await pairs(harness.scan(placed, prefix=("b",), remote=True))) == expected[3:]
        assert [(key, await harness.get(placed, key, remote=True)) for key, _ in expected] == expected


async def test_a_global_table_gives_equal_keys_once_and_in_their_type():
    @dataclass(frozen=True)
    class Size:
        width: Decimal

    topology = Topology("sizes")
    topology.source("in").sink("out")
    prices = topology.global_table("prices", key=Size, value=int)
    async with Harness(topology) as harness:
        await harness.send("prices", 1, Size(Decimal("2.5")))
        await harness.send("prices", 2, Size(Decimal("2.50")))
        assert await pairs(harness.scan(prices)) == [(Size(Decimal("2.5")), 2)]
        assert await harness.get(prices, Size(Decimal("2.500"))) == 2


async def test_a_map_is_given_entry_by_entry():
    basket = MapStore("basket", int, str)

    async def fill(record, ctx):
        for number in range(record.value):
            ctx.state(basket).set(number, record.key)

    topology = Topology("baskets")
    topology.source("in", value=int).process(fill, stores=[basket])
    sizes = {"a": 3, "b": 30, "c": 1}
    async with Harness(topology) as harness:
        for key, size in sizes.items():
            await harness.send("in", size, key)
        entries = [((key, number), key) for key, size in sizes.items() for number in range(size)]
        assert sorted(await pairs(harness.scan(basket))) == entries
        assert await pairs(harness.scan(basket, prefix="c")) == [(("c", 0), "c")]
        assert await harness.get(basket, "b", remote=True) == dict.fromkeys(range(30), "b")


async def test_misuse_is_explained():
    topology, counts = counting()
    numbered = topology.table("numbered", key=int, value=int)
    async with Harness(topology) as harness:
        await harness.send("numbered", 1, 1)
        await harness.send("in", 1, b"\xff")
        with pytest.raises(UsageError, match="scan takes a Store or a table, not str"):
            harness.scan("counts")
        with pytest.raises(UsageError, match="no store or table called other"):
            harness.scan(Store("other", int))
        with pytest.raises(UsageError, match="takes a str, bytes or a tuple, not int"):
            harness.scan(numbered, prefix=1)
        with pytest.raises(UsageError, match="the keys of counts are of type str"):
            harness.scan(counts, prefix=b"a")
        with pytest.raises(UsageError, match="the keys of numbered are of type int"):
            await pairs(harness.scan(numbered, prefix="1"))
        with pytest.raises(AsyncStreamsError, match=r"scan of counts cannot decode the row with the key b'\\xff'"):
            await pairs(harness.scan(counts))


async def test_commits_go_on_during_a_scan_and_no_key_comes_twice():
    topology, counts = counting()
    keys = [f"k{number:02}" for number in range(20)]
    async with Harness(topology) as harness:
        for key in keys:
            await harness.send("in", 1, key, wait=False)
        await harness.advance()
        found = []
        async for key, count in harness.scan(counts):
            found.append((key, count))
            await harness.send("in", 1, "k19")
            await harness.send("in", 1, "k00")
        assert [key for key, _ in found] == keys
        assert found[0][1] == 1 and found[-1][1] > 1


async def test_a_scan_that_outlives_its_worker_fails():
    topology, counts = counting()
    async with Harness(topology) as harness:
        for key, value in keyed(20):
            await harness.send("in", value, key)
        scan = harness.scan(counts)
        await anext(scan)
        await harness.restart()
        with pytest.raises(NotLocal, match="stopping"):
            await pairs(scan)


async def test_only_committed_rows_are_given(rig):
    topology, counts = counting()
    rig.cluster.create_topic("in", 1)
    app = rig.launch(topology, commit_interval=3600).app
    await until(lambda: app.status().ready)
    rig.send("in", keyed(1))
    await until(lambda: app.status().finished == 1)
    rig.send("in", keyed(1))
    await until(lambda: app.status().finished == 2)
    assert await pairs(app.scan(counts)) in ([], [("k0", 1)])


async def test_a_page_is_bounded_in_bytes(monkeypatch):
    monkeypatch.setattr(scanning, "PAGE_BYTES", 2500)
    sizes = []
    monkeypatch.setattr(
        scanning, "Page", lambda rows, resume, page=scanning.Page: sizes.append(len(rows)) or page(rows, resume)
    )
    topology = Topology("large")
    table = topology.table("rows", value=str)
    rows = [(f"k{number:02}", "x" * (5000 if number == 5 else 1000)) for number in range(12)]
    async with Harness(topology) as harness:
        for key, value in rows:
            await harness.send("rows", value, key)
        assert await pairs(harness.scan(table)) == rows
    assert max(sizes) == 2

"""`ttl=` and `history=`, and lookups in derived tables behind a repartition."""

import asyncio
from random import Random

import pytest

from asyncstreams import AsyncStreamsError, RecordError, Topology
from asyncstreams.testing import Harness


def written(harness, topic):
    return [(record.key, record.value) for record in harness.read(topic)]


def looked_up(harness):
    return [pair[1] for _, pair in written(harness, "out")]


def rates(**options):
    topology = Topology("t")
    table = topology.table("rates", value=int, **options)
    topology.source("orders", value=int).left_join(table).sink("out")
    return topology, table


@pytest.mark.parametrize("from_stream", [False, True])
async def test_a_row_that_expires_is_deleted_from_all_that_follows(from_stream):
    topology = Topology("t")
    if from_stream:
        online = topology.source("in", value=int | None).to_table(name="online", ttl=10)
    else:
        online = topology.table("in", value=int, ttl=10)
    online.changes().records().map(lambda record: (record.value, record.timestamp_ms, record.id)).sink("out")
    counts = online.group_by(lambda _: "all", name="all", key=str).count(name="counts")
    async with Harness(topology) as harness:
        for key, value, second in [("a", 1, 1), ("b", 2, 2), ("a", 3, 5), ("c", None, 12)]:
            await harness.send("in", value, key, timestamp=1000 * second)
        assert (await harness.get(online, "a"), await harness.get(online, "b")) == (3, None)
        assert await harness.get(counts, "all") == 1
        await harness.restart(crash=True)
        await harness.send("in", None, "b", timestamp=20_000)
        assert await harness.get(counts, "all") is None
        changes = written(harness, "out")
        assert [(key, *rest[:2]) for key, rest in changes[3:]] == [("b", None, 12_000), ("a", None, 15_000)]
        assert len({rest[2] for _, rest in changes}) == 5


async def test_an_expiry_is_never_skipped_where_a_table_depends_on_it():
    topology = Topology("t")
    online = topology.table("in", value=int, ttl=10)
    online.changes().map(abs, on_error="skip")
    online.filter(bool, name="active")
    async with Harness(topology) as harness:
        await harness.send("in", 1, "a", timestamp=1000)
        with pytest.raises(RecordError, match="would stay wrong without it"):
            await harness.send("in", 1, "b", timestamp=50_000)


@pytest.mark.parametrize("ttl", [None, 0.008])
@pytest.mark.parametrize("seed", range(3))
async def test_a_join_sees_the_row_as_it_was_at_the_time_of_its_record(seed, ttl):
    random, updates, expected = Random(seed), {}, []
    topology, table = rates(history=0.02, ttl=ttl)
    table.changes().sink("changes")
    async with Harness(topology) as harness:
        for now in range(100, 220, 3):
            time = now - random.randrange(20)
            if random.random() < 0.5:
                updates[time] = random.choice((None, now, now))
                await harness.send("rates", updates[time], "eur", timestamp=time)
            else:
                since = max((each for each in updates if each <= time), default=None)
                expected.append(None if since is None or (ttl and time >= since + 8) else updates[since])
                await harness.send("orders", 0, "eur", timestamp=time)
        assert looked_up(harness) == expected
        assert any(expected)
        if not ttl:
            assert await harness.get(table, "eur") == updates[max(updates)] == written(harness, "changes")[-1][1]


async def test_history_is_let_go_and_an_older_record_gets_no_later_row():
    topology, _ = rates(history=10)
    async with Harness(topology) as harness:
        for second in (1, 2, 3):
            await harness.send("rates", second, "eur", timestamp=1000 * second)
        for time in (1500, 12_000, 1500, 2500, 99_000, 2500, 3000):
            await harness.send("orders", 0, "eur", timestamp=time)
        assert looked_up(harness) == [1, 3, None, 2, 3, None, 3]


async def test_a_deploy_can_add_history_and_drop_it_but_not_a_ttl(deploy):
    async with deploy(rates()[0]) as harness:
        await harness.send("rates", 1, "eur", timestamp=1000)
    async with deploy(rates(history=60)[0]) as harness:
        await harness.send("orders", 0, "eur", timestamp=2000)
        await harness.send("rates", 2, "eur", timestamp=5000)
        await harness.send("orders", 0, "eur", timestamp=4000)
    async with deploy(rates()[0]) as harness:
        await harness.send("orders", 0, "eur", timestamp=4000)
        assert looked_up(harness) == [1, 1, 2]
    with pytest.raises(AsyncStreamsError, match="needs a table with a ttl"):
        async with deploy(rates(ttl=5)[0]):
            pass


@pytest.mark.parametrize(("ttl", "expected"), [(None, [None, 10, 10, 20, None]), (1.5, [None, 10, None, 20, None])])
async def test_a_backfill_behind_key_by_sees_a_derived_table_as_it_was(ttl, expected):
    async def slow(currency: str) -> str:
        await asyncio.sleep(5)
        return currency

    topology = Topology("t")
    changes = topology.table("rates", value=int).changes()
    tenfold = changes.map(lambda rate: rate and 10 * rate).to_table(name="tenfold", value=int, ttl=ttl)
    topology.source("orders", value=str).key_by(slow, name="by-currency").left_join(tenfold).sink("out")
    tenfold.changes().sink("changes")
    async with Harness(topology) as harness:
        for value, time in [(1, 2000), (2, 5000), (None, 6000)]:
            await harness.send("rates", value, "eur", timestamp=time, wait=False)
        for time in (1000, 3000, 4000, 5500, 7000):
            await harness.send("orders", "eur", "o", timestamp=time, wait=False)
        await harness.advance(40)
        assert looked_up(harness) == expected
        assert await harness.get(tenfold, "eur") is None


@pytest.mark.parametrize("rekeyed", [False, True])
async def test_an_expiry_is_not_skipped_on_its_way_through_a_stream_to_another_table(rekeyed):
    def negate(value: int | None) -> int:
        return -value

    topology = Topology("t")
    stream = topology.table("in", value=int, ttl=5).changes().map(negate, on_error="skip")
    (stream.key_by(str, name="text", key=str) if rekeyed else stream).to_table(name="negated")
    async with Harness(topology) as harness:
        await harness.send("in", 1, "a", timestamp=1_700_000_000_000)
        with pytest.raises(RecordError, match="would stay wrong without it"):
            await harness.send("in", 1, "b", timestamp=1_700_000_009_000)

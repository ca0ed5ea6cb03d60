"""`MapStore`: its entries, its limits, and what a large one costs."""

import asyncio
from collections import defaultdict
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal

import pytest
from msgspec import Struct

from asyncstreams import AsyncStreamsError, MapStore, Reject, Retry, Session, Store, Topology, UsageError
from asyncstreams._state import large_keys
from asyncstreams._state.sqlite import SqliteStore
from asyncstreams.testing import Harness
from tests.event_time.sending import send, values
from tests.event_time.trial import Trial, assert_serial, results, seeds, stored_rows

counts = MapStore("counts", int, int)


class Point(Struct, frozen=True):
    x: float


def using(store, handler, **settings):
    """`handler` takes the entries and the value, and returns what to emit."""

    def call(record, ctx):
        if (result := handler(ctx.state(store), record.value)) is not None:
            ctx.emit(result)

    topology = Topology("app", **settings)
    topology.source("in", value=int).process(call, [store]).sink("out")
    return topology


def grow(entries, count):
    for number in range(len(entries), len(entries) + count):
        entries.set(number, number)
    return len(entries)


@pytest.fixture
def loads(monkeypatch):
    """How many rows each read of the disk has given."""
    found = []

    def load(self, keys, load=SqliteStore.load):
        found.append(len(rows := load(self, keys)))
        return rows

    monkeypatch.setattr(SqliteStore, "load", load)
    return found


@seeds(5)
@pytest.mark.parametrize("repartitions", [0, 1])
@pytest.mark.parametrize("ttl", [None, 9])
async def test_a_map_is_a_dict_in_a_serial_run(ttl, repartitions, seed, monkeypatch):
    def change(value, set_entry, delete):
        set_entry(value % 7, value)
        delete(value * 3 % 7)
        if value % 2:
            set_entry(value % 5, -value)

    async def handle(record, ctx):
        entries = ctx.state(store)
        before = entries.get(record.value % 5, 0)
        change(record.value, entries.set, entries.delete)
        await asyncio.sleep(0)
        if record.value % 4 == 1 and ctx.attempt == 1:
            entries.set(99, 99)
            raise OSError("once")
        ctx.emit([before, len(ctx.state(store)), [list(pair) for pair in entries.items()]])
        if record.value % 6 == 5:
            ctx.emit([])

    def refuse_empty(report):
        if not report:
            raise Reject("after the write")

    monkeypatch.setattr(large_keys, "LARGE", 1000)
    monkeypatch.setattr(large_keys, "LEAST_ALLOWANCE", 5000)
    trial, store = Trial("maps", ttl, repartitions, seed), MapStore("entries", int, int, ttl and ttl / 1000)
    events = trial.events(["left"], disorder=30)
    stream = trial.rekeyed(trial.source("left"), "by", lambda at: events[at].key, repartitions)
    reports = stream.process(handle, [store], retry=Retry(2, delay=0))
    reports.for_each(refuse_empty, on_error="skip").sink("out")
    harness = await trial.run(events)

    held, expected = defaultdict(dict), defaultdict(list)
    for event in trial.stamped(events, "left"):
        live = {key: entry for key, entry in held[event.key].items() if not ttl or entry[1] + ttl > event.stamp}
        before = live.get(event.value % 5, [0])[0]
        change(event.value, lambda k, v: live.update({k: (v, event.stamp)}), lambda k: live.pop(k, 0))  # noqa: B023
        if event.value % 6 != 5:
            held[event.key] = live
            expected[event.key].append([before, len(live), [[key, live[key][0]] for key in sorted(live)]])
    assert_serial(expected, results(harness, "out", list, lambda record: record.value))
    assert stored_rows(harness) == (0 if ttl else sum(map(len, held.values())))


async def test_get_gives_a_dict_of_what_has_not_expired():
    store = MapStore("recent", int, str, ttl=10)
    async with Harness(using(store, lambda entries, n: entries.set(n, f"at {n}")), start=10**6) as harness:
        await send(harness, "in", ("a", 1), ("a", 5), ("b", 11))
        await harness.restart(crash=True)
        assert await harness.get(store, "a") == {5: "at 5"}
        assert await harness.get(store, "nobody") == {}


async def test_a_timer_and_a_thread_use_the_map_beside_a_store():
    last = Store("last", int)

    def note(record, ctx):
        ctx.state(counts).set(record.value, 1)
        ctx.state(last).set(record.value)
        ctx.schedule("report", after=60)

    def report(timer, ctx):
        entries = ctx.state(counts)
        ctx.emit([ctx.state(last).get(), *dict(entries.items())])
        for key, _ in entries.items():
            entries.delete(key)

    topology = Topology("app")
    topology.source("in", value=int).process(note, [counts, last], report, name="note", run_in="thread").sink("out")
    async with Harness(topology, start=10**6) as harness:
        await send(harness, "in", ("a", 2), ("a", 1))
        await harness.end()
        assert values(harness, "out") == [[1, 1, 2]]
        assert await harness.get(counts, "a") == {}


@pytest.mark.parametrize(
    ("kind", "one", "other"),
    [
        (Decimal, Decimal("2.50"), Decimal("2.5")),
        (float, 2, 2.0),
        (datetime, datetime(2026, 1, 1, 1, tzinfo=timezone(timedelta(hours=1))), datetime(2026, 1, 1, tzinfo=UTC)),
        (frozenset[int], frozenset([0, 8]), frozenset([8, 0])),
        (Point, Point(1), Point(1.0)),
        (str, "", ""),
        (bytes, b"\0\xff", b"\0\xff"),
    ],
)
async def test_equal_keys_are_one_entry(kind, one, other):
    store = MapStore("keys", kind, int)
    async with Harness(using(store, lambda entries, n: entries.set([one, other][n], n))) as harness:
        await harness.send("in", 0, "a")
        await harness.restart()
        await harness.send("in", 1, "a")
        assert await harness.get(store, "a") == {one: 1}


@pytest.mark.parametrize(
    ("kind", "key", "value", "complaint"),
    [
        (int, "1", 1, "keys of bad are of type int"),
        (int, None, 1, "keys of bad are of type int"),
        (list[int], [1], 1, "must be hashable"),
        (str, "x" * 1025, 1, "at most 1024 bytes"),
        (str, "x", None, "Got None"),
        (str, "x", "1", "does not fit"),
    ],
    ids=range(6),
)
async def test_an_entry_that_cannot_be_stored_fails_its_record(kind, key, value, complaint):
    store = MapStore("bad", kind, int)
    async with Harness(using(store, lambda entries, _: entries.set(key, value), dead_letter="dead")) as harness:
        await harness.send("in", 0, "a")
        assert complaint in harness.dead_letters[0].error
        assert await harness.get(store, "a") == {}


async def test_a_write_to_a_large_map_logs_one_entry_and_reads_none(loads):
    topology = Topology("app", cache_bytes=10_000)
    source = topology.source("in", value=int)
    source.process(lambda record, ctx: ctx.emit(grow(ctx.state(counts), record.value)), [counts]).sink("out")
    source.window(Session(60)).count(name="visits")  # It keeps the key's other rows in order.
    async with Harness(topology) as harness:
        await harness.send("in", 2000, "a")
        await harness.restart(crash=True)
        for key in "ababa":
            await harness.send("in", 1, key)
        assert values(harness, "out") == [2000, 2001, 1, 2002, 2, 2003]
        assert len(harness.read("app.counts.changelog", bytes, key=bytes)) == 2005
    assert [count for count in loads if count > 10] == [2001]


async def test_writes_to_many_large_maps_share_a_commit(monkeypatch):
    keys = [str(number) for number in range(40)]
    async with Harness(using(counts, grow, cache_bytes=1 << 20), partitions=1) as harness:
        for key in keys:
            await harness.send("in", 700, key)
        write, saved = SqliteStore.write, []
        monkeypatch.setattr(SqliteStore, "write", lambda *given: saved.append(len(given[1])) or write(*given))
        for key in keys:
            await harness.send("in", 1, key, wait=False)
        await harness.advance()
        assert values(harness, "out")[len(keys) :] == [701] * len(keys)
    assert max(saved) > len(keys) / 2


async def test_a_stuck_record_of_a_large_map_holds_up_no_other_key():
    async def handle(record, ctx):
        await asyncio.sleep(0 if record.value else 3600)
        ctx.emit(grow(ctx.state(counts), record.value))

    topology = Topology("app", cache_bytes=10_000)
    topology.source("in", value=int).process(handle, [counts]).sink("out")
    async with Harness(topology) as harness:
        for key, count in (("a", 6000), ("a", 0), ("b", 1)):
            await harness.send("in", count, key)
        assert values(harness, "out") == [6000, 1]


async def test_large_maps_share_one_allowance_and_none_outgrows_it(monkeypatch, loads):
    def shrink_or_grow(entries, count):
        return grow(entries, count) if count > 0 else entries.delete(0)

    monkeypatch.setattr(large_keys, "LEAST_ALLOWANCE", 500_000)
    topology = using(counts, shrink_or_grow, cache_bytes=10_000, dead_letter="dead")
    async with Harness(topology, partitions=3) as harness:
        for key in "abcde":
            await harness.send("in", 1000, key)
        caches = [driver.task.cache for driver in harness._launch.worker.membership.drivers()]
        assert 400_000 < sum(cache.size for cache in caches) <= 510_000
        for count in (2000, 1, -1):
            await harness.send("in", count, "a")
        [letter] = harness.dead_letters
        assert "1,000 entries in counts" in letter.error
        assert "500,000 bytes" in letter.error
        assert max(loads) == 1000
        assert list(await harness.get(counts, "a")) == sorted(range(1, 1001), key=str)


async def test_a_deploy_cannot_turn_a_store_into_a_map(deploy):
    async with deploy(using(Store("counts", int), lambda value, n: value.set(n))) as harness:
        await harness.send("in", 1, "a")
    with pytest.raises(AsyncStreamsError, match=r"holds a store .* needs a map store"):
        async with deploy(using(counts, grow)):
            pass


def test_a_step_in_another_process_cannot_have_a_map():
    with pytest.raises(UsageError, match=r"copy all of MapStore\('counts'\)"):
        Topology("app").source("in").process(grow, [counts], run_in="process")

"""Where event time comes from, and what moves it: timestamps, watermarks and idleness."""

import asyncio
from datetime import UTC, datetime
from random import Random

import pytest

from asyncstreams import RecordError, Topology, Tumbling
from asyncstreams.testing import Harness
from tests.event_time.sending import send, values, windows

YEAR_9999 = 253_402_214_400_000


def count_per_ten_seconds(stream):
    tens = stream.window(Tumbling(10))
    tens.count(name="n").final().sink("final")
    tens.late().sink("late")


def rekeyed(stream, times, key_of=lambda _: "all"):
    for number in range(times):
        stream = stream.key_by(key_of, name=f"by{number}", key=str)
    return stream


def alert_after(stream, seconds):
    def wait(record, ctx):
        ctx.schedule("unpaid", after=seconds)

    stream.process(wait, on_timer=lambda timer, ctx: ctx.emit(timer.name), name="wait").sink("alerts")


async def test_a_late_record_reopens_nothing_and_a_wild_timestamp_closes_nothing(caplog):
    topology = Topology("t", dead_letter="dead")
    count_per_ten_seconds(topology.source("in", value=int, timestamp=lambda value: value))
    async with Harness(topology) as harness:
        for time in (1000, 100_000, 2000, -1, YEAR_9999, 101_000):
            await harness.send("in", time, "a")
        assert windows(harness, "final") == [("a", 0, 10, 1)]
        assert values(harness, "late") == [2000]
        assert "late record, 98 s behind event time" in caplog.text
        before, ahead = harness.dead_letters
        assert "before 1970" in before.error
        assert "ahead of the clock" in ahead.error
        await harness.send("in", 110_000, "a")
        assert windows(harness, "final")[1:] == [("a", 100, 110, 2)]


async def test_a_timestamp_may_be_a_datetime_and_becomes_that_of_the_output():
    topology = Topology("t")
    topology.source("in", value=datetime, timestamp=lambda value: value).sink("out")
    async with Harness(topology) as harness:
        await harness.send("in", then := datetime(2020, 2, 29, 12, 0, 0, 5000, UTC), "a")
        assert [record.timestamp for record in harness.read("out", datetime)] == [then]


@pytest.mark.parametrize(
    ("timestamp", "message"),
    [
        (lambda _: datetime(2020, 1, 1), "no time zone"),
        (lambda _: "noon", "datetime or epoch milliseconds"),
        (lambda _: None, "datetime or epoch milliseconds"),
        (lambda _: float("nan"), "(NaN|nan)"),
        (lambda value: value["at"], "KeyError"),
    ],
)
async def test_a_timestamp_that_cannot_be_had_is_a_record_error(timestamp, message):
    topology = Topology("t")
    count_per_ten_seconds(topology.source("in", timestamp=timestamp))
    async with Harness(topology) as harness:
        with pytest.raises(RecordError, match=f"topic in, partition 0, offset 0.*{message}"):
            await harness.send("in", {}, "a")


@pytest.mark.parametrize("repartitions", [0, 1, 2])
@pytest.mark.parametrize("crash", [False, True])
async def test_a_slow_record_is_on_time_however_far_the_others_run(crash, repartitions):
    async def dawdle(seconds):
        await asyncio.sleep(60 if seconds == 1 else 0)

    topology = Topology("t")
    source = topology.source("in", value=int).for_each(dawdle)
    count_per_ten_seconds(rekeyed(source, repartitions, lambda seconds: "slow" if seconds == 1 else "fast"))
    async with Harness(topology) as harness:
        await send(harness, "in", ("slow", 1), *(("fast", 3600 * hours) for hours in (1, 2, 3)))
        assert len(windows(harness, "final")) == (0 if repartitions else 2)
        if crash:
            await harness.restart(crash=True)
        await harness.advance(61)
        assert sorted(windows(harness, "final")) == [
            ("fast", 3600, 3610, 1),
            ("fast", 7200, 7210, 1),
            ("slow", 0, 10, 1),
        ]
        assert values(harness, "late") == []


async def test_a_late_record_is_still_late_after_a_crash():
    topology = Topology("t")
    count_per_ten_seconds(topology.source("in", value=int))
    async with Harness(topology) as harness:
        await send(harness, "in", ("a", 1), ("a", 100))
        await harness.restart(crash=True)
        await send(harness, "in", ("a", 2))
        assert (windows(harness, "final"), values(harness, "late")) == ([("a", 0, 10, 1)], [2])


@pytest.mark.parametrize("repartitions", [1, 2])
async def test_a_week_of_backfill_behind_heavy_tailed_handlers_has_nothing_late(repartitions):
    random = Random(1)

    async def dawdle(_):
        await asyncio.sleep(min(30, 0.01 * random.paretovariate(0.7)))

    topology = Topology("t", buffer_records=200)
    source = topology.source("in", value=int).for_each(dawdle)
    hours = rekeyed(source, repartitions, lambda seconds: f"shop{seconds % 7}").window(Tumbling(3600))
    hours.count(name="n").changes().sink("counts")
    hours.late().sink("late")
    times = range(0, 7 * 86400, 1201)
    async with Harness(topology, partitions=3) as harness:
        await send(harness, "in", *((f"user{random.randrange(200)}", time) for time in times), wait=False)
        await harness.advance(300)
        assert (len(windows(harness, "counts")), values(harness, "late")) == (len(times), [])


@pytest.mark.parametrize("repartitions", [0, 1, 2])
async def test_with_idle_the_timer_of_the_last_order_fires(repartitions):
    topology = Topology("t")
    alert_after(rekeyed(topology.source("orders", value=int, idle=10), repartitions), 900)
    async with Harness(topology, partitions=3) as harness:  # Two of them stay empty.
        await send(harness, "orders", ("a", 5))
        await harness.advance(909)
        assert values(harness, "alerts", str) == []
        await harness.advance(2)
        assert [(each.value, each.timestamp_ms) for each in harness.read("alerts", str)] == [("unpaid", 905_000)]


async def test_without_idle_event_time_waits_for_records():
    topology = Topology("t")
    alert_after(topology.source("orders"), 900)
    async with Harness(topology) as harness:
        await send(harness, "orders", ("a", 5))
        await harness.advance(86400)
        assert values(harness, "alerts", str) == []
        await send(harness, "orders", ("b", 905))
        assert values(harness, "alerts", str) == ["unpaid"]


async def test_a_restart_does_not_set_idle_time_back():
    topology = Topology("t")
    alert_after(topology.source("orders", idle=10), 900)
    async with Harness(topology) as harness:
        await send(harness, "orders", ("a", 5))
        await harness.advance(610)
        await harness.restart(crash=True)
        await harness.advance(311)
        assert values(harness, "alerts", str) == ["unpaid"]


async def test_a_source_that_keeps_getting_records_is_not_idle():
    topology = Topology("t")
    count_per_ten_seconds(topology.source("in", value=int, idle=10))
    async with Harness(topology) as harness:
        for _ in range(5):
            await send(harness, "in", ("a", 9))
            await harness.advance(9)
        assert windows(harness, "final") == []
        await harness.advance(3)
        assert windows(harness, "final") == [("a", 0, 10, 5)]


async def test_a_source_with_a_backlog_is_not_idle():
    async def dawdle(_):
        await asyncio.sleep(100)

    topology = Topology("t", buffer_records=1)
    count_per_ten_seconds(topology.source("in", value=int, idle=1).for_each(dawdle))
    async with Harness(topology) as harness:
        await send(harness, "in", *[("a", 1)] * 4, wait=False)
        await harness.advance(450)
        assert (windows(harness, "final"), values(harness, "late")) == ([("a", 0, 10, 4)], [])


@pytest.mark.parametrize("repartitions", [1, 2])
async def test_empty_partitions_hold_nothing_back(repartitions):
    topology = Topology("t")
    count_per_ten_seconds(rekeyed(topology.source("in", value=int), repartitions))
    async with Harness(topology, partitions=4) as harness:
        await send(harness, "in", ("a", 1), ("a", 10))
        assert windows(harness, "final") == [("all", 0, 10, 1)]


@pytest.mark.parametrize("other_is_rekeyed", [False, True])
async def test_time_passes_a_stage_that_only_merges(other_is_rekeyed):
    topology = Topology("t")
    first = topology.source("a", value=int).key_by(str, name="first", key=str)
    second = topology.source("b", value=int)
    second = second.key_by(str, name="second", key=str) if other_is_rekeyed else second
    count_per_ten_seconds(rekeyed(first.merge(second), 1))
    async with Harness(topology, partitions=2) as harness:
        await send(harness, "a", ("x", 1))
        await send(harness, "b", ("x", 2), ("x", 10))
        assert windows(harness, "final") == [("all", 0, 10, 2)]


async def test_a_partition_with_an_open_window_holds_back_the_windows_that_it_feeds():
    def total(window) -> int:
        return window.value

    topology = Topology("t")
    counts = topology.source("in").window(Tumbling(10)).count(name="each").final().map(total)
    count_per_ten_seconds(rekeyed(counts, 1))
    async with Harness(topology, partitions=2) as harness:
        for partition, seconds in [(0, 1), (1, 2), (0, 11), (1, 12)]:
            await harness.send("in", 0, f"k{partition}", timestamp=1000 * seconds, partition=partition)
        assert (windows(harness, "final"), values(harness, "late")) == ([("all", 0, 10, 2)], [])


@pytest.mark.parametrize("repartitions", [0, 1])
async def test_a_replayed_letter_counts_while_its_window_is_open_and_else_stays_a_letter(repartitions):
    broken = {1, 11}

    def check(seconds):
        if seconds in broken:
            raise ValueError("not yet")

    topology = Topology("t", dead_letter="dead")
    count_per_ten_seconds(rekeyed(topology.source("in", value=int).for_each(check), repartitions, lambda _: "a"))
    async with Harness(topology) as harness:
        await send(harness, "in", ("a", 1), ("a", 2), ("a", 11), ("a", 12))
        broken.clear()
        assert await harness.replay() == 2
        await send(harness, "in", ("a", 20))
        assert windows(harness, "final") == [("a", 0, 10, 1), ("a", 10, 20, 2)]
        assert values(harness, "late") == []
        first, _, again = harness.dead_letters
        assert (again.record.value, again.id, again.step) == (b"1", first.id, "n")
        assert "has closed" in again.error

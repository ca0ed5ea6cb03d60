"""Ordinary programs at the edges of event time: each gets the right result, or is told why it does not."""

from itertools import product

import pytest

from asyncstreams import Session, Sliding, Topology, Tumbling
from asyncstreams.testing import Harness
from tests.event_time.sending import send, values, windows

NOON = 1_767_268_800_000
DAY = 86_400_000


def misses(harness):
    return sum(step.missed for step in harness.status().steps)


@pytest.mark.parametrize("shape", [Tumbling(10), Session(3)], ids=["tumbling", "session"])
@pytest.mark.parametrize(("left", "right"), list(product(["none", "before", "after"], repeat=2)))
async def test_final_windows_of_the_same_time_pair_up_wherever_key_by_is(shape, left, right):
    topology = Topology("t")

    def side(topic, rekeyed):
        stream = topology.source(topic)
        if rekeyed == "before":
            stream = stream.key_by(lambda value: value, name=f"by-{topic}", key=str)
        closed = stream.window(shape).count(name=f"{topic}-count").final()
        return closed.key_by(lambda _: "k", name=f"by-{topic}", key=str) if rekeyed == "after" else closed

    pairs = side("left", left).outer_join(side("right", right), within=0, name="pairs")
    pairs.map(lambda pair: [window and window.value for window in pair]).sink("out")
    async with Harness(topology, start=0) as harness:
        for second, topic in product((1, 2, 10), ("left", "right")):
            await harness.send(topic, "k", key="k", timestamp=1000 * second, wait=False)
        await harness.advance()
        assert values(harness, "out") == [[2, 2]]


@pytest.mark.parametrize("shape", [Session(5), Sliding(5)], ids=["session", "sliding"])
async def test_a_window_that_includes_its_end_is_counted_in_the_minute_of_its_last_record(shape):
    topology = Topology("t")
    closed = topology.source("in").window(shape).count(name="first").final()
    closed.window(Tumbling(60)).count(name="minutes").final().sink("out")
    async with Harness(topology, start=0) as harness:
        await send(harness, "in", ("a", 60), ("clock", 500))
        assert windows(harness, "out") == [("a", 60, 120, 1)]


@pytest.mark.parametrize("door", ["function", "record"])
@pytest.mark.parametrize(("first", "warnings"), [(NOON // 1000, 1), (NOON, 0), (0, 0)], ids=["s", "ms", "zero"])
async def test_epoch_seconds_are_warned_of_once(door, first, warnings, caplog):
    topology = Topology("t")
    readings = topology.source("in", value=int, timestamp=(lambda at: at) if door == "function" else None)
    readings.window(Tumbling(60)).count(name="n")
    async with Harness(topology, start=NOON) as harness:
        for at in range(first, first + 3):
            await harness.send("in", at, key="meter", timestamp=at if door == "record" else None)
            await harness.advance(60)
    assert caplog.text.count("looks like epoch seconds") == warnings


@pytest.mark.parametrize(("at", "warnings"), [(NOON // 1000 + 60, 1), (NOON + 60_000, 0)], ids=["s", "ms"])
async def test_a_timer_in_epoch_seconds_is_warned_of_once(at, warnings, caplog):
    topology = Topology("t")
    topology.source("in").process(lambda _, ctx: ctx.schedule("t", at=at), on_timer=lambda *_: None, name="remind")
    async with Harness(topology, start=NOON) as harness:
        for key in ("ada", "bo"):
            await harness.send("in", {}, key=key)
    assert caplog.text.count("looks like epoch seconds") == warnings


async def copy_to_sink(config, ages, **settings):
    topology = Topology("t", **settings)
    topology.source("in", value=int, timestamp=lambda at: at).sink("out")
    harness = Harness(topology, start=NOON)
    harness._cluster.create_topic("out", 1, config)
    async with harness:
        for age in ages:
            await harness.send("in", NOON - age, key="k")
    return harness


@pytest.mark.parametrize(
    ("config", "warnings"),
    [
        ({}, 1),
        ({"cleanup.policy": "compact,delete"}, 1),
        ({"cleanup.policy": "compact"}, 0),
        ({"retention.ms": "-1"}, 0),
        ({"retention.ms": str(100 * DAY)}, 0),
        ({"message.timestamp.type": "LogAppendTime"}, 0),
    ],
    ids=str,
)
async def test_outputs_older_than_their_sinks_retention_are_warned_of_once(config, warnings, caplog):
    harness = await copy_to_sink(config, [0, DAY, 90 * DAY, 91 * DAY])
    assert len(harness.read("out")) == 4
    assert caplog.text.count("Raise retention.ms") == warnings


@pytest.mark.parametrize(
    ("sides", "refused_by"),
    [
        ({}, ["difference", "difference"]),
        ({"before": 2**63 - 1, "after": 2**63 - 1}, ["difference", "difference"]),
        ({"before": DAY, "after": 2**63 - 1}, ["difference"]),
        ({"before": 60_000, "after": DAY}, ["before"]),
    ],
    ids=["before 3.6", "3.6", "own limit behind", "own limits"],
)
async def test_a_time_that_the_sink_would_refuse_is_that_records_error(sides, refused_by):
    config = {f"message.timestamp.{side}.max.ms": str(most) for side, most in ({"difference": 60_000} | sides).items()}
    harness = await copy_to_sink(config, [0, 600_000, -600_000, 1000], dead_letter="dead")
    assert [
        letter.error.partition("message.timestamp.")[2].split(".")[0] for letter in harness.dead_letters
    ] == refused_by
    assert len(harness.read("out")) == 4 - len(refused_by)


async def backfill(customers, *, rekeyed=False, **table):
    """Joins yesterday's orders to customers, each given with the age of its row."""
    topology = Topology("t")
    orders = topology.source("orders", value=str)
    if rekeyed:
        orders = orders.key_by(lambda name: name, name="by-customer", key=str)
    orders.join(topology.table("customers", value=str, **table)).sink("out")
    async with Harness(topology, start=NOON) as harness:
        for name, age in customers.items():
            await harness.send("customers", name.title(), key=name, timestamp=NOON - age, wait=False)
        for name in ("ada", "bo", "ada"):
            await harness.send("orders", name, key=name, timestamp=NOON - DAY, wait=False)
        await harness.advance()
        return len(harness.read("out")), misses(harness)


@pytest.mark.parametrize("rekeyed", [False, True])
@pytest.mark.parametrize(
    ("customers", "found", "warnings"),
    [
        ({"ada": 1000, "bo": 1000}, 0, 1),
        ({"bo": 2 * DAY, "ada": 1000}, 1, 1),
        ({"bo": 2 * DAY, "cy": 1000}, 1, 0),
        ({"ada": 2 * DAY, "bo": 2 * DAY}, 3, 0),
    ],
    ids=["all later", "one later", "one absent", "all earlier"],
)
async def test_records_older_than_their_rows_are_counted_and_warned_of(customers, found, warnings, rekeyed, caplog):
    assert await backfill(customers, rekeyed=rekeyed) == (found, 3 - found)
    assert caplog.text.count("older than the rows of customers") == warnings


async def test_the_warnings_advice_makes_the_older_records_match():
    assert await backfill({"ada": 1000, "bo": 1000}, timestamp=lambda _: 0) == (3, 0)


async def test_a_row_that_is_written_after_a_miss_is_not_warned_of(caplog):
    topology = Topology("t")
    topology.source("orders").join(topology.table("customers")).sink("out")
    async with Harness(topology) as harness:
        await harness.send("orders", {}, key="ada")
        await harness.advance(1)
        await harness.send("customers", {}, key="ada")
        assert misses(harness) == 1
    assert "older than the rows" not in caplog.text


@pytest.mark.parametrize("other", ["table", "global_table", "aggregate", "stream"])
async def test_every_kind_of_join_counts_its_misses(other):
    topology = Topology("t")
    orders = topology.source("orders", value=int)
    if other == "stream":
        orders.left_join(topology.source("known", value=int), within=5, name="pairs")
    elif other == "aggregate":
        orders.left_join(topology.source("known", value=int).count(name="n"))
    else:
        orders.left_join(getattr(topology, other)("known", value=int))
    async with Harness(topology, start=0) as harness:
        await send(harness, "known", ("ada", 1))
        await send(harness, "orders", ("ada", 2), ("bo", 3), ("cy", 4))
        await send(harness, "known", ("clock", 100))
        assert misses(harness) == 2

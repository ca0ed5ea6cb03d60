"""Deploys over stored state. One that changes only `grace` keeps every open row, and reopens nothing."""

import asyncio
from contextlib import asynccontextmanager
from operator import add
from random import Random

import pytest

from asyncstreams import AsyncStreamsError, Hopping, Session, Sliding, Topology, Tumbling
from asyncstreams.testing import Harness
from tests.event_time.sending import send, values, windows

SHAPES = {
    "tumbling": lambda grace: Tumbling(10, grace),
    "hopping": lambda grace: Hopping(10, 5, grace),
    "sliding": lambda grace: Sliding(5, grace),
    "session": lambda grace: Session(5, grace),
}
every_shape = pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)


@pytest.fixture
def deploy(tmp_path):
    """Runs one topology after another on the same topics and local files."""
    cluster = Harness(Topology("app"))._cluster

    @asynccontextmanager
    async def run(topology):
        harness = Harness(topology, start=3_600_000, state_dir=tmp_path)
        harness._cluster = cluster
        async with harness:
            yield harness

    return run


def counting(shape):
    topology = Topology("app")
    windowed = topology.source("in", value=float).window(shape)
    windowed.count(name="n").final().sink("final")
    windowed.late().sink("late")
    return topology


def finals(harness, key="a", topic="final"):
    return [window[1:] for window in windows(harness, topic) if window[0] == key]


async def unbroken(topology, records):
    async with Harness(topology, start=3_600_000) as harness:
        await send(harness, "in", *records)
        return finals(harness)


@every_shape
async def test_a_longer_grace_keeps_stored_windows_open_for_longer(deploy, shape):
    before, after = [("a", 21), ("a", 22)], [("clock", 45), ("a", 23), ("clock", 200)]
    async with deploy(counting(shape(0))) as harness:
        await send(harness, "in", *before)
    async with deploy(counting(shape(30))) as harness:
        await send(harness, "in", *after)
        assert values(harness, "late") == []
        found = finals(harness)
    expected = await unbroken(counting(shape(30)), before + after)
    assert max(count for *_, count in found) == 3
    assert found == expected


@every_shape
async def test_a_shorter_grace_closes_stored_windows_at_once(deploy, shape):
    records = [("a", 21), ("a", 22), ("clock", 45)]
    async with deploy(counting(shape(30))) as harness:
        await send(harness, "in", *records)
        assert finals(harness) == []
    async with deploy(counting(shape(0))) as harness:
        found = finals(harness)
        await send(harness, "in", ("a", 23), ("clock", 200))
        assert (finals(harness), values(harness, "late")) == (found, [23])
    assert found == await unbroken(counting(shape(0)), records)


@every_shape
@pytest.mark.parametrize("graces", [(0, 60), (60, 0, 60), (0, 30, 60)], ids=str)
async def test_a_window_that_has_closed_stays_closed_under_a_longer_grace(deploy, shape, graces):
    records = [("a", 21), ("a", 22), ("clock", 45)]
    async with deploy(counting(shape(graces[0]))) as harness:
        await send(harness, "in", *records)
    for grace in graces[1:]:
        async with deploy(counting(shape(grace))) as harness:
            await send(harness, "in", ("clock", 46))
    async with deploy(counting(shape(60))) as harness:
        await harness.restart(crash=True)
        await send(harness, "in", ("a", 23), ("clock", 200))
        found = finals(harness)
        assert values(harness, "late") == [23]
    assert found == await unbroken(counting(shape(0)), records)


def minutes_of_tens(grace, repartitioned):
    topology = Topology("app")
    tens = topology.source("in", value=float).window(Tumbling(10, grace)).count(name="tens").final()
    if repartitioned:
        tens = tens.key_by(lambda window: "a", name="all", key=str)
    minutes = tens.window(Tumbling(60))
    minutes.aggregate(int, lambda total, window: total + window.value, name="minutes").final().sink("final")
    minutes.late().sink("late")
    return topology


@pytest.mark.parametrize("repartitioned", [False, True])
@pytest.mark.parametrize("graces", [(5, 40), (40, 5), (5, 40, 0), (40, 0, 20)], ids=str)
async def test_a_later_window_waits_for_the_new_grace_of_an_earlier_one(deploy, graces, repartitioned):
    async with deploy(minutes_of_tens(graces[0], repartitioned)) as harness:
        await send(harness, "in", ("a", 1), ("a", 45), ("a", 55), ("a", 62))
    for grace in graces[1:]:
        async with deploy(minutes_of_tens(grace, repartitioned)) as harness:
            await send(harness, "in", ("a", 70))
    async with deploy(minutes_of_tens(graces[-1], repartitioned)) as harness:
        await send(harness, "in", ("clock", 500))
        assert finals(harness) == [(0, 60, 3), (60, 120, len(graces))]
        assert values(harness, "late") == []


def slow_chain(shape, repartitioned):
    """Lists of record numbers, in windows of windows. Odd records are still in a call when a deploy comes."""

    async def call(number: int) -> list[int]:
        await asyncio.sleep(number % 2)
        return [number]

    topology = Topology("app")
    first = topology.source("in", value=int).map(call).window(shape)
    first.late().sink("late")
    closed = first.reduce(add, name="first").final()
    closed.sink("first")
    if repartitioned:
        closed = closed.key_by(lambda window: "all", name="all", key=str)
    second = closed.window(Tumbling(20))
    second.aggregate(list, lambda seen, window: seen + window.value, name="second", value=list[int]).final().sink(
        "final"
    )
    return topology


@pytest.mark.parametrize("seed", range(4))
async def test_each_record_is_in_one_final_window_or_late_through_any_changes_of_grace(deploy, seed):
    random, numbers = Random(seed), range(40)
    shape, repartitioned = SHAPES["session" if seed % 2 else "tumbling"], seed % 4 > 1
    for batch in range(0, len(numbers), 8):
        async with deploy(slow_chain(shape(random.choice([0, 5, 20, 50])), repartitioned)) as harness:
            for number in numbers[batch : batch + 8]:
                second = 50 + 3 * number - random.choice([0, 0, 10, 25, 45])
                await send(harness, "in", (random.choice("ab"), second, number), wait=False)
            await harness.advance(random.choice([0, 1.5, 10]))
    async with deploy(slow_chain(shape(random.choice([0, 50])), repartitioned)) as harness:
        await send(harness, "in", ("clock", 1000, 100))
        await harness.advance(60)
        spans = [window[:3] for window in windows(harness, "first")]
        counted = [numbers for *_, numbers in windows(harness, "final")] + values(harness, "late")
        closed = [window[:3] for window in windows(harness, "final")]
    assert sorted(number for each in counted for number in each) == list(numbers)
    assert (len(set(spans)), len(set(closed))) == (len(spans), len(closed))


async def test_a_timer_after_a_final_window_follows_its_grace(deploy):
    def reminding(grace):
        def note(window, ctx):
            ctx.emit(f"window {window.value.end.second}")
            if window.value.end.second == 10:
                ctx.schedule("check", after=15)

        topology = Topology("app")
        closed = topology.source("in").window(Tumbling(10, grace)).count(name="n").final()
        closed.process(note, on_timer=lambda timer, ctx: ctx.emit("timer"), name="note").sink("out")
        return topology

    async with deploy(reminding(0)) as harness:
        await send(harness, "in", ("a", 1), ("a", 11))
    async with deploy(reminding(30)) as harness:
        await send(harness, "in", ("a", 100))
        assert values(harness, "out", str) == ["window 10", "window 20", "timer"]


def joining(grace):
    topology = Topology("app")
    left, right = topology.source("left", value=int), topology.source("right", value=int)
    left.outer_join(right, within=5, grace=grace, name="pairs").sink("out")
    return topology


async def test_a_longer_grace_keeps_a_stored_record_waiting_for_its_partner(deploy):
    async with deploy(joining(0)) as harness:
        await send(harness, "left", ("a", 20))
    async with deploy(joining(30)) as harness:
        await send(harness, "left", ("clock", 50))
        await send(harness, "right", ("a", 22))
        assert values(harness, "out") == [[20, 22]]


async def test_a_shorter_grace_gives_a_stored_record_up_at_once(deploy):
    async with deploy(joining(60)) as harness:
        await send(harness, "right", ("a", 20), ("clock", 50))
        assert values(harness, "out") == []
    async with deploy(joining(0)) as harness:
        assert values(harness, "out") == [[None, 20]]


async def test_a_record_whose_join_had_closed_is_still_late_under_a_longer_grace(deploy):
    async with deploy(joining(0)) as harness:
        await send(harness, "left", ("clock", 50))
    async with deploy(joining(60)) as harness:
        await send(harness, "right", ("a", 22))
        assert values(harness, "out") == [[None, 22]]
        assert sum(step.late for step in harness.status().steps) == 1


async def test_any_other_change_of_a_window_is_still_refused(deploy):
    async with deploy(counting(Tumbling(10))):
        pass
    with pytest.raises(AsyncStreamsError, match="Give the step or store a new name"):
        async with deploy(counting(Tumbling(20, grace=5))):
            pass


async def test_a_return_to_a_stores_old_name_warns_once_of_the_gap(deploy, caplog):
    def counted_as(name):
        topology = Topology("app")
        topology.source("in").count(name=name).changes().sink("out")
        return topology

    for name in ("visits", "visits", "visits-2", "visits-2"):
        async with deploy(counted_as(name)) as harness:
            await harness.send("in", {}, key="ada")
    assert "stale" not in caplog.text
    for _ in range(2):
        async with deploy(counted_as("visits")):
            assert caplog.text.count("app.visits.changelog is stale") == 1

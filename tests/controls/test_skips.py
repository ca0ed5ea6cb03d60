"""`skip`."""

import pytest

from asyncstreams import Breaker, RecordError, Retry, Store, Topology, UsageError
from asyncstreams.testing import Harness
from tests.flow.rig import Spy, dead, one_step, outputs, send_all

FOR_EVER = 1e9


def failing(*values):
    return Spy(lambda value, call: OSError("down") if value in values else None)


def one_key(_):
    return "k"


WAITS = {
    "a call": lambda: one_step(Spy(seconds=lambda value: FOR_EVER * (value == 0)), name="call"),
    "a retry": lambda: one_step(failing(0), name="call", retry=Retry(None, delay=20)),
    "a breaker": lambda: one_step(failing(0), name="call", retry=Retry(None), breaker=Breaker(1, reset_after=30)),
    "parking": lambda: one_step(failing(0), name="call", retry=Retry(None, delay=86_400), source={"overflow": "park"}),
    "a batch": lambda: one_step(failing([0]), kind="map_batch", size=5, name="call", retry=Retry(None, delay=20)),
}


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize("wait", WAITS)
async def test_a_skip_takes_the_oldest_record_wherever_it_waits_and_no_other(wait, restart):
    async with Harness(WAITS[wait]()) as harness:
        await send_all(harness, range(4), key=one_key)
        await harness.advance(3)
        taken = await harness.control.skip(key="k", reason="bad address")
        assert (taken.topic, taken.partition, taken.offset) == ("in", 0, 0)
        if restart:
            await harness.restart(crash=True)
        await harness.advance(60)
        assert (dead(harness), outputs(harness)) == ([0], [1, 2, 3])
        assert harness.dead_letters[0].error == "Skipped: by a control: bad address"
        assert await harness.control.list() == []


async def test_each_skip_takes_one_more():
    topology = one_step(failing(0, 1, 2), retry=Retry(None, delay=86_400), source={"overflow": "park"})
    async with Harness(topology) as harness:
        await send_all(harness, range(4), key=one_key)
        assert [(await harness.control.skip(key="k")).offset for _ in range(2)] == [0, 1]
        await harness.advance(60)
        assert (dead(harness), outputs(harness)) == ([0, 1], [])


async def test_a_skip_does_not_lie_in_wait_for_a_later_record():
    async with Harness(one_step(Spy()), partitions=3) as harness:
        assert await harness.control.skip(key="k") is None
        await send_all(harness, range(9))
        assert await harness.control.skip(key="1") is None
        await harness.send("in", 9, key="1")
        assert (dead(harness), len(outputs(harness))) == ([], 10)
        assert await harness.control.list() == []


@pytest.mark.parametrize("poison", [1, b"not a number"])
async def test_a_skip_frees_an_app_that_stops_on_a_record_at_every_start(poison):
    async with Harness(one_step(spy := failing(1)), on_error="stop") as harness:
        await harness.send("in", 0, key="k")
        with pytest.raises(RecordError):
            await harness.send("in", poison, key="k")
        calls = len(spy.calls)
        assert (await harness.control.skip(key="k")).offset is None
        assert [control.kind for control in await harness.control.list()] == ["skip"]
        await harness.restart()
        assert len(spy.calls) == calls
        await harness.send("in", 2, key="k")
        assert ([letter.record.offset for letter in harness.dead_letters], outputs(harness)) == ([1], [0, 2])


async def test_a_skipped_record_has_no_effects_and_needs_no_dead_letter_topic():
    total = Store("total", int)
    hang = Spy(seconds=lambda value: FOR_EVER * (value == 5))

    async def add(record, ctx):
        ctx.state(total).set(ctx.state(total).get(0) + record.value)
        ctx.emit(ctx.state(total).get())

    topology = Topology("app")
    totals = topology.source("in", value=int).process(add, stores=[total])
    totals.sink("early")
    totals.map(hang).sink("out")
    async with Harness(topology) as harness:
        await send_all(harness, [5, 1], key=one_key)
        await harness.control.skip(key="k")
        assert (outputs(harness, "early"), await harness.get(total, "k"), hang.running) == ([1], 1, 0)


async def test_a_skip_works_under_a_pause_and_leaves_it_in_force():
    async with Harness(one_step(spy := Spy())) as harness:
        await harness.control.pause(key="k")
        await send_all(harness, range(3), key=one_key)
        await harness.control.skip(key="k")
        assert (dead(harness), spy.calls) == ([0], [])
        await harness.control.resume(key="k")
        assert outputs(harness) == [1, 2]


async def test_a_skipped_record_can_be_replayed_and_skipped_again():
    spy = Spy(seconds=lambda _: FOR_EVER if len(spy.calls) < 3 else 0)
    async with Harness(one_step(spy)) as harness:
        await harness.send("in", 7, key="k")
        for _ in range(2):
            await harness.control.skip(key="k")
            assert await harness.replay() == 1
        assert (dead(harness), outputs(harness)) == ([7, 7], [7])


@pytest.mark.parametrize(("where", "taken"), [({}, 2), ({"topic": "a"}, 1)])
async def test_a_key_that_is_in_two_topics_loses_one_record(where, taken):
    topology = Topology("app", dead_letter="dead")
    topology.source("a", "b", value=int).map(Spy(seconds=FOR_EVER)).sink("out")
    async with Harness(topology) as harness:
        await harness.send("b", 2, key="k")
        await harness.advance(1)
        await harness.send("a", 1, key="k")
        await harness.control.skip(key="k", **where)
        await harness.advance(60)
        assert dead(harness) == [taken]


async def test_skips_do_not_count_towards_the_failure_limit():
    async with Harness(one_step(Spy(seconds=FOR_EVER)), failure_limit=1) as harness:
        await send_all(harness, range(2))
        for key in "01":
            await harness.control.skip(key=key)
        assert dead(harness) == [0, 1]


async def test_a_change_between_two_tables_is_not_lost_to_a_skip():
    topology = Topology("app")
    cities = topology.table("people", value=str).group_by(str.lower, name="by-city", key=str)
    sizes = cities.count(name="sizes")
    async with Harness(topology) as harness:
        await harness.control.pause(key="rome")
        await harness.send("people", "Rome", key="ann")
        assert await harness.control.skip(key="rome") is None
        with pytest.raises(UsageError, match="would stay wrong"):
            await harness.control.skip(key="rome", topic="app.by-city.repartition")
        await harness.control.resume(key="rome")
        assert await harness.get(sizes, "rome") == 1


async def test_a_skip_reaches_a_record_behind_a_key_by():
    topology = Topology("app")
    rekeyed = topology.source("in", value=int).key_by(lambda n: n % 2, key=int, name="parity")
    rekeyed.map(Spy(seconds=lambda value: FOR_EVER * (value == 1))).sink("out")
    async with Harness(topology) as harness:
        await send_all(harness, [1, 3])
        assert (await harness.control.skip(key=1)).topic == "app.parity.repartition"
        assert outputs(harness) == [3]


async def test_a_skip_that_has_not_found_its_record_can_be_withdrawn():
    async with Harness(one_step(failing(0), name="call"), buffer_records=2) as harness:
        await harness.control.pause(step="call")
        await send_all(harness, range(1, 9))
        for key in "78":
            waiting = await harness.control.skip(key=key)
            assert waiting.offset is None
        assert waiting.undo.endswith("unskip --key 8")
        await harness.control.unskip(key="8")
        await harness.control.resume(step="call")
        await harness.advance(5)
        assert (dead(harness), sorted(outputs(harness))) == ([7], [1, 2, 3, 4, 5, 6, 8])
        assert await harness.control.list() == []

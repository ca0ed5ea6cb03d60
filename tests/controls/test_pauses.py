"""`pause` and `resume`."""

import asyncio

import pytest

from asyncstreams import Breaker, Limit, Retry, Store, Topology, UsageError
from asyncstreams.testing import Harness
from tests.flow.rig import Spy, one_step, outputs, send_all

PARK = {"overflow": "park"}


def called(spy):
    return [value for _, value in spy.calls]


async def test_a_paused_key_waits_in_order_while_others_flow():
    async with Harness(one_step(spy := Spy())) as harness:
        await harness.control.pause(key="0", reason="ticket 12")
        await send_all(harness, range(9), key=lambda n: str(n % 3))
        assert sorted(called(spy)) == [1, 2, 4, 5, 7, 8]
        (control,) = await harness.control.list()
        assert (control.kind, control.key, control.reason) == ("pause", "0", "ticket 12")
        assert control.since == harness.now.timestamp()
        await harness.control.resume(key="0")
        assert outputs(harness)[6:] == [0, 3, 6]
        assert await harness.control.list() == []


@pytest.mark.parametrize("crash", [False, True])
@pytest.mark.parametrize("selector", [{}, {"key": "k"}, {"step": "call"}, {"topic": "in"}])
async def test_a_starting_worker_knows_the_pause_before_its_first_call(selector, crash):
    async with Harness(one_step(spy := Spy(), name="call")) as harness:
        await harness.control.pause(**selector)
        await send_all(harness, range(3), key=lambda _: "k")
        await harness.restart(crash=crash)
        await harness.advance(3600)
        assert not spy.calls
        await harness.control.resume(**selector)
        assert outputs(harness) == [0, 1, 2]


async def test_a_running_call_finishes_and_is_written_but_no_later_one_starts():
    topology = Topology("app")
    slow = topology.source("in", value=int).map(Spy(seconds=5))
    slow.sink("first")
    other = topology.source("other", value=int).map(Spy(seconds=5)).map(second := Spy())
    other.sink("second")
    async with Harness(topology) as harness:
        await harness.send("in", 1, key="k")
        await harness.send("other", 2, key="k")
        await harness.control.pause()
        await harness.advance(60)
        assert (outputs(harness, "first"), second.calls) == ([1], [])
        await harness.control.resume()
        assert outputs(harness, "second") == [2]


async def test_a_pause_of_the_app_stops_a_topology_with_no_function():
    topology = Topology("app")
    topology.source("in", value=int).sink("out")
    async with Harness(topology) as harness:
        await harness.control.pause()
        await send_all(harness, [1, 2])
        assert outputs(harness) == []
        await harness.control.resume()
        assert outputs(harness) == [1, 2]


async def test_a_pause_of_a_topic_or_a_step_leaves_the_others_alone():
    topology = Topology("app")
    topology.source("a", "b", value=int).map(Spy(), name="both").sink("out")
    topology.source("c", value=int).map(Spy(), name="third").sink("out")
    async with Harness(topology) as harness:
        await harness.control.pause(topic="a")
        await harness.control.pause(step="third")
        for value, topic in enumerate("abc"):
            await harness.send(topic, value, key="k")
        assert outputs(harness) == [1]
        await harness.control.resume()
        assert outputs(harness) == [1]
        await harness.control.resume(step="third")
        assert outputs(harness) == [1, 2]


@pytest.mark.parametrize(
    "options", [{"concurrency": 1}, {"rate": Limit(1)}, {"rate": Limit(1, key=bool)}, {"breaker": Breaker(1)}]
)
async def test_a_paused_record_gives_up_its_place_at_a_gate(options):
    spy = Spy(lambda value, call: OSError() if (value, call) == (1, 1) else None, seconds=1)
    async with Harness(one_step(spy, retry=Retry(delay=1), **options)) as harness:
        await send_all(harness, [1, 2, 3, 4])
        before = len(spy.calls)
        await harness.control.pause(key="1")
        await harness.control.pause(key="2")
        await harness.advance(60)
        assert not {1, 2} & set(called(spy)[before:])
        assert {3, 4} <= set(outputs(harness))
        await harness.control.resume(key="1")
        await harness.control.resume(key="2")
        await harness.advance(60)
        assert sorted(outputs(harness)) == [1, 2, 3, 4]


@pytest.mark.parametrize(("selector", "rest"), [({"key": "2"}, [[1, 3]]), ({"step": "call"}, [])])
async def test_a_paused_record_leaves_a_batch_that_waits_for_its_retry(selector, rest):
    spy = Spy(lambda values, call: OSError() if len(spy.calls) == 1 else None)
    topology = one_step(spy, kind="map_batch", name="call", size=3, retry=Retry(delay=5))
    async with Harness(topology) as harness:
        await send_all(harness, [1, 2, 3])
        await harness.control.pause(**selector)
        await harness.advance(60)
        assert called(spy) == [[1, 2, 3], *rest]
        await harness.control.resume(**selector)
        await harness.advance(1)
        assert sorted(outputs(harness)) == [1, 2, 3]


async def test_no_part_starts_under_a_pause():
    topology = Topology("app")
    parts = topology.source("in", value=int).gather(range, spy := Spy(seconds=1), concurrency=1)
    parts.map(lambda pair: pair[1]).sink("out")
    async with Harness(topology) as harness:
        await harness.send("in", 3, key="k")
        await harness.control.pause(key="k")
        await harness.advance(60)
        assert called(spy) == [0]
        await harness.control.resume(key="k")
        await harness.advance(60)
        assert outputs(harness) == [[0, 1, 2]]


async def test_the_timers_of_a_paused_key_wait_too():
    fired = []

    def remind(record, ctx):
        ctx.schedule("later", after=10, clock="wall")

    topology = Topology("app")
    topology.source("in", value=int).process(remind, on_timer=lambda timer, ctx: fired.append(timer.key), name="remind")
    async with Harness(topology) as harness:
        await send_all(harness, [1, 2])
        await harness.control.pause(key="1")
        await harness.advance(60)
        assert fired == ["2"]
        await harness.control.resume(key="1")
        assert fired == ["2", "1"]


async def test_paused_records_are_parked_so_that_other_keys_go_on():
    total = Store("total", int)

    async def add(record, ctx):
        ctx.state(total).set(10 * ctx.state(total).get(0) + record.value % 10)
        ctx.emit(record.value)

    topology = Topology("app", buffer_records=8)
    topology.source("in", value=int, **PARK).process(add, stores=[total], name="add").sink("out")
    async with Harness(topology) as harness:
        await harness.control.pause(key="held")
        await send_all(harness, range(40), key=lambda n: "held" if n < 39 else "free")
        await harness.advance(5)
        assert outputs(harness) == [39]
        assert harness.status().partitions[0].parked > 30
        await harness.restart(crash=True)
        await harness.control.resume(key="held")
        await harness.advance(5)
        assert outputs(harness) == [39, *range(39)]


async def test_parking_under_the_pause_of_a_step_repeats_no_earlier_call():
    topology = Topology("app", buffer_records=8)
    topology.source("in", value=int, **PARK).map(paid := Spy(seconds=1)).map(Spy(), name="write").sink("out")
    async with Harness(topology) as harness:
        await harness.control.pause(step="write")
        await send_all(harness, range(30), key=lambda n: str(n % 5))
        await harness.advance(30)
        await harness.control.resume(step="write")
        await harness.advance(30)
        assert sorted(called(paid)) == sorted(outputs(harness)) == list(range(30))


@pytest.mark.parametrize("selector", [{}, {"step": "all"}, {"topic": "in"}])
async def test_a_partitions_order_still_survives_a_key_by(selector):
    topology = Topology("app")
    topology.source("in", value=int).key_by(lambda _: "one", key=str, name="all").map(Spy()).sink("out")
    async with Harness(topology) as harness:
        await harness.control.pause(**selector)
        await send_all(harness, range(20), key=lambda n: str(n // 3))
        await harness.control.resume(**selector)
        assert outputs(harness) == list(range(20))


async def test_a_paused_key_holds_up_no_other_before_a_key_by():
    topology = Topology("app")
    topology.source("in", value=int).key_by(lambda _: "one", key=str, name="all").map(Spy()).sink("out")
    async with Harness(topology) as harness:
        await harness.control.pause(key="0")
        await send_all(harness, range(3))
        assert outputs(harness) == [1, 2]


async def test_a_key_is_written_as_its_topic_would():
    async with Harness(one_step(Spy(), source={"key": tuple[str, int]})) as harness:
        await harness.control.pause(key=("eu", 1))
        await send_all(harness, [1, 2], key=lambda n: ("eu", n))
        assert [record.value for record in harness.read("out", key=bytes)] == [2]
        with pytest.raises(UsageError, match="does not fit the type of the app's keys"):
            await harness.control.pause(key="eu")


async def test_a_paused_tenant_waits_and_resume_also_ends_a_pause_for_failures():
    spy = Spy(lambda value, call: ValueError() if value in (21, 22) else None)
    topology = one_step(spy, source={"tenant": lambda n: f"t{n // 10}"}, settings={"failure_limit": 2})
    async with Harness(topology) as harness:
        await harness.control.pause(tenant="t1")
        for value in (1, 11, 21, 22, 23):
            await harness.send("in", value, key=str(value))
        assert outputs(harness) == [1]
        assert harness.status().verdict.commands[0].endswith(" resume --tenant t2")
        await harness.control.resume(tenant="t2")
        await harness.control.resume(tenant="t1")
        assert outputs(harness) == [1, 23, 11]


async def test_a_pause_works_on_the_real_clock():
    async with Harness(one_step(Spy()), clock="real") as harness, asyncio.timeout(20):
        await harness.control.pause(key="1")
        await send_all(harness, [1, 2])
        assert outputs(harness) == [2]
        await harness.control.resume(key="1")
        assert outputs(harness) == [2, 1]


@pytest.mark.parametrize(
    ("verb", "arguments", "message"),
    [
        ("pause", {"step": "cal"}, r"no step called 'cal'\. Did you mean call\? The steps: source:in, call, "),
        ("retry", {"topic": "out"}, r"called 'out'\..* The topics that it reads: in\.$"),
        ("resume", {"step": "other"}, "no step called 'other'"),
        ("skip", {"key": "k", "topic": "inn"}, "Did you mean in"),
        ("unset", {"step": "source:in"}, r"The steps that have them: call\.$"),
        ("pause", {"tenant": "acme"}, "has no tenants"),
        ("pause", {"key": None}, "cannot be None"),
        ("pause", {"step": None}, "cannot be None"),
        ("skip", {"key": None}, "needs a key"),
        ("pause", {"key": "k", "step": "call"}, "one selector, not key and step"),
        ("pause", {"key": "k" * 70_000}, "may have 65,536 bytes"),
        ("pause", {"reason": "x" * 1001}, "may have 1,000 bytes"),
        ("pause", {"reason": "\ud800"}, "not valid Unicode"),
        ("set", {"step": "call"}, "at least one"),
        ("set", {"step": "call", "concurrency": 0}, "concurrency"),
        ("set", {"step": "call", "concurrency": 2, "timeout": -1}, "timeout"),
        ("set", {"step": "call", "rate": 5}, "must be a Limit"),
        ("set", {"step": "call", "rate": Limit(5, key=str)}, "cannot have key="),
    ],
)
async def test_a_control_that_could_not_work_is_refused(verb, arguments, message):
    async with Harness(one_step(Spy(), name="call")) as harness:
        with pytest.raises(UsageError, match=message):
            await getattr(harness.control, verb)(**arguments)
        assert await harness.control.list() == []

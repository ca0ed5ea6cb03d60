"""`supersede=`: only the newest record of a key needs to run."""

import asyncio

import pytest

from asyncstreams import Breaker, Limit, Reject, Retry, Store, Topology, Tumbling, UsageError
from asyncstreams.testing import Harness
from tests.flow.rig import Spy, dead, one_step, only, outputs, send_all
from tests.support.checkers import History, Input, Output
from tests.support.waits import LastRuns

DAY = 86_400
modes = pytest.mark.parametrize("mode", ["waiting", "running"])
overflows = pytest.mark.parametrize("overflow", ["wait", "park"])


def superseded(harness):
    return {step.name: step.superseded for step in harness.status().steps if step.superseded}


async def one_by_one(harness, values, key="k"):
    for value in values:
        await harness.send("in", value, key)


@pytest.mark.parametrize(("mode", "calls", "out"), [("waiting", [0, 3], [0, 3]), ("running", [0, 1, 2, 3], [3])])
async def test_a_newer_record_ends_the_older_ones(mode, calls, out):
    spy = Spy(seconds=5)
    async with Harness(one_step(spy, source={"supersede": mode})) as harness:
        await one_by_one(harness, range(4))
        await harness.advance(20)
        assert (spy.values, outputs(harness), spy.peak) == (calls, out, 1)
        assert superseded(harness) == {"source:in": 4 - len(out)}
        assert (harness.status().finished, harness.status().partitions[0].lag) == (4, 0)


@modes
async def test_a_backlog_of_more_keys_than_slots_runs_one_record_of_each_and_all_without_a_key(mode):
    def key(value):
        return str(value % 20) if value % 50 else None

    spy = Spy(seconds=1)
    async with Harness(one_step(spy, source={"supersede": mode}, settings={"concurrency": 2})) as harness:
        await send_all(harness, range(200), key)
        await harness.advance(30)
        assert len(spy.values) == 24
        History([Input(n, key(n)) for n in range(200)], outputs=[*map(Output, outputs(harness))]).check(LastRuns())


async def test_a_key_with_a_slow_call_and_many_records_does_not_fill_the_buffer():
    spy = Spy(seconds=lambda value: 100 if value == 0 else 0)
    async with Harness(one_step(spy, source={"supersede": "waiting"}, settings={"buffer_records": 4})) as harness:
        await one_by_one(harness, range(30))
        await harness.send("in", 30, "other")
        assert outputs(harness) == [30]
        await harness.advance(101)
        assert outputs(harness) == [30, 0, 29]


@modes
@pytest.mark.parametrize("options", [{"concurrency": 1}, {"rate": Limit(1, per=5)}], ids=["permit", "token"])
async def test_a_record_that_waits_at_a_limit_is_superseded_and_spends_none_of_it(mode, options):
    spy = Spy(seconds=5)
    async with Harness(one_step(spy, source={"supersede": mode}, **options)) as harness:
        await harness.send("in", 0, "other")
        await one_by_one(harness, [1, 2])
        await harness.advance(20)
        assert spy.calls == [(0, 0), (5, 2)]


@modes
@overflows
@pytest.mark.parametrize("kind", ["map", "map_batch"])
async def test_a_record_that_waits_for_a_retry_is_superseded_at_once(mode, overflow, kind):
    spy = Spy(lambda value, call: OSError() if value in (0, [0]) else None)
    topology = one_step(spy, kind=kind, source={"supersede": mode, "overflow": overflow}, retry=Retry(delay=DAY))
    async with Harness(topology) as harness:
        await harness.send("in", 0, "k")
        await harness.advance(5)
        await harness.restart() if overflow == "park" else None
        await harness.send("in", 1, "k")
        await harness.advance(5)
        assert (outputs(harness), len(spy.calls), superseded(harness)) == ([1], 2, {"source:in": 1})
        assert harness.status().partitions[0].parked == 0


@pytest.mark.parametrize("kind", ["map", "map_batch"])
async def test_a_running_record_is_not_retried_if_a_newer_one_has_come(kind):
    spy = Spy(lambda value, call: OSError() if call == 1 and value in (0, [0, 10]) else None, seconds=5)
    async with Harness(one_step(spy, kind=kind, source={"supersede": "waiting"}, retry=Retry(delay=1))) as harness:
        await harness.send("in", 0, "k", wait=False)
        await harness.send("in", 10, "other")
        await harness.advance(1)
        await harness.send("in", 1, "k")
        await harness.advance(30)
        assert sorted(outputs(harness)) == [1, 10]


async def test_a_record_behind_an_open_breaker_is_superseded():
    spy = Spy(only({0, 1}, OSError()))
    topology = one_step(spy, source={"supersede": "waiting"}, breaker=Breaker(1, reset_after=10))
    async with Harness(topology) as harness:
        await one_by_one(harness, range(3))
        await harness.advance(20)
        assert (spy.values, outputs(harness), dead(harness)) == ([0, 2], [2], [0])


async def test_a_record_between_two_calls_counts_as_running():
    topology = Topology("flow")
    stream = topology.source("in", value=int, supersede="waiting").map(Spy(seconds=1), name="first")
    stream.map(Spy(), name="second", rate=Limit(1, per=10)).sink("out")
    async with Harness(topology) as harness:
        await harness.send("in", 0, "other")
        await harness.advance(0.5)  # Calls that end at one instant do so in no order.
        await harness.send("in", 1, "k")
        await harness.advance(2)
        await harness.send("in", 2, "k")
        await harness.advance(30)
        assert outputs(harness) == [0, 1, 2]


@overflows
async def test_a_cancelled_record_leaves_no_output_state_or_timer_on_any_branch(overflow):
    seen = Store("seen", list[int])

    def note(record, ctx):
        ctx.state(seen).set([*ctx.state(seen).get([]), record.value])
        ctx.schedule(str(record.value), after=20, clock="wall")
        ctx.emit(record.value)

    topology = Topology("flow")
    stream = topology.source("in", value=int, supersede="running", overflow=overflow)
    stream.process(note, stores=[seen], on_timer=lambda timer, ctx: ctx.emit([timer.name]), name="note").sink("early")
    stream.map(Spy(seconds=5)).sink("out")
    async with Harness(topology) as harness:
        await one_by_one(harness, range(3))
        await harness.advance(30)
        assert (outputs(harness, "early"), outputs(harness), await harness.get(seen, "k")) == ([2, ["2"]], [2], [2])


async def test_a_cancelled_record_leaves_no_row_in_a_table():
    topology = Topology("flow")
    table = topology.source("in", value=int, supersede="running").to_table(name="latest", value=int)
    table.filter(lambda value: value == 0, name="zeros").changes().map(Spy(seconds=5)).sink("out")
    async with Harness(topology) as harness:
        await one_by_one(harness, range(2))
        await harness.advance(10)
        assert (await harness.get(table, "k"), outputs(harness)) == (1, [])


async def test_the_next_call_waits_for_a_cancelled_handler_to_end_and_its_result_is_ignored():
    events = []

    async def stubborn(value):
        events.append(("began", value))
        try:
            await asyncio.sleep(5)
        except asyncio.CancelledError:
            await asyncio.sleep(3)
        events.append(("ended", value))
        return value

    async with Harness(one_step(stubborn, source={"supersede": "running"})) as harness:
        await one_by_one(harness, range(3))
        await harness.advance(20)
        assert events == [("began", 0), ("ended", 0), ("began", 2), ("ended", 2)]
        assert (outputs(harness), superseded(harness)) == ([2], {"source:in": 2})


async def test_a_batch_goes_on_for_its_other_records():
    spy = Spy(seconds=5)
    async with Harness(one_step(spy, kind="map_batch", source={"supersede": "running"}, wait=1)) as harness:
        await harness.send("in", 10, "other")
        await one_by_one(harness, [0, 1])
        await harness.advance(2)
        await harness.send("in", 2, "k")
        await harness.advance(20)
        assert [value for batch in spy.values for value in batch if value != 1] == [10, 2]
        assert outputs(harness) == [10, 2]


async def test_all_the_parts_of_a_record_are_cancelled():
    spy = Spy(seconds=5)
    topology = Topology("flow")
    topology.source("in", value=int, supersede="running").gather(lambda n: [n, n, n], spy).sink("out")
    async with Harness(topology) as harness:
        await one_by_one(harness, range(2))
        await harness.advance(6)
        assert (outputs(harness), spy.peak) == ([[1, [1, 1, 1]]], 3)


@pytest.mark.parametrize("crash", [False, True])
async def test_a_superseded_record_leaves_no_checkpoint(crash):
    async def paid(value: int) -> int:
        return value

    topology = Topology("flow")
    stream = topology.source("in", value=int, supersede="running").map(paid, checkpoint=True, name="paid")
    stream.map(Spy(seconds=50)).sink("out")
    async with Harness(topology) as harness:
        await harness.send("in", 0, "k")
        await harness.advance(2)
        await harness.send("in", 1, "k", wait=False)
        await (harness.restart(crash=True) if crash else harness.advance())
        await harness.advance(60)
        assert outputs(harness) == [1]
        [topic] = [topic for topic in harness._cluster.topics() if "checkpoint" in topic]
        rows = {record.key: record.value for _, record in harness._stored(topic)}
        assert list(rows.values()) == [None, None]


async def test_a_replayed_letter_neither_supersedes_nor_is_superseded():
    spy = Spy(lambda value, call: Reject("no") if (value, call) == (0, 1) else None, seconds=5)
    topology = one_step(spy, source={"supersede": "running"})
    async with Harness(topology) as harness:
        await harness.send("in", 0, "k")
        await harness.advance(6)
        await harness.send("in", 1, "k")
        await harness.replay()
        await harness.advance(20)
        assert sorted(outputs(harness)) == [0, 1]


async def test_only_a_record_of_the_same_topic_supersedes():
    topology = Topology("flow")
    both = topology.source("in", supersede="waiting").merge(topology.source("also", supersede="waiting"))
    both.process(lambda record, ctx: ctx.emit(record.value), stores=[Store("any", int)]).map(Spy(seconds=5)).sink("out")
    async with Harness(topology) as harness:
        for value, topic in enumerate(["in", "also", "in", "also", "in"]):
            await harness.send(topic, value, "k")
            await harness.advance(0.1)
        await harness.advance(60)
        assert sorted(outputs(harness)) == [0, 3, 4]


@pytest.mark.parametrize(
    "add",
    [
        lambda stream, topology: stream.count(name="n"),
        lambda stream, topology: stream.window(Tumbling(60)).count(name="n"),
        lambda stream, topology: stream.join(topology.table("rows")),
        lambda stream, topology: stream.to_table(name="t", value=int).join(topology.table("rows"), name="n"),
        lambda stream, topology: stream.join(topology.global_table("rows")),
        lambda stream, topology: stream.join(topology.source("other"), within=5, name="n"),
    ],
)
def test_it_is_refused_on_a_stage_whose_results_need_every_record(add):
    topology = Topology("flow")
    add(topology.source("in", supersede="waiting"), topology)
    with pytest.raises(UsageError, match="is a window, an aggregate or a join"):
        topology._compile({}, {})


@pytest.mark.parametrize(("source", "message"), [({"supersede": True}, "waiting"), ({"order": "none"}, "order='key'")])
def test_a_wrong_option_is_refused(source, message):
    with pytest.raises(UsageError, match=message):
        one_step(Spy(), source={"supersede": "waiting"} | source)._compile({}, {})

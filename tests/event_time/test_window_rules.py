"""The boundary rules as docs/windows.md gives them, and what windows do that the model does not cover."""

import asyncio
from operator import add

import pytest

from asyncstreams import Hopping, RecordError, Session, Sliding, Topology, Tumbling, UsageError
from asyncstreams.testing import Harness
from tests.event_time.sending import in_seconds, send, values, windows
from tests.event_time.trial import stored_rows

every_shape = pytest.mark.parametrize(
    "shape", [Tumbling(10), Hopping(10, 5), Sliding(10), Session(10)], ids=lambda shape: type(shape).__name__
)


def counting(shape, **settings):
    topology = Topology("t", **settings)
    return topology, topology.source("in", value=float).window(shape).count(name="n")


@pytest.mark.parametrize(
    ("shape", "times", "expected"),
    [
        (Tumbling(10), [0, 9.999, 10], [(0, 10, 2), (10, 20, 1)]),
        (Tumbling(10, grace=5), [14.999, 1, 15, 2], [(0, 10, 1), (10, 20, 2)]),
        (Hopping(10, 5), [2, 12, 7], [(0, 10, 1), (5, 15, 2), (10, 20, 1)]),
        (Sliding(10), [20, 30], [(10, 20, 1), (20, 30, 2), (20.001, 30.001, 1)]),
        (Sliding(10), [3], [(0, 10, 1)]),
        (Session(10), [5, 15, 25.001], [(5, 15, 2), (25.001, 25.001, 1)]),
        (Session(10, grace=10), [5, 25, 15], [(5, 25, 3)]),
        (Session(10), [5, 16, 6], [(5, 5, 1), (6, 16, 2)]),
    ],
)
async def test_boundaries(shape, times, expected):
    topology, counts = counting(shape)
    counts.final().sink("final")
    async with Harness(topology) as harness:
        await send(harness, "in", *(("a", time) for time in times), ("other", 1000))
        assert windows(harness, "final") == [("a", *window) for window in expected]


@pytest.mark.parametrize(
    ("shape", "closes"), [(Tumbling(10, grace=2), 32), (Sliding(10, grace=2), 22.001), (Session(10, grace=2), 32.001)]
)
async def test_a_window_closes_to_the_millisecond(shape, closes):
    topology, counts = counting(shape)
    counts.final().sink("final")
    async with Harness(topology) as harness:
        await send(harness, "in", ("a", 20), ("other", closes - 0.001))
        assert windows(harness, "final") == []
        await send(harness, "in", ("other", closes))
        assert [key for key, *_ in windows(harness, "final")] == ["a"]


@every_shape
async def test_a_change_carries_its_record_and_a_final_result_its_last_instant(shape):
    topology, counts = counting(shape)
    counts.changes().map(lambda window: window.value).sink("changes")
    counts.final().map(lambda window: window.end.timestamp()).sink("final")
    async with Harness(topology) as harness:
        await harness.send("in", 1, "a", timestamp=23_000, headers={"trace": "x"})
        assert {(each.timestamp_ms, each.headers) for each in harness.read("changes")} == {(23_000, (("trace", b"x"),))}
        await send(harness, "in", ("other", 1000))
        finals = {(each.value * 1000 - each.timestamp_ms, each.headers) for each in harness.read("final")}
        assert finals == {(1 if isinstance(shape, Hopping) else 0, ())}


@every_shape
async def test_get_gives_the_open_windows(shape):
    topology, counts = counting(shape)
    counts.final().sink("final")
    async with Harness(topology) as harness:
        await send(harness, "in", ("a", 1), ("a", 21), ("a", 23))
        closed, still_open = len(windows(harness, "final")), await harness.get(counts, "a")
        await send(harness, "in", ("other", 1000))
        assert windows(harness, "final")[closed:] == [("a", *in_seconds(window)) for window in still_open] != []
        assert await harness.get(counts, "a") == []


@every_shape
async def test_each_result_has_its_own_id_and_keeps_it_over_a_crash(shape):
    calls = []

    async def call_out(record):
        calls.append((record.id, record.key, in_seconds(record.value)))
        await asyncio.sleep(1)

    topology, counts = counting(shape)
    counts.changes().merge(counts.final()).records().for_each(call_out).map(lambda record: record.id).sink("ids")
    async with Harness(topology) as harness:
        await send(harness, "in", ("a", 21), ("b", 21), ("a", 23), ("other", 1000))
        for _ in range(4):
            await harness.advance(2.5)
            await harness.restart(crash=True)
        await harness.advance(30)
        ids = values(harness, "ids", str)
        assert len(calls) > len(ids) == len(set(ids)) == len(set(calls))


async def test_the_id_of_a_final_result_does_not_depend_on_its_total():
    async def final_id(*times):
        topology, counts = counting(Tumbling(10))
        counts.final().records().map(lambda record: record.id).sink("ids")
        async with Harness(topology) as harness:
            await send(harness, "in", *(("a", time) for time in times))
            return values(harness, "ids", str)

    assert await final_id(1, 10) == await final_id(1, 2, 10) != []


@every_shape
async def test_a_record_that_fails_afterwards_is_in_no_window(shape):
    async def final_sums(*times):
        topology = Topology("t", on_error="skip")
        sums = topology.source("in", value=int).window(shape).reduce(add, name="sum")
        sums.changes().records().for_each(lambda record: 1 / (record.timestamp_ms - 24_000))
        sums.final().sink("final")
        async with Harness(topology) as harness:
            await send(harness, "in", *(("a", time) for time in times), ("other", 1000))
            return windows(harness, "final")

    assert await final_sums(21, 24, 26) == await final_sums(21, 26) != []


async def test_a_final_result_that_is_skipped_changes_no_other_window():
    topology, counts = counting(Sliding(10))
    counts.final().for_each(lambda window: 1 / (window.end.timestamp() - 21), on_error="skip").sink("final")
    async with Harness(topology) as harness:
        await send(harness, "in", ("a", 21), ("a", 25), ("other", 1000))
        assert windows(harness, "final") == [("a", 15, 25, 2), ("a", 21.001, 31.001, 1)]
        assert stored_rows(harness) == 2  # Those of the other key.


async def test_a_final_result_that_fails_stops_the_app():
    topology, counts = counting(Tumbling(10), dead_letter="dead")
    counts.final().for_each(lambda _: 1 / 0)
    async with Harness(topology) as harness:
        with pytest.raises(RecordError, match="no record to dead-letter"):
            await send(harness, "in", ("a", 1), ("b", 10))


async def test_a_forgotten_return_is_a_record_error():
    topology = Topology("t")
    topology.source("in").window(Tumbling(10)).aggregate(list, list.append, name="all", value=list[int])
    async with Harness(topology) as harness:
        with pytest.raises(RecordError, match="`return` missing"):
            await send(harness, "in", ("a", 1))


async def later(total, value): ...


def untyped(stream):
    return stream.map(lambda value: value)


def meets_its_own_past(topology, stream):
    stream.join(stream.key_by(str, name="by", key=str), within=1, name="j")


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda t, s: Tumbling(0), "more than 0"),
        (lambda t, s: Tumbling(0.0001), "at least a millisecond"),
        (lambda t, s: Session(5, grace=-1), "0 or more"),
        (lambda t, s: Sliding("5s"), "seconds or a timedelta"),
        (lambda t, s: Hopping(5, 10), "cannot be longer than its size"),
        (lambda t, s: Hopping(86400, 1), "more than 10,000 windows"),
        (lambda t, s: s.window(300), "window takes Tumbling"),
        (lambda t, s: s.window(Session(5)).aggregate(int, add, name="a"), "merge="),
        (lambda t, s: s.window(Tumbling(5)).aggregate(0, add, name="a"), "needs a factory"),
        (lambda t, s: s.window(Tumbling(5)).reduce(later, name="a"), "plain function"),
        (lambda t, s: untyped(s).window(Tumbling(5)).reduce(lambda a, b: a, name="a"), "value="),
        (lambda t, s: s.window(Tumbling(5)).late().sink("late"), "needs a count"),
        (lambda t, s: (s.count(name="n"), s.window(Tumbling(5)).count(name="n")), "called n"),
        (lambda t, s: s.count(name="a.b"), "a.b"),
        (lambda t, s: t.source("b", order="none").count(name="n"), "order='key'"),
        (lambda t, s: s.join(t.source("b"), name="j"), "needs within="),
        (lambda t, s: s.join(t.source("b"), within=1), "name="),
        (lambda t, s: untyped(s).join(t.source("b"), within=1, name="j"), "left side of j"),
        (lambda t, s: s.join(t.table("b"), within=1), "this one is with a table"),
        (lambda t, s: s.join(t.table("b"), on=str), "on= needs a global_table"),
        (lambda t, s: s.join(t.global_table("b"), on=later), "plain function"),
        (lambda t, s: s.outer_join(t.table("b"), within=1, name="j"), "takes a stream"),
        (lambda t, s: s.join(Topology("other").table("b")), "same Topology"),
        (lambda t, s: t.source("b", timestamp=later), "plain function"),
        (lambda t, s: t.source("b", idle=0), "more than 0"),
        (meets_its_own_past, "would wait for itself"),
    ],
)
async def test_what_cannot_work_is_refused_before_it_runs(build, message):
    topology = Topology("t")
    with pytest.raises(UsageError, match=message):
        build(topology, topology.source("a", value=int))
        await Harness(topology).__aenter__()


async def test_a_sliding_result_that_is_skipped_leaves_no_trace_in_later_windows():
    def refuse(window):
        if window.end.timestamp() < 50:
            raise ValueError("no")
        return window

    topology, table = counting(Sliding(10))
    table.final().map(refuse, on_error="skip").sink("out")
    async with Harness(topology) as harness:
        await send(harness, "in", ("a", 20), ("a", 22), ("b", 21), ("b", 23), ("b", 60))
        await harness.restart()
        await send(harness, "in", ("a", 70), ("c", 100))
        assert [window for window in windows(harness, "out") if window[0] == "a"] == [("a", 60, 70, 1)]

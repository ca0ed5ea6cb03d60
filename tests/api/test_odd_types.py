"""The compiled core checks its annotations as it runs. Whatever its source takes from users, it must take too."""

import asyncio
import copy
import enum
import logging
import pickle
import traceback
from dataclasses import dataclass
from datetime import timedelta
from typing import Annotated

import pytest

from asyncstreams import (
    Breaker,
    Context,
    Limit,
    Record,
    RecordError,
    Retry,
    RetryAfter,
    Store,
    Topology,
    Tumbling,
)
from asyncstreams.monitoring import PositionFilter
from asyncstreams.testing import Harness


class Blob(bytes):
    pass


class Name(enum.StrEnum):
    OUT = "out"
    TRACE = "trace"


class Count(enum.IntEnum):
    TWO = 2


class Real(float):
    """As numpy's float64 is."""


class Text:
    """A serde whose `encode` returns `kind`."""

    def __init__(self, kind):
        self._kind = kind

    def encode(self, value):
        return self._kind(value.encode())

    def decode(self, data):
        return bytes(data).decode()


def values(harness, topic="out", kind=str):
    return [record.value for record in harness.read(topic, kind)]


@pytest.mark.parametrize("kind", [bytearray, memoryview, Blob])
async def test_a_serde_may_write_any_bytes_like_value(kind):
    text = Annotated[str, Text(kind)]
    last = Store("last", text)

    def swap(record, ctx):
        ctx.emit(ctx.state(last).get("first"))
        ctx.state(last).set(record.value)

    topology = Topology("serdes")
    words = topology.source("in", value=str)
    words.sink("plain", key=text, value=text)
    words.process(swap, stores=[last]).sink("out", value=text)
    rekeyed = words.key_by(str.upper, name="by-word", key=text)
    rekeyed.count(name="counts").changes().sink("counted")
    async with Harness(topology) as harness:
        for word in ("tea", "tea"):
            await harness.send("in", word, key="ada")
        await harness.restart(crash=True)
        await harness.send("in", "jam", key="ada")
        assert values(harness, "plain") == ["tea", "tea", "jam"]
        assert values(harness) == ["first", "tea", "tea"]
        assert values(harness, "counted", int) == [1, 2, 1]


async def test_a_serde_may_write_a_tombstone():
    text = Annotated[str, Text(lambda data: data or None)]
    topology = Topology("serdes")
    topology.source("in", value=str).sink("out", value=text)
    async with Harness(topology) as harness:
        for word in ("tea", "", "jam"):
            await harness.send("in", word, key="ada")
        assert values(harness, kind=str | None) == ["tea", None, "jam"]


@pytest.mark.parametrize("kind", [bytes.decode, len], ids=["str", "int"])
async def test_a_serde_that_writes_no_bytes_fails_its_record_and_is_named(kind):
    topology = Topology("serdes", dead_letter="dead")
    topology.source("in", value=str).sink("out", value=Annotated[str, Text(kind)])
    async with Harness(topology) as harness:
        await harness.send("in", "tea", key="ada")
        (letter,) = harness.dead_letters
        assert "Text.encode must return bytes" in letter.error


async def test_subclasses_of_str_and_bytes_serve_as_keys_topics_and_headers():
    def tag(record, ctx):
        ctx.emit(Blob(b"tea"), headers=[[Name.TRACE, Blob(b"1")], ("text", Name.OUT), ("none", None)])

    topology = Topology("subclasses")
    tagged = topology.source("in", value=str).process(tag, name=Name.TRACE)
    tagged.key_by(lambda _: Blob(b"k")).sink(lambda _: Name.OUT, headers=lambda _: {Name.OUT: Blob(b"2")})
    async with Harness(topology) as harness:
        await harness.send("in", Blob(b"x"), key=Blob(b"ada"), headers={Name.TRACE: Blob(b"0")})
        (record,) = harness.read("out", bytes)
    assert record.value == b"tea"
    assert record.headers == (("trace", b"0"), ("trace", b"1"), ("text", b"out"), ("none", None), ("out", b"2"))


@pytest.mark.parametrize("kind", [float, Real, lambda ms: enum.IntEnum("Moment", {"NOW": ms}).NOW])
async def test_any_real_number_serves_as_a_timestamp(kind):
    def remind(record, ctx):
        ctx.schedule("later", at=kind(record.timestamp_ms + 1000))

    topology = Topology("times")
    events = topology.source("in", value=int, timestamp=kind)
    events.window(Tumbling(Real(10))).count(name="counts").final().map(lambda window: window.value).sink("out")
    events.process(remind, on_timer=lambda timer, ctx: ctx.emit(timer.due.second), name="remind").sink("reminded")
    async with Harness(topology) as harness:
        for moment in (1000, 3000, 11_000):
            await harness.send("in", moment, key="ada")
        assert (values(harness, kind=int), values(harness, "reminded", int)) == ([2], [2, 4])


@pytest.mark.parametrize("two", [2, Count.TWO, Real(2), timedelta(seconds=2)], ids=repr)
async def test_any_real_number_serves_as_a_duration_or_an_amount(two):
    amount = 2 if isinstance(two, timedelta) else two
    limit, failures = Limit(amount, per=two), [RetryAfter(two), OSError()]

    async def write(rows):
        await limit.take(amount, key=Name.OUT)
        limit.refund(amount, key=Name.OUT)
        limit.pause(two)
        if failures:
            raise failures.pop()

    retry = Retry(Count.TWO, delay=two, max_delay=two, jitter=0)
    options = {"retry": retry, "rate": limit, "breaker": Breaker(Count.TWO, two), "concurrency": Count.TWO}
    topology = Topology("numbers", concurrency=Count.TWO, commit_interval=two)
    topology.source("in", value=str).map_batch(write, size=Count.TWO, wait=two, timeout=two, **options).sink("out")
    async with Harness(topology) as harness:
        await harness.send("in", "tea", key="ada")
        await harness.advance(20)
        assert values(harness) == ["tea"]


async def given_to(handler):
    topology = Topology("given")
    topology.source("in", value=list).process(handler, stores=[NOTES]).sink("out")
    async with Harness(topology) as harness:
        await harness.send("in", [1], key="ada", headers={"trace": "1"}, timestamp=5)
        return values(harness, kind=int)


NOTES = Store("notes", int)


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda record: pickle.loads(pickle.dumps(record))])
async def test_a_handlers_record_is_a_record_like_any_other(clone):
    seen = []
    await given_to(lambda record, ctx: seen.append(record))
    (record,) = seen
    made = Record("ada", [1], {"trace": "1"}, 5, "in", 0, 0, record.id)
    assert isinstance(record, Record)
    assert record == made == clone(record) and made == record and not record != made  # noqa: SIM202
    assert {record: 1}[made] == 1
    assert (record.header("trace"), record.timestamp) == (b"1", made.timestamp)
    assert str(record) == repr(record) == "Record(b'ada', [1], from in[0] at 0)"
    match record:
        case Record(key="ada", value=[number]):
            assert number == 1
        case _:
            pytest.fail("it does not match")


async def test_a_handlers_context_takes_keywords_and_can_be_copied_and_handed_on():
    async def handle(record, ctx):
        assert isinstance(ctx, Context)
        notes = ctx.state(store=NOTES)
        notes.set(value=notes.get(default=1))
        copy.copy(ctx).emit(value=copy.copy(notes).get(), headers=None)
        await asyncio.to_thread(ctx.emit, 2)

    assert await given_to(handle) == [1, 2]


@dataclass(frozen=True)
class Frozen(Exception):
    code: int


class Empty(Exception):
    def __len__(self):
        return 0


@pytest.mark.parametrize("error", [Frozen(503), Empty(), StopIteration(), GeneratorExit()], ids=repr)
@pytest.mark.parametrize("options", [{}, {"breaker": Breaker(1, 1)}], ids=["alone", "with a breaker"])
async def test_any_exception_is_retried_or_reported(error, options):
    calls = []

    def call(value):
        calls.append(value)
        if len(calls) < 3:
            raise error
        return value

    topology = Topology("errors")
    topology.source("in", value=str).map(call, retry=Retry(), **options).sink("out")
    async with Harness(topology) as harness:
        if isinstance(error, Exception):
            await harness.send("in", "tea", key="ada")
            await harness.advance(5)
            assert values(harness) == ["tea"]
        else:
            with pytest.raises(RecordError, match="GeneratorExit"):
                await harness.send("in", "tea", key="ada")


def fail(*_):
    logging.getLogger("shop").warning("failing")
    raise KeyError("price")


async def fail_later(*_):
    await asyncio.sleep(0)
    fail()


STEPS = {
    "map": lambda stream, function: stream.map(function, name="step"),
    "gated": lambda stream, function: stream.map(function, name="step", concurrency=1),
    "flat_map": lambda stream, function: stream.flat_map(function, name="step"),
    "process": lambda stream, function: stream.process(function, name="step"),
    "map_batch": lambda stream, function: stream.map_batch(function, name="step", size=1),
}


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("function", [fail, fail_later])
async def test_tracebacks_and_log_lines_point_at_the_handler(step, function, caplog):
    caplog.handler.addFilter(position := PositionFilter())
    topology = Topology("errors")
    STEPS[step](topology.source("in", value=str), function).sink("out")
    with pytest.raises(RecordError) as raised:
        async with Harness(topology) as harness:
            await harness.send("in", "tea", key="ada")
    caplog.handler.removeFilter(position)
    frames = traceback.extract_tb(raised.value.__cause__.__traceback__)
    assert [frame.name for frame in frames] == list(dict.fromkeys([function.__name__, "fail"]))
    (line,) = (line for line in caplog.records if line.name == "shop")
    assert (line.funcName, line.position) == ("fail", "[step] " if step == "map_batch" else "[step in[0]@0] ")

import asyncio
import sys

import pytest
from opentelemetry import baggage, trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import SpanKind, StatusCode

from asyncstreams import RecordError, Retry, Topology, UsageError
from asyncstreams.testing import Harness

TRACE, PRODUCER = 0xABC, 0xDEF
HEADERS = {"traceparent": f"00-{TRACE:032x}-{PRODUCER:016x}-01", "baggage": "tenant=acme", "other": "kept"}


@pytest.fixture
def spans(monkeypatch):
    """`spans(name)` gives the ended spans of that name."""
    provider, exporter = TracerProvider(shutdown_on_exit=False), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "get_tracer_provider", lambda: provider)
    return lambda name: [span for span in exporter.get_finished_spans() if span.name == name]


def parents(record):
    return [int(value.split(b"-")[2], 16) for name, value in record.headers if name == "traceparent"]


async def test_a_trace_passes_through_a_repartition_and_a_sink(spans):
    topology = Topology("app", tracing=True)
    topology.source("in", value=int).key_by(str, name="by", key=str).map(abs).sink("out")
    async with Harness(topology) as harness:
        await harness.send("in", 1, key="k", headers=HEADERS)
        (output,) = harness.read("out")
    (first,), (second,) = spans("process in"), spans("process app.by.repartition")
    assert (first.kind, first.parent.span_id, first.links[0].context.span_id) == (SpanKind.CONSUMER, PRODUCER, PRODUCER)
    assert dict(first.attributes) == {
        "messaging.system": "kafka",
        "messaging.operation.name": "process",
        "messaging.operation.type": "process",
        "messaging.consumer.group.name": "app",
        "messaging.destination.name": "in",
        "messaging.destination.partition.id": "0",
        "messaging.kafka.offset": 0,
        "messaging.kafka.message.key": "k",
    }
    assert (second.context.trace_id, second.parent.span_id) == (TRACE, first.context.span_id)
    assert parents(output) == [second.context.span_id]
    assert sorted(name for name, _ in output.headers) == sorted(HEADERS)


async def test_the_span_is_current_in_every_kind_of_handler(spans):
    seen = {}

    def note(where, value):
        seen[where, value] = trace.get_current_span().get_span_context().span_id, baggage.get_baggage("tenant")
        return value

    async def waits(value):
        await asyncio.sleep(2 - value)
        return note("waits", value)

    topology = Topology("app", tracing=True)
    stream = topology.source("in", value=int).map(lambda value: note("plain", value)).map(waits)
    stream.map(lambda value: note("thread", value), run_in="thread", name="thread").map(lambda v: waits(v), name="lazy")
    async with Harness(topology) as harness:
        for value in (0, 1):
            await harness.send("in", value, key=f"k{value}", headers=HEADERS)
        await harness.advance(5)
        assert not trace.get_current_span().get_span_context().is_valid
    for record in spans("process in"):
        value, own = record.attributes["messaging.kafka.offset"], record.context.span_id
        assert seen.pop(("plain", value)) == (own, "acme")
        for where, name in (("thread", "thread"), ("waits", "lazy")):
            (call,) = (span for span in spans(name) if span.parent.span_id == own)
            assert seen.pop((where, value)) == (call.context.span_id, "acme")
    assert not seen and len(spans("waits")) == 2


async def test_failures_are_recorded_and_the_trace_follows_a_dead_letter_and_its_replay(spans):
    async def pay(card):
        raise ValueError(f"declined {card}")

    topology = Topology("app", tracing=True, dead_letter="dead")
    topology.source("in", value=str).map(pay, retry=Retry(2))
    async with Harness(topology) as harness:
        await harness.send("in", "4111222233334444", key="k", headers=HEADERS)
        await harness.advance(1)
        (record,), (letter,) = spans("process in"), harness.dead_letters
        assert [span.attributes["asyncstreams.attempt"] for span in spans("pay")] == [1, 2]
        for span in (record, *spans("pay")):
            assert (span.status.status_code, span.attributes["error.type"]) == (StatusCode.ERROR, "ValueError")
            assert span.events[0].attributes["exception.message"] == "ValueError: declined ***"
            assert "4111222233334444" not in span.to_json()
        assert parents(letter.record) == [record.context.span_id]
        await harness.replay()
        await harness.advance(1)
    assert spans("process in")[1].parent.span_id == record.context.span_id


async def test_a_record_that_stops_the_app_still_has_its_span(spans):
    topology = Topology("app", tracing=True)
    topology.source("in", value=int)
    with pytest.raises(RecordError):
        async with Harness(topology) as harness:
            await harness.send("in", b"{", key="k")
    (span,) = spans("process in")
    assert (span.status.status_code, span.attributes["asyncstreams.step"]) == (StatusCode.ERROR, "source:in")


async def test_a_batch_links_to_its_records(spans):
    async def store(values):
        pass

    topology = Topology("app", tracing=True)
    topology.source("in").map_batch(store, size=2, wait=1)
    async with Harness(topology) as harness:
        for key in "ab":
            await harness.send("in", 1, key=key)
    (batch,) = spans("store")
    assert {link.context.span_id for link in batch.links} == {span.context.span_id for span in spans("process in")}
    assert batch.attributes["messaging.batch.message_count"] == len(batch.links) == 2


async def test_each_part_has_a_span_under_its_record_s(spans):
    topology = Topology("app", tracing=True)
    topology.source("in", value=int).gather(range, asyncio.sleep, name="nap")
    async with Harness(topology) as harness:
        await harness.send("in", 3, key="k")
        await harness.advance(2)
    (record,) = spans("process in")
    assert [span.parent.span_id for span in spans("nap")] == [record.context.span_id] * 3


async def test_a_timer_starts_a_trace_of_its_own(spans):
    topology = Topology("app", tracing=True)
    topology.source("in").process(
        lambda _, ctx: ctx.schedule("t", after=1, clock="wall"), on_timer=lambda _, ctx: ctx.emit(1), name="remind"
    ).sink("out")
    async with Harness(topology) as harness:
        await harness.send("in", 1, key="k")
        await harness.advance(2)
        assert parents(harness.read("out")[0]) == [span.context.span_id for span in spans("timer in")] != []


async def test_odd_headers_and_full_records_lose_nothing(spans):
    topology = Topology("app", tracing=True)
    topology.source("in", value=bytes).map(lambda value: value * 1_048_480 if value == b"x" else value).sink("out")
    async with Harness(topology) as harness:
        await harness.send("in", b"odd", key="k", headers=[("traceparent", b"\xff"), ("tracestate", None)])
        await harness.send("in", b"x", key="k")
        odd, full = harness.read("out", bytes)
    assert parents(odd) == [spans("process in")[0].context.span_id] and not full.headers


async def test_tracing_is_off_unless_set(spans):
    topology = Topology("app")
    topology.source("in").sink("out")
    async with Harness(topology) as harness:
        await harness.send("in", 1, key="k", headers=HEADERS)
        assert parents(harness.read("out")[0]) == [PRODUCER] and not spans("process in")


async def test_a_missing_extra_gives_its_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "opentelemetry", None)
    monkeypatch.delitem(sys.modules, "asyncstreams._observe.tracing", raising=False)
    topology = Topology("app", tracing=True)
    topology.source("in")
    with pytest.raises(UsageError, match=r"pip install .*(opentelemetry|otel)"):
        await topology.run()


async def test_what_a_handler_sends_carries_the_span_of_its_call(spans):
    async def stream(record, ctx):
        await ctx.send("tokens", 1)

    topology = Topology("app", tracing=True)
    topology.source("in", value=int).process(stream)
    async with Harness(topology) as harness:
        await harness.send("in", 1, key="k", headers=HEADERS)
        assert parents(*harness.read("tokens")) == [spans("stream")[0].context.span_id]

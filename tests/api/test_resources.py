"""`@resource`, and the harness's own behaviour."""

import asyncio
from datetime import UTC, datetime, timedelta

import pytest

from asyncstreams import AsyncStreamsError, RecordError, Topology, UsageError, resource
from asyncstreams.testing import Harness

events = []


@resource
async def pool():
    events.append("open pool")
    try:
        yield "pool"
    finally:
        await asyncio.sleep(1)
        events.append("close pool")


@resource
def client():
    events.append(f"open client on {pool.get()}")
    try:
        yield "client"
    finally:
        events.append("close client")


def using(listed, handler=lambda _: client.get()):
    events.clear()
    topology = Topology("app", resources=listed)
    topology.source("in").map(handler).sink("out")
    return topology


async def test_resources_open_once_in_order_and_close_after_the_handlers():
    async def hang(_):
        try:
            await asyncio.sleep(100)
        finally:
            events.append(f"cancelled with {client.get()}")

    async with Harness(using([pool, client], hang), partitions=3) as harness:
        await harness.send("in", 1, key="k")
        assert client.get() == "client"
    assert events == ["open pool", "open client on pool", "cancelled with client", "close client", "close pool"]
    with pytest.raises(UsageError, match="not open"):
        client.get()


async def test_a_fake_takes_a_resources_place():
    async with Harness(using([client]), resources={client: "fake"}) as harness:
        await harness.send("in", 1, key="k")
        assert ([record.value for record in harness.read("out", str)], events) == (["fake"], [])


async def test_an_unlisted_resource_names_the_fix():
    async with Harness(using([pool])) as harness:
        with pytest.raises(RecordError, match=r"resources=\[client\]"):
            await harness.send("in", 1, key="k")


async def test_a_resource_that_fails_to_open_closes_the_others():
    @resource
    async def broken():
        raise OSError("no route")
        yield

    with pytest.raises(AsyncStreamsError, match=r"broken failed to open.*no route"):
        async with Harness(using([pool, broken])):
            pass
    assert events == ["open pool", "close pool"]


async def test_a_resource_written_without_finally_is_closed_after_a_failure_too():
    @resource
    async def simple():
        yield "simple"
        events.append("closed")

    async with Harness(using([simple], lambda _: 1 / 0)) as harness:
        with pytest.raises(RecordError):
            await harness.send("in", 1, key="k")
    assert events == ["closed"]


async def test_the_clock_moves_only_in_advance():
    start = datetime(2020, 1, 1, tzinfo=UTC)
    async with Harness(using([], lambda value: value), start=start) as harness:
        await harness.send("in", 1, key="k")
        await harness.advance(timedelta(days=30))
        await harness.send("in", 2, key="k")
        assert [record.timestamp for record in harness.read("out")] == [start, start + timedelta(days=30)]


async def test_on_the_real_clock_send_waits_for_its_record():
    async def echo(reader, writer):
        writer.write(await reader.readline())
        writer.close()

    async def ask(text):
        reader, writer = await asyncio.open_connection(*server.sockets[0].getsockname())
        writer.write(text.encode() + b"\n")
        answer = await reader.readline()
        writer.close()
        return answer

    async with (
        await asyncio.start_server(echo, "127.0.0.1") as server,
        Harness(using([], ask), clock="real") as harness,
    ):
        await harness.send("in", "hello", key="k")
        assert [record.value for record in harness.read("out", bytes)] == [b"hello\n"]


async def test_a_wrong_topic_or_fake_is_refused():
    with pytest.raises(UsageError, match="not one of the topology's resources"):
        Harness(using([]), resources={client: "fake"})
    async with Harness(using([])) as harness:
        with pytest.raises(UsageError, match="does not read 'inn'"):
            await harness.send("inn", 1)
        with pytest.raises(UsageError, match="Did you mean out"):
            harness.read("outs")


async def test_a_failure_that_nothing_waited_for_is_raised_at_the_end():
    with pytest.raises(RecordError, match="ZeroDivisionError"):
        async with Harness(using([], lambda _: 1 / 0)) as harness:
            await harness.send("in", 1, key="k", wait=False)

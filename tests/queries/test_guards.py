"""What a worker's query port does with those who lack the token, and with requests past its limits."""

import asyncio
import errno
import logging
import socket
from contextlib import suppress

import pytest

from asyncstreams import AsyncStreamsError, NotLocal, UsageError
from asyncstreams._cli import describe
from asyncstreams._formats import queries
from asyncstreams._queries import local
from asyncstreams._queries.address import split
from asyncstreams._queries.channel import Channel, Refusal
from asyncstreams._queries.server import MOST_UNPROVEN
from asyncstreams.testing import Harness
from tests.queries.group import TOKEN, counting, key_of, launch, pairs, start

EVERYTHING = queries.encode(queries.Scan("counts", 0, (b"", b""), None, True))


class Caller:
    """Connects to a worker as another would, and notes what it writes."""

    def __init__(self, worker):
        self.address = worker.worker.membership.query_address
        self.written = b""

    async def __aenter__(self):
        self.reader, self.writer = await asyncio.open_connection(*split(self.address))
        self.channel = Channel(self.reader, self)
        return self

    async def __aexit__(self, *_):
        self.writer.close()

    def write(self, data):
        self.written += data
        self.writer.write(data)

    async def drain(self):
        await self.writer.drain()

    async def greet(self, group="counting"):
        await self.channel.greet(TOKEN, queries.identity(group, self.address))

    async def ask(self, request):
        await self.channel.send(request)
        return queries.decode_reply(await self.channel.receive(queries.LONGEST_REPLY))

    async def rest(self):
        """All that comes until the worker hangs up, which it must do well before it would for idleness."""
        with suppress(ConnectionError):
            return await asyncio.wait_for(self.reader.read(), 4)
        return b""


async def test_a_wrong_token_is_refused_and_no_token_is_ever_shown(rig, caplog):
    caplog.set_level(logging.DEBUG)
    _, counts, [first, second] = await start(rig, {}, {"query_token": TOKEN + "r"})
    with pytest.raises(NotLocal, match=r"^The worker at .* has another query_token") as raised:
        await first.app.get(counts, await key_of(second.app, counts), remote=True)
    worker = first.worker
    described = "\n".join(describe._text(worker.plan, worker.context.settings))
    assert "A query was refused" in caplog.text and "queries" in described
    shown = (caplog.text, raised.value, first.app.status(), worker.context.settings, worker.membership.describe())
    assert TOKEN not in repr(shown) + described


async def test_what_one_connection_sent_opens_no_other(rig):
    *_, [worker] = await start(rig, {})
    async with Caller(worker) as honest:
        await honest.greet()
        assert (await honest.ask(EVERYTHING)).rows
    assert TOKEN.encode() not in honest.written
    for data in (honest.written, b"GET / HTTP/1.1\r\n\r\n", b"asyq\2" + bytes(64)):
        async with Caller(worker) as stranger:
            stranger.write(data)
            assert len(await stranger.rest()) <= queries.PREAMBLE.size + queries.GREETING.size + queries.SIGNATURE_BYTES
    async with Caller(worker) as of_another_group:
        with pytest.raises(ConnectionError, match="another worker listens there"):
            await of_another_group.greet("other")


async def test_a_request_that_is_unsigned_or_too_long_ends_its_connection(rig):
    *_, [worker] = await start(rig, {})
    unsigned = queries.LENGTH.pack(len(EVERYTHING)) + EVERYTHING + bytes(queries.SIGNATURE_BYTES)
    for data in (unsigned, queries.LENGTH.pack(queries.LONGEST_REQUEST + 1)):
        async with Caller(worker) as caller:
            await caller.greet()
            caller.write(data)
            assert await caller.rest() == b""


async def test_a_request_that_makes_no_sense_is_declined(rig):
    *_, [worker] = await start(rig, {})
    async with Caller(worker) as caller:
        await caller.greet()
        assert "does not know this kind of query" in (await caller.ask(b"\xc1")).reason
        assert "no store or table" in (await caller.ask(queries.encode(queries.Get(".parked", [0], b"")))).reason
        assert not (await caller.ask(queries.encode(queries.Get("counts", [99], b"")))).final


async def test_idle_strangers_make_way_for_a_worker(rig):
    *_, [worker] = await start(rig, {})
    idle = [await Caller(worker).__aenter__() for _ in range(MOST_UNPROVEN)]
    async with Caller(worker) as caller:
        await caller.greet()
        assert (await caller.ask(EVERYTHING)).rows
    await idle[0].rest()
    for each in idle:
        each.writer.close()


@pytest.mark.parametrize(
    ("answer", "error", "message"),
    [
        (b"HTTP/1.1 307 Temporary Redirect\r\nLocation: /elsewhere\r\n\r\n", ConnectionError, "is no worker"),
        (b"asyq\2" + bytes(32), Refusal, "speaks version 2"),
        (b"asyq\1" + bytes(32) + b"s" * 32, Refusal, "another query_token"),
    ],
    ids=["redirect", "newer", "unsigned"],
)
async def test_an_asker_believes_only_a_worker_with_the_token(answer, error, message):
    ours, theirs = socket.socketpair()
    with theirs:
        theirs.sendall(answer)
        channel = Channel(*await asyncio.open_connection(sock=ours))
        with pytest.raises(error, match=message):
            await channel.greet(TOKEN, bytes(16))
        channel.close()


async def test_keys_and_values_past_the_limits_are_refused_at_once(rig, monkeypatch):
    _, counts, [first, second] = await start(rig, {}, {})
    with pytest.raises(UsageError, match="The key is too long"):
        await first.app.get(counts, "k" * queries.LONGEST_REQUEST, remote=True)
    monkeypatch.setattr(local, "LONGEST_REPLY", 1)
    with pytest.raises(NotLocal, match=r"^The worker at .* remote=True gets at most 1\."):
        await first.app.get(counts, await key_of(second.app, counts), remote=True)


async def test_an_address_that_cannot_work_is_explained(rig):
    topology, _, [first] = await start(rig, {})
    with pytest.raises(AsyncStreamsError, match="Give each worker a query_address of its own"):
        await (clashing := launch(rig, topology, query_address=first.worker.membership.query_address)).started()
    rig._launches.remove(clashing)
    for address in ("http://a:1", "0.0.0.0:7000", "a:70000", "a"):
        with pytest.raises(UsageError, match="query_address"):
            launch(rig, topology, query_address=address)


async def test_an_address_that_is_forwarded_to_this_machine_is_given_out_as_it_is(rig, monkeypatch):
    asked = []

    def create_server(place, create=socket.create_server, **options):
        asked.append(place)
        if place[0]:
            raise OSError(errno.EADDRNOTAVAIL, "Cannot assign requested address")
        return create(("127.0.0.1", 0), **options)

    monkeypatch.setattr(socket, "create_server", create_server)
    *_, [worker] = await start(rig, {"query_address": "127.0.0.1:7070"})
    assert asked == [("127.0.0.1", 7070), ("", 7070)]
    assert worker.worker.membership.query_address.startswith("127.0.0.1:")


async def test_the_harness_opens_no_port():
    topology, counts = counting()
    async with Harness(topology, query_token=TOKEN) as harness:
        await harness.send("in", 1, "a")
        assert await pairs(harness.scan(counts, remote=True)) == [("a", 1)]
        assert not harness._launch.worker.membership.query_address

"""Answers other workers' queries. It has a port of its own, so the dashboard need not be open to the network."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from asyncstreams._api.errors import AsyncStreamsError, NotLocal
from asyncstreams._formats import queries
from asyncstreams._formats.queries import LONGEST_REPLY, LONGEST_REQUEST, Declined, Reply
from asyncstreams._queries.address import listen
from asyncstreams._queries.channel import Channel, Refusal
from asyncstreams._queries.local import LocalReads
from asyncstreams._worker.worker import Worker

log = logging.getLogger("asyncstreams")

MOST_UNPROVEN = 64  # Connections that have yet to show that they hold the token.
_MOST_PROVEN = 512
_ANSWERS_AT_ONCE = 16
_PATIENCE = 5
_IDLE = 60


@asynccontextmanager
async def serving(worker: Worker, reads: LocalReads, token: str) -> AsyncIterator[None]:
    """Enter it before the worker joins its group, which is when it gives out its address."""
    settings = worker.context.settings
    listener, address = await asyncio.to_thread(listen, settings)
    answerer = _Answerer(worker, reads, token, queries.identity(settings.group, address))
    server = await asyncio.start_server(answerer.accept, sock=listener)
    worker.membership.query_address = address
    log.info("Answering other workers' queries at %s", address)
    try:
        yield
    finally:
        server.close()
        await answerer.close()


class _Answerer:
    def __init__(self, worker: Worker, reads: LocalReads, token: str, identity: bytes) -> None:
        self._worker = worker
        self._reads = reads
        self._token = token
        self._identity = identity
        self._talks: dict[Channel, asyncio.Task[None]] = {}
        self._unproven: dict[Channel, None] = {}
        self._turns = asyncio.Semaphore(_ANSWERS_AT_ONCE)
        self._closed = False

    def accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        channel = Channel(reader, writer)

        def forget(_: object) -> None:
            del self._talks[channel]
            self._unproven.pop(channel, None)
            channel.close()

        if self._closed or len(self._talks) - len(self._unproven) >= _MOST_PROVEN:
            channel.close()
            return
        if len(self._unproven) >= MOST_UNPROVEN:  # The oldest goes, so that idle strangers cannot keep a worker out.
            oldest = next(iter(self._unproven))
            del self._unproven[oldest]
            self._talks[oldest].cancel()
        self._unproven[channel] = None
        self._talks[channel] = asyncio.create_task(self._talk(channel))
        self._talks[channel].add_done_callback(forget)

    async def close(self) -> None:
        self._closed = True
        for talk in self._talks.values():
            talk.cancel()
        if self._talks:
            await asyncio.wait(self._talks.values())

    async def _talk(self, channel: Channel) -> None:
        with suppress(OSError):
            try:
                async with asyncio.timeout(_PATIENCE):
                    await channel.admit(self._token, self._identity)
            except Refusal as refusal:
                self._worker.context.warnings.rarely(_Answerer, "A query was refused: whoever asked %s.", str(refusal))
                return
            self._unproven.pop(channel, None)
            while True:
                async with asyncio.timeout(_IDLE):
                    request = await channel.receive(LONGEST_REQUEST)
                async with asyncio.timeout(_PATIENCE), self._turns:
                    await channel.send(_within_limit(await self._answer(request)))

    async def _answer(self, request: bytes) -> Reply:
        try:
            rows = await self._reads.answer(queries.decode_request(request))
        except AsyncStreamsError as error:
            return Declined(str(error), final=not isinstance(error, NotLocal))
        self._worker.queries_answered += 1
        return rows


def _within_limit(reply: Reply) -> bytes:
    message = queries.encode(reply)
    if len(message) <= LONGEST_REPLY:
        return message
    reason = f"One key's rows take {len(message):,} bytes, and a reply holds at most {LONGEST_REPLY:,}."
    return queries.encode(Declined(reason, final=True))

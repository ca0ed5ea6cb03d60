"""A connection between two workers that have both shown that they hold `query_token`.

The token itself is never sent. Both sides make a key of it and of their greetings, and sign every message with that.
So whatever else may listen at a worker's old address cannot learn the token, replay a request or forge an answer.
"""

import asyncio
import hmac
import secrets

from asyncstreams._formats import queries
from asyncstreams._formats.queries import GREETING, LENGTH, MAGIC, PREAMBLE, SIGNATURE_BYTES


class Refusal(Exception):
    """The other side is the worker that was meant, and asking it again would be of no use."""


class Channel:
    """Anything that breaks the protocol raises `ConnectionError`."""

    _key: bytes

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        self._messages = 0

    @property
    def is_open(self) -> bool:
        return not (self._reader.at_eof() or self._writer.is_closing())

    def close(self) -> None:
        self._writer.transport.abort()

    async def greet(self, token: str, identity: bytes) -> None:
        """The asker's side of the opening."""
        ours = self._send_greeting(identity)
        theirs = await self._receive_greeting(identity)
        self._key = queries.connection_key(token, ours, theirs)
        self._writer.write(self._sign(b""))
        if not await self._is_signed(b""):
            raise Refusal("has another query_token. Give every worker of the group the same one")

    async def admit(self, token: str, identity: bytes) -> None:
        """The answerer's side. It signs nothing before the asker has, so a stranger gets nothing to guess against."""
        ours = self._send_greeting(identity)
        theirs = await self._receive_greeting(identity)
        self._key = queries.connection_key(token, theirs, ours)
        if not await self._is_signed(b""):
            self._writer.write(bytes(SIGNATURE_BYTES))
            await self._writer.drain()
            raise Refusal("has another query_token")
        self._writer.write(self._sign(b""))

    async def send(self, message: bytes) -> None:
        self._writer.write(LENGTH.pack(len(message)) + message + self._sign(message))
        await self._writer.drain()

    async def receive(self, longest: int) -> bytes:
        (length,) = LENGTH.unpack(await self._read(LENGTH.size))
        if length > longest:
            raise ConnectionError("its message is too long")
        message = await self._read(length)
        if not await self._is_signed(message):
            raise ConnectionError("its message has a wrong signature")
        return message

    def _send_greeting(self, identity: bytes) -> bytes:
        greeting = GREETING.pack(identity, secrets.token_bytes(16))
        self._writer.write(PREAMBLE.pack(MAGIC, queries.VERSION) + greeting)
        return greeting

    async def _receive_greeting(self, identity: bytes) -> bytes:
        magic, version = PREAMBLE.unpack(await self._read(PREAMBLE.size))
        if magic != MAGIC:
            raise ConnectionError("what listens there is no worker")
        if version != queries.VERSION:
            raise Refusal(f"speaks version {version} of queries, and this one {queries.VERSION}. Finish the deploy")
        greeting = await self._read(GREETING.size)
        if GREETING.unpack(greeting)[0] != identity:
            raise ConnectionError("another worker listens there")
        return greeting

    def _sign(self, message: bytes) -> bytes:
        self._messages += 1
        return queries.signature(self._key, self._messages, message)

    async def _is_signed(self, message: bytes) -> bool:
        return hmac.compare_digest(await self._read(SIGNATURE_BYTES), self._sign(message))

    async def _read(self, size: int) -> bytes:
        try:
            return await self._reader.readexactly(size)
        except asyncio.IncompleteReadError:
            raise ConnectionError("it closed the connection") from None

"""This worker's connections to the others. Each carries one request at a time, and is kept for the next."""

import asyncio
from collections.abc import Container

from asyncstreams._formats import queries
from asyncstreams._formats.queries import LONGEST_REPLY, Reply
from asyncstreams._queries.address import split
from asyncstreams._queries.channel import Channel

_FOR_EACH_WORKER = 8


class _Pool:
    def __init__(self) -> None:
        self.turns = asyncio.Semaphore(_FOR_EACH_WORKER)
        self.idle: list[Channel] = []

    def take(self) -> Channel | None:
        while self.idle:
            channel = self.idle.pop()
            if channel.is_open:
                return channel
            channel.close()
        return None


class Connections:
    def __init__(self, group: str, token: str) -> None:
        self._group = group
        self._token = token
        self._pools: dict[str, _Pool] = {}

    async def ask(self, address: str, request: bytes) -> Reply:
        """Raises `OSError` if the worker cannot be reached, and `Refusal` if it will not talk to this one."""
        if address not in self._pools:
            self._pools[address] = _Pool()
        pool = self._pools[address]
        async with pool.turns:
            channel = pool.take() or await self._open(address)
            try:
                await channel.send(request)
                reply = await channel.receive(LONGEST_REPLY)
            except BaseException:  # Its reply may still come, and would be taken for that of the next request.
                channel.close()
                raise
            if self._pools.get(address) is pool:
                pool.idle.append(channel)
            else:
                channel.close()
        return queries.decode_reply(reply)

    def keep_only(self, addresses: Container[str | None]) -> None:
        for address in [address for address in self._pools if address not in addresses]:
            for channel in self._pools.pop(address).idle:
                channel.close()

    async def _open(self, address: str) -> Channel:
        channel = Channel(*await asyncio.open_connection(*split(address)))
        try:
            await channel.greet(self._token, queries.identity(self._group, address))
        except BaseException:
            channel.close()
            raise
        return channel

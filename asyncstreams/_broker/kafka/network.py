"""Opens all of a worker's connections, a few at a time, and notices when they go silent.

What silences one connection, such as a NAT that forgets its table, usually silences all. Finding that out one timeout
after another takes half a minute, so the first timeout casts doubt on every connection that has been quiet too.

Silence is counted in ticks and not by the clock, so a blocked event loop is never mistaken for a silent broker.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

from asyncstreams._broker.holdups import Holdups
from asyncstreams._broker.kafka.connection import DOUBTED_TIMEOUT, Connection

CONNECT_TIMEOUT = 4.0
_CONNECTS_AT_ONCE = 3  # To one address. A small managed broker accepts four a second.
_TICK = 0.25


class Network:
    def __init__(self) -> None:
        self.holdups = Holdups()
        self._gates: defaultdict[tuple[str, int], asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(_CONNECTS_AT_ONCE)
        )
        self._connections: set[Connection] = set()
        self._ticking: asyncio.TimerHandle | None = None

    async def open(
        self, host: str, port: int, arguments: Mapping[str, Any], on_silence: Callable[[], None] = lambda: None
    ) -> Connection:
        connection = Connection(host, port, **arguments)
        connection.on_silence = on_silence
        async with self._gates[host, port], asyncio.timeout(CONNECT_TIMEOUT):
            await connection.connect()
        self._connections.add(connection)
        self._keep_ticking()
        return connection

    def _keep_ticking(self) -> None:
        if self._ticking is None and self._connections:
            self._ticking = asyncio.get_running_loop().call_later(_TICK, self._tick)

    def _tick(self) -> None:
        self._ticking = None
        for connection in list(self._connections):
            if not connection.is_open or (connection.expiring and not connection.load):
                self._drop(connection)
            elif connection.is_overdue(_TICK):
                if not connection.doubted:
                    connection.on_silence()
                    self._doubt_the_quiet()
                self._drop(connection)
        self._keep_ticking()

    def _doubt_the_quiet(self) -> None:
        recently = time.monotonic() - DOUBTED_TIMEOUT
        for connection in self._connections:
            if connection.heard < recently:
                connection.doubted = True
                if not connection.load:
                    connection.abort()

    def _drop(self, connection: Connection) -> None:
        connection.abort()
        self._connections.discard(connection)

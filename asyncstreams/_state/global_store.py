"""A global table: every key of a topic, on disk behind a bounded cache."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager
from typing import Any

from asyncstreams._codecs import Pending
from asyncstreams._codecs.keys import KeyIndex
from asyncstreams._environment import Offload
from asyncstreams._formats.rows import NO_CLOCK, Row
from asyncstreams._state.scanning import read_page
from asyncstreams._state.sqlite import Corrupt, SqliteStore
from asyncstreams._state.statements import Place

_ENTRY_COST = 200
_REPRIEVES = 100  # The evictions that a value survives while its record waits for a slot. That record may be gone.


class GlobalStore:
    """Values are held under what `keys` makes of their keys, which is also what `get`, `read` and `update` take.

    That cannot be turned back into the key. So where it differs, a row's value starts with the key as the topic has it,
    and the row's due time is that key's length. No file outlives its worker.
    """

    def __init__(self, topic: str, disk: SqliteStore, offload: Offload, budget: int, key_type: Any = bytes) -> None:
        self.topic = topic
        self.keys = KeyIndex(key_type, topic)
        self.disk = disk
        self._offload = offload
        self._budget = budget
        self._values: dict[bytes, bytes | None] = {}
        self._size = 0
        self._complete = True
        self._wanted: dict[bytes, None] = {}
        self._awaited: dict[bytes, int] = {}  # Read for a record that has not come back for it yet.
        self._reading = asyncio.Lock()
        self.damage: asyncio.Queue[Corrupt] = asyncio.Queue()  # For its owner, who fills the file again.
        self.sound = asyncio.Event()  # Lookups wait while it is not. The owner sets it once the file is whole.
        self.sound.set()

    def get(self, key: bytes) -> bytes | None:
        """Raises `Pending` if the key must be read from disk first."""
        if self._complete:
            return self._values.get(key)
        if key in self._values:
            self._awaited.pop(key, None)
            return self._values[key]
        self._wanted[key] = None
        raise Pending(self._read_wanted)

    async def read(self, key: bytes) -> bytes | None:
        while True:
            await self.sound.wait()
            async with self._using_disk():
                if self.sound.is_set():
                    return next((_value(row) for _, _, row in await self._offload(self.disk.load, [key])), None)

    async def page(self, start: Place, end: bytes | None) -> tuple[list[tuple[bytes, bytes]], Place | None]:
        """Some keys and values as the topic has them, and where the next page starts."""
        while True:
            await self.sound.wait()
            async with self._using_disk():
                if self.sound.is_set():
                    rows, resume = await self._offload(read_page, self.disk, b"", start, end, False)
                    as_written = self.keys.as_written
                    return [(key if as_written else row[0][: row[2]], _value(row)) for key, _, row in rows], resume

    async def take_in(self, records: Iterable[tuple[bytes | None, bytes | None]]) -> None:
        """Applies keys and values as the topic has them."""
        values: dict[bytes, bytes | None] = {}
        written: dict[bytes, bytes] = {}
        for key, value in records:
            while key is not None:
                try:
                    index = self.keys.of_bytes(key)
                    values[index] = value
                    if not self.keys.as_written:
                        written[index] = key
                    break
                except Pending as pending:
                    await pending.wait()
        if values:
            await self.update(values, written)

    async def update(self, values: dict[bytes, bytes | None], written: Mapping[bytes, bytes] | None = None) -> None:
        rows = {(key, b""): None if value is None else (value, NO_CLOCK, 0) for key, value in values.items()}
        for index, key in written.items() if written else ():
            if (value := values[index]) is not None:
                rows[index, b""] = (key + value, NO_CLOCK, len(key))
        async with self._using_disk():
            await self._offload(self.disk.write, rows, {})
            self._remember({key: value for key, value in values.items() if self._complete or key in self._values})

    async def _read_wanted(self) -> None:
        await self.sound.wait()
        async with self._using_disk():
            if self.sound.is_set() and (wanted := list(self._wanted)):
                found = await self._offload(self.disk.load, wanted)
                self._remember(dict.fromkeys(wanted) | {key: _value(row) for key, _, row in found})
                for key in wanted:
                    del self._wanted[key]
                    self._awaited[key] = _REPRIEVES

    @asynccontextmanager
    async def _using_disk(self) -> AsyncIterator[None]:
        """Damage ends the block. Nothing stays cached, or reading the topic again would take it back to old values."""
        async with self._reading:
            try:
                yield
            except Corrupt as error:
                self._values = {}
                self._size = 0
                self._complete = False
                self.sound.clear()
                self.damage.put_nowait(error)

    def _remember(self, values: dict[bytes, bytes | None]) -> None:
        if self._size > self._budget:
            self._evict()
        for key, value in values.items():
            self._size += _cost(key, value) - (_cost(key, self._values[key]) if key in self._values else 0)
            self._values[key] = value

    def _evict(self) -> None:
        """Drops the older half, but for the awaited. Else records could push out each other's values for ever."""
        self._complete = False
        self._awaited = {key: left - 1 for key, left in self._awaited.items() if left}
        for key in list(self._values)[: len(self._values) // 2 + 1]:
            if key not in self._awaited:
                self._size -= _cost(key, self._values.pop(key))


def _value(row: Row) -> bytes:
    return row[0][row[2] :]


def _cost(key: bytes, value: bytes | None) -> int:
    return _ENTRY_COST + len(key) + len(value or b"")

"""How the lines of a topic's files become keys and values, for `run --input` and `send` alike."""

import asyncio
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from asyncstreams._api.errors import AsyncStreamsError
from asyncstreams._cli.files import keys
from asyncstreams._cli.files.inputs import File, Supply
from asyncstreams._cli.files.lines import Line, read_lines
from asyncstreams._codecs import take_apart


class Records:
    def __init__(self, supply: Supply) -> None:
        self._supply = supply
        self._keys = keys.KeyWriter(supply.entry.key, supply.topic)
        self._value = take_apart(supply.entry.value)
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="asyncstreams input")
        self._chunks: Iterator[list[Line]] | None = None  # Of the file that is being read.
        self._is_first = True

    def next_lines(self, file: File) -> asyncio.Future[list[Line] | None]:
        """Gives None at the file's end. Only then may another file be asked for."""
        return asyncio.get_running_loop().run_in_executor(self._thread, self._read, file)

    async def split(self, line: bytes) -> tuple[bytes | None, bytes | None]:
        """The key in its topic's format, and the value as JSON. Raises `ValueError` for a line that has no key."""
        is_first, self._is_first = self._is_first, False
        if is_first and line in (b"[", b"{") and self._value.base is not bytes:
            raise ValueError("This is JSON spread over many lines. Put one value on each, as `jq -c` does.")
        return await self._key(line), None if self._value.nullable and line == b"null" else line

    async def _key(self, line: bytes) -> bytes | None:
        if self._supply.key_field is None:
            return None
        try:
            return await self._keys.write(keys.pick(line, self._supply.key_field))
        except keys.NotJson as error:
            if self._supply.entry.kind == "global_table" or self._value.base is bytes:
                raise ValueError(f"It is not JSON: {error}") from None
            return None  # Its value will fail to decode, and in a run the app's error policy applies there.

    def _read(self, file: File) -> list[Line] | None:
        self._chunks = self._chunks or read_lines(file.stream, file.name)
        try:
            lines = next(self._chunks, None)
        except OSError as error:
            raise AsyncStreamsError(f"{file.name} cannot be read: {error.strerror}") from None
        if lines is None:
            self._chunks = None
        return lines

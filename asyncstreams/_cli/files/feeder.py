"""Fills one topic from its files, never more than a chunk or two ahead of the stages that read it."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ThreadPoolExecutor

from asyncstreams._api.errors import AsyncStreamsError
from asyncstreams._broker.protocol import Partition
from asyncstreams._cli.files import keys
from asyncstreams._cli.files.broker import FileBroker
from asyncstreams._cli.files.inputs import File, Supply
from asyncstreams._cli.files.lines import BadLine, Line, read_lines
from asyncstreams._cli.files.origins import header_for
from asyncstreams._codecs import take_apart
from asyncstreams._environment import wall
from asyncstreams._plan import Plan, Stage

_QUIET = 0.2  # Seconds after which a silent pipe counts as caught up, for a source with idle=.


class Feeder:
    def __init__(self, broker: FileBroker, plan: Plan, supply: Supply, began: int) -> None:
        self.supply = supply
        self.count = 0
        self._broker = broker
        self._partition = Partition(supply.topic, 0)
        self._keys = keys.KeyWriter(supply.entry, supply.topic)
        self._began = began
        self._value = take_apart(supply.entry.value)
        self._downstream = [Partition(topic, 0) for topic in _read_downstream(plan, supply)]
        self._is_written_too = supply.topic in plan.sinks or _has_dynamic_sink(plan)
        self._carries_place = self._is_written_too or bool(self._downstream)
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="asyncstreams input")
        self._last_offset = 0
        self._expect_more(supply.entry.kind != "global_table")

    async def run(self) -> None:
        """Returns when the last line has been fetched."""
        for file in self.supply.files:
            base = self._last_offset
            self._broker.origins.begin_file(self.supply.topic, base, file.name)
            async for lines in self._chunks(file):
                await self._room()
                await self._append(file, base, lines)
        self.end()
        await self._room()

    def end(self) -> None:
        self._expect_more(False)

    async def _chunks(self, file: File) -> AsyncIterator[list[Line]]:
        chunks = read_lines(file.stream, file.name)
        while True:
            reading = asyncio.get_running_loop().run_in_executor(self._thread, _next, chunks, file)
            if self.supply.entry.idle and file.is_pipe:
                done, _ = await asyncio.wait([reading], timeout=_QUIET)
                self._expect_more(bool(done))
            if (lines := await reading) is None:
                return
            yield lines

    async def _room(self) -> None:
        cluster = self._broker.cluster
        for partition in (self._partition, *self._downstream):
            await cluster.wait_fetched(self._broker.group, partition, cluster.end_offset(partition))

    async def _append(self, file: File, base: int, lines: list[Line]) -> None:
        timestamp = self._timestamp(file)
        for number, line in lines:
            try:
                key = await self._key(line, first=not self.count)
            except ValueError as error:
                raise BadLine(file.name, number, str(error)) from None
            if self._broker.origins.is_written(self.supply.topic):  # No plan shows what a handler sends.
                self._is_written_too = self._carries_place = True
            value = None if self._value.nullable and line == b"null" else line
            record = (key, value, timestamp, header_for(file.name, number) if self._carries_place else ())
            self._last_offset = base + number
            self._broker.store(self._partition, [record], None if self._is_written_too else self._last_offset)
            self.count += 1

    async def _key(self, line: bytes, *, first: bool) -> bytes | None:
        if first and line in (b"[", b"{") and self._value.base is not bytes:
            raise ValueError("This is JSON spread over many lines. Put one value on each, as `jq -c` does.")
        if self.supply.key_field is None:
            return None
        try:
            return await self._keys.write(keys.pick(line, self.supply.key_field))
        except keys.NotJson as error:
            if self.supply.entry.kind == "global_table" or self._value.base is bytes:
                raise ValueError(f"It is not JSON: {error}") from None
            return None  # Its source will fail to decode it, and there the app's error policy applies.

    def _timestamp(self, file: File) -> int:
        """What stands in for Kafka's timestamp. Tables come before all else, and files are repeatable."""
        if self.supply.entry.kind != "source":
            return 0
        return wall() if file.is_pipe else self._began

    def _expect_more(self, expected: bool) -> None:
        """While more is expected, a task with several inputs waits for this one, so that their order is repeatable."""
        self._broker.cluster.expect_more(self._partition, expected)


def _next(chunks: Iterator[list[Line]], file: File) -> list[Line] | None:
    try:
        return next(chunks, None)
    except OSError as error:
        raise AsyncStreamsError(f"{file.name} cannot be read: {error.strerror}") from None


def _has_dynamic_sink(plan: Plan) -> bool:
    return any(node.kind == "sink" and not node.topic for stage in plan.stages for node in stage.nodes)


def _read_downstream(plan: Plan, supply: Supply) -> list[str]:
    """The topics through which the supply's records go on to other stages."""
    readers = {topic: stage for stage in plan.stages for topic in stage.topics}
    own = [stage for stage in plan.stages if any(entry is supply.entry for _, entry in stage.entries)]
    stages: list[Stage] = list(own)
    topics: list[str] = []
    for stage in stages:
        for node in stage.nodes:
            if node.topic in readers and node.topic not in topics:
                topics.append(node.topic)
                stages.append(readers[node.topic])
    # A stage that follows event time may be waiting for this very feeder.
    return [topic for topic in topics if not (readers[topic] in own and readers[topic].timed)]

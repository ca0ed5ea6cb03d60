"""Fills one topic from its files, never more than a chunk or two ahead of the stages that read it."""

import asyncio
import logging
from collections.abc import AsyncIterator

from asyncstreams._broker.protocol import Partition
from asyncstreams._cli.files.broker import FileBroker
from asyncstreams._cli.files.inputs import File, Supply
from asyncstreams._cli.files.lines import BadLine, Line
from asyncstreams._cli.files.origins import header_for
from asyncstreams._cli.files.records import Records
from asyncstreams._environment import wall
from asyncstreams._plan import Input, Plan, Stage

log = logging.getLogger("asyncstreams.cli")

_QUIET = 0.2  # Seconds after which a silent pipe counts as caught up, for a source with idle=.


class Feeder:
    def __init__(self, broker: FileBroker, plan: Plan, supply: Supply, began: int) -> None:
        self.supply = supply
        self.count = 0
        self.is_global = supply.entry.kind == "global_table"
        self._broker = broker
        self._partition = Partition(supply.topic, 0)
        self._records = Records(supply)
        self._began = began
        self._downstream = [Partition(topic, 0) for topic in read_downstream(plan, supply.entry)]
        self._is_written_too = supply.topic in plan.sinks or plan.chooses_topics
        self._carries_place = self._is_written_too or bool(self._downstream)
        self._last_offset = 0
        self._expect_more(not self.is_global)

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
        while True:
            reading = self._records.next_lines(file)
            if self.supply.entry.idle and file.is_pipe:
                done, _ = await asyncio.wait([reading], timeout=_QUIET)
                self._expect_more(bool(done))
            if (lines := await reading) is None:
                return
            yield lines

    async def _room(self) -> None:
        await self._broker.until_fetched([self._partition, *self._downstream])

    async def _append(self, file: File, base: int, lines: list[Line]) -> None:
        timestamp = self._timestamp(file)
        for number, line in lines:
            try:
                key, value = await self._records.split(line)
            except ValueError as error:
                raise BadLine(file.name, number, str(error)) from None
            if self._broker.origins.is_written(self.supply.topic):  # No plan shows what a handler sends.
                self._is_written_too = self._carries_place = True
            record = (key, value, timestamp, header_for(file.name, number) if self._carries_place else ())
            self._last_offset = base + number
            self._broker.store(self._partition, [record], None if self._is_written_too else self._last_offset)
            self.count += 1

    def _timestamp(self, file: File) -> int:
        """What stands in for Kafka's timestamp. Tables come before all else, and files are repeatable."""
        if self.supply.entry.kind != "source":
            return 0
        return wall() if file.is_pipe else self._began

    def _expect_more(self, expected: bool) -> None:
        """While more is expected, a task with several inputs waits for this one, so that their order is repeatable."""
        self._broker.cluster.expect_more(self._partition, expected)


def read_downstream(plan: Plan, source: Input) -> list[str]:
    """The topics through which the source's records go on to other stages."""
    readers = {topic: stage for stage in plan.stages for topic in stage.topics}
    own = [stage for stage in plan.stages if any(entry is source for _, entry in stage.entries)]
    stages: list[Stage] = list(own)
    topics: list[str] = []
    for stage in stages:
        for node in stage.nodes:
            if node.topic in readers and node.topic not in topics:
                topics.append(node.topic)
                stages.append(readers[node.topic])
    # A stage that follows event time may be waiting for this very feeder.
    return [topic for topic in topics if not (readers[topic] in own and readers[topic].timed)]


def feeders_of(broker: FileBroker, plan: Plan, supplies: list[Supply]) -> list[Feeder]:
    """Also makes the sources."""
    for topic in [*broker.sources.named, *(supply.topic for supply in supplies)]:
        broker.cluster.create_topic(topic, 1)
    for topic in broker.sources.named.keys() - {supply.topic for supply in supplies} - set(plan.sinks):
        log.warning("No --input feeds %s, so it is empty.", topic)
    began = wall()
    return [Feeder(broker, plan, supply, began) for supply in supplies]

"""The in-memory broker, changed to keep nothing that will not be read again.

One worker runs once and is never replaced, so there is nobody to fence and nothing to restore. The producer therefore
needs no transactions, which could time out behind a slow reader of standard output. It prints what is meant for
sinks, logs dead letters, drops changelogs, and stores only what a stage of this app is still to read.
"""

import asyncio
import logging
from collections import Counter
from collections.abc import AsyncGenerator, Collection, Mapping, Sequence

from asyncstreams._api.errors import AsyncStreamsError
from asyncstreams._api.record import Record
from asyncstreams._broker.memory import MemoryBroker, MemoryCluster, Stored
from asyncstreams._broker.protocol import Committed, Fetched, Outgoing, Partition, Producer, Refused
from asyncstreams._cli.files.inputs import Sources
from asyncstreams._cli.files.keys import KeyWriter
from asyncstreams._cli.files.lines import LONGEST
from asyncstreams._cli.files.origins import Origins
from asyncstreams._cli.files.printer import Printer
from asyncstreams._cli.words import printable
from asyncstreams._config.settings import Settings
from asyncstreams._formats import letters, names
from asyncstreams._plan import Plan

log = logging.getLogger("asyncstreams.cli")


class FileBroker(MemoryBroker):
    as_json = True  # Whether its sources and sinks hold JSON, whatever their codecs.
    unit = "line"  # What the summary counts as input.

    def __init__(self, plan: Plan, settings: Settings) -> None:
        self.cluster = MemoryCluster(max_message_bytes=5 * LONGEST)
        super().__init__(self.cluster, settings)
        self.group = settings.group
        self.sources = Sources(plan)
        self.origins = Origins()
        self.printer = Printer()
        self.dead_letters = 0
        self._dead_letter = settings.dead_letter
        self._sinks = plan.sinks
        self._repartitions = {topic for stage in plan.stages for topic in stage.feeds}
        self._transactional_ids: set[str] = set()
        self._dropped: Counter[Partition] = Counter()

    async def producer(self, transactional_id: str | None = None) -> Producer:
        if transactional_id in self._transactional_ids:
            raise Refused("A task was restarted, which this kind of run cannot survive: it keeps no changelogs.")
        self._transactional_ids.update([transactional_id] if transactional_id else [])
        return _Producer(self)

    async def topic_config(self, topic: str) -> dict[str, str]:
        """Outputs are printed, so none is too old to keep. A table's rows all have the time 0."""
        return await super().topic_config(topic) | {"retention.ms": "-1"}

    async def read(
        self, partition: Partition, start: int, end: int | None, *, committed: bool = True
    ) -> AsyncGenerator[Fetched, None]:
        """Global tables are read this way. Their progress is noted as if the group had fetched them."""
        async for fetched in super().read(partition, start, end, committed=committed):
            yield fetched
            self.cluster.note_fetch(self.group, partition, fetched.position)

    def store(self, partition: Partition, records: Sequence[Outgoing], offset: int | None = None) -> int:
        """Appends the records, and deletes those that have been fetched."""
        self.cluster.trim(partition, self.cluster.fetch_position(self.group, partition))
        end = self.cluster.write(self.cluster.log(partition), records, offset=offset)
        if offset is None:
            self.origins.remember(partition.topic, records, end)
        return end

    async def route(self, partition: Partition, records: Sequence[Outgoing]) -> int:
        """Returns the offset after the records."""
        topic = partition.topic
        if topic in self._repartitions or topic == names.manifest(self.group):
            return self.store(partition, records)
        self._dropped[partition] += len(records)
        if topic == self._dead_letter:
            records = [record for record in records if not self._show_letter(record)]
        if records and (topic in self._sinks or not names.is_internal(self.group, topic)):
            await self._print(topic, records)
            if self._is_read_too(topic):
                return self.store(partition, await self._rekeyed(topic, records))
        return self._dropped[partition]

    async def until_fetched(self, partitions: Sequence[Partition]) -> None:
        for partition in partitions:
            await self.cluster.wait_fetched(self.group, partition, self.cluster.end_offset(partition))

    async def _print(self, topic: str, records: Sequence[Outgoing]) -> None:
        self.printer.add(topic, records)

    def _place_of(self, record: Record[bytes | None, bytes | None]) -> str:
        return self.origins.find(record.topic, record.offset, record.headers) or record.topic

    def _is_read_too(self, topic: str) -> bool:
        return topic in self.sources.named or (topic not in self._sinks and self.sources.find(topic) is not None)

    async def _rekeyed(self, topic: str, records: Sequence[Outgoing]) -> list[Outgoing]:
        """Sinks write keys as JSON here, and the source that reads them back expects its own format."""
        if (entry := self.sources.find(topic)) is None:
            return list(records)
        writer = KeyWriter(entry.key, topic)
        try:
            return [(await writer.write(key or b"null"), value, time, headers) for key, value, time, headers in records]
        except ValueError as error:
            raise AsyncStreamsError(f"The app writes to {topic} what it cannot read back. {error}") from None

    def _show_letter(self, record: Outgoing) -> bool:
        if (found := letters.decode(Stored(0, *record, 0))) is None:
            return False
        letter = found[1]
        place = self._place_of(letter.record)
        error = printable(" ".join(letter.error.split()))
        log.warning("Dead letter from %s: step %s failed with %s", place, letter.step, error)
        self.dead_letters += 1
        return True


class _Producer:
    def __init__(self, broker: FileBroker) -> None:
        self._broker = broker

    async def settle(self, reads: Collection[Partition], writes: Collection[Partition]) -> None:
        pass

    async def send(self, batches: Mapping[Partition, Sequence[Outgoing]]) -> Mapping[Partition, int]:
        ends = {partition: await self._broker.route(partition, records) for partition, records in batches.items()}
        await self._broker.printer.flush()
        return ends

    async def commit(self, offsets: Mapping[Partition, Committed]) -> None:
        for partition, committed in offsets.items():
            self._broker.cluster.set_committed(self._broker.group, partition, committed)
        await asyncio.sleep(0)

    async def close(self) -> None:
        pass

"""Sends dead letters back to their stages. Each letter and the mark that says so go in one transaction."""

from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing

from asyncstreams._broker.protocol import Broker, Incoming, Outgoing, Partition, TopicSpec
from asyncstreams._errors import AsyncStreamsError, UsageError
from asyncstreams._formats import letters, names
from asyncstreams._record import DeadLetter
from asyncstreams._runtime.catalog import COMPACTED, Catalog
from asyncstreams._runtime.layout import Layout
from asyncstreams._settings import Settings

_LETTERS_A_TRANSACTION = 500


class Replay:
    def __init__(self, broker: Broker, catalog: Catalog, settings: Settings, wall: Callable[[], int]) -> None:
        if settings.dead_letter is None:
            raise UsageError("There is nothing to replay, since no dead_letter topic is set.")
        self._topic = settings.dead_letter
        self._broker = broker
        self._catalog = catalog
        self._settings = settings
        self._wall = wall
        self._marks = Partition(names.replayed(settings.group), 0)

    async def waiting(
        self, where: Callable[[DeadLetter], object] | None
    ) -> AsyncIterator[tuple[bytes, Incoming, DeadLetter]]:
        """This group's letters that have not been replayed, each with its mark's key and its record."""
        counts, group = await self._broker.topics(), self._settings.group
        partitions = [Partition(self._topic, number) for number in range(counts.get(self._topic, 0))]
        ends = await self._broker.end_offsets(partitions, committed=True) if partitions else {}
        marked: set[bytes | None] = set()
        if self._marks.topic in counts:
            end = (await self._broker.end_offsets([self._marks], committed=False))[self._marks]
            marked = {record.key async for record in self._records(self._marks, end)}
        for partition in partitions:
            async for record in self._records(partition, ends[partition]):
                mark = letters.replayed_key(*partition, record)
                found = None if mark in marked else letters.decode(record)
                if found and found[0] == group and (where is None or where(found[1])):
                    yield mark, record, found[1]

    async def run(self, where: Callable[[DeadLetter], object] | None) -> int:
        counts = await self._broker.topics()
        layout = Layout(self._catalog.plan, self._settings, counts)
        specs = await self._catalog.replay_specs(layout, [topic for topic in layout.inputs if topic in counts], counts)
        await self._catalog.ensure([*specs, TopicSpec(self._marks.topic, 1, COMPACTED)], counts, grow=True)
        # This fences any other replay, so the marks that are read next are final.
        producer = await self._broker.producer(names.replay_transactional_id(self._settings.group))
        batches: defaultdict[Partition, list[Outgoing]] = defaultdict(list)
        count = size = 0
        try:
            async for mark, record, letter in self.waiting(where):
                origin, now = letter.record, self._wall()
                if origin.topic not in layout.inputs or origin.partition >= counts.get(origin.topic, 0):
                    raise AsyncStreamsError(
                        f"A dead letter came from {origin.topic}[{origin.partition}], which this topology does not "
                        "read. Leave such letters out with a filter."
                    )
                target = Partition(names.replay(self._settings.group, origin.topic), origin.partition)
                batches[target].append((record.key, record.value, now, record.headers))
                batches[self._marks].append((mark, b"", now, ()))
                count, size = count + 1, size + len(record.value or b"")
                if count % _LETTERS_A_TRANSACTION == 0 or size > 8 << 20:
                    await producer.send(batches)
                    await producer.commit({})
                    batches, size = defaultdict(list), 0
            if batches:
                await producer.send(batches)
                await producer.commit({})
        finally:
            await producer.close()
        return count

    async def _records(self, partition: Partition, end: int) -> AsyncIterator[Incoming]:
        start = (await self._broker.start_offsets([partition]))[partition]
        async with aclosing(self._broker.read(partition, start, end)) as batches:
            async for fetched in batches:
                for record in fetched.records:
                    yield record

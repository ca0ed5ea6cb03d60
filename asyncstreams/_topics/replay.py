"""Sends dead letters back to their stages. Each letter and the mark that says so go in one transaction."""

from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing

from asyncstreams._api.errors import AsyncStreamsError, BrokerError, UsageError
from asyncstreams._api.record import DeadLetter
from asyncstreams._broker.protocol import Broker, Fenced, Incoming, Outgoing, Partition, TopicSpec
from asyncstreams._config.settings import Settings
from asyncstreams._formats import letters, names
from asyncstreams._topics.internal import COMPACTED, InternalTopics
from asyncstreams._topics.layout import Layout

_LETTERS_A_TRANSACTION = 500
_BYTES_A_TRANSACTION = 8 << 20


class Replay:
    """Letters that were written before `since`, in epoch milliseconds, are left alone."""

    def __init__(
        self, broker: Broker, topics: InternalTopics, settings: Settings, wall: Callable[[], int], *, since: int = 0
    ) -> None:
        if settings.dead_letter is None:
            raise UsageError("There is nothing to replay, since no dead_letter topic is set.")
        self._topic = settings.dead_letter
        self._broker = broker
        self._catalog = topics
        self._settings = settings
        self._wall = wall
        self._since = since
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
                found = None if mark in marked or record.timestamp < self._since else letters.decode(record)
                if found and found[0] == group and (where is None or where(found[1])):
                    yield mark, record, found[1]

    async def run(self, where: Callable[[DeadLetter], object] | None) -> int:
        layout = await self._prepare()
        count = 0
        try:
            # This fences any other replay, so the marks that are read next are final.
            producer = await self._broker.producer(names.replay_transactional_id(self._settings.group))
            try:
                targets = layout.partitions([topic for topic, feed in layout.feeds.items() if feed.replays])
                await producer.settle([], [self._marks, *targets])
                async for batches in self._transactions(layout, where):
                    await producer.send(batches)
                    await producer.commit({})
                    count += len(batches[self._marks])
            finally:
                await producer.close()
        except Fenced:
            raise BrokerError(
                f"Another replay of {self._settings.group} took over, after this one had sent {count} letters. "
                "Run it again for any that are left: no letter is sent twice."
            ) from None
        return count

    async def _prepare(self) -> Layout:
        counts = await self._broker.topics()
        layout = Layout(self._catalog.plan, self._settings, counts)
        specs = await self._catalog.replay_specs(layout, [topic for topic in layout.inputs if topic in counts], counts)
        await self._catalog.ensure([*specs, TopicSpec(self._marks.topic, 1, COMPACTED)], counts, grow=True)
        return layout

    async def _transactions(
        self, layout: Layout, where: Callable[[DeadLetter], object] | None
    ) -> AsyncIterator[dict[Partition, list[Outgoing]]]:
        """The waiting letters and their marks, a transaction's worth at a time."""
        batches: defaultdict[Partition, list[Outgoing]] = defaultdict(list)
        size = 0
        async for mark, record, letter in self.waiting(where):
            now = self._wall()
            batches[self._target(layout, letter)].append((record.key, record.value, now, record.headers))
            batches[self._marks].append((mark, b"", now, ()))
            size += len(record.value or b"")
            if len(batches[self._marks]) == _LETTERS_A_TRANSACTION or size > _BYTES_A_TRANSACTION:
                yield batches
                batches, size = defaultdict(list), 0
        if batches:
            yield batches

    def _target(self, layout: Layout, letter: DeadLetter) -> Partition:
        origin = letter.record
        if origin.topic not in layout.inputs or origin.partition >= layout.counts.get(origin.topic, 0):
            raise AsyncStreamsError(
                f"A dead letter came from {origin.topic}[{origin.partition}], which this topology does not read. "
                "Leave such letters out with a filter."
            )
        return Partition(names.replay(self._settings.group, origin.topic), origin.partition)

    async def _records(self, partition: Partition, end: int) -> AsyncIterator[Incoming]:
        start = (await self._broker.start_offsets([partition]))[partition]
        async with aclosing(self._broker.read(partition, start, end)) as batches:
            async for fetched in batches:
                for record in fetched.records:
                    yield record

"""Carries a seek out. If the app has transactions, all of it is one, so an interrupted seek has changed nothing."""

import asyncio
from contextlib import aclosing

from asyncstreams._api.errors import AsyncStreamsError
from asyncstreams._broker.protocol import Broker, Committed, Partition, Producer
from asyncstreams._cli.asking import refuse_while_running
from asyncstreams._cli.daily.reading import batches
from asyncstreams._cli.daily.seek_plan import Changes, Planner
from asyncstreams._config.settings import Settings
from asyncstreams._environment import wall
from asyncstreams._formats import names, progress
from asyncstreams._formats.progress import Progress
from asyncstreams._task.stored_progress import write_spill
from asyncstreams._task.topic_marks import TopicMarks
from asyncstreams._topics.layout import Layout

UNMOVED = "Nothing was moved"

_METADATA_LIMIT = 4096
_FENCED_AT_ONCE = 16


async def carry_out(broker: Broker, settings: Settings, layout: Layout, planner: Planner, shown: Changes) -> None:
    await refuse_while_running(broker, settings, UNMOVED)
    producer = await _fence(broker, layout)
    changes = await planner.plan(fenced=True)
    if (changes.before, changes.parked, changes.unread) != (shown.before, shown.parked, shown.unread):
        raise AsyncStreamsError(f"{settings.group} has made progress since the plan was shown. {UNMOVED}. Seek again.")
    marks = TopicMarks(broker)
    await marks.learn(list(changes.after))
    offsets = {}
    for partition, new in changes.after.items():
        spiller = producer if layout.feeds[partition.topic].stage.transactional else None
        metadata = await _metadata(broker, spiller, settings.group, partition, new, marks.of(partition))
        offsets[partition] = Committed(new.offset, metadata)
    if producer is None:
        return await broker.set_committed(offsets)
    for task in changes.parked:
        if task in changes.after and not changes.after[task].parked:
            await _empty(broker, producer, Partition(names.parked(settings.group, task.topic), task.number))
    await refuse_while_running(broker, settings, UNMOVED)  # Kafka does not check this for a transaction.
    await producer.commit(offsets)
    await broker.committed(list(offsets), settled=True)  # So that whatever runs next sees them.
    return None


async def _fence(broker: Broker, layout: Layout) -> Producer | None:
    """Ends what killed or frozen workers have left open, and gives a producer if any task has one."""
    topics = [topic for topic in layout.inputs if layout.feeds[topic].stage.transactional]
    inputs = layout.partitions(topics)
    turns = asyncio.Semaphore(_FENCED_AT_ONCE)

    async def fence(partition: Partition) -> Producer:
        async with turns:
            return await broker.producer(names.transactional_id(layout.group, *partition))

    async def settle(partition: Partition, producer: Producer) -> None:
        """Only the first to fence a task can learn that Kafka has lost its commit."""
        unit = layout.unit_with(partition.topic)
        if partition.topic == unit[0]:
            reads = [Partition(topic, partition.number) for topic in unit]
            await producer.settle(reads, layout.written_by(layout.feeds[partition.topic].stage, partition))

    producers = await asyncio.gather(*map(fence, inputs))  # All come first, since one id may hold another's offsets.
    await asyncio.gather(*map(settle, inputs, producers))
    await asyncio.gather(*(producer.close() for producer in producers[1:]))
    return producers[0] if producers else None


async def _metadata(
    broker: Broker, producer: Producer | None, group: str, partition: Partition, new: Progress, mark: int
) -> str:
    """As in a task's own commit, finished records are forgotten for lack of room only without transactions."""
    if producer is None:
        return progress.encode_within(new, _METADATA_LIMIT, mark)
    detail = progress.encode_detail(new)
    if len(metadata := progress.encode(new, detail, mark)) <= _METADATA_LIMIT:
        return metadata
    limit = int((await broker.topic_config(names.progress(group)))["max.message.bytes"])
    spill = await write_spill(producer, group, partition, detail, max_message_bytes=limit, now=wall())
    return progress.encode(new, spill, mark)


async def _empty(broker: Broker, producer: Producer, changelog: Partition) -> None:
    """Writes a tombstone for every row, which workers' local files then follow."""
    start = (await broker.start_offsets([changelog]))[changelog]
    end = (await broker.end_offsets([changelog], committed=False))[changelog]
    async with aclosing(batches(broker, changelog, start, end)) as reading:
        async for records in reading:
            if keys := {record.key for record in records if record.value is not None}:
                await producer.send({changelog: [(key, None, wall(), ()) for key in keys]})

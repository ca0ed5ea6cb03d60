"""A topic's committed records, read from outside the group."""

import logging
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing

from asyncstreams._api.errors import BrokerError
from asyncstreams._broker.protocol import Broker, Incoming, OutOfRange, Partition
from asyncstreams._cli.times import END, START
from asyncstreams._config.settings import Settings, nearest

log = logging.getLogger("asyncstreams.cli")


def partitions_of(topic: str, counts: Mapping[str, int], settings: Settings) -> list[Partition]:
    if topic not in counts:
        hint = nearest(topic, counts, cutoff=0.8) or " `asyncstreams create` makes the app's topics."
        raise BrokerError(f"{topic} does not exist on {settings.brokers}, or this client may not see it.{hint}")
    return [Partition(topic, number) for number in range(counts[topic])]


async def offsets_at(broker: Broker, partitions: Sequence[Partition], time: int) -> dict[Partition, int]:
    if time == START:
        return await broker.start_offsets(partitions)
    if time == END:
        return await broker.end_offsets(partitions, committed=True)
    return await broker.offsets_at(partitions, time)


async def spans(broker: Broker, partitions: Sequence[Partition], since: int = START) -> dict[Partition, range]:
    """The offsets from a time to the present end. Timestamps are in no order, so no earlier end is safe."""
    starts = await offsets_at(broker, partitions, since)
    ends = await broker.end_offsets(partitions, committed=True)
    return {partition: range(starts[partition], ends[partition]) for partition in partitions}


async def batches(
    broker: Broker, partition: Partition, start: int, end: int | None
) -> AsyncGenerator[Sequence[Incoming], None]:
    """Goes on, with a warning, when retention overtakes it."""
    while True:
        try:
            async with aclosing(broker.read(partition, start, end)) as reading:
                async for fetched in reading:
                    start = fetched.position
                    yield fetched.records
            return
        except OutOfRange:
            first = (await broker.start_offsets([partition]))[partition]
            if first <= start:
                raise
            log.warning("Offsets %d to %d of %s were deleted before they were read.", start, first - 1, partition)
            start = first


def within(records: Sequence[Incoming], since: int, until: int) -> list[Incoming]:
    return [record for record in records if since <= max(START, record.timestamp) < until]

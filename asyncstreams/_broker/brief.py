"""Brief uses of a broker: a connection for one block, and a producer for one write."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from asyncstreams._broker.protocol import Broker, Outgoing, Partition


@asynccontextmanager
async def opened(broker: Broker) -> AsyncIterator[Broker]:
    """The broker is closed even if it fails to start."""
    try:
        await broker.start()
        yield broker
    finally:
        await broker.close()


async def write_once(broker: Broker, partition: Partition, records: Sequence[Outgoing]) -> int:
    """Returns the offset after the records. A failed write is not repeated."""
    producer = await broker.producer()
    try:
        return (await producer.send({partition: records}))[partition]
    finally:
        await producer.close()

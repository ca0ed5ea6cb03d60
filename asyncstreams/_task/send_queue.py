"""Records on their way to the broker outside any transaction, each with someone waiting for it.

A producer runs one call at a time, so whatever arrives during one call shares the next, and nothing lingers. Each
record has a caller that waits, which is what bounds the queue.

A refusal fails a whole call and does not say what else of it was written. So a topic shares calls with others only
once it has taken a record, and a missing ACL neither fails nor repeats what is sent elsewhere.
"""

import asyncio
import contextvars
from functools import partial
from typing import NamedTuple

from asyncstreams._api.errors import BrokerError
from asyncstreams._broker.protocol import Broker, Outgoing, Partition
from asyncstreams._core.job import Output
from asyncstreams._task.outage import Outage
from asyncstreams._task.plain_producer import PlainProducer


class _Entry(NamedTuple):
    output: Output
    acknowledged: asyncio.Future[None]


class SendQueue:
    """It has no producer until its first record."""

    def __init__(self, broker: Broker, outage: Outage) -> None:
        self.sent = 0
        self._outage = outage
        self._waiting: dict[asyncio.Future[None], Output] = {}
        self._proven: set[str] = set()  # The topics whose last records were taken.
        self._producer = PlainProducer(broker)
        self._sending: asyncio.Task[None] | None = None

    def add(self, output: Output, acknowledged: asyncio.Future[None]) -> None:
        """Once the future is done, the record is not sent any more."""
        self._waiting[acknowledged] = output
        if self._sending is None or self._sending.done():
            context = contextvars.Context()  # The producer outlives the handler that first needs it.
            self._sending = asyncio.Task(self._send_all(), context=context, name="asyncstreams sender")

    def withdraw(self, acknowledged: asyncio.Future[None]) -> None:
        self._waiting.pop(acknowledged, None)

    async def close(self) -> None:
        if self._sending:
            self._sending.cancel()
            await asyncio.wait([self._sending])
        await self._producer.close()

    async def _send_all(self) -> None:
        while self._waiting:
            taken, self._waiting = self._waiting, {}
            await self._deliver([_Entry(output, acknowledged) for acknowledged, output in taken.items()])

    async def _deliver(self, entries: list[_Entry]) -> None:
        calls: dict[str | None, list[_Entry]] = {}
        for entry in entries:
            topic = entry.output.partition.topic
            calls.setdefault(None if topic in self._proven else topic, []).append(entry)
        for together in calls.values():
            try:
                await self._outage.outlast(partial(self._send, together))
            except Exception as error:
                await self._producer.close()
                await self._refused(together, error)

    async def _refused(self, entries: list[_Entry], error: Exception) -> None:
        topics = {entry.output.partition.topic for entry in entries}
        self._proven -= topics
        if len(topics) > 1:
            await self._deliver(entries)
            return
        for _, acknowledged in entries:
            if not acknowledged.done():
                refusal = BrokerError(str(error))
                refusal.__cause__ = error
                acknowledged.set_exception(refusal)

    async def _send(self, entries: list[_Entry]) -> None:
        """After a failure all that is still wanted is sent again, so each key repeats a suffix."""
        if all(entry.acknowledged.done() for entry in entries):
            return
        await self._producer.connect()  # First, since callers may give up meanwhile.
        wanted = [entry for entry in entries if not entry.acknowledged.done()]
        batches: dict[Partition, list[Outgoing]] = {}
        for output, _ in wanted:
            record = (output.key, output.value, output.timestamp, output.headers)
            batches.setdefault(output.partition, []).append(record)
        await self._producer.send(batches)
        self.sent += len(wanted)
        self._proven.update(partition.topic for partition in batches)
        for _, acknowledged in wanted:
            if not acknowledged.done():
                acknowledged.set_result(None)

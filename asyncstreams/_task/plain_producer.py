"""A producer without transactions, which is made when it is first needed and again after a failure."""

from collections.abc import Mapping, Sequence

import anyio

from asyncstreams._broker.protocol import Broker, Fenced, Outgoing, Partition, Producer, Unavailable


class PlainProducer:
    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._producer: Producer | None = None

    async def connect(self) -> Producer:
        self._producer = self._producer or await self._broker.producer()
        return self._producer

    async def send(self, batches: Mapping[Partition, Sequence[Outgoing]]) -> None:
        """After `Unavailable` it may be called again at once. After any other error, `close` must come first."""
        producer = await self.connect()
        try:
            await producer.send(batches)
        except (Unavailable, Fenced) as error:
            await self.close()
            raise Unavailable(str(error)) from error

    async def close(self) -> None:
        if producer := self._producer:
            self._producer = None
            with anyio.CancelScope(shield=True):
                await producer.close()

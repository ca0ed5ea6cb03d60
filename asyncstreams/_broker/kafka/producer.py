"""An idempotent or transactional producer that is used until its first error, and never after.

After a failed batch the partition's sequence numbers have a gap that nothing mends, and the transaction must not
commit. So any failure severs the link for good.
"""

import asyncio
from collections.abc import Collection, Coroutine, Mapping, Sequence
from concurrent.futures import Executor
from functools import partial
from typing import Any, TypeVar

from aiokafka import AIOKafkaProducer, TopicPartition, errors
from aiokafka.producer.message_accumulator import BatchBuilder
from aiokafka.structs import OffsetAndMetadata

from asyncstreams._broker.kafka.admin import Admin
from asyncstreams._broker.kafka.calls import call, collect, end, spawn
from asyncstreams._broker.kafka.clients import Clients, require_kept, unwrap
from asyncstreams._broker.kafka.leftovers import Leftovers
from asyncstreams._broker.kafka.link import Link, Sessions
from asyncstreams._broker.kafka.packing import pack
from asyncstreams._broker.kafka.sender import Sender
from asyncstreams._broker.kafka.wire import Produce
from asyncstreams._broker.protocol import Committed, Outgoing, Partition, Refused, Unavailable

T = TypeVar("T")

BATCH_BYTES = 512 << 10
_ROUND_BYTES = 8 << 20  # One request carries a batch for each of a node's partitions, and brokers cap its size.
# aiokafka goes on to negative numbers, where Kafka expects 0. It has yet to count the batch before the one at hand.
_LAST_SEQUENCE = 2**31 - 1 - _ROUND_BYTES


class KafkaProducer:
    def __init__(
        self, clients: Clients, config: dict[str, Any], sessions: Sessions, compressor: Executor, admin: Admin
    ) -> None:
        self.closed = False
        self._made = clients.producer(**config)
        self._inner = inner = unwrap(self._made, AIOKafkaProducer)
        self._transactions = inner._txn_manager
        require_kept(inner, config, enable_idempotence=self._transactions is not None)
        require_kept(inner, config, transactional_id=self._transactions.transactional_id)
        self._link = Link(inner.client, sessions)
        self._sender = Sender(inner, self._link, compressor)
        self._admin = admin
        self._leftovers = Leftovers(self._sender.transactions, admin, self._link.holdups)
        # aiokafka lists a topic's partitions three times for each batch, to check what `_prepare` has.
        choose = inner._partition
        inner._partition = lambda topic, number, *record: choose(topic, number, *record) if number is None else number
        self._batch_bytes: int = inner._message_accumulator._batch_size
        self._codec: int = inner._message_accumulator._compression_type
        self._limits: dict[str, int] = {}  # The max.message.bytes that the last batches were built for.

    async def start(self) -> None:
        name = self._transactions.transactional_id
        await self._attempt(self._made.start(), f"start the producer {name}" if name else "start a producer", "Write")

    async def settle(self, reads: Collection[Partition], writes: Collection[Partition]) -> None:
        await self._leftovers.settle(reads, writes)

    async def send(self, batches: Mapping[Partition, Sequence[Outgoing]]) -> Mapping[Partition, int]:
        ends: dict[Partition, int] = {}
        unsent = dict.fromkeys(batches, 0)
        doing = f"write to {', '.join(sorted({partition.topic for partition in batches}))}"
        while unsent:
            try:
                await self._attempt(self._send_round(batches, unsent, ends), doing, "Write")
            except Refused as refusal:
                await self._check_for_lowered_limit(refusal)
                raise
        return ends

    async def commit(self, offsets: Mapping[Partition, Committed]) -> None:
        await self._attempt(self._commit(offsets), f"commit for {self._transactions.transactional_id}", "Read")

    async def close(self) -> None:
        if not self.closed:
            self.closed = True
            self._sever()
            await asyncio.shield(spawn(self._shut_down()))

    def _sever(self) -> None:
        self._sender.halt()
        self._link.sever()

    async def _shut_down(self) -> None:
        stopping = spawn(self._made.stop())  # It has nothing left to do, but a user's wrapper may have.
        await asyncio.wait([stopping], timeout=1)
        self._inner._closed = True
        await end(stopping)

    async def _attempt(self, work: Coroutine[Any, Any, T], doing: str, topic_acl: str) -> T:
        if self._link.severed:
            work.close()
            raise Unavailable(f"Cannot {doing}: the producer has failed or is closed.")
        self._sender.last_error = None
        try:
            return await call(
                work,
                doing,
                self._admin.deadline,
                topic_acl=topic_acl,
                needs=self._sender.sender_task,
                held_until=partial(self._link.pool.throttled_until, Produce.API_KEY),
                last_error=lambda: self._sender.last_error,
            )
        except BaseException:
            self._sever()
            raise

    async def _begin(self) -> None:
        if self._transactions.transactional_id is not None and not self._transactions.is_in_transaction():
            await self._made.begin_transaction()
            self._transactions.wait_for_transaction_end().add_done_callback(collect)

    async def _commit(self, offsets: Mapping[Partition, Committed]) -> None:
        await self._begin()
        if offsets:
            converted = {TopicPartition(*at): OffsetAndMetadata(*commit) for at, commit in offsets.items()}
            await self._made.send_offsets_to_transaction(converted, self._admin.group)
        await self._made.commit_transaction()

    async def _send_round(
        self, batches: Mapping[Partition, Sequence[Outgoing]], unsent: dict[Partition, int], ends: dict[Partition, int]
    ) -> None:
        """Sends a batch to each partition in turn, from the index in `unsent`, and waits for them all."""
        await self._prepare(list(unsent))
        await self._begin()
        deliveries, size = [], 0
        while unsent and size < _ROUND_BYTES:
            partition = next(iter(unsent))
            start = unsent.pop(partition)
            records = batches[partition]
            batch = self._build(records, start, self._limits[partition.topic])
            count = batch.record_count()
            size += batch.size()
            delivery = await self._hand_over(batch, partition)
            delivery.add_done_callback(collect)
            deliveries.append((partition, count, delivery))
            if start + count < len(records):
                unsent[partition] = start + count
        for partition, count, delivery in deliveries:
            ends[partition] = (await delivery).offset + count

    async def _prepare(self, partitions: list[Partition]) -> None:
        link = self._link
        for topic in {partition.topic for partition in partitions}:
            self._limits[topic] = await self._admin.size_limit(topic)
            link.client._topics.add(topic)
        for partition in partitions:
            if partition.number not in link.cluster.partitions.get(partition.topic, ()):
                await self._admin.require_partition(partition)
                while partition.number not in link.cluster.partitions.get(partition.topic, ()):
                    await link.client.force_metadata_update()
        if link.pool.throttled_until(Produce.API_KEY):  # Before a transaction begins, and its timeout with it.
            for node in {link.cluster.partitions[topic][number].leader for topic, number in partitions}:
                await link.pool.await_quota(node, Produce.API_KEY)

    async def _hand_over(self, batch: Any, partition: Partition) -> Any:
        if self._transactions.sequence_number(partition) + batch.record_count() > _LAST_SEQUENCE:
            raise Unavailable(f"This producer has used up its sequence numbers for {partition}. A new one starts over.")
        return await self._made.send_batch(batch, partition.topic, partition=partition.number)

    def _build(self, records: Sequence[Outgoing], start: int, limit: int) -> Any:
        """A closed batch of at least one record, within `limit` bytes if that record is."""
        # Compression can make data larger: by up to a sixth, for snappy.
        size = min(self._batch_bytes, limit * 5 // 6 - 128 if self._codec else limit)
        stop = min(len(records), start + max(size, 0) // 7 + 1)  # No record takes fewer than 7 bytes.
        if records[start][2] == -1:  # The builder would give such a first record the next timestamp that it sees.
            stop = next((index for index in range(start, stop) if records[index][2] != -1), stop)
        batch = self._fill(records, start, stop, max(size, 1), self._codec)
        if self._codec and batch.size() > limit * 5 // 6 - 128:
            batch = self._fill(records, start, start + 1, 1, 0)
        return batch

    def _fill(self, records: Sequence[Outgoing], start: int, stop: int, size: int, codec: int) -> Any:
        accumulator = self._inner._message_accumulator
        accumulator._batch_size, accumulator._compression_type = size, codec
        batch = self._made.create_batch()
        accumulator._batch_size, accumulator._compression_type = self._batch_bytes, self._codec
        if type(batch) is BatchBuilder and not (batch._key_serializer or batch._value_serializer):
            batch._relative_offset = pack(batch._builder.append, batch.record_count(), records, start, stop)
        else:
            for key, value, timestamp, headers in records[start:stop]:
                if batch.append(key=key, value=value, timestamp=timestamp, headers=[*headers]) is None:
                    break
        batch.close()
        return batch

    async def _check_for_lowered_limit(self, refusal: Refused) -> None:
        """A batch that was too large is a passing fault if it was built for a limit that has since been lowered."""
        if isinstance(refusal.__cause__, errors.MessageSizeTooLargeError):
            (topic,) = refusal.__cause__.args
            await self._admin.topic_config(topic)
            if await self._admin.size_limit(topic) < self._limits[topic]:
                raise Unavailable(f"Cannot write to {topic}: its max.message.bytes was just lowered.") from refusal

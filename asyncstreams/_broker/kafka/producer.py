"""An idempotent or transactional producer that is used until its first error, and never after.

After a failed batch aiokafka would still commit the transaction, and the partition's sequence numbers have a gap
that nothing mends. So any failure severs the connections for good. For the same reason a partition's next batch
is not handed over until the one before it is acknowledged.
"""

import asyncio
from collections.abc import Coroutine, Mapping, Sequence
from typing import Any, TypeVar

from aiokafka import AIOKafkaProducer, TopicPartition, errors
from aiokafka.producer.message_accumulator import BatchBuilder
from aiokafka.protocol.produce import ProduceRequest
from aiokafka.protocol.transaction import EndTxnRequest, TxnOffsetCommitRequest
from aiokafka.structs import OffsetAndMetadata

from asyncstreams._broker.kafka.admin import Admin
from asyncstreams._broker.kafka.calls import call, collect, end, spawn
from asyncstreams._broker.kafka.clients import Clients, require_kept, unwrap
from asyncstreams._broker.kafka.link import Link, Unanswered, Warnings
from asyncstreams._broker.protocol import Committed, Outgoing, Partition, Refused, Unavailable

T = TypeVar("T")

BATCH_BYTES = 512 << 10
_ROUND_BYTES = 8 << 20  # One request carries a batch for each of a node's partitions, and brokers cap its size.
_LAST_SEQUENCE = 2**31 - 1  # aiokafka goes on to negative numbers, where Kafka expects 0.
_INVALID_RECORD = 87  # aiokafka has no name for this code.
_NO_HEADERS: list[Any] = []


class KafkaProducer:
    def __init__(
        self, clients: Clients, config: dict[str, Any], warnings: Warnings, admin: Admin, group: str, deadline: float
    ) -> None:
        self.closed = False
        self._made = clients.producer(**config)
        self._inner = inner = unwrap(self._made, AIOKafkaProducer)
        self._transactions = inner._txn_manager
        require_kept(inner, config, enable_idempotence=self._transactions is not None)
        require_kept(inner, config, transactional_id=self._transactions.transactional_id)
        self._link = Link(inner.client, warnings)
        self._admin = admin
        self._group = group
        self._deadline = deadline
        self._batch_bytes: int = inner._message_accumulator._batch_size
        self._codec: int = inner._message_accumulator._compression_type
        self._invalid: set[tuple[str, int]] = set()
        inner.client.send = self._send_request
        # `_attempt` watches the sender itself. aiokafka's own reaction would release a waiting commit.
        inner._sender._fail_all = collect

    async def start(self) -> None:
        name = self._transactions.transactional_id
        await self._attempt(self._made.start(), f"start the producer {name}" if name else "start a producer", "Write")

    async def send(self, batches: Mapping[Partition, Sequence[Outgoing]]) -> Mapping[Partition, int]:
        ends: dict[Partition, int] = {}
        unsent = dict.fromkeys(batches, 0)
        doing = f"write to {', '.join(sorted({partition.topic for partition in batches}))}"
        while unsent:
            await self._attempt(self._send_round(batches, unsent, ends), doing, "Write")
        return ends

    async def commit(self, offsets: Mapping[Partition, Committed]) -> None:
        await self._attempt(self._commit(offsets), f"commit for {self._transactions.transactional_id}", "Read")

    async def close(self) -> None:
        if not self.closed:
            self.closed = True
            self._link.sever()
            await asyncio.shield(spawn(self._shut_down()))

    async def _shut_down(self) -> None:
        accumulator = self._inner._message_accumulator
        await end(self._inner._sender.sender_task)
        for batch in [*accumulator._pending_batches, *(b for queue in accumulator._batches.values() for b in queue)]:
            batch.future.cancel()
        stopping = spawn(self._made.stop())  # It has nothing left to do, but a user's wrapper may have.
        await asyncio.wait([stopping], timeout=1)
        self._inner._closed = True
        await end(stopping)

    async def _attempt(self, work: Coroutine[Any, Any, T], doing: str, topic_acl: str) -> T:
        if self._link.severed:
            work.close()
            raise Unavailable(f"Cannot {doing}: the producer has failed or is closed.")
        try:
            return await call(work, doing, self._deadline, topic_acl=topic_acl, needs=self._inner._sender.sender_task)
        except BaseException:
            self._link.sever()
            raise

    async def _begin(self) -> None:
        if self._transactions.transactional_id is not None and not self._transactions.is_in_transaction():
            await self._made.begin_transaction()
            self._transactions.wait_for_transaction_end().add_done_callback(collect)

    async def _commit(self, offsets: Mapping[Partition, Committed]) -> None:
        await self._begin()
        if offsets:
            converted = {TopicPartition(*at): OffsetAndMetadata(*commit) for at, commit in offsets.items()}
            await self._made.send_offsets_to_transaction(converted, self._group)
        await self._made.commit_transaction()

    async def _send_round(
        self, batches: Mapping[Partition, Sequence[Outgoing]], unsent: dict[Partition, int], ends: dict[Partition, int]
    ) -> None:
        """Sends one batch to each partition, from the index in `unsent`, and waits for them all."""
        limits = {topic: await self._admin.size_limit(topic) for topic in {partition.topic for partition in unsent}}
        await self._begin()
        deliveries, size = [], 0
        for partition, start in list(unsent.items()):
            if size >= _ROUND_BYTES:
                break
            records = batches[partition]
            batch = self._build(records, start, limits[partition.topic])
            count = batch.record_count()
            size += batch.size()
            delivery = await self._hand_over(batch, partition)
            delivery.add_done_callback(collect)
            deliveries.append((partition, count, delivery))
            del unsent[partition]
            if start + count < len(records):
                unsent[partition] = start + count
        for partition, count, delivery in deliveries:
            try:
                ends[partition] = (await delivery).offset + count
            except errors.KafkaError as error:
                await self._explain(error, partition, limits[partition.topic])
                raise

    async def _hand_over(self, batch: Any, partition: Partition) -> Any:
        topic, number = partition
        if self._transactions.sequence_number(partition) + batch.record_count() > _LAST_SEQUENCE:
            raise Unavailable(f"This producer has used up its sequence numbers for {partition}. A new one starts over.")
        cluster = self._link.client.cluster
        known = cluster._partitions.get(topic)
        if known is None or number not in known:  # aiokafka never looks again for a partition that was added.
            self._link.client.add_topic(topic)
            await self._admin.require_partition(partition)
            while number not in cluster._partitions.get(topic, ()):
                await self._link.client.force_metadata_update()
        return await self._made.send_batch(batch, topic, partition=number)

    def _build(self, records: Sequence[Outgoing], start: int, limit: int) -> Any:
        """A closed batch of at least one record, within `limit` bytes if that record is."""
        # Compression can make data larger: by up to a sixth, for snappy.
        size = min(self._batch_bytes, limit * 5 // 6 - 128 if self._codec else limit)
        stop = min(len(records), start + max(size, 0) // 7 + 1)  # No record takes fewer than 7 bytes.
        if records[start][2] == -1:  # The builder would give such a first record the next timestamp that it sees.
            stop = next((index for index in range(start, stop) if records[index][2] != -1), stop)
        batch = self._fill(records[start:stop], max(size, 1), self._codec)
        if self._codec and batch.size() > limit * 5 // 6 - 128:
            batch = self._fill(records[start : start + 1], 1, 0)
        return batch

    def _fill(self, records: Sequence[Outgoing], size: int, codec: int) -> Any:
        accumulator = self._inner._message_accumulator
        accumulator._batch_size, accumulator._compression_type = size, codec
        batch = self._made.create_batch()
        accumulator._batch_size, accumulator._compression_type = self._batch_bytes, self._codec
        if type(batch) is BatchBuilder and not (batch._key_serializer or batch._value_serializer):
            append, count = batch._builder.append, batch.record_count()
            for key, value, timestamp, headers in records:
                if append(count, timestamp, key, value, [*headers] if headers else _NO_HEADERS) is None:
                    break
                count += 1
            batch._relative_offset = count
        else:
            for key, value, timestamp, headers in records:
                if batch.append(key=key, value=value, timestamp=timestamp, headers=[*headers]) is None:
                    break
        batch.close()
        return batch

    async def _send_request(self, node: int, request: Any, **options: Any) -> Any:
        try:
            response = await self._link.send(node, request, **options)
        except Unanswered as error:
            # These do not say which transaction they are for. Only a new epoch keeps a late one from the next.
            if isinstance(request, EndTxnRequest | TxnOffsetCommitRequest):
                raise Unavailable(error.args[0]) from None
            raise
        if isinstance(request, ProduceRequest):
            for topic, answers in response.topics:
                self._invalid.update((topic, answer[0]) for answer in answers if answer[1] == _INVALID_RECORD)
        return response

    async def _explain(self, error: Exception, partition: Partition, limit: int) -> None:
        """Raises what the broker meant, where aiokafka's exception would mislead."""
        if partition in self._invalid:
            reason = "the topic does not take one of the records. A compacted topic needs a key on each"
            raise Refused(f"Cannot write to {partition}: {reason}.") from error
        if isinstance(error, errors.MessageSizeTooLargeError):
            await self._admin.topic_config(partition.topic)
            if await self._admin.size_limit(partition.topic) < limit:
                raise Unavailable(f"Cannot write to {partition}: its max.message.bytes was just lowered.") from error

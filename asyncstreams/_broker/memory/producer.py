"""A producer. It raises `RuntimeError` at any use that the protocol forbids, where Kafka might quietly lose data."""

import asyncio
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple, TypeVar

from asyncstreams._broker.memory.cluster import MemoryCluster
from asyncstreams._broker.memory.network import Link, Operation
from asyncstreams._broker.memory.transactions import Transactions
from asyncstreams._broker.protocol import Committed, Outgoing, Partition

T = TypeVar("T")


class Lease(NamedTuple):
    """A producer's hold on a transactional id."""

    transactions: Transactions
    epoch: int


class MemoryProducer:
    def __init__(self, cluster: MemoryCluster, group: str, link: Link, lease: Lease | None, batch_records: int) -> None:
        self._cluster = cluster
        self._offsets = cluster.group(group).offsets
        self._link = link
        self._lease = lease
        self._batch_records = batch_records
        self._in_transaction = False
        self._ready = True
        self._closed = False

    async def settle(self, reads: Collection[Partition], writes: Collection[Partition]) -> None:
        """No marker is ever lost here."""

    async def send(self, batches: Mapping[Partition, Sequence[Outgoing]]) -> dict[Partition, int]:
        with self._one_call():
            if not all(batches.values()):
                raise RuntimeError("a producer was given an empty sequence of records")
            if not batches:
                await asyncio.sleep(0)
                return {}
            self._in_transaction = True
            if self._link.network is None and not self._link.quota:
                return await self._request("send", lambda: {to: self._append(to, batches[to]) for to in batches})
            return await self._send_apart(batches)

    async def commit(self, offsets: Mapping[Partition, Committed]) -> None:
        with self._one_call():
            if self._lease is None:
                raise RuntimeError("a producer without a transactional id was asked to commit")
            if offsets:
                await self._request("send_offsets", partial(self._add_offsets, self._lease, dict(offsets)))
            if offsets or self._in_transaction:
                transactions, epoch = self._lease
                await self._request(
                    "commit_transaction", partial(transactions.commit, epoch, self._cluster.marker_delay)
                )
            else:
                await asyncio.sleep(0)  # An empty transaction never reaches Kafka, so it proves nothing about fencing.
            self._in_transaction = False

    async def close(self) -> None:
        self._closed = True
        await asyncio.sleep(0)

    @contextmanager
    def _one_call(self) -> Iterator[None]:
        if not self._ready:
            raise RuntimeError("a producer was called during another call, or after one that failed or was cancelled")
        self._ready = False
        yield
        self._ready = True

    async def _request(self, operation: Operation, effect: Callable[[], T], partition: Partition | None = None) -> T:
        return await self._link.request(operation, effect, partition, withdrawn=lambda: self._closed)

    async def _send_apart(self, batches: Mapping[Partition, Sequence[Outgoing]]) -> dict[Partition, int]:
        """Sends to all partitions at once, so that the network can let any prefix of each one's batches through."""
        sends = [asyncio.create_task(self._send_in_order(to, list(records))) for to, records in batches.items()]
        try:
            return dict(zip(batches, await asyncio.gather(*sends), strict=True))
        finally:
            for send in sends:
                send.cancel()

    async def _send_in_order(self, partition: Partition, records: Sequence[Outgoing]) -> int:
        for first in range(0, len(records), self._batch_records):
            batch = records[first : first + self._batch_records]
            await self._link.await_quota()
            end = await self._request("send", partial(self._append, partition, batch), partition)
        return end

    def _append(self, partition: Partition, records: Sequence[Outgoing]) -> int:
        log = self._cluster.log(partition)
        self._link.require_leader(partition)
        if self._link.quota:
            self._link.charge(sum(len(key or b"") + len(value or b"") for key, value, _, _ in records))
        if self._lease is None:
            return self._cluster.write(log, records)
        transactions, epoch = self._lease
        transactions.enlist(epoch, log)
        return self._cluster.write(log, records, transaction=transactions.name)

    def _add_offsets(self, lease: Lease, offsets: Mapping[Partition, Committed]) -> None:
        lease.transactions.enlist(lease.epoch, self._offsets)
        self._offsets.commit(offsets, lease.transactions.name)

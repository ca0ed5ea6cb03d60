"""One worker's connection to a `MemoryCluster`, with the ways in which a worker can fail."""

import asyncio
from collections.abc import AsyncGenerator, Collection, Mapping, Sequence

from asyncstreams._broker.memory.cluster import MemoryCluster
from asyncstreams._broker.memory.consumer import MemoryConsumer
from asyncstreams._broker.memory.cursor import Cursor, Sighting
from asyncstreams._broker.memory.network import RETRY_BACKOFF, SILENCE_TIMEOUT, Link, Network, StaleEnds
from asyncstreams._broker.memory.producer import Lease, MemoryProducer
from asyncstreams._broker.protocol import (
    Committed,
    Consumer,
    Fenced,
    Fetched,
    Holdup,
    Member,
    OutOfRange,
    Partition,
    Producer,
    Refused,
    TopicSpec,
    Unavailable,
)
from asyncstreams._config.settings import Settings

TRANSACTION_TIMEOUT = 60.0


class MemoryBroker:
    """`batch_records` is the most that `read` yields at once, and that one `send` request takes through a network."""

    def __init__(
        self, cluster: MemoryCluster, settings: Settings, network: Network | None = None, *, batch_records: int = 500
    ) -> None:
        self._cluster = cluster
        self._settings = settings
        self._group = cluster.group(settings.group)
        self._link = Link(network)
        self._batch_records = batch_records
        self._consumers: list[MemoryConsumer] = []
        self._readers: list[asyncio.Event] = []

    # Faults

    def disconnect(self, expire: bool = False, *, flush: bool = False) -> None:
        """As kill -9: nothing more reaches the cluster, and the group waits out the session unless `expire` is set.

        From now on requests raise `Unavailable`, polls and reads wait, and the member is not called. With
        `flush`, the requests that the network already holds can still land.
        """
        self._link.severed, self._link.flushes = True, flush
        self._link.thaw()
        for consumer in self._consumers:
            consumer.disconnect(expire=expire)

    def freeze(self) -> None:
        """Holds requests, answers and deliveries until `thaw`, with no deadline. The session runs down meanwhile."""
        if not self._link.severed:
            self._link.freeze()
            self._tell_group()

    def thaw(self) -> None:
        """Lets all that was held through. A member that was dropped goes on as a zombie until its next heartbeat."""
        self._link.thaw()
        self._tell_group()

    def silence(self) -> None:
        """Every connection goes silent, and one timeout later new ones work. A commit sent meanwhile is lost."""
        loop = asyncio.get_running_loop()
        self._link.silent_until = loop.time() + SILENCE_TIMEOUT
        self._tell_group()
        loop.call_later(SILENCE_TIMEOUT + 0.001, self._tell_group)

    def throttle(self, bytes_per_second: float | None) -> None:
        """Sets this worker's `producer_byte_rate`, counted in keys and values, or lifts it."""
        self._link.quota = bytes_per_second

    def strand(self, partitions: Collection[Partition], *, believed: bool = False, behind: int = 0) -> None:
        """Leaves this worker with leaders that are cut off from their cluster, until `reunite`.

        Fetches see nothing that is written from now on, and writes and `end_offsets` fail. A leader that is
        `believed`, because no other node contradicts it, gives its old ends as if they were current. It was cut off
        `behind` offsets ago.
        """
        for partition in partitions:
            log = self._cluster.log(partition)
            end = max(log.start, log.end(committed=False) - behind)
            ends = StaleEnds(end, min(end, log.end(committed=True)), asyncio.get_running_loop().time(), believed)
            self._link.stale_ends.setdefault(partition, ends)
            self._cluster.wake_readers(partition)

    def reunite(self) -> None:
        stranded = list(self._link.stale_ends)
        self._link.stale_ends.clear()
        for partition in stranded:
            self._link.holdups.clear(partition)
            self._cluster.wake_readers(partition)

    def _tell_group(self) -> None:
        for consumer in self._consumers:
            consumer.set_silent(self._link.frozen or self._link.silent)

    # Clients

    async def start(self) -> None:
        await self._link.request("start", lambda: None)

    async def close(self) -> None:
        try:
            await asyncio.gather(*(consumer.close() for consumer in self._consumers))
        finally:
            self._link.closed = True
            for reader in self._readers:
                reader.set()

    async def consumer(self, member: Member) -> Consumer:
        await asyncio.sleep(0)
        if self._link.closed or self._link.severed:
            raise Unavailable("no consumer can be made: the connection is closed")
        consumer = MemoryConsumer(self._cluster, self._settings, self._link, member)
        consumer.set_silent(self._link.frozen or self._link.silent)
        self._consumers.append(consumer)
        return consumer

    async def producer(self, transactional_id: str | None = None) -> Producer:
        def take_over() -> Lease | None:
            if transactional_id is None:
                return None
            transactions = self._cluster.transactions(transactional_id)
            timeout = max(TRANSACTION_TIMEOUT, 3 * self._settings.commit_interval)
            return Lease(transactions, transactions.take_over(timeout))

        lease = await self._link.request("init_producer", take_over)
        return MemoryProducer(self._cluster, self._settings.group, self._link, lease, self._batch_records)

    async def read(
        self, partition: Partition, start: int, end: int | None, *, committed: bool = True
    ) -> AsyncGenerator[Fetched, None]:
        cursor = Cursor(self._cluster, self._link, partition, start, committed=committed)
        while end is None or cursor.position < end:
            fetched = cursor.take(await self._next_sighting(cursor), self._batch_records, end)
            if fetched.out_of_range:
                raise OutOfRange(f"{partition} does not hold offset {cursor.position}")
            yield fetched

    async def _next_sighting(self, cursor: Cursor) -> Sighting:
        while not self._link.closed:
            if self._link.severed or not cursor.look():
                await self._until_change(cursor.partition)
                continue
            try:
                if sighting := await self._link.request("read", cursor.look, cursor.partition):
                    return sighting
            except (Unavailable, Fenced):
                if not self._link.closed and not self._link.severed:
                    await asyncio.sleep(RETRY_BACKOFF)
        raise Unavailable(f"{cursor.partition} cannot be read: the connection is closed")

    async def _until_change(self, partition: Partition) -> None:
        changed = asyncio.Event()
        stop_listening = self._cluster.on_change(lambda other: changed.set() if other == partition else None)
        self._readers.append(changed)
        try:
            await changed.wait()
        finally:
            self._readers.remove(changed)
            stop_listening()

    # Administration

    def holdups(self) -> Sequence[Holdup]:
        return self._link.holdups.current()

    async def topics(self, names: Collection[str] | None = None) -> dict[str, int]:
        counts = await self._link.request("topics", self._cluster.topics)
        return {topic: count for topic, count in counts.items() if names is None or topic in names}

    async def topic_ids(self, topics: Collection[str]) -> dict[str, bytes]:
        ids = await self._link.request("topics", self._cluster.topic_ids)
        return {topic: ids[topic] for topic in topics if topic in ids}

    async def topic_config(self, topic: str) -> dict[str, str]:
        return await self._link.request("topic_config", lambda: self._cluster.topic_config(topic))

    async def create_topics(self, topics: Sequence[TopicSpec]) -> None:
        def create() -> None:
            for spec in topics:
                self._cluster.create_topic(*spec)

        await self._link.request("create_topics", create)

    async def grow_topic(self, topic: str, partitions: int) -> None:
        await self._link.request("grow_topic", lambda: self._cluster.grow_topic(topic, partitions))

    async def delete_topics(self, topics: Collection[str]) -> None:
        def delete() -> None:
            for topic in sorted(topics):
                self._cluster.delete_topic(topic)

        await self._link.request("delete_topics", delete)

    async def trim(self, offsets: Mapping[Partition, int]) -> None:
        wanted = sorted(offsets.items())

        def trim() -> None:
            for partition, offset in wanted:
                if not self._cluster.log(partition).may_be_trimmed:
                    raise Refused(f"{partition} cannot be trimmed: its cleanup.policy lacks delete")
                self._cluster.trim(partition, offset)

        await self._link.request("trim", trim)

    async def start_offsets(self, partitions: Collection[Partition]) -> dict[Partition, int]:
        wanted = sorted(partitions)
        return await self._link.request(
            "start_offsets", lambda: {partition: self._cluster.start_offset(partition) for partition in wanted}
        )

    async def end_offsets(self, partitions: Collection[Partition], *, committed: bool) -> dict[Partition, int]:
        wanted = sorted(partitions)
        return await self._link.request(
            "end_offsets", lambda: {partition: self._end_offset(partition, committed) for partition in wanted}
        )

    def _end_offset(self, partition: Partition, committed: bool) -> int:
        stale = self._link.stale_ends.get(partition)
        if stale and stale.believed:
            return stale.committed if committed else stale.uncommitted
        self._link.require_leader(partition)
        return self._cluster.end_offset(partition, committed)

    async def offsets_at(self, partitions: Collection[Partition], timestamp: int) -> dict[Partition, int]:
        def first(partition: Partition) -> int:
            later = (record.offset for record in self._cluster.records(partition) if record.timestamp >= timestamp)
            return next(later, self._cluster.end_offset(partition))

        wanted = sorted(partitions)
        return await self._link.request("start_offsets", lambda: {partition: first(partition) for partition in wanted})

    async def committed(
        self, partitions: Collection[Partition], *, settled: bool = False
    ) -> dict[Partition, Committed]:
        wanted, offsets = sorted(partitions), self._group.offsets

        def read() -> dict[Partition, Committed]:
            if settled and any(map(offsets.is_pending, wanted)):
                raise Unavailable("a transaction that holds some of the offsets has not ended")
            return {partition: found for partition in wanted if (found := offsets.get(partition))}

        return await self._link.request("committed", read)

    async def set_committed(self, offsets: Mapping[Partition, Committed]) -> None:
        def commit() -> None:
            if self._group.members:
                raise Refused(f"the offsets of group {self._group.name} cannot be set: it has members")
            self._group.offsets.commit(offsets)

        await self._link.request("commit", commit)

    async def group_members(self) -> int:
        return await self._link.request("group_members", lambda: len(self._group.members))

    async def delete_group(self) -> None:
        def delete() -> None:
            if self._group.members:
                raise Refused(f"group {self._group.name} still has members. Stop its workers first.")
            self._group.offsets.forget()

        await self._link.request("delete_group", delete)

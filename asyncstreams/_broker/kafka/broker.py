"""One worker's connection to a Kafka cluster: the clients' configuration, and their lifetimes."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from asyncstreams._broker.kafka.admin import Admin
from asyncstreams._broker.kafka.batches import Inflater
from asyncstreams._broker.kafka.calls import spawn
from asyncstreams._broker.kafka.clients import Clients
from asyncstreams._broker.kafka.consumer import KafkaConsumer
from asyncstreams._broker.kafka.fetching import Fetching
from asyncstreams._broker.kafka.link import Sessions
from asyncstreams._broker.kafka.membership import Membership
from asyncstreams._broker.kafka.producer import BATCH_BYTES, KafkaProducer
from asyncstreams._broker.kafka.reader import Readers
from asyncstreams._broker.kafka.security import security_config
from asyncstreams._broker.protocol import Consumer, Fetched, Holdup, Member, Partition, Producer, Unavailable
from asyncstreams._config.settings import Settings

_REBALANCE_TIMEOUT_MS = 45_000  # `Member.revoked` may take 20 s.


class KafkaBroker(Admin):
    def __init__(self, settings: Settings, *, deadline: float = 30.0) -> None:
        """`deadline` is how many seconds a send, a commit or any other request may take."""
        super().__init__(settings.group, deadline)
        self._settings = settings
        self._clients: Clients = settings.clients or Clients()
        self._sessions = Sessions()
        self._compressor = ThreadPoolExecutor(1, "asyncstreams-compress")
        self._inflater = Inflater(settings.buffer_bytes)
        self._open: list[KafkaConsumer | KafkaProducer] = []
        self._readers = Readers(self._read_outside_group, settings.buffer_bytes // 2)
        self._closed = False
        self._config: dict[str, Any] = {
            "bootstrap_servers": settings.brokers,
            "client_id": f"asyncstreams-{settings.group}",
            "request_timeout_ms": _REBALANCE_TIMEOUT_MS + 10_000,
            "connections_max_idle_ms": 180_000,  # Cloud load balancers forget a connection after four idle minutes.
            "retry_backoff_ms": 50,
        } | security_config(settings)

    async def start(self) -> None:
        await self._connect(self._clients.admin(**self._config), self._sessions)

    async def close(self) -> None:
        self._closed = True
        closing = [self._disconnect(), self._readers.close(), *(each.close() for each in self._open)]
        await asyncio.wait([spawn(each) for each in closing], timeout=1.9)
        self._compressor.shutdown(wait=False, cancel_futures=True)

    async def consumer(self, member: Member) -> Consumer:
        self._require_open()
        settings = self._settings
        consumer = KafkaConsumer(member, self._join, settings.group, settings.buffer_bytes // 2, self.deadline)
        self._keep(consumer)
        return consumer

    async def producer(self, transactional_id: str | None = None) -> Producer:
        self._require_open()
        config = self._config | {
            "enable_idempotence": True,
            "transactional_id": transactional_id,
            "transaction_timeout_ms": int(1000 * max(60, 3 * self._settings.commit_interval)),
            "compression_type": self._settings.compression,
            "max_batch_size": BATCH_BYTES,
        }
        producer = KafkaProducer(self._clients, config, self._sessions, self._compressor, self)
        self._keep(producer)
        try:
            await producer.start()
        except BaseException:
            await producer.close()
            raise
        return producer

    def read(
        self, partition: Partition, start: int, end: int | None, *, committed: bool = True
    ) -> AsyncGenerator[Fetched, None]:
        return self._readers.read(partition, start, end, committed)

    def holdups(self) -> Sequence[Holdup]:
        return self._sessions.network.holdups.current()

    def _read_outside_group(self, committed: bool) -> Fetching:
        return self._fetching("read_committed" if committed else "read_uncommitted", group_id=None)

    def _join(self, membership: Membership) -> Fetching:
        session_ms = int(1000 * self._settings.session_timeout)
        return self._fetching(
            self._settings.isolation_level,
            group_id=self.group,
            group_instance_id=self._settings.instance_id,
            partition_assignment_strategy=(membership,),
            session_timeout_ms=session_ms,
            heartbeat_interval_ms=min(500, session_ms // 3),
            rebalance_timeout_ms=_REBALANCE_TIMEOUT_MS,
            max_poll_interval_ms=2**31 - 1,  # `getmany` is called only when there is something to get.
        )

    def _fetching(self, isolation_level: str, **group: Any) -> Fetching:
        config = {
            "enable_auto_commit": False,
            "auto_offset_reset": "none",
            "isolation_level": isolation_level,
            "fetch_max_wait_ms": 500,
            "fetch_max_bytes": 4 << 20,
            "max_partition_fetch_bytes": 4 << 20,
        }
        return Fetching(self._clients, self._config | config | group, self._sessions, self._inflater)

    def _keep(self, client: KafkaConsumer | KafkaProducer) -> None:
        self._open = [each for each in self._open if not each.closed] + [client]

    def _require_open(self) -> None:
        if self._closed:
            raise Unavailable("The connection to Kafka is closed.")

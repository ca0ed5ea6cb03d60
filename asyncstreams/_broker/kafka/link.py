"""Takes over the connections and metadata of one aiokafka client.

Left alone, the client asks brokers to create each topic that it looks up, reconnects to a dead node without pause,
lets one frozen node block connections to all others, waits as long for a heartbeat as for a rebalance, hides why it
could not connect, and cannot be stopped while it has something to retry. All of that passes through a few methods
of its `AIOKafkaClient`, which a `Link` replaces on that one instance.

Once a link is severed, whatever uses it is cancelled. That is the one exception that no retry loop survives.
"""

import asyncio
import random
import time
from collections import defaultdict
from collections.abc import Collection, Hashable
from typing import Any

from aiokafka import errors
from aiokafka.client import ConnectionGroup
from aiokafka.conn import CloseReason
from aiokafka.protocol.group import HeartbeatRequest, JoinGroupRequest, SyncGroupRequest
from aiokafka.protocol.metadata import MetadataRequest

from asyncstreams._api.errors import AsyncStreamsError
from asyncstreams._broker.kafka.calls import Backoff, collect, log, spawn
from asyncstreams._broker.kafka.diagnosis import diagnose
from asyncstreams._broker.kafka.faults import describe
from asyncstreams._broker.kafka.security import Connection
from asyncstreams._broker.protocol import Unavailable

_CONNECT_TIMEOUT = 4.0
_REQUEST_TIMEOUT = 12.0
# A join waits for the slowest member, so only the client's own `request_timeout_ms` bounds it.
_TIMEOUTS = {
    HeartbeatRequest.API_KEY: 5.0,
    MetadataRequest.API_KEY: 5.0,
    JoinGroupRequest.API_KEY: None,
    SyncGroupRequest.API_KEY: None,
}
_CONNECTION_ARGUMENTS = (
    "client_id",
    "request_timeout_ms",
    "security_protocol",
    "ssl_context",
    "sasl_mechanism",
    "sasl_plain_username",
    "sasl_plain_password",
    "sasl_kerberos_service_name",
    "sasl_kerberos_domain_name",
    "sasl_oauth_token_provider",
)


class Unanswered(errors.NodeNotReadyError):  # type: ignore[misc]
    """A request was sent and its connection was lost. It may yet reach the broker, after any later one."""


class Warnings:
    """Logs each subject at most twice a minute, however many of a worker's clients run into it."""

    def __init__(self) -> None:
        self._logged: dict[Hashable, float] = {}

    def warn(self, subject: Hashable, message: str) -> None:
        now = time.monotonic()
        if subject not in self._logged or now - self._logged[subject] > 30:
            self._logged[subject] = now
            log.warning("%s", message)


class Link:
    def __init__(self, client: Any, warnings: Warnings, *, patient: bool = True) -> None:
        """A `patient` client keeps trying to bootstrap while the cluster is unreachable."""
        self.client = client
        self.warnings = warnings
        self.severed = False
        self._patient = patient
        self._failing: dict[int, Backoff] = {}
        self._connecting: defaultdict[Hashable, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._updates = 0  # How many metadata updates have closely followed one another.
        self._updated = 0.0
        client.bootstrap = self._bootstrap
        client.get_random_node = lambda: self._nodes()[0]
        client.send = self.send
        client._get_conn = self._connection
        client._metadata_update = self._update_metadata

    def sever(self) -> None:
        """Drops every connection at once, with whatever is unwritten, and lets no other be made."""
        self.severed = True
        client = self.client
        if client._sync_task is not None:
            client._sync_task.cancel()
        client._md_update_fut = client._md_update_fut or client._loop.create_future()
        client._md_update_fut.cancel()
        for node, group in list(client._conns):
            self.disconnect(node, group)

    def disconnect(self, node: int, group: Hashable) -> None:
        if connection := self.client._conns.pop((node, group), None):
            _abort(connection)

    async def send(self, node: int, request: Any, *, group: Hashable = ConnectionGroup.DEFAULT) -> Any:
        connection = await self._connection(node, group=group)
        if connection is None:
            raise errors.NodeNotReadyError(f"no connection to node {node}")
        try:
            async with asyncio.timeout(_TIMEOUTS.get(request.API_KEY, _REQUEST_TIMEOUT)):
                return await connection.send(request)
        except (TimeoutError, errors.KafkaConnectionError) as error:
            self._require_intact()
            _abort(connection)
            if isinstance(error, TimeoutError):
                self._note_failure(node, error)
            self.client.force_metadata_update()
            # After any other error, aiokafka's producer either dies or keeps to a coordinator that has gone.
            raise Unanswered(f"lost the connection to node {node}") from None

    async def metadata(self, topics: Collection[str] | None, node: int | None = None) -> Any:
        """One node's current view of the topics, or of all for None. It creates nothing."""
        return await self.send(self._nodes()[0] if node is None else node, _metadata_request(topics))

    def _require_intact(self) -> None:
        if self.severed:
            raise asyncio.CancelledError

    def _nodes(self) -> list[int]:
        """The brokers, likeliest to answer first."""
        nodes = [broker.nodeId for broker in self.client.cluster.brokers()]
        random.shuffle(nodes)
        connected = self.client._conns
        return sorted(nodes, key=lambda node: (node in self._failing, (node, ConnectionGroup.DEFAULT) not in connected))

    async def _open(self, host: str, port: int) -> Any:
        client = self.client
        arguments = {name: getattr(client, f"_{name}") for name in _CONNECTION_ARGUMENTS}
        connection = Connection(host, port, max_idle_ms=client._connections_max_idle_ms, **arguments)
        async with asyncio.timeout(_CONNECT_TIMEOUT):
            await connection.connect()
        if self.severed:
            _abort(connection)
        self._require_intact()
        return connection

    async def _connection(self, node: int, *, group: Hashable = ConnectionGroup.DEFAULT) -> Any:
        """A live connection, or None. Pausing before each attempt on a failing node paces every retry loop."""
        async with self._connecting[node, group]:
            self._require_intact()
            connection = self.client._conns.get((node, group))
            if connection is not None and connection.connected() and not connection.worn_out:
                return connection
            self.disconnect(node, group)
            if node in self._failing:
                await self._failing[node].wait()
                self._require_intact()
            try:
                if (broker := self.client.cluster.broker_metadata(node)) is None:
                    raise Unavailable("it is not in the cluster")
                connection = await self._open(broker.host, broker.port)
            except Exception as error:
                self._require_intact()
                self._note_failure(node, error)
                self.client.force_metadata_update()
                return None
            self._failing.pop(node, None)
            self.client._conns[node, group] = connection
            return connection

    def _note_failure(self, node: int, error: Exception) -> None:
        self._failing.setdefault(node, Backoff())
        if broker := self.client.cluster.broker_metadata(node):
            detail = "no answer" if isinstance(error, TimeoutError) else describe(error)
            message = (
                f"Cannot reach Kafka node {node} at its advertised address {broker.host}:{broker.port} ({detail})."
            )
            self.warnings.warn((broker.host, broker.port), f"{message} Trying again.")

    async def _bootstrap(self) -> None:
        backoff = Backoff()
        while True:
            try:
                self.client.cluster.update_metadata(await self._ask_bootstrap_servers([]))
                break
            except Unavailable as error:
                if not self._patient:
                    raise
                self.warnings.warn("bootstrap", f"{error} Trying again.")
            await backoff.wait()
        self._require_intact()
        self.client._sync_task = self.client._sync_task or spawn(self.client._md_synchronizer())

    async def _ask_bootstrap_servers(self, topics: Collection[str] | None) -> Any:
        """The first answer. Attempts overlap, so that a silent server costs little."""
        self._require_intact()
        attempts = [
            spawn(self._ask_server(host, port, topics, delay=min(0.1 * place, 0.5)))
            for place, (host, port, _) in enumerate(self.client.hosts)
        ]
        failures: list[AsyncStreamsError] = []
        try:
            for attempt in asyncio.as_completed(attempts):
                try:
                    return await attempt
                except AsyncStreamsError as failure:
                    failures.append(failure)
        finally:
            for each in attempts:
                each.cancel()
        raise min(failures, key=lambda failure: isinstance(failure, Unavailable))

    async def _ask_server(self, host: str, port: int, topics: Collection[str] | None, delay: float) -> Any:
        await asyncio.sleep(delay)
        try:
            async with asyncio.timeout(_CONNECT_TIMEOUT):
                connection = await self._open(host, port)
                try:
                    metadata = await connection.send(_metadata_request(topics))
                finally:
                    _abort(connection)
            if not metadata.brokers:
                raise Unavailable("it is still starting")
        except Exception as error:
            raise await diagnose(error, host, port, self.client) from error
        return metadata

    async def _update_metadata(self, cluster: Any, topics: Collection[str] | None) -> bool:
        # While a partition has no leader, aiokafka asks again as soon as it has the answer.
        self._updates = self._updates + 1 if time.monotonic() - self._updated < 0.2 else 0
        if self._updates > 3:
            await asyncio.sleep(min(0.01 * self._updates, 0.25))
        try:
            metadata = await self._ask_any_node(topics)
        except AsyncStreamsError:
            return False
        finally:
            self._updated = time.monotonic()
        cluster.update_metadata(metadata)
        return True

    async def _ask_any_node(self, topics: Collection[str] | None) -> Any:
        for node in self._nodes():
            try:
                if (metadata := await self.metadata(topics, node)).brokers:
                    return metadata
            except errors.KafkaError:
                continue
        return await self._ask_bootstrap_servers(topics)  # Every node may have come back at another address.


def _metadata_request(topics: Collection[str] | None) -> Any:
    return MetadataRequest(None if topics is None else list(topics), allow_auto_topic_creation=False)


def _abort(connection: Any) -> None:
    writer = connection._writer
    for _, _, reply in connection._requests:
        reply.add_done_callback(collect)
    connection.close(CloseReason.SHUTDOWN)
    if writer is not None:
        writer.transport.abort()  # A plain close would go on writing, and wait for a frozen peer.

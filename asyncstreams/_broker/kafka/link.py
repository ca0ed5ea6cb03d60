"""Takes over the connections and metadata of aiokafka's clients, and shares them among those with the same login.

Left alone, each client has connections and metadata of its own, believes any node, asks brokers to create each topic
that it looks up, reconnects to a dead node without pause, hides why it could not connect, and cannot be stopped while
it has something to retry. All of that passes through a few methods of its `AIOKafkaClient`, which a `Link` replaces
on that one instance.

Once a link is severed, whatever uses it is cancelled. That is the one exception that no retry loop survives.
"""

import asyncio
from collections.abc import Hashable
from typing import Any

from aiokafka import errors
from aiokafka.client import ConnectionGroup
from aiokafka.protocol.commit import OffsetFetchRequest
from aiokafka.protocol.coordination import FindCoordinatorRequest

from asyncstreams._broker.kafka import codes
from asyncstreams._broker.kafka.calls import Backoff, Tasks
from asyncstreams._broker.kafka.connection import Connection
from asyncstreams._broker.kafka.faults import describe
from asyncstreams._broker.kafka.metadata import LOOKUP, ClusterState
from asyncstreams._broker.kafka.network import Network
from asyncstreams._broker.kafka.pool import Pool
from asyncstreams._broker.kafka.wire import ListOffsets
from asyncstreams._broker.protocol import Unavailable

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
_LOOKUPS = {kind.API_KEY for kind in (ListOffsets, OffsetFetchRequest, FindCoordinatorRequest)}


class Session:
    """What the clients with one set of connection arguments share. It ends with the last of their links."""

    def __init__(self, network: Network, client: Any, arguments: dict[str, Any]) -> None:
        self.links: set[Link] = set()
        self.tasks = Tasks()
        self.pool = Pool(network, arguments, self.tasks)
        self.cluster = ClusterState(self.pool, client, self.tasks, self._watched)

    @property
    def width(self) -> int:
        """How many connections a lane of the tasks' producers may have to one node."""
        return min(3 + len(self.links) // 8, 32)

    def leave(self, link: "Link") -> None:
        self.links.discard(link)
        if not self.links:
            self.tasks.cancel()
            self.pool.close()

    def _watched(self) -> set[str]:
        return {topic for link in self.links for topic in link.client._topics}


class Sessions:
    def __init__(self) -> None:
        self.network = Network()
        self._sessions: dict[Hashable, Session] = {}

    def join(self, link: "Link") -> Session:
        client = link.client
        arguments = {name: getattr(client, f"_{name}") for name in _CONNECTION_ARGUMENTS}
        arguments["max_idle_ms"] = client._connections_max_idle_ms
        # A token provider need not be hashable. The session keeps it alive, so its id stays its own.
        values = [value if isinstance(value, str | int) else id(value) for value in arguments.values()]
        key = (str(client._bootstrap_servers), *values)
        self._sessions = {other: session for other, session in self._sessions.items() if session.links}
        if key not in self._sessions:
            self._sessions[key] = Session(self.network, client, arguments)
        self._sessions[key].links.add(link)
        return self._sessions[key]


class Link:
    def __init__(self, client: Any, sessions: Sessions, *, patient: bool = True) -> None:
        """A `patient` client keeps trying to bootstrap while the cluster is unreachable."""
        self.client = client
        self.severed = False
        self.session = sessions.join(self)
        self.pool = self.session.pool
        self.cluster = self.session.cluster
        self.holdups = self.pool.holdups
        self._patient = patient
        self._tasks = Tasks()
        self._lookups = Backoff()
        client.bootstrap = self._bootstrap
        client.get_random_node = self.cluster.any_node
        client.send = self.send
        client.ready = self._ready
        client.force_metadata_update = lambda: asyncio.shield(self._tasks.start(self._refresh()))
        client.coordinator_lookup = self._look_up
        client.cluster._brokers = self.pool.brokers
        client.cluster._partitions = self.cluster.partitions
        client.cluster.unauthorized_topics = self.cluster.denied
        client.cluster.update_metadata = lambda _: None

    def sever(self) -> None:
        """Drops the client's own connections at once, with whatever is unwritten, and lets it send nothing more."""
        self.severed = True
        self._tasks.cancel()
        self.cluster.listeners.discard(self._tell_client)
        self.pool.close(self)
        self.session.leave(self)

    def follow_metadata(self) -> None:
        """Tells the client's listeners of each refresh from now on."""
        self.cluster.listeners.add(self._tell_client)
        self._tell_client()

    async def connection(self, node: int, lane: Hashable, most: int = 1) -> Connection:
        """The link itself is the name of the lane that is the client's own."""
        self._require_intact()
        try:
            return await self.pool.connection(node, lane, most)
        finally:
            self._require_intact()

    async def send(self, node: int, request: Any, *, group: Hashable = ConnectionGroup.DEFAULT) -> Any:
        connection = await self.connection(node, *self._lane(request.API_KEY, group))
        try:
            return await self.pool.exchange(node, connection, request)
        finally:
            self._require_intact()

    def _lane(self, kind: int | None, group: Hashable) -> tuple[Hashable, int]:
        if group == ConnectionGroup.COORDINATION:
            return self, 1
        if group == ConnectionGroup.DEFAULT:
            return (LOOKUP, 1) if kind in _LOOKUPS else ("admin", 2)
        return group, self.session.width

    def _require_intact(self) -> None:
        if self.severed:
            raise asyncio.CancelledError

    def _tell_client(self) -> None:
        known = self.client.cluster
        known.controller = self.pool.brokers.get(self.cluster.controller)
        for listener in known._listeners:
            listener(known)

    async def _bootstrap(self) -> None:
        backoff = Backoff()
        while True:
            self._require_intact()
            try:
                return await self.cluster.start()
            except Unavailable as error:
                if not self._patient:
                    raise
                self.holdups.warn("bootstrap", f"{error} Trying again.")
            await backoff.wait()

    async def _ready(self, node: int, *, group: Hashable = ConnectionGroup.DEFAULT) -> bool:
        try:
            await self.connection(node, *self._lane(None, group))
        except errors.NodeNotReadyError:
            return False
        return True

    async def _refresh(self) -> bool:
        try:
            await self.cluster.refresh(self.client._topics)
        except errors.KafkaError:
            await asyncio.sleep(0.05)
            return False
        return True

    async def _look_up(self, kind: int, key: str) -> int:
        self._require_intact()
        try:
            node = await self.cluster.coordinator(kind, key)
        except errors.KafkaError as error:
            if codes.may_retry(error):
                self.holdups.note("error", key, f"Cannot find the coordinator of {key}: {describe(error)}.")
                await self._lookups.wait()
            raise
        self._lookups = Backoff()
        return node

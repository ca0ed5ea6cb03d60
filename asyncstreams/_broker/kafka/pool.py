"""The connections that clients with the same credentials share, and the quotas that they share with them.

A node serves one request of a connection at a time. So requests travel in lanes, and a slow kind never delays a
quick one. A lane that may have several connections uses the least busy, and opens another in the background when
all are busy: no request waits for that.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from aiokafka import errors

from asyncstreams._broker.kafka.calls import Backoff, Tasks
from asyncstreams._broker.kafka.connection import Connection, Unanswered
from asyncstreams._broker.kafka.faults import describe
from asyncstreams._broker.kafka.network import CONNECT_TIMEOUT, Network
from asyncstreams._broker.kafka.wire import Fetch, Produce

_BYTE_QUOTAS = {Produce.API_KEY: ("writes", "producer_byte_rate"), Fetch.API_KEY: ("reads", "consumer_byte_rate")}
_OTHER_QUOTAS = ("requests", "request_percentage or controller_mutation_rate")
_SHORT_MUTE = 1.0  # The most that a request quota asks for.
_GROW_AGAIN_AFTER = 30.0  # A broker that limits connections has refused a spare one.


@dataclass
class _Lane:
    connections: list[Connection] = field(default_factory=list)
    opening: asyncio.Task[bool] | None = None
    grow_at: float = 0.0


class Pool:
    def __init__(self, network: Network, arguments: Mapping[str, Any], tasks: Tasks) -> None:
        self.brokers: dict[int, Any] = {}  # The nodes that may be spoken to. Changed in place.
        self.failing: dict[int, Backoff] = {}
        self.on_failure: Callable[[], None] = lambda: None
        self.holdups = network.holdups
        self._network = network
        self._arguments = arguments
        self._tasks = tasks
        self._lanes: defaultdict[tuple[int, Hashable], _Lane] = defaultdict(_Lane)
        self._throttles: dict[tuple[int, int], float] = {}  # By node and kind of request, when each ends.

    async def open(self, host: str, port: int) -> Connection:
        """A connection outside any lane, which the caller closes."""
        return await self._network.open(host, port, self._arguments)

    async def connection(self, node: int, name: Hashable, most: int = 1) -> Connection:
        """The least busy of the lane's connections, of which there are at most `most`."""
        while node in self.brokers:
            lane, now = self._lanes[node, name], time.monotonic()
            lane.connections = [each for each in lane.connections if each.is_open]
            usable = [each for each in lane.connections if not each.expiring and each.muted_until < now + _SHORT_MUTE]
            if usable:
                best = min(usable, key=lambda each: each.load)
                if best.load and len(usable) < most and lane.opening is None and now > lane.grow_at:
                    lane.opening = self._tasks.start(self._add(node, lane, spare=True))
                return best
            lane.opening = lane.opening or self._tasks.start(self._add(node, lane, spare=False))
            if not await asyncio.shield(lane.opening):
                raise errors.NodeNotReadyError(f"no connection to node {node}")
        self.on_failure()
        raise errors.NodeNotReadyError(f"node {node} is not in the cluster")

    async def send(self, node: int, request: Any, name: Hashable, most: int = 1) -> Any:
        await self.await_quota(node, request.API_KEY)
        return await self.exchange(node, await self.connection(node, name, most), request)

    async def exchange(self, node: int, connection: Connection, request: Any) -> Any:
        try:
            return await connection.send(request)
        except (errors.KafkaConnectionError, errors.CorrelationIdError):
            connection.abort()
            self.on_failure()
            raise Unanswered(f"lost the connection to node {node}") from None

    def is_connected(self, node: int, name: Hashable) -> bool:
        return any(each.is_open for each in self._lanes[node, name].connections)

    def connections(self, name: Hashable) -> list[Connection]:
        return [each for (_, other), lane in self._lanes.items() if other == name for each in lane.connections]

    def set_brokers(self, brokers: Mapping[int, Any]) -> None:
        """A node that the cluster has dropped lets writes time out one by one, so it is given little time."""
        self.brokers.clear()
        self.brokers.update(brokers)
        for (node, _), lane in self._lanes.items():
            if node not in brokers:
                for connection in lane.connections:
                    connection.doubted = True

    def close(self, name: Hashable | None = None) -> None:
        """Drops the connections of one lane or of all, with whatever is unwritten."""
        for key in [key for key in self._lanes if name is None or key[1] == name]:
            lane = self._lanes.pop(key)
            if lane.opening is not None:
                lane.opening.cancel()
            for connection in lane.connections:
                connection.abort()

    def throttled_until(self, kind: int, node: int | None = None) -> float:
        """When the node, or the last of all nodes, takes this kind of request again."""
        if node is not None:
            return self._throttles.get((node, kind), 0.0)
        return max((until for (_, other), until in self._throttles.items() if other == kind), default=0.0)

    async def await_quota(self, node: int, kind: int) -> None:
        """A quota is the client's and not the connection's, so another connection would only run up the debt."""
        while (remaining := self.throttled_until(kind, node) - time.monotonic()) > 0:
            await asyncio.sleep(remaining)

    async def _add(self, node: int, lane: _Lane, *, spare: bool) -> bool:
        """Pausing before each attempt on a failing node paces every retry loop."""
        broker = self.brokers.get(node)
        try:
            if broker is None:
                return False
            if node in self.failing:
                await self.failing[node].wait()
            silent = partial(self._note_failure, broker, TimeoutError())
            connection = await self._network.open(broker.host, broker.port, self._arguments, silent)
        except Exception as error:
            if spare:
                lane.grow_at = time.monotonic() + _GROW_AGAIN_AFTER
            else:
                self._note_failure(broker, error)
            return False
        finally:
            lane.opening = None
        connection.on_throttle = partial(self._note_throttle, node)
        lane.connections.append(connection)
        self.failing.pop(node, None)
        self.holdups.clear((broker.host, broker.port))
        return True

    def _note_failure(self, broker: Any, error: Exception) -> None:
        node, host, port, _ = broker
        self.failing.setdefault(node, Backoff())
        detail = "no answer" if isinstance(error, TimeoutError) else describe(error)
        message = f"Cannot reach Kafka node {node} at its advertised address {host}:{port} ({detail}). Trying again."
        self.holdups.note("network", (host, port), message, CONNECT_TIMEOUT)
        self.on_failure()

    def _note_throttle(self, node: int, kind: int, seconds: float) -> None:
        if kind in _BYTE_QUOTAS:
            self._throttles[node, kind] = max(self.throttled_until(kind, node), time.monotonic() + seconds)
        self.holdups.note_quota(*_BYTE_QUOTAS.get(kind, _OTHER_QUOTAS), seconds)

"""What a worker knows of the cluster: its nodes, and the id and leaders of each topic that the app uses.

A node that is cut off from the controller goes on answering clients from what it last knew. It names itself as the
leader of partitions that have moved, and their old ends and the group's old commits look like any others. So no
single node is believed:

- Each refresh hears two nodes. If the cluster no longer lists one of them, its answer is thrown away, and nothing more
  is sent to it.
- A leader is replaced only by one of the same or a later epoch, for as long as the topic keeps its id.
"""

import asyncio
import contextlib
import random
from collections.abc import Callable, Collection
from functools import partial
from itertools import count
from typing import Any

from aiokafka import errors
from aiokafka.protocol.coordination import FindCoordinatorRequest

from asyncstreams._api.errors import AsyncStreamsError
from asyncstreams._broker.kafka import codes
from asyncstreams._broker.kafka.calls import Tasks
from asyncstreams._broker.kafka.coalesce import Coalescer
from asyncstreams._broker.kafka.diagnosis import bootstrap
from asyncstreams._broker.kafka.pool import Pool
from asyncstreams._broker.kafka.views import FindCoordinators, Leadership, Metadata, TopicView, View
from asyncstreams._broker.protocol import Partition

LOOKUP = "lookup"  # The lane of the requests that a node answers from memory.
_ASKED, _HEARD = 3, 2
_MAX_AGE = 5.0  # A stale leader gives a reader no error, only silence.
_MIN_AGE = 0.05


class ClusterState:
    def __init__(self, pool: Pool, client: Any, tasks: Tasks, watched: Callable[[], set[str]]) -> None:
        """`client` has the bootstrap servers. `watched` gives the topics to keep fresh."""
        # aiokafka's clients hold on to these two and to the pool's brokers, so all are changed in place.
        self.partitions: dict[str, dict[int, Leadership]] = {}
        self.denied: set[str] = set()
        self.topics: dict[str, TopicView] = {}
        self.controller = -1
        self.listeners: set[Callable[[], None]] = set()
        self._pool = pool
        self._client = client
        self._tasks = tasks
        self._watched = watched
        self._trusted: list[int] = []
        self._refreshes = count()
        self._applied: dict[str | None, int] = {}  # The refresh that last spoke of each topic, or of the nodes.
        self._outdated = asyncio.Event()
        self._refreshing: asyncio.Task[None] | None = None
        self._bootstraps: Coalescer[None, None] = Coalescer(self._bootstrap, tasks)
        self._views = Coalescer(self._refresh, tasks)
        self._coordinators = {kind: Coalescer(partial(self._find_coordinators, kind), tasks) for kind in (0, 1)}
        pool.on_failure = self.refresh_soon

    async def start(self) -> None:
        """Raises a `BrokerError` that says why no bootstrap server answered."""
        if not self._pool.brokers:
            await self._bootstraps.ask(())
        self._refreshing = self._refreshing or self._tasks.start(self._keep_fresh())

    def refresh_soon(self) -> None:
        self._outdated.set()

    async def refresh(self, topics: Collection[str]) -> None:
        await self._views.ask(topics)

    async def confirm(self, topics: Collection[str]) -> None:
        """Like `refresh`, for a caller who would go wrong by believing a stale node."""
        if not await self._views.ask(topics):
            raise errors.StaleMetadata("only one node answers, and it may be cut off from the others")

    async def view(self, topics: Collection[str] | None) -> View:
        """All topics for None, which are too many to keep."""
        await self.refresh(topics or ())
        if topics is None:
            return await self.ask(self.any_node(), None)
        return View(0, list(self._pool.brokers.values()), self.controller, {name: self.topics[name] for name in topics})

    async def ask(self, node: int, topics: Collection[str] | None) -> View:
        view: View = await self._pool.send(node, Metadata(topics), LOOKUP)
        if not view.brokers:
            raise errors.NodeNotReadyError(f"node {node} is still starting")
        return view

    async def coordinator(self, kind: int, key: str) -> int:
        code, node = (await self._coordinators[kind].ask([key]))[key]
        codes.check(code, key)
        return node

    def leadership(self, topic: str, number: int) -> Leadership:
        """Raises what Kafka would answer if the partition is unknown or has no leader."""
        found = self.partitions.get(topic, {}).get(number)
        if found is None:
            code = self.topics[topic].code if topic in self.topics else codes.NO_LEADER
            raise codes.error(code, topic) if code else codes.error(codes.UNKNOWN_TOPIC, f"{topic}[{number}]")
        if found.leader < 0:
            raise codes.error(codes.NO_LEADER, Partition(topic, number))
        return found

    def any_node(self) -> int:
        nodes = self._nodes()
        return next((node for node in nodes if node in self._trusted), nodes[0])

    def _nodes(self) -> list[int]:
        """The brokers, likeliest to answer first."""
        pool = self._pool
        nodes = random.sample(list(pool.brokers), len(pool.brokers))
        return sorted(nodes, key=lambda node: (node in pool.failing, not pool.is_connected(node, LOOKUP)))

    async def _keep_fresh(self) -> None:
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_MAX_AGE):
                    await self._outdated.wait()
            self._outdated.clear()
            with contextlib.suppress(errors.KafkaError):
                await self.refresh(self._watched())
            await asyncio.sleep(_MIN_AGE)

    async def _bootstrap(self, _: object) -> None:
        view = await bootstrap(self._pool.open, self._client)
        self._pool.brokers.update({broker.nodeId: broker for broker in view.brokers})
        self.controller = view.controller

    async def _refresh(self, topics: set[str]) -> bool:
        """Says whether the result can be relied on."""
        number = next(self._refreshes)
        views = await self._hear(topics)
        if not views:  # Every node may have come back at another address.
            with contextlib.suppress(AsyncStreamsError):
                await self._bootstraps.ask(())
                views = await self._hear(topics)
        if not views:
            raise errors.NodeNotReadyError("no node answers")
        confirmed = len(views) > 1 or all(len(view.brokers) == 1 for view in views.values())
        views = self._drop_the_stale(views)
        if self._is_latest(None, number):
            self._set_nodes(views)
        for topic in topics:
            if self._is_latest(topic, number):
                self._set_topic(topic, [view.topics[topic] for view in views.values()], confirmed)
        for listener in list(self.listeners):
            listener()
        return confirmed

    async def _hear(self, topics: set[str]) -> dict[int, View]:
        asking = {self._tasks.start(self.ask(node, topics)): node for node in self._nodes()[:_ASKED]}
        views: dict[int, View] = {}
        pending = set(asking)
        while pending and len(views) < _HEARD:
            done, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                with contextlib.suppress(errors.NodeNotReadyError):
                    views[asking[task]] = task.result()
        return views

    def _drop_the_stale(self, views: dict[int, View]) -> dict[int, View]:
        listed = {node: {broker.nodeId for broker in view.brokers} for node, view in views.items()}
        vouched = {node for witness in views for node in listed[witness] if node != witness}
        return {node: view for node, view in views.items() if node in vouched} or views

    def _is_latest(self, subject: str | None, number: int) -> bool:
        self._applied[subject] = max(number, self._applied.get(subject, number))
        return self._applied[subject] == number

    def _set_nodes(self, views: dict[int, View]) -> None:
        brokers = {broker.nodeId: broker for view in views.values() for broker in view.brokers}
        self._pool.set_brokers(brokers)
        self._trusted = list(views)
        named = next(iter(views.values())).controller
        self.controller = named if named in brokers else self._trusted[0]

    def _set_topic(self, name: str, views: list[TopicView], confirmed: bool) -> None:
        known = self.topics.get(name)
        found = [view for view in views if not view.code]
        if not found:
            if confirmed or known is None or known.code:
                self.topics[name] = views[0]
                self.partitions.pop(name, None)
                (self.denied.add if views[0].code == codes.TOPIC_DENIED else self.denied.discard)(name)
            return
        # An error can come with an id, if the topic was made while the node was answering.
        if known and known.id and not known.code and (not confirmed or any(view.id == known.id for view in found)):
            found.insert(0, known)
        merged: dict[int, Leadership] = {}
        for view in found:
            if view.id == found[0].id:
                merged |= {number: new for number, new in view.partitions.items() if _replaces(new, merged.get(number))}
        self.topics[name] = found[0]._replace(partitions=merged)
        self.partitions[name] = merged
        self.denied.discard(name)

    async def _find_coordinators(self, kind: int, keys: set[str]) -> dict[str, tuple[int, int]]:
        """Each key's error code and node."""
        await self.confirm(())
        node = self.any_node()
        connection = await self._pool.connection(node, LOOKUP)
        exchange = partial(self._pool.exchange, node, connection)
        if connection.offers(FindCoordinators):
            answer = await exchange(FindCoordinators(kind, keys))
            return {key: (code, found) for key, code, found in answer.partitions}
        answers = await asyncio.gather(*(exchange(FindCoordinatorRequest(key, kind)) for key in keys))
        return {key: (each.error_code, each.coordinator_id) for key, each in zip(keys, answers, strict=True)}


def _replaces(new: Leadership, old: Leadership | None) -> bool:
    return old is None or (new.epoch, new.leader >= 0) >= (old.epoch, old.leader >= 0)

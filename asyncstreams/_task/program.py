"""A stage's nodes built into connected operators, once per worker. Its tasks share them."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack

from asyncstreams._broker.protocol import RECORD_OVERHEAD, Partition
from asyncstreams._calls.call import Call
from asyncstreams._codecs import codec_for
from asyncstreams._core.inputs import InputSpec
from asyncstreams._core.job import Job, Operator
from asyncstreams._core.ports import Tracer
from asyncstreams._core.task import StageSpec
from asyncstreams._formats import names, rows
from asyncstreams._operators.checkpointed import Recall
from asyncstreams._operators.context import OperatorContext
from asyncstreams._operators.fan import Fan
from asyncstreams._operators.sources import Source
from asyncstreams._plan import Node, Stage
from asyncstreams._state.global_store import GlobalStore
from asyncstreams._state.keyed import StoreInfo
from asyncstreams._task.context import Capacity, WorkerContext
from asyncstreams._topics.layout import CHECKPOINTS, PARKED, Feed

_LAST = 1 << 30


class Program:
    def __init__(
        self,
        context: WorkerContext,
        capacity: Capacity,
        stage: Stage,
        global_stores: Mapping[Node, GlobalStore],
        pools: ExitStack,
        tracer: Tracer | None,
    ) -> None:
        self.stage = stage
        self.tracer = tracer
        self.stores: dict[str, StoreInfo] = {}
        self.operators: dict[Node, Operator] = {}
        self.sources: dict[str, Source] = {}
        self.calls: list[Call] = []  # Each operator that calls users' code.
        self._brake: Callable[[Job, Operator], bool] | None = None
        self._context = context
        self._nodes = {
            node: OperatorContext(
                node=node,
                rank=2 * at,
                stage=stage,
                stores=self.stores,
                calls=self.calls,
                settings=context.settings,
                environment=context.environment,
                warnings=context.warnings,
                destination=context.destinations.get,
                send=context.sender.send,
                canonical_topics=context.topics.canonical_topics,
                global_stores=global_stores,
                runners=capacity.runners,
                limits=capacity.limits,
                large_keys=context.large_keys,
                pools=pools,
            )
            for at, node in enumerate(stage.nodes)
        }
        for node in stage.nodes:
            self._add_stores(node)
        self._entries = {node: node.build(self._nodes[node]) for node in stage.nodes if node.build and not node.input}
        for node, entry in self._entries.items():
            entry.connect([self._target(node, port) for port in node.ports])
            self.operators[node] = entry.step if isinstance(entry, Recall) else entry
        if tracer:
            for call in self.calls:
                tracer.watch(call)
        has_timers = any(store.on_due for store in self.stores.values())
        has_timers |= any(stored.expires for stored in stage.stores.values())
        rekeys_plainly = bool(stage.feeds) and not any(node.waits for node in stage.nodes)
        keeps_order = self._is_plain if rekeys_plainly else None
        keyed = bool(stage.stores) or stage.parks
        self.spec = StageSpec(context.settings.group, stage.name, stage.timed, has_timers, keeps_order, keyed)

    def input(self, feed: Feed) -> InputSpec:
        if feed.topic not in self.sources:
            self.sources[feed.topic] = Source(self._nodes[feed.node], feed.input, feed.topic)
            self.sources[feed.topic].connect([self._target(feed.node, feed.node.ports[0])])
        source = self.sources[feed.topic]
        source.brake = self._brake
        moves_time = feed.input.kind != "table" or feed.node.timed
        return InputSpec(
            feed.topic, feed.input.kind, feed.input.order, feed.replays, moves_time, source, source.key_codec
        )

    def set_brake(self, brake: Callable[[Job, Operator], bool] | None) -> None:
        self._brake = brake
        for operator in (*self.sources.values(), *self.operators.values(), *self.calls):
            operator.brake = brake

    def stores_of(self, task: Partition) -> list[StoreInfo]:
        stores = list(self.stores.values())
        if self.stage.parks:
            stores.append(self._store(PARKED, names.parked(self._context.settings.group, task.topic), _LAST))
        if self.stage.checkpoints:
            stores.append(self._store(CHECKPOINTS, names.checkpoints(self._context.settings.group, task.topic), _LAST))
        return stores

    def _is_plain(self) -> bool:
        """A function that was declared plain may still turn out to return awaitables."""
        return not any(call.awaits for call in self.calls)

    def _add_stores(self, node: Node) -> None:
        for stored in node.stores:
            # A value that expires just as a timer falls due is still there for the timer.
            rank = _LAST if stored.expires else self._nodes[node].rank
            store = self._store(stored.name, names.changelog(self._context.settings.group, stored.name), rank)
            store.is_map = stored.is_map
            store.cold = stored.cold
            store.key_codec = codec_for(node.key_type, node.key_topic, is_key=True)
            self.stores[stored.name] = store

    def _store(self, name: str, topic: str, rank: int) -> StoreInfo:
        store = StoreInfo(name, topic, rank, cold=name in (PARKED, CHECKPOINTS))
        store.limit = self._context.destinations.get(topic).limit - RECORD_OVERHEAD - rows.OVERHEAD
        store.shift = self._context.topics.shifts.get(topic, 0)
        return store

    def _target(self, node: Node, port: list[Node]) -> Operator | None:
        targets = self._reached(port)
        return Fan(self._nodes[node].rank + 1, targets) if len(targets) > 1 else targets[0] if targets else None

    def _reached(self, port: list[Node]) -> list[Operator]:
        found = []
        for child in port:
            found += [self._entries[child]] if child.build else self._reached(child.ports[0])
        return found

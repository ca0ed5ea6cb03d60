"""A stage's nodes built into connected operators, once per worker. Its tasks share them."""

from asyncstreams._broker.protocol import RECORD_OVERHEAD
from asyncstreams._codecs import codec_for
from asyncstreams._formats import names, rows
from asyncstreams._operators.context import Host, OperatorContext
from asyncstreams._operators.fan import Fan
from asyncstreams._operators.sources import Source
from asyncstreams._plan import Input, Node, Stage
from asyncstreams._scheduling.calls import Call
from asyncstreams._scheduling.job import Operator
from asyncstreams._state.keyed import StoreInfo

LAST = 1 << 30


def make_shelf(host: Host, name: str, topic: str, rank: int, *, cold: bool = False) -> StoreInfo:
    shelf = StoreInfo(name, topic, rank, cold=cold)
    shelf.limit = host.destination(topic).limit - RECORD_OVERHEAD - rows.OVERHEAD
    shelf.shift = host.shift(topic)
    return shelf


class Program:
    def __init__(self, host: Host, stage: Stage) -> None:
        self.stage = stage
        self.shelves: dict[str, StoreInfo] = {}
        self.operators: dict[Node, Operator] = {}
        self.sources: dict[str, Source] = {}
        self._host = host
        self._ranks = {node: 2 * at for at, node in enumerate(stage.nodes)}
        for node in stage.nodes:
            self._add_shelves(node)
        for node in stage.nodes:
            if node.build and not node.input:
                self.operators[node] = node.build(self._site(node))
        for node, operator in self.operators.items():
            operator.connect([self._target(node, port) for port in node.ports])
        steps = [*self.operators.values(), *(shelf.on_due for shelf in self.shelves.values())]
        self._calls = [step for step in steps if isinstance(step, Call)]
        self._rekeys_plainly = bool(stage.feeds) and not any(node.waits for node in stage.nodes)
        self.has_timers = any(shelf.on_due for shelf in self.shelves.values()) or any(
            stored.expires for stored in stage.stores.values()
        )

    @property
    def keeps_order(self) -> bool:
        """A record that waits among plain steps must hold up its partition, if its order is to survive a key_by."""
        return self._rekeys_plainly and not any(call.awaits for call in self._calls)

    def source(self, node: Node, entry: Input, topic: str) -> Source:
        if topic not in self.sources:
            self.sources[topic] = Source(self._site(node), entry, topic)
            self.sources[topic].connect([self._target(node, node.ports[0])])
        return self.sources[topic]

    def _site(self, node: Node) -> OperatorContext:
        return OperatorContext(self._host, self.stage, node, self._ranks[node], self.shelves)

    def _add_shelves(self, node: Node) -> None:
        for stored in node.stores:
            # A value that expires just as a timer falls due is still there for the timer.
            rank = LAST if stored.expires else self._ranks[node]
            shelf = make_shelf(self._host, stored.name, names.changelog(self._host.settings.group, stored.name), rank)
            shelf.key_codec = codec_for(node.key_type, node.key_topic, is_key=True)
            self.shelves[stored.name] = shelf

    def _target(self, node: Node, port: list[Node]) -> Operator | None:
        targets = self._reached(port)
        return Fan(self._ranks[node] + 1, targets) if len(targets) > 1 else targets[0] if targets else None

    def _reached(self, port: list[Node]) -> list[Operator]:
        found = []
        for child in port:
            found += [self.operators[child]] if child.build else self._reached(child.ports[0])
        return found

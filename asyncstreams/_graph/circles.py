"""Tells whether one node's stage feeds another's, in a topology that is still being built."""

from asyncstreams._graph.builder import Graph
from asyncstreams._plan import Node


def feeds(graph: Graph, first: Node, second: Node) -> bool:
    """Whether they are in different stages, and records get from that of `first` to that of `second`."""
    beside: dict[Node, list[Node]] = {node: [] for node in graph.nodes}
    keepers: dict[str, Node] = {}
    for node in graph.nodes:
        children = [child for child in node.children if node not in graph.rekeyings and child not in graph.exchanges]
        sharing = [keepers.setdefault(stored.name, node) for stored in node.stores]
        for other in [*children, *sharing, *filter(None, [node.beside])]:
            beside[node].append(other)
            beside[other].append(node)
    onward = {node: [*others, *node.children] for node, others in beside.items()}
    return second in _reached(first, onward) - _reached(first, beside)


def _reached(start: Node, edges: dict[Node, list[Node]]) -> set[Node]:
    seen, waiting = set(), [start]
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            waiting += edges[node]
    return seen

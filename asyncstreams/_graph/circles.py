"""Tells whether one node's stage feeds another's, in a topology that is still being built."""

from asyncstreams._graph.builder import Graph
from asyncstreams._graph.walks import reached, sharing_state
from asyncstreams._plan import Node


def feeds(graph: Graph, first: Node, second: Node) -> bool:
    """Whether they are in different stages, and records get from that of `first` to that of `second`."""
    beside: dict[Node, list[Node]] = {node: [] for node in graph.nodes}
    for node, sharing in sharing_state(graph.nodes):
        children = [child for child in node.children if node not in graph.rekeyings and child not in graph.exchanges]
        for other in [*children, *sharing]:
            beside[node].append(other)
            beside[other].append(node)
    onward = reached([first], lambda node: [*beside[node], *node.children])
    return second in onward - reached([first], beside.__getitem__)

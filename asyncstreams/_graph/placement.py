"""Tells a function where in the topology its step stands, if it has the attribute that asks for that.

The functions of `asyncstreams.postgres` have it, since a record does not show what it has come through.
"""

from collections.abc import Sequence

from asyncstreams._graph.walks import reached
from asyncstreams._plan import Node

_HOOK = "__asyncstreams_placed__"

# They keep state, but what they pass on is made of one record.
_PASS_VALUES_ON = ("distinct", "table", "to_table", "table.map", "table.filter")


def tell_placement(nodes: Sequence[Node], parent: Node, function: object) -> None:
    """For a step that is about to be added after `parent`."""
    if (hook := getattr(function, _HOOK, None)) is None:
        return
    upstream = _with_ancestors(nodes, parent)
    twins = [node for node in nodes if getattr(node.function, _HOOK, None) is hook]
    hook(
        after_state=any(_accumulates(node) for node in upstream),
        shares_records=any(upstream & _with_ancestors(nodes, twin) for twin in twins),
    )


def follows_totals(nodes: Sequence[Node], step: Node) -> bool:
    """Whether a table, a window or a join works out the step's values, so that a replay can bring it other ones."""
    return any(node.kind != "process" and _accumulates(node) for node in _with_ancestors(nodes, step))


def _accumulates(node: Node) -> bool:
    return node.kind not in _PASS_VALUES_ON and any(stored.shape != "timers" for stored in node.stores)


def _with_ancestors(nodes: Sequence[Node], last: Node) -> set[Node]:
    return reached([last], lambda child: [node for node in nodes if child in node.children])

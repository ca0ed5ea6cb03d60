"""Ways through the nodes of a topology."""

from collections.abc import Callable, Iterable, Iterator

from asyncstreams._plan import Node


def reached(starts: Iterable[Node], following: Callable[[Node], Iterable[Node]]) -> set[Node]:
    """`starts`, and every node that `following` leads to from them."""
    seen: set[Node] = set()
    waiting = list(starts)
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            waiting += following(node)
    return seen


def sharing_state(nodes: Iterable[Node]) -> Iterator[tuple[Node, list[Node]]]:
    """Each node, with those that must be in its stage because it uses their state."""
    first_users: dict[str, Node] = {}
    for node in nodes:
        sharing = [first_users.setdefault(stored.name, node) for stored in node.stores]
        yield node, [*sharing, node.beside] if node.beside else sharing

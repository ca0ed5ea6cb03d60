"""Adds the nodes of a join."""

from collections.abc import Callable
from functools import partial
from typing import Any

from asyncstreams._api.durations import milliseconds
from asyncstreams._api.errors import UsageError
from asyncstreams._api.store import stored_name
from asyncstreams._graph.builder import Place, require_plain, require_type
from asyncstreams._graph.tables import pair_type, spec_of
from asyncstreams._operators.joins import JoinShape, JoinSide
from asyncstreams._operators.tables import GlobalJoin, TableJoin


def join_table(
    left: Place,
    right: Place,
    on: Callable[[Any], Any] | None,
    name: str | None,
    keep: bool,
) -> Place:
    left.same_graph(right, "a join")
    label = f"join-{right.node.name}" if name is None else stored_name(name, "A step's name")
    if right.node.kind == "global_table" and right.node.input:
        if on is not None:
            require_plain(on, "on=")
        build = partial(GlobalJoin, table=right.node, entry=right.node.input, on=on, keep_unmatched=keep)
        node = left.graph.add("global_join", label, build, exact=name is not None)
    elif on is not None:
        raise UsageError("on= needs a global_table. To join this table by another key, put key_by on the stream first.")
    else:
        read = partial(TableJoin, table=spec_of(right), keep_unmatched=keep)
        node = left.graph.add("join", label, read, exact=name is not None)
        node.beside = right.node
    return left.then(node, pair_type(left.value, right.value, False, keep))


def join_streams(
    left: Place, right: Place, within: object, grace: object, name: object, keeps: tuple[bool, bool]
) -> Place:
    left.same_graph(right, "a join")
    if within is None or name is None:
        raise UsageError("A join of two streams needs within=, how far apart in time a pair may be, and name=.")
    label = stored_name(name, "A join's name")
    fix = "Annotate what the step before the join returns."
    types = (
        require_type(left.value, f"The left side of {label}", fix),
        require_type(right.value, f"The right side of {label}", fix),
    )
    shape = JoinShape(
        label, milliseconds(within, "within", zero=True), milliseconds(grace, "grace", zero=True), types, keeps
    )
    pair = pair_type(left.value, right.value, keeps[1], keeps[0])
    stored = f"join within={shape.within} grace={shape.grace}"
    first = left.keeping("join", label, stored, partial(JoinSide, shape=shape, side=0), pair)
    second = right.then(left.graph.add("join", f"{label}-right", partial(JoinSide, shape=shape, side=1)), pair)
    second.node.beside = first.node
    merged = left.graph.add("merge", f"{label}-pairs", None)
    for side in (first, second):
        side.node.timed = True
        side.node.delays = {0: shape.within + shape.grace} if any(keeps) else {}
        side.then(merged, pair)
    return first._replace(node=merged)

"""Adds the stores of a `process` step, and the node of `distinct`."""

from collections.abc import Callable
from functools import partial
from typing import Any

from asyncstreams._api.durations import milliseconds
from asyncstreams._api.errors import UsageError
from asyncstreams._api.store import MapStore, Store, stored_name
from asyncstreams._graph.builder import Place, refuse_generator, require_plain
from asyncstreams._operators.distinct import Distinct
from asyncstreams._plan import Stored


def add_store(step: Place, store: Store[Any] | MapStore[Any, Any]) -> None:
    is_map = isinstance(store, MapStore)
    if is_map and step.node.policy.run_in == "process":
        raise UsageError(
            f"Step {step.node.name} has run_in='process', and each call would have to copy all of {store!r} there. "
            "Do the heavy work in a map with run_in='process', and use the store in a step before or after it."
        )
    stored = Stored(store._name, "map store" if is_map else "store", store._ttl is not None, is_map)
    step.graph.store(step.node, stored, store)


def distinct(stream: Place, by: Callable[[Any], object] | None, within: object, name: object) -> Place:
    label = stored_name(name, "The name of distinct")
    span = milliseconds(within, f"within= of {label}")
    if by is not None:
        require_plain(by, f"by= of {label}")
        refuse_generator(label, by)
    node = stream.graph.add("distinct", label, partial(Distinct, by=by, within=span), exact=True)
    node.timed = True
    stream.graph.store(node, Stored(label, f"distinct within={span}", expires=True, is_map=True), node)
    return stream.then(node, stream.value)

"""The nodes of a topology as they are added, and a place among them that a stream stands for."""

from __future__ import annotations

import inspect
import pickle
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from asyncstreams._api.errors import UsageError
from asyncstreams._api.store import stored_name
from asyncstreams._calls.policies import Policy
from asyncstreams._config.settings import positive
from asyncstreams._core.job import Operator
from asyncstreams._graph import hints
from asyncstreams._graph.checkpoints import checkpointed
from asyncstreams._graph.placement import tell_placement
from asyncstreams._operators.context import OperatorContext
from asyncstreams._operators.functions import is_async
from asyncstreams._operators.table_rows import TableSpec
from asyncstreams._plan import UNKNOWN, Node, Stored, Tenancy


class Rekeying(NamedTuple):
    """A `key_by`. Whether it needs a topic is known only when everything after it has been added."""

    key: Any
    value: Any
    park: bool
    tenancy: Tenancy | None = None


class Exchange(NamedTuple):
    """A topic before a node, named after it. All of the node's parents write bytes to it, from whichever stage."""

    keys_of: str | None = None  # See `Input`.


@dataclass
class Graph:
    nodes: list[Node] = field(default_factory=list)
    rekeyings: dict[Node, Rekeying] = field(default_factory=dict)
    exchanges: dict[Node, Exchange] = field(default_factory=dict)
    tables: dict[Node, TableSpec] = field(default_factory=dict)
    stores: dict[str, object] = field(default_factory=dict)  # What each stored name belongs to.
    merges: dict[Node, list[tuple[Node, int]]] = field(default_factory=dict)  # The node and port of each stream.
    default_names: dict[Node, str] = field(default_factory=dict)  # Before any suffix.
    unfinished: dict[Node, str] = field(default_factory=dict)  # Why the topology cannot be built yet.

    def add(
        self, kind: str, name: str, build: Callable[[OperatorContext], Operator] | None, *, exact: bool = False
    ) -> Node:
        """Adds a node. A name that repeats gets a suffix, unless it must be `exact`."""
        taken = {node.name: node for node in self.nodes}
        free = next(each for each in (name, *(f"{name}-{n}" for n in range(2, len(taken) + 3))) if each not in taken)
        if exact and name in taken:
            if taken[name].exact:
                raise UsageError(f"Two steps are called {name}. Give each its own name.")
            taken[name].name, free = free, name
        self.nodes.append(node := Node(kind, free, build, exact=exact))
        if not exact:
            self.default_names[node] = name
        return node

    def store(self, node: Node, stored: Stored, owner: object) -> None:
        if self.stores.setdefault(stored.name, owner) is not owner:
            raise UsageError(f"Two stores, tables or steps keep state under the name {stored.name}. Rename one.")
        node.stores.append(stored)


class Place(NamedTuple):
    """One output of a node, and what is known of the records there."""

    graph: Graph
    node: Node
    port: int
    key: Any
    value: Any

    def then(self, node: Node, value: Any) -> Place:
        self.node.ports[self.port].append(node)
        node.key_type = self.key
        return Place(self.graph, node, 0, self.key, value)

    def step(
        self,
        kind: str,
        function: Any,
        options: Mapping[str, Any],
        build: Callable[[OperatorContext], Operator],
        value: Any,
        result: Any = UNKNOWN,
    ) -> Place:
        """`result` is what the function returns, if the step does not pass that on as its `value`."""
        if not callable(function):
            raise UsageError(
                f"{kind} takes a function, not {function!r}. Pass the function itself, without calling it."
            )
        exact = "name" in options
        name = stored_name(options["name"], "A step's name") if exact else hints.name_of(function, kind)
        policy = Policy.of(name, options)
        check_pool(name, function, policy)
        if kind in ("for_each", "filter", "process"):
            refuse_generator(name, function)
        if policy.checkpoint:
            if not exact:
                raise UsageError(f"Step {name} has checkpoint=True, and needs name= too: results are stored under it.")
            build = checkpointed(kind, name, function, policy, build, result if kind == "key_by" else value)
        tell_placement(self.graph.nodes, self.node, function)
        node = self.graph.add(kind, name, build, exact=exact)
        node.policy, node.function = policy, function
        node.waits = is_async(function) or bool(policy.run_in) or policy.checkpoint
        return self.then(node, value)

    def keeping(
        self, kind: str, name: object, shape: str, build: Callable[[OperatorContext], Operator], value: Any
    ) -> Place:
        """Adds a built-in step that stores rows under its name."""
        node = self.graph.add(kind, stored_name(name, f"The name of {kind}"), build, exact=True)
        self.graph.store(node, Stored(node.name, shape), node)
        return self.then(node, value)

    def same_graph(self, other: Place, doing: str) -> None:
        if other.graph is not self.graph:
            raise UsageError(f"Both sides of {doing} must come from the same Topology.")


def check_pool(name: str, function: Any, policy: Policy) -> None:
    if policy.run_in and is_async(function):
        raise UsageError(f"Step {name} is async, and run_in is for plain functions. Drop one or the other.")
    if policy.run_in == "process":
        try:
            pickle.dumps(function)
        except Exception as error:
            raise UsageError(
                f"Step {name} has run_in='process', so its function must be defined at the top of a module: {error}"
            ) from None


def refuse_generator(name: str, function: Any) -> None:
    """Nothing would iterate it, so each record would finish with none of its code run."""
    candidates = (function, type(function).__call__)
    if any(inspect.isgeneratorfunction(each) or inspect.isasyncgenfunction(each) for each in candidates):
        raise UsageError(f"The function of step {name} yields. Use flat_map for that, or ctx.emit in process.")


def require_plain(function: Any, what: str, fix: str = "Do async work in a map before it.") -> None:
    if not callable(function) or is_async(function):
        raise UsageError(f"{what} must be a plain function. {fix}")


def tenancy_of(tenant: Any, concurrency: object) -> Tenancy | None:
    if tenant is None:
        if concurrency is not None:
            raise UsageError("tenant_concurrency= needs tenant=, the function that tells whose a value is.")
        return None
    require_plain(tenant, "tenant=")
    return Tenancy(tenant, 0 if concurrency is None else positive(concurrency, "tenant_concurrency"))


def first_known(*types: Any) -> Any:
    return next((each for each in types if each is not UNKNOWN), UNKNOWN)


def require_type(found: Any, what: str, fix: str) -> Any:
    if found is UNKNOWN:
        raise UsageError(f"{what} is stored, so its type must be known. {fix}")
    return found

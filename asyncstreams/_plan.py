"""A topology once it is compiled: what the runtime runs, and what `describe` draws."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from asyncstreams._calls.policies import Policy
from asyncstreams._calls.resource import Resource
from asyncstreams._core.job import Operator

UNKNOWN: Any = type("Unknown", (), {"__repr__": lambda _: "..."})()  # A type that nothing tells.


class Stored(NamedTuple):
    """Something that keeps rows under a name."""

    name: str
    shape: str  # What the rows mean. A deploy may change only the grace in it.
    expires: bool = False
    is_map: bool = False  # Whether a key may have any number of rows.
    cold: bool = False  # Whether its rows that have a sub stay on disk, and are read in pages.


class Tenancy(NamedTuple):
    """`tenant=`, and `tenant_concurrency=` or 0."""

    function: Callable[[Any], object]
    concurrency: int


@dataclass(eq=False)
class Input:
    """Where a stage's records come from."""

    kind: str  # "source", "table", "global_table" or "repartition"
    topics: list[str]
    key: Any
    value: Any
    patterns: list[re.Pattern[str]] = field(default_factory=list)
    order: str = "key"
    timestamp: Callable[[Any], Any] | None = None
    idle: float | None = None
    park: bool = False
    tenancy: Tenancy | None = None
    supersede: str | None = None
    is_exchange: bool = False  # Whether it is a repartition whose records must all reach the step that reads them.
    keys_of: str | None = None  # A store of the stage whose keys it passes on unchanged, if it does.


@dataclass(eq=False)
class Node:
    kind: str
    name: str
    build: Callable[[Any], Operator] | None  # Takes an `OperatorContext`. None if the node only passes records on.
    ports: list[list[Node]] = field(default_factory=lambda: [[]])  # What follows each of its outputs.
    policy: Policy = field(default_factory=Policy)
    function: Callable[..., Any] | None = None
    waits: bool = False  # Whether it is known to make async calls.
    input: Input | None = None
    topic: str | None = None  # What it writes to, if that is fixed.
    writes: tuple[Any, Any] = (UNKNOWN, UNKNOWN)  # A sink's key and value types, where they are given.
    stores: list[Stored] = field(default_factory=list)
    beside: Node | None = None  # A node whose state it shares, and which must therefore be in its stage.
    timed: bool = False  # Whether its results depend on event time.
    delays: dict[int, int] = field(default_factory=dict)  # How far each output's event time trails its input's.
    lag: int = 0  # The sum of the delays above it in its stage.
    exact: bool = False  # Whether the user gave its name.
    key_type: Any = None
    key_topic: str = ""  # The topic that its keys came from.

    @property
    def reads_ids(self) -> bool:
        """Whether it shows ids to the user's code."""
        return self.kind in ("records", "process")

    @property
    def derived(self) -> list[Node]:
        """If it is a table, the steps that make other tables of it. They follow the second of its two outputs."""
        return self.ports[1] if self.stores and len(self.ports) == 2 else []

    @property
    def children(self) -> Iterator[Node]:
        return (child for port in self.ports for child in port)


def lags(nodes: list[Node], less: Mapping[Node, int]) -> dict[Node, int]:
    """The sum of the delays above each node of a stage, with `less` taken off the delays of some."""
    found = dict.fromkeys(nodes, 0)
    right_sides = {node.beside: node for node in nodes if node.beside and node.timed}
    for node in nodes:
        if right := right_sides.get(node):  # Both sides of a join go by one clock.
            found[node] = found[right] = max(found[node], found[right])
        for number, port in enumerate(node.ports):
            delay = node.delays[number] - less.get(node, 0) if number in node.delays else 0
            for child in port:
                found[child] = max(found[child], found[node] + delay)
    return found


@dataclass(eq=False)
class Stage:
    name: str
    nodes: list[Node]  # Each comes after all that feed it, or feed the other side of its join.
    feeds: dict[str, Stage] = field(default_factory=dict)  # The repartition topics it writes, and their readers.
    timed: bool = False
    transactional: bool = False

    @property
    def entries(self) -> list[tuple[Node, Input]]:
        return [(node, node.input) for node in self.nodes if node.input]

    @property
    def topics(self) -> list[str]:
        return sorted(topic for _, entry in self.entries for topic in entry.topics)

    @property
    def stores(self) -> dict[str, Stored]:
        return {stored.name: stored for node in self.nodes for stored in node.stores}

    @property
    def parks(self) -> bool:
        return any(entry.park for _, entry in self.entries)

    @property
    def has_tenants(self) -> bool:
        return any(entry.tenancy for _, entry in self.entries)

    @property
    def caps_tenants(self) -> bool:
        return any(entry.tenancy and entry.tenancy.concurrency for _, entry in self.entries)

    @property
    def checkpoints(self) -> bool:
        return any(node.policy.checkpoint for node in self.nodes)

    @property
    def stateful(self) -> bool:
        """Whether its tasks have changelogs and a local file."""
        return bool(self.stores) or self.parks or self.checkpoints

    @property
    def joint(self) -> bool:
        """Whether one task reads the same partition of every input. Otherwise each partition is a task."""
        return bool(self.stores)


@dataclass(eq=False)
class Plan:
    stages: list[Stage]
    global_tables: list[Node]
    resources: list[Resource[Any]]
    reference: str = "app:topology"  # How a command names the topology.
    flags: tuple[str, ...] = ()  # What else a command needs to find this run of it.

    @property
    def nodes(self) -> list[Node]:
        """Those of all stages. A global table belongs to none."""
        return [node for stage in self.stages for node in stage.nodes]

    @property
    def outside_inputs(self) -> list[Input]:
        """All that it reads, but for its own repartitions."""
        nodes = self.nodes + self.global_tables
        return [node.input for node in nodes if node.input and node.input.kind != "repartition"]

    @property
    def reads_ids(self) -> bool:
        return any(node.reads_ids for node in self.nodes)

    @property
    def chooses_topics(self) -> bool:
        """Whether a sink has a function that names the topic."""
        return any(node.kind == "sink" and not node.topic for node in self.nodes)

    @property
    def table_changes(self) -> set[str]:
        """The repartition topics that lead from one table to another, which would stay wrong if one lost a record."""
        keyed = {child.topic for node in self.nodes if node.kind == "key_by" for child in node.children}
        return {topic for stage in self.stages for topic in stage.feeds if topic not in keyed}

    @property
    def sinks(self) -> list[str]:
        return sorted({node.topic for node in self.nodes if node.kind == "sink" and node.topic})

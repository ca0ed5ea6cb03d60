"""Cuts a topology into stages at its repartitions, and refuses what cannot run."""

from dataclasses import replace
from functools import partial
from graphlib import CycleError, TopologicalSorter
from typing import Any

from asyncstreams._api.errors import UsageError
from asyncstreams._calls.resource import Resource
from asyncstreams._codecs import codec_for
from asyncstreams._config.settings import Settings
from asyncstreams._formats import names
from asyncstreams._graph import ids
from asyncstreams._graph.builder import Exchange, Graph, Rekeying, require_type
from asyncstreams._graph.keys import check_keys
from asyncstreams._graph.walks import sharing_state
from asyncstreams._operators.repartition import Repartition
from asyncstreams._plan import Input, Node, Plan, Stage, lags

_KEEP_THE_LATEST = ("process", "table", "to_table", "table.map", "table.filter")


def compile_plan(graph: Graph, resources: list[Resource[Any]], settings: Settings) -> Plan:
    """Works on a copy, so that one topology can be run many times and with different settings."""
    for reason in graph.unfinished.values():
        raise UsageError(reason)
    global_tables = [node for node in graph.nodes if node.kind == "global_table"]
    copies = {node: replace(node) for node in graph.nodes if node.kind != "global_table"}
    for copy in copies.values():
        copy.ports = [[copies[child] for child in port] for port in copy.ports]
        copy.beside = copy.beside and copies[copy.beside]
    nodes = list(copies.values())
    if not nodes:
        raise UsageError("The topology has no source. Start a stream with topology.source('some-topic').")
    ids.warn_of_shifting_ids(graph.default_names)
    merges = {
        copies[merge]: [(copies[node], port) for node, port in outputs]
        for merge, outputs in graph.merges.items()
        if not _only_sinks(merge)
    }
    nodes = ids.separate_branches(nodes, merges) + nodes  # Each arm comes as early as it can, to keep items in order.
    for node, rekeying in graph.rekeyings.items():
        nodes += _repartition(copies[node], rekeying, settings.group)
    for node, exchange in graph.exchanges.items():
        nodes += _exchange(copies[node], exchange, nodes, settings.group)
    stages = [Stage("", _in_order(part)) for part in _connected(nodes)]
    readers = {topic: stage for stage in stages for topic in stage.topics}
    for stage in stages:
        stage.name = "+".join(stage.topics or [node.name for node, _ in stage.entries])
        stage.feeds = {
            node.topic: readers[node.topic] for node in stage.nodes if node.kind == "repartition" and node.topic
        }
        stage.transactional = settings.guarantee == "exactly_once" or stage.stateful or bool(stage.feeds)
        stage.timed = any(node.timed or _expires(node) for node in stage.nodes)
        stage.timed |= stage.joint and len(stage.topics) > 1
        _follow_edges(stage)
        _check(stage, settings)
        check_keys(stage)
    _spread_time(stages)
    return Plan(sorted(stages, key=lambda stage: stage.name), global_tables, resources)


def _repartition(node: Node, rekeying: Rekeying, group: str) -> list[Node]:
    """Puts a topic between a `key_by` and whatever follows it, but for sinks."""
    onward = [child for child in node.ports[0] if not _only_sinks(child)]
    if not onward:
        if rekeying.park:
            raise UsageError(f"Only sinks follow {node.name}, so there is nothing for overflow='park' to do.")
        if rekeying.tenancy:
            raise UsageError(f"Only sinks follow {node.name}, so there is nothing for tenant= to do.")
        return []
    if not node.exact:
        raise UsageError(f"key_by({node.name}) needs name=, since its records pass through a topic of that name.")
    key = require_type(rekeying.key, f"The key of {node.name}", "Annotate what its function returns, or give key=.")
    value = require_type(rekeying.value, f"The value at {node.name}", "Annotate the step before it, or give value=.")
    topic = names.repartition(group, node.name)
    codec_for(key, topic, is_key=True)
    codec_for(value, topic)
    writer = Node("repartition", f"sink:{topic}", partial(Repartition, topic=topic, value=value), topic=topic)
    entry = Input("repartition", [topic], key, value, park=rekeying.park, tenancy=rekeying.tenancy)
    node.ports = [[*(child for child in node.ports[0] if child not in onward), writer]]
    return [writer, Node("source", f"source:{topic}", None, [onward], input=entry)]


def _exchange(reader: Node, exchange: Exchange, nodes: list[Node], group: str) -> list[Node]:
    topic = names.repartition(group, reader.name)
    build = partial(Repartition, topic=topic, value=bytes)
    writers: list[Node] = []
    for port in [port for node in nodes for port in node.ports if reader in port]:
        suffix = f"-{len(writers) + 1}" if writers else ""
        writers.append(Node("repartition", f"sink:{topic}{suffix}", build, topic=topic))
        port[port.index(reader)] = writers[-1]
    entry = Input("repartition", [topic], reader.key_type, bytes, is_exchange=True, keys_of=exchange.keys_of)
    return [*writers, Node("source", f"source:{topic}", None, [[reader]], input=entry)]


def _only_sinks(node: Node) -> bool:
    return node.kind == "sink" or (node.kind == "merge" and all(map(_only_sinks, node.children)))


def _connected(nodes: list[Node]) -> list[list[Node]]:
    """Groups the nodes that pass records to each other or share state."""
    part = {node: [node] for node in nodes}
    for node, sharing in sharing_state(nodes):
        for other in [*node.children, *sharing]:
            if part[other] is not part[node]:
                joined = part[node] + part[other]
                part.update(dict.fromkeys(joined, joined))
    return [
        [node for node in nodes if part[node] is group] for group in {id(each): each for each in part.values()}.values()
    ]


def _in_order(nodes: list[Node]) -> list[Node]:
    """Parents first, and otherwise in the order in which they were added.

    Rows that fall due together go in this order. A join's rows must outlast the results of both its sides.
    """
    parents = {node: [other for other in nodes if node in other.children] for node in nodes}
    for node in nodes:
        if node.beside and node.timed:
            parents[node.beside] += parents[node]
            parents[node].append(node.beside)
    ordered: dict[Node, None] = {}
    while len(ordered) < len(nodes):
        ordered[next(node for node in nodes if node not in ordered and all(p in ordered for p in parents[node]))] = None
    return list(ordered)


def _follow_edges(stage: Stage) -> None:
    for node in stage.nodes:
        if node.input:
            node.key_topic = node.input.topics[0] if node.input.topics else node.name
            # A table's timestamps move event time only if its changes reach something that follows it.
            node.timed = node.input.kind == "table" and (_needs_time(node, stage) or _ages_alone(node, stage))
        for child in node.children:
            child.key_topic = child.key_topic or node.key_topic
    for node, lag in lags(stage.nodes, {}).items():
        node.lag = lag
    writers = [node for node in stage.nodes if node.kind == "repartition"]
    for node in writers:  # A task has one watermark for each topic.
        node.lag = max(other.lag for other in writers if other.topic == node.topic)


def _needs_time(node: Node, stage: Stage) -> bool:
    return any(child.timed or child.topic in stage.feeds or _needs_time(child, stage) for child in node.children)


def _ages_alone(node: Node, stage: Stage) -> bool:
    """A table's history is aged by the streams that look it up, and by the table itself where there are none."""
    return any(map(_expires, node.children)) and all(entry.kind == "table" for _, entry in stage.entries)


def _expires(node: Node) -> bool:
    return any(stored.expires for stored in node.stores)


def _check(stage: Stage, settings: Settings) -> None:
    entries = [entry for _, entry in stage.entries]
    orders = {entry.order for entry in entries}
    keeper = next(iter(stage.stores), None)
    if stage.stateful and any(entry.patterns for entry in entries):
        raise UsageError(
            f"{'State is' if keeper or stage.parks else 'Checkpoints are'} kept by partition, so {stage.name} cannot "
            "be a pattern. Put key_by after the source."
        )
    if keeper and orders not in ({"key"}, {"partition"}):
        raise UsageError(f"{keeper} keeps state by key, so every source before it needs order='key'.")
    if stage.parks and orders != {"key"}:
        raise UsageError("overflow='park' keeps a queue for each key, so it needs order='key'.")
    if any(entry.supersede for entry in entries):
        _check_superseding(stage)
    for node in stage.nodes:
        if node.policy.on_error == "dead_letter" and not settings.dead_letter:
            raise UsageError(
                f"Step {node.name} has on_error='dead_letter', but no topic is named. Set dead_letter too."
            )
    if settings.dead_letter in stage.topics:
        raise UsageError(f"{settings.dead_letter} is both a source and the dead_letter topic, so failures would loop.")


def _check_superseding(stage: Stage) -> None:
    if any(entry.supersede and entry.order != "key" for _, entry in stage.entries):
        raise UsageError("supersede= keeps the newest record of each key, so it needs order='key'.")
    for node in stage.nodes:
        if node.kind in ("join", "global_join") or (node.stores and node.kind not in _KEEP_THE_LATEST):
            raise UsageError(
                f"Step {node.name} is a window, an aggregate or a join, and supersede= would make its results depend "
                "on timing. Drop supersede=, or write the results to a topic and supersede where that is read."
            )


def _spread_time(stages: list[Stage]) -> None:
    """A stage that feeds one which follows event time must follow it too, to send it watermarks."""
    for _ in stages:
        for stage in stages:
            stage.timed |= any(reader.timed for reader in stage.feeds.values())
    try:
        TopologicalSorter({stage: list(stage.feeds.values()) for stage in stages if stage.timed}).prepare()
    except CycleError as error:
        topics = ", ".join(topic for stage in error.args[1][1:] for topic in stage.feeds)
        raise UsageError(
            f"Records that went through {topics} meet a stream or a store from before it, so event time would wait "
            "for itself. Put a key_by on the other branch too."
        ) from None

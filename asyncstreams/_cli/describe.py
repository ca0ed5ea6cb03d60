"""`asyncstreams describe`: the plan as text or as a Mermaid chart. It needs no broker."""

import argparse
from collections.abc import Iterator

from asyncstreams._calls.policies import Policy
from asyncstreams._cli.exits import CLEAN
from asyncstreams._cli.loading import add_app_arguments, compile_app
from asyncstreams._cli.parser import Commands
from asyncstreams._cli.topics import internal_topics, outside_topics
from asyncstreams._config.settings import Settings
from asyncstreams._observe.text import counted
from asyncstreams._plan import Node, Plan, Stage
from asyncstreams._topics.layout import Layout


def add_command(subparsers: Commands) -> None:
    about = "Shows an app's stages, steps and topics. It needs no broker."
    parser = subparsers.add_parser("describe", help="show an app's plan and topics", description=about)
    parser.add_argument("--format", choices=("text", "mermaid"), default="text", help="(default: text)")
    add_app_arguments(parser)
    parser.set_defaults(handler=describe)


def describe(args: argparse.Namespace) -> int:
    plan, settings = compile_app(args)
    print("\n".join((_mermaid if args.format == "mermaid" else _text)(plan, settings)), flush=True)
    return CLEAN


def _text(plan: Plan, settings: Settings) -> Iterator[str]:
    yield f"{settings.group}: {settings.guarantee}, up to {counted(settings.concurrency, 'call')} at once per worker"
    if settings.query_token:
        yield "Workers answer each other's queries, with query_token."
    for number, stage in enumerate(plan.stages, 1):
        yield f"\n{_heading(number, stage)}"
        seen: set[Node] = set()
        for node, _ in stage.entries:
            yield from _tree(node, "  ", "  ", seen)
    yield "\nTopics"
    topics = outside_topics(plan, settings) | internal_topics(Layout(plan, settings, {}), settings)
    width = max(map(len, topics))
    yield from (f"  {topic:{width}}  {role}" for topic, role in topics.items())


def _tree(node: Node, first: str, rest: str, seen: set[Node]) -> Iterator[str]:
    """A chain of steps runs straight down, and is indented only where it forks."""
    if node in seen:
        yield f"{first}{_title(node)}, as above"
        return
    seen.add(node)
    yield first + _title(node) + (f"  ({notes})" if (notes := _notes(node)) else "")
    edges = list(_edges(node))
    for at, (label, child) in enumerate(edges, 1):
        if len(edges) == 1 and not label:
            yield from _tree(child, rest, rest, seen)
        else:
            branch = f"{rest}+- {label}: " if label else f"{rest}+- "
            yield from _tree(child, branch, rest + ("   " if at == len(edges) else "|  "), seen)


def _mermaid(plan: Plan, settings: Settings) -> Iterator[str]:
    nodes = plan.nodes
    ids = {node: f"n{number}" for number, node in enumerate([*nodes, *plan.global_tables])}
    readers = {topic: node for node in nodes if node.input for topic in node.input.topics}
    yield "flowchart LR"
    for number, stage in enumerate(plan.stages, 1):
        yield f'  subgraph stage{number}["{_escaped(_heading(number, stage))}"]'
        yield from (f"    {ids[node]}{_shape(node)}" for node in stage.nodes)
        yield "  end"
    yield from (f"  {ids[node]}{_shape(node)}" for node in plan.global_tables)
    for node in nodes:
        for label, child in _edges(node):
            yield f"  {ids[node]} -->{f'|{label}|' if label else ''} {ids[child]}"
        if node.topic in readers:
            yield f"  {ids[node]} -.-> {ids[readers[node.topic]]}"
        if node.beside:
            yield f"  {ids[node.beside]} -.- {ids[node]}"
    topics = outside_topics(plan, settings) | internal_topics(Layout(plan, settings, {}), settings)
    yield from (f"  %% topic {_escaped(topic)}: {role}" for topic, role in topics.items())


def _shape(node: Node) -> str:
    label = "<br>".join(_escaped(text) for text in (_title(node), _notes(node)) if text)
    if node.input or node.kind in ("sink", "repartition"):
        return f'(["{label}"])'
    return f'[("{label}")]' if node.stores else f'["{label}"]'


def _escaped(text: str) -> str:
    return "".join(each if each.isalnum() or each in " _.,:=/-()" else f"#{ord(each)};" for each in text)


def _heading(number: int, stage: Stage) -> str:
    traits = [trait for trait, has in (("transactional", stage.transactional), ("event time", stage.timed)) if has]
    return f"Stage {number}" + (f" ({', '.join(traits)})" if traits else "")


def _edges(node: Node) -> Iterator[tuple[str, Node]]:
    for number, port in enumerate(node.ports):
        yield from ((_port_name(node, number), child) for child in port)


def _port_name(node: Node, number: int) -> str:
    if node.kind == "branch":
        return "else" if number == len(node.ports) - 1 else f"case {number + 1}"
    return ("changes", "final", "late", "changes and withdrawals")[number] if len(node.ports) == 4 else ""


def _title(node: Node) -> str:
    if node.input:
        verb = "load" if node.input.kind == "global_table" else "read"
        return f"{verb} {', '.join([*node.input.topics, *(f'/{each.pattern}/' for each in node.input.patterns)])}"
    if node.kind in ("sink", "repartition"):
        return f"write {node.topic or 'the topic that its function returns'}"
    return node.kind if node.name == node.kind else f"{node.kind} {node.name}"


def _notes(node: Node) -> str:
    notes = list(_options(node.policy))
    notes += [f"keeps {stored.name}: {stored.shape}" for stored in node.stores]
    if node.beside:
        notes.append(f"with {node.beside.name}")
    if entry := node.input:
        notes += [f"order {entry.order}"] if entry.order != "key" else []
        notes += [f"idle {entry.idle:g} s"] if entry.idle else []
        notes += ["parks on overflow"] if entry.park else []
        if tenancy := entry.tenancy:
            most = f" with up to {counted(tenancy.concurrency, 'call')} each" if tenancy.concurrency else ""
            notes.append(f"tenants take turns{most}")
        notes += [f"supersedes {entry.supersede} records"] if entry.supersede else []
    return ", ".join(notes)


def _options(policy: Policy) -> Iterator[str]:
    if policy.timeout:
        yield f"timeout {policy.timeout:g} s"
    if policy.retry:
        yield f"{policy.retry._attempts or 'endless'} attempts"
    if policy.rate:
        yield f"{policy.rate._amount:g} per {policy.rate._per:g} s" + (" for each key" if policy.rate._key else "")
    if policy.concurrency:
        yield f"concurrency {policy.concurrency}"
    if policy.breaker:
        yield f"breaker at {policy.breaker._failures} failures"
    if policy.run_in:
        yield f"in a {policy.run_in}"
    if policy.checkpoint:
        yield "checkpoints"
    if policy.on_error:
        yield f"on error {policy.on_error}"

"""Adds the nodes of tables. A table's place is its `VALUES` output, with the type of its rows."""

from collections.abc import Callable
from functools import partial
from typing import Any, Optional

from asyncstreams._api.durations import milliseconds
from asyncstreams._api.store import stored_name
from asyncstreams._codecs import StateCodec, codec_for, state_codec
from asyncstreams._core.job import Operator
from asyncstreams._formats import names
from asyncstreams._graph import circles, hints
from asyncstreams._graph.builder import Place, Rekeying, first_known, refuse_generator, require_plain, require_type
from asyncstreams._operators.context import OperatorContext
from asyncstreams._operators.derived import CopyRows, FilterRows, JoinRows, MapRows, Relay, ToTable, pair_codec
from asyncstreams._operators.table_rows import DERIVED, TableSpec
from asyncstreams._operators.tables import Accumulator, Aggregate, TopicTable
from asyncstreams._plan import UNKNOWN, Input, Stored


def spec_of(table: Place) -> TableSpec:
    return table.graph.tables[table.node]


def derived(table: Place) -> Place:
    """Where the table's changes come with their old values."""
    return table._replace(port=DERIVED)


def deletable(table: Place) -> Place:
    """The place of its `changes()`, which give None for a deletion."""
    return table._replace(value=Optional[table.value])  # noqa: UP045


def add_table(
    after: Place, kind: str, spec: TableSpec, shape: str, build: Callable[..., Operator], value: Any
) -> Place:
    """`build` makes a `TableStep` of a context and `spec=`. A deploy that changes `shape` is refused."""
    stored = f"{shape} with a ttl" if spec.ttl else shape
    place = after.keeping(kind, spec.name, stored, partial(build, spec=spec), value)
    place.node.ports = [[], []]
    place.node.timed = bool(spec.ttl)
    place.graph.tables[place.node] = spec
    return place


def own_codec(
    name: str, value: Any, context: OperatorContext, upgrade: Callable[[bytes], Any] | None = None
) -> StateCodec:
    """That of a table which encodes its values itself."""
    return state_codec(value, names.changelog(context.settings.group, name), name, upgrade)


def from_topic(source: Place, entry: Input, name: object, value: Any, ttl: object, history: object) -> Place:
    label = stored_name(name, "The name of table")
    spec = TableSpec(label, partial(_topic_codec, label, entry), _span(ttl, "ttl"), _span(history, "history"))
    place = add_table(source, "table", spec, "table", partial(TopicTable, topic=entry.topics[0]), value)
    if spec.history:
        place.graph.store(place.node, Stored(spec.history_name, "history", expires=True), place.node)
    return place


def from_totals(stream: Place, kind: str, name: object, accumulator: Accumulator) -> Place:
    label = stored_name(name, f"The name of {kind}")
    spec = TableSpec(label, partial(own_codec, label, accumulator.type, upgrade=accumulator.upgrade), is_total=True)
    return add_table(stream, kind, spec, "aggregate", partial(Aggregate, accumulator=accumulator), accumulator.type)


def from_stream(stream: Place, name: object, value: Any, ttl: object) -> Place:
    label = stored_name(name, "The name of to_table")
    fix = "Annotate what the step before it returns, or give value=."
    found = require_type(first_known(value, stream.value), f"The value of {label}", fix)
    spec = TableSpec(label, partial(own_codec, label, found), _span(ttl, "ttl"))
    return add_table(stream, "to_table", spec, "stream's table", ToTable, found)


def mapped(table: Place, function: Callable[[Any], Any], name: object, value: Any) -> Place:
    label = stored_name(name, "The name of a table's map")
    require_row_function(label, function)
    fix = "Annotate what its function returns, or give value=."
    found = require_type(first_known(value, hints.returned(function)), f"The value of {label}", fix)
    spec = TableSpec(label, partial(own_codec, label, found))
    build = partial(MapRows, of=spec_of(table), function=function)
    return add_table(derived(table), "table.map", spec, f"map of {table.node.name}", build, found)


def filtered(table: Place, function: Callable[[Any], Any], name: object) -> Place:
    label = stored_name(name, "The name of a table's filter")
    require_row_function(label, function)
    spec = TableSpec(label, spec_of(table).codec)
    build = partial(FilterRows, function=function)
    return add_table(derived(table), "table.filter", spec, f"filter of {table.node.name}", build, table.value)


def joined(left: Place, right: Place, name: object, keeps: tuple[bool, bool]) -> Place:
    """`keeps` says of each side whether a row of it that has no match is kept."""
    left.same_graph(right, "a join")
    label = stored_name(name, "A join's name")
    if circles.feeds(left.graph, left.node, right.node):
        left = _copied(left, label)
    elif circles.feeds(left.graph, right.node, left.node):
        right = _copied(right, label)
    sides = spec_of(left), spec_of(right)
    spec = TableSpec(label, partial(pair_codec, label, *sides))
    kind = "full join" if keeps[1] else "left join" if keeps[0] else "join"
    shape = f"{kind} of {left.node.name} and {right.node.name}"
    pair = pair_type(left.value, right.value, keeps[1], keeps[0])
    place = add_table(derived(left), "join", spec, shape, partial(JoinRows, sides=sides, keeps=keeps), pair)
    right.node.ports[DERIVED].append(place.node)
    place.node.beside = right.node
    return place


def _copied(table: Place, join: str) -> Place:
    """The same rows behind a topic. Joined in its own stage to a later one, a table would wait for its own time."""
    relay = table.graph.add("relay", f"{join}-relay", Relay, exact=True)
    table.graph.rekeyings[relay] = Rekeying(table.key, bytes | None, park=False)
    spec = TableSpec(f"{join}-copy", spec_of(table).codec)
    sent = derived(table).then(relay, bytes | None)
    return add_table(sent, "table.copy", spec, f"copy of {table.node.name}", CopyRows, table.value)


def pair_type(left: Any, right: Any, left_optional: bool, right_optional: bool) -> Any:
    if left is UNKNOWN or right is UNKNOWN:
        return UNKNOWN
    pair: Any = tuple
    return pair[Optional[left] if left_optional else left, Optional[right] if right_optional else right]  # noqa: UP045


def require_row_function(name: str, function: Any) -> None:
    require_plain(function, f"The function of {name}", "For async work, use changes().map(...).to_table(...).")
    refuse_generator(name, function)


def _topic_codec(name: str, entry: Input, context: OperatorContext) -> StateCodec:
    return StateCodec(codec_for(entry.value, entry.topics[0], as_json=context.environment.as_json), name)


def _span(duration: object, what: str) -> int:
    return 0 if duration is None else milliseconds(duration, what)

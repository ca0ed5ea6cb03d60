"""Adds the nodes of a table's `group_by`, and of the totals that follow it."""

from collections.abc import Callable
from functools import partial
from typing import Any

from asyncstreams._api.store import stored_name
from asyncstreams._graph import hints, tables
from asyncstreams._graph.builder import Place, Rekeying, first_known, require_plain, require_type
from asyncstreams._operators.regroup import GroupBy, GroupTotal, group_codec
from asyncstreams._operators.table_rows import TableSpec
from asyncstreams._operators.tables import Accumulator
from asyncstreams._plan import Stored


def one_fewer(count: int, _: object) -> int:
    return count - 1


class Grouping:
    """A total that had not seen a row enter would still see it leave. So the stored shape names all the totals, and
    a deploy cannot add one to groups that have members."""

    def __init__(self, table: Place, function: Callable[[Any], Any], name: object, key: Any) -> None:
        label = stored_name(name, "The name of group_by")
        tables.require_row_function(label, function)
        fix = "Annotate what its function returns, or give key=."
        found = require_type(first_known(key, hints.returned(function)), f"The key of {label}", fix)
        self._of = tables.spec_of(table)
        self._build = partial(GroupBy, of=self._of, function=function, key=found)
        self._totals: dict[str, Accumulator] = {}
        place = tables.derived(table).keeping("group_by", label, "", self._build, bytes)
        place.graph.rekeyings[place.node] = Rekeying(found, bytes, park=False)
        place.graph.unfinished[place.node] = f"group_by({label}) needs a count or an aggregate after it."
        self._place = place._replace(key=found)

    def add(self, kind: str, name: object, accumulator: Accumulator, subtract: Callable[[Any, Any], Any]) -> Place:
        label = stored_name(name, f"The name of {kind}")
        require_plain(subtract, f"subtract of {label}")
        node = self._place.node
        total = partial(tables.own_codec, label, accumulator.type, upgrade=accumulator.upgrade)
        spec = TableSpec(label, partial(group_codec, label, total), is_total=True)
        build = partial(GroupTotal, of=self._of, total=total, accumulator=accumulator, subtract=subtract)
        place = tables.add_table(self._place, kind, spec, f"group {kind} of {node.name}", build, accumulator.type)
        self._totals[label] = accumulator
        node.build = partial(self._build, sends_values=any(each.reads_values for each in self._totals.values()))
        node.stores = [Stored(node.name, f"grouping of {self._of.name} for {' and '.join(sorted(self._totals))}")]
        place.graph.unfinished.pop(node, None)
        return place

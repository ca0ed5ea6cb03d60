"""Adds the nodes of a join of tables by foreign key. `_operators/foreign.py` has the plan of it."""

from collections.abc import Callable
from functools import partial
from typing import Any

from asyncstreams._api.store import stored_name
from asyncstreams._calls.policies import Policy
from asyncstreams._graph import tables
from asyncstreams._graph.builder import Exchange, Place, require_type
from asyncstreams._operators.dependants import Dependants
from asyncstreams._operators.derived import pair_codec
from asyncstreams._operators.foreign import TO_PAIRING, Pairing, Referred, Referring
from asyncstreams._operators.table_rows import TableSpec
from asyncstreams._plan import Stored


def joined(left: Place, right: Place, on: Callable[[Any], Any], name: object, *, keeps_unmatched: bool) -> Place:
    left.same_graph(right, "a join")
    label = stored_name(name, "A join's name")
    tables.require_row_function(label, on)
    key = require_type(right.key, f"The key of {right.node.name}", "Give the key_by before it key=.")
    graph = left.graph
    of = f"{left.node.name} and {right.node.name}"
    listing, sides = f"{label}-dependants", f"{label}-sides"

    refer = partial(
        Referring, of=tables.spec_of(left), on=on, key=key, dependants=listing, keeps_unmatched=keeps_unmatched
    )
    referring = tables.derived(left).keeping("refer", f"{label}-references", f"join's references of {of}", refer, bytes)
    referring.node.ports = [[], []]

    referred = graph.add("referred", f"{label}-referred", partial(Referred, dependants=listing), exact=True)
    dependants = graph.add("answer", listing, Dependants, exact=True)
    graph.store(dependants, Stored(listing, f"join's dependants of {of}", cold=True), dependants)
    dependants.waits = True
    dependants.policy = Policy(on_error="stop")  # Its records count only in their order, so none can be replayed.
    referring.then(dependants, bytes)
    answers = tables.derived(right).then(referred, bytes).then(dependants, bytes)
    graph.exchanges[dependants] = Exchange()

    spec = TableSpec(label, partial(pair_codec, label, tables.spec_of(left), tables.spec_of(right)))
    shape = f"{'left join' if keeps_unmatched else 'join'} by foreign key of {of}"
    build = partial(Pairing, sides=sides, keeps_unmatched=keeps_unmatched)
    pair = tables.pair_type(left.value, right.value, False, keeps_unmatched)
    place = tables.add_table(referring._replace(port=TO_PAIRING), "join", spec, shape, build, pair)
    graph.store(place.node, Stored(sides, f"join's sides of {of}"), place.node)
    answers.node.ports[0].append(place.node)
    graph.exchanges[place.node] = Exchange(keys_of=referring.node.name)
    return place

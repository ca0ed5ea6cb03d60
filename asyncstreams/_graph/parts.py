"""`Stream.gather`: a step like `map` for the parts, inside an operator that splits records."""

from collections.abc import Mapping
from functools import partial
from types import GenericAlias
from typing import Any

from asyncstreams._graph import hints
from asyncstreams._graph.builder import Place, refuse_generator, require_plain
from asyncstreams._operators.parts import Gather, PartCall
from asyncstreams._plan import UNKNOWN


def gather(before: Place, split: Any, function: Any, options: Mapping[str, Any]) -> Place:
    require_plain(split, "The split function of gather")
    if callable(function):
        refuse_generator(options.get("name") or hints.name_of(function, "gather"), function)
    result = hints.returned(function)
    place = before.step("gather", function, options, partial(PartCall, function=function), result)
    node = place.node
    if node.build is None:
        raise RuntimeError("a step always has an operator")
    node.build = partial(Gather, split=split, build=node.build)
    node.waits = True
    if before.value is UNKNOWN or result is UNKNOWN:
        return place._replace(value=UNKNOWN)
    return place._replace(value=GenericAlias(tuple, (before.value, GenericAlias(list, result))))

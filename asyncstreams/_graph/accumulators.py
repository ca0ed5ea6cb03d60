"""How `count`, `reduce` and `aggregate` fold values, and the type of their totals."""

from collections.abc import Callable
from typing import Any

from asyncstreams._api.errors import UsageError
from asyncstreams._api.store import upgrade_of
from asyncstreams._graph import hints
from asyncstreams._graph.builder import Place, first_known, require_plain, require_type
from asyncstreams._operators.tables import Accumulator


def _one_more(count: int, _: object) -> int:
    return count + 1


def counting() -> Accumulator:
    return Accumulator(int, _one_more, int.__add__, int, reads_values=False)


def reducing(place: Place, name: str, function: Callable[[Any, Any], Any], value: Any, upgrade: object) -> Accumulator:
    require_plain(function, f"The function of {name}")
    found = first_known(value, place.value, hints.returned(function))
    return Accumulator(None, function, function, _typed(name, found), upgrade=upgrade_of(name, upgrade))


def aggregating(
    name: str, factory: Callable[[], Any], add: Callable[[Any, Any], Any], value: Any, upgrade: object
) -> Accumulator:
    if not callable(factory):
        raise UsageError(f"{name} needs a factory for the first total, such as int or list, not the value {factory!r}.")
    require_plain(add, f"The function of {name}")
    found = first_known(value, hints.returned(add), hints.returned(factory))
    return Accumulator(factory, add, None, _typed(name, found), upgrade=upgrade_of(name, upgrade))


def _typed(name: str, found: Any) -> Any:
    return require_type(found, f"The total of {name}", "Annotate what its function returns, or give value=.")

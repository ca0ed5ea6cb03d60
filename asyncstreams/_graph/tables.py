"""Tables and windows, as users compose them."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, Generic

from typing_extensions import TypeForm, TypeVar

from asyncstreams._api.errors import UsageError
from asyncstreams._api.record import Windowed
from asyncstreams._api.windows import Session
from asyncstreams._graph import hints
from asyncstreams._graph.builder import Place, first_known, require_plain, require_type
from asyncstreams._operators.tables import Accumulator
from asyncstreams._operators.windows import CHANGES, FINAL, LATE, Shape, build_windows, final_delay
from asyncstreams._plan import UNKNOWN

if TYPE_CHECKING:
    from asyncstreams._graph.stream import Stream

K = TypeVar("K", default=Any)
V = TypeVar("V", default=Any)
A = TypeVar("A")


def _stream(place: Place) -> Stream[Any, Any]:
    from asyncstreams._graph.stream import Stream  # Streams make tables, and tables make streams.

    return Stream(place)


class Table(Generic[K, V]):
    """The latest value of each key. Join a stream to it, or read it with `app.get`."""

    def __init__(self, place: Place, changes: Place) -> None:
        self._place = place
        self._changes = changes

    def changes(self) -> Stream[K, V]:
        """Every update. A table that is read from a topic passes on a deletion as None."""
        return _stream(self._changes)


class GlobalTable(Generic[K, V]):
    """A topic's latest values, whole on every worker, so that a join can look up any key."""

    def __init__(self, place: Place) -> None:
        self._place = place


class WindowedTable(Generic[K, V]):
    """A total for each window of each key."""

    def __init__(self, place: Place) -> None:
        self._place = place

    def changes(self) -> Stream[K, Windowed[V]]:
        """A window's total each time that a record changes it."""
        return _stream(self._place._replace(port=CHANGES))

    def final(self) -> Stream[K, Windowed[V]]:
        """Each window's total, once, when it closes."""
        return _stream(self._place._replace(port=FINAL))


class WindowedStream(Generic[K, V]):
    def __init__(self, place: Place, shape: Shape) -> None:
        self._place = place
        self._shape = shape
        self._first: Place | None = None  # The first aggregate, which also says what is late.
        self._late: Place | None = None

    def count(self, *, name: str) -> WindowedTable[K, int]:
        return self._add("count", name, counting())

    def reduce(self, fn: Callable[[V, V], V], *, name: str, value: TypeForm[V] = UNKNOWN) -> WindowedTable[K, V]:
        return self._add("reduce", name, reducing(self._place, name, fn, value))

    def aggregate(
        self,
        factory: Callable[[], A],
        add: Callable[[A, V], A],
        *,
        name: str,
        merge: Callable[[A, A], A] | None = None,
        value: TypeForm[A] = UNKNOWN,
    ) -> WindowedTable[K, A]:
        """Starts each window at `factory()`, and folds with `add(total, value)`. Sessions also need `merge`."""
        if isinstance(self._shape, Session):
            require_plain(merge, f"Sessions can grow together, so merge= of {name}")
        return self._add("aggregate", name, aggregating(name, factory, add, value)._replace(merge=merge))

    def late(self) -> Stream[K, V]:
        """The records that came after all their windows had closed."""
        graph = self._place.graph
        if self._late is None:
            self._late = self._place._replace(node=graph.add("late", "late", None), port=0)
            graph.unfinished[self._late.node] = "late() needs a count, reduce or aggregate on the same windows."
            self._connect_late()
        return _stream(self._late)

    def _add(self, kind: str, name: str, accumulator: Accumulator) -> WindowedTable[K, Any]:
        build = partial(build_windows, accumulator=accumulator, shape=self._shape)
        generic: Any = Windowed
        place = self._place.keeping(kind, name, self._shape._shape, build, generic[accumulator.type])
        place.node.ports, place.node.timed, place.node.delays = [[], [], []], True, {FINAL: final_delay(self._shape)}
        if self._first is None:
            self._first = place
            self._connect_late()
        return WindowedTable(place)

    def _connect_late(self) -> None:
        if self._first and self._late:
            self._first._replace(port=LATE).then(self._late.node, self._place.value)
            del self._place.graph.unfinished[self._late.node]


def _one_more(count: int, _: object) -> int:
    return count + 1


def counting() -> Accumulator:
    return Accumulator(int, _one_more, int.__add__, int, reads_values=False)


def reducing(place: Place, name: str, function: Callable[[Any, Any], Any], value: Any) -> Accumulator:
    require_plain(function, f"The function of {name}")
    found = first_known(value, place.value, hints.returned(function))
    return Accumulator(None, function, function, _typed(name, found))


def aggregating(name: str, factory: Callable[[], Any], add: Callable[[Any, Any], Any], value: Any) -> Accumulator:
    if not callable(factory):
        raise UsageError(f"{name} needs a factory for the first total, such as int or list, not the value {factory!r}.")
    require_plain(add, f"The function of {name}")
    return Accumulator(
        factory, add, None, _typed(name, first_known(value, hints.returned(add), hints.returned(factory)))
    )


def _typed(name: str, found: Any) -> Any:
    return require_type(found, f"The total of {name}", "Annotate what its function returns, or give value=.")

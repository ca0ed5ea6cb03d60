"""Streams, tables and windows, as users compose them. Each gives the others, so they share a module."""

from __future__ import annotations

from collections.abc import AsyncIterable, Awaitable, Callable, Iterable, Sequence
from functools import partial
from typing import Any, Generic, Literal, Optional, Unpack, overload

from typing_extensions import TypeForm, TypeVar

from asyncstreams._api.calendar import Calendar
from asyncstreams._api.context import Context
from asyncstreams._api.durations import Duration, seconds
from asyncstreams._api.errors import UsageError
from asyncstreams._api.record import GivenHeaders, Record, Timer, Windowed, header_pairs
from asyncstreams._api.store import MapStore, Store
from asyncstreams._api.windows import Hopping, Session, Sliding
from asyncstreams._calls.policies import StepOptions
from asyncstreams._codecs import admits_none
from asyncstreams._config.settings import one_of, positive, topic_name
from asyncstreams._graph import accumulators, foreign, groups, hints, joins, keeping, parts, tables
from asyncstreams._graph.builder import (
    Place,
    Rekeying,
    check_pool,
    first_known,
    refuse_generator,
    require_plain,
    tenancy_of,
)
from asyncstreams._operators import steps
from asyncstreams._operators.batches import MapBatch
from asyncstreams._operators.functions import is_async
from asyncstreams._operators.process import Process
from asyncstreams._operators.sinks import Sink
from asyncstreams._operators.tables import Accumulator
from asyncstreams._operators.windows import CHANGES, FINAL, LATE, WITHDRAWING, Shape, build_windows, final_delay
from asyncstreams._plan import UNKNOWN, Stored

K = TypeVar("K", default=Any)
V = TypeVar("V", default=Any)
R = TypeVar("R")
A = TypeVar("A")


class Stream(Generic[K, V]):
    """Made by `Topology.source`. A stream that is used twice fans out."""

    def __init__(self, place: Place) -> None:
        self._place = place

    @overload
    def map(self, fn: Callable[[V], Awaitable[R]], **options: Unpack[StepOptions]) -> Stream[K, R]: ...
    @overload
    def map(self, fn: Callable[[V], R], **options: Unpack[StepOptions]) -> Stream[K, R]: ...
    def map(self, fn: Callable[[V], Any], **options: Unpack[StepOptions]) -> Stream[K, Any]:
        return Stream(self._place.step("map", fn, options, partial(steps.Map, function=fn), hints.returned(fn)))

    def filter(self, fn: Callable[[V], object], **options: Unpack[StepOptions]) -> Stream[K, V]:
        return Stream(self._place.step("filter", fn, options, partial(steps.Filter, function=fn), self._place.value))

    def for_each(self, fn: Callable[[V], object], **options: Unpack[StepOptions]) -> Stream[K, V]:
        """Calls `fn` for its effect, and passes the value on as it was."""
        return Stream(self._place.step("for_each", fn, options, partial(steps.ForEach, function=fn), self._place.value))

    @overload
    def flat_map(self, fn: Callable[[V], Awaitable[Iterable[R]]], **options: Unpack[StepOptions]) -> Stream[K, R]: ...
    @overload
    def flat_map(
        self, fn: Callable[[V], Iterable[R] | AsyncIterable[R]], **options: Unpack[StepOptions]
    ) -> Stream[K, R]: ...
    def flat_map(self, fn: Callable[[V], Any], **options: Unpack[StepOptions]) -> Stream[K, Any]:
        value = hints.element(hints.returned(fn))
        return Stream(self._place.step("flat_map", fn, options, partial(steps.FlatMap, function=fn), value))

    @overload
    def map_batch(
        self,
        fn: Callable[[list[V]], Awaitable[None] | None],
        *,
        size: int = ...,
        wait: Duration = ...,
        **options: Unpack[StepOptions],
    ) -> Stream[K, V]: ...
    @overload
    def map_batch(
        self,
        fn: Callable[[list[V]], Awaitable[Sequence[R | Exception]]],
        *,
        size: int = ...,
        wait: Duration = ...,
        **options: Unpack[StepOptions],
    ) -> Stream[K, R]: ...
    @overload
    def map_batch(
        self,
        fn: Callable[[list[V]], Sequence[R | Exception]],
        *,
        size: int = ...,
        wait: Duration = ...,
        **options: Unpack[StepOptions],
    ) -> Stream[K, R]: ...
    def map_batch(
        self, fn: Callable[[list[V]], Any], *, size: int = 100, wait: Duration = 0.05, **options: Unpack[StepOptions]
    ) -> Stream[K, Any]:
        """Calls `fn` with up to `size` values, at most `wait` after the first, and at most one record of each key.

        It returns a result or an exception for each, or None to pass the values on.
        """
        build = partial(MapBatch, function=fn, size=positive(size, "size"), wait=seconds(wait, "wait", zero=True))
        returned = hints.returned(fn)
        value = self._place.value if returned is type(None) else hints.element(returned)
        place = self._place.step("map_batch", fn, options, build, value)
        place.node.waits = True
        if (breaker := place.node.policy.breaker) and breaker._key:
            raise UsageError(f"A batch mixes tenants, so the breaker of step {place.node.name} cannot have a key.")
        if (rate := place.node.policy.rate) and rate._key:
            raise UsageError(f"A batch mixes values, so the rate of step {place.node.name} cannot have a key.")
        return Stream(place)

    @overload
    def gather(
        self, split: Callable[[V], Iterable[A]], fn: Callable[[A], Awaitable[R]], **options: Unpack[StepOptions]
    ) -> Stream[K, tuple[V, list[R]]]: ...
    @overload
    def gather(
        self, split: Callable[[V], Iterable[A]], fn: Callable[[A], R], **options: Unpack[StepOptions]
    ) -> Stream[K, tuple[V, list[R]]]: ...
    def gather(
        self, split: Callable[[V], Iterable[A]], fn: Callable[[A], Any], **options: Unpack[StepOptions]
    ) -> Stream[K, Any]:
        """Calls `fn` for all the parts that `split(value)` gives at once, and pairs the value with their results.

        The options apply to each part's call. A part that is given up gives up the record.
        """
        return Stream(parts.gather(self._place, split, fn, options))

    def distinct(self, by: Callable[[V], object] | None = None, *, within: Duration, name: str) -> Stream[K, V]:
        """Drops a record whose `by(value)`, or whole value, its key has seen less than `within` away in event time."""
        return Stream(keeping.distinct(self._place, by, within, name))

    def records(self) -> Stream[K, Record[K, V]]:
        """The same stream with each value wrapped in its `Record`."""
        return Stream(self._place.then(self._place.graph.add("records", "records", steps.Records), UNKNOWN))

    def process(
        self,
        fn: Callable[[Record[K, V], Context[R]], object],
        stores: Iterable[Store[Any] | MapStore[Any, Any]] = (),
        on_timer: Callable[[Timer[K], Context[R]], object] | None = None,
        **options: Unpack[StepOptions],
    ) -> Stream[K, R]:
        """Calls `fn(record, ctx)`, which emits values, uses `stores` and sets timers through `ctx`."""
        listed = list(stores) if isinstance(stores, Iterable) else [None]
        if not all(isinstance(store, Store | MapStore) for store in listed):
            raise UsageError(f"stores= takes a list of Store objects or MapStore objects, not {stores!r}.")
        if on_timer is not None and not (callable(on_timer) and "name" in options):
            raise UsageError("on_timer= takes a function, and needs name= too, since timers are stored under it.")
        kept = [store for store in listed if store]
        place = self._place.step(
            "process",
            fn,
            options,
            lambda context: Process(context, fn, kept).with_timers(context, on_timer),
            hints.emitted(fn),
        )
        node = place.node
        for store in kept:
            keeping.add_store(place, store)
        if on_timer:
            check_pool(node.name, on_timer, node.policy)
            refuse_generator(node.name, on_timer)
            place.graph.store(node, Stored(node.name, "timers"), node)
        node.timed = bool(on_timer) or any(store._ttl for store in kept)
        return Stream(place)

    @overload
    def key_by(
        self,
        fn: Callable[[V], Awaitable[R]],
        *,
        key: TypeForm[R] = ...,
        value: TypeForm[V] = ...,
        overflow: Literal["wait", "park"] = ...,
        tenant: Callable[[V], str] | None = ...,
        tenant_concurrency: int | None = ...,
        **options: Unpack[StepOptions],
    ) -> Stream[R, V]: ...
    @overload
    def key_by(
        self,
        fn: Callable[[V], R],
        *,
        key: TypeForm[R] = ...,
        value: TypeForm[V] = ...,
        overflow: Literal["wait", "park"] = ...,
        tenant: Callable[[V], str] | None = ...,
        tenant_concurrency: int | None = ...,
        **options: Unpack[StepOptions],
    ) -> Stream[R, V]: ...
    def key_by(
        self,
        fn: Callable[[V], Any],
        *,
        key: TypeForm[Any] = UNKNOWN,
        value: TypeForm[V] = UNKNOWN,
        overflow: Literal["wait", "park"] = "wait",
        tenant: Callable[[V], str] | None = None,
        tenant_concurrency: int | None = None,
        **options: Unpack[StepOptions],
    ) -> Stream[Any, V]:
        """Gives each record a new key. Unless only sinks follow, records pass through a topic named after `name`."""
        park = one_of("wait", "park")(overflow, "overflow") == "park"
        tenancy = tenancy_of(tenant, tenant_concurrency)
        rekeying = Rekeying(first_known(key, hints.returned(fn)), first_known(value, self._place.value), park, tenancy)
        build = partial(steps.KeyBy, function=fn, key=rekeying.key)
        place = self._place.step("key_by", fn, options, build, rekeying.value, rekeying.key)
        place.graph.rekeyings[place.node] = rekeying
        return Stream(place._replace(key=rekeying.key))

    def merge(self, *others: Stream[K, V]) -> Stream[K, V]:
        places = [self._place, *(_place_of(other, "merge") for other in others)]
        for place in places:
            self._place.same_graph(place, "a merge")
        values = [place.value for place in places]
        value = UNKNOWN if any(each is UNKNOWN for each in values) else hints.union(values)
        node = self._place.graph.add("merge", "merge", None)
        self._place.graph.merges[node] = [(place.node, place.port) for place in places]
        merged = [place.then(node, value) for place in reversed(places)]
        return Stream(merged[-1])

    def branch(self, *predicates: Callable[[V], object]) -> tuple[Stream[K, V], ...]:
        """A stream for each predicate and one for the rest. A record goes to the first that it matches."""
        if not predicates or not all(map(callable, predicates)):
            raise UsageError("branch takes one or more functions of the value.")
        node = self._place.graph.add("branch", "branch", partial(steps.Branch, predicates=predicates))
        node.ports, node.waits = [[] for _ in range(len(predicates) + 1)], any(map(is_async, predicates))
        place = self._place.then(node, self._place.value)
        return tuple(Stream(place._replace(port=port)) for port in range(len(node.ports)))

    def sink(
        self,
        topic: str | Callable[[V], str],
        *,
        key: TypeForm[Any] = UNKNOWN,
        value: TypeForm[Any] = UNKNOWN,
        headers: GivenHeaders | Callable[[V], GivenHeaders] = (),
    ) -> None:
        """Writes each record to `topic`, with its key, headers and event time, and `headers` added."""
        place = self._place
        fixed = None if callable(topic) else topic_name(topic, "A sink's topic")
        for function in (topic, headers):
            if callable(function):
                require_plain(function, "A function that gives a sink's topic or headers")
        try:
            added = headers if callable(headers) else header_pairs(headers or ())
        except (TypeError, ValueError) as error:
            raise UsageError(f"headers= takes a mapping, pairs or a function of the value. {error}") from None
        nullable = place.value is not UNKNOWN and admits_none(place.value)
        build = partial(Sink, topic=topic, key=key, value=value, headers=added, upstream_nullable=nullable)
        node = place.graph.add("sink", f"sink:{fixed or hints.name_of(topic, 'chosen')}", build)
        node.topic, node.writes = fixed, (key, value)
        place.then(node, UNKNOWN)

    @overload
    def to_table(self, *, name: str, value: TypeForm[R], ttl: Duration | None = ...) -> Table[K, R]: ...
    @overload
    def to_table(self: Stream[K, R | None], *, name: str, ttl: Duration | None = ...) -> Table[K, R]: ...
    @overload
    def to_table(self, *, name: str, ttl: Duration | None = ...) -> Table[K, V]: ...
    def to_table(self, *, name: str, value: TypeForm[Any] = UNKNOWN, ttl: Duration | None = None) -> Table[K, Any]:
        """Keeps each key's latest value. None deletes the row, and so does `ttl` of event time without an update."""
        return Table(tables.from_stream(self._place, name, value, ttl))

    def count(self, *, name: str) -> Table[K, int]:
        return self._table("count", name, accumulators.counting())

    def reduce(
        self,
        fn: Callable[[V, V], V],
        *,
        name: str,
        value: TypeForm[V] = UNKNOWN,
        upgrade: Callable[[bytes], V] | None = None,
    ) -> Table[K, V]:
        return self._table("reduce", name, accumulators.reducing(self._place, name, fn, value, upgrade))

    def aggregate(
        self,
        factory: Callable[[], R],
        add: Callable[[R, V], R],
        *,
        name: str,
        value: TypeForm[R] = UNKNOWN,
        upgrade: Callable[[bytes], R] | None = None,
    ) -> Table[K, R]:
        """Starts each key at `factory()`, and folds its values in with `add(total, value)`."""
        return self._table("aggregate", name, accumulators.aggregating(name, factory, add, value, upgrade))

    def window(self, shape: Hopping | Calendar | Sliding | Session) -> WindowedStream[K, V]:
        if not isinstance(shape, Shape):
            shapes = "Tumbling(...), Hopping(...), Calendar(...), Sliding(...) or Session(...)"
            raise UsageError(f"window takes {shapes}, not {shape!r}.")
        return WindowedStream(self._place, shape)

    def join(
        self,
        other: Table[K, R] | GlobalTable[Any, R] | Stream[K, R],
        *,
        on: Callable[[V], object] | None = None,
        within: Duration | None = None,
        grace: Duration = 0,
        name: str | None = None,
    ) -> Stream[K, tuple[V, R]]:
        """Pairs each record with its key's value in a table, or with each record of a stream `within` its time."""
        return self._join(other, on, within, grace, name, (False, False))

    def left_join(
        self,
        other: Table[K, R] | GlobalTable[Any, R] | Stream[K, R],
        *,
        on: Callable[[V], object] | None = None,
        within: Duration | None = None,
        grace: Duration = 0,
        name: str | None = None,
    ) -> Stream[K, tuple[V, R | None]]:
        """Like `join`, and pairs a record that has no match with None."""
        return self._join(other, on, within, grace, name, (True, False))

    def outer_join(
        self, other: Stream[K, R], *, within: Duration, grace: Duration = 0, name: str
    ) -> Stream[K, tuple[V | None, R | None]]:
        """Like `left_join`, for the records of both streams."""
        _place_of(other, "outer_join")
        return self._join(other, None, within, grace, name, (True, True))

    def _table(self, kind: str, name: str, accumulator: Accumulator) -> Table[K, Any]:
        place = tables.from_totals(self._place, kind, name, accumulator)
        return Table(place, place)

    def _join(
        self, other: object, on: Any, within: object, grace: object, name: str | None, keeps: tuple[bool, bool]
    ) -> Stream[K, Any]:
        if isinstance(other, Table | GlobalTable):
            if within is not None or grace:
                raise UsageError("within= and grace= are for a join of two streams, and this one is with a table.")
            return Stream(joins.join_table(self._place, other._place, on, name, keeps[0]))
        if on is not None:
            raise UsageError("on= needs a global_table. To join streams by another key, use key_by first.")
        return Stream(joins.join_streams(self._place, _place_of(other, "join"), within, grace, name, keeps))


class Table(Generic[K, V]):
    """The latest value of each key. Join a stream to it, or read it with `app.get`."""

    def __init__(self, place: Place, changes: Place | None = None) -> None:
        self._place = place
        self._changes = changes or tables.deletable(place)

    def changes(self) -> Stream[K, V]:
        """Every update, and None for a deletion."""
        return Stream(self._changes)

    @overload
    def map(self, fn: Callable[[V], R | None], *, name: str) -> Table[K, R]: ...
    @overload
    def map(self, fn: Callable[[V], R], *, name: str, value: TypeForm[R]) -> Table[K, R]: ...
    def map(self, fn: Callable[[V], Any], *, name: str, value: TypeForm[Any] = UNKNOWN) -> Table[K, Any]:
        return Table(tables.mapped(self._place, fn, name, value))

    def filter(self, fn: Callable[[V], object], *, name: str) -> Table[K, V]:
        """The rows that pass. One that stops passing is deleted."""
        return Table(tables.filtered(self._place, fn, name))

    @overload
    def join(self, other: Table[K, R], *, name: str) -> Table[K, tuple[V, R]]: ...
    @overload
    def join(self, other: Table[A, R], *, on: Callable[[V], A | None], name: str) -> Table[K, tuple[V, R]]: ...
    def join(self, other: Table[Any, R], *, on: Callable[[V], Any] | None = None, name: str) -> Table[K, tuple[V, R]]:
        """Pairs each row with the other table's row of the same key, or of the key `on(value)`. It follows both."""
        return Table(self._joined(_table_place(other, "join"), on, name, keeps_unmatched=False))

    @overload
    def left_join(self, other: Table[K, R], *, name: str) -> Table[K, tuple[V, R | None]]: ...
    @overload
    def left_join(
        self, other: Table[A, R], *, on: Callable[[V], A | None], name: str
    ) -> Table[K, tuple[V, R | None]]: ...
    def left_join(
        self, other: Table[Any, R], *, on: Callable[[V], Any] | None = None, name: str
    ) -> Table[K, tuple[V, R | None]]:
        """Like `join`, and pairs a row that has no match with None."""
        return Table(self._joined(_table_place(other, "left_join"), on, name, keeps_unmatched=True))

    def outer_join(self, other: Table[K, R], *, name: str) -> Table[K, tuple[V | None, R | None]]:
        """Like `left_join`, for the rows of both tables."""
        return Table(tables.joined(self._place, _table_place(other, "outer_join"), name, (True, True)))

    def group_by(self, fn: Callable[[V], R | None], *, name: str, key: TypeForm[R] = UNKNOWN) -> GroupedTable[R, V]:
        """Puts each row in the group `fn(value)`, or in none for None. Changes pass through a topic called `name`."""
        return GroupedTable(groups.Grouping(self._place, fn, name, key))

    def _joined(self, other: Place, on: Callable[[V], Any] | None, name: str, *, keeps_unmatched: bool) -> Place:
        if on is None:
            return tables.joined(self._place, other, name, (keeps_unmatched, False))
        return foreign.joined(self._place, other, on, name, keeps_unmatched=keeps_unmatched)


class GroupedTable(Generic[K, V]):
    """A table's rows by group. A total follows each row that enters, changes or leaves, and goes with the last."""

    def __init__(self, grouping: groups.Grouping) -> None:
        self._grouping = grouping

    def count(self, *, name: str) -> Table[K, int]:
        return Table(self._grouping.add("count", name, accumulators.counting(), groups.one_fewer))

    def aggregate(
        self,
        factory: Callable[[], A],
        add: Callable[[A, V], A],
        subtract: Callable[[A, V], A],
        *,
        name: str,
        value: TypeForm[A] = UNKNOWN,
        upgrade: Callable[[bytes], A] | None = None,
    ) -> Table[K, A]:
        """Starts each group at `factory()`. `subtract(total, value)` must undo `add(total, value)`, in any order."""
        accumulator = accumulators.aggregating(name, factory, add, value, upgrade)
        return Table(self._grouping.add("aggregate", name, accumulator, subtract))


class GlobalTable(Generic[K, V]):
    """A topic's latest values, whole on every worker, so that a join can look up any key."""

    def __init__(self, place: Place) -> None:
        self._place = place


class WindowedTable(Generic[K, V]):
    """A total for each window of each key."""

    def __init__(self, place: Place, withdrawing: Place | None = None) -> None:
        self._place = place
        self._withdrawing = withdrawing

    @overload
    def changes(self, *, withdraw: Literal[False] = ...) -> Stream[K, Windowed[V]]: ...
    @overload
    def changes(self, *, withdraw: bool) -> Stream[K, Windowed[V | None]]: ...
    def changes(self, *, withdraw: bool = False) -> Stream[K, Any]:
        """A window's total each time that a record changes it.

        With `withdraw`, each session that the record replaces with a longer one comes first, with the value None.
        """
        if not withdraw:
            return Stream(self._place._replace(port=CHANGES))
        if self._withdrawing is None:
            raise UsageError(f"withdraw= is for sessions. The windows of {self._place.node.name} keep their bounds.")
        return Stream(self._withdrawing)

    def final(self) -> Stream[K, Windowed[V]]:
        """Each window's total, once, when it closes."""
        return Stream(self._place._replace(port=FINAL))


class WindowedStream(Generic[K, V]):
    def __init__(self, place: Place, shape: Shape) -> None:
        self._place = place
        self._shape = shape
        self._first: Place | None = None  # The first aggregate, which also says what is late.
        self._late: Place | None = None

    def count(self, *, name: str) -> WindowedTable[K, int]:
        return self._add("count", name, accumulators.counting())

    def reduce(
        self,
        fn: Callable[[V, V], V],
        *,
        name: str,
        value: TypeForm[V] = UNKNOWN,
        upgrade: Callable[[bytes], V] | None = None,
    ) -> WindowedTable[K, V]:
        return self._add("reduce", name, accumulators.reducing(self._place, name, fn, value, upgrade))

    def aggregate(
        self,
        factory: Callable[[], A],
        add: Callable[[A, V], A],
        *,
        name: str,
        merge: Callable[[A, A], A] | None = None,
        value: TypeForm[A] = UNKNOWN,
        upgrade: Callable[[bytes], A] | None = None,
    ) -> WindowedTable[K, A]:
        """Starts each window at `factory()`, and folds with `add(total, value)`. Sessions also need `merge`."""
        if isinstance(self._shape, Session):
            require_plain(merge, f"Sessions can grow together, so merge= of {name}")
        accumulator = accumulators.aggregating(name, factory, add, value, upgrade)
        accumulator.merge = merge
        return self._add("aggregate", name, accumulator)

    def late(self) -> Stream[K, V]:
        """The records that came after all their windows had closed."""
        graph = self._place.graph
        if self._late is None:
            self._late = self._place._replace(node=graph.add("late", "late", None), port=0)
            graph.unfinished[self._late.node] = "late() needs a count, reduce or aggregate on the same windows."
            self._connect_late()
        return Stream(self._late)

    def _add(self, kind: str, name: str, accumulator: Accumulator) -> WindowedTable[K, Any]:
        build = partial(build_windows, accumulator=accumulator, shape=self._shape)
        generic: Any = Windowed
        place = self._place.keeping(kind, name, self._shape._shape, build, generic[accumulator.type])
        place.node.ports = [[], [], [], []]
        place.node.timed = True
        place.node.delays = {FINAL: final_delay(self._shape)}
        if self._first is None:
            self._first = place
            self._connect_late()
        if not isinstance(self._shape, Session):
            return WindowedTable(place)
        withdrawable = generic[Optional[accumulator.type]]  # noqa: UP045
        return WindowedTable(place, place._replace(port=WITHDRAWING, value=withdrawable))

    def _connect_late(self) -> None:
        if self._first and self._late:
            self._first._replace(port=LATE).then(self._late.node, self._place.value)
            del self._place.graph.unfinished[self._late.node]


def _table_place(table: object, doing: str) -> Place:
    if not isinstance(table, Table):
        fix = "Make one of a stream with to_table. Only a stream, such as changes(), can join a global_table."
        raise UsageError(f"A table's {doing} takes a Table, not {type(table).__name__}. {fix}")
    return table._place


def _place_of(stream: object, doing: str) -> Place:
    if not isinstance(stream, Stream):
        raise UsageError(f"{doing} takes a stream, not {type(stream).__name__}. A table's stream is its changes().")
    return stream._place

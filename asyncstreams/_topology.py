"""`Topology`: an app's sources, steps and settings."""

import inspect
import os
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager
from datetime import datetime
from typing import Any, Literal, Optional

from typing_extensions import TypeForm, TypeVar

from asyncstreams._api.durations import Duration, seconds
from asyncstreams._api.errors import UsageError
from asyncstreams._app import App, run, running
from asyncstreams._calls.resource import Resource
from asyncstreams._codecs import codec_for
from asyncstreams._config.settings import Settings, one_of, parse, resolve, topic_name
from asyncstreams._graph import tables
from asyncstreams._graph.builder import Graph, Place, require_plain, tenancy_of
from asyncstreams._graph.compile import compile_plan
from asyncstreams._graph.stream import GlobalTable, Stream, Table
from asyncstreams._plan import Input, Plan

K = TypeVar("K", default=str)
V = TypeVar("V", default=Any)
_ANY: Any = Any


class Topology:
    """`name` is the consumer group, unless the `group` setting says otherwise."""

    def __init__(self, name: str, resources: Iterable[Resource[Any]] = (), **settings: Any) -> None:
        self._name = topic_name(name, "A topology's name")
        listed = list(resources) if isinstance(resources, Iterable) else [None]
        self._resources = [each for each in listed if isinstance(each, Resource)]
        if len(self._resources) != len(listed):
            raise UsageError(f"resources= takes a list of functions decorated with @resource, not {resources!r}.")
        self._settings = parse(settings)
        self._graph = Graph()
        frame = inspect.currentframe()
        self._home = frame.f_back.f_globals if frame and frame.f_back else {}  # The names of the module that made it.

    def source(
        self,
        *topics: str | re.Pattern[str],
        key: TypeForm[K] = str,  # type: ignore[assignment]
        value: TypeForm[V] = _ANY,
        order: Literal["key", "partition", "none"] = "key",
        timestamp: Callable[[V], datetime | float] | None = None,
        idle: Duration | None = None,
        overflow: Literal["wait", "park"] = "wait",
        tenant: Callable[[V], str] | None = None,
        tenant_concurrency: int | None = None,
        supersede: Literal["waiting", "running"] | None = None,
    ) -> Stream[K, V]:
        """The records of `topics`. A compiled pattern stands for every topic whose whole name it matches."""
        if not topics:
            raise UsageError("source needs at least one topic.")
        entry = Input("source", [topic for topic in topics if not isinstance(topic, re.Pattern)], key, value)
        entry.patterns = [topic for topic in topics if isinstance(topic, re.Pattern)]
        entry.order = one_of("key", "partition", "none")(order, "order")
        entry.idle = None if idle is None else seconds(idle, "idle")
        entry.park = one_of("wait", "park")(overflow, "overflow") == "park"
        entry.supersede = None if supersede is None else one_of("waiting", "running")(supersede, "supersede")
        entry.timestamp = timestamp
        entry.tenancy = tenancy_of(tenant, tenant_concurrency)
        return Stream(self._read(entry))

    def table(
        self,
        topic: str,
        *,
        key: TypeForm[K] = str,  # type: ignore[assignment]
        value: TypeForm[V] = _ANY,
        timestamp: Callable[[V], datetime | float] | None = None,
        name: str | None = None,
        ttl: Duration | None = None,
        history: Duration | None = None,
    ) -> Table[K, V]:
        """The latest value of each key of `topic`, which must be co-partitioned with the streams that join it.

        A row is deleted `ttl` after its last update. With `history`, a stream's record that is up to that far behind
        event time is joined with the row as it was at the record's own time.
        """
        entry = Input("table", [topic], key, Optional[value], timestamp=timestamp)  # noqa: UP045
        return Table(tables.from_topic(self._read(entry), entry, name or _plain(topic), value, ttl, history))

    def global_table(
        self,
        topic: str,
        *,
        key: TypeForm[K] = str,  # type: ignore[assignment]
        value: TypeForm[V] = _ANY,
    ) -> GlobalTable[K, V]:
        """The latest value of each key of `topic`, whole on every worker. It is loaded before any record is handled."""
        place = self._read(Input("global_table", [topic], key, value))
        place.node.kind = "global_table"
        return GlobalTable(place)

    async def run(self, **settings: Any) -> None:
        """Runs until SIGINT or SIGTERM, and raises whatever stops the app sooner."""
        await run(*self._compile(settings, os.environ))

    def running(self, **settings: Any) -> AbstractAsyncContextManager[App]:
        """Runs the app for the length of an `async with` block. A failure ends the block and is raised from it."""
        return running(*self._compile(settings, os.environ))

    def _compile(
        self, code: Mapping[str, object], environ: Mapping[str, str], flags: Mapping[str, object] | None = None
    ) -> tuple[Plan, Settings]:
        settings = resolve(self._name, self._settings | dict(code), environ, flags)
        plan = compile_plan(self._graph, self._resources, settings)
        plan.reference = self._reference() or plan.reference
        for name, usual in (("group", self._name), ("brokers", Settings.brokers)):
            if (value := getattr(settings, name)) != self._settings.get(name, usual):
                plan.flags += (f"--{name}={value}",)
        return plan, settings

    def _reference(self) -> str | None:
        module = self._home.get("__name__")
        where = self._home.get("__file__") if module == "__main__" else module
        name = next((name for name, value in list(self._home.items()) if value is self), None)
        return f"{where}:{name}" if where and name else None

    def _read(self, entry: Input) -> Place:
        taken = [topic for node in self._graph.nodes if node.input for topic in node.input.topics]
        for topic in entry.topics:
            if topic_name(topic, "A source's topic") in taken:
                raise UsageError(f"{topic} is read twice. Read it once, and use that stream wherever it is needed.")
            taken.append(topic)
        if entry.timestamp is not None:
            require_plain(entry.timestamp, "timestamp=")
        label = ",".join([*entry.topics, *(pattern.pattern for pattern in entry.patterns)])
        codec_for(entry.key, label, is_key=True)
        codec_for(entry.value, label)
        node = self._graph.add("source", label if entry.kind == "global_table" else f"source:{label}", None)
        node.input = entry
        return Place(self._graph, node, 0, entry.key, entry.value)


def _plain(topic: str) -> str:
    return topic.replace(".", "_")[:100]

"""`asyncstreams get`: a key's committed state, read from the changelogs.

Only a step's operator knows what its rows mean. So a worker builds them on an empty in-memory broker, with no
resource opened, and is stopped before Kafka is read.
"""

import argparse
import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from asyncstreams import _app
from asyncstreams._api.errors import AsyncStreamsError, UsageError
from asyncstreams._broker.memory import MemoryBroker, MemoryCluster
from asyncstreams._broker.protocol import Broker, Fetched, Partition
from asyncstreams._cli.daily.decoding import Decoder, as_json
from asyncstreams._cli.daily.reading import batches, partitions_of, spans
from asyncstreams._cli.daily.shell import Output, Row, as_text, connected, load, note
from asyncstreams._cli.exits import CLEAN
from asyncstreams._cli.files.keys import KeyWriter
from asyncstreams._cli.loading import add_app_arguments
from asyncstreams._cli.parser import Commands
from asyncstreams._cli.words import printable
from asyncstreams._codecs import when_ready
from asyncstreams._codecs.keys import KeyIndex
from asyncstreams._config.settings import Settings, nearest
from asyncstreams._environment import Environment
from asyncstreams._formats import rows
from asyncstreams._formats.manifest import Entry
from asyncstreams._formats.partitioner import partition_of
from asyncstreams._plan import Input, Plan, Stage
from asyncstreams._state.cache import Changes
from asyncstreams._state.keyed import StoreInfo
from asyncstreams._task.program import Program
from asyncstreams._task.restore import read_changes
from asyncstreams._task.stored_progress import read_progress
from asyncstreams._topics.grace import without_grace
from asyncstreams._topics.internal import read_manifest
from asyncstreams._topics.layout import Layout
from asyncstreams._worker.lookup import stored_key, value_of


class _WrongKey(UsageError):
    """The key is not of a store's key type."""


def add_command(subparsers: Commands) -> None:
    about = "Prints a key's committed state. It reads the changelogs, so no worker needs to run."
    parser = subparsers.add_parser("get", help="print a key's state", description=about)
    parser.add_argument("--key", required=True, help="as text, or as JSON if the key is a number or has fields")
    parser.add_argument(
        "--store", action="append", metavar="NAME", help="a store, aggregate or table; may be repeated (default: all)"
    )
    add_app_arguments(parser)
    parser.set_defaults(handler=get)


def get(args: argparse.Namespace) -> int:
    plan, settings = load(args)
    connected(settings, lambda broker: _get(broker, plan, settings, args.key, args.store))
    return CLEAN


async def _get(broker: Broker, plan: Plan, settings: Settings, key: str, names: list[str] | None) -> None:
    layout = Layout(plan, settings, await broker.topics())
    state = _State(broker, settings, layout, await read_manifest(broker, settings.group, layout.counts))
    readers = [
        (store.name, partial(state.in_store, program, store))
        for program in await _build_programs(layout, settings)
        for store in program.stores.values()
        if _has_values(program, store)
    ]
    readers += [(node.name, partial(state.in_global_table, node.input)) for node in plan.global_tables if node.input]
    _check_names(names or [], [name for name, _ in readers])
    readers = [(name, read) for name, read in readers if not names or name in names]
    output, misfits = Output(), []
    for name, read in readers:
        try:
            await output.show([{"store": name} | await read(key)], _readable)
        except _WrongKey as error:
            misfits.append(f"{name}: {error}")
    if misfits and (names or len(misfits) == len(readers)):
        raise UsageError(misfits[0])
    for misfit in misfits:
        note(f"Left out {misfit}")


def _check_names(names: list[str], known: list[str]) -> None:
    if not known:
        raise UsageError("This topology has no store, aggregate or table.")
    for name in names:
        if name not in known:
            hint = nearest(name, known) or f" It has {', '.join(known)}."
            raise UsageError(f"This topology has no store, aggregate or table called {name!r}.{hint}")


async def _build_programs(layout: Layout, settings: Settings) -> Iterable[Program]:
    cluster, plan = MemoryCluster(), layout.plan
    for topic in layout.sources:
        cluster.create_topic(topic, 1)
    environment = Environment(partial(MemoryBroker, cluster), fakes=dict.fromkeys(plan.resources))
    with tempfile.TemporaryDirectory(prefix="asyncstreams-") as state_dir:
        private = replace(settings, state_dir=state_dir, create_topics=True, offset_reset="earliest")
        launch = _app.Launch(plan, private, environment, observed=False)
        try:
            await launch.started()
        finally:
            await launch.stop()
    return launch.worker.programs.values()


def _has_values(program: Program, store: StoreInfo) -> bool:
    """Timers and the buffers of a stream join have none."""
    try:
        value_of(program, store, {}, 0)
    except (UsageError, NotImplementedError):
        return False
    return True


class _State:
    def __init__(self, broker: Broker, settings: Settings, layout: Layout, manifest: Mapping[str, Entry]) -> None:
        self._broker = broker
        self._settings = settings
        self._layout = layout
        self._manifest = manifest

    async def in_store(self, program: Program, store: StoreInfo, text: str) -> Row:
        stage = program.stage
        self._check_shape(stage, store)
        node = next(node for node in stage.nodes if any(stored.name == store.name for stored in node.stores))
        typed = await _key_bytes(node.key_type, node.key_topic, text)
        key = await when_ready(store.key_codec.decode, typed)
        canonical = {topic for topic, entry in self._manifest.items() if entry.has_canonical_keys}
        raw = await when_ready(stored_key, stage, store, key, canonical)
        for partition in self._places(stage, store, raw):
            if found := await self._rows(store, partition, raw):
                time = await self._event_time(stage, partition.number)
                value = await when_ready(value_of, program, store, found, time)
                return {"key": as_json(key), "value": _shown(store, value), "partition": partition.number}
        return {"key": as_json(key), "value": as_json(value_of(program, store, {}, 0)), "partition": None}

    async def in_global_table(self, entry: Input, text: str) -> Row:
        topic = entry.topics[0]
        index = KeyIndex(entry.key, topic)
        typed = await _key_bytes(entry.key, topic, text)
        wanted = await when_ready(index.of_bytes, typed)
        value, number = None, None
        partitions = partitions_of(topic, self._layout.counts, self._settings)
        for partition, span in (await spans(self._broker, partitions)).items():
            async for records in batches(self._broker, partition, span.start, span.stop):
                for record in records:
                    if record.key is not None and await when_ready(index.of_bytes, record.key) == wanted:
                        value, number = record.value, partition.number
        return await Decoder(self._layout.plan, self._settings).fields(topic, typed, value) | {"partition": number}

    def _check_shape(self, stage: Stage, store: StoreInfo) -> None:
        entry, shape = self._manifest.get(store.topic), stage.stores[store.name].shape
        if entry and without_grace(entry.shape) != without_grace(shape):
            raise AsyncStreamsError(
                f"{store.topic} holds a {entry.shape}, and this topology has a {shape} there. "
                "Use the version of the app that is deployed."
            )

    def _places(self, stage: Stage, store: StoreInfo, key: bytes) -> list[Partition]:
        """Likeliest first. State follows the source partition, which another partitioner may have chosen."""
        partitions = partitions_of(store.topic, self._layout.counts, self._settings)
        home = partitions.pop(partition_of(key, len(partitions)))
        return [home] if all(entry.kind == "repartition" for _, entry in stage.entries) else [home, *partitions]

    async def _rows(self, store: StoreInfo, partition: Partition, key: bytes) -> dict[bytes, rows.Row]:
        span = (await spans(self._broker, [partition]))[partition]
        found: dict[bytes, rows.Row] = {}
        async for records in batches(self._broker, partition, span.start, span.stop):
            likely = [record for record in records if (record.key or b"").endswith(key)]
            changes: Changes = {}
            read_changes(store, Fetched(partition, likely, span.stop, span.stop), changes)
            for (owner, slot), row in changes.items():
                if owner == key and row:
                    found[slot] = row
                elif owner == key:
                    found.pop(slot, None)
        return found

    async def _event_time(self, stage: Stage, number: int) -> int:
        """The task's, by which a value with a `ttl` has expired or not."""
        layout, broker = self._layout, self._broker
        inputs = [topic for topic in layout.inputs if layout.feeds[topic].stage is stage and topic in layout.counts]
        partitions = [Partition(topic, number) for topic in inputs]
        tops = await broker.end_offsets(partitions, committed=False)
        times = [
            (await read_progress(broker, layout.group, partition, commit, tops[partition], False)).time
            for partition, commit in (await broker.committed(partitions)).items()
        ]
        return min(times, default=0)


async def _key_bytes(annotation: object, topic: str, text: str) -> bytes:
    try:
        return await KeyWriter(annotation, topic).write_typed(text)
    except ValueError as error:
        raise _WrongKey(printable(str(error))) from None


def _shown(store: StoreInfo, value: Any) -> object:
    """JSON has no object for a map whose keys have fields, so that one is shown as pairs."""
    shown = as_json(value)
    return as_json(list(value.items())) if store.is_map and isinstance(shown, str) else shown


def _readable(row: Row) -> str:
    value = as_text(row["value"])
    shown = "has nothing for this key" if value in ("null", "[]", "{}") and row["partition"] is None else value
    return f"{row['store']}  {shown}"

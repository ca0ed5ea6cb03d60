"""`app.get`: reads committed state, which is exactly what the local disk holds."""

from collections.abc import Callable, Container
from typing import Any

from asyncstreams._api.errors import NotLocal, UsageError
from asyncstreams._broker.protocol import Partition
from asyncstreams._codecs import Pending, codec_for
from asyncstreams._codecs.keys import CanonicalForm
from asyncstreams._formats.partitioner import murmur2
from asyncstreams._formats.rows import Row
from asyncstreams._operators.process import Process
from asyncstreams._operators.stateful import Stateful
from asyncstreams._plan import Node, Stage
from asyncstreams._state.keyed import StoreInfo
from asyncstreams._state.sqlite import Corrupt
from asyncstreams._task.program import Program
from asyncstreams._worker.worker import Worker


async def look_up(worker: Worker, name: str, key: Any, *, is_global: bool) -> Any:
    """A global table goes by the name of its topic, which a store may have too."""
    while True:
        try:
            return await _look_up(worker, name, key, is_global)
        except Pending as pending:
            await pending.wait()


async def _look_up(worker: Worker, name: str, key: Any, is_global: bool) -> Any:
    if worker.context.shutdown.begun.is_set():
        raise NotLocal("This worker is stopping.")
    for node in worker.tables.stores:
        if is_global and node.name == name:
            return await _in_global_table(worker, node, key)
    for stage in worker.plan.stages:
        if not is_global and name in stage.stores:
            return await _in_stage(worker, stage, name, key)
    raise UsageError(f"This topology has no store or table called {name}.")


async def _in_global_table(worker: Worker, node: Node, key: Any) -> Any:
    table = worker.tables.stores[node]
    entry = node.input
    if entry is None or not worker.tables.loaded:
        raise NotLocal(f"The global table {node.name} is still loading.")
    data = await table.read(table.keys.of_key(key))
    return None if data is None else codec_for(entry.value, table.topic).decode(data)


async def _in_stage(worker: Worker, stage: Stage, name: str, key: Any) -> Any:
    program = worker.programs[stage]
    store = program.stores[name]
    raw = stored_key(stage, store, key, worker.context.topics.canonical_topics)
    rows, time = await _committed_rows(worker, stage, store, raw)
    return value_of(program, store, rows, time)


def stored_key(stage: Stage, store: StoreInfo, key: Any, canonical_topics: Container[str]) -> bytes:
    raw: bytes = store.key_codec.encode(key)
    for _, entry in stage.entries:
        if entry.kind == "repartition" and entry.topics[0] in canonical_topics:
            raw = CanonicalForm(entry.key, entry.topics[0]).of(key, raw) or raw
    return raw


def value_of(program: Program, store: StoreInfo, rows: dict[bytes, Row], time: int) -> Any:
    """What one key's rows in the store mean at that event time."""
    return reader_of(program, store)(rows, time)


def reader_of(program: Program, store: StoreInfo) -> Callable[[dict[bytes, Row], int], Any]:
    for operator in program.operators.values():
        if isinstance(operator, Stateful) and operator.store is store:
            return operator.read
        for bound in operator.stores.values() if isinstance(operator, Process) else ():
            if bound.store is store:
                return bound.read
        for entries in operator.maps.values() if isinstance(operator, Process) else ():
            if entries.store is store:
                return entries.read
    raise UsageError(f"{store.name} is not a store or a table.")


async def _committed_rows(worker: Worker, stage: Stage, store: StoreInfo, key: bytes) -> tuple[dict[bytes, Row], int]:
    """The key's rows in the store, and its task's event time."""
    membership = worker.membership
    topic = stage.topics[0]
    home = Partition(topic, murmur2(key) % worker.context.topics.layout.counts[topic])
    local = {driver.task: driver for driver in membership.drivers() if driver.task.stage == stage.name}
    # State follows the source partition, which another partitioner may have chosen. So every local task is asked.
    for task in sorted(local, key=lambda task: task.id != home):
        if (state := local[task].state) and not task.closed:
            try:
                found = await state.offload(state.disk.load_under, [key], store.prefix)
            except Corrupt as error:
                local[task].end(error)
                raise NotLocal(f"{error} It is being rebuilt.", membership.owner(task.id)) from None
            if rows := {slot: row for _, slot, row in found}:
                return rows, task.event_time.clock.time if task.event_time else 0
    if not any(task.id == home and not task.closed for task in local):
        where = "is still restoring here" if home in membership.lifecycles else "is held by another worker"
        raise NotLocal(f"The key's partition {home} {where}.", membership.owner(home))
    return {}, 0

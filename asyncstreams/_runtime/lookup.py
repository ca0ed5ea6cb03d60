"""`app.get`: reads committed state, which is exactly what the local disk holds."""

from typing import Any

from asyncstreams._api.errors import NotLocal, UsageError
from asyncstreams._broker.protocol import Partition
from asyncstreams._codecs import Pending, codec_for
from asyncstreams._codecs.keys import CanonicalForm
from asyncstreams._formats.names import murmur2
from asyncstreams._operators.process import Process
from asyncstreams._operators.stateful import Stateful
from asyncstreams._plan import Node, Stage
from asyncstreams._runtime.worker import Worker


async def look_up(worker: Worker, name: str, key: Any, *, is_global: bool) -> Any:
    """A global table goes by the name of its topic, which a store may have too."""
    while True:
        try:
            return await _look_up(worker, name, key, is_global)
        except Pending as pending:
            await pending.wait()


async def _look_up(worker: Worker, name: str, key: Any, is_global: bool) -> Any:
    commons = worker.commons
    if commons.stopping.is_set():
        raise NotLocal("This worker is stopping.")
    for node in commons.global_tables:
        if is_global and node.name == name:
            return await _in_global_table(worker, node, key)
    for stage in commons.plan.stages:
        if not is_global and name in stage.stores:
            return await _in_stage(worker, stage, name, key)
    raise UsageError(f"This topology has no store or table called {name}.")


async def _in_global_table(worker: Worker, node: Node, key: Any) -> Any:
    table, entry = worker.commons.global_tables[node], node.input
    if entry is None or not worker.tables_loaded:
        raise NotLocal(f"The global table {node.name} is still loading.")
    data = await table.read(table.keys.of_key(key))
    return None if data is None else codec_for(entry.value, table.topic).decode(data)


async def _in_stage(worker: Worker, stage: Stage, name: str, key: Any) -> Any:
    commons, membership = worker.commons, worker.membership
    program, topic = commons.programs[stage], stage.topics[0]
    shelf, count = program.shelves[name], commons.topics.layout.counts[topic]
    raw = shelf.key_codec.encode(key)
    for _, entry in stage.entries:
        if entry.kind == "repartition" and commons.has_canonical_keys(entry.topics[0]):
            raw = CanonicalForm(entry.key, entry.topics[0]).of(key, raw) or raw
    home = Partition(topic, murmur2(raw) % count)
    local = [task for task in membership.tasks() if task.stage is stage]
    # State follows the source partition, which another partitioner may have chosen. So every local task is asked.
    rows, time = {}, 0
    for task in sorted(local, key=lambda task: task.id != home):
        if task.state and not task.closed:
            found = await commons.offload(task.state.disk.load, [raw])
            if rows := {slot: row for _, slot, row in found if slot.startswith(shelf.prefix)}:
                time = task.timeline.clock.time if task.timeline else 0
                break
    if not rows and not any(task.id == home and not task.closed for task in local):
        state = "is still restoring here" if home in membership.tenures else "is held by another worker"
        raise NotLocal(f"The key's partition {home} {state}.", membership.owner(home))
    for operator in program.operators.values():
        if isinstance(operator, Stateful) and operator.shelf is shelf:
            return operator.read(rows, time)
        for store in operator.stores.values() if isinstance(operator, Process) else ():
            if store.shelf is shelf:
                return store.read(rows, time)
    raise UsageError(f"{name} is not a store or a table.")

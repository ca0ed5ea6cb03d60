"""What all tables have in common: a row for each key, and changes that carry the row's old value.

A table has two outputs. `VALUES` is what users see as `changes()`. `DERIVED` leads to the tables that are made from
it, and gives a `Change`. That holds bytes, so no step can alter what another is given, and what is taken out of a
group is exactly what was put in.
"""

from collections.abc import Callable
from typing import Any, Final, NamedTuple

from asyncstreams._api.durations import MAX_TIME, MIN_TIME
from asyncstreams._codecs import StateCodec
from asyncstreams._core.job import Item, Job, Operator
from asyncstreams._formats import names
from asyncstreams._formats.rows import EVENT, NO_CLOCK, Row, number_at, ordered
from asyncstreams._operators.context import OperatorContext
from asyncstreams._operators.history import History, as_version, in_version
from asyncstreams._operators.stateful import Expiring, write
from asyncstreams._plan import Node, Stage
from asyncstreams._state.keyed import KeyState
from asyncstreams._state.values import StoredValues

VALUES: Final = 0
DERIVED: Final = 1

_ABOVE: Final = b"\xff" * 9  # Above every sub that holds a time.


class TableSpec(NamedTuple):
    name: str
    codec: Callable[[OperatorContext], StateCodec]  # It works in any stage.
    ttl: int = 0
    history: int = 0
    is_total: bool = False  # Whether its rows are written as they are folded, and never fall due.

    @property
    def history_name(self) -> str:
        return f"{self.name}-history"


class Change:
    """A row before and after, as its table stores it. None is no row, and at most one of them is."""

    def __init__(self, old: bytes | None, new: bytes | None) -> None:
        self.old = old
        self.new = new


class TableRows:
    """One table's part of a key's state. Whatever reads the table in its stage makes one of its own.

    A repartition delivers records out of time order, so a table that is looked up beside one cannot be kept in step
    with it. An update whose stamp is ahead of the task's time is then held as a version. A lookup sees it if its own
    stamp is as high, and it replaces the key's row when it falls due. Derived tables get it at once.
    """

    def __init__(self, context: OperatorContext, spec: TableSpec) -> None:
        stage = context.stage
        self.store = context.stores[spec.name]
        self.history = History(context.stores[spec.history_name], spec.history, spec.ttl) if spec.history else None
        self._prefix = self.store.prefix
        self._ttl = spec.ttl
        self._may_have_versions = not spec.is_total and any(entry.kind == "repartition" for _, entry in stage.entries)
        is_out_of_step = self._may_have_versions and len(stage.topics) > 1
        self._holds_back = is_out_of_step and not spec.history and _is_looked_up(stage, spec.name)

    def latest(self, state: KeyState) -> bytes | None:
        slot = self._last_version(state, MAX_TIME - 1)
        if slot is not None:
            return in_version(state.row(slot)[0])
        row = state.get(self._prefix)
        return None if row is None else row[0]

    def seen_by(self, job: Job, item: Item, state: KeyState) -> bytes | None:
        """What a stream's record is joined with."""
        if self.history is not None:
            return self.history.at(state, item.timestamp, self.latest(state))
        slot = self._last_version(state, job.stamp)
        if slot is not None:
            version, _, stamp = state.row(slot)
            return None if self._ttl and stamp + self._ttl <= job.stamp else in_version(version)
        row = state.get(self._prefix)
        return None if row is None or (row[1] and row[2] <= job.stamp) else row[0]

    def has_versions(self, state: KeyState) -> bool:
        return self._last_version(state, MAX_TIME - 1) is not None

    def comes_after(self, state: KeyState, stamp: int) -> bool:
        """Whether a value is held that a record with this stamp may not see."""
        return any(state.row(slot)[0] for slot in self._versions(state, stamp + 1))

    def put(self, job: Job, item: Item, state: KeyState, data: bytes | None) -> None:
        if self._holds_back and not job.current and job.stamp > job.time:
            last = self._last_version(state, MAX_TIME - 1)
            stamp = job.stamp if last is None else max(job.stamp, number_at(last, len(self._prefix)))
            write(job, state, self.store, self._prefix + ordered(stamp), (as_version(data), EVENT, stamp))
            return
        if self.has_versions(state):
            for slot in self._versions(state, MIN_TIME):
                write(job, state, self.store, slot, None)
        self._set(job, state, data, job.stamp if self.history is None else item.timestamp)

    def release(self, job: Job, state: KeyState, version: Row) -> None:
        self._set(job, state, in_version(version[0]), version[2])

    def _set(self, job: Job, state: KeyState, data: bytes | None, written: int) -> None:
        if data is None:
            write(job, state, self.store, self._prefix, None)
        elif self._ttl:
            write(job, state, self.store, self._prefix, (data, EVENT, max(written + self._ttl, job.time)))
        else:
            write(job, state, self.store, self._prefix, (data, NO_CLOCK, 0))

    def _last_version(self, state: KeyState, stamp: int) -> bytes | None:
        if not self._may_have_versions or state.due == MAX_TIME:
            return None
        slot = state.before(self._prefix + ordered(stamp + 1))
        return slot if slot is not None and slot != self._prefix and slot.startswith(self._prefix) else None

    def _versions(self, state: KeyState, first: int) -> list[bytes]:
        if not self._may_have_versions or state.due == MAX_TIME:
            return []
        return state.between(self._prefix + ordered(first), self._prefix + _ABOVE)


def _is_looked_up(stage: Stage, name: str) -> bool:
    return any(node.beside is not None and node.beside.name == name and not node.stores for node in stage.nodes)


def _leads_to_table(stage: Stage, node: Node) -> bool:
    if node.topic is not None and node.topic in stage.feeds:
        reader = stage.feeds[node.topic]
        return any(_leads_to_table(reader, source) for source, entry in reader.entries if node.topic in entry.topics)
    return any(child.kind == "to_table" or _leads_to_table(stage, child) for child in node.children)


class TableStep(Expiring):
    """The operator that writes a table. A subclass works out a key's new row, and ends its `update` with `put`."""

    def __init__(self, context: OperatorContext, spec: TableSpec) -> None:
        super().__init__(context)
        self.codec = StoredValues(spec.codec(context))
        self.rows = TableRows(context, spec)
        self.derived: Operator | None = None
        self._feeds_table = bool(spec.ttl) and _leads_to_table(context.stage, context.node)
        if spec.is_total:
            self.store.on_due = None

    def connect(self, ports: list[Operator | None]) -> None:
        self.next = ports[VALUES]
        self.derived = ports[DERIVED]

    def put(self, job: Job, item: Item, state: KeyState, data: bytes | None, value: Any) -> Operator | None:
        """Sets or deletes the key's row, and passes that on. `value` is what `changes()` gives for `data`."""
        old = self.rows.latest(state)
        if old is None and data is None:
            return None
        self.rows.put(job, item, state, data)
        item.value = value
        item.path += self.tag
        return self.publish(job, item, old, data)

    def put_encoded(self, job: Job, item: Item, state: KeyState, data: bytes | None) -> Operator | None:
        """The same for a row that is only at hand as bytes. It is decoded if `changes()` is in use."""
        value = None if data is None or self.next is None else self.codec.decode(data)
        return self.put(job, item, state, data, value)

    def publish(self, job: Job, item: Item, old: bytes | None, new: bytes | None) -> Operator | None:
        if self.derived is None or (old is None and new is None):
            return self.next
        if self.next is None:
            item.value = Change(old, new)
            return self.derived
        job.fork(self.derived, item.child(Change(old, new), b""))
        return self.next

    def expire(self, job: Job, item: Item, state: KeyState, slot: bytes, row: Row) -> Operator | None:
        if slot != self.prefix:
            self.rows.release(job, state, row)
            return None
        if self.rows.has_versions(state):  # The row was replaced before it expired.
            return None
        job.seed = names.row_id(self.store.topic, job.task.number, job.key or b"", slot, ordered(row[2]) + row[0])
        job.unskippable = self.derived is not None or self._feeds_table
        item.value = None
        return self.publish(job, item, row[0], None)

    def read(self, rows: dict[bytes, Row], time: int) -> Any:
        last = max([slot for slot in rows if slot.startswith(self.prefix)], default=None)
        if last is None:
            return None
        data = rows[last][0] if last == self.prefix else in_version(rows[last][0])
        return None if data is None else self.codec.decode(data)

"""Tables: running aggregates, topics read as tables, and the joins that look them up."""

from codecs import BOM_UTF8
from collections.abc import Callable
from typing import Any

from asyncstreams._codecs import Codec, codec_for, detached
from asyncstreams._core.job import Item, Job, Operator
from asyncstreams._formats.rows import NO_CLOCK
from asyncstreams._operators.context import OperatorContext
from asyncstreams._operators.misses import Misses
from asyncstreams._operators.stateful import write
from asyncstreams._operators.table_rows import TableRows, TableSpec, TableStep
from asyncstreams._plan import Input, Node
from asyncstreams._state.keyed import KeyState
from asyncstreams._state.values import StoredValues


class Accumulator:
    """How values fold into a total. Without `start`, the first value is the first total."""

    def __init__(
        self,
        start: Callable[[], Any] | None,
        add: Callable[[Any, Any], Any],
        merge: Callable[[Any, Any], Any] | None,
        type: Any,
        reads_values: bool = True,
        upgrade: Callable[[bytes], Any] | None = None,
    ) -> None:
        self.start = start
        self.add = add
        self.merge = merge
        self.type = type
        self.reads_values = reads_values
        self.upgrade = upgrade

    def own(self, value: Any) -> Any:
        """The value for one of several totals. `add` may change it, or make it a part of the total."""
        return detached(value) if self.reads_values else value

    def first(self, value: Any) -> Any:
        return value if self.start is None else self.add(self.start(), value)

    def fold(self, codec: StoredValues, stored: bytes | None, value: Any) -> Any:
        return self.first(value) if stored is None else self.add(codec.decode(stored), value)


class Aggregate(TableStep):
    def __init__(self, context: OperatorContext, spec: TableSpec, accumulator: Accumulator) -> None:
        super().__init__(context, spec)
        self._accumulator = accumulator

    def update(self, job: Job, item: Item, state: KeyState) -> Operator | None:
        row = state.get(self.prefix)
        old = None if row is None else row[0]
        total = self._accumulator.fold(self.codec, old, item.value)
        data = self.codec.dump(total)
        write(job, state, self.store, self.prefix, None if data is None else (data, NO_CLOCK, 0))
        item.value = total
        return self.publish(job, item, old, data)


class TopicTable(TableStep):
    """Keeps the latest value of each key, as the bytes that it came in."""

    def __init__(self, context: OperatorContext, spec: TableSpec, topic: str) -> None:
        super().__init__(context, spec)
        self._misses = self.store.misses = Misses(topic, context.environment.wall)
        self._mirrors_topic = not (spec.ttl or spec.history)  # Whether `changes()` has even a needless tombstone.

    def update(self, job: Job, item: Item, state: KeyState) -> Operator | None:
        data = job.record.value if job.record else None
        if data is not None and data.startswith(BOM_UTF8):
            data = self.codec.codec.without_bom(data)
        if self._misses.recent and data is not None and job.record and job.key is not None:
            self._misses.check_row(job.key, item.timestamp, job.record.timestamp)
        old = self.rows.latest(state)
        history = self.rows.history
        if history is not None and not history.add(job, state, item.timestamp, data, old):
            return None
        self.rows.put(job, item, state, data)
        if old is None and data is None and not self._mirrors_topic:
            return None
        return self.publish(job, item, old, data)


class Lookup(Operator):
    """Pairs a record with a table's value, which a subclass finds."""

    def __init__(self, context: OperatorContext, codec: Codec, keep_unmatched: bool) -> None:
        super().__init__(*context.identity)
        self.missed = 0
        self._codec = codec
        self._keep_unmatched = keep_unmatched
        self._tag = context.tag

    def find(self, job: Job, item: Item) -> bytes | None:
        raise NotImplementedError

    def miss(self, job: Job, item: Item) -> None:
        self.missed += 1

    def apply(self, job: Job, item: Item) -> Operator | None:
        data = self.find(job, item)
        if data is None:
            self.miss(job, item)
            if not self._keep_unmatched:
                return None
        item.value = (item.value, None if data is None else self._codec.decode(data))
        item.path += self._tag
        return self.next


class TableJoin(Lookup):
    def __init__(self, context: OperatorContext, table: TableSpec, keep_unmatched: bool) -> None:
        super().__init__(context, table.codec(context), keep_unmatched)
        self._rows = TableRows(context, table)

    def find(self, job: Job, item: Item) -> bytes | None:
        return None if job.state is None else self._rows.seen_by(job, item, job.state)

    def miss(self, job: Job, item: Item) -> None:
        self.missed += 1
        misses: Misses | None = self._rows.store.misses
        if misses is None or misses.warned or job.state is None or job.key is None:
            return
        if self._rows.comes_after(job.state, job.stamp) or job.task.precedes(misses.topic):
            misses.warn(self.name)
        else:
            misses.note(self.name, job.key, item.timestamp)


class GlobalJoin(Lookup):
    def __init__(
        self, context: OperatorContext, table: Node, entry: Input, on: Callable[[Any], Any] | None, keep_unmatched: bool
    ) -> None:
        codec = codec_for(entry.value, entry.topics[0], as_json=context.environment.as_json)
        super().__init__(context, codec, keep_unmatched)
        self._table = context.global_stores[table]
        self._index_of_record = self._table.keys.of_stream(context.node.key_type, context.node.key_topic)
        self._on = on

    def find(self, job: Job, item: Item) -> bytes | None:
        if self._on is None:
            return None if item.key is None else self._table.get(self._index_of_record(item.key))
        wanted = self._on(item.value)
        return None if wanted is None else self._table.get(self._table.keys.of_key(wanted))

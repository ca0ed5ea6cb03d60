"""Tables: running aggregates, topics read as tables, and the joins that look them up."""

from collections.abc import Callable
from typing import Any

from asyncstreams._codecs import Codec, StateCodec, codec_for, detached, state_codec
from asyncstreams._core.job import Item, Job, Operator
from asyncstreams._formats.rows import EVENT, NO_CLOCK, Row, ordered
from asyncstreams._operators.context import OperatorContext
from asyncstreams._operators.misses import Misses
from asyncstreams._operators.stateful import Expiring, Stateful, write
from asyncstreams._plan import Input, Node, Stage
from asyncstreams._state.keyed import KeyState
from asyncstreams._state.values import StoredValues

_END = b"\xff" * 9  # Above every sub that holds a time.


class Accumulator:
    """How values fold into a total. Without `start`, the first value is the first total."""

    def __init__(
        self,
        start: Callable[[], Any] | None,
        add: Callable[[Any, Any], Any],
        merge: Callable[[Any, Any], Any] | None,
        type: Any,
        reads_values: bool = True,
    ) -> None:
        self.start = start
        self.add = add
        self.merge = merge
        self.type = type
        self.reads_values = reads_values

    def own(self, value: Any) -> Any:
        """The value for one of several totals. `add` may change it, or make it a part of the total."""
        return detached(value) if self.reads_values else value

    def first(self, value: Any) -> Any:
        return value if self.start is None else self.add(self.start(), value)

    def fold(self, codec: StoredValues, stored: bytes | None, value: Any) -> Any:
        return self.first(value) if stored is None else self.add(codec.decode(stored), value)


class Aggregate(Stateful):
    def __init__(self, context: OperatorContext, accumulator: Accumulator) -> None:
        super().__init__(context)
        self.codec = StoredValues(state_codec(accumulator.type, self.store.topic, self.store.name))
        self._accumulator = accumulator

    def update(self, job: Job, item: Item, state: KeyState) -> Operator | None:
        row = state.get(self.prefix)
        total = self._accumulator.fold(self.codec, row[0] if row else None, item.value)
        data = self.codec.dump(total)
        write(job, state, self.store, self.prefix, None if data is None else (data, NO_CLOCK, 0))
        item.value = total
        return self.next

    def read(self, rows: dict[bytes, Row], time: int) -> object:
        row = rows.get(self.prefix)
        return row and self.codec.decode(row[0])


class TopicTable(Expiring):
    """Keeps the latest value of each key, as the bytes that it came in.

    A repartition delivers records out of time order, so a table beside one cannot be kept in step with it. An update
    whose stamp is ahead of the task's time is then held as a version. A lookup sees it if its own stamp is as high,
    and it replaces the key's value when it falls due.
    """

    def __init__(self, context: OperatorContext, entry: Input) -> None:
        super().__init__(context)
        codec = codec_for(entry.value, entry.topics[0], as_json=context.environment.as_json)
        self.codec = StateCodec(codec, self.store.name)
        self._versioned = _reads_repartition(context.stage)
        self._misses = self.store.misses = Misses(entry.topics[0], context.environment.wall)

    def update(self, job: Job, item: Item, state: KeyState) -> Operator | None:
        data = job.record.value if job.record else None
        if data is not None:
            data = self.codec.without_bom(data)
        if self._misses.recent and data is not None and job.record and job.key is not None:
            self._misses.check_row(job.key, item.timestamp, job.record.timestamp)
        if self._versioned and not job.current and job.stamp > job.time:
            version = (b"" if data is None else b"=" + data, EVENT, job.stamp)
            write(job, state, self.store, self.prefix + ordered(job.stamp), version)
        else:
            for slot in state.between(self.prefix + b"\0", self.prefix + _END) if self._versioned else ():
                write(job, state, self.store, slot, None)
            write(job, state, self.store, self.prefix, None if data is None else (data, NO_CLOCK, 0))
        return self.next

    def expire(self, job: Job, item: Item, state: KeyState, slot: bytes, row: Row) -> Operator | None:
        write(job, state, self.store, self.prefix, (row[0][1:], NO_CLOCK, 0) if row[0] else None)
        return None

    def read(self, rows: dict[bytes, Row], time: int) -> object:
        last = max([slot for slot in rows if slot.startswith(self.prefix)], default=self.prefix)
        data = _value_in(rows.get(last), self.prefix, last)
        return None if data is None else self.codec.decode(data)


def _value_in(row: Row | None, prefix: bytes, slot: bytes | None) -> bytes | None:
    if row is None or slot is None or not slot.startswith(prefix):
        return None
    data = row[0]
    return data if slot == prefix else data[1:] if data else None


def _reads_repartition(stage: Stage) -> bool:
    return any(entry.kind == "repartition" for _, entry in stage.entries)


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
    def __init__(
        self, context: OperatorContext, table: Node, codec: Callable[[OperatorContext], Codec], keep_unmatched: bool
    ) -> None:
        super().__init__(context, codec(context), keep_unmatched)
        self._store = context.stores[table.name]
        self._prefix = self._store.prefix
        self._versioned = table.kind == "table" and _reads_repartition(context.stage)

    def find(self, job: Job, item: Item) -> bytes | None:
        if (state := job.state) is None:
            return None
        slot = state.before(self._prefix + ordered(job.stamp + 1)) if self._versioned else self._prefix
        return _value_in(None if slot is None else state.get(slot), self._prefix, slot)

    def miss(self, job: Job, item: Item) -> None:
        self.missed += 1
        misses: Misses | None = self._store.misses
        if misses is None or misses.warned or job.state is None or job.key is None:
            return
        later = job.state.between(self._prefix + ordered(job.stamp + 1), self._prefix + _END) if self._versioned else []
        if any(job.state.row(slot)[0] for slot in later) or job.task.precedes(misses.topic):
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

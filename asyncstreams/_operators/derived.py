"""Tables that are made from a stream or from other tables, and keep their keys.

Each stores its own rows. So it knows what it has passed on, and a deletion follows only a row that it had, even after
a deploy has changed its function.
"""

from collections.abc import Callable
from heapq import heappop
from types import CoroutineType
from typing import Any

from asyncstreams._codecs import Codec, StateCodec
from asyncstreams._codecs.keys import key_codec
from asyncstreams._core.job import Item, Job, Operator
from asyncstreams._formats import names
from asyncstreams._formats.tables import pack_pair, unpack_pair
from asyncstreams._operators.context import OperatorContext
from asyncstreams._operators.stateful import write_or_stop
from asyncstreams._operators.table_rows import Change, TableRows, TableSpec, TableStep
from asyncstreams._state.keyed import KeyState
from asyncstreams._state.values import StoredValues


class ToTable(TableStep):
    def update(self, job: Job, item: Item, state: KeyState) -> Operator | None:
        data = None if item.value is None else self.codec.encode(item.value)
        return self.put(job, item, state, data, item.value)


class MapRows(TableStep):
    def __init__(
        self, context: OperatorContext, spec: TableSpec, of: TableSpec, function: Callable[[Any], Any]
    ) -> None:
        super().__init__(context, spec)
        self._given = StoredValues(of.codec(context))
        self._function = function

    def update(self, job: Job, item: Item, state: KeyState) -> Operator | None:
        change: Change = item.value
        if change.new is None:
            return self.put(job, item, state, None, None)
        value = self._function(self._given.decode(change.new))
        return self.put(job, item, state, self.codec.dump(value), value)


class FilterRows(TableStep):
    """Keeps a row as the bytes that it has in the table before it."""

    def __init__(self, context: OperatorContext, spec: TableSpec, function: Callable[[Any], Any]) -> None:
        super().__init__(context, spec)
        self._function = function

    def update(self, job: Job, item: Item, state: KeyState) -> Operator | None:
        change: Change = item.value
        passes = change.new is not None and self._passes(change.new)
        return self.put_encoded(job, item, state, change.new if passes else None)

    def _passes(self, data: bytes) -> bool:
        answer = self._function(self.codec.decode(data))
        if isinstance(answer, CoroutineType):
            answer.close()
            raise TypeError("A table's filter must be a plain function. Do async work in changes().map(...).")
        return bool(answer)


class Relay(Operator):
    """Sends a table's rows to its copy in another stage, under the keys that a `key_by` would give them there."""

    def __init__(self, context: OperatorContext) -> None:
        super().__init__(*context.identity)
        topic = names.repartition(context.settings.group, self.name)
        is_canonical = topic in context.canonical_topics
        self._keys = key_codec(context.node.key_type, topic, self.name, canonical=True) if is_canonical else None

    def apply(self, job: Job, item: Item) -> Operator | None:
        change: Change = item.value
        if self._keys is not None:
            item.key = self._keys.encode(item.key_codec.load(item.key))
        item.value = change.new
        return self.next


class CopyRows(TableStep):
    """A row stays stored even if a later step gives its record up, so that a replay cannot put an old one back.

    Only its join follows, which reads the row afresh. That is all that a replay or a second run has to bring about.
    """

    def update(self, job: Job, item: Item, state: KeyState) -> Operator | None:
        job.unskippable = True
        if job.letter is None:
            write_or_stop(job, state, self.store, self.prefix, item.value)
            job.task.settle(job)
        item.path += self.tag
        return self.derived


class JoinRows(TableStep):
    """Both sides lead here, and it reads them afresh. So a record that changes both of them gives one change."""

    def __init__(
        self, context: OperatorContext, spec: TableSpec, sides: tuple[TableSpec, TableSpec], keeps: tuple[bool, bool]
    ) -> None:
        super().__init__(context, spec)
        self._left = TableRows(context, sides[0])
        self._right = TableRows(context, sides[1])
        self._keeps_left, self._keeps_right = keeps

    def update(self, job: Job, item: Item, state: KeyState) -> Operator | None:
        left = self._left.latest(state)
        right = self._right.latest(state)
        left_gives_row = left is not None and (right is not None or self._keeps_left)
        has_row = left_gives_row or (right is not None and self._keeps_right)
        while job.todo and job.todo[0][2] is self:
            heappop(job.todo)
        return self.put_encoded(job, item, state, pack_pair(left, right) if has_row else None)


class _Pairs:
    def __init__(self, left: StateCodec, right: StateCodec) -> None:
        self._left = StoredValues(left)
        self._right = StoredValues(right)

    def decode(self, data: bytes) -> Any:
        left, right = unpack_pair(data)
        return None if left is None else self._left.decode(left), None if right is None else self._right.decode(right)

    def encode(self, pair: Any) -> bytes:
        left, right = pair
        return pack_pair(
            None if left is None else self._left.encode(left), None if right is None else self._right.encode(right)
        )


def pair_codec(name: str, left: TableSpec, right: TableSpec, context: OperatorContext) -> StateCodec:
    """Each side of a joined row keeps the bytes of its own table, whatever its serde."""
    codecs = left.codec(context), right.codec(context)
    pairs = _Pairs(*codecs)
    return StateCodec(Codec(f"tuple[{codecs[0].name}, {codecs[1].name}]", pairs.decode, pairs.encode), name)

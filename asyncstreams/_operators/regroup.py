"""`group_by` on a table: each change is sent to the group that the row leaves, and to the one that it enters."""

from collections.abc import Callable
from typing import Any, Final
from zlib import crc32

from asyncstreams._codecs import Codec, StateCodec
from asyncstreams._codecs.keys import key_codec
from asyncstreams._core.job import Item, Job, Operator
from asyncstreams._formats import names
from asyncstreams._formats.rows import NO_CLOCK, Row
from asyncstreams._formats.tables import pack_group, pack_pair, unpack_group, unpack_pair
from asyncstreams._operators.context import OperatorContext
from asyncstreams._operators.stateful import Stateful, write
from asyncstreams._operators.table_rows import Change, TableSpec, TableStep
from asyncstreams._operators.tables import Accumulator
from asyncstreams._state.keyed import KeyState
from asyncstreams._state.values import StoredValues

_UNSEEN: Final = b"\0"  # The sub of a group that is no row of its table.
_CHECKSUM_MASK: Final = 0xFFFFFFFF
_KEYS_REMEMBERED: Final = 4096
_LONGEST_REMEMBERED: Final = 128


class GroupBy(Stateful):
    """Stores the group that each row is in. So a row leaves the one that it entered, whatever a deploy has changed.

    Unless `sends_values`, only counts follow, and an empty value stands for each.
    """

    def __init__(
        self, context: OperatorContext, of: TableSpec, function: Callable[[Any], Any], key: Any, sends_values: bool
    ) -> None:
        super().__init__(context)
        topic = names.repartition(context.settings.group, self.name)
        self._keys = key_codec(key, topic, self.name, canonical=topic in context.canonical_topics)
        self._given = StoredValues(of.codec(context))
        self._function = function
        self._sends_values = sends_values
        self._leaving_tag = self.tag + b"-"
        self._written: dict[object, bytes] = {}

    def update(self, job: Job, item: Item, state: KeyState) -> Operator | None:
        change: Change = item.value
        row = state.get(self.prefix)
        left = None if row is None else row[0]
        entered = None if change.new is None else self._group_of(change.new)
        old = change.old if self._sends_values else b""
        new = change.new if self._sends_values else b""
        if entered != left:
            write(job, state, self.store, self.prefix, None if entered is None else (entered, NO_CLOCK, 0))
        if left is not None and entered is not None and entered != left:
            job.fork(self.next, self._address(item.child(None, b""), left, pack_pair(old, None), self._leaving_tag))
        if entered is not None:
            self._address(item, entered, pack_pair(old if entered == left else None, new), self.tag)
        elif left is not None:
            self._address(item, left, pack_pair(old, None), self._leaving_tag)
        else:
            return None
        return self.next

    def _group_of(self, data: bytes) -> bytes | None:
        group = self._function(self._given.decode(data))
        if type(group) is not int and type(group) is not str:  # Others can be equal and still be written differently.
            return None if group is None else self._keys.dump(group)
        key = self._written.get(group)
        if key is None:
            key = self._keys.encode(group)
            if len(key) <= _LONGEST_REMEMBERED:
                self._remember(group, key)
        return key

    def _remember(self, group: object, key: bytes) -> None:
        if len(self._written) >= _KEYS_REMEMBERED:
            self._written.clear()
        self._written[group] = key

    def _address(self, item: Item, group: bytes, message: bytes, tag: bytes) -> Item:
        item.value = message
        item.key = group
        item.key_codec = self._keys
        item.path += tag
        return item


class GroupTotal(TableStep):
    """A group's row also holds the number of its members, and a checksum of their values.

    While one of its changes is a dead letter, a group can seem to have no members and yet hold a total. It is then
    kept out of sight until the checksum shows that it is really empty, so that a replay makes it right again.
    """

    def __init__(
        self,
        context: OperatorContext,
        spec: TableSpec,
        of: TableSpec,
        total: Callable[[OperatorContext], StateCodec],
        accumulator: Accumulator,
        subtract: Callable[[Any, Any], Any],
    ) -> None:
        super().__init__(context, spec)
        self._given = StoredValues(of.codec(context)) if accumulator.reads_values else None
        self._totals = StoredValues(total(context))
        self._start: Any = accumulator.start
        self._add = accumulator.add
        self._subtract = subtract
        self._unseen = self.prefix + _UNSEEN

    def update(self, job: Job, item: Item, state: KeyState) -> Operator | None:
        job.unskippable = True
        leaving, entering = unpack_pair(item.value)
        row = state.get(self.prefix)
        unseen = state.get(self._unseen) if row is None else None
        kept = row or unseen
        members, checksum, stored = (0, 0, None) if kept is None else unpack_group(kept[0])
        if leaving is not None:
            members -= 1
            checksum -= crc32(leaving)
        if entering is not None:
            members += 1
            checksum += crc32(entering)
        checksum &= _CHECKSUM_MASK
        if unseen is not None:
            write(job, state, self.store, self._unseen, None)
        if not members and not checksum:
            return self.put(job, item, state, None, None)
        total = self._start() if kept is None else self._decoded(stored)
        if leaving is not None:
            total = self._subtract(total, self._value(leaving))
        if entering is not None:
            total = self._add(total, self._value(entering))
        group = pack_group(members, checksum, self._totals.dump(total))
        if members > 0 and total is not None:
            return self.put(job, item, state, group, total)
        write(job, state, self.store, self._unseen, (group, NO_CLOCK, 0))
        return self.put(job, item, state, None, None)

    def read(self, rows: dict[bytes, Row], time: int) -> Any:
        row = rows.get(self.prefix)
        return None if row is None else self.codec.decode(row[0])

    def _decoded(self, total: bytes | None) -> Any:
        return None if total is None else self._totals.decode(total)

    def _value(self, data: bytes) -> Any:
        return None if self._given is None else self._given.decode(data)


class _Totals:
    def __init__(self, codec: StateCodec) -> None:
        self._values = StoredValues(codec)

    def decode(self, data: bytes) -> Any:
        total = unpack_group(data)[2]
        return None if total is None else self._values.decode(total)

    def encode(self, total: Any) -> bytes:
        raise TypeError("A group's row is more than its total, so only its own step can write it.")


def group_codec(name: str, total: Callable[[OperatorContext], StateCodec], context: OperatorContext) -> StateCodec:
    """Reads the total in a group's row."""
    codec = total(context)
    totals = _Totals(codec)
    return StateCodec(Codec(codec.name, totals.decode, totals.encode), name)

r"""A join by foreign key: where its two tables send their changes, and where the pairs are made.

    left  -> Referring -----------------------------> Pairing -> the joined table
                      \-> Dependants (by reference) -/
    right -> Referred  -/

Both `Dependants` and `Pairing` are behind a topic of their own, and nothing flows back. So event time never waits
for itself, and the two tables may be partitioned in any way, or be one table.

Each time that a left row takes a reference it gets a new *ticket*, and every answer carries the ticket that it is
for. The row reaches `Pairing` first: it is written in the transaction that asks, and the answer only after that has
been committed. So an answer with any other ticket is stale, even if the row has since come back to its reference.
"""

from collections.abc import Callable
from typing import Any, Final
from uuid import UUID

from asyncstreams._codecs import Codec, codec_for
from asyncstreams._codecs.keys import key_codec
from asyncstreams._core.job import Item, Job, Operator
from asyncstreams._formats import names
from asyncstreams._formats.foreign import (
    LEFT,
    MAX_KEY_BYTES,
    NO_TICKET,
    RIGHT,
    TICKET_BYTES,
    pack_side,
    unpack_side,
)
from asyncstreams._formats.rows import NO_CLOCK
from asyncstreams._formats.tables import pack_pair, unpack_pair
from asyncstreams._operators.context import OperatorContext
from asyncstreams._operators.stateful import Stateful, write, write_or_stop
from asyncstreams._operators.table_rows import Change, TableSpec, TableStep
from asyncstreams._state.keyed import KeyState
from asyncstreams._state.values import StoredValues

TO_DEPENDANTS: Final = 0
TO_PAIRING: Final = 1


def _reference_codec(context: OperatorContext, key: Any, dependants: str) -> Codec:
    """Both tables write the right one's keys with this, so they meet however its producer has spelled them."""
    return key_codec(key, names.repartition(context.settings.group, dependants), context.node.name, canonical=True)


class Referring(Stateful):
    """Stores each left row's reference and ticket, so a row leaves the one that it took, whatever a deploy changes."""

    def __init__(
        self,
        context: OperatorContext,
        of: TableSpec,
        on: Callable[[Any], Any],
        key: Any,
        dependants: str,
        keeps_unmatched: bool,
    ) -> None:
        super().__init__(context)
        self._given = StoredValues(of.codec(context))
        self._on = on
        self._keys = _reference_codec(context, key, dependants)
        self._keeps_unmatched = keeps_unmatched
        self._pairing: Operator | None = None
        self._fitting: Any = None  # A plain type whose values have been found to be keys as they are.
        self._leaving_tag = self.tag + b"-"
        self._asking_tag = self.tag + b"+"

    def connect(self, ports: list[Operator | None]) -> None:
        self.next = ports[TO_DEPENDANTS]
        self._pairing = ports[TO_PAIRING]

    def update(self, job: Job, item: Item, state: KeyState) -> Operator | None:
        change: Change = item.value
        if len(state.key) > MAX_KEY_BYTES:
            raise ValueError(f"The key takes {len(state.key):,} bytes, and a join by on= allows {MAX_KEY_BYTES:,}.")
        row = state.get(self.prefix)
        old, ticket = (None, None) if row is None else unpack_pair(row[0])
        new = None if change.new is None else self._reference_in(change.new)
        if new != old:
            ticket = None if new is None else job.id(item.path + new)[:TICKET_BYTES]
            write(job, state, self.store, self.prefix, None if new is None else (pack_pair(new, ticket), NO_CLOCK, 0))
            if old is not None:
                self._send(job, item, old, pack_pair(state.key, None), self._leaving_tag)
            if new is not None:
                self._send(job, item, new, pack_pair(state.key, ticket), self._asking_tag)
        elif new is None and not self._keeps_unmatched:
            return None
        value = change.new if new is not None or self._keeps_unmatched else None
        item.value = pack_side(True, ticket or NO_TICKET, value, item.timestamp)
        item.path += self.tag
        return self._pairing

    def _send(self, job: Job, item: Item, reference: bytes, message: bytes, tag: bytes) -> None:
        job.fork(self.next, Item(message, reference, self._keys, item.timestamp, item.headers, item.path + tag))

    def _reference_in(self, data: bytes) -> bytes | None:
        reference = self._on(self._given.decode(data))
        if reference is None:
            return None
        return self._keys.encode(reference if type(reference) is self._fitting else self._as_key(reference))

    def _as_key(self, reference: Any) -> Any:
        """Encoders take more than their type, such as text for a UUID, and those bytes would match nothing."""
        try:
            key = self._keys.decode(self._keys.encode(reference))
        except Exception as error:
            raise TypeError(
                f"on= has returned a value of type {type(reference).__name__}, and the other table's keys are "
                f"{self._keys.name}. Return one of those, or give that table the right key=."
            ) from error
        if type(key) is type(reference) and isinstance(key, str | int | bytes | UUID):
            self._fitting = type(key)
        return key


class Referred(Operator):
    """Sends each change of the right table to where its dependants are listed."""

    def __init__(self, context: OperatorContext, dependants: str) -> None:
        super().__init__(*context.identity)
        node = context.node
        self._given = codec_for(node.key_type, node.key_topic, is_key=True)
        self._keys = _reference_codec(context, node.key_type, dependants)
        self._tag = context.tag

    def apply(self, job: Job, item: Item) -> Operator | None:
        change: Change = item.value
        item.key = self._keys.encode(self._given.load(item.key))
        item.key_codec = self._keys
        item.value = pack_pair(None, change.new)
        item.path += self._tag
        return self.next


class Pairing(TableStep):
    """Keeps each row's two sides, and makes its pair once both have the same ticket.

    The sides stay stored even if a later step gives the record up, since its successors build on them. Its dead letter
    then only brings the pair up to date, so it can be replayed at any time.
    """

    def __init__(self, context: OperatorContext, spec: TableSpec, sides: str, keeps_unmatched: bool) -> None:
        super().__init__(context, spec)
        self._sides = context.stores[sides]
        self._left = self._sides.slot(LEFT)
        self._right = self._sides.slot(RIGHT)
        self._keeps_unmatched = keeps_unmatched

    def update(self, job: Job, item: Item, state: KeyState) -> Operator | None:
        job.unskippable = True
        if job.letter is None and not self._keep(job, state, item.value):
            return None
        row = state.get(self._left)
        if row is None:
            return self.put(job, item, state, None, None)
        _, ticket, left, timestamp = unpack_side(row[0])
        right: bytes | None = None
        if ticket != NO_TICKET:
            answer = state.get(self._right)
            if answer is None:
                return None
            _, answered, right, _ = unpack_side(answer[0])
            if answered != ticket:
                return None
        pair = pack_pair(left, right) if right is not None or self._keeps_unmatched else None
        if pair == self.rows.latest(state):
            return None
        item.timestamp = max(item.timestamp, timestamp)
        return self.put_encoded(job, item, state, pair)

    def _keep(self, job: Job, state: KeyState, side: bytes) -> bool:
        """Stores a side for good. False for a stale answer."""
        is_left, ticket, value, _ = unpack_side(side)
        if is_left:
            write_or_stop(job, state, self._sides, self._left, None if value is None else side)
            if ticket == NO_TICKET:
                write_or_stop(job, state, self._sides, self._right, None)
        elif self._is_current(state, ticket):
            write_or_stop(job, state, self._sides, self._right, side)
        else:
            return False
        job.task.settle(job)
        return True

    def _is_current(self, state: KeyState, ticket: bytes) -> bool:
        row = state.get(self._left)
        return row is not None and unpack_side(row[0])[1] == ticket

"""How `upsert` tells an older change of a row from a newer one.

Offsets alone cannot: they start over when a topic is made again, timers have none, and the children of a record share
one. Timestamps alone cannot, since they need not rise. Ids nearly can. Whatever a frozen worker still holds, its
successor applies before anything newer of that key, so an item whose id is stored is not new.

That leaves the older item that nobody has applied: a replayed dead letter, or one that the successor gave up. For those
each row's last position is kept too, also after a delete.

A stage with several inputs may take them in another order after a crash, and then an item that was applied brings a
newer row than it did. So a run that made a row's last change may go on changing it: its own items come in key order.
"""

from typing import NamedTuple

from asyncstreams import Reject
from asyncstreams.postgres._step import Known

_REPARTITION = ".repartition"


class Position(NamedTuple):
    id: str
    writer: str
    topic: str
    partition: int
    offset: int
    timestamp_ms: int


def replaces(item: Position, last: Position | None, known: Known | None) -> bool:
    """Whether `item` may change a row that `last` wrote. `known` is None if its id is new."""
    if last is None or item.id == last.id:  # Writing the last again does no harm, and lets a reset refill the table.
        return True
    same_log = _is_same_log(item, last)
    if known is Known.COPY:
        return False
    if known is Known.APPLIED:
        same_input = (item.topic, item.offset < 0) == (last.topic, last.offset < 0)  # Timers count as an input.
        return same_log and item.offset > last.offset if same_input else item.writer == last.writer
    # A lower offset with a later timestamp is what a topic that was made again brings.
    return not (same_log and item.offset < last.offset and item.timestamp_ms <= last.timestamp_ms)


def replay_replaces(item: Position, last: Position | None, known: Known | None, after_state: bool | None) -> bool:
    """The same for an item of a replayed dead letter. Raises `Reject` if nothing tells which is newer.

    `after_state` says whether the value was worked out from state, and so takes in all that came before the replay.
    It is None where that is not known.
    """
    if last is None or item.id == last.id or after_state:
        return True
    is_newer = _is_newer(item, last) if known in (None, Known.CLASH) else False
    if is_newer is None or (not is_newer and after_state is None):
        raise Reject(
            f"upsert cannot tell whether this replayed letter is newer than its row, which offset {last.offset} of "
            f"{last.topic}[{last.partition}] changed with the timestamp {last.timestamp_ms}. The row is left as it is. "
            "To change it, send the value as a new record."
        )
    return is_newer


def furthest(item: Position, last: Position | None) -> Position:
    """The row's position once a replayed item has changed it. It must not go back, or older changes would pass."""
    if last is not None and _is_same_log(item, last) and item.offset < last.offset:
        return last._replace(id=item.id, writer=item.writer)
    return item


def _is_newer(item: Position, last: Position) -> bool | None:
    """A letter from before a `key_by` gets a new offset behind it, so a higher one says nothing there."""
    by_time = None if item.timestamp_ms == last.timestamp_ms else item.timestamp_ms > last.timestamp_ms
    if not _is_same_log(item, last):
        return by_time
    if item.offset == last.offset:  # Children of one record, in their order.
        return True
    by_offset = item.offset > last.offset
    if by_offset and item.topic.endswith(_REPARTITION):
        return by_time
    # Where they disagree, timestamps run backwards or the topic was made again.
    return by_offset if by_time in (None, by_offset) else None


def _is_same_log(item: Position, last: Position) -> bool:
    return (item.topic, item.partition) == (last.topic, last.partition) and min(item.offset, last.offset) >= 0

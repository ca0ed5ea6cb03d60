"""Joins of tables and regroupings: random changes, and the deliberate differences that docs/kafka-streams.md lists.

Each engine gives a list of `Change`. A difference is a function that erases it from such a list.
"""

from random import Random
from typing import NamedTuple

from asyncstreams import Topology
from asyncstreams.testing import Harness
from tests.event_time.model import Event
from tests.kafka_streams.cases import Case

JOINS = {"tables": "join", "left-tables": "left_join", "outer-tables": "outer_join"}
FOREIGN_JOINS = {"foreign": "join", "left-foreign": "left_join"}
KINDS = (*JOINS, *FOREIGN_JOINS, "regroup")
ORDERS = ("in order", "out of order")
_START = 1_700_000_000_000


class Change(NamedTuple):
    record: int  # Which record of the input has caused it, from 1.
    key: str
    timestamp: int | None
    value: tuple | None


def reference(value):
    """A row's foreign key, or its group."""
    return str(value % 4) if value % 5 else None


def random_case(kind, order, seed):
    random = Random(f"{kind} {order} {seed}")
    topics = ["left"] if kind == "regroup" else ["left", "right"]
    events = []
    for serial in range(random.randint(5, 50)):
        time = _START + serial + (0 if order == "in order" else random.randrange(30))
        value = None if random.random() < 0.2 else random.randint(1, 12)
        events.append(Event(random.choice(topics), str(random.randrange(4)), time, value))
    return Case(kind, order, seed, 0, 0, 0, events)


def parse(results):
    changes = []
    for record, key, timestamp, *fields in results:
        value = None if fields == ["null"] else tuple(None if field == "null" else int(field) for field in fields)
        changes.append(Change(int(record), key, int(timestamp), value))
    return _by_record_and_key(changes)


def _by_record_and_key(changes):
    return sorted(changes, key=lambda change: (change.record, change.key))


async def run_asyncstreams(case):
    topology = Topology("comparison")
    _build(topology, case.kind).changes().sink("out")
    changes = []
    async with Harness(topology) as harness:
        for number, event in enumerate(case.events, 1):
            await harness.send(event.topic, event.value, event.key, timestamp=event.time)
            for each in harness.read("out")[len(changes) :]:
                value = (each.value,) if isinstance(each.value, int) else each.value and tuple(each.value)
                changes.append(Change(number, each.key, each.timestamp_ms, value))
    return _by_record_and_key(changes)


def _build(topology, kind):
    left = topology.table("left", value=int)
    if kind == "regroup":
        return left.group_by(reference, name="groups", key=str).aggregate(int, int.__add__, int.__sub__, name="sums")
    right = topology.table("right", value=int)
    if kind in JOINS:
        return getattr(left, JOINS[kind])(right, name="pairs")
    return getattr(left, FOREIGN_JOINS[kind])(right, on=reference, name="pairs")


def _without_repeats(changes, is_erased):
    rows, kept = {}, []
    for change in changes:
        if change.value != rows.get(change.key) or not is_erased(change.value):
            kept.append(change)
        rows[change.key] = change.value
    return kept


def emptied_groups_stay(case, changes):
    """Values are above 0, so only an empty group has that sum."""
    return [change._replace(value=None) if change.value == (0,) else change for change in changes]


def needless_deletions(case, changes):
    return _without_repeats(changes, lambda value: value is None)


def absent_rows_deleted(case, changes):
    """Erases the pairs that follow a tombstone for a key that its table does not have."""
    rows, idle = {}, set()
    for number, event in enumerate(case.events, 1):
        if event.value is None and rows.get((event.topic, event.key)) is None:
            idle.add(number)
        rows[event.topic, event.key] = event.value
    return [change for change in changes if change.value is None or change.record not in idle]


def unchanged_pairs(case, changes):
    return _without_repeats(changes, lambda value: value is not None)


def later_timestamps(case, changes):
    return [change._replace(timestamp=None) for change in changes]


def differences(case, ours, theirs):
    """The names of those that it takes to get from their changes to ours, or None if they cannot."""
    allowed = [emptied_groups_stay] if case.kind == "regroup" else [needless_deletions]
    allowed += [absent_rows_deleted] if case.kind in JOINS else []
    allowed += [unchanged_pairs] if case.kind in FOREIGN_JOINS else []
    allowed += [] if case.order == "in order" else [later_timestamps]

    def agree(chosen):
        erased = theirs
        for difference in chosen:
            erased = difference(case, erased)
        return erased == (later_timestamps(case, ours) if later_timestamps in chosen else ours)

    if not agree(allowed):
        return None
    return [one.__name__ for one in allowed if not agree([other for other in allowed if other is not one])]

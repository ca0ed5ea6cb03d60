"""Joins against the model, whatever the order of completion and whenever the worker crashes."""

from collections import Counter
from itertools import product

import pytest

from tests.event_time import model
from tests.event_time.trial import Trial, assert_serial, join, results, seeds, stored_rows

KINDS = ("inner", "left", "outer")


def pairs(harness):
    return results(harness, "out", list, lambda record: (record.timestamp_ms, *record.value))


def counted(found):
    return {key: Counter(each) for key, each in found.items()}


def gathered_key(value):
    return f"k{value % 3}"


def gathered(events):
    return [event._replace(key=gathered_key(event.value)) for event in events]


@seeds(5)
@pytest.mark.parametrize("kind", KINDS)
async def test_two_streams_with_late_records(kind, seed):
    trial = Trial(kind, seed)
    within, grace = trial.random.randint(0, 8), trial.random.choice([0, 5])
    events = trial.events(["left", "right"], disorder=30)
    trial.slowed(join(kind, trial.source("left"), trial.source("right"), within, grace)).sink("out")
    harness = await trial.run(events)

    sides = zip(trial.split(events, "left"), trial.split(events, "right"), strict=True)
    keys = model.by_key(event for both in sides for event in model.stamped(model.merged(*both)))
    expected = {key: model.stream_join(kind, each, within, grace) for key, each in keys.items()}
    assert_serial(counted(expected), counted(pairs(harness)))
    assert stored_rows(harness) == 0


async def join_behind_key_by(trial, kind, hops, within, grace, disorder):
    """Returns each key's events, stamped by their own source partitions, and its results."""
    events = trial.events(["left", "right"], disorder)
    sides = dict(zip(("left", "right"), hops, strict=True))
    left, right = (trial.rekeyed(trial.source(side), side, gathered_key, times) for side, times in sides.items())
    join(kind, left, right, within, grace).sink("out")
    harness = await trial.run(events)
    assert stored_rows(harness) == 0
    stamped = [(gathered if times else list)(trial.stamped(events, side)) for side, times in sides.items()]
    return model.by_key(stamped[0] + stamped[1]), pairs(harness)


@seeds(2)
@pytest.mark.parametrize("hops", [(1, 0), (0, 2), (1, 1), (2, 1)], ids=str)
@pytest.mark.parametrize("kind", KINDS)
async def test_two_streams_behind_key_by(kind, hops, seed):
    trial = Trial(kind, hops, seed)
    within, grace = trial.random.randint(0, 8), trial.random.choice([0, 5])
    keys, actual = await join_behind_key_by(trial, kind, hops, within, grace, disorder=grace)
    in_time = {key: [event._replace(stamp=0) for event in each] for key, each in keys.items()}
    expected = {key: model.stream_join(kind, each, within, grace) for key, each in in_time.items()}
    assert_serial(counted(expected), counted(actual))


@seeds(2)
@pytest.mark.parametrize("hops", [(1, 0), (2, 1)], ids=str)
async def test_late_records_behind_key_by_cost_no_other_record_its_match(hops, seed):
    """Which rows a late record still meets depends on the interleaving, so here the model gives bounds."""
    trial = Trial("late", hops, seed)
    within, grace = trial.random.randint(0, 8), trial.random.choice([0, 5])
    keys, actual = await join_behind_key_by(trial, "outer", hops, within, grace, disorder=30)
    for key, events in keys.items():
        near = [(a, b) for a, b in product(events, events) if a.topic < b.topic and abs(a.time - b.time) <= within]
        sure = [(a, b) for a, b in near if max(a.stamp, b.stamp) <= min(a.time, b.time) + 2 * within + grace]
        possible = {model.pair(*each) for each in near} | set(map(model.pair, events))
        assert {model.pair(*each) for each in sure} <= set(actual[key]) <= possible
        assert len(set(actual[key])) == len(actual[key])
        assert {event.value for event in events} <= {value for _, *values in actual[key] for value in values}


@seeds(2)
async def test_one_stream_joined_to_itself_through_two_topics(seed):
    trial = Trial("self", seed)
    within, events = trial.random.randint(0, 8), trial.events(["left"], disorder=0)
    source = trial.source("left")
    left = trial.rekeyed(source, "a", gathered_key, 1)
    right = trial.rekeyed(source, "b", lambda value: gathered_key(value + 1), 1)
    join("outer", left, right, within, 0).sink("out")
    harness = await trial.run(events)

    both = gathered(events) + [each._replace(topic="right", key=gathered_key(each.value + 1)) for each in events]
    expected = {key: model.stream_join("outer", each, within, 0) for key, each in model.by_key(both).items()}
    assert_serial(counted(expected), counted(pairs(harness)))


def with_tombstones(trial, events):
    deletes = lambda event: event.topic == "right" and trial.random.random() < 0.2  # noqa: E731
    return [event._replace(value=None) if deletes(event) else event for event in events]


@seeds(3)
@pytest.mark.parametrize("repartitions", [0, 1, 2])
@pytest.mark.parametrize("keep", [False, True], ids=["inner", "left"])
async def test_a_backfill_sees_a_table_as_it_was_at_each_stamp(keep, repartitions, seed):
    trial = Trial("table", keep, repartitions, seed)
    events = with_tombstones(trial, trial.events(["left", "right"], disorder=30))
    stream = trial.rekeyed(trial.source("left"), "by", gathered_key, repartitions)
    (stream.left_join if keep else stream.join)(trial.topology.table("right", value=int)).sink("out")
    harness = await trial.run(events)

    records = (gathered if repartitions else list)(trial.stamped(events, "left"))
    keys = model.by_key(sorted(trial.stamped(events, "right") + records, key=lambda event: event.stamp))
    expected = {key: model.table_join(each, keep_unmatched=keep) for key, each in keys.items()}
    assert_serial(counted(expected), counted(pairs(harness)))


@seeds(2)
@pytest.mark.parametrize("repartitions", [0, 1, 2])
@pytest.mark.parametrize("keep", [False, True], ids=["inner", "left"])
async def test_a_global_table_is_looked_up_by_any_key(keep, repartitions, seed):
    trial = Trial("global", keep, repartitions, seed)
    events = with_tombstones(trial, trial.events(["left", "right"], disorder=30))
    stream = trial.rekeyed(trial.source("left"), "by", lambda at: events[at].key, repartitions)
    table = trial.topology.global_table("right", value=int)
    (stream.left_join if keep else stream.join)(table, on=gathered_key).sink("out")
    updates, records = ([event for event in events if event.topic == topic] for topic in ("right", "left"))
    harness = await trial.run(records, earlier=updates)

    keys = model.by_key(updates + gathered(records))
    expected = {row for each in keys.values() for row in model.table_join(each, keep_unmatched=keep)}
    assert {row for each in pairs(harness).values() for row in each} == expected  # No state, so a row may repeat.

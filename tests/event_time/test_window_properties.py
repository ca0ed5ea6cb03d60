"""Windows against the model, whatever the order of completion and whenever the worker crashes."""

import pytest

from asyncstreams import Context, Record, Timer, Windowed
from asyncstreams._api.durations import epoch_ms
from tests.event_time import model
from tests.event_time.model import Event
from tests.event_time.trial import (
    WINDOW_KINDS,
    Trial,
    as_window,
    assert_serial,
    collect,
    join,
    random_shape,
    results,
    seeds,
    stored_rows,
)

Totals = Windowed[list[int]]


def finals(harness):
    """In no order, and with each total sorted, for where keys interleave."""
    found = results(harness, "final", Totals, lambda record: as_window(record.value))
    return {key: unordered(windows) for key, windows in found.items()}


def unordered(windows):
    return sorted((start, end, sorted(total)) for start, end, total in windows)


def expected_finals(kind, events, shape):
    return {key: unordered(model.windows(kind, each, *shape).final) for key, each in model.by_key(events).items()}


def sink_windows(stream, kind, shape):
    windows, totals = collect(stream, kind, *shape)
    totals.changes().sink("changes")
    totals.final().sink("final")
    windows.late().sink("late")


@seeds(3)
@pytest.mark.parametrize("repartitions", [0, 1, 2])
@pytest.mark.parametrize("kind", WINDOW_KINDS)
async def test_changes_finals_and_late_records_are_those_of_a_serial_run(kind, repartitions, seed):
    trial = Trial(kind, repartitions, seed)
    shape, events = random_shape(trial.random, kind), trial.events(["left"], disorder=30)
    sink_windows(trial.rekeyed(trial.source("left"), "by", lambda at: events[at].key + "x", repartitions), kind, shape)
    harness = await trial.run(events)

    keys = model.by_key(trial.stamped(events, "left"))
    expected = {key + "x" * bool(repartitions): model.windows(kind, each, *shape) for key, each in keys.items()}
    for topic in ("changes", "final"):
        actual = results(harness, topic, Totals, lambda record: as_window(record.value))
        assert_serial({key: getattr(each, topic) for key, each in expected.items()}, actual)
    late = results(harness, "late", int, lambda record: record.value)
    assert_serial({key: each.late for key, each in expected.items()}, late)
    assert stored_rows(harness) == 0


@seeds(2)
@pytest.mark.parametrize("repartitions", [1, 2])
@pytest.mark.parametrize("kind", WINDOW_KINDS)
async def test_a_key_that_is_gathered_from_all_partitions(kind, repartitions, seed):
    trial = Trial("gathered", kind, repartitions, seed)
    shape = random_shape(trial.random, kind)
    # Whether a record past its grace finds a sliding window or a session depends on which others came before it.
    events = trial.events(["left"], disorder=30 if kind in ("tumbling", "hopping") else shape[2])
    sink_windows(trial.rekeyed(trial.source("left"), "by", lambda value: f"g{value % 3}", repartitions), kind, shape)
    harness = await trial.run(events)

    gathered = [event._replace(key=f"g{event.value % 3}") for event in trial.stamped(events, "left")]
    assert_serial(expected_finals(kind, gathered, shape), finals(harness))
    late = [value for each in model.by_key(gathered).values() for value in model.windows(kind, each, *shape).late]
    assert sorted(record.value for record in harness.read("late", int)) == sorted(late)
    assert stored_rows(harness) == 0


async def assert_none_is_late_for_a_second_window(trial, stream, events, derived):
    """`stream` gives the `derived` events as time passes, and they all count in the windows that follow it."""
    kind, repartitions = trial.random.choice(WINDOW_KINDS), trial.random.choice([0, 0, 1, 2])
    shape = random_shape(trial.random, kind)
    sink_windows(trial.rekeyed(trial.slowed(stream), "again", lambda _: "all", repartitions), kind, shape)
    harness = await trial.run(events)

    derived = [event._replace(key="all") for event in derived] if repartitions else derived
    assert_serial(expected_finals(kind, derived, shape), finals(harness))
    assert harness.read("late") == []
    assert stored_rows(harness) == 0


@seeds(3)
@pytest.mark.parametrize("kind", WINDOW_KINDS)
async def test_a_window_of_final_windows(kind, seed):
    def size_of(window: Totals) -> int:
        return len(window.value)

    trial = Trial("chained", kind, seed)
    shape, events = random_shape(trial.random, kind), trial.events(["left"], disorder=30)
    _, first = collect(trial.source("left"), kind, *shape, name="first")
    derived = [
        Event("", key, end if kind in ("sliding", "session") else end - 1, len(total))
        for key, each in model.by_key(trial.stamped(events, "left")).items()
        for _, end, total in model.windows(kind, each, *shape).final
    ]
    await assert_none_is_late_for_a_second_window(trial, first.final().map(size_of), events, derived)


@seeds(8)
async def test_a_window_after_an_outer_join(seed):
    def number(pair) -> int:
        return sum(100**side * (value + 1) for side, value in enumerate(pair) if value is not None)

    trial = Trial("joined", seed)
    within, grace = trial.random.randint(0, 8), trial.random.randint(0, 8)
    events = trial.events(["left", "right"], disorder=grace)
    pairs = join("outer", trial.source("left"), trial.source("right"), within, grace)
    derived = [
        Event("", key, time, number(values))
        for key, each in model.by_key(events).items()
        for time, *values in model.stream_join("outer", each, within, grace)
    ]
    await assert_none_is_late_for_a_second_window(trial, pairs.map(number), events, derived)


@seeds(8)
async def test_a_window_after_timers(seed):
    def set_timer(record: Record[str, int], ctx: Context[int]):
        ctx.schedule(f"{record.value % 3}", after=delay / 1000)

    def ring(timer: Timer[str], ctx: Context[int]):
        ctx.emit(epoch_ms(timer.due))

    trial = Trial("timers", seed)
    delay, events = trial.random.randint(0, 20), trial.events(["left"], disorder=0)
    derived = []
    for at, event in enumerate(events):
        replacing = (each for each in events[at + 1 :] if (each.key, each.value % 3) == (event.key, event.value % 3))
        if all(each.time >= event.time + delay for each in replacing):
            derived.append(Event("", event.key, event.time + delay, event.time + delay))
    rung = trial.source("left").process(set_timer, on_timer=ring, name="ring")
    await assert_none_is_late_for_a_second_window(trial, rung, events, derived)

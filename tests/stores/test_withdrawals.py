import pytest

from asyncstreams import Session, Topology, Tumbling, UsageError, Windowed
from asyncstreams._api.durations import epoch_ms
from asyncstreams.testing import Harness
from tests.event_time import model
from tests.event_time.sending import send, windows
from tests.event_time.trial import Trial, as_window, assert_serial, collect, random_shape, results, seeds


async def test_sessions_that_grow_or_merge_are_withdrawn_first():
    topology = Topology("app")
    sessions = topology.source("in", value=int).window(Session(10, grace=100)).count(name="visits")
    sessions.changes(withdraw=True).sink("out")
    sessions.changes().merge(sessions.changes(withdraw=True)).records().map(lambda record: record.id).sink("ids")
    async with Harness(topology, start=10**6) as harness:
        await send(harness, "in", ("a", 1), ("a", 20), ("a", 10), ("a", 5), ("a", 25))
        await harness.end()
        assert [window[1:] for window in windows(harness, "out")] == [
            *((1, 1, 1), (20, 20, 1)),
            *((1, 1, None), (20, 20, None), (1, 20, 3)),
            (1, 20, 4),
            *((1, 20, None), (1, 25, 5)),
        ]
        assert len({record.value for record in harness.read("ids", str)}) == 13


@seeds(6)
@pytest.mark.parametrize("repartitions", [0, 1])
async def test_a_copy_that_follows_the_changes_ends_with_the_final_sessions(repartitions, seed):
    def spoil(window):
        window.value.clear()

    trial = Trial("withdrawn", repartitions, seed)
    shape, events = random_shape(trial.random, "session"), trial.events(["left"], disorder=30)
    stream = trial.rekeyed(trial.source("left"), "by", lambda at: events[at].key, repartitions)
    _, totals = collect(stream, "session", *shape)
    totals.changes().for_each(spoil)
    trial.slowed(totals.changes(withdraw=True)).sink("out")
    harness = await trial.run(events)

    copies = {}
    for key, changes in results(harness, "out", Windowed[list[int] | None], lambda record: record.value).items():
        copy = {}
        for window in changes:
            bounds = epoch_ms(window.end), epoch_ms(window.start)
            if window.value is None:
                del copy[bounds]
            else:
                copy[bounds] = as_window(window)
        copies[key] = [copy[bounds] for bounds in sorted(copy)]
    keys = model.by_key(trial.stamped(events, "left"))
    assert_serial({key: model.windows("session", each, *shape).final for key, each in keys.items()}, copies)


async def test_a_withdrawal_passes_through_a_repartition():
    topology = Topology("app")
    sessions = topology.source("in", value=int).window(Session(10)).count(name="visits")
    changes = sessions.changes(withdraw=True).key_by(lambda _: "all", name="all", key=str)
    total = changes.aggregate(int, lambda count, window: count + (1 if window.value else -1), name="open", value=int)
    async with Harness(topology, start=10**6) as harness:
        await send(harness, "in", ("a", 1), ("a", 2), ("b", 3))
        assert await harness.get(total, "all") == 2


def test_other_windows_are_never_withdrawn():
    totals = Topology("app").source("in").window(Tumbling(10)).count(name="n")
    with pytest.raises(UsageError, match="withdraw= is for sessions"):
        totals.changes(withdraw=True)

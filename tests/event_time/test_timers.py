"""Timers on both clocks, and stores that expire."""

import asyncio
from datetime import timedelta

import pytest

from asyncstreams import RecordError, Retry, Store, Topology
from asyncstreams._state import timer_index
from asyncstreams.testing import Harness
from tests.event_time.sending import send, values
from tests.event_time.trial import stored_rows

both_clocks = pytest.mark.parametrize("clock", ["event", "wall"])


def report(timer, ctx):
    ctx.emit([timer.key, timer.name, timer.due.timestamp()])


def commanded(clock, on_timer=report, settings=None, **options):
    """A value of {name: seconds} sets timers for those times, and None in place of the seconds cancels one."""

    def obey(record, ctx):
        for name, seconds in record.value.items():
            ctx.cancel(name) if seconds is None else ctx.schedule(name, at=seconds * 1000, clock=clock)

    topology = Topology("t", **settings or {})
    topology.source("in").process(obey, on_timer=on_timer, name="timers", **options).sink("out")
    return Harness(topology, start=0)


async def reach(harness, clock, seconds):
    if clock == "wall":
        await harness.advance(seconds - harness.now.timestamp())
    else:
        await send(harness, "in", ("other", seconds, {}))


@both_clocks
async def test_timers_fire_once_in_order_when_they_fall_due(clock):
    async with commanded(clock) as harness:
        await send(harness, "in", ("a", 0, {"second": 20, "first": 10, "third": 30}))
        await reach(harness, clock, 9.999)
        assert values(harness, "out") == []
        await reach(harness, clock, 20)
        assert values(harness, "out") == [["a", "first", 10], ["a", "second", 20]]
        await reach(harness, clock, 100)
        assert [(each.key, each.timestamp_ms) for each in harness.read("out")] == [("a", n * 10_000) for n in (1, 2, 3)]
        assert stored_rows(harness) == 0


@both_clocks
async def test_a_name_is_replaced_or_cancelled_for_its_own_key_alone(clock):
    async with commanded(clock) as harness:
        await send(harness, "in", *((key, 0, {"t": 20}) for key in ("later", "sooner", "cancelled", "kept")))
        await send(harness, "in", ("later", 0, {"t": 30}), ("sooner", 0, {"t": 10}))
        await send(harness, "in", ("cancelled", 0, {"t": None, "never set": None}))
        await reach(harness, clock, 100)
        assert sorted(values(harness, "out")) == [["kept", "t", 20], ["later", "t", 30], ["sooner", "t", 10]]
        assert stored_rows(harness) == 0


@both_clocks
async def test_a_timer_fires_whose_key_cancelled_an_earlier_one_among_more_than_memory_lists(clock, monkeypatch):
    monkeypatch.setattr(timer_index, "PAGE", 2)
    dues = {f"k{seconds}": seconds for seconds in range(10, 200, 10)}
    async with commanded(clock) as harness:
        await send(harness, "in", *((key, 0, {"t": seconds}) for key, seconds in dues.items()))
        for seconds in range(10, 190, 10):
            await send(harness, "in", (f"c{seconds}", 0, {"t": seconds + 1}), (f"c{seconds}", 0, {"t": None}))
        for seconds in range(10, 190, 10):
            await reach(harness, clock, seconds)
            await send(harness, "in", (f"c{seconds}", seconds, {"t": seconds + 2}))
            dues[f"c{seconds}"] = seconds + 2
        await reach(harness, clock, 1000)
        assert sorted(values(harness, "out")) == sorted([key, "t", seconds] for key, seconds in dues.items())


@both_clocks
async def test_a_timer_in_the_past_fires_at_once(clock):
    async with commanded(clock) as harness:
        await reach(harness, clock, 100)
        await send(harness, "in", ("a", 100, {"t": 5}))
        assert values(harness, "out") == [["a", "t", 5]]


@both_clocks
async def test_a_timer_can_renew_itself(clock):
    def renew(timer, ctx):
        ctx.emit(timer.due.timestamp())
        ctx.schedule(timer.name, after=1, clock=clock)

    async with commanded(clock, renew) as harness:
        await send(harness, "in", ("a", 0, {"t": 1}))
        await reach(harness, clock, 200)
        assert values(harness, "out") == list(range(1, 201))


@both_clocks
@pytest.mark.parametrize("crash", [False, True])
async def test_timers_outlive_the_worker(clock, crash):
    async with commanded(clock, settings={"cache_bytes": 1}) as harness:
        await send(harness, "in", *((f"k{n}", 0, {"t": n}) for n in range(1, 41)), wait=False)
        for seconds in (10, 20, 40):
            await reach(harness, clock, seconds)
            await harness.restart(crash=crash)
            assert sorted(due for *_, due in values(harness, "out")) == list(range(1, seconds + 1))


async def test_a_name_can_move_to_the_other_clock():
    def obey(record, ctx):
        ctx.schedule("t", after=10, clock=record.value)

    topology = Topology("t")
    topology.source("in").process(obey, on_timer=report, name="timers").sink("out")
    async with Harness(topology, start=1_000_000) as harness:
        await send(harness, "in", ("a", 0, "event"), ("a", 0, "wall"), ("b", 0, "wall"), ("b", 0, "event"))
        await harness.advance(20)
        await send(harness, "in", ("c", 50, "event"))
        assert values(harness, "out") == [["a", "t", 1010], ["b", "t", 10]]


async def test_a_due_timer_fires_before_the_record_that_would_cancel_it():
    async with commanded("event") as harness:
        await send(harness, "in", ("a", 0, {"t": 10}), ("a", 10, {"t": None}), wait=False)
        await harness.advance()
        assert values(harness, "out") == [["a", "t", 10]]


@both_clocks
async def test_a_timer_gets_the_timeout_and_retries_of_its_step(clock):
    attempts = []

    async def flaky(timer, ctx):
        attempts.append((ctx.attempt, ctx.id))
        ctx.emit(ctx.attempt)
        await asyncio.sleep(3600 if ctx.attempt == 1 else 0)
        if ctx.attempt == 2:
            raise OSError("down")

    async with commanded(clock, flaky, timeout=1, retry=Retry(3)) as harness:
        await send(harness, "in", ("a", 0, {"t": 10}))
        await reach(harness, clock, 10)
        await harness.advance(5)
        assert values(harness, "out") == [3]
        assert attempts == [(attempt, attempts[0][1]) for attempt in (1, 2, 3)]


async def failing(timer, ctx):
    report(timer, ctx)
    if timer.name == "bad":
        ctx.schedule("again", after=1)
        raise OSError("down")


@both_clocks
@pytest.mark.parametrize("settings", [{}, {"dead_letter": "dead"}])
async def test_a_timer_that_fails_stops_the_app_and_is_not_lost(clock, settings):
    async with commanded(clock, failing, settings) as harness:
        await send(harness, "in", ("a", 0, {"bad": 10}))
        with pytest.raises(RecordError, match=r"timers.*a timer.*'a'.*down"):
            await reach(harness, clock, 10)
        with pytest.raises(RecordError, match="down"):
            await harness.restart()
        assert values(harness, "out") == []


@both_clocks
async def test_a_timer_that_is_skipped_leaves_nothing(clock):
    async with commanded(clock, failing, on_error="skip") as harness:
        await send(harness, "in", ("a", 0, {"bad": 10, "good": 20}))
        await reach(harness, clock, 100)
        assert (values(harness, "out"), stored_rows(harness)) == ([["a", "good", 20]], 0)


@both_clocks
async def test_a_stuck_key_withholds_only_its_own_timers(clock):
    freed = asyncio.Event()

    async def sticky(timer, ctx):
        if timer.name == "sticks":
            await freed.wait()
        report(timer, ctx)

    async with commanded(clock, sticky) as harness:
        await send(harness, "in", ("a", 0, {"sticks": 5, "t": 10}), ("b", 0, {"t": 20}))
        await reach(harness, clock, 30)
        assert values(harness, "out") == [["b", "t", 20]]
        freed.set()
        await harness.advance()
        assert values(harness, "out")[1:] == [["a", "sticks", 5], ["a", "t", 10]]


@both_clocks
async def test_each_firing_has_its_own_id_and_keeps_it_over_a_crash(clock):
    seen = []

    async def call_out(timer, ctx):
        seen.append(ctx.id)
        await asyncio.sleep(5)

    async with commanded(clock, call_out) as harness:
        await send(harness, "in", ("a", 0, {"t": 1, "u": 1}), ("b", 0, {"t": 1}))
        await reach(harness, clock, 1)
        await harness.restart(crash=True)
        assert sorted(seen[:2]) == sorted(seen[2:])
        await harness.advance(20)
        await send(harness, "in", ("a", 1, {"t": 1}))
        assert (len(seen), len(set(seen))) == (6, 4)


async def test_a_wall_timer_keeps_its_id_when_its_record_is_run_again_later():
    async def fired(start):
        ids, topology = [], Topology("t")
        topology.source("in").process(
            lambda _, ctx: ctx.schedule("t", after=1, clock="wall"),
            on_timer=lambda _, ctx: ids.append(ctx.id),
            name="t",
        )
        async with Harness(topology, start=start) as harness:
            await send(harness, "in", ("a", 0))
            await harness.advance(1)
        return ids

    assert await fired(start=0) == await fired(start=60_000) != []


@pytest.mark.parametrize(
    ("key", "misuse", "message"),
    [
        ("a", lambda ctx: ctx.schedule("t"), "either after= or at="),
        ("a", lambda ctx: ctx.schedule("t", after=1, at=5), "either after= or at="),
        ("a", lambda ctx: ctx.schedule("t", after=1, clock="sun"), "clock='event' or clock='wall'"),
        ("a", lambda ctx: ctx.schedule("t", after=-1), "0 or more"),
        ("a", lambda ctx: ctx.schedule(5, after=1), "name is text"),
        (None, lambda ctx: ctx.schedule("t", after=1), "null key"),
    ],
)
async def test_a_timer_that_cannot_be_set_fails_its_record(key, misuse, message):
    topology = Topology("t")
    topology.source("in", key=str | None).process(lambda _, ctx: misuse(ctx), on_timer=report, name="timers")
    async with Harness(topology) as harness:
        with pytest.raises(RecordError, match=message):
            await harness.send("in", 1, key)


def counting(store, dawdle=0):
    async def count(record, ctx):
        await asyncio.sleep(dawdle if record.key == "slow" else 0)
        ctx.state(store).set(total := ctx.state(store).get(0) + 1)
        ctx.emit(total)

    topology = Topology("t")
    topology.source("in").process(count, stores=[store]).sink("out")
    return Harness(topology)


async def test_a_ttl_runs_on_event_time_from_the_last_write():
    seen = Store("seen", int, ttl=timedelta(seconds=10))
    async with counting(seen) as harness:
        await send(harness, "in", ("a", 0))
        await harness.advance(3600)
        await send(harness, "in", ("a", 9), ("a", 18.999))
        await harness.restart(crash=True)
        assert await harness.get(seen, "a") == 3
        await send(harness, "in", ("a", 28.999))
        assert values(harness, "out") == [1, 2, 3, 1]
        await send(harness, "in", ("b", 38.999))
        assert (await harness.get(seen, "a"), stored_rows(harness)) == (None, 1)


async def test_a_value_does_not_expire_under_a_slow_record():
    async with counting(Store("seen", int, ttl=10), dawdle=5) as harness:
        await send(harness, "in", ("slow", 0), ("slow", 5), ("fast", 1000))
        await harness.advance(6)
        await harness.restart(crash=True)
        await harness.advance(6)
        assert [each.value for each in harness.read("out") if each.key == "slow"] == [1, 2]


async def test_a_value_that_expires_as_a_timer_falls_due_is_there_for_it():
    order = Store("order", int, ttl=10)

    def keep(record, ctx):
        ctx.state(order).set(record.value)
        ctx.schedule("t", after=10)

    topology = Topology("t")
    source = topology.source("in")
    source.process(keep, [order], lambda _, ctx: ctx.emit([ctx.state(order).get()]), name="keep").sink("out")
    async with Harness(topology) as harness:
        await send(harness, "in", ("a", 7), ("b", 1000))
        assert values(harness, "out") == [[7]]

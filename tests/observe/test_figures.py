"""The status gives the right numbers and names, in the cases where a near miss would mislead."""

import asyncio

import pytest

from asyncstreams import Breaker, Limit, Retry, RetryAfter, Topology, Tumbling
from asyncstreams._cli.top import render
from asyncstreams.testing import Harness
from tests.observe.rig import keyed, verdict_of
from tests.observe.test_verdicts import after, call, down, first_is_down, status_after, topology_of


def steps_of(status):
    return {step.name: step for step in status.steps}


async def test_an_app_that_dead_letters_every_record_is_not_well():
    broken = True

    async def pay(value):
        return await (down if broken else call)(value)

    async with after(1, topology_of(pay), keyed(30), dead_letter="dead") as harness:
        verdict = harness.status().verdict
        assert (verdict.kind, verdict.step) == ("giving_up", "step")
        assert verdict.summary == "Step step gave up all of its last 30 records (last error ConnectionError)."
        assert "are in dead" in verdict.remedy
        broken = False
        await harness.advance(10)
        for key, value in keyed(20):
            await harness.send("in", value, key=key, wait=False)
        await harness.advance(2)
        verdict = harness.status().verdict
        assert verdict.kind == "none" and "given up 30 records since" in verdict.summary


async def test_giving_up_is_seen_at_a_record_a_minute_and_forgotten_in_time():
    async with Harness(topology_of(call), on_error="skip") as harness:
        for _ in range(3):
            await harness.send("in", b"{", key="a")
            await harness.advance(60)
        verdict = harness.status().verdict
        assert (verdict.kind, verdict.step) == ("giving_up", "source:in") and "last error" in verdict.summary
        await harness.advance(300)
        assert harness.status().verdict.kind == "none"


@pytest.mark.parametrize(("handled", "kind"), [(False, "late"), (True, "none")])
async def test_an_app_that_drops_every_record_as_late_is_not_well(handled, kind):
    topology = Topology("app")
    windows = topology.source("in", value=int).window(Tumbling(10))
    windows.count(name="count")
    if handled:
        windows.late().sink("late")
    async with Harness(topology, start=1_000_000) as harness:
        for timestamp in (900_000, *[100_000] * 5):
            await harness.send("in", 1, key="a", timestamp=timestamp)
        status = harness.status()
    assert status.verdict.kind == kind
    assert steps_of(status)["late"].done == 5 if handled else "5 of its last 6 records" in status.verdict.summary


@pytest.mark.parametrize("breaker", [Breaker(5, reset_after=5), None])
async def test_no_key_is_stuck_once_the_service_is_back(breaker):
    broken = True

    async def pay(value):
        return await (down if broken else call)(value)

    topology = topology_of(pay, retry=Retry(None, max_delay=1), breaker=breaker, concurrency=2)
    async with after(60, topology, keyed(300)) as harness:
        assert harness.status().verdict.kind == ("breaker" if breaker else "failing_step")
        broken = False
        await harness.advance(12)
        status = harness.status()
        assert status.backlog > 100 and status.verdict.kind == "concurrency" and not status.partitions[0].stuck


async def test_a_key_that_waits_out_its_delay_after_the_breaker_closed_is_not_stuck_until_it_fails_again():
    topology = topology_of(first_is_down, retry=Retry(None, delay=60, max_delay=60), breaker=Breaker(1, reset_after=5))
    async with after(10, topology, keyed(1)) as harness:
        await harness.send("in", 1, key="probe")
        await harness.advance(30)
        assert harness.status().verdict.kind == "none"
        await harness.advance(25)
        await harness.send("in", 1, key="probe", wait=False)
        assert harness.status().partitions[0].stuck


async def test_every_stuck_key_of_a_partition_is_named():
    status = await status_after(40, topology_of(first_is_down, retry=Retry(None)), [("a", 0), ("b", 1), ("", 0)])
    assert [(each.key, each.offset) for each in status.partitions[0].stuck] == [("a", 0), ("", 2)]
    assert status.verdict.summary.endswith("2 keys are stuck in all, among them the empty key at in[0] offset 2.")


@pytest.mark.parametrize(
    ("options", "waiting"),
    [
        ({"rate": Limit(1, per=3600)}, 99),
        ({"concurrency": 1}, 90),
        ({"breaker": Breaker(1), "retry": Retry(None)}, 100),
    ],
)
async def test_records_that_wait_are_counted_and_not_their_keys(options, waiting):
    async def hang(value):
        return await asyncio.sleep(1e6)

    step = down if "breaker" in options else hang if "concurrency" in options else call
    status = await status_after(3, topology_of(step, **options), keyed(100, keys=10))
    assert f"with {waiting} records waiting" in status.verdict.summary
    assert sum((status.steps[1].running, status.steps[1].waiting, status.steps[1].behind)) == status.backlog


@pytest.mark.parametrize("batched", [False, True])
async def test_the_attempt_is_the_one_that_runs_or_was_last_made(batched):
    calls = 0

    async def pay(value):
        nonlocal calls
        calls += 1
        await down(await asyncio.sleep(1))

    topology, retry = Topology("app"), Retry(None, delay=2, max_delay=2)
    source = topology.source("in", value=int)
    source.map_batch(pay, size=1, retry=retry) if batched else source.map(pay, retry=retry)
    async with after(0.1, topology, keyed(1)) as harness:
        for _ in range(20):
            assert harness.status().partitions[0].oldest.attempt == calls
            await harness.advance(0.5)
    assert calls > 3


async def test_retry_after_is_no_failure():
    async def throttled(value):
        raise RetryAfter(20)

    status = await status_after(50, topology_of(throttled), keyed(60, keys=30))
    step, oldest = status.steps[1], status.partitions[0].oldest
    assert (step.failed, step.last_error, oldest.error, oldest.retry_after, oldest.attempt) == (0, None, None, 20, 1)
    assert status.verdict.kind == "rate_limit" and not status.partitions[0].stuck
    assert "pauses of 20 s with RetryAfter, with 60 records waiting" in status.verdict.summary


async def test_a_long_throttle_is_named_during_its_attempts_too():
    async def throttled(value):
        await asyncio.sleep(4)
        raise RetryAfter(20)

    status = await status_after(26, topology_of(throttled), keyed(1))
    assert (status.partitions[0].oldest.activity, status.verdict.kind) == ("running", "rate_limit")


async def test_a_number_in_an_error_is_hidden_whole_or_not_at_all():
    async def pay(value):
        raise TimeoutError("no answer in 20.0 s, nor in 7.5 s")

    status = await status_after(1, topology_of(pay, retry=Retry(None)), keyed(1))
    assert status.partitions[0].oldest.error == "TimeoutError: no answer in *** s, nor in 7.5 s"


async def test_a_record_counts_once_however_many_key_bys_it_passes():
    topology = Topology("app")
    by_text = topology.source("in", value=int).key_by(str, name="text", key=str, value=int)
    by_text.key_by(abs, name="number", key=int, value=int).count(name="count")
    status = await status_after(4, topology, keyed(40))
    assert (status.finished, status.repartitioned, status.rate) == (40, 80, pytest.approx(10, rel=0.3))
    assert sum(rate for _, rate, _, _ in status.history) == pytest.approx(40, rel=0.1)


async def test_a_join_and_a_merge_show_what_passes():
    topology = Topology("app")
    left, right = topology.source("in", value=int), topology.source("other", value=int)
    left.join(right, within=60, name="pair").sink("pairs")
    left.merge(right).sink("both")
    left.filter(bool).merge(right)
    async with after(0, topology, keyed(3, keys=1)) as harness:
        for _ in range(2):
            await harness.send("other", 1, key="k0")
        await harness.advance(2)
        steps = steps_of(harness.status())
    assert [steps[name].done for name in ("pair", "pair-right", "pair-pairs", "merge")] == [3, 2, 6, 5]
    assert steps["pair-pairs"].rate > 0
    assert [step.kind for step in steps.values() if not step.counted] == ["merge"]


async def test_a_backlog_that_the_broker_has_not_told_is_unknown(fast_rig):
    fast_rig.cluster.create_topic("in", 1)
    fast_rig.faults["join"] = 5
    app = fast_rig.launch(topology_of(call)).app
    await asyncio.sleep(3)
    assert (app.status().backlog_known, app.status().history) == (False, ())
    await verdict_of(app, "none")
    assert app.status().backlog_known
    fast_rig.faults["fetch"] = "lost"
    fast_rig.send("in", keyed(10))
    await verdict_of(app, "broker")
    assert not app.status().backlog_known


async def test_a_long_key_is_cut_between_characters(caplog):
    key = "x" + "é" * 80
    async with after(1, topology_of(down, retry=Retry(2, delay=2)), [(key, 0)], on_error="skip") as harness:
        assert harness.status().partitions[0].oldest.key == key[:50] + "..."
        await harness.advance(5)
    assert f"key '{key[:50]}'..." in caplog.text


async def test_one_is_singular():
    status = await status_after(0.1, topology_of(call), keyed(2), concurrency=1)
    assert status.verdict.summary == "The one slot is taken, most by step step, with 1 record waiting."
    assert "1 worker " in render(status, 100)[0]

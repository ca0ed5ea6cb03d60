"""Each test causes one condition, on virtual time, and checks that the status names it."""

import asyncio
import logging
from contextlib import asynccontextmanager

import pytest

from asyncstreams import Breaker, Limit, Retry, Topology, Tumbling, resource
from asyncstreams.testing import Harness
from tests.observe.rig import keyed, until, verdict_of


async def call(value):
    await asyncio.sleep(0.2)
    return value


async def down(value):
    raise ConnectionError("the service is down")


async def first_is_down(value):
    return await down(value) if value == 0 else value


def topology_of(step, order="key", overflow="wait", **options):
    topology = Topology("app")
    topology.source("in", value=int, order=order, overflow=overflow).map(step, name="step", **options).sink("out")
    return topology


@asynccontextmanager
async def after(seconds, topology, records, **settings):
    async with Harness(topology, **settings) as harness:
        for key, value in records:
            await harness.send("in", value, key=key, wait=False)
        await harness.advance(seconds)
        yield harness


async def status_after(*arguments, **settings):
    async with after(*arguments, **settings) as harness:
        return harness.status()


async def test_nothing_limits_an_app_that_is_caught_up():
    status = await status_after(1, topology_of(call), keyed(50))
    assert (status.verdict.kind, status.backlog, status.lag, status.finished) == ("none", 0, 0, 50)
    assert status.ready and status.healthy
    assert [(step.name, step.done, step.next) for step in status.steps] == [
        ("source:in", 50, ("step",)),
        ("step", 50, ("sink:out",)),
        ("sink:out", 50, ()),
    ]
    assert (status.steps[1].latency, status.steps[1].latency_p99) == (pytest.approx(0.2), 0.25)


async def test_nothing_limits_an_app_whose_records_are_all_running():
    status = await status_after(0.1, topology_of(call), keyed(50))
    assert (status.verdict.kind, status.backlog, status.running, status.steps[1].running) == ("none", 50, 50, 50)


async def test_a_stuck_key_is_named_and_inflates_only_the_lag():
    status = await status_after(60, topology_of(first_is_down, retry=Retry(None)), keyed(500, keys=100))
    assert (status.verdict.kind, status.verdict.step) == ("stuck_key", "step")
    for fact in ("'k0'", "in[0] offset 0", "60 s", "step step", "ConnectionError: the service is down", "4 records"):
        assert fact in status.verdict.summary
    assert (status.backlog, status.lag) == (5, 500)
    (partition,) = status.partitions
    oldest = partition.oldest
    assert (oldest.key, oldest.offset, oldest.age, oldest.activity, oldest.behind) == ("k0", 0, 60, "retry", 4)
    assert [sum(counts) for counts in zip(*partition.window, strict=True)] == [495, 0, 5]
    assert status.healthy


async def test_the_backlog_leaves_out_what_an_earlier_worker_finished():
    async with after(60, topology_of(first_is_down, retry=Retry(None)), keyed(500, keys=100)) as harness:
        await harness.restart(crash=True)
        assert (harness.status().backlog, harness.status().lag) == (5, 500)


async def test_a_call_that_never_returns_is_a_stuck_key():
    async def hang(value):
        return await asyncio.sleep(1e6 if value == 3 else 0.1, value)

    verdict = (await status_after(20, topology_of(hang), keyed(10))).verdict
    assert verdict.kind == "stuck_key" and "'k3'" in verdict.summary and "timeout" in verdict.remedy


async def test_calls_that_always_take_long_are_not_stuck():
    async def ponder(value):
        await asyncio.sleep(40)
        return value

    assert (await status_after(70, topology_of(ponder), keyed(6, keys=3))).verdict.kind == "none"


async def test_a_stuck_key_that_fills_the_buffer_suggests_parking_and_the_backlog_keeps_growing():
    topology = topology_of(first_is_down, retry=Retry(None))
    async with after(8, topology, keyed(100, keys=1), buffer_records=20) as harness:
        assert 'overflow="park"' in harness.status().verdict.remedy
        for key, value in keyed(50):
            await harness.send("in", value, key=key, wait=False)
        await harness.advance(3)
        assert harness.status().backlog == 150


async def test_parked_records_count_as_backlog():
    topology = topology_of(first_is_down, overflow="park", retry=Retry(None))
    status = await status_after(60, topology, keyed(100, keys=1), buffer_records=20)
    assert status.backlog == 100 and status.partitions[0].parked > 50
    assert (status.partitions[0].oldest.key, status.partitions[0].oldest.offset) == ("k0", 0)
    assert status.verdict.kind == "stuck_key"


async def test_many_failing_keys_blame_the_step():
    verdict = (await status_after(20, topology_of(down, retry=Retry(None)), keyed(40))).verdict
    assert verdict.kind == "failing_step" and "40 keys" in verdict.summary and "ConnectionError" in verdict.summary


async def test_a_failing_batch_blames_its_step():
    topology = Topology("app")
    topology.source("in", value=int).map_batch(down, size=10, wait=0.1, retry=Retry(None))
    status = await status_after(20, topology, keyed(40))
    assert (status.verdict.kind, status.verdict.step, status.steps[1].waiting) == ("failing_step", "down", 40)


async def test_a_batch_that_is_filling_is_not_stuck():
    topology = Topology("app")
    topology.source("in", value=int).map_batch(call, size=100, wait=60)
    status = await status_after(50, topology, keyed(5))
    assert (status.verdict.kind, status.partitions[0].oldest.activity) == ("none", "batch")


async def test_a_hot_key():
    verdict = (await status_after(1.1, topology_of(call), keyed(300, keys=30) + [("hot", 1)] * 200)).verdict
    assert verdict.kind == "hot_key" and "'hot'" in verdict.summary and "194 records" in verdict.summary


async def test_a_slow_step_with_few_keys():
    verdict = (await status_after(1.1, topology_of(call), keyed(400, keys=4))).verdict
    assert verdict.kind == "slow_step" and "200 ms" in verdict.summary and "4 keys" in verdict.summary


async def test_a_slow_step_in_partition_order():
    verdict = (await status_after(1.1, topology_of(call, order="partition"), keyed(100))).verdict
    assert verdict.kind == "slow_step" and 'order="key"' in verdict.remedy


async def test_the_concurrency_setting():
    status = await status_after(6.1, topology_of(call), keyed(500), concurrency=10)
    assert (status.verdict.kind, status.verdict.step) == ("concurrency", "step")
    assert "All 10 slots" in status.verdict.summary and "would not help" in status.verdict.remedy
    assert status.rate == pytest.approx(50, rel=0.1)
    assert (status.steps[1].running, status.backlog) == (10, 200) and "190 records" in status.verdict.summary


async def test_the_concurrency_of_a_step():
    verdict = (await status_after(1.1, topology_of(call, concurrency=3), keyed(100))).verdict
    assert verdict.kind == "concurrency" and "its concurrency of 3" in verdict.summary


async def test_a_service_that_has_no_more_to_give():
    service = asyncio.Semaphore(4)

    async def crowded(value):
        async with service:
            return await call(value)

    verdict = (await status_after(10, topology_of(crowded, concurrency="auto"), keyed(600))).verdict
    assert verdict.kind == "slow_step" and '"auto"' in verdict.summary


async def test_a_rate_limit():
    verdict = (await status_after(3, topology_of(call, rate=Limit(5, per=1)), keyed(100))).verdict
    assert verdict.kind == "rate_limit" and "of 5 in 1.0 s" in verdict.summary


async def test_a_limit_taken_inside_the_handler_is_not_a_stuck_call():
    limit = Limit(1, per=1)

    async def limited(value):
        await limit.take()
        return value

    assert (await status_after(40, topology_of(limited), keyed(100))).verdict.kind == "rate_limit"


async def test_an_open_breaker():
    status = await status_after(20, topology_of(down, retry=Retry(None), breaker=Breaker(5)), keyed(50))
    assert status.verdict.kind == "breaker" and "ConnectionError" in status.verdict.summary
    assert status.steps[1].open_breakers == 1


async def test_an_open_breaker_that_nothing_waits_for_limits_nothing():
    async def mostly_well(value):
        return await (call if value else down)(value)

    topology = topology_of(mostly_well, breaker=Breaker(1, key=bool), on_error="skip")
    status = await status_after(0.1, topology, keyed(5))
    assert (status.steps[1].open_breakers, status.verdict.kind) == (1, "none")


async def test_a_buffer_that_is_too_small():
    verdict = (await status_after(1.1, topology_of(call), keyed(500), buffer_records=20)).verdict
    assert verdict.kind == "buffer" and "buffer_records" in verdict.remedy


async def test_late_and_given_up_records_are_counted_across_a_repartition():
    topology = Topology("app", on_error="skip")
    source = topology.source("in", value=int)
    source.key_by(lambda _: "all", name="all", key=str).window(Tumbling(10)).count(name="count")
    async with Harness(topology, start=1_000_000) as harness:
        await harness.send("in", 1, key="a", timestamp=900_000)
        await harness.send("in", 1, key="a", timestamp=100_000)
        await harness.send("in", b"{", key="a")
        steps = {step.name: step for step in harness.status().steps}
        assert (harness.status().backlog, steps["count"].late, steps["source:in"].given_up) == (0, 1, 1)
    assert steps["sink:app.all.repartition"].next == ("source:app.all.repartition",)


@pytest.mark.parametrize("lost", ["fetch", "send", "commit"])
async def test_a_broker_that_does_not_answer(fast_rig, lost):
    fast_rig.cluster.create_topic("in", 1)
    app = fast_rig.launch(topology_of(call)).app
    await verdict_of(app, "none")
    fast_rig.faults[lost] = "lost"
    fast_rig.send("in", keyed(10))
    await verdict_of(app, "broker")
    assert app.status().healthy
    fast_rig.faults.clear()
    await verdict_of(app, "none")


async def test_a_broker_that_is_slow_to_send(fast_rig):
    fast_rig.cluster.create_topic("in", 1)
    fast_rig.send("in", keyed(1000))
    fast_rig.faults["fetch"] = 0.9
    app = fast_rig.launch(topology_of(abs), buffer_records=80).app
    assert "sends records more slowly" in (await verdict_of(app, "broker")).summary


async def test_a_broker_that_is_slow_to_take_outputs(fast_rig):
    fast_rig.cluster.create_topic("in", 1)
    fast_rig.send("in", keyed(1000))
    fast_rig.faults["send"] = 1
    app = fast_rig.launch(topology_of(abs), buffer_bytes=2000).app
    assert "takes outputs more slowly" in (await verdict_of(app, "broker")).summary


async def test_a_restore_and_the_backlog_that_grows_meanwhile(fast_rig):
    topology = Topology("app")
    topology.source("in", value=int).count(name="count")
    fast_rig.cluster.create_topic("in", 1)
    fast_rig.send("in", keyed(2000))
    first = fast_rig.launch(topology)
    await until(lambda: first.app.status().finished == 2000)
    await first.stop()
    fast_rig.send("in", keyed(7))
    fast_rig.faults["read"] = 2
    app = fast_rig.launch(topology).app
    status = await until(lambda: (found := app.status()).partitions and found.partitions[0].restored and found)
    assert (status.verdict.kind, status.ready, status.healthy, status.backlog) == ("restore", False, True, 7)
    assert 0 < status.partitions[0].restored < 1
    await until(lambda: app.status().ready)


async def test_too_few_partitions_for_the_workers(fast_rig):
    fast_rig.cluster.create_topic("in", 2)
    apps = [fast_rig.launch(topology_of(call)).app for _ in range(3)]
    summaries = [(await verdict_of(app, "partitions")).summary for app in apps]
    assert all("3 workers for 2 partitions" in summary for summary in summaries)
    assert sum("this one has none" in summary for summary in summaries) == 1
    assert all(app.status().ready for app in apps)


async def test_a_worker_that_stands_by_is_ready(fast_rig):
    fast_rig.cluster.create_topic("in", 2)
    old = fast_rig.launch(topology_of(call))
    await verdict_of(old.app, "none")
    old.worker.membership._started -= 1000  # The wall clock has hardly moved.
    fast_rig.launch(topology_of(call), guarantee="exactly_once")
    await verdict_of(old.app, "standby")
    assert old.app.status().ready


async def test_starting_joining_and_stopping(fast_rig):
    @resource
    async def pool():
        await asyncio.sleep(1)
        yield

    topology = Topology("app", resources=[pool])
    topology.source("in", value=int).map(call)
    fast_rig.cluster.create_topic("in", 1)
    fast_rig.faults["join"] = 1
    launch = fast_rig.launch(topology)
    await until(lambda: "resources" in launch.app.status().verdict.summary)
    await verdict_of(launch.app, "rebalance")
    assert not launch.app.status().ready
    await until(lambda: launch.app.status().ready)
    await launch.stop()
    assert (launch.app.status().verdict.kind, launch.app.status().ready) == ("stopping", False)


def complaints(caplog):
    return [record.getMessage() for record in caplog.records if hasattr(record, "verdict")]


async def test_a_stuck_key_is_logged_now_and_then_and_so_is_its_end(caplog):
    caplog.set_level(logging.INFO)
    async with after(
        120, topology_of(first_is_down, retry=Retry(None, within=200)), keyed(9), on_error="skip"
    ) as harness:
        assert len(complaints(caplog)) == 3
        assert all(
            fact in line for fact in ("'k0'", "in[0] offset 0", "service is down") for line in complaints(caplog)
        )
        await harness.advance(120)
        assert "No longer held up" in caplog.text


async def test_a_stall_is_logged_whatever_its_cause(caplog):
    await status_after(100, topology_of(call, rate=Limit(1, per=3600)), keyed(5))
    assert "rate limit" in complaints(caplog)[0]


async def test_a_worker_that_is_idle_or_merely_behind_is_quiet(caplog):
    async with after(60, topology_of(call), keyed(400), concurrency=1) as harness:
        await harness.advance(30 * 86400)
    assert not caplog.records

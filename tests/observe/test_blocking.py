"""What the sampling thread finds. These run on real time."""

import asyncio
import gc
import sys
import threading
import time

import pytest

from asyncstreams import Topology
from asyncstreams.testing import Harness
from tests.observe.rig import client, keyed, until


def spin(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        pass


def warnings(caplog):
    return [message for message in caplog.messages if "blocks the event loop" in message]


def plain(hold):
    return lambda value: hold()


def after_an_await(hold):
    async def handler(value):
        await asyncio.sleep(0)
        hold()

    return handler


def in_a_child_task(hold):
    return lambda value: asyncio.gather(after_an_await(hold)(value))


@pytest.mark.parametrize(
    ("shape", "hold", "seconds"),
    [
        (plain, time.sleep, 0.02),
        (plain, spin, 0.01),
        (after_an_await, time.sleep, 0.02),
        (after_an_await, time.sleep, 0.01),
        (in_a_child_task, time.sleep, 0.01),
    ],
)
async def test_many_short_calls_get_a_warning_that_names_the_step(caplog, shape, hold, seconds):
    topology = Topology("app")
    step = shape(lambda: warnings(caplog) or hold(seconds))
    topology.source("in", value=int).map(abs).for_each(step, name="lookup")
    async with Harness(topology) as harness:
        for key, value in keyed(400):
            await harness.send("in", value, key=key, wait=False)
        await harness.advance()
        assert (harness.status().verdict.kind, harness.status().verdict.step) == ("blocked_loop", "lookup")
    (warning,) = warnings(caplog)
    assert "Step lookup" in warning and "run_in" in warning and "test_blocking.py:" in warning


@pytest.mark.parametrize("shape", [plain, after_an_await])
async def test_one_long_call_is_reported_while_it_lasts(caplog, shape):
    def hold():
        for _ in range(1000):
            if warnings(caplog):
                return
            time.sleep(0.01)

    topology = Topology("app")
    topology.source("in", value=int).for_each(shape(hold), name="lookup")
    async with Harness(topology) as harness:
        await harness.send("in", 1, key="a")
    (warning,) = warnings(caplog)
    assert "Step lookup" in warning and "in one call" in warning


async def test_a_step_in_a_thread_does_not_block(caplog):
    topology = Topology("app")
    topology.source("in", value=float).for_each(time.sleep, run_in="thread")
    async with Harness(topology) as harness:
        await harness.send("in", 0.6, key="a")
    assert not caplog.records


async def test_quick_calls_that_fill_the_loop_are_a_matter_of_cpu(rig, caplog):
    topology = Topology("app")
    topology.source("in", value=int).for_each(lambda _: spin(0.0003), name="compute")
    rig.cluster.create_topic("in", 4)
    rig.send("in", keyed(20_000))
    app = rig.launch(topology).app
    verdict = await until(lambda: (found := app.status().verdict).kind == "cpu" and found.step == "compute" and found)
    assert "Add workers" in verdict.remedy and "partitions for 4" in verdict.remedy
    assert not warnings(caplog)


async def test_the_server_answers_while_the_loop_is_held_and_health_fails(rig, caplog):
    topology, seen = Topology("app"), {}
    topology.source("in", value=int)
    rig.cluster.create_topic("in", 1)
    launch = rig.launch(topology, http=0, session_timeout=0.4)
    await until(lambda: launch.app.status().ready)

    async def probe():
        async with client(launch.url) as session:

            async def health():
                return (await session.get("/healthz")).status_code == 503 and warnings(caplog)

            await until(health)
            seen.update((await session.get("/status")).json())

    prober = threading.Thread(target=asyncio.run, args=[probe()])
    prober.start()
    prober.join()  # This is what blocks the loop.
    assert not seen["healthy"] and seen["verdict"]["kind"] == "blocked_loop"
    assert "Code outside the steps" in seen["verdict"]["summary"] and "test_blocking.py" in seen["verdict"]["summary"]
    await until(lambda: launch.app.status().healthy)


async def test_no_thread_outlives_its_worker(rig):
    topology, before = Topology("app"), set(threading.enumerate())
    topology.source("in")
    rig.cluster.create_topic("in", 1)
    launch = rig.launch(topology, http=0)
    await launch.started()
    assert len(set(threading.enumerate()) - before) == 2
    await launch.stop()
    assert set(threading.enumerate()) <= before


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="Later versions collect garbage only between instructions.")
async def test_no_garbage_is_collected_while_the_frames_of_the_loop_are_read(monkeypatch):
    def current_frames(read=sys._current_frames):
        could_collect.append(gc.isenabled())
        return read()

    could_collect = []
    monkeypatch.setattr(sys, "_current_frames", current_frames)
    topology = Topology("app")
    topology.source("in", value=int).for_each(in_a_child_task(lambda: could_collect or time.sleep(0.01)))
    async with Harness(topology) as harness:
        while not could_collect:
            await harness.send("in", 1, key="a")
    assert not any(could_collect) and gc.isenabled()

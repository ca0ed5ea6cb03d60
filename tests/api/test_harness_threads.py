"""The harness's clock stands still while a handler waits for a thread."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import anyio
import pytest
from anyio.to_thread import run_sync

from asyncstreams import Topology, resource
from asyncstreams._testing import threads
from asyncstreams.testing import Harness


async def in_own_pool(function, *args):
    with ThreadPoolExecutor(1) as pool:
        return await asyncio.get_running_loop().run_in_executor(pool, function, *args)


async def in_a_child_task(function, *args):
    return await asyncio.create_task(asyncio.to_thread(function, *args))


async def with_own_limiter(function, *args):
    return await run_sync(function, *args, limiter=anyio.CapacityLimiter(1))


WAYS = [asyncio.to_thread, in_own_pool, in_a_child_task, run_sync, with_own_limiter]


def slowly(value):
    time.sleep(0.02)
    return value


def calling(handler, *, stateful=False, **settings):
    topology = Topology("threads", dead_letter="dead", **settings)
    results = topology.source("in", value=int).map(handler, timeout=5)
    (results.reduce(max, name="most", value=int).changes() if stateful else results).sink("out")
    return topology


@pytest.mark.parametrize("stateful", [False, True])
@pytest.mark.parametrize("in_thread", WAYS)
async def test_a_thread_takes_no_virtual_time(in_thread, stateful):
    async def call(value):
        await in_thread(slowly, value)
        await asyncio.sleep(4)
        return await in_thread(slowly, value)

    async with Harness(calling(call, stateful=stateful)) as harness:
        for key in "abc":
            await harness.send("in", 1, key=key, wait=False)
        await harness.advance(10)
        assert [record.value for record in harness.read("out")] == [1, 1, 1]


@pytest.mark.parametrize("in_thread", WAYS)
async def test_send_waits_for_a_threads_result_or_error(in_thread):
    async def call(value):
        return await in_thread(lambda: 6 // slowly(value))

    async with Harness(calling(call)) as harness:
        await harness.send("in", 0, key="a")
        assert [letter.error.partition(":")[0] for letter in harness.dead_letters] == ["ZeroDivisionError"]
        await harness.send("in", 2, key="a")
        assert [record.value for record in harness.read("out")] == [3]


@pytest.mark.parametrize("in_thread", [asyncio.to_thread, partial(run_sync, abandon_on_cancel=True)])
async def test_a_thread_that_waits_for_the_test_does_not_hang_it(in_thread, monkeypatch, caplog):
    monkeypatch.setattr(threads, "_PATIENCE", 0.05)
    released = threading.Event()

    async def call(value):
        await in_thread(released.wait)

    async with Harness(calling(call)) as harness:
        await harness.send("in", 1, key="a")
        await harness.advance(10)
        released.set()
        assert [letter.error.partition(":")[0] for letter in harness.dead_letters] == ["TimeoutError"]
    assert "goes on without it" in caplog.text


async def test_threads_of_a_resource_and_of_the_test_are_not_waited_for(caplog):
    released = threading.Event()

    @resource
    async def listener():
        yield asyncio.get_running_loop().run_in_executor(None, released.wait)

    async def call(value):
        return value

    async with Harness(calling(call, resources=[listener])) as harness:
        own = asyncio.create_task(run_sync(released.wait))
        await harness.send("in", 1, key="a")
        released.set()
        await own
    assert "goes on without it" not in caplog.text
    assert "run_in_executor" not in vars(asyncio.get_running_loop())

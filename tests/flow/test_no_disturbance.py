"""One record neither holds up nor disturbs another."""

import asyncio
import inspect
from functools import partial

import pytest

from asyncstreams import Breaker, Limit, Retry, RetryAfter, Topology
from asyncstreams.testing import Harness
from tests.flow.rig import Spy, dead, now, one_step, outputs, send_all

# A plain step that retries before a key_by.


def rekeyed(check, overflow="wait", **options):
    topology = Topology("flow")
    checked = topology.source("in", value=int, overflow=overflow).map(check, **options)
    checked.key_by(lambda _: "all", name="together", key=str, value=int).map(int).sink("out")
    return Harness(topology)


def failing(errors):
    """Raises each of `errors` in turn for the value 0."""
    errors = iter(errors)

    def check(value):
        if value == 0 and (error := next(errors, None)):
            raise error
        return value

    return check


@pytest.mark.parametrize("errors", [[OSError()], [OSError()] * 3, [RetryAfter(0.9)]])
async def test_brief_retries_before_key_by_keep_the_order_of_the_partition(errors):
    async with rekeyed(failing(errors), retry=Retry(None, jitter=0)) as harness:
        await send_all(harness, range(5))
        await harness.advance(1)
        assert outputs(harness) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("overflow", ["wait", "park"])
@pytest.mark.parametrize(
    ("errors", "options"),
    [
        ([OSError()] * 8, {}),
        ([RetryAfter(20)], {}),
        ([OSError()] * 2, {"breaker": Breaker(1, reset_after=10, key=lambda value: value)}),
    ],
    ids=["back-off", "a long pause", "a tenant's breaker"],
)
async def test_longer_retries_before_key_by_delay_only_their_own_key(errors, options, overflow):
    async with rekeyed(failing(errors), overflow, retry=Retry(None, jitter=0), **options) as harness:
        await send_all(harness, range(6), key=lambda value: str(value % 3))
        await harness.advance(1)
        assert outputs(harness) == [1, 2, 4, 5]
        await harness.advance(60)
        assert outputs(harness) == [1, 2, 4, 5, 0, 3]


async def test_a_rate_before_key_by_keeps_the_order_of_the_partition():
    async with rekeyed(int, rate=Limit(1, per=3)) as harness:
        await send_all(harness, range(6), key=lambda value: str(value // 2))
        await harness.advance(20)
        assert outputs(harness) == list(range(6))


# A lane with a backlog before map_batch.


async def nap(value):
    await asyncio.sleep(3600 if value < 0 else 0.001)
    return value


@pytest.mark.parametrize(("order", "keys"), [("partition", 40), ("key", 1), ("key", 3)])
@pytest.mark.parametrize("before", ["nothing", "a call", "a call that hangs for another key"])
async def test_a_lane_with_a_backlog_does_not_wait_for_batches_that_cannot_grow(order, keys, before):
    topology = Topology("flow")
    rows = topology.source("in", value=int, order=order)
    (rows if before == "nothing" else rows.map(nap)).map_batch(Spy(), size=50, wait=2).sink("out")
    async with Harness(topology, partitions=2) as harness:
        if before.endswith("another key"):
            await harness.send("in", -1, key="hangs", partition=1)
        for value in range(40):
            await harness.send("in", value, key=str(value % keys), partition=0, wait=False)
        await harness.advance(7)
        assert sorted(outputs(harness)) == list(range(40))
        assert [value for value in outputs(harness) if value % keys == 0] == list(range(0, 40, keys))


async def test_lanes_with_a_backlog_still_share_their_batches():
    async def uneven(value):
        await asyncio.sleep(value % 10 / 100)
        return value

    write, topology = Spy(), Topology("flow")
    topology.source("in", value=int).map(uneven).map_batch(write, size=50, wait=2).sink("out")
    async with Harness(topology) as harness:
        await send_all(harness, range(50), key=lambda value: str(value % 10))
        await harness.advance(12)
    assert [len(batch) for batch in write.values] == [10] * 5


# Tasks that a handler leaves behind.


class Leaver:
    """Handles 0 by leaving a task that waits for a limit, from `begins` until 20 s on. Others go to `handle`."""

    def __init__(self, handle, begins):
        self._handle, self._begins = handle, begins
        self._limit = Limit(1, per=20)
        self.task = None

    async def __call__(self, value):
        if value not in (0, [0]):
            return await self._handle(value)
        await self._limit.take()
        self.task = asyncio.create_task(self._report())
        await asyncio.sleep(0.5)
        return value

    async def _report(self):
        await asyncio.sleep(self._begins)
        await self._limit.take()


STEPS = {"map": {}, "map_batch": {"kind": "map_batch", "size": 1}, "gated": {"concurrency": 5}}
MOMENTS = pytest.mark.parametrize("begins", [0, 2], ids=["while its handler runs", "during the next record"])


@MOMENTS
@pytest.mark.parametrize("step", STEPS)
async def test_a_leftover_task_leaves_the_next_timeout_running(step, begins):
    leaver = Leaver(Spy(seconds=3600), begins)
    async with Harness(one_step(leaver, timeout=5, **STEPS[step]), concurrency=1) as harness:
        await send_all(harness, [0, 1], key=lambda _: "k")
        await harness.advance(6)
        assert (outputs(harness), dead(harness)) == ([0], [1])
        await harness.advance(20)
        assert leaver.task.done()


@MOMENTS
@pytest.mark.parametrize("step", STEPS)
async def test_a_leftover_task_neither_lends_nor_takes_a_slot(step, begins):
    work = Spy(seconds=10)
    async with Harness(one_step(Leaver(work, begins), **STEPS[step]), concurrency=1) as harness:
        await send_all(harness, range(5))
        await harness.advance(41)
        assert (sorted(outputs(harness)), work.peak, harness.status().running) == (list(range(5)), 1, 0)


# Functions that say that they are async, and return something else to await.


def doubled_later(value):
    loop = asyncio.get_running_loop()
    future = loop.create_future()
    loop.call_at(now() + 1, future.set_result, 2 * value)
    return future


def marked(function):
    if hasattr(inspect, "markcoroutinefunction"):
        return inspect.markcoroutinefunction(function)

    async def model(value): ...

    class Lookalike:
        """How Cython's and mock's functions pass for coroutine functions before Python 3.12."""

        __name__ = "marked"
        __code__ = model.__code__
        __defaults__ = __kwdefaults__ = __annotations__ = None
        __call__ = staticmethod(function)

    return Lookalike()


class Promise:
    def __init__(self, value):
        self._value = value

    def __await__(self):
        return doubled_later(self._value).__await__()


@pytest.mark.parametrize("options", [{}, {"timeout": 5}, {"concurrency": 2}], ids=str)
@pytest.mark.parametrize(
    "result",
    [doubled_later, Promise, lambda value: asyncio.ensure_future(Promise(value))],
    ids=["future", "own", "task"],
)
async def test_whatever_a_marked_coroutine_function_returns_is_awaited(result, options):
    function = marked(partial(result))
    assert inspect.iscoroutinefunction(function)
    async with Harness(one_step(function, name="double", **options)) as harness:
        await send_all(harness, [1, 2, 3], key=lambda _: "k")
        await harness.advance(3)
        assert (outputs(harness), dead(harness)) == ([2, 4, 6], [])

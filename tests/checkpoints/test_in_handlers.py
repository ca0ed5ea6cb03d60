"""`ctx.checkpoint`."""

import asyncio
import re
from dataclasses import dataclass
from datetime import timedelta
from functools import partial

import pytest

from asyncstreams import RecordError, Reject, Retry, Store, Topology, UsageError
from asyncstreams._calls.checkpoint_rows import TaskCheckpoints
from asyncstreams.testing import Harness
from tests.checkpoints.rig import Paid, handling, stored
from tests.flow.rig import dead, outputs, send_all
from tests.support.checkers import Broken

RETRY = Retry(None, delay=1, max_delay=1, jitter=0)
TOTAL = Store("total", int)


@dataclass
class Plan:
    steps: tuple[str, ...]


def waiting_between(paid, up):
    async def handle(record, ctx):
        first = await paid.through(ctx, record.value, "first")
        await up.wait()
        ctx.emit([first, await paid.through(ctx, record.value, "second")])

    return handle


@pytest.mark.parametrize("key", ["k", None])
async def test_a_retry_gets_the_stored_result_and_the_rows_go_with_the_record(key):
    paid = Paid()

    async def handle(record, ctx):
        result = await paid.through(ctx, record.value)
        if ctx.attempt < 3:
            raise OSError
        ctx.emit(result)

    async with Harness(handling(handle, retry=RETRY)) as harness:
        await harness.send("in", 7, key)
        assert stored(harness._cluster) == 1
        await harness.advance(5)
        assert outputs(harness) == [1]
        assert stored(harness._cluster) == 0
        step = next(step for step in harness.status().steps if step.name == "handle")
        assert (step.checkpoints_stored, step.checkpoints_reused) == (1, 2)
    paid.check()


async def restart_between_two_calls(crash):
    paid, up = Paid(), asyncio.Event()
    async with Harness(handling(waiting_between(paid, up)), partitions=2) as harness:
        await send_all(harness, range(100))
        await harness.restart(crash=crash)
        up.set()
        await harness.advance()
        paid.check()
        assert len(outputs(harness)) == 100
        assert paid.counts == {"first": 100, "second": 100}
        assert stored(harness._cluster) == 0


@pytest.mark.parametrize("crash", [False, True])
async def test_a_restart_repeats_no_durable_call(crash):
    await restart_between_two_calls(crash)


@pytest.mark.plain
async def test_the_checker_catches_a_worker_that_does_not_look_for_checkpoints(monkeypatch):
    monkeypatch.setattr(TaskCheckpoints, "_may_have_rows", lambda *_: False)
    with pytest.raises(Broken, match="DurableOnce"):
        await restart_between_two_calls(crash=True)


async def test_a_name_that_is_used_again_is_another_checkpoint_and_concurrent_ones_keep_their_places():
    seen = []

    async def tool(number) -> int:
        seen.append(number)
        await asyncio.sleep(5 - number)
        return number

    async def handle(record, ctx):
        found = await asyncio.gather(*(ctx.checkpoint("tool", tool, number) for number in range(4)))
        if ctx.attempt == 1:
            raise OSError
        ctx.emit(found)

    async with Harness(handling(handle, retry=RETRY)) as harness:
        await harness.send("in", 0)
        await harness.advance(10)
        assert outputs(harness) == [[0, 1, 2, 3]]
        assert seen == [0, 1, 2, 3]


async def test_a_checkpoint_that_a_later_attempt_adds_disturbs_no_other():
    paid = Paid()

    async def handle(record, ctx):
        added = await paid.through(ctx, 0, "added") if ctx.attempt > 1 else None
        old = await paid.through(ctx, 0, "old")
        if added is None:
            raise OSError
        ctx.emit([added, old])

    async with Harness(handling(handle, retry=RETRY)) as harness:
        await harness.send("in", 0)
        await harness.advance(2)
        assert outputs(harness) == [[2, 1]]


async def test_skipping_a_checkpoint_does_not_give_the_results_inside_it_to_later_ones():
    paid = Paid()

    async def outer(ctx) -> int:
        return await ctx.checkpoint("tool", paid.call, "inner")

    async def handle(record, ctx):
        results = [await ctx.checkpoint("outer", outer, ctx), await ctx.checkpoint("tool", paid.call, "later")]
        if ctx.attempt == 1:
            raise OSError
        ctx.emit(results)

    async with Harness(handling(handle, retry=RETRY)) as harness:
        await harness.send("in", 0)
        await harness.advance(2)
        assert outputs(harness) == [[1, 2]]


@pytest.mark.parametrize(
    "change",
    [lambda ctx: ctx.emit(1), lambda ctx: ctx.state(TOTAL).set(1), lambda ctx: ctx.schedule("soon", after=1)],
)
async def test_an_effect_that_a_stored_result_would_lose_is_refused_but_one_beside_the_call_is_not(change):
    async def call(ctx, inside) -> None:
        await asyncio.sleep(2)
        if inside:
            change(ctx)

    async def handle(record, ctx):
        calling = asyncio.ensure_future(ctx.checkpoint("it", call, ctx, record.value))
        await asyncio.sleep(1)
        change(ctx)
        await calling

    async with Harness(handling(handle, stores=[TOTAL], on_timer=lambda timer, ctx: None)) as harness:
        await send_all(harness, [0, 1])
        await harness.advance(3)
        assert dead(harness) == [1]
        assert "'it' of step handle emits, or changes state or a timer" in harness.dead_letters[0].error


async def test_a_failure_is_not_stored_and_the_call_beside_it_is_not_wasted():
    paid, tries = Paid(seconds=10), []

    def flaky() -> str:
        tries.append(None)
        if len(tries) < 3:
            raise OSError
        return "done"

    async def handle(record, ctx):
        ctx.emit(await asyncio.gather(ctx.checkpoint("slow", paid.call, 0), ctx.checkpoint("flaky", flaky)))

    async with Harness(handling(handle, retry=RETRY)) as harness:
        await harness.send("in", 0)
        await harness.advance(20)
        assert outputs(harness) == [[1, "done"]]
        assert (len(paid.calls), len(tries)) == (1, 3)
        assert stored(harness._cluster) == 0


async def test_the_first_call_returns_what_a_later_one_reads():
    made, seen = Plan(("a", "b")), []

    def plan(*, name) -> Plan:
        return made

    async def nothing() -> None:
        seen.append("nothing")

    async def handle(record, ctx):
        seen.append(await ctx.checkpoint("plan", partial(plan), name="a keyword of the function"))
        assert await ctx.checkpoint("nothing", nothing) is None
        if ctx.attempt == 1:
            raise OSError

    async with Harness(handling(handle, retry=RETRY)) as harness:
        await harness.send("in", 0)
        await harness.advance(2)
    assert seen == [made, "nothing", made]
    assert seen[0] is not made


async def test_each_item_of_a_record_has_its_own():
    paid = Paid()

    async def handle(record, ctx):
        result = await paid.through(ctx, record.value)
        if ctx.attempt == 1:
            raise OSError
        ctx.emit(result)

    topology = Topology("app")
    items = topology.source("in", value=int).flat_map(range, name="split")
    items.process(handle, checkpoint=True, name="handle", retry=RETRY).sink("out")
    async with Harness(topology) as harness:
        await harness.send("in", 3)
        await harness.advance(5)
        assert outputs(harness) == [1, 2, 3]
    paid.check()


@pytest.mark.parametrize("clock", ["event", "wall"])
async def test_a_timer_keeps_its_checkpoints_through_a_crash(clock):
    paid, up = Paid(), asyncio.Event()

    def handle(record, ctx):
        if record.key == "k":
            ctx.schedule("soon", after=5, clock=clock)

    async def on_timer(timer, ctx):
        result = await paid.through(ctx, timer.key)
        await up.wait()
        ctx.emit(result)

    async with Harness(handling(handle, on_timer=on_timer)) as harness:
        await harness.send("in", 0, "k")
        await harness.advance(6)
        await harness.send("in", 0, "later")
        await harness.restart(crash=True)
        up.set()
        await harness.advance(1)
        assert outputs(harness) == [1]
        assert len(paid.receipts) == 2
        assert stored(harness._cluster) == 0


async def test_parked_records_keep_their_checkpoints_through_a_crash():
    paid, up = Paid(), False

    async def handle(record, ctx):
        result = await paid.through(ctx, record.value)
        if not up:
            raise OSError
        ctx.emit(result)

    retry = Retry(None, delay=3600, max_delay=3600)
    async with Harness(handling(handle, retry=retry, source={"overflow": "park"})) as harness:
        await send_all(harness, range(20))
        await harness.advance(60)
        assert harness.status().partitions[0].parked == 20
        assert not harness._launch.worker.membership.tasks()[0].checkpoints.by_key
        await harness.restart(crash=True)
        up = True
        await harness.advance(7200)
        assert sorted(outputs(harness)) == list(range(1, 21))
        assert stored(harness._cluster) == 0
    paid.check()


@pytest.mark.parametrize(("days", "results"), [(6, [1]), (8, [2])])
async def test_a_dead_letter_keeps_its_checkpoints_for_a_week(days, results):
    paid, fixed = Paid(), False

    async def handle(record, ctx):
        result = await ctx.checkpoint("paid", paid.call, 0)
        if not fixed:
            raise Reject("a bug")
        ctx.emit(result)

    async with Harness(handling(handle)) as harness:
        await harness.send("in", 0)
        await harness.restart(crash=True)
        assert await harness.replay() == 1
        await harness.advance(timedelta(days=days))
        assert bool(stored(harness._cluster)) == (days < 7)
        fixed = True
        assert await harness.replay() == 1
        assert outputs(harness) == results
        assert stored(harness._cluster) == 0


async def test_a_skipped_record_leaves_nothing():
    async def handle(record, ctx):
        await Paid().through(ctx, 0)
        raise OSError

    async with Harness(handling(handle, on_error="skip")) as harness:
        await harness.send("in", 0)
        assert stored(harness._cluster) == 0


def large() -> bytes:
    return bytes(2 << 20)


def untrue() -> int:
    return "seven"


def forgetful() -> Plan:
    pass


@pytest.mark.parametrize(
    ("function", "complaint"),
    [
        (large, r"checkpoint 'it' of step handle takes 2,097,154 bytes, and the limit is 1,0\d\d,\d\d\d\."),
        (untrue, "checkpoint 'it' of step handle cannot be stored"),
        (forgetful, "Is a `return` missing"),
    ],
)
async def test_a_result_that_cannot_be_stored_is_its_records_error_and_is_not_paid_for_again(function, complaint):
    async def handle(record, ctx):
        if record.value:
            await ctx.checkpoint("it", function)
        ctx.emit(record.value)

    async with Harness(handling(handle, retry=RETRY)) as harness:
        await send_all(harness, [1, 0])
        assert outputs(harness) == [0]
        [letter] = harness.dead_letters
        assert letter.attempts == 1
        assert re.search(complaint, letter.error)


async def test_a_stored_result_of_another_type_stops_the_app_even_if_the_handler_catches_that():
    def before() -> str:
        return "text"

    def after() -> Plan:
        return Plan(())

    async def handle(record, ctx):
        if ctx.attempt == 1:
            raise OSError(await ctx.checkpoint("plan", before))
        await asyncio.gather(ctx.checkpoint("plan", after), return_exceptions=True)

    async with Harness(handling(handle, retry=RETRY)) as harness:
        await harness.send("in", 0)
        with pytest.raises(RecordError, match="'plan' of step handle cannot be read as Plan"):
            await harness.advance(2)


@pytest.mark.parametrize(
    ("use", "options", "complaint"),
    [
        (lambda ctx: ctx.checkpoint("it", large), {"checkpoint": False}, "Give it checkpoint=True"),
        (lambda ctx: ctx.checkpoint("it", lambda: 1), {}, "its type must be known"),
        (lambda ctx: ctx.checkpoint("it", Paid().call(0)), {}, "Pass it without calling it"),
        (lambda ctx: ctx.checkpoint(large, 1), {}, "takes a name as text"),
    ],
)
async def test_misuse_says_what_to_do(use, options, complaint):
    async def handle(record, ctx):
        await use(ctx)

    async with Harness(handling(handle, on_error="stop", **options)) as harness:
        with pytest.raises(RecordError, match=complaint):
            await harness.send("in", 0)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [({"checkpoint": "yes"}, "True or False"), ({"run_in": "thread"}, "run_in")],
)
def test_options_that_cannot_work_are_refused(options, complaint):
    with pytest.raises(UsageError, match=complaint):
        handling(lambda record, ctx: None, **options)

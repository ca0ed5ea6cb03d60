"""Handlers and combinations that are out of the ordinary."""

import pytest

from asyncstreams import Breaker, Limit, RecordError, Topology, UsageError
from asyncstreams.testing import Harness
from tests.flow.rig import Spy, always, dead, one_step, outputs, send_all


def rekeyed(stream):
    stream.key_by(lambda _: "all", name="by", key=str, value=int).map(lambda value: value).sink("out")


@pytest.mark.parametrize("options", [{"rate": Limit(1000)}, {"concurrency": 5}, {"breaker": Breaker()}], ids=min)
async def test_a_plain_first_step_with_a_limit_keeps_the_partitions_order_through_key_by(options):
    topology = Topology("t")
    rekeyed(topology.source("in", value=int).map(lambda value: value, **options))
    async with Harness(topology) as harness:
        await send_all(harness, range(9), key=lambda value: str(value // 3))
        assert outputs(harness) == list(range(9))


@pytest.mark.parametrize("waker", ["a", "b"])
async def test_a_crowd_of_timers_keeps_the_partitions_order_through_key_by(waker):
    def handle(record, ctx):
        ctx.emit(record.value)
        for number in range(100 if record.value == 0 else 0):
            ctx.schedule(str(number), after=1)

    topology = Topology("t")
    rekeyed(topology.source("in", value=int).process(handle, on_timer=lambda timer, ctx: None, name="timers"))
    async with Harness(topology) as harness:
        await harness.send("in", 0, "a", timestamp=0)
        for value, key in enumerate([waker, "a", "c"], 1):
            await harness.send("in", value, key, timestamp=5000, wait=False)
        await harness.advance()
        assert outputs(harness) == [0, 1, 2, 3]


def yields(*arguments):
    yield 1


async def yields_later(*arguments):
    yield 1


@pytest.mark.parametrize("function", [yields, yields_later])
@pytest.mark.parametrize("kind", ["for_each", "filter", "process", "on_timer"])
def test_a_generator_that_nothing_would_run_is_refused(kind, function):
    stream = Topology("t").source("in")
    with pytest.raises(UsageError, match="yield"):
        stream.process(print, on_timer=function, name="p") if kind == "on_timer" else getattr(stream, kind)(function)


class Odd(BaseException):
    pass


def raising(error):
    def fail(value):
        raise error

    return fail


async def test_generator_exit_from_a_handler_stops_the_app():
    async with Harness(one_step(Spy(always(GeneratorExit())))) as harness:
        with pytest.raises(RecordError, match="GeneratorExit"):
            await send_all(harness, [1])


async def test_what_is_no_exception_in_a_tenant_function_stops_the_app():
    async with Harness(one_step(Spy(), breaker=Breaker(key=raising(Odd())))) as harness:
        with pytest.raises(RecordError, match="Odd"):
            await send_all(harness, [1])


async def test_what_is_no_exception_in_a_timestamp_function_stops_the_app():
    topology = Topology("t")
    topology.source("in", value=int, timestamp=raising(Odd())).process(print, on_timer=print, name="p")
    async with Harness(topology) as harness:
        with pytest.raises(RecordError, match="Odd"):
            await send_all(harness, [1])


@pytest.mark.parametrize("options", [{"rate": Limit(1)}, {"concurrency": 1}], ids=min)
async def test_a_tenant_that_is_removed_while_its_record_waits_holds_up_no_other(options):
    tenants = dict.fromkeys(range(4), "host")
    async with Harness(one_step(Spy(seconds=1), breaker=Breaker(key=tenants.__getitem__), **options)) as harness:
        await send_all(harness, range(4))
        del tenants[1]
        await harness.advance(10)
        assert (outputs(harness), dead(harness)) == ([0, 2, 3], [1])

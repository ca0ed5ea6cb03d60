"""Odd records and odd calls give what they give at concurrency 1."""

import asyncio
import random
from contextvars import ContextVar

import pytest

from asyncstreams import Limit, Retry, Topology
from asyncstreams.testing import Harness


async def later(value):
    await asyncio.sleep(1)
    return value


async def mostly_at_once(number):
    if number % 13 == 0:
        async with asyncio.timeout(0.5 if number % 2 else 2):
            await asyncio.sleep(1)
    return number + 1 // (number % 17)


async def is_odd(number):
    return number % 2


def steps(failed):
    def fails_once(number):
        if number % 7 == 0 and number not in failed:
            failed.add(number)
            raise OSError
        return number

    return [
        lambda stream: stream.map(lambda number: number + 1),
        lambda stream: stream.map(later),
        lambda stream: stream.map(mostly_at_once),
        lambda stream: stream.map(mostly_at_once, timeout=0.7),
        lambda stream: stream.filter(is_odd),
        lambda stream: stream.filter(lambda number: number % 5),
        lambda stream: stream.for_each(lambda number: 1 / (number % 11)),
        lambda stream: stream.map(fails_once, retry=Retry(2, jitter=0)),
        lambda stream: stream.map(lambda number: later(number) if number % 29 == 0 else number),
    ]


def awkward(number):
    return {0: None, 1: "x" * 2_000_000, 2: object()}.get(number % 23, number)


async def outcome(seed, concurrency):
    chance = random.Random(seed)
    topology = Topology("app", dead_letter="dead", concurrency=concurrency)
    stream = topology.source("in", value=int, order=chance.choice(["key", "key", "partition"]))
    for step in chance.sample(steps(set()), chance.randrange(4)):
        stream = step(stream)
    stream.map(awkward).sink("out", value=chance.choice([object, object | None]))
    async with Harness(topology, partitions=2, start=10**12) as harness:
        for number in range(80):
            await harness.send(
                "in",
                chance.choices([number, None, b"{"], [20, 1, 1])[0],
                key=chance.choice([None, "", "a", "b", "c"]),
                timestamp=chance.choice([-1, number]),
                headers=chance.choice([None, {"h": "1", "asyncstreams.step": "x"}]),
                wait=chance.random() < 0.1,
            )
        await harness.advance(500)
        program = harness._launch.worker.programs[harness._plan.stages[0]]
        return (
            sorted(((str(r.key), r.partition, r.value, r.headers) for r in harness.read("out")), key=repr),
            {key: [r.value for r in harness.read("out") if r.key == key] for key in ("", "a", "b", "c")},
            sorted((each.id, each.step, each.error.partition(" 0x")[0]) for each in harness.dead_letters),
            [(each.name, each.done, each.failed) for each in [*program.sources.values(), *program.operators.values()]],
        )


@pytest.mark.parametrize("seed", range(40))
async def test_results_are_those_of_a_serial_run(seed):
    fast = await outcome(seed, 1000)
    assert fast == await outcome(seed, 1)
    assert fast[0] and fast[2]


async def test_a_call_that_waits_for_a_limit_at_once_lends_its_slot_and_stops_its_clock():
    limit = Limit(1, per=100)

    async def call(key):
        await limit.take(key=key)
        return key

    topology = Topology("app", concurrency=1)
    topology.source("in", value=str).map(call, timeout=5).sink("out")
    async with Harness(topology, partitions=1) as harness:
        for key in "aab":
            await harness.send("in", key, key=key)
        assert [record.value for record in harness.read("out", str)] == ["a", "b"]
        await harness.advance(101)
        assert [record.value for record in harness.read("out", str)] == ["a", "b", "a"]


async def test_calls_that_do_not_suspend_are_isolated_and_counted():
    seen = ContextVar("seen", default=False)

    async def call(number):
        before = seen.get()
        seen.set(True)
        return before

    topology = Topology("app")
    topology.source("in", value=int).map(call).sink("out")
    async with Harness(topology, partitions=1) as harness:
        for number in range(20):
            await harness.send("in", number, key="k", wait=False)
        await harness.advance()
        assert [record.value for record in harness.read("out")] == [False] * 20
        program = harness._launch.worker.programs[harness._plan.stages[0]]
        assert [step.latencies.count for step in program.operators.values() if step.name == "call"] == [20]

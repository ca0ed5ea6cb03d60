"""The step option `checkpoint=True`."""

import asyncio

import pytest

from asyncstreams import Hopping, Limit, Reject, Topology, UsageError
from asyncstreams.testing import Harness
from tests.checkpoints.rig import Paid, stored
from tests.flow.rig import outputs, send_all


def steps(calls):
    async def double(value: int) -> int:
        calls.append(value)
        return 2 * value

    def plain(value: int) -> int:
        calls.append(value)
        return -value

    async def repeat(value: int) -> list[int]:
        calls.append(value)
        return [value] * value

    async def batch(values: list[int]) -> list[int]:
        calls.extend(values)
        return [value + 10 for value in values]

    async def write(values: list[int]) -> None:
        calls.extend(values)

    options = {"checkpoint": True, "name": "paid"}
    return {
        "map": (lambda stream: stream.map(double, **options), [0, 2, 4]),
        "plain map": (lambda stream: stream.map(plain, **options), [-2, -1, 0]),
        "map in a thread": (lambda stream: stream.map(plain, run_in="thread", **options), [-2, -1, 0]),
        "filter": (lambda stream: stream.filter(double, **options), [1, 2]),
        "for_each": (lambda stream: stream.for_each(double, **options), [0, 1, 2]),
        "flat_map": (lambda stream: stream.flat_map(repeat, **options), [1, 2, 2]),
        "map_batch": (lambda stream: stream.map_batch(batch, size=2, **options), [10, 11, 12]),
        "map_batch without results": (lambda stream: stream.map_batch(write, size=2, **options), [0, 1, 2]),
    }


@pytest.mark.parametrize("kind", steps([]))
async def test_a_crash_in_a_later_step_does_not_repeat_it(kind):
    calls, up = [], asyncio.Event()
    add, expected = steps(calls)[kind]

    async def later(value):
        await up.wait()
        return value

    topology = Topology("app")
    add(topology.source("in", value=int)).map(later).sink("out")
    async with Harness(topology) as harness:
        await send_all(harness, range(3))
        await harness.advance(1)
        await harness.restart(crash=True)
        up.set()
        await harness.advance(1)
        assert sorted(outputs(harness)) == expected
        assert sorted(calls) == [0, 1, 2]
        assert stored(harness._cluster) == 0


async def test_a_replay_gets_the_stored_results_in_order_and_takes_no_token():
    paid, fixed = Paid(), False

    def later(result):
        if not fixed:
            raise Reject("a bug")
        return result

    topology = Topology("app", dead_letter="dead")
    items = topology.source("in", value=int).flat_map(range, name="split")
    items.map(paid.call, checkpoint=True, name="paid", rate=Limit(1, per=100)).map(later).sink("out")
    async with Harness(topology) as harness:
        await harness.send("in", 3, "k")
        await harness.advance(210)
        fixed = True
        assert await harness.replay() == 1
        assert outputs(harness) == [1, 2, 3]
        assert stored(harness._cluster) == 0


async def test_a_key_by_keeps_its_key_and_the_stage_behind_it_has_checkpoints_of_its_own():
    paid, up = Paid(), asyncio.Event()

    async def later(value):
        await up.wait()
        return value

    topology = Topology("app")
    keyed = topology.source("in", value=int).key_by(paid.call, checkpoint=True, name="by")
    keyed.map(paid.call, checkpoint=True, name="paid").map(later).sink("out")
    async with Harness(topology) as harness:
        await harness.send("in", 0, "k")
        await harness.restart(crash=True)
        up.set()
        await harness.advance(1)
        assert [(record.key, record.value) for record in harness.read("out", key=int)] == [(1, 2)]


async def test_a_result_that_is_too_large_gives_up_its_record_alone():
    topology = Topology("app", dead_letter="dead")

    def make(size: int) -> bytes:
        return bytes(size)

    topology.source("in", value=int).map(make, checkpoint=True, name="make").map(len).sink("out")
    async with Harness(topology) as harness:
        await send_all(harness, [2 << 20, 5])
        assert outputs(harness) == [5]
        assert "The checkpoint of step make takes 2,097,154 bytes, and the limit is" in harness.dead_letters[0].error


def test_the_type_of_the_result_must_be_known():
    with pytest.raises(UsageError, match="Annotate what it returns"):
        Topology("app").source("in", value=int).map(lambda value: value, checkpoint=True, name="paid")


async def test_an_app_without_checkpoints_has_no_topic_for_them():
    topology = Topology("app")
    topology.source("in", value=int).map(Paid().call, checkpoint=False).sink("out")
    async with Harness(topology) as harness:
        assert "app.in.checkpoints" not in harness._cluster.topics()


def test_a_step_with_the_option_needs_a_name():
    with pytest.raises(UsageError, match="needs name="):
        Topology("app").source("in", value=int).map(Paid().call, checkpoint=True)


async def test_each_final_window_has_its_own_checkpoint_and_keeps_it_through_a_crash():
    paid, up = Paid(), asyncio.Event()

    async def later(value):
        await up.wait()
        return value

    topology = Topology("app")
    windows = topology.source("in", value=int).window(Hopping(10, 5)).count(name="count").final()
    windows.map(paid.call, checkpoint=True, name="paid").map(later).sink("out")
    async with Harness(topology) as harness:
        await harness.send("in", 0, "k", timestamp=1_700_000_001_000)
        await harness.send("in", 0, "later", timestamp=1_700_000_100_000)
        await harness.restart(crash=True)
        up.set()
        await harness.advance(1)
        assert outputs(harness) == [1, 2]
        assert stored(harness._cluster) == 0


@pytest.mark.parametrize("shown", ["values", "records", "windows"])
@pytest.mark.parametrize(("later", "calls"), [(0, [1]), (2, [1, 1, 2, 3])])
async def test_a_replay_after_a_total_gets_the_old_result_only_for_the_old_total(shown, later, calls):
    made, is_broken = [], [True]

    async def call(given) -> int:
        made.append(given if shown == "values" else given.value)
        return made[-1]

    def check(count: int) -> int:
        if is_broken:
            raise Reject("a bug")
        return count

    topology = Topology("app", dead_letter="dead")
    source = topology.source("in", value=int)
    counts = (source.window(Hopping(60, 60)) if shown == "windows" else source).count(name="counts").changes()
    called = (counts.records() if shown == "records" else counts).map(call, checkpoint=True, name="call")
    latest = called.map(check).to_table(name="latest")
    async with Harness(topology) as harness:
        for _ in range(1 + later):
            await harness.send("in", 1, key="k", timestamp=1_700_000_000_000)
            is_broken.clear()
        await harness.replay()
        assert (await harness.get(latest, "k"), made) == (1 + later, calls)

"""Joins, stops and crashes, as the records of a running app feel them."""

import asyncio
from contextlib import asynccontextmanager
from itertools import cycle

import pytest

from asyncstreams import Store, Topology, UsageError
from asyncstreams._broker.protocol import Partition
from asyncstreams._cli.top import render
from asyncstreams._observe.metrics import exposition
from tests.runtime.apps import instant, noting, passing, summing
from tests.runtime.fleet import now, until
from tests.support.checkers import ExactlyOnce, KeyOrder, NoLoss, SerialResults

KEYS = [f"k{number}" for number in range(40)]
CHANGELOG = "app.sums.changelog"


def after(seconds):
    async def carry(request):
        await asyncio.sleep(seconds)
        return request.apply()

    return carry


def reading_slowly(worker):
    """Fifty changelog records take it a second."""
    worker.network.always("read", after(1))
    return worker


def timing(fleet, waits):
    """A handler that notes how long each record has waited for it."""

    async def call(id):
        waits.append(now() - fleet.inputs[id].at)
        return id

    return call


@asynccontextmanager
async def traffic(fleet):
    async def trickle():
        for key in cycle(KEYS):
            fleet.send(key)
            await asyncio.sleep(0.1)

    sending = asyncio.create_task(trickle())
    try:
        yield
    finally:
        sending.cancel()
    await fleet.drained()


async def with_state(fleet, topology, **settings):
    """A worker with two tasks, whose changelogs hold some 300 records each."""
    fleet.cluster.create_topic("in", 2)
    worker = fleet.start(topology, **settings)
    fleet.send(*KEYS, *(f"stored{number}" for number in range(600)))
    await fleet.drained()
    return worker


def have_caught_up(*workers):
    copies = [worker.app.status().standbys for worker in workers]
    return all(len(each) == 1 and each[0].lag == 0 and not each[0].incoming for each in copies)


def check_exact(fleet):
    fleet.history().check(KeyOrder(repeats=False), NoLoss(), ExactlyOnce(), SerialResults())


async def test_a_task_moves_only_when_its_new_worker_has_caught_up(fleet):
    waits = []
    topology = summing(timing(fleet, waits))
    home = await with_state(fleet, topology)
    waits.clear()
    async with traffic(fleet):
        visitor = reading_slowly(fleet.start(topology))
        await asyncio.sleep(3)
        status = visitor.app.status()
        assert (len(home.tasks), status.ready, status.verdict.kind) == (2, False, "restore")
        assert [(each.incoming, each.caught_up, each.lag > 50) for each in status.standbys] == [(True, False, True)]
        await until(lambda: visitor.app.status().standbys[0].caught_up)
        visitor.network.always("read", None)
        await until(lambda: visitor.tasks, within=2)
        await asyncio.sleep(2)
    assert max(waits) < 0.2
    assert (len(home.tasks), home.app.status().standbys, visitor.app.status().ready) == (1, (), True)
    check_exact(fleet)


@pytest.mark.parametrize("ending", ["stop", "crash"])
async def test_the_worker_with_the_standby_takes_over_without_a_restore(fleet, ending):
    topology = summing(instant, standby_replicas=1)
    first = await with_state(fleet, topology)
    second = fleet.start(topology)
    await until(lambda: second.tasks and have_caught_up(first, second))
    fleet.send(*(f"later{number}" for number in range(600)))
    await fleet.drained()
    await until(lambda: have_caught_up(first, second))
    reading_slowly(second)
    began = now()
    await getattr(first, ending)()
    await until(lambda: len(second.tasks) == 2, within=5)
    assert now() - began < 1.5
    fleet.send(*KEYS, *(f"later{number}" for number in range(600)))
    await fleet.drained()
    check_exact(fleet)


async def test_records_that_waited_for_a_takeover_are_in_its_first_commit(fleet):
    topology = summing(instant, standby_replicas=1, commit_interval=5)
    first = await with_state(fleet, topology)
    second = fleet.start(topology)
    await until(lambda: second.tasks and have_caught_up(first, second))
    await asyncio.sleep(10)
    second.network.always("fetch", after(0.2))
    fleet.send(*KEYS)
    await first.crash()
    await until(lambda: len(second.tasks) == 2, within=1)
    moved = {each.id for each in fleet.inputs if each.partition == second.tasks[1].id}
    await until(lambda: moved <= {output.id for output in fleet.history().outputs}, within=2)


async def test_the_lag_of_a_standby_that_is_stuck_shows_in_the_metrics_and_in_top(fleet):
    topology = summing(instant, standby_replicas=1)
    first = await with_state(fleet, topology)
    second = fleet.start(topology)
    await until(lambda: second.tasks and have_caught_up(first, second))
    second.network.always("read", after(1000))
    fleet.send(*KEYS)
    await asyncio.sleep(10)
    status, reading = second._observer.survey()
    [copy] = status.standbys
    assert (copy.lag > 10, copy.caught_up) == (True, False)
    sample = f'asyncstreams_standby_lag_records{{group="app",partition="{copy.partition}",topic="in"}} {copy.lag}.0'
    assert sample in exposition(status, reading).decode()
    assert f"1 standby  lag {copy.lag}" in render(status, 100)
    await second.crash()


async def test_a_standby_that_was_cut_off_for_longer_than_tombstones_last_does_not_revive_a_key(fleet):
    seen = Store("seen", int)

    def toggle(record, ctx):
        state = ctx.state(seen)
        ctx.emit([record.value, state.get()])
        state.set(1) if state.get() is None else state.delete()

    topology = Topology("app", standby_replicas=1)
    topology.source("in", value=int).process(toggle, stores=[seen]).sink("out")
    fleet.cluster.create_topic("in", 1)
    fleet.cluster.create_topic("app.seen.changelog", 1, {"cleanup.policy": "compact", "delete.retention.ms": "4000"})
    first = fleet.start(topology)
    fleet.send("a")
    await fleet.drained()
    second = fleet.start(topology)
    await until(lambda: second.worker.started.is_set() and have_caught_up(second))
    second.network.once("read", after(10))
    fleet.send("a", "b")
    await asyncio.sleep(8)
    fleet.cluster.compact(Partition("app.seen.changelog", 0), tombstones=False)
    await until(lambda: have_caught_up(second))
    await first.crash()
    fleet.send("a")
    await fleet.drained()
    assert fleet.read()[-1] == [3, None]


@pytest.mark.parametrize("value", [-1, 1.5, True, "one"])
def test_standby_replicas_is_a_count(value):
    with pytest.raises(UsageError, match="standby_replicas must be a whole number, 0 or more"):
        Topology("app", standby_replicas=value)


async def test_a_standby_leaves_out_an_open_transaction(fleet):
    topology = summing(instant, standby_replicas=1)
    first = await with_state(fleet, topology)
    second = fleet.start(topology)
    await until(lambda: second.tasks and have_caught_up(first, second))
    first.network.always("commit_transaction", after(1000))
    fleet.send(*KEYS)
    await asyncio.sleep(5)
    changelog = Partition(CHANGELOG, first.tasks[0].number)
    assert fleet.cluster.end_offset(changelog) < fleet.cluster.end_offset(changelog, committed=False)
    await first.crash()
    await fleet.drained()
    check_exact(fleet)


@pytest.mark.parametrize(("timeout", "in_time"), [(60, True), (4, False)])
async def test_a_stopping_worker_works_on_while_its_successor_catches_up(fleet, timeout, in_time):
    waits = []
    topology = summing(timing(fleet, waits), shutdown_timeout=timeout)
    first = await with_state(fleet, topology)
    second = reading_slowly(fleet.start(topology))
    await until(lambda: second.app.status().standbys)
    waits.clear()
    async with traffic(fleet):
        began = now()
        first.worker.stop()
        await asyncio.sleep(1)
        assert (first.app.status().verdict.kind, len(first.tasks)) == ("stopping", 2)
        await first.stop()
        assert now() - began <= timeout
        await until(lambda: len(second.tasks) == 2)
    assert (max(waits) < 2.5) == in_time  # The takeover itself reads once more.
    check_exact(fleet)


async def test_workers_that_all_stop_at_once_wait_for_nobody(fleet):
    topology = summing(instant)
    first = await with_state(fleet, topology)
    second = fleet.start(topology)
    await until(lambda: second.tasks)
    began = now()
    await asyncio.gather(reading_slowly(first).stop(), reading_slowly(second).stop())
    assert now() - began < 1


@pytest.mark.parametrize("app", [passing, summing])
async def test_tasks_that_stay_run_through_a_long_rebalance_and_one_that_moves_repeats_nothing(fleet, app):
    waits = []
    topology = app(timing(fleet, waits))
    first = await with_state(fleet, topology)
    second = fleet.start(topology)
    await until(lambda: second.tasks)
    slow = fleet.start(topology)
    await until(lambda: slow.app.status().workers == 3)
    waits.clear()
    async with traffic(fleet):
        slow.network.once("join", after(20))
        fleet.cluster.rebalance("app")
        await asyncio.sleep(15)
        assert first.app.status().verdict.kind == "rebalance"
        assert len(fleet.read()) >= len(fleet.inputs) - 12  # All but the last commit interval's.
        await until(first.worker.membership.stable.is_set)
        await first.stop()
        await until(lambda: slow.tasks)
    assert max(waits) < 0.5
    assert len(waits) == len(fleet.inputs) - 640
    fleet.history().check(KeyOrder(repeats=False), NoLoss(), ExactlyOnce())


async def test_a_worker_that_the_group_has_dropped_stops_finishing_records(fleet):
    waits = []
    worker = await with_state(fleet, passing(timing(fleet, waits)))
    worker.network.once("join", after(10))
    group = fleet.cluster.group("app")
    group.remove(*group.members.values())
    await asyncio.sleep(1)
    waits.clear()
    fleet.send(*KEYS)
    await fleet.drained()
    assert min(waits) > 8


async def test_calls_survive_when_a_worker_misses_the_terms_of_a_generation(fleet):
    calls = []
    topology = passing(noting(calls, lambda id: asyncio.sleep(30 if 640 <= id < 680 else 0)))
    first = await with_state(fleet, topology)
    second = fleet.start(topology)
    await until(lambda: second.tasks)
    fleet.send(*KEYS)
    second.network.once("sync", after(2))
    fleet.cluster.rebalance("app")
    await asyncio.sleep(1)
    fleet.send(*(f"quick{number}" for number in range(20)))
    fleet.cluster.rebalance("app")
    await fleet.drained()
    assert first.worker.membership.rebalances > second.worker.membership.rebalances
    assert len(calls) == len(fleet.inputs)


async def test_the_file_of_a_task_that_has_moved_is_deleted_after_ten_minutes_unless_it_is_a_standby(fleet, tmp_path):
    def files(number):
        return len(list((tmp_path / str(number)).rglob("*.sqlite")))

    topology = summing(instant)
    first = await with_state(fleet, topology)
    second = fleet.start(topology)
    await until(lambda: second.tasks)
    await asyncio.sleep(590)
    assert files(0) == 2
    await asyncio.sleep(80)
    assert (files(0), files(1)) == (1, 1)

    third = fleet.start(topology, standby_replicas=2)
    await until(lambda: have_caught_up(first, second))
    await asyncio.sleep(700)
    assert (files(0), files(1), files(2), len(third.app.status().standbys)) == (2, 2, 2, 2)

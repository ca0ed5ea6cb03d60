"""Stale leaders, quotas and silent connections under a running worker."""

import asyncio

import pytest

from asyncstreams import Retry, Store, Topology
from asyncstreams._broker.protocol import Committed, Partition
from asyncstreams._observe.observer import Observer
from asyncstreams._task.committer import Stale
from tests.runtime.apps import instant, passing, summing
from tests.runtime.fleet import now, until
from tests.support.checkers import ExactlyOnce, KeyOrder, NoLoss, SerialResults

IN = Partition("in", 0)
EXACT = (KeyOrder(repeats=False), NoLoss(), ExactlyOnce(), SerialResults())
BLOBS = Store("blobs", str)


def verdict(member):
    return Observer(member.worker).status().verdict


@pytest.fixture(autouse=True)
def _source(fleet):
    fleet.cluster.create_topic("in", 1)


async def test_a_log_that_a_stale_leader_shows_short_is_not_read_again(fleet):
    fleet.send(*"ab" * 5)
    first = fleet.start(summing(instant))
    await until(lambda: fleet.offset() == 10)
    second = fleet.start(summing(instant))
    second.broker.strand([IN], believed=True)
    fleet.send(*"ab" * 5)
    await until(lambda: fleet.offset() == 20)
    await first.stop()
    await asyncio.sleep(20)
    assert "in[0] ends at 10, though it was read to 20, so its leader is stale" in verdict(second).summary
    assert second.network.seen["init_producer"] == 1

    second.broker.reunite()
    fleet.send("a")
    await until(lambda: fleet.offset() == 21)
    fleet.history().check(*EXACT)


async def test_a_join_waits_for_rows_that_a_stale_leader_hides(fleet):
    fleet.cluster.create_topic("rows", 1)
    fleet.cluster.append(Partition("rows", 0), b"a", b"7", 0)
    fleet.send("a")
    topology, matches = Topology("app"), []
    rows = topology.table("rows", value=int)
    topology.source("in").left_join(rows).for_each(lambda pair: matches.append(pair[1]))
    member = fleet.start(topology)

    async def stranded_first(request):
        member.broker.strand([Partition("rows", 0)], believed=True, behind=1)
        member.network.always("fetch", None)
        return request.apply()

    member.network.always("fetch", stranded_first)
    await asyncio.sleep(20)
    member.broker.reunite()
    await until(lambda: matches)
    assert matches == [7]


async def test_a_spare_worker_does_not_hide_that_all_records_are_parked(fleet):
    async def down(value):
        raise ConnectionError

    topology = Topology("app")
    topology.source("in", overflow="park").map(down, retry=Retry(None, delay=3600, max_delay=3600)).sink("out")
    fleet.send("a")
    members = [fleet.start(topology), fleet.start(topology)]
    await asyncio.sleep(20)
    [owner] = [member for member in members if member.tasks]
    assert "Nothing finishes, with 1 record parked" in verdict(owner).summary


async def test_takeovers_that_get_nowhere_slow_down(fleet):
    member = fleet.start(summing(instant))
    fleet.send("a")
    await until(lambda: fleet.offset() == 1)

    async def beyond_the_end(request):
        return [(cursor, sighting._replace(beyond=True)) for cursor, sighting in request.apply()]

    member.network.always("fetch", beyond_the_end)
    fleet.send("a")
    await asyncio.sleep(20)
    assert 5 < member.network.seen["init_producer"] < 15
    member.network.always("fetch", None)
    await fleet.drained()
    fleet.history().check(*EXACT)


async def test_a_topic_made_again_is_read_from_its_start_though_it_has_outgrown_the_commit(fleet):
    member = fleet.start(passing(instant))
    fleet.send("a", "b")
    await until(lambda: fleet.offset() == 2)
    late = fleet.cluster.committed("app", IN)
    fleet.cluster.delete_topic("in")
    fleet.cluster.create_topic("in", 1)
    fleet.cluster.set_committed("app", IN, late)
    fleet.send(*"abcde")
    member.worker.membership.lifecycles[IN].end(Stale("its topic has another id"))
    await fleet.drained()


async def test_offsets_copied_from_another_cluster_are_kept(fleet):
    member = fleet.start(passing(instant))
    fleet.send("a", "b")
    await until(lambda: fleet.offset() == 2)
    await member.stop()
    copied = fleet.cluster.committed("app", IN)
    fleet.cluster.delete_topic("in")
    fleet.cluster.create_topic("in", 1)
    fleet.cluster.append(IN, b"a", b"0", 0)
    fleet.cluster.append(IN, b"b", b"1", 0)
    fleet.cluster.set_committed("app", IN, Committed(*copied))
    fleet.send("c")
    fleet.start(passing(instant))
    await until(lambda: fleet.offset() == 3)
    assert fleet.read() == [0, 1, 2]


def bulky(where):
    """Writes a kilobyte for each record."""

    def handle(record, ctx):
        if where == "state":
            ctx.state(BLOBS).set("x" * 1000)
        else:
            ctx.emit("x" * 1000)

    topology = Topology("app", guarantee="exactly_once" if where == "transaction" else "at_least_once")
    topology.source("in", value=int).process(handle, stores=[BLOBS] if where == "state" else []).sink("out", value=str)
    return topology


@pytest.mark.parametrize("where", ["output", "transaction", "state"])
async def test_commits_go_on_under_a_quota_and_the_verdict_names_it(fleet, where):
    fleet.send(*map(str, range(4000)))
    member = fleet.start(bulky(where))
    member.broker.throttle(100_000)
    began, commits = now(), {0, None}
    while fleet.offset() != 4000:
        await until(lambda: fleet.offset() not in commits, within=15)
        commits.add(fleet.offset())
        if 10 < now() - began < 30:
            assert "producer_byte_rate" in verdict(member).summary
    assert now() - began < 50  # The quota alone asks for 40 s.
    await asyncio.sleep(10)
    assert "caught up" in verdict(member).summary


async def test_a_worker_is_not_caught_up_while_its_outputs_wait(fleet):
    member, released = fleet.start(passing(instant)), asyncio.Event()

    async def stalled(request):
        await released.wait()
        return request.apply()

    await until(lambda: fleet.offset() == 0)
    member.network.always("send", stalled)
    fleet.send("a")
    await asyncio.sleep(0.5)
    assert "has results to commit" in verdict(member).summary
    await asyncio.sleep(5)
    assert (verdict(member).kind, verdict(member).summary[:19]) == ("broker", "A commit has waited")
    released.set()
    await until(lambda: "caught up" in verdict(member).summary)


async def test_the_verdict_names_a_stale_leader_and_too_few_replicas(fleet):
    member = fleet.start(passing(instant))
    await until(lambda: fleet.offset() == 0)
    member.broker.strand([Partition("out", 0)])
    fleet.send("a")
    await until(lambda: "out[0] has no leader, or a stale one" in verdict(member).summary)
    member.broker.reunite()
    await fleet.drained()
    for _ in range(5):
        member.broker._link.holdups.note_replicas(Partition("out", 0), "NOT_ENOUGH_REPLICAS")
        await asyncio.sleep(1)
    assert "too few in-sync replicas" in verdict(member).summary
    assert "min.insync.replicas" in verdict(member).remedy


async def test_silent_connections_cost_one_timeout_and_no_record(fleet):
    member = fleet.start(summing(instant))
    fleet.send("a")
    await until(lambda: fleet.offset() == 1)
    fleet.send("a", "b")
    await asyncio.sleep(0.1)
    member.broker.silence()
    await until(lambda: fleet.offset() == 3, within=7)
    fleet.history().check(*EXACT)


async def test_short_restores_run_side_by_side(fleet):
    fleet.cluster.grow_topic("in", 12)
    first = fleet.start(summing(instant))
    fleet.send(*map(str, range(100)))
    await fleet.drained()
    await first.stop()
    second, reading, released = fleet.start(summing(instant)), set(), asyncio.Event()

    async def gate(request):
        if request.partition.topic.endswith(".changelog"):
            reading.add(request.partition)
            await released.wait()
        return request.apply()

    second.network.always("read", gate)
    await until(lambda: len(reading) == 12)
    released.set()
    fleet.send(*map(str, range(100)))
    await fleet.drained()
    fleet.history().check(*EXACT)

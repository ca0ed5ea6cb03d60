"""Watermarks cost in step with the records, and still arrive: in commits, or in the log where that is needed."""

import asyncio

import pytest

from asyncstreams import Topology, Tumbling
from asyncstreams._broker.memory import MemoryCluster
from asyncstreams._broker.protocol import Partition
from asyncstreams._formats import progress, stamps
from asyncstreams.testing import Harness
from tests.runtime.fleet import EPOCH, now, until

REPARTITION = "app.by-page.repartition"


def views(seconds=2, idle=None, work=None, page=lambda id: f"page {id}"):
    topology = Topology("app")
    pages = topology.source("in", value=int, idle=idle).key_by(page, name="by-page", key=str)
    windows = (pages.for_each(work) if work else pages).window(Tumbling(seconds))
    windows.count(name="views").final().map(lambda window: window.value).sink("out", value=int)
    windows.late().sink("late")
    return topology


def internal_offsets(cluster):
    own = {topic: count for topic, count in cluster.topics().items() if topic.startswith("app.")}
    return sum(cluster.end_offset(Partition(topic, n)) for topic, count in own.items() for n in range(count))


def logged_watermarks(cluster, number):
    return sum(map(stamps.is_watermark, cluster.records(Partition(REPARTITION, number))))


async def test_offsets_follow_the_records_and_end_with_them(fleet):
    partitions, seconds = 24, 6
    fleet.cluster.create_topic("in", partitions)
    workers = [fleet.start(views(idle=3)) for _ in range(3)]
    await until(lambda: all(len(worker.tasks) == 2 * partitions // 3 for worker in workers))
    before = internal_offsets(fleet.cluster)
    for id in range(partitions * seconds):
        fleet.cluster.append(Partition("in", id % partitions), b"ada", b"%d" % id, fleet.wall())
        await asyncio.sleep(1 / partitions)
    await until(lambda: sum(fleet.read()) == partitions * seconds, within=12)
    assert (internal_offsets(fleet.cluster) - before) / (partitions * seconds) < 7
    before = internal_offsets(fleet.cluster)
    await asyncio.sleep(5)
    assert (internal_offsets(fleet.cluster), fleet.read("late")) == (before, [])


@pytest.mark.parametrize("metadata", [4096, 100], ids=["in commits", "with no room in commits"])
async def test_a_window_closes_within_three_commits_of_a_record_for_another_partition(fleet, metadata):
    fleet.cluster = MemoryCluster(metadata_limit=metadata)
    fleet.cluster.create_topic("in", 4)

    workers = [fleet.start(views(page=lambda id: "ad"[id])) for _ in range(2)]
    fleet.send("ada")
    await until(lambda: all(len(worker.tasks) == 4 for worker in workers))
    await asyncio.sleep(10.1)
    fleet.send("ada", timestamp=EPOCH + 2000)
    sent = now()
    await until(fleet.read, within=6)
    assert now() - sent <= 3
    assert [bool(logged_watermarks(fleet.cluster, n)) for n in range(4)] == [metadata == 100] * 4


async def test_a_commit_counts_only_after_the_records_that_it_covers(fleet):
    async def dawdle(_):
        await asyncio.sleep(1)

    fleet.cluster.create_topic("in", 4)
    for id in range(24):  # One partition's records are all written before the next one's, and those are older.
        fleet.cluster.append(Partition("in", id // 6), b"ada", b"%d" % id, EPOCH - 1000 * (id // 6 * 10 + 5 - id % 6))
    fleet.cluster.append(Partition("in", 0), b"ada", b"24", EPOCH + 10_000)
    fleet.start(views(work=dawdle, page=lambda _: "home"), buffer_records=1)
    await until(lambda: sum(fleet.read()) + len(fleet.read("late")) == 24)
    assert fleet.read("late") == []


async def test_a_task_whose_commit_is_the_first_releases_gets_watermarks_in_its_partition(fleet):
    fleet.cluster.create_topic("in", 2)
    worker = fleet.start(views())
    await until(lambda: len(worker.tasks) == 4)
    await asyncio.sleep(5)
    old = Partition(REPARTITION, 1)
    commit = fleet.cluster.committed("app", old)
    metadata = progress.encode(progress.Progress(commit.offset), b"")
    fleet.cluster.set_committed("app", old, commit._replace(metadata=metadata))
    await until(lambda: logged_watermarks(fleet.cluster, 1) == 2, within=5)
    assert logged_watermarks(fleet.cluster, 0) == 0


async def test_a_backfill_leaves_watermarks_in_the_log():
    async with Harness(views(page=lambda _: "home"), partitions=2, start=EPOCH) as harness:
        for id in range(40):
            await harness.send("in", id, key="ada", wait=False)
        await harness.advance()
        assert all(logged_watermarks(harness._cluster, number) for number in range(2))


async def test_idle_time_of_one_partition_makes_an_old_record_of_another_late():
    async with Harness(views(idle=1), partitions=2, start=EPOCH) as harness:
        await harness.send("in", 0, key="ada", partition=0)
        await harness.advance(100)
        await harness.send("in", 1, key="bo", partition=1, timestamp=EPOCH + 50_000)
        assert [record.value for record in harness.read("late")] == [1]

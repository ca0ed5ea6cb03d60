"""Turns of events that the simulation does not draw: slow clients, mixed deploys, lost offsets and deleted topics."""

import asyncio
import re

import pytest

from asyncstreams import AsyncStreamsError, Retry, Topology, UsageError
from asyncstreams._broker.memory.producer import MemoryProducer
from asyncstreams._broker.protocol import Committed, Partition
from asyncstreams._cli.topics import internal_topics
from asyncstreams._formats import progress
from asyncstreams._topics.layout import Layout
from tests.runtime.apps import instant, passing, summing
from tests.runtime.fleet import until
from tests.support.checkers import NoLoss


async def test_a_task_that_starts_while_the_stuck_producer_closes_loses_no_output(fleet, monkeypatch):
    async def hang(request):
        await asyncio.Event().wait()

    async def close_slowly(_):
        await asyncio.sleep(0.5)

    monkeypatch.setattr(MemoryProducer, "close", close_slowly)
    fleet.cluster.create_topic("in", 1)
    worker = fleet.start(passing(instant))
    await until(lambda: fleet.offset() == 0)
    worker.network.once("send", hang)
    fleet.send("a", "b")
    await until(worker.network.is_spent)
    group = fleet.cluster.group("app")
    group.remove(*group.members.values())
    await until(lambda: fleet.offset() == 2)
    fleet.history().check(NoLoss())


async def test_a_task_whose_repartition_is_trimmed_under_it_goes_on_from_the_groups_commit(fleet):
    called, cluster, partition = [], fleet.cluster, Partition("app.by.repartition", 0)
    topology = Topology("app")
    topology.source("in", value=int).key_by(lambda _: "k", name="by", key=str).for_each(called.append)
    cluster.create_topic("in", 1)
    fleet.start(topology)
    fleet.send("a")
    await until(lambda: called)
    first = next(record for record in cluster.records(partition) if record.value == b"0")
    await asyncio.sleep(5)

    # What a worker finds when it wakes, after another has owned its task.
    offsets = [cluster.append(partition, b"k", b"%d" % id, first.timestamp, first.headers) for id in (1, 2, 3)]
    cluster.set_committed("app", partition, Committed(offsets[2], ""))
    cluster.trim(partition, offsets[1])
    await until(lambda: 3 in called)
    assert called == [0, 3]


async def down(id):
    raise OSError("down")


def parked(fleet, number):
    commit = fleet.cluster.committed("app", Partition("in", number))
    return progress.decode_summary(commit.metadata).parked if commit else 0


async def test_workers_that_park_hold_no_tasks_beside_those_that_do_not(fleet):
    fleet.cluster.create_topic("in", 2)
    old = fleet.start(summing(instant, "park"))
    await until(lambda: len(old.tasks) == 2)
    await asyncio.sleep(1)
    new = fleet.start(summing(instant))
    await until(lambda: new.tasks)
    assert not old.tasks


async def test_a_worker_that_does_not_park_never_commits_over_parked_records(fleet):
    fleet.cluster.create_topic("in", 1)
    waiting = fleet.start(summing(instant))
    await until(lambda: waiting.tasks)
    await asyncio.sleep(1)
    parking = fleet.start(summing(down, "park", Retry(None, delay=1), buffer_records=5))
    await until(lambda: parking.tasks)
    fleet.send(*["k"] * 50)
    await until(lambda: fleet.offset() and parked(fleet, 0))
    await parking.crash()

    await until(waiting.task.done)
    fleet.expect_failure(waiting)
    with pytest.raises(AsyncStreamsError, match=r"records wait in app\.in\.parked"):
        waiting.task.result()
    assert parked(fleet, 0)
    assert fleet.read() == []


def rekeying(call):
    topology = Topology("app")
    topology.source("in", value=int).key_by(str, name="by", key=str).map(call, retry=Retry(None, delay=1)).sink("out")
    return topology


async def test_a_worker_that_has_stood_by_checks_for_stranded_records_again(fleet):
    fleet.cluster.create_topic("in", 1)
    first = fleet.start(rekeying(down))
    await until(lambda: first.tasks)
    await first.stop()
    fleet.expect_failure(changed := fleet.start(passing(instant)))
    await until(lambda: changed.tasks)
    await asyncio.sleep(1)
    restarted = fleet.start(rekeying(down))
    await until(lambda: restarted.tasks)
    fleet.send("k")
    await until(lambda: fleet.offset() == 1)
    await restarted.crash()

    await until(changed.task.done)
    assert "records wait in app.by.repartition" in str(changed.task.exception())


async def test_records_whose_commit_has_no_markers_yet_count_as_stranded(fleet):
    fleet.cluster.create_topic("in", 1)
    old = fleet.start(rekeying(down))
    await until(lambda: fleet.offset() == 0)
    fleet.cluster.marker_delay = 20
    fleet.send("k")
    await until(lambda: old.network.seen["commit_transaction"] > 1)
    await old.crash()

    fleet.expect_failure(changed := fleet.start(passing(instant)))
    with pytest.raises(AsyncStreamsError, match=r"records wait in app\.by\.repartition"):
        await changed.started()


@pytest.mark.parametrize("offset_reset", ["earliest", "latest"])
async def test_a_topic_that_is_made_again_and_fills_at_once_is_read_from_its_start(fleet, offset_reset):
    async def fill_first(request):
        fleet.send("c", "d", "e")
        return request.apply()

    fleet.cluster.create_topic("in", 1)
    worker = fleet.start(passing(instant, offset_reset=offset_reset))
    await until(lambda: fleet.offset() == 0)
    fleet.send("a", "b")
    await until(lambda: fleet.offset() == 2)
    worker.network.once("start_offsets", fill_first)
    fleet.cluster.delete_topic("in")
    fleet.cluster.create_topic("in", 1)
    await until(lambda: fleet.offset() == 3)
    assert sorted(fleet.read()) == [0, 1, 2, 3, 4]


async def test_a_source_that_the_leader_did_not_see_is_asked_for_again(fleet):
    fleet.cluster.create_topic("in", 1)
    worker = fleet.start(passing(instant))
    await until(lambda: worker.tasks)
    fleet.cluster.delete_topic("in")
    fleet.cluster.rebalance("app")
    await until(lambda: not worker.tasks, within=5)
    fleet.cluster.create_topic("in", 1)
    fleet.send("k")
    await fleet.drained()
    assert fleet.read() == [0]


async def test_a_changelog_that_was_deleted_is_reported(fleet, caplog):
    fleet.cluster.create_topic("in", 1)
    first = fleet.start(summing(instant))
    await first.started()
    await first.stop()
    fleet.cluster.delete_topic("app.sums.changelog")
    await fleet.start(summing(instant)).started()
    assert "app.sums.changelog was deleted" in caplog.text


def test_reset_takes_the_replay_topics_even_if_it_is_not_told_of_the_dead_letters():
    plan, settings = passing(instant)._compile({}, {})
    layout = Layout(plan, settings, {"in": 1, "app.in.replay": 1})
    assert list(internal_topics(layout, settings)) == ["app.controls.manifest", "app.in.replay"]


async def test_a_key_by_is_refused_while_aborted_records_are_read(fleet):
    topology = Topology("app", isolation_level="read_uncommitted")
    topology.source("in", value=int).key_by(str, name="by", key=str).count(name="n")
    fleet.cluster.create_topic("in", 1)
    worker = fleet.start(topology)
    fleet.expect_failure(worker)
    with pytest.raises(UsageError, match="Leave isolation_level unset"):
        await worker.started()
    assert fleet.cluster.topics() == {"in": 1}


async def test_event_time_is_not_left_to_the_clusters_timestamp_type(fleet):
    topology = Topology("app")
    topology.source("in", value=int).key_by(str, name="by", key=str).count(name="n")
    fleet.cluster.create_topic("in", 1)
    await fleet.start(topology).started()
    config = fleet.cluster.topic_config("app.by.repartition")
    assert config["message.timestamp.type"] == "CreateTime"

    fleet.cluster.create_topic("other.by.repartition", 1, config | {"message.timestamp.type": "LogAppendTime"})
    fleet.expect_failure(worker := fleet.start(topology, group="other"))
    with pytest.raises(AsyncStreamsError, match=r"would lose event time\. Set it to CreateTime"):
        await worker.started()


async def test_latest_skips_nothing_in_a_matching_topic_that_came_while_no_worker_ran(fleet):
    topology = Topology("app", offset_reset="latest")
    topology.source(re.compile("in.*"), value=int).sink("out")
    fleet.cluster.create_topic("in", 1)
    fleet.send("old")
    worker = fleet.start(topology)
    await until(lambda: fleet.offset() == 1)
    await worker.stop()
    fleet.cluster.create_topic("in-2", 1)
    fleet.send("new", topic="in-2")
    fleet.start(topology)
    await until(lambda: fleet.offset(topic="in-2") == 1)
    assert fleet.read() == [1]


async def test_state_that_has_outlived_its_offsets_is_reported(fleet, caplog):
    fleet.cluster.create_topic("in", 1)
    fleet.send("k")
    first = fleet.start(summing(instant))
    await fleet.drained()
    await first.stop()
    assert "no committed offset" not in caplog.text

    fleet.cluster.group("app").offsets.forget()
    second = fleet.start(summing(instant))
    await until(lambda: second.tasks)
    assert "in[0] has no committed offset, though its task has state" in caplog.text


async def test_until_caught_up_does_not_wait_for_a_matched_topic_that_is_deleted(fleet):
    async def stuck(id):
        await asyncio.sleep(1000 if id else 0)
        return id

    topology = Topology("app", until_caught_up=True)
    topology.source(re.compile("in.*"), value=int).map(stuck).sink("out")
    for topic in "in", "in-2":
        fleet.cluster.create_topic(topic, 1)
        fleet.send("k", topic=topic)
    worker = fleet.start(topology)
    await until(lambda: fleet.offset() == 1)
    fleet.cluster.delete_topic("in-2")
    await until(worker.task.done)
    assert fleet.read() == [0]


async def test_a_worker_that_is_aborted_while_it_closes_keeps_no_file_open(fleet, tmp_path):
    topology = summing(instant)
    topology.global_table("table")
    for topic in "in", "table":
        fleet.cluster.create_topic(topic, 1)
    for turns in range(60):
        worker = fleet.start(topology)
        await until(lambda worker=worker: worker.tasks)
        worker.worker.stop()
        for _ in range(turns):
            await asyncio.sleep(0)
        if worker.task.done():
            break
        await worker.crash()
        assert not [*tmp_path.rglob("global-*"), *tmp_path.rglob("*-wal")]
    assert turns > 10

"""Workers that come, go, freeze and disagree."""

import re

import pytest

from asyncstreams import Topology
from tests.scenarios.apps import relay, tally
from tests.scenarios.rig import keys
from tests.support.outsider import eventually


def assignments_in(caplog):
    return [record for record in caplog.records if record.getMessage().startswith("Assigned")]


@pytest.mark.slow
def test_a_second_worker_joins_and_leaves_twenty_times_under_load(rig):
    rig.create(4)
    rig.start(relay(rig))
    for _ in range(20):
        rig.feed(keys(300, distinct=6))
        visitor = rig.start(relay(rig))
        rig.await_members(2)
        rig.feed(keys(300, distinct=6))
        visitor.stop()
    rig.check_complete()


def test_a_handler_that_blocks_the_loop_past_the_session_is_named_and_loses_nothing(rig):
    rig.create()
    rig.feed([*keys(50), "hog", *keys(50)])
    worker = rig.spawn("relay", session_timeout=2)
    rig.check_complete()
    assert re.search(r"Step handle blocks the event loop", worker.log)
    assert worker.log.count("Assigned") >= 2
    assert worker.stop() == 0


@pytest.mark.parametrize("moment", ["send_batch", "send_offsets_to_transaction", "commit_transaction"])
def test_a_worker_frozen_inside_a_transaction_commits_nothing_when_it_wakes(rig, moment):
    rig.create()
    rig.feed(keys(200))
    zombie = rig.spawn("tally_that_freezes", {"TEST_FREEZE_AT": moment})
    eventually(zombie.is_frozen)
    assert (moment == "send_batch" or rig.outputs("read_uncommitted")) and not rig.outputs()

    successor = rig.start(tally(rig))
    rig.await_end()
    zombie.thaw()
    rig.await_members(2)
    rig.feed(keys(200))
    successor.stop()
    rig.feed(keys(200))
    rig.check_exact()
    assert zombie.stop() == 0


def test_a_saturated_transactional_worker_gains_a_peer(rig):
    rig.create(4)
    rig.feed([f"stuck{number % 40}" for number in range(2000)])
    small = {"concurrency": 10, "buffer_records": 100, "guarantee": "exactly_once"}
    rig.start(tally(rig), **small)
    eventually(lambda: len(rig.calls()) == 10)
    rig.start(tally(rig), **small)
    rig.await_shares([2, 2])
    eventually(lambda: len({call.process for call in rig.calls()}) == 2)
    rig.release()
    rig.check_exact()


def test_a_slow_call_outlasts_a_rebalance_and_holds_no_transaction_open(rig):
    rig.create()
    rig.feed(["stuck", *keys(20)])
    rig.start(tally(rig))
    rig.await_progress(21, unfinished=1)
    eventually(lambda: len(rig.outputs()) == 20 and rig.kafka.is_settled(rig.sink))
    rig.start(tally(rig))
    rig.await_members(2)
    rig.release()
    rig.check_exact()
    assert len(rig.calls()) == 21


@pytest.mark.parametrize("difference", ["guarantee", "inputs"])
def test_workers_that_differ_never_hold_tasks_together(rig, difference, caplog):
    rig.create(4)
    rig.kafka.create(other := f"{rig.group}-other")
    rig.start(relay(rig))
    rig.feed(keys(100))
    rig.await_end()
    changed = relay(rig, guarantee="exactly_once") if difference == "guarantee" else relay(rig)
    if difference == "inputs":
        changed.source(other).sink(rig.sink)
    newer = rig.start(changed)
    rig.await_shares([0, 4 + (difference == "inputs")])
    eventually(lambda: "Standing by" in caplog.text)
    rig.feed(keys(100))
    rig.await_end()
    newer.stop()
    rig.feed(keys(100))
    rig.check_exact()


def start_static_pair(rig, app):
    rig.create(2)
    first = rig.start(app(rig), instance_id="first", session_timeout=30)
    rig.await_members(1)
    second = rig.start(app(rig), instance_id="second", session_timeout=30)
    rig.await_shares([1, 1])
    rig.feed(keys(100))
    rig.await_end()
    return first, second


@pytest.mark.parametrize("restarted", [0, 1], ids=["leader", "follower"])
def test_a_static_member_restarts_without_a_rebalance(rig, restarted, caplog):
    start_static_pair(rig, tally)[restarted].stop()
    caplog.set_level("INFO", "asyncstreams")
    rig.feed(keys(100))
    rig.start(tally(rig), instance_id=["first", "second"][restarted], session_timeout=30)
    rig.check_exact()
    assert len(assignments_in(caplog)) == 1


def test_a_static_member_that_returns_with_another_guarantee_does_not_keep_its_share(rig):
    start_static_pair(rig, relay)[1].stop()
    rig.start(relay(rig), instance_id="second", session_timeout=30, guarantee="exactly_once")
    rig.await_shares([0, 2])
    rig.feed(keys(100))
    rig.check_exact()


def test_a_static_member_finds_partitions_that_came_while_it_was_away(rig):
    rig.create(2)
    rig.feed(keys(20))
    rig.catch_up(relay(rig), instance_id="only", session_timeout=30)
    rig.kafka.grow(rig.source, 4)
    rig.feed(keys(100))
    rig.start(relay(rig), instance_id="only", session_timeout=2)
    rig.check_complete()


def test_a_pattern_picks_up_a_new_topic_from_its_start(rig):
    rig.create()
    topology = Topology(rig.group, offset_reset="latest")
    topology.source(re.compile(f"{rig.group}-.*"), value=int).map(lambda id: [id]).sink(rig.sink)
    rig.start(topology, session_timeout=2)
    eventually(lambda: rig.committed() == [0])
    rig.source = f"{rig.group}-later"
    rig.create(2)
    rig.feed(keys(50))
    rig.check_exact()

"""Commits, and what becomes of them when workers die and logs change."""

import time
from collections import Counter

import pytest

from asyncstreams import AsyncStreamsError
from asyncstreams._formats import progress
from tests.scenarios.apps import relay, tally
from tests.scenarios.rig import keys, scattered
from tests.support.checkers import Commit, NoRedo
from tests.support.outsider import eventually


def handled(rig):
    return sorted(call.id for call in rig.calls())


def leave_gaps(rig, app, keys):
    """Runs until only the stuck records are unfinished."""
    rig.feed(keys)
    worker = rig.start(app(rig))
    rig.await_progress(len(keys), sum(key.startswith("stuck") for key in keys))
    worker.stop()
    rig.journal.unlink()
    rig.release()


@pytest.mark.parametrize("before", [0, 7])
def test_after_kill_only_the_blocked_record_runs_again(rig, before):
    rig.create()
    rig.feed([*keys(before), "stuck", "a", "b", "c", "d"])
    first = rig.spawn("relay")
    rig.await_progress(before + 5, unfinished=1)
    first.kill()
    assert rig.committed() == [before]
    commit = Commit(0, before, time.time(), range(before + 1, before + 5))

    rig.release()
    rig.start(relay(rig))
    rig.check_exact()
    rig.history(commits=[commit]).check(NoRedo())
    assert Counter(handled(rig))[before] == 2


@pytest.mark.parametrize(("offset_reset", "expected"), [("earliest", range(50, 60)), ("latest", [])])
def test_records_deleted_before_they_were_read_are_reported(rig, offset_reset, expected, caplog):
    rig.create()
    rig.feed(keys(60))
    rig.kafka.commit(rig.group, rig.source, 10)
    rig.kafka.trim(rig.source, 50)
    rig.catch_up(relay(rig), offset_reset=offset_reset)
    assert (handled(rig), rig.committed()) == (list(expected), [60])
    assert "lost offsets 10 to 49" in caplog.text


def test_with_offset_reset_error_deleted_records_stop_the_app(rig):
    rig.create()
    rig.feed(keys(60))
    rig.kafka.commit(rig.group, rig.source, 10)
    rig.kafka.trim(rig.source, 50)
    with pytest.raises(AsyncStreamsError, match=r"lost offsets 10 to 49 .* offset_reset is error"):
        rig.catch_up(relay(rig), offset_reset="error")
    assert (handled(rig), rig.committed()) == ([], [10])


@pytest.mark.parametrize("commit_survives", [False, True])
def test_a_topic_that_is_made_again_is_read_from_its_start(rig, commit_survives):
    rig.create()
    leave_gaps(rig, relay, ["a", "stuck", *keys(30)])
    metadata = rig.kafka.metadata(rig.group, rig.source)
    rig.kafka.delete(rig.source)
    rig.create()
    rig.inputs.clear()
    rig.feed(keys(10))
    if commit_survives:
        rig.kafka.commit(rig.group, rig.source, 1, metadata)
    rig.catch_up(relay(rig))
    assert handled(rig) == list(range(commit_survives, 10))


def test_a_topic_that_is_made_again_under_a_worker_is_read_or_reported(rig):
    rig.create()
    rig.feed(["a", "stuck", *keys(30)])
    worker = rig.start(relay(rig), session_timeout=2)
    rig.await_progress(32, unfinished=1)
    rig.kafka.delete(rig.source)
    rig.create()
    rig.feed(keys(10))
    eventually(lambda: worker.ended.done() or rig.committed() == [10])
    if worker.ended.done():
        assert rig.source in worker.failure() and "does not exist" in worker.failure()
    else:
        assert set(handled(rig)) >= set(range(32, 42))


def test_a_stateless_app_reads_new_partitions_from_their_start(rig):
    rig.create(2)
    rig.start(relay(rig), offset_reset="latest", session_timeout=2)
    eventually(lambda: rig.committed() == [0, 0])
    rig.kafka.grow(rig.source, 4)
    rig.feed(keys(100))
    assert {record.partition for record in rig.inputs} == {0, 1, 2, 3}
    rig.check_complete()


def test_a_stateful_app_stops_when_its_source_grows(rig):
    rig.create(2)
    rig.feed(keys(20))
    worker = rig.start(tally(rig), session_timeout=2)
    rig.await_end()
    rig.kafka.grow(rig.source, 4)
    rig.feed(keys(1), partition=3)
    for message in worker.failure(), rig.start(tally(rig)).failure():
        assert f"{rig.source} has 4 partitions, but the state in {rig.changelog} is kept in 2" in message
    assert 20 not in handled(rig)


@pytest.mark.parametrize("app", [relay, tally])
def test_foreign_metadata_is_ignored_with_a_warning(rig, app, caplog):
    rig.create()
    rig.feed(keys(10))
    rig.kafka.commit(rig.group, rig.source, 4, "bgAAAAB9é")
    rig.catch_up(app(rig))
    assert handled(rig) == list(range(4, 10))
    assert "was written by another program" in caplog.text


@pytest.mark.parametrize("app", [relay, tally])
@pytest.mark.parametrize(("offset", "keeps_metadata"), [(0, True), (2, False), (6, True)])
def test_an_operators_reset_wins_over_finished_ranges(rig, app, offset, keeps_metadata):
    rig.create()
    leave_gaps(rig, app, ["a", "b", "stuck", *keys(7)])
    rig.kafka.commit(rig.group, rig.source, offset, rig.kafka.metadata(rig.group, rig.source) * keeps_metadata)
    rig.catch_up(app(rig))
    assert handled(rig) == list(range(offset, 10))


@pytest.mark.parametrize("metadata", ["asyncstreams:2:later", "asyncstreams:1:00000000:AAAA"])
def test_unreadable_metadata_stops_only_a_transactional_task(rig, metadata, caplog):
    rig.create()
    rig.feed(keys(10))
    rig.kafka.commit(rig.group, rig.source, 4, metadata)
    with pytest.raises(AsyncStreamsError, match="reset the group's offset for this partition to 4"):
        rig.catch_up(relay(rig), guarantee="exactly_once")
    assert handled(rig) == []
    rig.catch_up(relay(rig))
    assert handled(rig) == list(range(4, 10))
    assert "cannot be read" in caplog.text


def test_progress_too_large_for_a_commit_spills_and_nothing_runs_twice(rig):
    rig.create()
    mixed = scattered(30_000)
    leave_gaps(rig, tally, mixed)
    assert isinstance(rig.summary().detail, progress.Spill)
    assert rig.kafka.read(f"{rig.group}.progress")
    rig.start(tally(rig))
    rig.check_exact()
    assert handled(rig) == [id for id, key in enumerate(mixed) if key.startswith("stuck")]

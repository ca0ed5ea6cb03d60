"""On real Kafka, stored attempts pass to the next worker, and the release goes on from where they were stored."""

from contextlib import closing

import pytest

from asyncstreams._task import long_waits
from tests.scenarios.rig import Rig
from tests.support.checkers import ExactlyOnce, History, KeyOrder, NoLoss
from tests.support.outsider import eventually
from tests.support.processes import WorkerProcess
from tests.support.waits import KeptSchedule, Try
from tests.upgrade.release import install
from tests.upgrade.scheduled import DELAY, scheduled


@pytest.mark.slow
def test_a_schedule_outlasts_its_worker_and_the_release_takes_it_over(kafka, unique, tmp_path, monkeypatch):
    monkeypatch.setattr(long_waits, "LONG_WAIT", 1)
    release = install()
    topology = scheduled(unique, tmp_path, supersede="waiting")  # So that every field of a queue's row is written.

    def tries():
        path = tmp_path / "tries"
        lines = map(str.split, path.read_text().splitlines() if path.exists() else [])
        return [Try(int(id), int(attempt), float(at), int(attempt) - 1) for id, attempt, at in lines]

    def has_made(attempt):
        return sum(each.attempt == attempt for each in tries()) == 6

    with closing(Rig(kafka, unique, tmp_path)) as rig:
        rig.create(partitions=2)
        for partition in (0, 1):
            rig.feed([f"a{partition}", f"b{partition}", None], partition)  # A null key's attempts go in the commit.
        first = rig.start(topology)
        eventually(lambda: has_made(1))
        eventually(lambda: all((found := rig.summary(n)) and (found.parked, found.offset) == (2, 2) for n in (0, 1)))
        first.stop()
        second = rig.start(topology, state_dir=tmp_path / "empty")
        eventually(lambda: has_made(2))
        assert sum(each.attempt == 1 for each in tries()) == 6
        History().check(KeptSchedule(tries(), DELAY))

        settings = {"brokers": kafka, "state_dir": tmp_path / "release", "commit_interval": 0.1}
        old = WorkerProcess(
            "tests.upgrade.scheduled:topology", tmp_path / "log", rig.environ | release.environ, **settings
        )
        try:
            rig.await_shares([1, 1])
            second.stop()
            rig.release()
            eventually(lambda: len(rig.outputs()) == 6)
            assert old.stop() == 0, old.log
        finally:
            old.kill()
        rig.history().check(NoLoss(), ExactlyOnce(), KeyOrder())

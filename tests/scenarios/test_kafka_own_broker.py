"""Scenarios that kill or configure the broker. They share one, which takes only 200 characters of commit metadata."""

from contextlib import closing

import pytest

from asyncstreams._formats import progress
from tests.scenarios.apps import relay, tally
from tests.scenarios.rig import Rig, keys, scattered
from tests.support.outsider import eventually

pytestmark = [pytest.mark.xdist_group("scenarios' own broker"), pytest.mark.timeout(240)]


@pytest.fixture(scope="module")
def cluster(module_kafka):
    return module_kafka(settings={"offset.metadata.max.bytes": 200})


@pytest.fixture
def make_rig(cluster, unique, tmp_path):
    cluster.start()

    def make(name):
        (tmp_path / name).mkdir()
        return closing(Rig(cluster.brokers, f"{unique}{name}", tmp_path / name))

    return make


def test_a_transaction_spills_what_the_broker_will_not_take(make_rig):
    with make_rig("a") as rig:
        rig.create()
        rig.feed(mixed := scattered(2000))
        stuck = [id for id, key in enumerate(mixed) if key.startswith("stuck")]
        worker = rig.start(tally(rig))
        rig.await_progress(2000, len(stuck))
        worker.stop()
        assert isinstance(rig.summary().detail, progress.Spill)
        rig.journal.unlink()
        rig.release()
        rig.start(tally(rig))
        rig.check_exact()
        # A new worker learns the broker's limit from a refused commit, and runs again what that held.
        assert {call.id for call in rig.calls()} == set(stuck)


def test_a_plain_commit_is_cut_to_what_the_broker_takes(make_rig, caplog):
    with make_rig("a") as rig:
        rig.create()
        rig.feed(mixed := scattered(2000))
        worker = rig.start(relay(rig))
        eventually(lambda: len(rig.outputs()) == sum(key.startswith("k") for key in mixed))
        worker.stop()
        kept = rig.summary().position
        assert 0 < kept < 2000 and "The broker refused" in caplog.text
        rig.journal.unlink()
        rig.release()
        rig.start(relay(rig))
        rig.await_end()
        rerun = [id for id, key in enumerate(mixed) if id >= kept or key.startswith("stuck")]
        assert sorted(call.id for call in rig.calls()) == rerun


def test_apps_carry_on_through_a_broker_restart_and_can_be_stopped_during_it(make_rig, cluster):
    with make_rig("a") as plain, make_rig("b") as exact, make_rig("c") as stopped, make_rig("d") as stopped_exact:
        rigs = plain, exact, stopped, stopped_exact
        for rig in rigs:
            rig.create(2)
            rig.feed(keys(10))
        leaving = [stopped.spawn("relay", shutdown_timeout=1), stopped_exact.spawn("tally", shutdown_timeout=1)]
        staying = [plain.start(relay(plain)), exact.start(tally(exact))]
        for rig in rigs:
            rig.await_end()
        for rig in rigs:
            rig.feed(keys(2000, distinct=4))
        eventually(lambda: all(len(rig.calls()) > 30 for rig in rigs))
        cluster.kill()

        for worker in leaving:
            worker.process.terminate()
        for worker in leaving:
            assert worker.wait(15) == 0
            assert "Traceback" not in worker.log
        for worker in staying:
            eventually(lambda worker=worker: worker.complaint() == "broker")

        cluster.end_session()
        cluster.start()
        for rig in plain, exact:
            rig.feed(keys(100))
        plain.check_complete()
        exact.check_exact()

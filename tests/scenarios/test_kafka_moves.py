"""Standbys and moves on real Kafka."""

import asyncio

from asyncstreams._formats import names
from tests.scenarios.apps import tally
from tests.scenarios.rig import keys
from tests.support.outsider import eventually


def status(worker):
    async def ask():
        return worker.app.status()

    return asyncio.run_coroutine_threadsafe(ask(), worker.app._worker.loop).result()


def active(worker):
    return worker.app and sum(each.state == "active" for each in status(worker).partitions)


def test_a_standby_shows_its_lag_and_takes_over_exactly(rig, caplog):
    def lags(worker):
        return [each.lag for each in status(worker).standbys]

    rig.create(2)
    first, second = (rig.start(tally(rig), standby_replicas=1, shutdown_timeout=20) for _ in range(2))
    eventually(lambda: active(first) == active(second) == 1)
    rig.feed(keys(500, distinct=50))
    rig.await_end()
    eventually(lambda: lags(first) == lags(second) == [0])
    rig.feed(keys(500, distinct=50))
    first.stop()
    rig.feed(keys(500, distinct=50))
    rig.await_end()
    assert (active(second), lags(second)) == (2, [])
    assert not [record for record in caplog.records if record.name == "asyncstreams" and record.levelname != "INFO"]
    rig.check_exact()


def test_the_files_of_moved_partitions_last_no_longer_than_tombstones(rig, tmp_path):
    def files():
        return len(list(rig.state_dir.rglob("*.sqlite")))

    rig.create(4)
    config = {"cleanup.policy": "compact", "delete.retention.ms": "1000"}
    rig.kafka.create(names.changelog(rig.group, "tallies"), 4, config)
    rig.feed(keys(40))
    first = rig.start(tally(rig))
    rig.await_end()
    assert files() == 4
    second = rig.start(tally(rig), state_dir=tmp_path / "second")
    eventually(lambda: active(first) == active(second) == 2)
    eventually(lambda: files() == 2)
    rig.feed(keys(40))
    rig.await_end()
    rig.check_exact()

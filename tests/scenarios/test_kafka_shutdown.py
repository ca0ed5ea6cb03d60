"""Signals, sent to real processes."""

import signal
import time

import pytest

from tests.scenarios.apps import tally
from tests.scenarios.rig import keys
from tests.support.outsider import eventually

# Far below what any of these would take if it waited for its handler or its broker.
PROMPTLY = 15


def test_sigterm_does_not_wait_past_the_timeout_for_a_handler(rig):
    rig.create()
    rig.feed(["a", "stuck", "b"])
    worker = rig.spawn("relay", shutdown_timeout=1, dead_letter=rig.dead)
    rig.await_progress(3, unfinished=1)
    assert worker.stop(PROMPTLY) == 0
    assert (rig.committed(), rig.kafka.read(rig.dead)) == ([1], [])
    assert sorted(rig.outputs()) == [[0], [2]]
    assert "Traceback" not in worker.log


def test_sigterm_commits_the_calls_that_finish_in_time(rig):
    rig.create()
    rig.feed(["stuck 1", "stuck 2"])
    worker = rig.spawn("tally", commit_interval=60)
    eventually(lambda: len(rig.calls()) == 2)
    worker.process.terminate()
    eventually(lambda: "2 running calls" in worker.log)
    rig.release()
    assert (worker.wait(PROMPTLY), rig.committed()) == (0, [2])
    assert rig.kafka.assignments(rig.group) == []
    rig.check_exact()


def test_a_second_signal_stops_at_once(rig):
    rig.create()
    rig.feed(["stuck"])
    worker = rig.spawn("relay", shutdown_timeout=100)
    eventually(rig.calls)
    worker.process.send_signal(signal.SIGINT)
    eventually(lambda: "1 running call" in worker.log)
    assert worker.stop(PROMPTLY) == 1
    assert "second signal" in worker.log and "Traceback" not in worker.log
    assert not rig.committed()[0]


def catches_sigterm(worker):
    with open(f"/proc/{worker.pid}/status") as status:
        caught = next(int(line.split()[1], 16) for line in status if line.startswith("SigCgt"))
    return caught >> (signal.SIGTERM - 1) & 1


@pytest.mark.parametrize("moment", ["connecting", "joining"])
def test_sigterm_just_after_start(rig, moment):
    rig.create()
    worker = rig.spawn("tally")
    while worker.process.poll() is None and not (catches_sigterm(worker) and (moment == "connecting" or worker.log)):
        time.sleep(0.002)
    assert worker.stop(PROMPTLY) == 0
    assert "Traceback" not in worker.log


def test_sigterm_during_a_restore(rig):
    rig.create()
    rig.feed(keys(20))
    rig.catch_up(tally(rig))
    holder = rig.kafka.producer(transactional_id=f"{rig.group}-holder")  # Its open transaction holds the restore up.
    holder.init_transactions()
    holder.begin_transaction()
    holder.produce(rig.changelog, b"never committed", b"key")
    holder.flush()
    rig.feed(keys(20))
    worker = rig.spawn("tally")
    eventually(lambda: "Assigned" in worker.log)
    assert worker.stop(PROMPTLY) == 0
    assert "Traceback" not in worker.log
    assert len(rig.calls()) == 20
    assert rig.start(tally(rig)).complaint() == "restore"
    holder.abort_transaction()
    rig.check_exact()

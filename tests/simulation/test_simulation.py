"""A hundred seeds for each build, and the evidence that they mean something: they repeat, and catch planted bugs."""

import logging
import os
import subprocess
import sys
from collections import Counter
from itertools import count, islice
from pathlib import Path

import pytest

from asyncstreams import _build
from asyncstreams._broker.memory import MemoryBroker
from asyncstreams._broker.protocol import Committed
from asyncstreams._calls.checkpoint_rows import TaskCheckpoints
from asyncstreams._calls.lines import CallsLine
from asyncstreams._core.job import Job
from asyncstreams._core.offsets import Tracker
from asyncstreams._formats import names, progress
from asyncstreams._operators.distinct import Distinct
from asyncstreams._operators.gathering import Gathering
from asyncstreams._state.cache import StateCache
from asyncstreams._state.keyed import KeyState
from asyncstreams._state.timer_index import TimerIndex
from asyncstreams._task.at_least_once import AtLeastOnceCommitter
from asyncstreams._task.attempts import StoredAttempts
from asyncstreams._task.driver import TaskDriver
from asyncstreams._task.parked_queues import ParkedQueues
from asyncstreams._task.parking import Parking
from asyncstreams._task.restore import Restore
from asyncstreams._task.topic_marks import TopicMarks
from asyncstreams._task.transactional import TransactionalCommitter
from asyncstreams._task.watermarks import Announcer
from tests.simulation.scenario import CLUSTER_FAULTS, DISK_FAULTS, REQUEST_FAULTS, WORKER_FAULTS, Scenario
from tests.simulation.world import Failed, simulate


@pytest.fixture(autouse=True)
def _no_log():
    logging.disable()
    yield
    logging.disable(logging.NOTSET)


def test_sixty_seeds_keep_every_promise():
    first = 0 if _build.running() == "compiled" else 100
    counts, topics = Counter(), set()
    for seed in range(first, first + 60):
        world = simulate(seed)
        counts += world.counts
        topics |= {partition.topic.rpartition(".")[2] for partition, found in world.ledger.records.items() if found}
    assert {*WORKER_FAULTS, *REQUEST_FAULTS, *CLUSTER_FAULTS, "disk load", "disk dues", "disk remove"} <= set(counts)
    assert set(DISK_FAULTS) & set(counts)
    assert {"progress", "parked", "repartition", "changelog", "checkpoints", "dead"} <= topics


def test_a_seed_has_one_trace_under_any_hash_seed():
    seeds = range(5)
    program = f"from tests.simulation.world import simulate; print([simulate(seed).digest for seed in {seeds}])"
    other = subprocess.run(
        [sys.executable, "-c", program],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"PYTHONHASHSEED": "12345"},
        capture_output=True,
        text=True,
        check=True,
    )
    digests = [simulate(seed).digest for seed in seeds]
    assert other.stdout.strip() == str(digests)
    assert len(set(digests)) == len(seeds)


async def _do_nothing(*_):
    pass


async def _cut_to_fit(self, partition, cut):
    return Committed(cut.offset, progress.encode_within(cut, self._limit.characters))


def _seal_to_disk(self, metadata_limit, seal=TaskDriver.seal):
    if self.state:
        self.state.disk.write(self.state.cache.open, {})
    return seal(self, metadata_limit)


def _evict_unsaved(self, wanted, evict=StateCache.evict):
    self._saved = self._version
    evict(self, wanted)


def _empty_page(self, entries, following, end_page=TimerIndex.end_page):
    end_page(self, [], None)


def _tail_uncommitted(self, partition, start, end, *, committed=True, read=MemoryBroker.read):
    return read(self, partition, start, end, committed=committed and end is not None)


def _in_order_of_return(self, part):
    self.values[self._started - len(self.live)] = part.item.value
    self.end(part)


def _supersede_all_parked(self, job, place, supersede=ParkedQueues.supersede):
    return supersede(self, job, None)


def _plain(scenario):
    return scenario.stateless and scenario.settings["guarantee"] == "at_least_once"


def _has(scenario, *kinds, stage=0):
    return any(type(step).__name__ in kinds for steps in scenario.stages[stage:] for step in steps)


def _crashes(scenario):
    return "crash" in scenario.faults and len(scenario.arrivals) > 30 and scenario.keys > 1


def _mostly_stranded(scenario):
    strikes = {*WORKER_FAULTS, *CLUSTER_FAULTS} & set(scenario.faults)
    return "strand" in strikes and len(strikes) <= 2 and not scenario.backfill


def _summing(scenario):
    return _has(scenario, "Checksum", "Reduce") and _crashes(scenario)


_serial = count()
# What is replaced, with what, and the scenarios in which that could show.
BUGS = {
    "committing before acknowledgement": (AtLeastOnceCommitter, "_flush", _do_nothing, _plain),
    "cutting the map in a transaction": (
        *(TransactionalCommitter, "_encode", _cut_to_fit),
        lambda s: s.metadata_limit < 100 and _crashes(s) and _has(s, "Call") and not _plain(s),
    ),
    "running finished records again": (Tracker, "needed", lambda _, records: records, _crashes),
    "a tenant's cap that forgets running calls": (
        *(CallsLine, "_room", lambda *_: 5),
        lambda s: s.tenancy.options.get("tenant_concurrency") == 1 and s.keys > 1 and _has(s, "Call"),
    ),
    "fencing nobody": (names, "transactional_id", lambda *_: f"id{next(_serial)}", lambda s: "freeze" in s.faults),
    "rewinding under one topic id": (
        *(TopicMarks, "of", lambda *_: 0),
        lambda s: _mostly_stranded(s) and s.metadata_limit > 100 and s.settings["offset_reset"] != "error",
    ),
    "writing the disk before the commit": (TaskDriver, "seal", _seal_to_disk, _summing),
    "trusting the disk without catching up": (Restore, "_catch_up", _do_nothing, _summing),
    "a standby that reads what is not committed": (
        *(MemoryBroker, "read", _tail_uncommitted),
        lambda s: _summing(s) and s.workers > 1 and s.settings["standby_replicas"],
    ),
    "evicting unsaved state": (StateCache, "evict", _evict_unsaved, lambda s: _summing(s) and s.keys > 8),
    "keeping the writes of a failed record": (KeyState, "roll_back", lambda *_: None, _summing),
    "keeping a failed record's entries": (KeyState, "roll_back", lambda *_: None, lambda s: _has(s, "Entries")),
    "forgetting the values of the period before": (
        *(Distinct, "_is_seen_beside", lambda *_: False),
        lambda s: _has(s, "Distinct") and s.keys < 8,
    ),
    "forgetting the timers on disk": (TimerIndex, "end_page", _empty_page, lambda s: _has(s, "Windows", "Timers")),
    "a watermark that passes unfinished records": (
        *(Announcer, "_time", lambda _, event_time: event_time.clock.time),
        lambda s: _has(s, "Windows", "Sessions", stage=1) and _has(s, "Call"),
    ),
    "returning a checkpoint before its commit": (
        *(TaskCheckpoints, "is_durable", lambda *_: True),
        lambda s: _has(s, "PaidStep", "PaidHandler") and _crashes(s),
    ),
    "gathering results as they return": (Gathering, "finish", _in_order_of_return, lambda s: _has(s, "Parts")),
    "superseding a key's last parked record": (
        *(ParkedQueues, "supersede", _supersede_all_parked),
        lambda s: s.supersede and s.overflow == "park" and s.long_wait < 1 and s.flakiness > 0.1,
    ),
    "keeping the writes of a superseded record": (
        *(Job, "roll_back", lambda *_: None),
        lambda s: s.supersede == "running" and s.overflow == "wait" and _has(s, "Call") and s.keys < 8,
    ),
    "forgetting a record's attempts": (
        *(StoredAttempts, "recall", lambda *_: None),
        lambda s: _has(s, "Stubborn") and s.long_wait == 30 and s.settings["buffer_records"] > 100 and _crashes(s),
    ),
    "trying again at once after a takeover": (
        *(StoredAttempts, "time_left", lambda *_: 0),
        lambda s: _has(s, "Stubborn") and s.long_wait == 30 and _crashes(s),
    ),
    "queueing a recovered record behind later ones": (
        *(Parking, "_is_recovered", lambda *_: False),
        lambda s: s.overflow == "park" and s.settings["buffer_records"] < 10 and _crashes(s) and _has(s, "Call"),
    ),
}


@pytest.mark.plain
@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_is_caught(bug, monkeypatch):
    owner, name, replacement, could_show = BUGS[bug]
    with monkeypatch.context() as patches:
        patches.setattr(owner, name, replacement)
        noticed = "Broken|Unreadable"  # By a checker, or first by a worker that misses what it had stored.
        with pytest.raises(Failed, match=rf"(?s)^({noticed}): .*python -m tests.simulation --seed \d+$") as caught:
            for seed in islice((seed for seed in count() if could_show(Scenario(seed))), 200):
                simulate(seed)
    assert str(caught.value).endswith(f"--seed {seed}")
    simulate(seed)

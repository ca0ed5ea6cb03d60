"""The tracker and the lanes against simple models, and offsets with holes through the real runtime."""

import asyncio
import random
from types import SimpleNamespace

import pytest

from asyncstreams import Topology
from asyncstreams._broker.protocol import Partition
from asyncstreams._core.job import Item, Job, Owner
from asyncstreams._core.lanes import Lanes
from asyncstreams._core.offsets import Tracker
from asyncstreams._formats import progress
from asyncstreams._formats.progress import Progress
from asyncstreams.testing import Harness


def job_in(lane, number):
    return Job(Owner("app", "in", IN), IN, None, None, Item(None, None, None, 0, ()), lane, {}, number)


def stored(cut):
    summary = progress.decode_summary(progress.encode(cut, progress.encode_detail(cut)))
    return progress.decode(summary, summary.detail)


@pytest.mark.parametrize("seed", range(40))
def test_across_restarts_the_tracker_delivers_exactly_what_was_not_committed_as_finished(seed):
    chance = random.Random(seed)
    log = sorted(chance.sample(range(300), 150))
    finished, committed = set(), Progress(0)
    while len(finished) < len(log):
        tracker, done = Tracker(committed), set(finished)
        records = [SimpleNamespace(offset=offset) for offset in log if offset >= committed.offset]
        inbox = [record.offset for record in tracker.needed(records)]
        assert inbox == [offset for offset in log if offset not in finished]
        for _ in range(chance.randrange(120)):
            if inbox and chance.random() < 0.6:
                tracker.unfinished[inbox.pop(0)] = None
            elif tracker.unfinished:
                done.add(offset := chance.choice(list(tracker.unfinished)))
                del tracker.unfinished[offset]
            if chance.random() < 0.2 or len(done) == len(log):
                committed, finished = stored(tracker.cut(inbox[0] if inbox else 300)), set(done)
                assert committed.offset == min(set(log) - finished, default=300)


@pytest.mark.parametrize("seed", range(20))
def test_lanes_run_each_key_in_order_and_exist_only_while_they_have_work(seed):
    chance, lanes = random.Random(seed), Lanes()
    model, running = {}, []
    for number in range(400):
        if chance.random() < 0.5:
            job = job_in(chance.choice([None, b"", b"a", b"b", b"c"]), number)
            first = job.lane is None or job.lane not in model
            if job.lane is not None:
                model.setdefault(job.lane, []).append(job)
            assert lanes.join(job) == first
            running += [job] * first
        elif running:
            job = running.pop(chance.randrange(len(running)))
            waiting = model.pop(job.lane, [job])[1:]
            assert lanes.leave(job) is (waiting[0] if waiting else None)
            if waiting:
                model[job.lane] = waiting
                running.append(waiting[0])
        assert lanes.tails.keys() == model.keys()


IN = Partition("in", 0)


async def wait(seconds):
    await asyncio.sleep(seconds)
    return seconds


def waiting():
    topology = Topology("app")
    topology.source("in", value=int).map(wait).sink("out")
    return Harness(topology)


async def test_the_commit_follows_holes_and_jumps():
    async with waiting() as harness:
        cluster = harness._cluster
        for offset in (0, 1, 5, 9):
            cluster.append(IN, b"k", b"0", 0, offset=offset)
        await harness.advance()
        assert cluster.committed("app", IN).offset == 10
        cluster.append(IN, b"slow", b"60", 0, offset=10)
        cluster.append(IN, b"k", b"0", 0, offset=3_000_000_000)
        await harness.advance()
        assert cluster.committed("app", IN).offset == 10
        assert len(cluster.committed("app", IN).metadata) < 200
        await harness.restart(crash=True)
        await harness.advance(60)
        assert (cluster.committed("app", IN).offset, len(harness.read("out"))) == (3_000_000_001, 6)


async def test_an_unfinished_record_that_is_compacted_away_is_not_waited_for():
    async with waiting() as harness:
        await harness.send("in", 3600, key="k")
        await harness.send("in", 0, key="other")
        await harness.send("in", 0, key="k")
        harness._cluster.compact(IN)
        await harness.restart(crash=True)
        assert harness._cluster.committed("app", IN).offset == 3
        assert [record.key for record in harness.read("out")] == ["other", "k"]

"""`running` and `run` inside a program that has signal handlers and work of its own."""

import asyncio
import signal

import pytest

from asyncstreams import RecordError, Topology, _app
from asyncstreams._broker.memory import MemoryBroker, MemoryCluster
from asyncstreams._broker.protocol import Partition


@pytest.fixture
def cluster(monkeypatch):
    cluster = MemoryCluster()
    cluster.create_topic("in", 1)
    monkeypatch.setattr(_app, "KafkaBroker", lambda settings: MemoryBroker(cluster, settings))
    return cluster


def handlers():
    return [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]


def calling(function, directory):
    topology = Topology("hosted", state_dir=directory)
    topology.source("in", value=int).for_each(function)
    return topology


async def test_running_leaves_signals_alone_and_a_failure_ends_its_block(cluster, tmp_path):
    before = handlers()
    with pytest.raises(RecordError) as caught:
        async with calling(lambda number: 1 / number, tmp_path).running():
            assert handlers() == before
            cluster.append(Partition("in", 0), b"k", b"0", 0, ())
            await asyncio.Event().wait()
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    assert not asyncio.current_task().cancelling()


async def test_run_gives_the_signals_back_when_it_ends(cluster, tmp_path):
    before, during = handlers(), []
    cluster.append(Partition("in", 0), b"k", b"1", 0, ())
    await calling(lambda _: during.extend(handlers()), tmp_path).run(until_caught_up=True, commit_interval=0.01)
    assert handlers() == before and len(during) == 2 and not set(during) & set(before)

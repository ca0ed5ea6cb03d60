"""Kafka can end a transaction and fail to tell a partition.

Its broker here does not verify writes. So a partition that the coordinator is never told of is left in just that state.
"""

import asyncio
import os
import subprocess
import sys
from contextlib import closing, contextmanager

import pytest

from asyncstreams._api.errors import BrokerError
from asyncstreams._broker.kafka.transactions import Transactions
from asyncstreams._broker.protocol import Committed, Fenced, Partition, Unavailable
from asyncstreams._formats import names
from tests.broker.test_contract_support import kafka_rig, outgoing, until
from tests.scenarios.apps import tally
from tests.scenarios.rig import Rig, keys
from tests.support.outsider import PATIENCE, eventually
from tests.support.processes import ROOT

pytestmark = pytest.mark.xdist_group("lost markers")

OFFSETS = "offsets"


@pytest.fixture(scope="module")
def cluster(module_kafka):
    settings = {"transaction.partition.verification.enable": "false", "broker.session.timeout.ms": 60_000}
    return module_kafka(settings=settings)


@pytest.fixture
def rig(cluster, unique, tmp_path):
    with closing(Rig(cluster.brokers, unique, tmp_path)) as rig:
        rig.create()
        yield rig


@pytest.fixture
async def client(cluster, unique):
    async with kafka_rig(cluster.brokers, unique) as client:
        yield client


@contextmanager
def losing_markers(*places, spare=None):
    """Each place is `OFFSETS`, or the end of a topic's name. `spare` begins a transaction that has only offsets."""
    add_partitions = Transactions.add_partitions

    async def add_the_others(self, partitions):
        if others := [each for each in partitions if not each.topic.endswith(places)]:
            await add_partitions(self, others)

    async def add_the_spare(self, group):
        self._group = group
        await add_partitions(self, [spare])

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Transactions, "add_partitions", add_the_others)
        if OFFSETS in places:
            patch.setattr(Transactions, "add_group", add_the_spare)
        yield


async def leave_open(client, *, commit):
    """Returns a partition that has missed the end of a transaction, and one that was told."""
    (lost,), (told,) = await client.topic(name="lost"), await client.topic(name="told")
    with losing_markers("lost"):
        producer = await client.transactional()
        await producer.send({lost: outgoing("left"), told: outgoing("ended")})
        if commit:
            await producer.commit({})
    return lost, told, producer


async def holdup_of(client, reads, writes):
    settling = asyncio.create_task((await client.transactional()).settle(reads, writes))
    await until(lambda: settling.done() or client.broker.holdups())
    assert settling.cancel()
    (holdup,) = client.broker.holdups()
    assert holdup.kind == "transaction"
    return holdup.message


def run_command(rig, name, *flags):
    """Returns what it has logged."""
    line = [sys.executable, "-m", "asyncstreams", name, "tests.scenarios.apps:tally", "--brokers", rig.kafka.brokers]
    environ = os.environ | {variable: str(value) for variable, value in rig.environ.items()}
    done = subprocess.run([*line, *flags], env=environ, cwd=ROOT, capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == 0, done.stderr
    return done.stderr


@pytest.mark.parametrize("place", ["offsets and state", "sink"])
def test_a_takeover_repeats_a_commit_that_kafka_has_lost(rig, place, caplog):
    rig.feed(keys(50))
    places = [rig.sink] if place == "sink" else [OFFSETS, ".changelog"]
    with losing_markers(*places, spare=Partition(names.progress(rig.group), 0)):
        worker = rig.start(tally(rig))
        eventually(lambda: len(rig.outputs("read_uncommitted")) == 50)
        worker.stop()
    rig.start(tally(rig))
    rig.check_exact()
    assert "Kafka has lost the commit of" in caplog.text
    rig.feed(keys(50))
    rig.check_exact()
    assert len(rig.calls()) == 100


def test_a_seek_repeats_a_commit_that_kafka_has_lost(rig):
    rig.kafka.grow(rig.source, 2)
    rig.feed(keys(50), partition=1)
    with losing_markers(rig.sink):
        worker = rig.start(tally(rig))
        rig.await_end()
        worker.stop()
    assert not rig.kafka.is_settled(rig.sink)
    assert "Kafka has lost the commit of" in run_command(rig, "seek", "--to", "end", "--yes")
    rig.check_exact()


def test_a_replay_repeats_a_commit_that_kafka_has_lost(rig, cluster):
    async def leave_a_letter():
        async with kafka_rig(cluster.brokers, rig.group) as client:
            (told,) = await client.topic()
            with losing_markers(target):
                producer = await client.broker.producer(names.replay_transactional_id(rig.group))
                await producer.send({Partition(target, 0): outgoing("letter"), told: outgoing("mark")})
                await producer.commit({})

    target = names.replay(rig.group, rig.source)
    run_command(rig, "replay", "--dead-letter", rig.dead)  # It makes the topics.
    asyncio.run(leave_a_letter())
    assert not rig.kafka.is_settled(target)
    assert "Kafka has lost the commit of" in run_command(rig, "replay", "--dead-letter", rig.dead)
    eventually(lambda: len(rig.kafka.read(target)) == 1)


@pytest.mark.slow
def test_a_task_does_not_commit_what_was_aborted_and_goes_on_after_the_remedy(rig, cluster):
    async def leave_a_record():
        async with kafka_rig(cluster.brokers, rig.group) as client:
            name, (told,) = names.transactional_id(rig.group, rig.source, 0), await client.topic()
            with losing_markers(rig.sink):
                producer = await client.broker.producer(name)
                await producer.send({Partition(rig.sink, 0): outgoing("[0, 0, 0]"), told: outgoing("aborted")})

    rig.kafka.create(rig.sink)
    asyncio.run(leave_a_record())
    rig.feed(keys(50))
    worker = rig.start(tally(rig))
    assert worker.complaint() == "broker"
    verdict = worker.status().verdict
    assert f"open in {rig.sink}[0] from offset 0" in verdict.summary
    assert "kafka-transactions.sh abort" in verdict.remedy
    cluster.transactions_tool("abort", "--topic", rig.sink, "--partition", "0", "--start-offset", "0")
    rig.check_exact()


async def test_a_committed_transaction_is_not_aborted_for_the_one_after_it(client):
    lost, told, producer = await leave_open(client, commit=True)
    await producer.send({told: outgoing("aborted")})
    assert f"open in {lost} from offset 0" in await holdup_of(client, [], [lost, told])


async def test_an_aborted_transaction_is_not_committed_for_a_later_holder_s(client):
    lost, told, _ = await leave_open(client, commit=False)
    producer = await client.transactional()
    await producer.send({told: outgoing("committed")})
    await producer.commit({})
    assert f"open in {lost} from offset 0" in await holdup_of(client, [], [lost, told])


async def test_offsets_that_stay_held_are_named(client):
    (partition,) = await client.topic()
    with losing_markers(OFFSETS, spare=partition):
        producer = await client.transactional()
        await producer.send({partition: outgoing("committed")})
        await producer.commit({partition: Committed(1, "")})
    await client.transactional()  # The coordinator forgets the outcome.
    assert f"holds the offsets of {partition}" in await holdup_of(client, [partition], [partition])


async def test_the_transactions_of_others_and_missing_partitions_hold_nothing_up(client):
    (partition,) = await client.topic()
    await client.transactional()
    zombie = await client.transactional()
    for name in ("writer", "other"):
        await (await client.transactional(name)).send({partition: outgoing("open")})
    async with asyncio.timeout(20):
        await zombie.settle([partition], [partition, partition._replace(number=1), Partition("missing", 0)])


async def test_a_producer_that_was_fenced_meanwhile_repeats_no_commit(client):
    lost, _, _ = await leave_open(client, commit=True)
    zombie = await client.transactional()
    await client.transactional()
    with pytest.raises(Fenced):
        await zombie.settle([], [lost])


async def test_a_repeated_commit_that_fails_is_no_passing_fault(client, monkeypatch):
    async def fail(self):
        raise Unavailable("No answer.")

    lost, _, _ = await leave_open(client, commit=True)
    monkeypatch.setattr(Transactions, "commit", fail)
    with pytest.raises(BrokerError, match="may be lost in") as caught:
        await (await client.transactional()).settle([], [lost])
    assert type(caught.value) is BrokerError

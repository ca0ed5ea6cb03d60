"""One test for each fault of aiokafka's that the Kafka layer works around."""

import asyncio
import contextlib
import gc
import logging
import random
import time

import pytest
from aiokafka import AIOKafkaConsumer, TopicPartition, errors
from aiokafka.protocol.group import HeartbeatRequest

from asyncstreams._api.errors import BrokerError
from asyncstreams._broker.kafka import Clients, KafkaBroker
from asyncstreams._broker.kafka.commits import FetchCommits
from asyncstreams._broker.protocol import RECORD_OVERHEAD, Committed, Fenced, Partition, Refused, Unavailable
from asyncstreams._config.settings import Settings
from tests.broker.test_contract_support import TIMESTAMP, Rig, becomes, long_enough, outgoing, until, values_of
from tests.support.kafka import OUTLASTS_A_FREEZE

on_own_node = pytest.mark.xdist_group("fragile-kafka")


class Spy(Clients):
    """Keeps the clients that it makes."""

    def __init__(self):
        self.consumers, self.producers = [], []

    def consumer(self, **config):
        self.consumers.append(super().consumer(**config))
        return self.consumers[-1]

    def producer(self, **config):
        self.producers.append(super().producer(**config))
        return self.producers[-1]


@contextlib.asynccontextmanager
async def tidy_rig(brokers, prefix):
    """A rig whose `connect` takes a deadline, and that fails the test if closing leaves anything behind."""
    loop, complaints = asyncio.get_running_loop(), []
    gc.collect()
    loop.set_exception_handler(lambda _, context: complaints.append(context))
    before = asyncio.all_tasks()

    def make(given, deadline=90):  # Long enough for a node to restart on a busy machine.
        return KafkaBroker(Settings(brokers=brokers, **given), deadline=deadline)

    async with contextlib.AsyncExitStack() as stack:
        rig = Rig(prefix, make, stack)
        rig.broker = await rig.connect()
        yield rig

    async def others():
        return {task for task in asyncio.all_tasks() - before if task is not asyncio.current_task()}

    await becomes(others, set())
    gc.collect()
    assert not complaints


@pytest.fixture
async def rig(kafka, unique):
    async with tidy_rig(kafka, unique) as rig:
        yield rig


@pytest.fixture(scope="module")
def node(module_kafka):
    return module_kafka(
        settings={"auto.create.topics.enable": "true", "log.cleaner.backoff.ms": 50} | OUTLASTS_A_FREEZE
    )


@pytest.fixture
async def own(node, unique):
    async with tidy_rig(node.brokers, unique) as rig:
        yield rig


@contextlib.contextmanager
def frozen(node):
    node.freeze()
    try:
        yield
    finally:
        node.thaw()


async def test_a_transaction_cannot_commit_after_a_failed_send(rig):
    (partition,) = await rig.topic(config={"cleanup.policy": "compact"})
    producer = await rig.transactional()
    await producer.send({partition: outgoing("accepted")})
    with pytest.raises(Refused, match="needs a key"):
        await producer.send({partition: [(None, b"rejected", TIMESTAMP, ())]})
    with pytest.raises(BrokerError):
        await producer.commit({partition: Committed(7, "")})
    await rig.transactional()
    assert await rig.broker.committed([partition]) == {}
    assert values_of(await rig.read(partition, 0, 2)) == []


async def test_nothing_lands_behind_a_rejected_batch(rig):
    (partition,) = await rig.topic(config={"cleanup.policy": "compact", "max.message.bytes": "1000"})
    producer = await rig.broker.producer()
    with pytest.raises(Refused):
        await producer.send({partition: [(None, b"x" * 800, TIMESTAMP, ()), *outgoing("y" * 800, "z" * 800)]})
    await long_enough()
    assert await rig.write(partition, "from a new producer") == 1


async def test_a_producer_stops_before_its_sequence_numbers_wrap(rig):
    (partition,), spy = await rig.topic(), Spy()
    producer = await (await rig.connect(clients=spy)).producer()
    await producer.send({partition: outgoing("a")})
    spy.producers[0]._txn_manager._sequence_numbers[partition] = 2**31 - 2
    with pytest.raises(Unavailable, match="sequence numbers"):
        await producer.send({partition: outgoing("b", "c")})
    assert await rig.write(partition, "b", "c") == 3


@pytest.mark.parametrize("compression", [None, "gzip", "snappy", "lz4", "zstd"])
async def test_batches_keep_order_and_fit_the_topic_even_when_compression_adds_bytes(rig, compression):
    (partition,), seeded = await rig.topic(config={"max.message.bytes": "5000"}), random.Random(1)
    sizes = [seeded.choice([0, 40, 900, 4100, 5000 - RECORD_OVERHEAD]) for _ in range(60)]
    values = [seeded.randbytes(size) for size in sizes]
    producer = await (await rig.connect(compression=compression)).producer()
    assert await producer.send({partition: [(None, value, TIMESTAMP, ()) for value in values]}) == {partition: 60}
    assert [record.value for fetched in await rig.read(partition, 0, 60) for record in fetched.records] == values


async def test_a_record_far_above_a_megabyte_is_sent_and_read(rig):
    (partition,) = await rig.topic(config={"max.message.bytes": str(6 << 20)})
    values = ["small", "x" * ((6 << 20) - RECORD_OVERHEAD - 3), "small again"]
    await rig.write(partition, *values)
    assert values_of(await rig.read(partition, 0, 3)) == values


async def test_a_record_without_a_timestamp_does_not_borrow_the_next_ones(rig):
    (partition,), stamps = await rig.topic(), [-1, -1, TIMESTAMP, -1, 0]
    await (await rig.broker.producer()).send({partition: [(None, b"", stamp, ()) for stamp in stamps]})
    assert [record.timestamp for fetched in await rig.read(partition, 0, 5) for record in fetched.records] == stamps


async def test_a_producer_finds_a_partition_that_was_added(rig):
    (first,) = await rig.topic()
    await rig.write(first, "a")
    await rig.broker.grow_topic(first.topic, 2)
    assert await rig.write(Partition(first.topic, 1), "b") == 1


async def test_a_consumer_that_aiokafka_gives_up_on_is_replaced_through_a_rebalance(rig):
    (partition,), spy = await rig.topic(), Spy()
    await rig.write(partition, "a")
    worker = await rig.alone(partition.topic, broker=await rig.connect(clients=spy))
    generation, coordinator = worker.generation, spy.consumers[0]._coordinator
    send = coordinator._send_req

    async def garble_heartbeats(request):
        response = await send(request)
        if isinstance(request, HeartbeatRequest):
            response.error_code = errors.UnknownError.errno
        return response

    coordinator._send_req = garble_heartbeats
    await worker.until_after(generation)
    assert len(spy.consumers) == 2
    assert [call for call in worker.calls if call != "describe"] == ["assigned", "revoked", "assigned"]
    assert worker.generation > generation + 1
    worker.consumer.seek(partition, 0)
    await worker.until(lambda: worker.values(partition) == ["a"])


async def test_a_dropped_member_cannot_commit_to_the_empty_group(rig):
    (partition,), spy, outcomes = await rig.topic(), Spy(), []
    worker = await rig.alone(partition.topic, broker=await rig.connect(clients=spy))
    generation = worker.generation

    async def commit():
        commit = worker.consumer.commit({partition: Committed(5, "")})
        outcomes.extend(await asyncio.gather(commit, return_exceptions=True))

    worker.on_revoked = commit
    await spy.consumers[0]._coordinator.maybe_leave_group()
    await worker.until_after(generation)
    assert [type(outcome) for outcome in outcomes] == [Fenced]
    assert await rig.broker.committed([partition]) == {}


async def test_a_member_that_closes_while_joining_leaves_no_ghost(rig):
    (partition,), release = await rig.topic(), asyncio.Event()
    slow = await rig.alone(partition.topic)
    slow.on_revoked = release.wait
    joining = await rig.join("b", partition.topic, broker=await rig.connect(session_timeout=60))
    await becomes(rig.broker.group_members, 2)
    await joining.stop()
    await becomes(rig.broker.group_members, 1)
    release.set()


async def test_a_static_member_restarts_without_a_rebalance_unless_its_topics_changed(rig):
    (first,), (second,) = await rig.topic(), await rig.topic(name="second")

    async def start(*topics):
        worker = await rig.join("b", *topics, broker=await rig.connect(instance_id="b"))
        await worker.until_among("a", "b")
        return worker

    steady = await rig.alone(first.topic)
    restarting = await start(first.topic)
    await restarting.stop()
    again = await start(first.topic)
    assert again.generation == restarting.generation
    assert await steady.consumer.confirm()
    await again.stop()
    assert (await start(first.topic, second.topic)).generation > again.generation
    assert steady.counts == {first.topic: 1, second.topic: 1}


async def test_of_two_workers_with_one_instance_id_the_older_is_told(rig):
    (partition,) = await rig.topic()
    older = await rig.alone(partition.topic, broker=await rig.connect(instance_id="same"))
    newer = await rig.alone(partition.topic, broker=await rig.connect(instance_id="same"))
    with pytest.raises(Refused, match="same instance_id"):
        await older.until(lambda: False)
    assert await newer.consumer.confirm()


async def test_clients_that_never_got_going_close_cleanly(rig):
    (partition,) = await rig.topic()
    for steps in range(0, 60, 3):
        broker = await rig.connect()
        opening = [broker.producer(f"{rig.prefix}.x"), anext(broker.read(partition, 0, None))]
        tasks = [asyncio.ensure_future(each) for each in opening]
        await rig.join("a", partition.topic, broker=broker)
        for _ in range(steps):
            await asyncio.sleep(0)
        await broker.close()
        outcomes = await asyncio.gather(*tasks, return_exceptions=True)
        assert not [each for each in outcomes if isinstance(each, BaseException) and type(each) is not Unavailable]


@on_own_node
async def test_nothing_asks_a_willing_broker_to_create_a_topic(own):
    (partition,), missing = await own.topic(), Partition(f"{own.prefix}-missing", 0)
    reading = asyncio.ensure_future(anext(own.broker.read(missing, 0, None)))
    worker = await own.alone(partition.topic, missing.topic)
    assert worker.counts == {partition.topic: 1}
    attempts = [own.write(missing, "a"), own.broker.start_offsets([missing]), own.broker.grow_topic(missing.topic, 2)]
    assert [type(each) for each in await asyncio.gather(*attempts, return_exceptions=True)] == [Refused] * 3
    reading.cancel()
    assert missing.topic not in await own.broker.topics()


async def trips_aiokafka(brokers, partition):
    async with AIOKafkaConsumer(bootstrap_servers=brokers, isolation_level="read_committed") as consumer:
        consumer.assign([TopicPartition(*partition)])
        consumer.seek(TopicPartition(*partition), 0)
        try:
            await consumer.getmany(timeout_ms=2000)
        except errors.KafkaError as error:
            return "Control batch did not contain any records" in str(error)
    return False


@on_own_node
async def test_an_abort_marker_that_compaction_emptied_is_read_past(node, own):
    eager = {"segment.ms": "1", "delete.retention.ms": "0", "min.cleanable.dirty.ratio": "0"}
    (partition,) = await own.topic(config={"cleanup.policy": "compact"} | eager)
    await (await own.transactional()).send({partition: outgoing("aborted")})
    await own.transactional()
    filler = await own.broker.producer()

    async def emptied():
        await filler.send({partition: [(b"filler", b"kept", int(time.time() * 1000), ())]})
        return await trips_aiokafka(node.brokers, partition)

    await until(emptied)
    await (await own.transactional()).send({partition: outgoing("aborted later")})
    await own.transactional()
    end = await own.write(partition, "last")
    assert set(values_of(await own.read(partition, 0, end))) == {"kept", "last"}
    worker = await own.alone(partition.topic, broker=await own.connect(clients=Spy()))
    worker.consumer.seek(partition, 0)
    await worker.until_at(partition, end)
    assert set(worker.values(partition)) == {"kept", "last"}


@on_own_node
async def test_with_the_broker_frozen_every_call_meets_its_deadline_and_closing_returns(node, own):
    (partition,) = await own.topic()
    await own.transactional()  # The coordinators take a while to start, so they do so under the usual deadline.
    await own.broker.committed([partition])
    broker = await own.connect(3)
    plain, transactional = await broker.producer(), await broker.producer(f"{own.prefix}.task")
    await transactional.send({partition: outgoing("never committed")})
    worker = await own.alone(partition.topic, broker=broker)
    offsets = {partition: Committed(1, "")}
    with frozen(node):
        calls = [plain.send({partition: outgoing("a")}), transactional.commit(offsets), broker.producer()]
        calls += [worker.consumer.commit(offsets), worker.consumer.confirm(), broker.topics()]
        async with asyncio.timeout(10):
            assert [type(each) for each in await asyncio.gather(*calls, return_exceptions=True)] == [Unavailable] * 6
            await broker.close()
    await own.broker.producer(f"{own.prefix}.task")
    end = await own.write(partition, "last")
    assert "never committed" not in values_of(await own.read(partition, 0, end))


@on_own_node
async def test_a_cancelled_commit_is_not_sent_once_the_connection_is_back(node, own):
    (partition,), spy = await own.topic(), Spy()
    worker = await own.alone(partition.topic, broker=await own.connect(clients=spy))
    with frozen(node):
        link = spy.consumers[0]._client.send.__self__
        for connection in link.pool.connections(link):
            connection.close()
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(worker.consumer.commit({partition: Committed(1, "")}), 0.1)
    assert await worker.consumer.confirm()
    await long_enough()
    assert await own.broker.committed([partition]) == {}


@on_own_node
async def test_a_pause_keeps_what_was_fetched(node, own):
    (partition,) = await own.topic()
    await own.write(partition, *map(str, range(500)))
    worker = await own.alone(partition.topic)
    worker.consumer.seek(partition, 0)
    worker.consumer.pause(partition)
    await worker.until(lambda: worker.consumer.in_touch(partition))
    assert worker.fetched(partition) == []
    with frozen(node):
        worker.consumer.resume(partition)
        await worker.until_at(partition, 500)


@on_own_node
async def test_through_a_restart_offsets_never_vanish_and_clients_wait_quietly(node, own, caplog, monkeypatch):
    (partition,) = await own.topic()
    worker = await own.alone(partition.topic)
    commits = {partition: Committed(0, "progress")}
    await worker.consumer.commit(commits)
    producer = await own.transactional()
    await producer.send({partition: outgoing("before")})
    loop, attempts = asyncio.get_running_loop(), []
    connect = loop.create_connection
    monkeypatch.setattr(loop, "create_connection", lambda *a, **k: attempts.append(a) or connect(*a, **k))

    node.kill()
    try:
        sending = asyncio.create_task(producer.send({partition: outgoing("during")}))
        reading = asyncio.create_task(own.broker.committed([partition]))
        await asyncio.sleep(2)
        assert 0 < len(attempts) < 100  # Three clients that retried every 10 ms would make 600.
        assert 1 <= len([record for record in caplog.records if record.levelno >= logging.WARNING]) <= 3
    finally:
        await asyncio.to_thread(node.start)
    assert await reading == commits
    await sending
    await producer.commit({})
    await until(worker.consumer.confirm)
    worker.consumer.seek(partition, 0)
    await worker.until(lambda: worker.values(partition) == ["before", "during"])


async def test_an_answer_from_a_loading_coordinator_is_not_taken_for_no_offsets(rig):
    (partition,), send = await rig.topic(), rig.broker._link.send
    await (await rig.alone(partition.topic)).consumer.commit({partition: Committed(3, "")})
    codes = [errors.GroupLoadInProgressError.errno, 0]

    async def loading(node, request):
        response = await send(node, request)
        if isinstance(request, FetchCommits) and codes:
            response.topics, response.error_code = [], codes.pop()
        return response

    rig.broker._link.send = loading
    assert await rig.broker.committed([partition]) == {partition: Committed(3, "")}
    assert not codes

"""Delay, silence, quotas, error codes and old versions, through a proxy in front of the shared broker."""

import asyncio
import contextlib
import logging
import struct
import time

import pytest

from asyncstreams._broker.kafka import Clients, codes, connection
from asyncstreams._broker.kafka.describing import DescribeProducers, DescribeTransaction
from asyncstreams._broker.kafka.faults import translate
from asyncstreams._broker.kafka.metadata import ClusterState
from asyncstreams._broker.protocol import Committed, Fenced, Partition, Refused, Unavailable
from tests.broker.test_contract_support import TIMESTAMP, becomes, outgoing, until, values_of
from tests.broker.test_kafka_defects import tidy_rig
from tests.support import proxy as kinds
from tests.support.proxy import Proxy, framed

NOT_ENOUGH_REPLICAS, CONCURRENT_TRANSACTIONS, GROUP_MAX_SIZE_REACHED = 19, 51, 81


@pytest.fixture
def proxy(kafka):
    with Proxy(kafka) as proxy:
        yield proxy


@pytest.fixture
async def rig(proxy, unique):
    async with tidy_rig(proxy.brokers, unique) as rig:
        yield rig


def large(count):
    """Records of which two fill a batch."""
    return [(None, b"%06d" % number * 40_000, TIMESTAMP, ()) for number in range(count)]


async def read_all(rig, partition, end):
    return [record.value for fetched in await rig.read(partition, 0, end) for record in fetched.records]


def produce_answer(request, partition, code):
    name = partition.topic.encode()
    topics = struct.pack(f">ih{len(name)}si", 1, len(name), name, 1)
    return framed(request[8:12] + topics + struct.pack(">ihqqqi", partition.number, code, -1, -1, -1, 0))


async def test_many_tasks_share_connections_and_requests(rig, proxy):
    partitions = await rig.topic(60)
    await (await rig.broker.producer()).send(dict.fromkeys(partitions, outgoing("a", "b")))
    accepted, proxy.round_trip = proxy.accepted, 0.04
    proxy.requests.clear()

    async def start(partition):
        producer = await rig.transactional(f"task-{partition.number}")
        assert await rig.broker.committed([partition], settled=True) == {}
        first = (await rig.broker.start_offsets([partition]))[partition]
        end = (await rig.broker.end_offsets([partition], committed=False))[partition]
        assert values_of(await rig.read(partition, first, end)) == ["a", "b"]
        await producer.send({partition: outgoing("c")})
        await producer.commit({partition: Committed(2, "")})

    await asyncio.gather(*map(start, partitions))
    assert proxy.accepted - accepted <= 25
    for kind in (kinds.FETCH, kinds.LIST_OFFSETS, kinds.OFFSET_FETCH, kinds.FIND_COORDINATOR):
        assert 0 < proxy.requests[kind] < 40, kind
    await becomes(lambda: rig.broker.committed(partitions), dict.fromkeys(partitions, Committed(2, "")))


async def test_one_tasks_error_does_not_fail_those_that_share_its_request(rig):
    (partition,), missing = await rig.topic(), Partition(f"{rig.prefix}-missing", 0)
    asking = [rig.broker.start_offsets([each]) for each in (partition, missing)]
    found, refusal = await asyncio.gather(*asking, return_exceptions=True)
    assert found == {partition: 0}
    assert isinstance(refusal, Refused)


async def test_a_client_with_another_id_gets_connections_of_its_own(rig, proxy):
    class Renaming(Clients):
        def producer(self, **config):
            return super().producer(**config | {"client_id": "the-writer"})

    (partition,), renamed = await rig.topic(), set()
    proxy.on_request = lambda node, kind, frame: renamed.add(kind) if b"the-writer" in frame else None
    rig.broker = await rig.connect(clients=Renaming())
    await rig.write(partition, "a")
    assert values_of(await rig.read(partition, 0, 1)) == ["a"]
    assert kinds.PRODUCE in renamed
    assert kinds.FETCH not in renamed


async def test_hundreds_of_reads_tail_over_two_connections_and_a_stalled_one_starves_none(rig, proxy):
    partitions = await rig.topic(20)
    producer = await rig.broker.producer()
    await producer.send(dict.fromkeys(partitions[:4], large(4)))
    broker, seen = await rig.connect(buffer_bytes=2 << 20), []

    async def tail(partition, start):
        async for fetched in broker.read(partition, start, None):
            seen.extend(values_of([fetched]))

    async with contextlib.AsyncExitStack() as stack:
        for partition in partitions[:4]:
            await anext(await stack.enter_async_context(contextlib.aclosing(broker.read(partition, 0, None))))
        accepted = proxy.accepted
        tails = [asyncio.create_task(tail(partition, 0)) for partition in partitions[4:] * 15]
        for value in "ab":
            await producer.send(dict.fromkeys(partitions[4:], outgoing(value)))
            await until(lambda value=value: seen.count(value) == len(tails))
        for task in tails:
            task.cancel()
    assert proxy.accepted - accepted <= 2


async def test_topics_are_asked_for_by_name(rig, proxy):
    (partition,), (other,), answers = await rig.topic(), await rig.topic(name="other"), []
    proxy.on_answer = lambda node, kind, frame: answers.append(frame) or frame
    rig.broker = await rig.connect()
    assert await rig.broker.topics([partition.topic, f"{rig.prefix}-missing"]) == {partition.topic: 1}
    await rig.broker.trim({partition: await rig.write(partition, "a")})
    await rig.alone(partition.topic)
    assert not [frame for frame in answers if other.topic.encode() in frame]


async def test_batches_of_one_partition_are_in_flight_together_and_survive_a_lost_connection(rig, proxy):
    (partition,), records = await rig.topic(), large(24)
    producer = await rig.transactional()
    proxy.round_trip = 0.1
    sending = asyncio.create_task(producer.send({partition: records}))
    await until(lambda: proxy.most_unanswered[kinds.PRODUCE] >= 3)
    proxy.reset()
    assert await sending == {partition: 24}
    await producer.commit({})
    proxy.round_trip = 0
    assert proxy.most_unanswered[kinds.PRODUCE] <= 5
    assert await read_all(rig, partition, 24) == [value for _, value, _, _ in records]


@pytest.mark.parametrize("rejected", [1, 3])
async def test_a_batch_that_is_turned_down_in_flight_keeps_its_place(rig, proxy, rejected):
    (partition,), records = await rig.topic(), large(14)

    def reject_once(node, kind, frame):
        if kind == kinds.PRODUCE and proxy.requests[kind] == rejected:
            return produce_answer(frame, partition, NOT_ENOUGH_REPLICAS)
        return None

    proxy.on_request, proxy.round_trip = reject_once, 0.02
    assert await (await rig.broker.producer()).send({partition: records}) == {partition: 14}
    assert await read_all(rig, partition, 14) == [value for _, value, _, _ in records]
    assert rig.broker.holdups() == []


async def test_too_few_replicas_are_named_once_they_last(rig, proxy, caplog):
    (partition,), broker = await rig.topic(), await rig.connect(4.5)
    proxy.on_request = lambda _, kind, frame: kind == kinds.PRODUCE and produce_answer(frame, partition, 19)
    with pytest.raises(Unavailable, match="The last error was NOT_ENOUGH_REPLICAS"):
        await (await broker.producer()).send({partition: outgoing("a")})
    assert [holdup.kind for holdup in broker.holdups()] == ["replicas"]
    assert f"{partition} has too few in-sync replicas" in caplog.text
    assert proxy.requests[kinds.PRODUCE] < 20


async def test_a_transaction_that_is_still_ending_is_asked_again_sooner_than_aiokafka_would(rig, proxy, monkeypatch):
    (partition,), producer, pauses = await rig.topic(), await rig.transactional(), []
    await rig.write(partition, "a")
    proxy.on_request = lambda _, kind, frame: (
        kind == kinds.END_TXN
        and proxy.requests[kind] <= 3
        and framed(frame[8:12] + struct.pack(">ih", 0, CONCURRENT_TRANSACTIONS))
    )
    await producer.send({partition: outgoing("b")})
    sleep = asyncio.sleep
    monkeypatch.setattr(asyncio, "sleep", lambda seconds: pauses.append(seconds) or sleep(seconds))
    await producer.commit({})
    assert proxy.requests[kinds.END_TXN] == 4
    assert sum(sorted(pause for pause in pauses if pause)[:3]) < 0.01


async def test_a_throttle_is_obeyed_and_named_and_spends_no_deadline(rig, proxy, caplog):
    (partition,), broker, sent = await rig.topic(), await rig.connect(1.5), []
    producers = [await rig.transactional(), await broker.producer(), await broker.producer(f"{rig.prefix}.task")]

    def throttle_once(node, kind, frame):
        if kind != kinds.PRODUCE:
            return frame
        sent.append(time.monotonic())
        return frame[:-4] + struct.pack(">i", 2000) if len(sent) == 1 else frame

    proxy.on_answer = throttle_once
    await producers[1].send({partition: outgoing("a")})
    assert [holdup.kind for holdup in broker.holdups()] == ["quota"]
    await producers[2].commit({partition: Committed(1, "")})
    await producers[2].send({partition: outgoing("b")})
    assert sent[1] - sent[0] >= 2
    assert "producer_byte_rate" in caplog.text
    assert "Cannot reach" not in caplog.text


async def test_when_all_connections_go_silent_one_timeout_finds_them_all(rig, proxy, caplog, monkeypatch):
    monkeypatch.setattr(connection, "TIMEOUT", 600)  # Only the first of the quick timeouts can end these.
    (partition,) = await rig.topic()
    worker = await rig.alone(partition.topic, broker=rig.broker)
    worker.consumer.seek(partition, 0)
    producer = await rig.transactional()
    await producer.send({partition: outgoing("before")})
    await producer.commit({})
    await rig.write(partition, "plain")
    proxy.silence()
    await rig.write(partition, "during")
    caplog.clear()
    monkeypatch.setattr(connection, "QUICK_TIMEOUT", 600)
    async with asyncio.timeout(30):
        await producer.send({partition: outgoing("after")})
        await producer.commit({partition: Committed(1, "")})
        await rig.broker.topic_config(partition.topic)
        await worker.consumer.commit({partition: Committed(2, "")})
    await worker.until(lambda: worker.values(partition) == ["before", "plain", "during", "after"])
    assert not [record for record in caplog.records if record.levelno >= logging.ERROR]


OLD_VERSIONS = {
    "1.0": {kinds.FETCH: 6, kinds.METADATA: 5, kinds.LIST_OFFSETS: 2, kinds.PRODUCE: 5, kinds.FIND_COORDINATOR: 1},
    "oldest": {kinds.FETCH: 4, kinds.METADATA: 4, kinds.LIST_OFFSETS: 2, kinds.PRODUCE: 3, kinds.FIND_COORDINATOR: 1},
    "2.0": {kinds.FETCH: 8, kinds.METADATA: 6, kinds.LIST_OFFSETS: 3},
    "2.1": {kinds.FETCH: 10, kinds.METADATA: 7, kinds.LIST_OFFSETS: 4},
    "2.3": {kinds.METADATA: 8},
    "2.4": {kinds.METADATA: 9, kinds.FIND_COORDINATOR: 3},
    "2.8": {kinds.METADATA: 10},
    "3.0": {kinds.METADATA: 11},
}


async def test_older_versions_of_each_request_are_spoken(rig, proxy):
    (partition,), end = await rig.topic(), 0
    for name, proxy.versions in OLD_VERSIONS.items():
        rig.broker = await rig.connect()
        await (await rig.transactional()).send({partition: outgoing("aborted")})
        producer = await rig.transactional()
        start, end = end, (await producer.send({partition: outgoing(name)}))[partition] + 1
        await producer.commit({})
        await becomes(lambda: rig.broker.end_offsets([partition], committed=True), {partition: end})
        assert values_of(await rig.read(partition, start, end)) == [name]
        assert bool(await rig.broker.topic_ids([partition.topic])) == (proxy.versions[kinds.METADATA] >= 10)


async def test_a_takeover_goes_on_where_the_broker_cannot_describe_transactions(rig, proxy):
    (partition,) = await rig.topic()
    proxy.versions = dict.fromkeys([DescribeProducers.API_KEY, DescribeTransaction.API_KEY])
    rig.broker = await rig.connect()
    await (await rig.transactional()).send({partition: outgoing("aborted")})
    producer = await rig.transactional()
    await producer.settle([partition], [partition])
    await producer.send({partition: outgoing("next")})


async def test_a_request_that_the_broker_lacks_is_refused_by_name(rig, proxy):
    (partition,) = await rig.topic()
    proxy.versions = {kinds.FETCH: 3, kinds.INIT_PRODUCER_ID: None}
    rig.broker = await rig.connect()
    with pytest.raises(Refused, match="Fetch requests need one of versions 4 to 11"):
        await rig.read(partition, 0, 1)
    with pytest.raises(Refused, match="no usable version of InitProducerId"):
        await rig.broker.producer()


async def test_a_full_group_is_a_refusal(rig, proxy):
    (partition,) = await rig.topic()
    full = struct.pack(">ihihhhi", 0, GROUP_MAX_SIZE_REACHED, -1, 0, 0, 0, 0)
    proxy.on_request = lambda _, kind, frame: kind == kinds.JOIN_GROUP and framed(frame[8:12] + full)
    with pytest.raises(Refused, match=r"group\.max\.size"):
        await rig.alone(partition.topic)


def test_every_code_of_kafka_is_named_and_sorted():
    translated = {code: translate(codes.error(code, "it"), "go on") for code in range(1, 137)}
    assert not [error for error in translated.values() if "error code" in str(error) or "Unknown" in str(error)]
    assert {code for code, error in translated.items() if isinstance(error, Fenced)} == {47, 48, 49, 90, 120}
    assert all(isinstance(translated[code], Unavailable) for code in (19, 74, 75, 78, 88, 89, 100))
    assert all(isinstance(translated[code], Refused) for code in (73, 76, 81, 87, 112))
    assert str(translate(codes.error(999, "it"), "go on")) == "Cannot go on: error code 999 (it)."


async def test_a_new_topic_is_found_after_an_answer_that_calls_it_unknown_and_gives_its_id(rig, monkeypatch):
    """A node looks a topic up, and then its id. The topic can come into being between the two."""
    ask, raced = ClusterState.ask, set()

    async def ask_during_the_creation(self, node, topics):
        view = await ask(self, node, topics)
        for name, topic in view.topics.items():
            if name.endswith("raced") and not topic.code and name not in raced:
                raced.add(name)
                view.topics[name] = topic._replace(code=codes.UNKNOWN_TOPIC, partitions={})
        return view

    monkeypatch.setattr(ClusterState, "ask", ask_during_the_creation)
    async with asyncio.timeout(20):
        (partition,) = await rig.topic(name="raced")
    assert raced == {partition.topic}
    assert await rig.broker.topics(raced) == {partition.topic: 1}

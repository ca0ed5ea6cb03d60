"""Record batches as other producers write them: compressed, in old formats, damaged, or with odd header names."""

import random
import struct

import pytest
from aiokafka import AIOKafkaProducer, codec, errors
from aiokafka.record.default_records import DefaultRecordBatchBuilder
from aiokafka.record.legacy_records import LegacyRecordBatchBuilder
from aiokafka.record.util import calc_crc32c

from asyncstreams._broker.kafka.batches import Inflater, TooLarge
from asyncstreams._broker.kafka.feed import Feed
from asyncstreams._broker.protocol import Partition, Refused
from tests.broker.test_contract_support import TIMESTAMP
from tests.broker.test_kafka_defects import Spy, tidy_rig

CODECS = {"none": 0, "gzip": 1, "snappy": 2, "lz4": 3, "zstd": 4}
PLENTY = 1 << 30


@pytest.fixture
async def rig(kafka, unique):
    async with tidy_rig(kafka, unique) as rig:
        yield rig


def new_feed(offset=0, limit=None):
    inflater = Inflater(0)
    inflater.limit = limit or inflater.limit
    return Feed(Partition("topic", 0), offset, None, inflater)


def batch(base, values, compression=0, headers=()):
    builder = DefaultRecordBatchBuilder(2, compression, 0, -1, -1, 0, PLENTY)
    for number, value in enumerate(values):
        builder.append(number, TIMESTAMP + base + number, b"key", value, list(headers))
    return struct.pack(">q", base) + bytes(builder.build())[8:]


def with_bad_names(data, compression="none"):
    """The uncompressed batch with each header NAME renamed, and then compressed."""
    records = data[61:].replace(b"NAME", b"a\xff\xfez")
    if CODECS[compression]:
        records = bytes(getattr(codec, f"{compression}_encode")(records))
    body = data[21:22] + bytes([CODECS[compression]]) + data[23:61] + records
    return data[:8] + struct.pack(">i", 9 + len(body)) + data[12:17] + struct.pack(">I", calc_crc32c(body)) + body


def test_records_of_the_oldest_format_have_no_timestamp():
    builder = LegacyRecordBatchBuilder(0, 0, 1000)
    for offset in range(3):
        builder.append(offset, None, None, b"%d" % offset)
    feed = new_feed(1)
    feed.add(bytes(builder.build()), None, True)
    found = [(r.offset, r.value, r.timestamp, r.headers) for r in feed.take(9, PLENTY)]
    assert found == [(1, b"1", -1, []), (2, b"2", -1, [])]


def test_a_damaged_batch_is_not_delivered():
    with pytest.raises(errors.CorruptRecordException):
        new_feed().add(batch(0, [b"intact"]).replace(b"intact", b"broken"), None, True)


@pytest.mark.parametrize("seed", range(30))
def test_any_mix_of_batches_gives_each_record_once_however_it_is_taken(seed):
    chance = random.Random(seed)
    data, expected = b"", []
    for _ in range(chance.randint(1, 8)):
        values = [chance.choice([None, b"", b"x" * 700, chance.randbytes(30)]) for _ in range(chance.randint(1, 9))]
        if chance.random() < 0.4:
            named = batch(len(expected), values, headers=[("NAME", None), ("ok", b"1")])
            data += with_bad_names(named, list(CODECS)[seed % 5])
            headers = [("a\ufffd\ufffdz", None), ("ok", b"1")]
        else:
            data += batch(len(expected), values, chance.choice([0, seed % 5]))
            headers = []
        expected += [(at, TIMESTAMP + at, value, headers) for at, value in enumerate(values, len(expected))]
    start = chance.randrange(len(expected))
    feed, found = new_feed(start), []
    feed.add(data + batch(len(expected), [b"cut short"])[:40], None, True)
    while feed.held:
        limit = chance.randint(1, 12)
        records = feed.take(limit, chance.choice([1, 1000, PLENTY]))
        assert len(records) <= limit
        found += [(record.offset, record.timestamp, record.value, record.headers) for record in records]
        if feed.inflated and chance.random() < 0.5:
            feed.deflate()
    assert found == expected[start:]
    assert feed.position == len(expected)


@pytest.mark.parametrize("compression", range(1, 5))
def test_a_batch_is_refused_only_past_the_limit_and_after_the_records_before_it(compression):
    feed = new_feed(limit=100_000)
    feed.add(batch(0, [bytes(99_000)], compression) + batch(1, [bytes(101_000)], compression), None, True)
    assert [len(record.value) for record in feed.take(9, PLENTY)] == [99_000]
    with pytest.raises(TooLarge):
        feed.take(9, PLENTY)


@pytest.mark.parametrize("magic", [0, 1])
def test_the_limit_holds_for_the_old_formats(magic):
    builder = LegacyRecordBatchBuilder(magic, CODECS["gzip"], PLENTY)
    builder.append(0, TIMESTAMP, None, bytes(5000))
    data = bytes(builder.build())
    roomy, tight = new_feed(), new_feed(limit=4000)
    roomy.add(data, None, True)
    tight.add(data, None, True)
    assert [record.value for record in roomy.take(9, PLENTY)] == [bytes(5000)]
    with pytest.raises(TooLarge):
        tight.take(9, PLENTY)


@pytest.mark.parametrize("compression", CODECS)
async def test_a_header_name_that_is_not_utf8_harms_no_record(rig, kafka, compression):
    (partition,) = await rig.topic()
    async with AIOKafkaProducer(bootstrap_servers=kafka) as producer:
        odd = producer.create_batch()
        for name in ("before", "NAME", "after"):
            odd.append(key=None, value=name.lower().encode(), timestamp=TIMESTAMP, headers=[(name, b"1")])
        odd._buffer = with_bad_names(bytes(odd._build()), compression)
        await (await producer.send_batch(odd, partition.topic, partition=0))
    records = [record for fetched in await rig.read(partition, 0, 3) for record in fetched.records]
    assert [record.value for record in records] == [b"before", b"name", b"after"]
    assert [record.headers for record in records] == [[(name, b"1")] for name in ("before", "a\ufffd\ufffdz", "after")]


async def test_polls_and_reads_of_compressed_batches_keep_to_the_budget(rig):
    partitions, spy, budget = await rig.topic(8), Spy(), 2 << 20
    producer = await (await rig.connect(compression="zstd")).producer()
    await producer.send(dict.fromkeys(partitions, [(None, bytes(100_000), TIMESTAMP, ())] * 40))
    rig.broker = await rig.connect(clients=spy, buffer_bytes=budget)
    worker = await rig.alone(partitions[0].topic, broker=rig.broker)
    feeds, poll, inflated = spy.consumers[0]._fetcher._feeds, worker.consumer.poll, []

    async def measured(limit):
        inflated.append(sum(feed.inflated for feed in feeds.values()))
        return await poll(limit)

    worker.consumer.poll = measured
    for partition in partitions:
        worker.consumer.seek(partition, 0)
    for partition in partitions:
        await worker.until_at(partition, 40)
    assert all(len(worker.values(partition)) == 40 for partition in partitions)
    assert 0 < max(inflated) <= budget
    assert max(sum(len(fetched.records) for fetched in news) for news in worker.polls) * 100_000 <= budget
    assert max(len(fetched.records) for fetched in await rig.read(partitions[0], 0, 40)) * 100_000 <= budget // 2


async def test_a_batch_that_inflates_past_the_limit_is_refused_by_name_until_buffer_bytes_is_raised(rig, kafka):
    (partition,) = await rig.topic()
    async with AIOKafkaProducer(bootstrap_servers=kafka, compression_type="zstd", max_batch_size=PLENTY) as producer:
        bomb = producer.create_batch()
        for _ in range(65):
            bomb.append(key=None, value=bytes(1 << 20), timestamp=TIMESTAMP)
        await (await producer.send_batch(bomb, partition.topic, partition=0))
    refusal = r"offset 0 of .*\[0\] inflates to more than 67,108,864 bytes. Raise buffer_bytes"
    with pytest.raises(Refused, match=refusal):
        await rig.read(partition, 0, 65)
    worker = await rig.alone(partition.topic)
    worker.consumer.seek(partition, 0)
    with pytest.raises(Refused, match=refusal):
        await worker.until(lambda: False)
    rig.broker = await rig.connect(buffer_bytes=70 << 20)
    assert sum(len(fetched.records) for fetched in await rig.read(partition, 0, 65)) == 65

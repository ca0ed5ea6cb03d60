"""What is written: sizes at the broker's limits, compression, transactions and the user's own clients."""

from collections import Counter

import pytest
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer

from asyncstreams import AsyncStreamsError, Clients, Context, RecordError, Store, Topology
from tests.scenarios.apps import relay, tally
from tests.scenarios.rig import keys
from tests.support.checkers import ExactlyOnce, NoLoss, WholeRecords
from tests.support.outsider import eventually

LIMIT = 1_048_588
blobs = Store("blobs", bytes)


def oversized(rig, where):
    def handle(record, ctx: Context[list]) -> None:
        ctx.emit([record.value])
        if record.key == "big" and where == "output":
            ctx.emit([record.value, None, "x" * 2_000_000])
        elif record.key == "big":
            ctx.state(blobs).set(bytes(2_000_000))

    topology = Topology(rig.group)
    topology.source(rig.source, value=int).process(handle, stores=[blobs]).sink(rig.sink)
    return topology


def failing(rig, text="no"):
    def refuse(value):
        raise ValueError(text)

    topology = Topology(rig.group, dead_letter=rig.dead)
    topology.source(rig.source, value=bytes).for_each(refuse)
    return topology


@pytest.mark.parametrize("where", ["output", "state"])
def test_two_megabytes_are_that_records_error(rig, where):
    rig.create()
    rig.feed(["a", "big", "b"])
    with pytest.raises(RecordError, match=r"offset 1, .* takes 2,000,0\d\d bytes|takes 2,000,1\d\d bytes.*max.message"):
        rig.catch_up(oversized(rig, where))
    assert rig.committed()[0] in (None, 0, 1)

    rig.catch_up(oversized(rig, where), dead_letter=rig.dead)
    dead = eventually(lambda: [int(letter.value()) for letter in rig.kafka.scan(rig.dead)])
    rig.history(failing={1}, dead_letters=dead).check(NoLoss(), ExactlyOnce(), WholeRecords())


def test_a_record_at_the_limit_with_a_huge_error_gets_a_bounded_dead_letter(rig):
    rig.create()
    value = b"v" * (LIMIT - 75 - 50)  # A batch of one record adds 75 bytes.
    rig.kafka.send(rig.source, [("k", value)])
    rig.catch_up(failing(rig, "e" * 1_000_000))
    (letter,) = rig.kafka.read(rig.dead)
    assert letter.value() == value
    assert dict(letter.headers())["asyncstreams.error"].startswith(b"ValueError: eee")
    assert sum(len(text) for _, text in letter.headers()) < 4000


def test_a_dead_letter_that_cannot_fit_stops_the_app(rig):
    rig.create()
    rig.kafka.create(rig.dead)
    rig.kafka.send(rig.source, [("k", b"v" * (LIMIT - 75 - 50))])
    with pytest.raises(RecordError, match=f"cannot be dead-lettered.*{rig.dead}"):
        rig.catch_up(failing(rig, "e" * 1_000_000))
    assert not rig.committed()[0]


@pytest.mark.parametrize("guarantee", ["at_least_once", pytest.param("exactly_once", marks=pytest.mark.slow)])
def test_a_dead_letter_topic_that_is_deleted_stops_the_app(rig, guarantee):
    rig.create()
    rig.feed(["a"])
    worker = rig.start(failing(rig), guarantee=guarantee, session_timeout=2)
    rig.await_end()
    rig.kafka.delete(rig.dead)
    rig.feed(["b"])
    assert rig.dead in worker.failure()
    assert rig.committed() == [1]


@pytest.mark.parametrize("codec", ["gzip", "snappy", "lz4", "zstd"])
def test_every_codec_is_read_and_written(rig, codec):
    rig.create()
    rig.feed(keys(500), compression_type=codec, linger_ms=50)
    rig.catch_up(tally(rig), compression=codec)
    rig.feed(keys(20), compression_type=codec)
    rig.catch_up(tally(rig), compression=codec, state_dir=rig.directory / "restored")
    rig.check_exact()
    assert codec in rig.kafka.codecs(rig.sink)


def test_exactly_once_output_hides_what_a_killed_worker_had_sent(rig):
    rig.create()
    rig.feed(keys(300))
    settings = {"guarantee": "exactly_once", "instance_id": "only"}
    worker = rig.spawn("relay_that_freezes", {"TEST_FREEZE_AT": "commit_transaction"}, **settings)
    eventually(worker.is_frozen)
    worker.kill()
    rig.start(relay(rig), **settings)
    rig.check_exact()
    assert len(rig.outputs("read_uncommitted")) > 300


def test_every_client_comes_from_the_factory(rig):
    made, sent = Counter(), Counter()

    class CountingProducer(AIOKafkaProducer):
        async def send_batch(self, batch, topic, **options):
            sent[topic] += batch.record_count()
            return await super().send_batch(batch, topic, **options)

    class Wrapper:
        def __init__(self, inner):
            self.inner = inner

        def __getattr__(self, name):
            return getattr(self.inner, name)

    class Counting(Clients):
        def consumer(self, **config):
            made["member" if config["group_id"] else "reader"] += 1
            return Wrapper(AIOKafkaConsumer(**config))

        def producer(self, **config):
            return CountingProducer(**config)

        def admin(self, **config):
            made["admin"] += 1
            return super().admin(**config)

    rig.create()
    for number in range(2):
        rig.feed(keys(50))
        rig.catch_up(tally(rig), clients=Counting(), state_dir=rig.directory / str(number))
    rig.check_exact()
    assert (made["admin"], made["member"], sent[rig.sink]) == (2, 2, 100)
    assert made["reader"] and sent[rig.changelog]


def test_a_factory_may_not_undo_the_guarantees(rig):
    class Careless(Clients):
        def consumer(self, **config):
            return super().consumer(**config | {"enable_auto_commit": True})

    rig.create()
    with pytest.raises(AsyncStreamsError, match="clients must leave enable_auto_commit"):
        rig.catch_up(relay(rig), clients=Careless())

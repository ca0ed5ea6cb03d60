"""Whole workers on a cluster that lets them down. `make clusters` runs those that are marked slow."""

import asyncio
import logging
from contextlib import closing

import pytest
from aiokafka import AIOKafkaProducer
from confluent_kafka.admin import AdminClient

from asyncstreams import Retry, Topology
from tests.broker.test_kafka_batches import with_bad_names
from tests.scenarios.apps import tally
from tests.scenarios.rig import Rig, keys
from tests.support.outsider import Outsider, eventually
from tests.support.proxy import Proxy


def test_records_with_a_header_name_that_is_not_utf8_are_parked_and_dead_lettered(rig, kafka):
    async def produce():
        async with AIOKafkaProducer(bootstrap_servers=kafka) as producer:
            batch = producer.create_batch()
            for number in range(20):
                batch.append(key=b"k", value=b"%d" % number, timestamp=None, headers=[("NAME", b"1")])
            batch._buffer = with_bad_names(bytes(batch._build()))
            await (await producer.send_batch(batch, rig.source, partition=0))

    async def check(number):
        if number == 0:
            raise ValueError("not this one")
        return number

    rig.create()
    asyncio.run(produce())
    topology = Topology(rig.group, dead_letter=rig.dead, buffer_records=4)
    source = topology.source(rig.source, value=int, overflow="park")
    source.map(check, retry=Retry(3, delay=0.3)).sink(rig.sink)
    rig.catch_up(topology)
    eventually(lambda: rig.outputs() == list(range(1, 20)))
    assert sum(rig.kafka.ends(f"{rig.group}.{rig.source}.parked")) > 0
    written = [*rig.kafka.read(rig.sink), *rig.kafka.read(rig.dead)]
    assert [message.headers()[0] for message in written] == [("a\ufffd\ufffdz", b"1")] * 20


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_a_count_is_exact_when_a_worker_starts_from_a_stale_leader(own_kafka, unique, tmp_path):
    cluster = own_kafka(3, separable=True)
    admin = AdminClient({"bootstrap.servers": cluster.brokers, "log_level": 0})
    with closing(Rig(cluster.brokers, unique, tmp_path)) as rig:
        rig.create()
        rig.feed(keys(500))
        worker = rig.start(tally(rig))
        rig.await_end()
        stale = admin.list_topics(rig.source, 30).topics[rig.source].partitions[0].leader
        healthy = ",".join(f"127.0.0.1:{cluster.ports[node]}" for node in cluster.nodes if node != stale)
        cluster.isolate(stale)
        admin = AdminClient({"bootstrap.servers": healthy, "log_level": 0})
        eventually(lambda: stale not in admin.list_topics(timeout=30).brokers)
        rig.kafka.close()
        rig.kafka = Outsider(healthy)
        rig.feed(keys(1000))
        rig.await_end()
        worker.stop()

        rig.start(tally(rig), brokers=f"127.0.0.1:{cluster.ports[stale]}", state_dir=tmp_path / "empty")
        rig.feed(keys(100))
        rig.check_exact()


@pytest.mark.slow
def test_a_worker_comes_back_from_a_black_hole_with_exact_results_and_a_clean_log(rig, kafka, caplog):
    rig.create(4)
    with Proxy(kafka) as proxy:
        unlucky = rig.start(tally(rig), brokers=proxy.brokers, session_timeout=6)
        rig.start(tally(rig), state_dir=rig.directory / "other")
        rig.await_members(2)
        rig.feed(keys(500))
        with proxy.black_hole():
            rig.feed(keys(500))
            rig.await_members(1)
            rig.await_end()
        rig.await_members(2)
        rig.feed(keys(500))
        rig.check_exact()
        unlucky.stop()
    assert not [record for record in caplog.records if record.levelno >= logging.ERROR]

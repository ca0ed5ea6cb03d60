"""Topics that are missing, new or made again."""

import asyncio

from asyncstreams import Topology
from tests.support.outsider import eventually


def test_a_chosen_topic_that_does_not_exist_is_that_records_error(rig):
    dead, north = f"{rig.group}.dead", f"{rig.group}.north"
    for topic in (rig.source, dead, north):
        rig.kafka.create(topic)
    rig.kafka.send(rig.source, [("a", "north"), ("b", "norht"), ("c", "norht"), ("b", "north")])
    topology = Topology(rig.group, dead_letter=dead, create_topics=False)
    topology.source(rig.source, value=str).sink(lambda region: f"{rig.group}.{region}")
    rig.catch_up(topology)
    letters = rig.kafka.read(dead)
    assert sorted(letter.key() for letter in letters) == [b"b", b"c"]
    assert b"norht. That topic does not exist" in dict(letters[0].headers())["asyncstreams.error"]
    assert [record.key() for record in rig.kafka.read(north)] == [b"a", b"b"]


def test_a_chosen_topic_that_cannot_be_made_is_that_records_error(rig):
    rig.create()
    rig.kafka.create(f"{rig.group}.a_b")  # Kafka takes no second topic whose name differs only by . and _.
    rig.kafka.send(rig.source, [("a", "a.b"), ("a", "a_b")])
    topology = Topology(rig.group, on_error="skip")
    topology.source(rig.source, value=str).sink(lambda region: f"{rig.group}.{region}")
    rig.catch_up(topology)
    assert [record.value() for record in rig.kafka.read(f"{rig.group}.a_b")] == [b"a_b"]


async def test_latest_reads_all_that_is_produced_once_running_has_returned(rig):
    await asyncio.to_thread(rig.create)
    producer, seen = rig.kafka.producer(), []

    def produce(value):
        """It blocks the loop, so the worker gets no further meanwhile."""
        producer.produce(rig.source, value, "ada")
        assert producer.flush(30) == 0

    produce("old")
    topology = Topology(rig.group, brokers=rig.kafka.brokers, offset_reset="latest")
    topology.source(rig.source, value=str).for_each(seen.append)
    async with topology.running() as app:
        produce("first")
        await asyncio.to_thread(eventually, lambda: app._worker.membership.tasks())
        produce("second")
        await asyncio.to_thread(eventually, lambda: "second" in seen)
    assert seen == ["first", "second"]

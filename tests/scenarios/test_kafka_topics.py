"""Topics that are missing, new or made again."""

import asyncio
from hashlib import blake2b

from asyncstreams import Topology
from tests.support.outsider import eventually
from tests.upgrade.release import PRESENT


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


def test_ids_are_new_in_a_source_that_is_made_again_and_outlast_a_reset(rig):
    def reset():
        command = ["reset", f"{rig.directory / 'payments.py'}:topology", "--yes", "--brokers", rig.kafka.brokers]
        PRESENT.run("asyncstreams", *command, environ={})

    def handled():
        topology, ids = Topology(rig.group), {}
        topology.source(rig.source, value=str).records().for_each(lambda record: ids.update({record.value: record.id}))
        rig.catch_up(topology)
        return ids

    app = f"topology = Topology({rig.group!r})\ntopology.source({rig.source!r}).records()"
    (rig.directory / "payments.py").write_text(f"from asyncstreams import Topology\n{app}")
    rig.create()
    rig.kafka.send(rig.source, [("ada", "old")])
    plain = blake2b(f"{rig.group} {rig.source} 0 0".encode(), digest_size=16).hexdigest()
    assert handled() == {"old": plain}

    rig.kafka.delete(rig.source)
    rig.create()
    rig.kafka.send(rig.source, [("bo", "new")])
    remade = handled()
    assert remade["new"] != plain
    reset()
    assert handled() == remade


def test_an_app_that_may_not_note_its_sources_runs_and_warns(rig, caplog):
    rig.create(2)
    rig.kafka.send(rig.source, [("ada", "payment")])
    topology, seen = Topology(rig.group, create_topics=False), []
    topology.source(rig.source, value=str).records().for_each(seen.append)
    rig.catch_up(topology)
    assert len(seen) == 1
    assert caplog.text.count(f"create --topic {rig.group}.source-ids.manifest") == 1

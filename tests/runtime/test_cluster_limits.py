"""Large clusters, and managed ones that limit what an app may ask for."""

import asyncio
import re

import pytest

from asyncstreams import Topology
from asyncstreams._broker.memory import MemoryBroker
from tests.runtime.apps import instant, summing


@pytest.fixture
def listings(monkeypatch):
    """What each request for topics has named."""
    asked, topics = [], MemoryBroker.topics
    monkeypatch.setattr(MemoryBroker, "topics", lambda broker, names=None: asked.append(names) or topics(broker, names))
    return asked


async def test_a_worker_asks_only_about_its_own_topics_and_still_sees_them_grow(fleet, listings):
    for topic in ("in", "another-team"):
        fleet.cluster.create_topic(topic, 1)
    topology = Topology("app", dead_letter="dead")
    topology.source("in", value=int).map(instant).sink(lambda _: "out")
    fleet.start(topology)
    fleet.send("a")
    await fleet.drained()
    for topic in ("in", "out"):
        fleet.cluster.grow_topic(topic, 3)
    await asyncio.sleep(30)
    fleet.send(*"abcdefgh")
    await fleet.drained()
    assert all(fleet.cluster.records(("out", number)) for number in range(3))
    assert listings
    assert all(names is not None and "another-team" not in names for names in listings)


async def test_a_pattern_still_finds_new_topics(fleet):
    fleet.cluster.create_topic("in", 1)
    topology = Topology("app")
    topology.source(re.compile("in.*"), value=int).sink("out")
    fleet.start(topology)
    await asyncio.sleep(1)
    fleet.cluster.create_topic("in-2", 1)
    fleet.send("a", topic="in-2")
    await fleet.drained()


async def test_internal_topics_take_the_cap_when_their_source_is_at_it(fleet, caplog):
    fleet.cluster.message_cap = cap = 8 << 20
    fleet.cluster.create_topic("in", 1, {"max.message.bytes": str(cap)})
    fleet.start(summing(instant, overflow="park", dead_letter="dead"))
    fleet.send("a")
    await fleet.drained()
    for topic in ("dead", "app.in.parked", "app.in.replay"):
        assert fleet.cluster.topic_config(topic)["max.message.bytes"] == str(cap)
        assert f"{topic} takes messages of {cap} bytes" in caplog.text

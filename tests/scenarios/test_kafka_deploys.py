"""Internal topics, and which changes to a topology may be deployed over what it has stored."""

import asyncio
import re
import threading

import pytest

from asyncstreams import AsyncStreamsError, Context, Session, Store, Topology, Tumbling, resource
from tests.scenarios.apps import relay, tally
from tests.scenarios.rig import keys
from tests.support.outsider import eventually


def parity(id: int) -> str:
    return str(id % 2)


def everything(rig):
    topology = Topology(rig.group, dead_letter=rig.dead)
    source = topology.source(rig.source, value=int, overflow="park")
    source.key_by(parity, name="parity").count(name="n").changes().sink(rig.sink)
    return topology


def windowed(rig, window, name="w"):
    topology = Topology(rig.group)
    topology.source(rig.source, value=int).window(window).count(name=name).final().sink(rig.sink)
    return topology


def repartitioned(rig, released, name="parity"):
    async def hold(id: int) -> list[int]:
        while not released.is_set():
            await asyncio.sleep(0.05)
        return [id]

    topology = Topology(rig.group)
    topology.source(rig.source, value=int).key_by(parity, name=name).map(hold).sink(rig.sink)
    return topology


def own_topics(rig):
    return {topic.removeprefix(rig.group): n for topic, n in rig.kafka.topics().items() if topic.startswith(rig.group)}


def test_internal_topics_are_created_with_the_right_settings(rig):
    rig.create(3)
    rig.catch_up(everything(rig))
    compacted = {".n.changelog": 3, f".{rig.source}.parked": 3, ".manifest": 1, ".progress": 1}
    compacted[".controls.manifest"] = 1
    kept = {".parity.repartition": 3, f".{rig.source}.replay": 3, f".{rig.group}.parity.repartition.replay": 3}
    assert own_topics(rig) == {"-in": 3, "-out": 3, "-dead": 3} | compacted | kept
    for topic in compacted:
        assert rig.kafka.config(rig.group + topic)["cleanup.policy"] == "compact"
    for topic in kept:
        config = rig.kafka.config(rig.group + topic)
        assert (config["cleanup.policy"], config["retention.ms"], config["retention.bytes"]) == ("delete", "-1", "-1")


@pytest.mark.parametrize(
    ("topic", "partitions", "config", "message"),
    [
        ("n.changelog", 2, {}, "has cleanup.policy=delete.* Set it to compact"),
        ("n.changelog", 2, {"cleanup.policy": "compact,delete"}, "Set it to compact"),
        ("n.changelog", 5, {"cleanup.policy": "compact"}, "has 2 partitions, but the state in .* is kept in 5"),
        ("parity.repartition", 2, {}, r"has retention.ms=\d+.* Set it to -1"),
        ("manifest", 1, {}, "Set it to compact"),
    ],
)
def test_internal_topics_that_exist_are_checked(rig, topic, partitions, config, message):
    rig.create(2)
    rig.kafka.create(f"{rig.group}.{topic}", partitions, config)
    with pytest.raises(AsyncStreamsError, match=message):
        rig.catch_up(everything(rig))


def test_without_create_topics_the_error_lists_all_that_is_needed(rig):
    rig.create(2)
    rig.feed(keys(10))
    with pytest.raises(AsyncStreamsError, match="create_topics is off") as raised:
        rig.catch_up(everything(rig), create_topics=False)
    assert own_topics(rig) == {"-in": 2} and rig.dead in str(raised.value)
    for topic, partitions, rest in re.findall(r"--topic (\S+) --partitions (\d+)(.*)", str(raised.value)):
        rig.kafka.create(topic, int(partitions), dict(re.findall(r"--config (\S+)=(\S+)", rest)))
    rig.catch_up(everything(rig), create_topics=False)
    eventually(lambda: sorted(rig.outputs()) == sorted([1, 2, 3, 4, 5] * 2))


def test_a_missing_source_is_named_and_nothing_is_created(rig):
    rig.kafka.create(f"{rig.source}n")
    worker = rig.spawn("tally")
    assert worker.wait() == 1
    assert f"'{rig.source}' does not exist" in worker.log and f"Did you mean {rig.source}n?" in worker.log
    assert "Traceback" not in worker.log
    assert own_topics(rig) == {"-inn": 1}


def test_a_changed_window_is_refused_until_it_has_a_new_name(rig):
    rig.create()
    rig.catch_up(windowed(rig, Tumbling(60)))
    rig.catch_up(windowed(rig, Tumbling(60, grace=5)))
    for window in Tumbling(30), Tumbling(30, grace=5):
        with pytest.raises(AsyncStreamsError, match=r"w.changelog holds .*size=60000.* new name"):
            rig.catch_up(windowed(rig, window))
    with pytest.raises(AsyncStreamsError, match="needs a session"):
        topology = Topology(rig.group)
        topology.source(rig.source).window(Session(60)).count(name="w")
        rig.catch_up(topology)
    rig.catch_up(windowed(rig, Tumbling(30), name="w2"))
    rig.catch_up(windowed(rig, Tumbling(60)))


def test_growing_the_changelog_too_does_not_get_past_the_manifest(rig):
    rig.create(2)
    rig.catch_up(tally(rig))
    for topic in rig.source, rig.changelog:
        rig.kafka.grow(topic, 3)
    with pytest.raises(AsyncStreamsError, match=r"in 2 partitions, and this topology needs .* in 3"):
        rig.catch_up(tally(rig))


def test_parked_records_may_not_be_stranded(rig):
    rig.create()
    rig.feed(["stuck"] * 100)
    worker = rig.start(tally(rig, overflow="park"), buffer_records=20)
    eventually(lambda: (summary := rig.summary()) and summary.position == 100 and summary.parked)
    worker.stop()
    for changed in tally(rig), relay(rig):
        with pytest.raises(AsyncStreamsError, match=r"records wait in .*\.parked"):
            rig.catch_up(changed)
    rig.release()
    rig.catch_up(tally(rig, overflow="park"))
    rig.feed(["stuck"])
    rig.catch_up(tally(rig))
    rig.check_exact()


def test_repartitioned_records_may_not_be_stranded(rig):
    rig.create()
    rig.feed(keys(10))
    worker = rig.start(repartitioned(rig, released := threading.Event()))
    rig.await_end()
    worker.stop()
    for changed in repartitioned(rig, released, "renamed"), relay(rig):
        with pytest.raises(AsyncStreamsError, match=r"records wait in .*\.parity\.repartition"):
            rig.catch_up(changed)
    released.set()
    rig.catch_up(repartitioned(rig, released))
    rig.catch_up(relay(rig))
    assert sorted(rig.outputs()) == [[id] for id in range(10)]


def test_records_that_old_workers_repartition_during_a_deploy_are_not_stranded(rig):
    @resource
    async def slow_start():  # Resources open after the first check, and before the worker joins.
        rig.feed(keys(10))
        rig.await_end()
        yield

    rig.create()
    rig.start(repartitioned(rig, released := threading.Event()))
    rig.await_members(1)
    changed = Topology(rig.group, resources=[slow_start])
    changed.source(rig.source, value=int).sink(rig.sink)
    assert "records wait in" in rig.start(changed).failure()
    released.set()
    eventually(lambda: sorted(rig.outputs()) == [[id] for id in range(10)])


def test_steps_stores_and_the_guarantee_may_change_around_kept_state(rig):
    def note(record, ctx: Context[int]) -> None:
        ctx.state(added).set(record.value)
        ctx.emit(record.value)

    def counting(prepare, **settings):
        topology = Topology(rig.group, **settings)
        prepare(topology.source(rig.source, value=int)).count(name="n").changes().sink(rig.sink)
        return topology

    added = Store("added", int, ttl=60)
    rig.create()
    for topology in (
        counting(lambda stream: stream),
        counting(lambda stream: stream.map(abs).process(note, stores=[added]), dead_letter=rig.dead),
        counting(lambda stream: stream.filter(lambda id: id >= 0), guarantee="exactly_once"),
    ):
        rig.feed(["k", "k"])
        rig.catch_up(topology)
    eventually(lambda: rig.outputs() == [1, 2, 3, 4, 5, 6])


def test_repartition_topics_are_trimmed_up_to_the_first_unfinished_record(rig):
    rig.create()
    rig.feed(keys(100))
    (released := threading.Event()).set()
    rig.start(repartitioned(rig, released), session_timeout=2)
    topic = f"{rig.group}.parity.repartition"
    rig.await_end()
    rig.await_end(topic)
    released.clear()
    rig.feed(keys(10))
    rig.await_end()
    eventually(lambda: rig.kafka.starts(topic)[0] >= 100 and rig.kafka.is_settled(topic))
    assert [int(record.value()) for record in rig.kafka.scan(topic)] == list(range(100, 110))
    assert rig.kafka.starts(rig.source) == [0]

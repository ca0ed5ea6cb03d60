"""Controls among several workers that crash, move and are refused."""

import asyncio
import logging
from itertools import islice

import pytest

from asyncstreams import BrokerError, Retry, Topology
from asyncstreams._broker.protocol import Partition, Refused, Unavailable
from asyncstreams._formats import controls, letters, names
from asyncstreams._topics.controls import ControlsTopic
from asyncstreams._worker.controls.brakes import Brakes
from asyncstreams._worker.controls.skips import Skips
from tests.runtime.fleet import now, until
from tests.simulation.controls import is_operated
from tests.simulation.scenario import Scenario
from tests.simulation.steps import Call
from tests.simulation.world import Failed, simulate
from tests.support.checkers import History
from tests.support.controls import Asked, SkipsOne

CONTROLS = Partition(names.controls("app"), 0)


def stuck_on(*ids, overflow="wait", delay=20, topics=("in",), **settings):
    async def call(id):
        if id in ids:
            raise OSError("down")
        return id

    topology = Topology("app", dead_letter="dead", session_timeout=3, **settings)
    topology.source(*topics, value=int, overflow=overflow).map(call, retry=Retry(None, delay=delay)).sink("out")
    return topology


def skipped(cluster):
    partitions = (Partition("dead", number) for number in range(cluster.topics()["dead"]))
    found = [letters.decode(record)[1] for partition in partitions for record in cluster.records(partition)]
    return [(letter.error.rpartition(" ")[2], int(letter.record.value)) for letter in found]


async def refuse(request):
    raise Refused("Cannot do that: an ACL is missing.")


@pytest.mark.parametrize("requests", [1, 2, 3, 5, 7])
@pytest.mark.parametrize(
    "options",
    [{}, {"guarantee": "exactly_once"}, {"overflow": "park", "delay": 86_400}],
    ids=["at least once", "exactly once", "parked"],
)
async def test_a_skip_takes_one_record_after_whichever_request_its_worker_dies(fleet, options, requests):
    fleet.cluster.create_topic("in", 1)
    topology = stuck_on(0, 1, **options)
    first = fleet.start(topology)
    fleet.send("k", "k", "k")
    await asyncio.sleep(5)
    second = fleet.start(topology)
    await asyncio.sleep(5)
    owner, other = (first, second) if first.tasks else (second, first)
    left = iter(range(requests - 1))

    async def count_down(request):
        answer = request.apply()
        if next(left, None) is None:
            owner.broker.disconnect(expire=True)
            owner.abort()
        return answer

    for operation in ("init_producer", "send", "send_offsets", "commit", "commit_transaction", "read"):
        owner.network.always(operation, count_down)
    await other.app.control.skip(key="k", reason="once")
    await asyncio.sleep(15)
    History().check(SkipsOne([Asked("once", range(3), stuck=0)], skipped(fleet.cluster), repeats=not options))
    assert (fleet.read(), await other.app.control.list()) == ([], [])


async def test_a_worker_that_wakes_with_an_old_skip_takes_no_second_record(fleet):
    fleet.cluster.create_topic("in", 1)
    frozen = fleet.start(topology := stuck_on(0, 1))
    fleet.send("k", "k")
    await asyncio.sleep(2)
    frozen.broker.freeze()
    other = fleet.start(topology)
    await until(lambda: other.tasks)
    await other.app.control.skip(key="k", reason="once")
    await asyncio.sleep(5)
    frozen.broker.thaw()
    await asyncio.sleep(15)
    History().check(SkipsOne([Asked("once", range(2), stuck=0)], skipped(fleet.cluster), repeats=True))
    assert frozen.worker.controls.board.records == other.worker.controls.board.records == {}


async def test_of_two_topics_on_two_workers_a_skip_takes_the_record_that_has_waited_longer(fleet):
    for topic in "ab":
        fleet.cluster.create_topic(topic, 1)
    workers = [fleet.start(stuck_on(0, 1, topics="ab")) for _ in range(2)]
    await until(lambda: [len(each.tasks) for each in workers] == [1, 1])
    for old, young in ("ab", "ba"):
        fleet.inputs.clear()
        fleet.send(old, topic=old)
        await asyncio.sleep(30)
        fleet.send(old, topic=young)
        assert (await workers[0].app.control.skip(key=old)).topic == old


async def test_a_worker_that_missed_a_tombstone_reads_the_controls_again(fleet):
    fleet.cluster.create_topic("in", 1)
    away, other = (fleet.start(stuck_on()) for _ in range(2))
    await asyncio.sleep(5)
    await away.app.control.pause()
    away.broker.strand([CONTROLS])
    await other.app.control.resume()
    await other.app.control.retry()
    fleet.cluster.compact(CONTROLS, tombstones=False)
    away.broker.reunite()
    await until(lambda: not away.app.status().controls, within=2)


async def test_a_write_whose_answer_is_lost_is_not_repeated(fleet):
    async def lose_answer(request):
        request.apply()
        raise Unavailable("It timed out.")

    fleet.cluster.create_topic("in", 1)
    worker = fleet.start(stuck_on(0, 1))
    fleet.send("k", "k")
    await asyncio.sleep(2)
    worker.network.once("send", lose_answer)
    with pytest.raises(BrokerError, match="may or may not be in force"):
        await worker.app.control.skip(key="k", reason="once")
    await asyncio.sleep(10)
    assert skipped(fleet.cluster) == [("once", 0)]


@pytest.mark.parametrize("obstacle", ["create_topics", "read", "setting"])
async def test_an_app_that_may_not_have_the_topic_runs_without_controls_and_says_so_once(fleet, caplog, obstacle):
    for topic in ("in", "out", "dead", names.replay("app", "in")):
        fleet.cluster.create_topic(topic, 1)
    topology = Topology("app", create_topics=obstacle != "setting")
    topology.source("in", value=int).sink("out")
    if obstacle == "read":
        fleet.cluster.create_topic(CONTROLS.topic, 1, {"cleanup.policy": "compact"})
        fleet.cluster.append(CONTROLS, b"retry", None, 0)
    worker = fleet.start(topology)
    worker.network.always(obstacle, refuse)
    fleet.send("k")
    await asyncio.sleep(100)
    assert fleet.read() == [0]
    assert caplog.text.count("runs without controls") == 1

    worker.network.always(obstacle, None)
    fleet.cluster.create_topic(CONTROLS.topic, 1, {"cleanup.policy": "compact"})
    await worker.app.control.pause()
    await until(lambda: worker.app.status().controls, within=31)


async def test_a_record_that_is_no_control_is_named_and_stops_nothing(fleet, caplog):
    fleet.cluster.create_topic("in", 1)
    worker = fleet.start(stuck_on())
    await asyncio.sleep(1)
    for value in (
        b"\xff",
        b'{"version":2}',
        b'{"version":1,"control":{"kind":"set","at":1,"step":"call","concurrency":0}}',
    ):
        fleet.cluster.append(CONTROLS, b"pause app", value, 0)
    began = now()
    await worker.app.control.pause(key="held")
    assert now() - began < 1
    fleet.send("held", "free")
    await asyncio.sleep(2)
    assert fleet.read() == [1]
    assert f"Offset 1 of {CONTROLS.topic} has no effect here. The control has format version 2" in caplog.text


async def test_a_topic_that_would_forget_a_pause_is_refused(fleet):
    for topic in ("in", CONTROLS.topic):
        fleet.cluster.create_topic(topic, 1)
    worker = fleet.start(stuck_on())
    await worker.started()
    with pytest.raises(BrokerError, match="Set it to compact"):
        await worker.app.control.pause()


async def _load_no_pause(self, load=ControlsTopic.load):
    board = await load(self)
    board.records = {key: record for key, record in board.records.items() if not key.startswith(b"pause")}
    return board


async def _lift_only_the_answers(self, skip):
    spent = self._board.answers(skip) if self._board.taken_by(skip) else [skip]
    if self._board.position >= self._written_to:
        self._written_to = await self._topic.write(lift=map(controls.key_of, spent))


def _could_show(seed):
    if not is_operated(seed):
        return False
    scenario = Scenario(seed)
    return len(scenario.stages) == 1 and any(type(step) is Call for step in scenario.stages[0]) and scenario.backfill


BUGS = {
    "starting without the pauses": (ControlsTopic, "load", _load_no_pause, "NoCallUnderPause"),
    "a pause of a step that holds nothing": (
        *(Brakes, "_concerns", lambda self, job, _: self._is_wanted(job) or self.paused.has_record(job)),
        "NoCallUnderPause",
    ),
    "forgetting that a skip is spent": (Skips, "_lift", _lift_only_the_answers, "SkipsOne"),
}


@pytest.mark.parametrize("bug", [pytest.param(bug, marks=[pytest.mark.slow] * ("step" in bug)) for bug in BUGS])
def test_the_simulation_catches_a_planted_bug(bug, monkeypatch):
    owner, name, replacement, checker = BUGS[bug]
    monkeypatch.setattr(owner, name, replacement)
    logging.disable()
    try:
        with pytest.raises(Failed, match=f"^Broken: {checker}: "):
            for seed in islice(filter(_could_show, range(100_000)), 100):
                simulate(seed)
    finally:
        logging.disable(logging.NOTSET)

"""One view of every worker of a group."""

import asyncio
import json
import logging
import shlex
import zlib
from unittest import mock

import msgspec
import pytest

from asyncstreams import Reject, Retry, Topology
from asyncstreams._broker.memory import MemoryBroker
from asyncstreams._broker.protocol import Partition, Refused
from asyncstreams._cli import status as status_command
from asyncstreams._environment import wall
from asyncstreams._observe import group
from asyncstreams._observe.group import Group, gather
from asyncstreams._observe.server import serve_combined
from tests.observe.rig import Rig, at_work, client, keyed, until

REPORTS = Partition("shop.workers.manifest", 0)
SECRET_KEY, SECRET_WORD = "ann's card", "swordfish"


async def charge(value):
    if value < 0:
        raise ConnectionError(f"the bank says {SECRET_WORD}")


def bank(**options):
    topology = Topology("shop", commit_interval=0.05)
    topology.source("in", value=int, **options).for_each(charge, retry=Retry(None, delay=2))
    return topology


async def start(rig, names, topology=bank, **settings):
    """The first serves http."""
    rig.cluster.create_topic("in", len(names))
    launches = {
        name: rig.launch(topology(), instance_id=name, http=None if at else 0, **settings)
        for at, name in enumerate(names)
    }
    await until(lambda: all(len(each.app.status().partitions) == 1 for each in launches.values()), 120, pace=0.5)
    return launches


async def view(launch, condition, timeout=120):
    """The first view from this worker that meets the condition."""

    def look():
        launch.peers.ask()
        found = gather(launch.peers.members(launch.app.status()), launch.peers.why_unreported)
        return condition(found) and found

    return await until(look, timeout, pace=0.5)


def states(found):
    return [(member.name, member.state) for member in found.members]


def key_of(launch, rig):
    """Gets a key stuck in this worker's partition."""
    partition = Partition("in", launch.app.status().partitions[0].partition)
    rig.cluster.append(partition, SECRET_KEY.encode(), b"-1", wall(), ())
    return partition


async def written(rig, launch):
    broker = launch.worker.context.broker
    end = (await broker.end_offsets([REPORTS], committed=False))[REPORTS]
    records = [record async for fetched in broker.read(REPORTS, 0, end) for record in fetched.records]
    return " ".join(zlib.decompress(record.value[1:]).decode() for record in records if record.value)


async def status_of(rig, **settings):
    with (
        mock.patch.object(status_command, "KafkaBroker", lambda given: MemoryBroker(rig.cluster, given)),
        mock.patch.object(status_command, "wall", rig.wall),
    ):
        report, members = await status_command._ask(*bank()._compile(settings, {}))
    return json.loads(json.dumps(report)), status_command._as_text(report, members)


async def test_the_worst_worker_comes_first_and_no_user_data_is_written(fast_rig):
    launches = await start(fast_rig, "abc")
    partition = key_of(launches["c"], fast_rig)
    found = await view(launches["a"], lambda found: found.total.verdict.kind == "stuck_key" and not found.notice)
    assert states(found) == [("c", "working"), ("a", "working"), ("b", "working")]
    assert found.total.verdict.summary.startswith(f"c: Key '{SECRET_KEY}' has been stuck in step charge")
    assert found.members[0].partitions == [partition]
    assert [each.key for each in found.members[0].status.partitions[0].stuck] == [SECRET_KEY]
    assert (found.total.backlog, found.total.backlog_known, len(found.total.partitions)) == (1, True, 3)
    assert SECRET_WORD in launches["c"].app.status().verdict.summary

    assert found.total.verdict.commands == launches["c"].app.status().verdict.commands
    assert f"skip --key {shlex.quote(SECRET_KEY)}" in found.total.verdict.remedy

    reports = await written(fast_rig, launches["a"])
    assert "stuck_key" in reports and "ConnectionError" in reports
    assert "card" not in reports and SECRET_WORD not in reports

    report, text = await status_of(fast_rig)
    assert [member["name"] for member in report["members"]] == ["c", "a", "b"]
    assert report["members"][0]["partitions"] == [{"topic": "in", "partition": partition.number}]
    assert f"c: Key '{SECRET_KEY}' has been stuck" in text
    assert next(line for line in text.splitlines() if line.startswith(str(partition))).endswith("  c")


async def test_a_key_that_cannot_be_read_stays_a_mark_and_gets_no_command(fast_rig):
    launches = await start(fast_rig, "ab")
    partition = key_of(launches["b"], fast_rig)
    await until(lambda: launches["b"].app.status().buffered, pace=0.5)
    await launches["a"].worker.context.broker.trim({partition: 1})
    verdict = (await view(launches["a"], lambda found: found.total.verdict.kind == "stuck_key")).total.verdict
    assert f"<key at {partition}@0>" in verdict.summary
    assert not verdict.commands and verdict.remedy.endswith("so that the record is given up.")


async def test_no_tenant_and_no_control_is_written_and_status_lists_the_controls(fast_rig):
    async def refuse(value):
        raise Reject(SECRET_WORD)

    def tenants():
        topology = Topology("shop", on_error="skip", failure_limit=2)
        topology.source("in", value=int, tenant=lambda _: "acme").for_each(refuse)
        return topology

    (launch,) = (await start(fast_rig, "a", tenants)).values()
    await launch.app.control.pause(key=SECRET_KEY, reason=SECRET_WORD)
    await asyncio.sleep(2 * group.REPORT_EVERY)
    fast_rig.send("in", keyed(10, keys=1))
    await asyncio.sleep(2 * group.REPORT_EVERY)
    assert "acme" in launch.app.status().verdict.commands[0]
    reports = await written(fast_rig, launch)
    assert '"kind":"paused"' in reports and '"kind":"paused_tenant"' in reports
    assert not [word for word in ("acme", "card", SECRET_WORD) if word in reports]
    assert f"Key '{SECRET_KEY}' is paused. Reason: {SECRET_WORD}" in (await status_of(fast_rig))[1]


async def test_a_dead_worker_is_silent_then_missing_and_then_replaced(fast_rig):
    fast_rig.cluster.create_topic("in", 2)
    network = Rig(None)
    launches = {"a": fast_rig.launch(bank(), instance_id="a", http=0)}
    launches["b"] = fast_rig.launch(bank(), network, instance_id="b", session_timeout=20)
    await view(launches["a"], lambda found: [len(each.partitions) for each in found.members] == [1, 1])
    network.faults["*"] = "lost"

    found = await view(launches["a"], lambda found: found.total.verdict.kind == "silent_worker")
    assert states(found) == [("b", "silent"), ("a", "working")]
    assert "still holds 1 partition." in found.total.verdict.summary and not found.total.backlog_known

    launches["b"].abort()
    found = await view(launches["a"], lambda found: len(found.total.partitions) == 2 and found.total.backlog_known)
    assert states(found) == [("b", "missing"), ("a", "working")]
    assert found.total.verdict.kind == "missing_worker" and not found.members[0].partitions
    assert (await status_of(fast_rig))[0]["verdict"]["kind"] == "missing_worker"

    fast_rig.launch(bank(), instance_id="c")
    await view(launches["a"], lambda found: sorted(states(found)) == [("a", "working"), ("c", "working")])


async def test_a_worker_that_stops_cleanly_is_not_missed(fast_rig):
    launches = await start(fast_rig, "ab")
    await view(launches["a"], lambda found: len(found.members) == 2)
    await launches["b"].stop()
    await view(launches["a"], lambda found: len(found.members) == 1, timeout=1)


async def test_a_worker_that_hears_from_nobody_blames_nobody(fast_rig):
    launches = await start(fast_rig, "ab")
    await view(launches["a"], lambda found: len(found.members) == 2)
    fast_rig.faults["*"] = "lost"
    found = await view(launches["a"], lambda found: found.members[1].state != "working")
    assert states(found) == [("a", "working"), ("b", "unknown")]
    assert found.total.verdict.kind == "broker" and not found.total.backlog_known
    fast_rig.faults.clear()
    await view(launches["a"], lambda found: sorted(states(found)) == [("a", "working"), ("b", "working")])


async def test_a_clock_that_is_behind_makes_no_worker_look_dead(fast_rig):
    launches = await start(fast_rig, "ab")
    context = launches["b"].worker.context
    context.environment.wall = lambda: fast_rig.wall() - 300_000
    await asyncio.sleep(30)
    assert [member["state"] for member in (await status_of(fast_rig))[0]["members"]] == ["working"] * 2


async def test_an_app_without_http_has_no_topic_and_status_says_so(fast_rig):
    fast_rig.cluster.create_topic("in", 1)
    fast_rig.launch(bank())
    await asyncio.sleep(30)
    assert REPORTS.topic not in fast_rig.cluster.topics()
    report, text = await status_of(fast_rig)
    assert (report["members"], report["verdict"]) == ([], None)
    assert "No report has come from 1 of the group's 1 worker. Workers report once shop.workers.manifest" in text


@pytest.mark.parametrize("create_topics", [False, True])
async def test_an_app_that_may_not_have_the_topic_runs_on_and_says_so_once(fast_rig, caplog, create_topics):
    create = MemoryBroker.create_topics

    async def guarded(broker, specs):
        if any(spec.name == REPORTS.topic for spec in specs):
            raise Refused(f"Allow Create on topic {REPORTS.topic}.")
        await create(broker, specs)

    with mock.patch.object(MemoryBroker, "create_topics", guarded):
        launches = await start(fast_rig, "ab", create_topics=create_topics)
        fast_rig.send("in", keyed(10))
        await asyncio.sleep(200)
    assert sum(each.app.status().finished for each in launches.values()) == 10
    assert caplog.text.count("will not show in the view of the whole group") == 1
    found = await view(launches["a"], lambda found: True)
    assert "1 of the group's 2 workers" in found.notice and REPORTS.topic in found.notice
    assert not found.total.backlog_known and "this worker" in found.total.verdict.summary


async def test_reports_that_cannot_be_read_are_passed_over(fast_rig, caplog):
    launches = await start(fast_rig, "ab")
    await view(launches["a"], lambda found: len(found.members) == 2)
    strange = b'{"name": "x", "started": 1, "status": {"group": 7}}'
    for value in (b"", b"\x01junk", b"\x09newer", b"\x01" + zlib.compress(strange)):
        fast_rig.cluster.append(REPORTS, b"x", value, fast_rig.wall(), ())
        fast_rig.cluster.append(REPORTS, None, value, fast_rig.wall(), ())
        await asyncio.sleep(group.SILENT_AFTER)
    found = await view(launches["a"], lambda found: True)
    assert states(found) == [("a", "working"), ("b", "working")]
    assert not [record for record in caplog.records if record.levelno >= logging.ERROR]


async def test_the_page_of_several_processes_adds_the_workers_of_other_machines(rig):
    launches = await at_work(rig, workers=3)
    urls = [launch.url for launch in launches[:2]]
    async with serve_combined("127.0.0.1:0", lambda: urls) as url, client(url) as session:

        async def whole():
            found = msgspec.json.decode((await session.get("/group")).content, type=Group)
            return len(found.members) == len(urls) + 1 and found

        found = await until(whole)
        assert sorted(member.name[:9] for member in found.members if member.local) == ["Worker 1 ", "Worker 2 "]
        urls.append("")
        assert (await until(whole)).total.verdict.summary == "Worker 3: It is down, or does not answer."
        urls[1] = ""
        found = await until(whole)
        assert [member.name for member in found.members if member.state == "missing"] == ["Worker 2", "Worker 3"]

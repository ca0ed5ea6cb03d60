"""The command and two workers on real Kafka."""

import asyncio
import json
import time

import pytest
from confluent_kafka import admin as confluent

from asyncstreams import BrokerError, Retry, Topology
from asyncstreams._formats import names
from tests.support.checkers import Call, History
from tests.support.controls import NoCallUnderPause, Paused


async def until(condition):
    async with asyncio.timeout(40):
        while not condition():
            await asyncio.sleep(0.02)


async def test_the_command_steers_two_workers(kafka, unique, outsider, shell, tmp_path):
    source = f"{unique}-in"
    outsider.create(source, 2)
    settings = {"brokers": kafka, "dead_letter": f"{unique}-dead", "commit_interval": 0.1, "session_timeout": 6}
    shell.app(
        f"topology = Topology({unique!r}, **{settings})\ntopology.source({source!r}, key=int).map(abs, name='call')"
    )
    calls = []

    def worker(name):
        async def call(value):
            calls.append(Call(value, time.time(), None, name))
            if value < 0:
                raise OSError("down")

        topology = Topology(unique, **settings)
        topology.source(source, key=int, value=int).map(call, name="call", retry=Retry(None, delay=3600))
        return topology.running(state_dir=tmp_path / name)

    async def control(words):
        return await asyncio.to_thread(shell, f"control app:topology {words}")

    def owned(app):
        return [each for each in app.status().partitions if each.state == "active"]

    paused = await control("pause --step call --reason migration")
    assert "is not running, and will follow this when it starts" in paused.err
    began = time.time()
    async with worker("a") as first, worker("b") as second:
        await until(lambda: len(owned(first)) == len(owned(second)) == 1)
        for key in range(8):
            await first.send(source, key, key=key)
        await until(lambda: first.status().buffered + second.status().buffered == 8)
        assert first.status().verdict.kind == second.status().verdict.kind == "paused"
        (listed,) = map(json.loads, (await control("list")).out.splitlines())
        assert (listed["step"], listed["reason"]) == ("call", "migration")
        pause = Paused(began, time.time(), lambda _: True)
        assert (await control("resume --step call")).status == 0
        await until(lambda: len(calls) == 8)
        History(calls=calls).check(NoCallUnderPause([pause]))
        assert {call.process for call in calls} == {"a", "b"}

        for value in (-1, -2):
            await second.send(source, value, key=42)
        await until(lambda: len(calls) == 9)
        await control("retry --key 42")
        await until(lambda: len(calls) == 10)
        taken = json.loads((await control("skip --key 42 --reason poison")).out)
        await until(lambda: len(calls) == 11 and not (first.status().controls or second.status().controls))
        assert [call.id for call in calls[8:]] == [-1, -1, -2]
        (letter,) = await asyncio.to_thread(outsider.read, f"{unique}-dead")
        assert (letter.value(), taken["key"], taken["topic"]) == (b"-1", "42", source)
        assert "no unfinished record" in (await control("skip --key 7")).message

        await control("set --step call --concurrency 3 --rate 10/1m --timeout 500ms")
        await until(lambda: len(first.status().controls) == len(second.status().controls) == 3)
        assert [each.concurrency or each.rate or each.timeout for each in second.status().controls] == [
            3,
            "10/60s",
            0.5,
        ]
        assert "The steps: " in (await control("pause --step other")).message
    assert shell("reset app:topology --yes").status == 0
    assert names.controls(unique) not in outsider.topics()


@pytest.mark.slow
async def test_an_app_without_the_acls_runs_without_controls(own_kafka, unique, tmp_path, caplog):
    cluster = own_kafka(start=False)
    cluster.settings = {
        "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        "allow.everyone.if.no.acl.found": "true",
    }
    await asyncio.to_thread(cluster.start)
    admin = confluent.AdminClient({"bootstrap.servers": cluster.brokers, "log_level": 0})
    await asyncio.wrap_future(admin.create_topics([confluent.NewTopic("in", 1)])["in"])

    async def restrict(group, operation, permission, user):
        place = (confluent.ResourceType.TOPIC, names.controls(group), confluent.ResourcePatternType.LITERAL)
        rule = confluent.AclBinding(
            *place, user, "*", confluent.AclOperation[operation], confluent.AclPermissionType[permission]
        )
        await asyncio.wrap_future(admin.create_acls([rule])[rule])

    await restrict("hidden", "ALL", "ALLOW", "User:other")
    await restrict("unread", "ALL", "ALLOW", "User:*")
    await restrict("unread", "READ", "DENY", "User:*")
    for group in ("hidden", "unread"):
        caplog.clear()
        topology = Topology(group, brokers=cluster.brokers, state_dir=tmp_path)
        topology.source("in", value=int).for_each((seen := []).append)
        async with topology.running() as app:
            await app.send("in", 1, key="k")
            await until(lambda seen=seen: seen and "runs without controls" in caplog.text)
            if group == "hidden":
                with pytest.raises(BrokerError, match="an ACL is missing"):
                    await app.control.pause()
        assert [record.message for record in caplog.records if names.controls(group) in record.message][1:] == []
        assert caplog.text.count("runs without controls") == 1


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("paws", "Did you mean pause?"),
        ("skip", "skip needs --key"),
        ("skip --key a --tenant b", "skip does not take --tenant"),
        ("pause --key a --key-hex 61", "not both"),
        ("pause --key-hex 6", "pairs of hexadecimal digits"),
        ("set --step a --rate 100", "such as 100/1s"),
        ("set --step a --timeout soon", "such as 30s"),
    ],
)
def test_a_misused_command_says_what_to_do_before_it_connects(shell, words, message):
    result = shell(f"control app:topology {words}")
    assert (result.status, message in result.message) == (2, True)

"""`run`, `replay` and `reset` on real Kafka."""

import asyncio
import itertools
import json
import os
import re
import signal
import urllib.request

import pytest

from asyncstreams import BrokerError, Topology
from tests.cli.driving import is_alive
from tests.support.checkers import ExactlyOnce, History, Input, KeyOrder, NoLoss, Output
from tests.support.kafka import free_port
from tests.support.outsider import eventually


@pytest.fixture
def app(shell, outsider, kafka, unique):
    """Writes an app that passes numbers from `{unique}-in` through `step`, and gives it `count` of them."""

    def write(step, count, steps="", **settings):
        outsider.create(f"{unique}-in", 2)
        outsider.send(f"{unique}-in", [(f"k{n % 20}", str(n)) for n in range(count)])
        settings |= {"brokers": kafka, "commit_interval": 0.1, "session_timeout": 6}
        shell.app(
            f"topology = Topology({unique!r}, **{settings})\n{step}\n"
            f"topology.source('{unique}-in', value=int).map(step){steps}.sink('{unique}-out')"
        )
        return [Input(n, f"k{n % 20}") for n in range(count)]

    return write


def outputs(outsider, unique):
    return [Output(int(message.value())) for message in outsider.read(f"{unique}-out")]


def worker_pids(shell):
    return [int(pid) for pid in re.findall(r"as process (\d+)", shell.read("log"))]


def fetch(url):
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=5) as reply:
            return reply.read().decode()
    except OSError:
        return ""


def test_workers_outlast_a_crash_and_all_end_when_caught_up(shell, app, outsider, unique):
    step = """
async def step(n):
    if n == 150 and not os.path.exists("crashed"):
        open("crashed", "w").close()
        os._exit(1)
    return n"""
    inputs = app(step, 200, instance_id="pod")
    process = shell.start("run app:topology --workers 2 --until-caught-up")
    assert process.wait(90) == 0, shell.read("log")
    assert len(re.findall(r"Worker \d exited with status 1. Starting it again", shell.read("log"))) == 1
    History(inputs, outputs=outputs(outsider, unique)).check(NoLoss(), KeyOrder())


def test_workers_share_one_endpoint_and_drain_on_a_signal_to_all(shell, app, outsider, unique):
    step = """
async def step(n):
    with open("started", "a") as file:
        print("call", file=file)
    while not os.path.exists("go"):
        await asyncio.sleep(0.02)
    return n"""
    app(step, 0, instance_id="pod")
    url = f"http://127.0.0.1:{(port := free_port())}"
    process = shell.start(f"run app:topology --workers 2 --http {port}")
    eventually(lambda: sorted(map(len, outsider.assignments(unique))) == [1, 1] and fetch(f"{url}/readyz"))
    outsider.send(f"{unique}-in", [(f"k{n}", str(n)) for n in range(20)])
    shell.wait_for("call", "started", 20)
    eventually(lambda: json.loads(fetch(f"{url}/status"))["running"] == 20)
    assert len(set(re.findall(r'worker="(\d+)"', fetch(f"{url}/metrics")))) == 2
    os.killpg(process.pid, signal.SIGINT)
    shell.wait_for("Stopping on", count=2)
    shell.write("go", "")
    assert process.wait(60) == 0, shell.read("log")
    assert sorted(output.id for output in outputs(outsider, unique)) == list(range(20))


@pytest.mark.parametrize("signals", [[signal.SIGKILL], [signal.SIGINT, signal.SIGTERM]], ids=["killed", "twice"])
def test_no_worker_outlives_its_supervisor(shell, app, signals):
    app("async def step(n):\n    open('started', 'w').write('call')\n    await asyncio.sleep(1000)", 20)
    process = shell.start("run app:topology --workers 2 --shutdown-timeout 1000")
    shell.wait_for("call", "started")
    for number in signals:
        process.send_signal(number)
    assert process.wait(30) == (1 if len(signals) == 2 else -signal.SIGKILL)
    pids = worker_pids(shell)
    assert len(pids) == 2
    eventually(lambda: not any(map(is_alive, pids)), timeout=20)


def test_a_record_that_stops_one_worker_stops_all(shell, app, unique):
    app("def step(n): return 1 // (n - 7)", 20)
    process = shell.start("run app:topology --workers 2")
    assert process.wait(60) == 1
    assert re.search(rf"Step step failed on topic {unique}-in, partition \d, offset \d+, key 'k7'", shell.read("log"))
    pids = worker_pids(shell)
    assert len(pids) == 2
    assert not any(map(is_alive, pids))


FRAGILE = (
    "def step(n):\n    if not os.path.exists('fixed'):\n        raise (KeyError if n % 2 else OSError)(n)\n    return n"
)


def test_replay_filters_and_never_sends_a_letter_twice(shell, app, outsider, unique):
    inputs = app(FRAGILE, 3000, dead_letter=f"{unique}-dead", failure_limit=None)
    assert shell("run app:topology --until-caught-up").status == 0

    def would(filters):
        return int(
            re.search(r"Would replay ([\d,]+)", shell(f"replay app:topology --dry-run {filters}").out)[1].replace(
                ",", ""
            )
        )

    assert would(f"--step step --topic {unique}-in --since 1h --error keyerror") == 1500
    assert [would(each) for each in ("--step other", "--topic other", "--since 2999-01-01T00:00Z")] == [0, 0, 0]
    assert shell("replay app:topology --key k1 --key k2").out == "Replayed 300 dead letters.\n"
    assert shell("replay app:topology --key k1").out == "Replayed 0 dead letters.\n"

    shell.write("fixed", "")
    seen, rival = itertools.count(), []

    def with_a_rival_halfway(_):
        if next(seen) == 700:
            rival.append(shell("replay app:topology").out)
        return True

    async def replay_from_inside():
        topology = Topology(unique, brokers=outsider.brokers, dead_letter=f"{unique}-dead", session_timeout=60)
        topology.source(f"{unique}-in", value=int).sink(f"{unique}-out")
        async with topology.running() as running:
            with pytest.raises(BrokerError, match=r"Another replay .* had sent 500 letters"):
                await running.replay(with_a_rival_halfway)

    asyncio.run(replay_from_inside())
    assert rival == ["Replayed 2,200 dead letters.\n"]
    assert would("") == 0
    assert shell("run app:topology --until-caught-up").status == 0
    History(inputs, outputs=outputs(outsider, unique)).check(NoLoss(), ExactlyOnce())


def test_reset_asks_refuses_while_running_and_takes_only_its_own(shell, app, outsider, unique):
    app("def step(n): return n", 20, ".count(name='old').changes()", dead_letter=f"{unique}-dead")
    bystanders = {f"{unique}.eu.old.changelog", f"{unique}.eu.manifest", f"{unique}.users.changelog"}
    for topic in bystanders:
        outsider.create(topic)
    shell.write(f".asyncstreams/{unique}/notes.txt", "mine")

    def topics():
        return {topic for topic in outsider.topics() if topic.startswith(unique)}

    process = shell.start("run app:topology")
    eventually(lambda: outsider.has_finished(unique, f"{unique}-in"))
    assert "is running, with 1 worker" in shell("reset app:topology --yes").message
    process.terminate()
    assert process.wait(60) == 0
    before = topics()
    assert [shell("reset app:topology", answer).status for answer in ("n\n", "")] == [1, 2]
    assert topics() == before
    assert outsider.has_finished(unique, f"{unique}-in")

    shell.write("renamed.py", shell.read("app.py").replace("'old'", "'new'"))
    outsider.delete(f"{unique}.progress")  # As an interrupted reset would leave it.
    result = shell("reset renamed:topology", "y\n")
    assert result.status == 0, result.err
    assert f"the topic {unique}.old.changelog\n" in result.out
    eventually(lambda: topics() == bystanders | {f"{unique}-{name}" for name in ("in", "out", "dead")})
    assert os.listdir(shell.folder / ".asyncstreams" / unique) == ["notes.txt"]
    assert shell("reset app:topology --yes").status == 0
    assert shell("run app:topology --until-caught-up").status == 0
    assert [output.id for output in outputs(outsider, unique)] == [1] * 40

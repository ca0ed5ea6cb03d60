"""`docs/examples/fastapi_app.py`, as two workers under uvicorn on real Kafka."""

import os
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest

from tests.support.outsider import Outsider, eventually

EXAMPLES = Path(__file__).parents[2] / "docs" / "examples"
VISITS = {f"user/{number}&": number for number in range(1, 13)}


@pytest.fixture
def start_worker(kafka, unique, tmp_path):
    with ExitStack() as stack:

        def start():
            with socket.create_server(("127.0.0.1", 0)) as listener:
                url = f"http://127.0.0.1:{listener.getsockname()[1]}"
                settings = {"BROKERS": kafka, "GROUP": unique, "ADVERTISE": url, "STATE_DIR": str(tmp_path)}
                process = subprocess.Popen(
                    [
                        sys.executable,
                        "-m",
                        "uvicorn",
                        "fastapi_app:api",
                        f"--fd={listener.fileno()}",
                        "--no-access-log",
                    ],
                    cwd=EXAMPLES,
                    env=os.environ | {"VISITS_TOPIC": unique} | {f"ASYNCSTREAMS_{n}": v for n, v in settings.items()},
                    pass_fds=[listener.fileno()],
                )
            stack.callback(process.wait)
            stack.callback(process.kill)
            return process, stack.enter_context(httpx.Client(base_url=url, trust_env=False, verify=False, timeout=60))

        yield start


def answers(worker, **query):
    replies = {user: worker.get("/visits", params={"user": user, **query}) for user in VISITS}
    assert {reply.status_code for reply in replies.values()} <= {200, 503}
    return {user: reply.json() for user, reply in replies.items() if reply.is_success}


def test_either_worker_serves_every_key_and_one_carries_on_alone(kafka, unique, start_worker):
    outsider = Outsider(kafka)
    outsider.create(unique, 2)
    outsider.send(unique, [(user.encode(), b"{}") for user, count in VISITS.items() for _ in range(count)])
    (leaving, first), (_, second) = start_worker(), start_worker()
    eventually(
        lambda: all(
            (found := each.get("/status").json())["ready"] and found["workers"] == 2 for each in (first, second)
        )
    )
    eventually(lambda: answers(first) == answers(second) == VISITS)
    own = [answers(worker, forwarded=True) for worker in (first, second)]
    assert all(own) and own[0].keys().isdisjoint(own[1]) and own[0] | own[1] == VISITS
    assert [worker.get("/visits", params={"user": "nobody"}).json() for worker in (first, second)] == [0, 0]

    leaving.terminate()
    leaving.wait(30)
    eventually(lambda: answers(second) == VISITS)


def test_the_server_exits_when_its_worker_dies(kafka, unique, start_worker, capfd):
    outsider = Outsider(kafka)
    outsider.create(unique)
    process, server = start_worker()
    eventually(lambda: server.get("/status").json()["ready"])
    outsider.send(unique, [(None, b"{}")])
    assert process.wait(30) != 0
    assert "null key" in capfd.readouterr().err

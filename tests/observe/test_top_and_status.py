import asyncio
import json
import os
import pty
import runpy
import signal
import socket
import subprocess
import sys

from asyncstreams._cli.commands import build_parser, execute
from asyncstreams._cli.top import fitted
from tests.observe.rig import at_work, until
from tests.support.outsider import Outsider

APP = """
from asyncstreams import Retry, Topology

async def pay(value):
    if value == 0:
        raise ConnectionError

topology = Topology({name!r}, commit_interval=0.1)
topology.source({name!r}, value=int).for_each(pay, retry=Retry(None))
"""


async def command(*words):
    """In a thread, so that the worker's loop goes on."""
    args = build_parser().read(words)
    return await asyncio.to_thread(args.handler, args)


async def test_top_prints_one_view_into_a_pipe(rig, capsys):
    (launch,) = await at_work(rig)
    assert await command("top", launch.url) == 0
    shown = capsys.readouterr().out
    for fact in ("backlog 1  lag 100", "pay", "in[0]", "k0 @0", "ConnectionError: the bank is down", "░·····"):
        assert fact in shown
    assert "\x1b" not in shown
    assert execute(["top", launch.url + "/elsewhere"]) == 1
    assert "answered 404" in capsys.readouterr().err


async def test_top_keeps_a_terminal_up_to_date_and_restores_it(rig):
    (launch,) = await at_work(rig)
    (screen, terminal), seen = pty.openpty(), bytearray()
    loop = asyncio.get_running_loop()
    loop.add_reader(screen, lambda: seen.extend(os.read(screen, 65536)))
    top = subprocess.Popen([sys.executable, "-m", "asyncstreams", "top", launch.url], stdout=terminal)
    try:
        await until(lambda: b"backlog 1  lag 100" in seen)
        await launch.stop()
        await until(lambda: b"OUT OF DATE" in seen)
        top.send_signal(signal.SIGINT)
        await until(lambda: top.poll() is not None and seen.endswith(b"\x1b[?25h\x1b[?1049l"))
        assert top.returncode == 0
    finally:
        top.kill()
        top.wait()
        loop.remove_reader(screen)
        os.close(screen)
        os.close(terminal)


def test_top_shows_a_command_whole_or_not_at_all():
    skip = "  asyncstreams control app:topology skip --key customer-1042"
    assert fitted(["x" * 50, skip, "last"], 40, 3) == ["x" * 39, skip]
    assert fitted(["x" * 50, skip, "last"], 40, 2) == ["x" * 39]


def test_top_says_why_it_shows_nothing(capsys):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert execute(["top", str(closed.getsockname()[1])]) == 1
    assert "Does the app run with --http?" in capsys.readouterr().err
    assert execute(["top", "file:///status"]) == 2


async def test_status_tells_backlog_from_lag_by_the_broker_alone(kafka, unique, tmp_path, capsys, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (path := tmp_path / f"{unique}.py").write_text(APP.format(name=unique))
    outsider = Outsider(kafka)
    outsider.create(unique)
    outsider.send(unique, [(b"k%d" % number, b"%d" % number) for number in range(100)])

    async def status(*flags):
        assert await command("status", f"{unique}:topology", "--brokers", kafka, *flags) == 0
        return capsys.readouterr().out

    assert "0 workers. As of its last commits, the backlog is 100 and the lag is 100." in await status()
    async with runpy.run_path(path)["topology"].running(brokers=kafka, state_dir=tmp_path) as app:
        await until(lambda: app.status().finished == 99)
        assert (app.status().backlog, app.status().lag) == (1, 100)
    outsider.send(unique, [(b"k", b"1")] * 5)
    assert json.loads(await status("--json"))["partitions"] == [
        {"topic": unique, "partition": 0, "committed": 0, "end": 105, "lag": 105, "backlog": 6, "parked": 0}
    ]
    assert f"Offset 0 of {unique}[0] is unfinished" in await status()
    outsider.commit(unique, unique, 103)
    assert "the backlog is 2 and the lag is 2." in await status()
    outsider.close()

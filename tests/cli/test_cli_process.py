"""Pipes, signals, terminals and reloading, each in a real process."""

import os
import pty
import select
import signal
import time
from contextlib import suppress

import psutil
import pytest

from tests.cli.driving import printed
from tests.support.outsider import eventually

RUN = "run app:topology --input -"


def send(process, data):
    process.stdin.write(data)
    process.stdin.flush()


def test_an_endless_pipe_prints_as_it_goes_and_closes_idle_windows(shell):
    shell.app("""
        rows = topology.source("in", idle=0.1)
        rows.sink("out")
        rows.window(Tumbling(0.1)).count(name="n").final().map(lambda window: window.value).sink("n")
    """)
    process = shell.start(f"{RUN} --key id")
    send(process, b'{"id": 1}\n')
    assert printed(process.stdout.readline()) == [("out", "1", {"id": 1})]
    assert printed(process.stdout.readline()) == [("n", "1", 1)]
    process.send_signal(signal.SIGINT)
    assert process.wait(30) == 0
    assert "Stopped early" in shell.read("log")


@pytest.mark.parametrize("end", ["sink('out')", "for_each(print)"])
def test_a_closed_output_ends_quietly(shell, end):
    shell.app(f"topology.source('in', order='none').{end}")
    process = shell.start(RUN)
    send(process, b"1\n")
    process.stdout.readline()
    process.stdout.close()
    send(process, b"2\n")
    assert process.wait(30) == 0
    assert shell.read("log") == ""


def test_an_unread_output_stops_the_reading_through_every_stage(shell):
    shell.app("""
        rekeyed = topology.source("in", order="none").key_by(lambda row: row[:1], name="first", key=str, value=str)
        rekeyed.reduce(lambda _, row: row, name="last").changes().sink("out")
    """)
    process = shell.start(f"{RUN} --buffer-bytes 500000")
    line, taken = b'"%s"\n' % (b"x" * 1021), 0
    send(process, line)
    process.stdout.readline()
    while taken < 50_000 and select.select([], [process.stdin], [], 1)[1]:
        taken += os.write(process.stdin.fileno(), line) // len(line)
    assert taken < 20_000
    process.stdin.close()
    assert sum(1 for _ in process.stdout) == taken
    assert process.wait(30) == 0


STUCK = {
    "thread": "def stuck(_): print(flush=True); time.sleep(1000)\noptions = {'run_in': 'thread'}",
    "to_thread": "async def stuck(_): print(flush=True); await asyncio.to_thread(time.sleep, 1000)\noptions = {}",
    "deaf": """
async def stuck(_):
    print(flush=True)
    while True:
        try: await asyncio.sleep(1000)
        except BaseException: pass
options = {}""",
    "loop": "async def stuck(_): print(flush=True); time.sleep(1000)\noptions = {}",
}


def is_at_rest(pid):
    """Asleep twice with no wake between, so not merely waiting for the interpreter's lock."""
    watched = psutil.Process(pid)
    before = watched.status(), watched.num_ctx_switches()
    time.sleep(0.03)
    return before == (psutil.STATUS_SLEEPING, watched.num_ctx_switches())


def start_stuck(shell, kind, flags=""):
    shell.app(f"{STUCK[kind]}\ntopology.source('in').for_each(stuck, **options)")
    process = shell.start(f"{RUN} {flags}")
    send(process, b"1\n")
    process.stdout.readline()
    return process


@pytest.mark.parametrize("kind", ["thread", "to_thread", "deaf"])
def test_a_handler_that_never_ends_does_not_hold_up_the_exit(shell, kind):
    process = start_stuck(shell, kind, "--shutdown-timeout 0.1")
    process.terminate()
    assert process.wait(15) == 0
    assert "Traceback" not in shell.read("log")


@pytest.mark.parametrize("kind", ["deaf", "loop"])
def test_a_second_signal_stops_at_once(shell, kind):
    process = start_stuck(shell, kind, "--shutdown-timeout 1000")
    # Python misses a signal that comes just as its main thread enters a blocking call, or that the kernel gives to
    # another thread because one is pending. So each signal waits until that thread is asleep and has none pending.
    for number in signal.SIGTERM, signal.SIGINT:
        eventually(lambda: is_at_rest(process.pid))
        process.send_signal(number)
    assert process.wait(15) == 1
    assert "Traceback" not in shell.read("log")


@pytest.mark.parametrize(
    "code",
    [
        "print(flush=True); time.sleep(1000)",
        "@resource\nasync def slow(): print(flush=True); await asyncio.sleep(1000); yield\n"
        "topology = Topology('app', resources=[slow]); topology.source('in').sink('out')",
    ],
    ids=["import", "resource"],
)
def test_a_signal_during_the_start_is_a_clean_stop(shell, code):
    shell.app(code)
    process = shell.start(RUN)
    process.stdout.readline()
    process.send_signal(signal.SIGINT)
    assert process.wait(15) == 0
    assert "Traceback" not in shell.read("log")


def test_an_apps_open_files_and_pools_end_as_in_any_python_program(shell):
    shell.app("""
        from concurrent.futures import ProcessPoolExecutor
        pool, file = ProcessPoolExecutor(1), open("results", "w")
        async def save(value):
            print(await asyncio.wrap_future(pool.submit(abs, value)), file=file)
        topology.source("in").for_each(save)
    """)
    process = shell.start(RUN)
    process.communicate(b"-7\n", timeout=30)
    assert (process.returncode, shell.read("results")) == (0, "7\n")


def test_a_terminal_shows_progress_and_is_left_clean(shell):
    shell.app("import sys\ntopology.source('in', order='none').for_each(lambda n: print('saw', n, file=sys.stderr))")
    master, terminal = pty.openpty()
    process = shell.start(RUN, stderr=terminal)
    os.close(terminal)
    send(process, b"1\n2\n3\n")
    screen, deadline = b"", time.monotonic() + 30
    while b"3 done" not in screen and select.select([master], [], [], max(0, deadline - time.monotonic()))[0]:
        screen += os.read(master, 4096)
    send(process, b"4\n")
    process.stdin.close()
    with suppress(OSError):
        while more := os.read(master, 4096):
            screen += more
    os.close(master)
    assert b"3 done" in screen
    assert b"\x1b[K\rsaw 4" in screen
    assert b"done" not in screen.rpartition(b"\x1b[K")[2]
    assert b"4 lines in" in screen.rpartition(b"\x1b[K")[2]


def test_reload_follows_code_and_input_and_outlasts_a_mistake(shell):
    shell.app("topology.source('in').sink('one')")
    shell.write("in.jsonl", [1])
    process = shell.start("run app:topology --input in.jsonl --reload")
    assert printed(process.stdout.readline()) == [("one", None, 1)]
    shell.app("topology.source('in').sink(")
    shell.wait_for("SyntaxError")
    shell.app("topology.source('in').sink('two')")
    assert printed(process.stdout.readline()) == [("two", None, 1)]
    shell.write("in.jsonl", [2])
    assert ("two", None, 2) in (printed(line)[0] for line in process.stdout)
    process.send_signal(signal.SIGINT)
    assert process.wait(30) == 0

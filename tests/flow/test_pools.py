import asyncio
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from asyncstreams import RecordError, Retry, Store, Topology, resource
from asyncstreams.testing import Harness
from tests.flow import pooled, pooled_state
from tests.flow.rig import dead, one_step, outputs, send_all
from tests.support.checkers import Call, History, Input, KeyOrder, NoLoss, Output, SerialResults, fold


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.005)


def pool_threads(step):
    return [thread for thread in threading.enumerate() if thread.name == f"asyncstreams {step}"]


def exists(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


async def test_threads_keep_key_order_and_state_and_see_resources():
    checksum, calls = Store("checksum", int), []

    @resource
    def pause():
        yield 0.001

    def handler(record, ctx):
        started, before = time.perf_counter(), ctx.state(checksum).get(0)
        time.sleep(pause.get() * (record.value % 3))
        ctx.state(checksum).set(fold(before, record.value))
        ctx.emit([record.value, ctx.state(checksum).get()])
        calls.append(Call(record.value, started, time.perf_counter()))

    topology = Topology("flow", resources=[pause])
    topology.source("in", value=int).process(handler, stores=[checksum], run_in="thread").sink("out")
    async with Harness(topology) as harness:
        await send_all(harness, range(140), key=lambda id: str(id % 7))
        history = History([Input(id, id % 7) for id in range(140)], calls, [Output(*row) for row in outputs(harness)])
    history.check(KeyOrder(repeats=False), NoLoss(), SerialResults())


@pytest.mark.parametrize(("concurrency", "threads"), [(3, 3), (None, 128)])
async def test_the_pool_follows_the_steps_concurrency_and_ends_with_the_app(concurrency, threads):
    together = threading.Barrier(threads, timeout=30)
    topology = one_step(lambda _: together.wait(), name="meet", run_in="thread", concurrency=concurrency)
    async with Harness(topology) as harness:
        await send_all(harness, range(2 * threads))
        assert (len(outputs(harness)), len(pool_threads("meet"))) == (2 * threads, threads)
    await until(lambda: not pool_threads("meet"))


async def test_a_thread_that_has_timed_out_holds_its_lane_until_it_returns():
    release, started = threading.Event(), []

    def handler(value):
        started.append(value)
        if value == 0:
            release.wait(30)
        return value

    async def release_later():
        await until(lambda: 1 in started)
        await asyncio.sleep(0.7)
        started.append("released")
        release.set()

    async with Harness(one_step(handler, run_in="thread", timeout=0.5), clock="real") as harness:
        await asyncio.gather(send_all(harness, range(3), key=lambda value: str(value % 2)), release_later())
        assert (started[2:], outputs(harness), dead(harness)) == (["released", 2], [1, 2], [0])
        assert harness.dead_letters[0].error.startswith("TimeoutError")


async def test_stop_iteration_in_a_thread_is_a_failure_like_any_other():
    async with Harness(one_step(lambda _: next(iter(())), run_in="thread")) as harness:
        await harness.send("in", 1, key="k")
        assert "StopIteration" in harness.dead_letters[0].error


async def test_an_awaitable_from_a_thread_is_awaited():
    async with Harness(one_step(lambda value: asyncio.sleep(0, -value), run_in="thread")) as harness:
        await harness.send("in", 1, key="k")
        assert outputs(harness) == [-1]


def in_processes(handler=pooled.obey, **options):
    topology = Topology("flow", dead_letter="dead")
    topology.source("in").map(handler, run_in="process", **options).sink("out")
    return topology


async def test_processes_run_keys_side_by_side_and_none_outlives_the_app(tmp_path):
    async with Harness(in_processes(concurrency=3)) as harness:
        keys = iter(range(9))
        await send_all(harness, [["meet", str(tmp_path), 3]] * 9, key=lambda _: str(next(keys)))
        pids = set(outputs(harness))
        assert len(pids) == 3 and os.getpid() not in pids
    assert not any(map(exists, pids))


async def test_what_goes_wrong_in_a_process_is_a_failed_attempt():
    orders = ["kill", "exit", "lock", "picky", "interrupt", "fine"]
    async with Harness(in_processes(retry=Retry(2, delay=0))) as harness:
        await send_all(harness, orders, key=lambda _: "k")
        assert [(letter.attempts, letter.error) for letter in harness.dead_letters] == [
            (2, "ProcessDied: the process that ran this call ended with signal 9"),
            (2, "ProcessDied: the process that ran this call ended with exit status 3"),
            (2, "TypeError: With run_in='process' the result must be picklable: cannot pickle '_thread.lock' object"),
            (2, "ConnectionError: Picky: db:5432"),
        ]
        [survivor] = set(outputs(harness))

        os.kill(survivor, signal.SIGKILL)
        await asyncio.to_thread(os.waitid, os.P_PID, survivor, os.WEXITED | os.WNOWAIT)
        await harness.send("in", "picky", key="k")
        assert harness.dead_letters[-1].error.startswith("ConnectionError")


async def test_a_process_that_exits_gives_its_status_and_reason_whatever_it_leaves_running(capfd):
    async with Harness(in_processes()) as harness:
        await send_all(harness, ["linger", "complain", "escape"], key=lambda _: "k")
        endings = [letter.error.partition("ended with ")[2] for letter in harness.dead_letters]
    assert endings == ["exit status 4", "exit status 1", "exit status 1"]
    assert "no licence" in capfd.readouterr().err


async def test_an_error_from_a_process_keeps_its_type_and_says_where_it_was_raised():
    async with Harness(in_processes(on_error="stop")) as harness:
        with pytest.raises(RecordError) as stop:
            await harness.send("in", "missing", key="k")
    assert isinstance(stop.value.__cause__, KeyError)
    assert "in obey" in stop.value.__cause__.__notes__[0]


async def test_an_input_that_cannot_be_pickled_is_that_records_error():
    topology = Topology("flow", dead_letter="dead")
    topology.source("in").map(lambda _: threading.Lock()).for_each(pooled.obey, run_in="process")
    async with Harness(topology) as harness:
        await harness.send("in", 1, key="k")
        assert "the input must be picklable" in harness.dead_letters[0].error


async def test_a_process_that_times_out_is_killed():
    async with Harness(in_processes(timeout=0.5), clock="real") as harness:
        await send_all(harness, ["fine", ["sleep", 100], "fine"], key=lambda _: "k")
        before, after = outputs(harness)
        assert not exists(before) and exists(after)
        assert harness.dead_letters[0].error.startswith("TimeoutError")


async def test_starting_a_process_is_not_on_the_timeouts_clock():
    async with Harness(in_processes(pooled.SlowToLoad(), timeout=0.5), clock="real") as harness:
        await harness.send("in", 1, key="k")
        assert outputs(harness) == [1]


async def test_generators_batches_and_large_values_pass_through_processes():
    topology, text = Topology("flow"), "ab" * 200_000
    doubled = topology.source("in", value=str).flat_map(pooled.twice, run_in="process")
    doubled.map_batch(pooled.reverse_each, size=2, run_in="process").sink("out")
    async with Harness(topology) as harness:
        await harness.send("in", text, key="k")
        assert [record.value for record in harness.read("out", str)] == [text[::-1]] * 2


async def test_a_process_has_state_timers_and_the_usual_errors():
    options = {"stores": [pooled_state.total], "on_timer": pooled_state.flush, "retry": Retry(delay=0)}
    async with Harness(one_step(pooled_state.add, kind="process", name="add", run_in="process", **options)) as harness:
        await send_all(harness, [1, 2, 4], key=lambda _: "k")
        await harness.send("in", 8, key="waiting")
        await harness.advance(60)
        assert outputs(harness) == [["k", 1, 1, True], ["k", 3, 2, True], ["flush", 3]]
        assert harness.read("out")[0].header("from") == b"pool"
        assert (dead(harness), await harness.get(pooled_state.total, "k")) == ([4], None)


async def test_a_key_or_state_that_cannot_be_read_fails_only_a_process_that_reads_it():
    topology = one_step(pooled_state.look, kind="process", run_in="process", stores=[pooled_state.total], concurrency=1)
    async with Harness(topology) as harness:
        for value, key in [(0, b"\xff"), (0, None), (1, b"\xff"), (2, None)]:
            await harness.send("in", value, key)
        assert [record.value for record in harness.read("out", key=bytes)] == [["neither"]] * 2
        assert dead(harness) == [1, 2]


SCRIPT = """
import asyncio, dataclasses, os, threading, time
from asyncstreams import Topology
from asyncstreams.testing import Harness

@dataclasses.dataclass
class Pid:
    number: int

def pid(_):
    return Pid(os.getpid())

def hang(pid):
    print(pid.number, isinstance(pid, Pid), flush=True)
    hanging.set()
    time.sleep(1000)

async def main():
    topology = Topology("script")
    topology.source("in").map(pid, run_in="process").for_each(hang, run_in="thread")
    async with Harness(topology, clock="real") as harness:
        sending = asyncio.create_task(harness.send("in", 1, key="k"))
        while not (hanging.is_set() or sending.done()):
            await asyncio.sleep(0.01)
        sending.cancel()
        await asyncio.wait([sending])
        sending.cancelled() or sending.result()

hanging = threading.Event()
if GUARD:
    asyncio.run(main())
"""


def run_script(directory, guard):
    Path(directory, "script.py").write_text(SCRIPT.replace("GUARD", guard))
    return subprocess.run([sys.executable, "script.py"], cwd=directory, capture_output=True, text=True, timeout=60)


def test_a_main_script_can_use_processes_and_exits_past_a_thread_that_hangs(tmp_path):
    ended = run_script(tmp_path, "__name__ == '__main__'")
    assert (ended.returncode, ended.stderr) == (0, "")
    pid, same_class = ended.stdout.split()
    assert same_class == "True" and not exists(int(pid))


def test_a_main_script_that_would_start_itself_for_ever_is_told_the_fix(tmp_path):
    ended = run_script(tmp_path, "True")
    assert ended.returncode == 1
    assert "if __name__ == '__main__'" in ended.stderr

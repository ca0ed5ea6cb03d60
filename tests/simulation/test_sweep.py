"""The command that runs many seeds, and the loop that they run on."""

import asyncio
import selectors
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from asyncstreams._testing.virtual_time import VirtualClock
from tests.simulation import world
from tests.simulation.oracle import TableWorld

_FAILING_SEED_1 = """
from tests.simulation import __main__, sweep, world

def simulate(seed, kind):
    if seed == 1:
        raise world.Failed("planted")
    return world.simulate(seed, kind)

sweep.simulate = simulate
__main__.main()
"""


def _start(*arguments):
    command = [sys.executable, "-c", _FAILING_SEED_1, *arguments]
    return subprocess.Popen(command, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE, text=True)


def test_a_sweep_mixes_both_kinds_and_counts_their_features():
    with _start("--first", "8", "--seeds", "5", "--processes", "2") as process:
        report = process.stdout.read()
    assert process.returncode == 0
    assert "5 seeds (8 to 12), 0 failed: 4 of streams" in report
    assert "1 of tables" in report
    assert "1  happened         a record was superseded" in report


def test_a_failure_is_printed_at_once_and_an_interrupted_sweep_reports():
    with _start("--seeds", "1000") as process:
        first = process.stdout.readline()
        process.send_signal(signal.SIGINT)
        report = process.stdout.read()
    assert first == "planted\n"
    assert process.returncode == 1
    assert "Feature" in report
    assert "1000 seeds" not in report


class _NoSockets(selectors.SelectSelector):
    def select(self, timeout=None):
        return []


def _standard_loop():
    loop = asyncio.SelectorEventLoop(_NoSockets())
    clock = VirtualClock(loop)
    clock.install()
    clock.autojump = True
    return loop


@pytest.mark.parametrize(("seed", "kind"), [(2, world.World), (7, world.World), (1, TableWorld)])
def test_a_seed_has_the_same_trace_on_the_loop_of_asyncio(seed, kind, monkeypatch):
    digest = world.simulate(seed, kind).digest
    monkeypatch.setattr(world, "VirtualLoop", _standard_loop)
    assert world.simulate(seed, kind).digest == digest

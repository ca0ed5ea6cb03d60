"""Checkpoints, on one worker and 4 partitions. Each record has its own key, and makes three of 100 bytes in a row.

- checkpoint-latency: ten records a second, with calls that return at once. The figure is the highest of the medians of
  the first, the second and the third checkpoint.
- checkpoint-rate: a backlog of the same, with 1,000 records in flight. The first tenth is left out.
- checkpoint-crash: calls of 0.1 s. The worker is killed three times, and each next one starts with an empty disk.
  Calls and the returns of `ctx.checkpoint` are noted in one file, and a call after a return is a repeat.
"""

import json
from collections.abc import Iterator
from statistics import median

from benchmarks.calls.rig import Figures, Rig, row
from benchmarks.errors import Failure
from benchmarks.targets import Target
from benchmarks.workers import Workers

APP = "checkpoints_app"
STEPS = 3
KILLS = 3


def latency(rig: Rig) -> Figures:
    warm_up, count = (100, 20) if rig.smoke else (2000, 200)
    rig.create_topics()
    rig.start(APP)
    rig.send(_records(0, warm_up))
    _wait_for(rig, warm_up)
    for number in range(warm_up, warm_up + count):
        rig.send(_records(number, number + 1))
        rig.idle(0.1)
    _wait_for(rig, warm_up + count)
    times = [json.loads(each.value()) for each in _outputs(rig, warm_up + count) if int(each.key()) >= warm_up]
    return {"median_ms": max(median(column) for column in zip(*times, strict=True))}


def rate(rig: Rig) -> Figures:
    count = 10_000 if rig.smoke else 80_000
    rig.create_topics()
    rig.send(_records(0, count))
    worker = rig.start(APP)
    _wait_for(rig, count)
    times = sorted(message.timestamp()[1] for message in _outputs(rig, count))
    start, end = times[count // 10], times[-1]
    checkpoints = STEPS * sum(time > start for time in times)
    cpu = _cpu_at(worker, end) - _cpu_at(worker, start)
    return {"rate": 1000 * checkpoints / (end - start), "cpu_us": 1e6 * cpu / checkpoints}


def crash(rig: Rig) -> Figures:
    count = 8000 if rig.smoke else 20_000
    journal = rig.directory / "journal"
    rig.create_topics()
    rig.send(_records(0, count))
    for life in range(1, KILLS + 2):
        worker = rig.start(APP, "--session-timeout", "6", SECONDS=0.1, JOURNAL=journal)
        _wait_for(rig, count * life // (KILLS + 1))
        worker.kill()
    _outputs(rig, count)
    durable: set[str] = set()
    calls = repeated = reused = 0
    for line in journal.read_text().splitlines():
        event, _, checkpoint = line.partition(" ")
        if event == "called":
            calls += 1
            repeated += checkpoint in durable
        else:
            reused += checkpoint in durable
            durable.add(checkpoint)
    if not reused:
        raise Failure("no kill caught a record between its checkpoints")
    return {"repeated": repeated, "reused": reused, "not_yet_durable": calls - repeated - STEPS * count}


def _records(start: int, stop: int) -> Iterator[tuple[bytes, bytes]]:
    return ((b"%d" % number, b"%d" % number) for number in range(start, stop))


def _wait_for(rig: Rig, count: int) -> None:
    rig.watch(lambda: rig.committed() >= count, "did not finish its records")


def _outputs(rig: Rig, count: int) -> list:
    outputs = rig.outputs()
    if sorted(int(message.key()) for message in outputs) != list(range(count)):
        raise Failure("did not write each output once")
    return outputs


def _cpu_at(worker: Workers, time: float) -> float:
    return min(worker.cpu, key=lambda sample: abs(sample[0] - time))[1]


ROWS = {"checkpoint-latency": latency, "checkpoint-rate": rate, "checkpoint-crash": crash}
TARGETS = [
    Target("Three checkpoints in a row: median of each", "median_ms", row("checkpoint-latency"), high=15, unit="ms"),
    Target("Checkpoints with 1,000 in flight", "rate", row("checkpoint-rate"), low=15_000, unit="/s"),
    Target("Durable calls repeated after `kill -9`", "repeated", row("checkpoint-crash"), high=0, unit=""),
]

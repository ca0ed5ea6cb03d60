"""Random cases, and each engine's results for them.

A result is (key, start, end, values) for a window, and (key, timestamp, left, right) for a join.
"""

import subprocess
import tempfile
from collections import Counter
from pathlib import Path
from random import Random
from typing import NamedTuple

from asyncstreams import Topology, Windowed
from asyncstreams.testing import Harness
from tests.event_time import trial
from tests.event_time.model import Event

HERE = Path(__file__).parent
WINDOWS = trial.WINDOW_KINDS
STREAM_JOINS = ("inner", "left", "outer")
TABLE_JOINS = ("table", "left-table", "global", "left-global")
KINDS = (*WINDOWS, *STREAM_JOINS, *TABLE_JOINS)
ORDERS = ("in order", "within grace", "past grace")


class Case(NamedTuple):
    kind: str
    order: str
    seed: int
    size: int  # A session's gap, and a join's `within`.
    step: int
    grace: int
    events: list[Event]


def random_case(kind, order, seed):
    random = Random(f"{kind} {order} {seed}")
    size, step, grace = trial.random_shape(random, kind)
    if order == "within grace":
        grace = random.randint(1, 10)
    disorder = {"in order": 0, "within grace": grace, "past grace": 30}[order]
    topics = ["left"] if kind in WINDOWS else ["left", "right"]
    events = trial.random_events(random, topics, random.randint(10, 50), random.randint(1, 3), disorder)
    if kind in TABLE_JOINS:
        events = [
            each._replace(value=None) if each.topic == "right" and each.value % 5 == 0 else each for each in events
        ]
    return Case(kind, order, seed, size, step, grace, events)


def _with_end(case):
    if case.kind not in KINDS:
        return case.events
    return [*case.events, Event("left", "end", trial.END, -1)]


def _without_end(results):
    return Counter(result for result in results if result[0] != "end")


async def run_asyncstreams(case):
    topology = Topology("comparison")
    _build(topology, case).sink("out")
    async with Harness(topology) as harness:
        for event in _with_end(case):  # Two inputs are fed one record at a time, as the test driver does.
            await harness.send(event.topic, event.value, event.key, timestamp=event.time, wait=case.kind not in WINDOWS)
        await harness.advance()
    if case.kind in WINDOWS:
        return _without_end((each.key, *trial.as_window(each.value)) for each in harness.read("out", Windowed[list]))
    return _without_end((each.key, each.timestamp_ms, *each.value) for each in harness.read("out", list))


def _build(topology, case):
    left = topology.source("left", value=int)
    if case.kind in WINDOWS:
        return trial.collect(left, case.kind, case.size, case.step, case.grace)[1].final()
    if case.kind in STREAM_JOINS:
        return trial.join(case.kind, left, topology.source("right", value=int), case.size, case.grace)
    table = (topology.global_table if case.kind.endswith("global") else topology.table)("right", value=int)
    return left.left_join(table) if case.kind.startswith("left") else left.join(table)


def run_kafka_streams(cases):
    """The words of each result of each case."""
    lines = [
        ";".join([f"{case.kind} {case.size} {case.step} {case.grace}", *map(_as_text, _with_end(case))])
        for case in cases
    ]
    with tempfile.TemporaryDirectory() as directory:
        listing = Path(directory, "classpath")
        maven = ["mvn", "-B", "-q", "-f", HERE / "pom.xml", f"-Dmdep.outputFile={listing}"]
        subprocess.run([*maven, "dependency:build-classpath"], check=True)
        java = ["java", "-XX:TieredStopAtLevel=1", "-cp", listing.read_text(), HERE / "Driver.java", directory]
        output = subprocess.run(java, input="\n".join(lines), stdout=subprocess.PIPE, text=True, check=True).stdout
    return [[result.split() for result in line.split(";") if result] for line in output.splitlines()]


def parse(case, results):
    return _without_end(_parse(case, *words[1:]) for words in results)


def _as_text(event):
    return f"{event.topic} {event.key} {event.time} {'null' if event.value is None else event.value}"


def _parse(case, key, timestamp, *fields):
    if case.kind in WINDOWS:
        start, end, total = fields
        return key, int(start), int(end), tuple(int(value) for value in total.split(",") if value)
    return key, int(timestamp), *(None if field == "null" else int(field) for field in fields)

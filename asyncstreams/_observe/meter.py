"""The runtime's counters, read once a second, and the rates that follow from them."""

from collections import deque
from functools import reduce
from itertools import accumulate
from operator import add
from typing import Any, NamedTuple

from asyncstreams._calls.call import LATENCY_BOUNDS, Call
from asyncstreams._core.job import Operator
from asyncstreams._core.task import Task
from asyncstreams._operators.joins import JoinSide
from asyncstreams._operators.parts import Gather
from asyncstreams._plan import Node, Stage
from asyncstreams._worker.worker import Worker

_WINDOW = 5
# The fields of `Counts` that an operator keeps under the same names.
COUNTERS = (
    "done",
    "failed",
    "retried",
    "given_up",
    "late",
    "missed",
    "superseded",
    "checkpoints_stored",
    "checkpoints_reused",
)


class Counts(NamedTuple):
    """One step's, since the worker started."""

    done: int = 0
    failed: int = 0
    retried: int = 0
    given_up: int = 0
    late: int = 0
    missed: int = 0
    superseded: int = 0
    checkpoints_stored: int = 0
    checkpoints_reused: int = 0
    calls: int = 0
    seconds: float = 0
    at_most: tuple[int, ...] = (0,) * len(LATENCY_BOUNDS)
    is_known: bool = True

    def latency_since(self, earlier: "Counts") -> tuple[float | None, float | None]:
        """The mean, and a bound on the 99th percentile. Of all calls, if none has ended since."""
        if not (calls := self.calls - earlier.calls):
            return self.latency_since(Counts()) if self.calls else (None, None)
        buckets = zip(LATENCY_BOUNDS, self.at_most, earlier.at_most, strict=True)
        p99 = next((bound for bound, now, then in buckets if now - then >= 0.99 * calls), None)
        return (self.seconds - earlier.seconds) / calls, p99


class Reading(NamedTuple):
    at: float
    finished: int
    steps: dict[str, Counts]
    repartitioned: int = 0

    @property
    def progress(self) -> int:
        return self.finished + self.repartitioned


class Meter:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._finished = 0
        self._repartitioned = 0
        self._counted: dict[Task, tuple[int, int]] = {}
        self._readings = deque([Reading(worker.loop.time(), 0, {})], _WINDOW + 1)

    def read(self, tasks: list[Task]) -> Reading:
        for task in self._counted.keys() | tasks:
            finished, repartitioned = self._counted.get(task, (0, 0))
            self._finished += task.finished - finished
            self._repartitioned += task.repartitioned - repartitioned
        self._counted = {task: (task.finished, task.repartitioned) for task in tasks}
        steps: dict[str, Counts] = {}
        for stage in self._worker.plan.stages:
            steps |= {node.name: _counts(operators_of(self._worker, node)) for node in stage.nodes}
            for node in reversed(stage.nodes):
                if not (node.build or node.input):
                    steps[node.name] = self._passed_on(stage, node, steps)
        return Reading(self._worker.loop.time(), self._finished - self._repartitioned, steps, self._repartitioned)

    def _passed_on(self, stage: Stage, node: Node, steps: dict[str, Counts]) -> Counts:
        """A node that only passes records on has no operator, so its neighbours count for it."""
        parents = [other for other in stage.nodes if node in other.children]
        if node.kind == "late":
            return Counts(done=sum(steps[parent.name].late for parent in parents))
        sides = [operator for parent in parents for operator in operators_of(self._worker, parent)]
        if sides and all(isinstance(side, JoinSide) for side in sides):
            return Counts(done=sum(side.results for side in sides if isinstance(side, JoinSide)))
        for child in node.children:
            if sum(list(other.children).count(child) for other in stage.nodes) == 1 and steps[child.name].is_known:
                return Counts(done=steps[child.name].done + steps[child.name].given_up)
        return Counts(is_known=False)

    def keep(self, reading: Reading) -> None:
        self._readings.append(reading)

    def earlier(self, now: float) -> Reading:
        """The reading that rates are counted from."""
        past = [reading for reading in self._readings if reading.at < now] or [self._readings[0]]
        return next((reading for reading in past if reading.at >= now - _WINDOW), past[-1])


def operators_of(worker: Worker, node: Node) -> list[Operator]:
    """A source has one for each of its topics, and a step with timers or parts has a second for those."""
    for program in worker.programs.values():
        if operator := program.operators.get(node):
            second = operator.part_call if isinstance(operator, Gather) else getattr(operator, "on_timer", None)
            return [operator, second] if second else [operator]
        if node.input and node in program.stage.nodes:
            return [source for source in program.sources.values() if source.name == node.name]
    return []


def _counts(operators: list[Operator]) -> Counts:
    if not operators:
        return Counts()
    counts = reduce(_sum, map(_counts_of, operators))
    if isinstance(operators[0], Gather):
        return counts._replace(done=operators[0].done)  # Records, as for the steps around it.
    return counts


def _counts_of(operator: Operator) -> Counts:
    counters: dict[str, Any] = {name: getattr(operator, name, 0) for name in COUNTERS}
    if not isinstance(operator, Call):
        return Counts(**counters)
    latencies = operator.latencies
    at_most = tuple(accumulate(latencies.buckets))
    return Counts(**counters, calls=latencies.count, seconds=latencies.total, at_most=at_most)


def _sum(one: Counts, other: Counts) -> Counts:
    sums = {name: getattr(one, name) + getattr(other, name) for name in (*COUNTERS, "calls", "seconds")}
    return Counts(**sums, at_most=tuple(map(add, one.at_most, other.at_most)))

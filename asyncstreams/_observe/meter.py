"""The runtime's counters, read once a second, and the rates that follow from them."""

from collections import deque
from itertools import accumulate
from typing import NamedTuple

from asyncstreams._calls.call import LATENCY_BOUNDS, Call
from asyncstreams._core.job import Operator
from asyncstreams._core.task import Task
from asyncstreams._plan import Node
from asyncstreams._worker.worker import Worker

_WINDOW = 5
_COUNTERS = ("done", "failed", "retried", "given_up", "late", "missed")


class Counts(NamedTuple):
    """One step's, since the worker started."""

    done: int = 0
    failed: int = 0
    retried: int = 0
    given_up: int = 0
    late: int = 0
    missed: int = 0
    calls: int = 0
    seconds: float = 0
    at_most: tuple[int, ...] = (0,) * len(LATENCY_BOUNDS)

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


class Meter:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._finished = 0
        self._counted: dict[Task, int] = {}
        self._readings = deque([Reading(worker.loop.time(), 0, {})], _WINDOW + 1)

    def read(self, tasks: list[Task]) -> Reading:
        for task in self._counted.keys() | tasks:
            self._finished += task.finished - self._counted.get(task, 0)
        self._counted = {task: task.finished for task in tasks}
        nodes = (node for stage in self._worker.plan.stages for node in stage.nodes)
        steps = {node.name: _counts(operators_of(self._worker, node)) for node in nodes}
        return Reading(self._worker.loop.time(), self._finished, steps)

    def keep(self, reading: Reading) -> None:
        self._readings.append(reading)

    def earlier(self, now: float) -> Reading:
        """The reading that rates are counted from."""
        past = [reading for reading in self._readings if reading.at < now] or [self._readings[0]]
        return next((reading for reading in past if reading.at >= now - _WINDOW), past[-1])


def operators_of(worker: Worker, node: Node) -> list[Operator]:
    """A source has one for each of its topics, and a step with timers has a second for those."""
    for program in worker.programs.values():
        if operator := program.operators.get(node):
            return [operator, *filter(None, [getattr(operator, "on_timer", None)])]
        if node.input and node in program.stage.nodes:
            return [source for source in program.sources.values() if source.name == node.name]
    return []


def _counts(operators: list[Operator]) -> Counts:
    latencies = [operator.latencies for operator in operators if isinstance(operator, Call)]
    return Counts(
        **{name: sum(getattr(operator, name, 0) for operator in operators) for name in _COUNTERS},
        calls=sum(each.count for each in latencies),
        seconds=sum(each.total for each in latencies),
        at_most=tuple(accumulate(sum(each.buckets[at] for each in latencies) for at in range(len(LATENCY_BOUNDS)))),
    )

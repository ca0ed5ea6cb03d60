"""Runs the chosen cases in turn, sharing inputs and environments between them."""

import os
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from confluent_kafka import KafkaException

from benchmarks import environments
from benchmarks.environments import Environment
from benchmarks.errors import Failure
from benchmarks.results import Results, faults_in, machine
from benchmarks.tables import describe_run
from benchmarks.topics import Broker, Feed
from benchmarks.trials import Case, Figures, RanDry, Trial
from benchmarks.workloads import CONTENDERS, WORKLOADS, Input

WARM_UP_SECONDS = 3
SHARED_INPUT = ("timed", "drain", "crash")  # The other trials append to their input.


@dataclass(frozen=True)
class Options:
    seconds: float
    repeats: int
    other_repeats: int
    smoke: bool
    profile: bool


def interleave(cases: Sequence[Case], options: Options) -> list[Case]:
    """Each round of a workload starts with a different contender, so that drift in the machine favours none."""
    order = []
    for name, workload in WORKLOADS.items():
        entered = [case for case in cases if case.workload == name]
        for turn in range(max(options.repeats, options.other_repeats)):
            due = [
                case
                for case in entered
                if turn < (options.repeats if case.contender in workload.close else options.other_repeats)
            ]
            order += [due[(place + turn) % len(due)] for place in range(len(due))]
    return order


def build_all(cases: Sequence[Case], python: str) -> dict[str, Environment | Failure]:
    built: dict[str, Environment | Failure] = {}
    for name in dict.fromkeys(CONTENDERS[case.contender].environment for case in cases):
        try:
            built[name] = environments.build(name, python)
        except Failure as failure:
            built[name] = failure
    return built


@contextmanager
def _client_errors_as_failures() -> Iterator[None]:
    try:
        yield
    except KafkaException as error:
        raise Failure("the benchmark's own Kafka client failed", str(error)) from None


class Schedule:
    def __init__(self, broker: Broker, kafka: str, built: dict[str, Environment | Failure], options: Options) -> None:
        self._broker, self._kafka, self._built, self._options = broker, kafka, built, options
        self._feeds: dict[Input, Feed] = {}

    def run(self, cases: Sequence[Case], results: Results) -> bool:
        """Returns whether every run ended well."""
        order = interleave(cases, self._options)
        failed: set[Case] = set()
        try:
            self._warm_up(order)
            for place, case in enumerate(order):
                if case not in failed and not self._record(case, results, f"{place + 1:3}/{len(order)}"):
                    failed.add(case)
                needed = {WORKLOADS[later.workload].input for later in order[place + 1 :]}
                for shape in self._feeds.keys() - needed:
                    self._broker.delete(self._feeds.pop(shape).topic)
        finally:
            self._broker.delete(self._broker.prefix)
        return not failed

    def _warm_up(self, order: Sequence[Case]) -> None:
        """A cold broker would slow whoever goes first."""
        timed = [case for case in order if WORKLOADS[case.workload].trial == "timed"]
        if timed and not (self._options.smoke or self._options.profile):
            with suppress(Failure):  # The measured run reports it.
                self._measure(timed[0], WARM_UP_SECONDS)

    def _record(self, case: Case, results: Results, progress: str) -> bool:
        began = time.monotonic()
        try:
            figures = self._measure(case, self._options.seconds)
            results.add(str(case), self._conditions(case), figures)
            if faults := faults_in(figures, case.workload, case.contender):
                raise Failure(f"wrong output: {faults}")
        except Failure as failure:
            results.add(str(case), self._conditions(case), str(failure))
            print(f"{progress} {case!s:36} FAILED: {failure}", flush=True)
            print(failure.detail, file=sys.stderr, flush=True)
            return False
        print(f"{progress} {case!s:36} {describe_run(figures)}  [{time.monotonic() - began:.0f} s]", flush=True)
        return True

    def _measure(self, case: Case, seconds: float) -> Figures:
        environment = self._built[CONTENDERS[case.contender].environment]
        if isinstance(environment, Failure):
            raise environment
        with _client_errors_as_failures(), self._feed(case) as feed:
            while True:
                try:
                    return Trial(case, self._broker, feed, environment.directory, seconds, self._options.profile).run()
                except RanDry:
                    print(f"{case} nearly ran out of input. Doubling that and running it again.", flush=True)
                    self._fill(feed, 2 * feed.records)

    @contextmanager
    def _feed(self, case: Case) -> Iterator[Feed]:
        workload = WORKLOADS[case.workload]
        shared = workload.trial in SHARED_INPUT
        feed = self._feeds.get(workload.input) if shared else None
        if feed is None:
            feed = Feed(self._broker, workload.input)
            self._fill(feed, self._size(workload.input))
        if shared:
            self._feeds[workload.input] = feed
        yield feed
        if not shared:
            self._broker.delete(feed.topic)

    def _size(self, shape: Input) -> int:
        if shape.records:
            return shape.records // 50 if self._options.smoke and shape.keys is None else shape.records
        return int(shape.per_second * (self._options.seconds + 1))

    def _fill(self, feed: Feed, records: int) -> None:
        feed.fill(records)
        if not self._options.smoke:
            os.sync()  # Or the kernel would write the input out during a run.

    def _conditions(self, case: Case) -> dict[str, Any]:
        environment = self._built[CONTENDERS[case.contender].environment]
        return {
            "machine": machine(),
            "kafka": self._kafka,
            "versions": {} if isinstance(environment, Failure) else environment.versions,
            "seconds": self._options.seconds,
            "batch": CONTENDERS[case.contender].batch(case.workload),
        }

"""Runs the chosen cases in rounds, sharing inputs and environments between them."""

import math
import os
import sys
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

from benchmarks import environments
from benchmarks.environments import Environment
from benchmarks.errors import Failure
from benchmarks.feeds import Feed, KeptFeed
from benchmarks.results import Results, faults_in, machine
from benchmarks.tables import describe_run
from benchmarks.targets import TARGET_CASES
from benchmarks.topics import Broker, client_errors_as_failures
from benchmarks.trials import Figures, RanDry, Setup, Trial
from benchmarks.workloads import CONTENDERS, HEADLINE, OURS, WORKLOADS, Case, Input

WARM_UP_SECONDS = 3
INPUT_SECONDS = 9  # An input lasts at least this long, which covers the JVM's warm-up in a short run.
SHARED_INPUT = ("timed", "drain", "crash")  # The other trials append to their input.

Built = Mapping[str, Environment | Failure]


@dataclass(frozen=True)
class Options:
    setup: Setup
    repeats: int = 1
    other_repeats: int = 1
    minutes: float = math.inf
    smoke: bool = False
    warm_up: bool = False
    keep_inputs: bool = False

    def runs_of(self, case: Case) -> int:
        close = case in TARGET_CASES and case.workload in HEADLINE and WORKLOADS[case.workload].trial == "timed"
        return self.repeats if close else self.other_repeats

    def setup_of(self, case: Case) -> Setup:
        least = max(WORKLOADS[case.workload].least_seconds, CONTENDERS[case.contender].least_seconds)
        return self.setup if self.smoke else replace(self.setup, seconds=max(self.setup.seconds, least))


def interleave(cases: Sequence[Case], options: Options) -> list[list[Case]]:
    """Gives heats: the contenders of one workload, one after another.

    A round has a heat of each workload, and starts each with another contender than the last round did.
    So drift in the machine favours no contender and no workload.
    """
    heats = []
    for turn in range(max(options.repeats, options.other_repeats)):
        for workload in WORKLOADS:
            if due := [case for case in cases if case.workload == workload and turn < options.runs_of(case)]:
                first = turn % len(due)
                heats.append(due[first:] + due[:first])
    return heats


def build_all(names: Iterable[str], python: str) -> Built:
    built: dict[str, Environment | Failure] = {}
    for name in dict.fromkeys(names):
        try:
            built[name] = environments.build(name, python)
        except Failure as failure:
            built[name] = failure
    return built


class Schedule:
    def __init__(self, broker: Broker, built: Built, options: Options) -> None:
        self._broker, self._built, self._options = broker, built, options
        self._feeds: dict[Input, Feed] = {}
        self._took: dict[Case, float] = {}

    def run(self, cases: Sequence[Case], results: Results) -> bool:
        """Returns whether every run ended well."""
        deadline = time.monotonic() + 60 * self._options.minutes
        heats = interleave(cases, self._options)
        failed: set[Case] = set()
        try:
            self._warm_up(cases)
            for place, heat in enumerate(heats):
                if not self._fits(heat, deadline):
                    print(f"No time is left to repeat {heat[0].workload}.", flush=True)
                    continue
                for case in heat:
                    if case not in failed and not self._record(case, results, f"{place + 1:2}/{len(heats)}"):
                        failed.add(case)
                self._drop_inputs(heats[place + 1 :])
        finally:
            self._broker.delete(self._broker.prefix)
        return not failed

    def load(self, cases: Sequence[Case]) -> None:
        """Writes the inputs that runs share."""
        with client_errors_as_failures():
            for case in cases:
                if WORKLOADS[case.workload].trial in SHARED_INPUT:
                    self._shared_feed(case)

    def _fits(self, heat: Sequence[Case], deadline: float) -> bool:
        """Every case runs once, however late it is. A heat is repeated whole or not at all."""
        if any(case not in self._took for case in heat):
            return True
        return time.monotonic() + sum(self._took[case] for case in heat) <= deadline

    def _drop_inputs(self, heats: Sequence[Sequence[Case]]) -> None:
        needed = {WORKLOADS[heat[0].workload].input for heat in heats}
        for shape in self._feeds.keys() - needed:
            feed = self._feeds.pop(shape)
            if not self._options.keep_inputs:
                self._broker.delete(feed.topic)

    def _warm_up(self, cases: Sequence[Case]) -> None:
        """A cold broker would slow whoever goes first. plain loads it the most, and count adds transactions."""
        timed = [case for case in cases if WORKLOADS[case.workload].trial == "timed"]
        heavy = [case for case in (Case("plain", OURS), Case("count", OURS)) if case in timed]
        if self._options.warm_up:
            for case in heavy or timed[:1]:
                with suppress(Failure):  # The measured run reports it.
                    self._measure(case, Setup(WARM_UP_SECONDS))

    def _record(self, case: Case, results: Results, progress: str) -> bool:
        began = time.monotonic()
        try:
            figures = self._measure(case, self._options.setup_of(case))
            results.add(str(case), self._conditions(case), figures)
            if faults := faults_in(figures, case.workload, case.contender):
                raise Failure(f"wrong output: {faults}")
        except Failure as failure:
            self._took[case] = 0
            results.add(str(case), self._conditions(case), str(failure))
            print(f"{progress} {case!s:36} FAILED: {failure}", flush=True)
            print(failure.detail, file=sys.stderr, flush=True)
            return False
        self._took[case] = time.monotonic() - began
        print(f"{progress} {case!s:36} {describe_run(figures)}  [{self._took[case]:.0f} s]", flush=True)
        return True

    def _measure(self, case: Case, setup: Setup) -> Figures:
        environment = self._built[CONTENDERS[case.contender].environment]
        if isinstance(environment, Failure):
            raise environment
        with client_errors_as_failures(), self._feed(case) as feed:
            while True:
                try:
                    return Trial(case, self._broker, feed, environment, setup).run()
                except RanDry:
                    print(f"{case} nearly ran out of input. Doubling that and running it again.", flush=True)
                    self._fill(feed, 2 * feed.records)

    @contextmanager
    def _feed(self, case: Case) -> Iterator[Feed]:
        if WORKLOADS[case.workload].trial in SHARED_INPUT:
            yield self._shared_feed(case)
        else:
            feed = self._new_feed(Feed, WORKLOADS[case.workload].input)
            yield feed
            self._broker.delete(feed.topic)

    def _shared_feed(self, case: Case) -> Feed:
        shape = WORKLOADS[case.workload].input
        if shape not in self._feeds:
            self._feeds[shape] = self._new_feed(KeptFeed if self._options.keep_inputs else Feed, shape)
        return self._feeds[shape]

    def _new_feed(self, kind: type[Feed], shape: Input) -> Feed:
        seconds = self._options.setup.seconds + 1
        if not self._options.smoke:
            seconds = max(seconds, INPUT_SECONDS)
        elif shape.keys is None:
            shape = replace(shape, records=shape.records // 50)
        feed = kind(self._broker, shape)
        self._fill(feed, shape.records or int(shape.per_second * seconds))
        return feed

    def _fill(self, feed: Feed, records: int) -> None:
        if feed.fill(records) and not self._options.smoke:
            os.sync()  # Or the kernel would write the input out during a run.

    def _conditions(self, case: Case) -> dict[str, Any]:
        environment = self._built[CONTENDERS[case.contender].environment]
        return {
            "machine": machine(),
            "kafka": self._broker.description,
            "versions": {} if isinstance(environment, Failure) else environment.versions,
            "seconds": self._options.setup.seconds,
            "batch": CONTENDERS[case.contender].batch(case.workload),
        }

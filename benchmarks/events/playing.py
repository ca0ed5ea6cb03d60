"""Takes the chosen contenders through the chosen events, and saves the figures."""

import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass

from benchmarks.errors import Failure
from benchmarks.events.catalog import ENTRANTS, EVENTS, HAVE_STANDBYS
from benchmarks.events.scene import Scene
from benchmarks.events.scripts import SCRIPTS
from benchmarks.results import Results, machine
from benchmarks.schedule import Built
from benchmarks.tables import describe_run
from benchmarks.topics import Broker, client_errors_as_failures
from benchmarks.trials import Figures
from benchmarks.workloads import Case


@dataclass(frozen=True)
class Player:
    broker: Broker
    built: Built
    standby_replicas: int
    smoke: bool

    def run(self, cases: Sequence[Case], results: Results) -> bool:
        """Returns whether every run ended well."""
        outcomes = [self._record(case, results) for case in cases]
        return all(outcomes)

    def _record(self, case: Case, results: Results) -> bool:
        environment = self.built[ENTRANTS[case.contender].environment]
        versions = {} if isinstance(environment, Failure) else environment.versions
        conditions = {"machine": machine(), "kafka": self.broker.description, "versions": versions}
        began = time.monotonic()
        try:
            figures = self._play(case)
        except Failure as failure:
            results.add(str(case), conditions, str(failure))
            print(f"{case!s:28} FAILED: {failure}", flush=True)
            print(failure.detail, file=sys.stderr, flush=True)
            return False
        results.add(str(case), conditions, figures)
        print(f"{case!s:28} {describe_run(figures)}  [{time.monotonic() - began:.0f} s]", flush=True)
        return True

    def _play(self, case: Case) -> Figures:
        event, contender = EVENTS[case.workload], ENTRANTS[case.contender]
        environment = self.built[contender.environment]
        if isinstance(environment, Failure):
            raise environment
        if self.smoke:
            event = event.in_miniature()
        standbys = self.standby_replicas if event.standby and case.contender in HAVE_STANDBYS else 0
        with client_errors_as_failures(), Scene(event, contender, environment, self.broker, standbys) as scene:
            figures = SCRIPTS[event.script](scene)
        # The peers run at-least-once, so their state may count a probe twice.
        if miscounted := scene.ledger.undercounted + (scene.ledger.overcounted if contender.is_asyncstreams else 0):
            raise Failure(f"wrong output: {miscounted} answers came from wrong state")
        return figures | ({"standbys": standbys} if event.standby else {})

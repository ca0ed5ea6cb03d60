"""Runs many seeds in other processes, and reports their failures and the features that they reach."""

import gc
import logging
import multiprocessing
import signal
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

from tests.simulation.features import features
from tests.simulation.oracle import TableWorld
from tests.simulation.world import Failed, World, replay_command, simulate

_TABLES_EVERY = 13  # It shares no factor with the periods by which seeds get their features.
_REPORT_EVERY = 30  # Seconds.
_MOST_CPU = 120  # Seconds for one seed, after which it is taken to spin.


def mixed(seed):
    return TableWorld if seed % _TABLES_EVERY == _TABLES_EVERY - 1 else World


class Outcome(NamedTuple):
    seed: int
    kind: type
    seconds: float
    features: dict | None  # None if it failed.


class Tally:
    def __init__(self):
        self.seeds = Counter()  # By kind.
        self.seconds = Counter()
        self.reached = Counter()
        self.failed = []
        self._first = self._last = None

    def add(self, outcome):
        if self._first is None:
            self._first = outcome.seed
        self._last = outcome.seed
        self.seeds[outcome.kind] += 1
        self.seconds[outcome.kind] += outcome.seconds
        if outcome.features is None:
            self.failed.append(replay_command(outcome.seed, outcome.kind))
        else:
            self.reached.update({feature: int(reached) for feature, reached in outcome.features.items()})

    def progress(self):
        if not self.seeds:
            return "0 seeds"
        kinds = [
            f"{seeds} of {kind.subject} at {1000 * self.seconds[kind] / seeds:.0f} ms of CPU"
            for kind, seeds in self.seeds.items()
        ]
        return (
            f"{self.seeds.total()} seeds ({self._first} to {self._last}), {len(self.failed)} failed: {', '.join(kinds)}"
        )

    def report(self):
        """A seed that failed counts for no feature."""
        rows = [f"{seeds:7}  {evidence:15}  {name}" for (evidence, name), seeds in sorted(self.reached.items())]
        failures = [f"Failed: {command}" for command in self.failed]
        return "\n".join([f"{'Seeds':>7}  {'Evidence':15}  Feature", *rows, *failures, self.progress()])


def sweep(seeds, kind_of, processes):
    """Returns whether every seed ran and was clean. SIGINT or SIGTERM ends it early, with the report so far."""
    tally, stopped = Tally(), []
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stopped.append(True))
    pool = ProcessPoolExecutor(processes, multiprocessing.get_context("fork"), initializer=_prepare)
    reported_at = time.monotonic()
    try:
        for outcome in pool.map(run, seeds, map(kind_of, seeds)):
            tally.add(outcome)
            if stopped:
                break
            if time.monotonic() >= reported_at + _REPORT_EVERY:
                reported_at = time.monotonic()
                print(tally.progress(), flush=True)
    finally:
        pool.shutdown(cancel_futures=True)
        print(tally.report(), flush=True)
    return not (tally.failed or stopped)


def _prepare():
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches these processes too, and their parent ends them.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGPROF, _stop_spinning)
    logging.disable()
    gc.freeze()
    gc.set_threshold(50_000)


def _stop_spinning(*_):
    raise SystemExit(f"it was still running after {_MOST_CPU} s of CPU")  # Tasks and handlers swallow other errors.


def run(seed, kind):
    began, reached = time.process_time(), None
    signal.setitimer(signal.ITIMER_PROF, _MOST_CPU, 1)
    try:
        reached = features(simulate(seed, kind))
    except Failed as failure:
        print(failure, flush=True)
    except BaseException as error:
        print(f"{error!r}\nReplay: {replay_command(seed, kind)}", flush=True)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    gc.collect()  # While the run's objects are still in the processor's cache.
    return Outcome(seed, kind, time.process_time() - began, reached)

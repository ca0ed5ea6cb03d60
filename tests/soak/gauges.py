"""Samples what the workers use, and judges the one that lives through the whole soak."""

import csv
import re
import threading
import time
from collections import Counter
from contextlib import contextmanager, suppress
from itertools import groupby, pairwise
from statistics import median
from typing import NamedTuple

import psutil

from tests.chaos.crew import fetch
from tests.soak.crew import VETERAN
from tests.soak.flatness import Allowance, trend
from tests.support.checkers import Bounded, Broken, History

PACE = 4  # Seconds between samples.
SHORTEST = 1800  # Seconds. In a shorter soak, the state is still filling after the first third.
ALLOWANCES = {
    "memory_mb": Allowance(2, 0.04),
    "descriptors": Allowance(8),
    "threads": Allowance(2),
    "files_mb": Allowance(0.5, 0.15),
    "state_mb": Allowance(0.25, 0.05),
}
LARGEST_WAL_MB = 8  # SQLite starts a log over at about 4 MB, and deletes it when its task leaves.


class Sample(NamedTuple):
    second: int
    worker: int
    pid: int
    memory_mb: float
    descriptors: int
    threads: int
    files_mb: float  # The state directory, without SQLite's logs.
    wal_mb: float
    largest_wal_mb: float
    state_mb: float  # The largest copy of each file on any worker, which does not depend on where the tasks are.


class Gauges:
    def __init__(self, crew, planned, directory, say):
        self.samples = []
        self._planned = planned  # Seconds.
        self._crew = crew
        self._directory = directory
        self._say = say
        self._scrapes = []  # The veteran's count of finished records, or None if it gave no metrics.
        self._cpu = {}  # For each process: its kind, and the seconds that it has used.
        self._cpu_before = Counter()
        self._seconds = 0

    @contextmanager
    def sampling(self):
        ended = threading.Event()
        thread = threading.Thread(target=self._keep_sampling, args=(ended,))
        thread.start()
        try:
            yield
        finally:
            ended.set()
            thread.join()

    @property
    def veteran(self):
        return [sample for sample in self.samples if sample.worker == VETERAN]

    def latest(self):
        last = self.veteran[-1]
        return f"{last.memory_mb:.0f} MB, {last.descriptors} descriptors, {last.files_mb + last.wal_mb:.1f} MB of disk"

    def report(self):
        span, names = 600 if self._planned >= SHORTEST else 60, Sample._fields[3:]
        self._say(f"Worker {VETERAN}, as median / highest:")
        self._say("minute" + "".join(f"{name:>16}" for name in names))
        for number, group in groupby(self.veteran, lambda sample: sample.second // span):
            columns = list(zip(*group, strict=True))[3:]
            cells = [f"{round(median(column), 1):g} / {round(max(column), 1):g}" for column in columns]
            self._say(f"{number * span // 60:6}" + "".join(f"{cell:>16}" for cell in cells))
        others = [sample for sample in self.samples if sample.worker != VETERAN]
        self._say("others" + "".join(f"{round(max(each), 1):16g}" for each in list(zip(*others, strict=True))[3:]))
        used = self._cpu_used() - self._cpu_before
        shares = ", ".join(f"{kind} {seconds / self._seconds:.2f}" for kind, seconds in used.most_common())
        self._say(f"The soak used {used.total() / self._seconds:.2f} cores: {shares}.")

    def checks(self):
        flat = {f"flat {name}": lambda name=name: self._judge_trend(name) for name in ALLOWANCES}
        return {"one long life": self._judge_life, "metrics": self._judge_scrapes, "logs": self._judge_wal} | flat

    def _keep_sampling(self, ended):
        began = time.monotonic()
        self._note_cpu()
        self._cpu_before = self._cpu_used()
        with open(self._directory / "samples.csv", "w", buffering=1, newline="") as file:
            writer = csv.writer(file)
            writer.writerow(Sample._fields)
            while not ended.is_set():
                self._seconds = time.monotonic() - began
                self._note_cpu()
                samples = self._sample(int(self._seconds))
                self.samples += samples
                writer.writerows(samples)
                self._scrape()
                ended.wait(PACE - (time.monotonic() - began) % PACE)

    def _sample(self, second):
        workers, samples = dict(self._crew.workers), []
        sizes = {number: _sizes(self._directory / f"state-{number}") for number in range(len(self._crew.networks))}
        largest = Counter()
        for each in sizes.values():
            largest |= each
        state = sum(size for name, size in largest.items() if not name.endswith("-wal"))
        for number, worker in workers.items():
            logs = [size for name, size in sizes[number].items() if name.endswith("-wal")]
            disk = [sizes[number].total() - sum(logs), sum(logs), max(logs, default=0), state]
            with suppress(psutil.Error):
                process = psutil.Process(worker.pid)
                held = process.memory_info().rss / 1e6, process.num_fds(), process.num_threads()
                samples.append(Sample(second, number, worker.pid, *held, *(size / 1e6 for size in disk)))
        return samples

    def _scrape(self):
        if worker := self._crew.workers.get(VETERAN):
            page = fetch(worker.port, "/metrics") or ""
            found = re.search(r"^asyncstreams_finished_total\S* (\S+)", page, re.MULTILINE)
            self._scrapes.append(found and float(found[1]))

    def _note_cpu(self):
        driver = psutil.Process()
        for process in [driver, *driver.children(recursive=True)]:
            with suppress(psutil.Error):
                kind = "driver" if process == driver else re.sub("python.*", "workers", process.name())
                self._cpu[process] = (kind, sum(process.cpu_times()[:2]))

    def _cpu_used(self):
        used = Counter()
        for kind, seconds in self._cpu.values():
            used[kind] += seconds
        return used

    def _judge_life(self):
        samples = self.veteran
        if len(pids := {sample.pid for sample in samples}) != 1:
            raise Broken(f"Worker {VETERAN} was {len(pids)} processes")
        if len(samples) < 0.9 * self._planned / PACE:
            raise Broken(f"There are only {len(samples)} samples of {self._planned} s")
        self._say(f"One process gave {len(samples):,} samples in {samples[-1].second:,} s.")

    def _judge_scrapes(self):
        counts = [count for count in self._scrapes if count is not None]
        if len(counts) < 0.8 * len(self._scrapes):
            raise Broken(f"Only {len(counts)} of {len(self._scrapes)} scrapes were answered")
        if any(later < earlier for earlier, later in pairwise(counts)) or counts[-1] == counts[len(counts) * 2 // 3]:
            raise Broken("finished_total has fallen, or stood still for the last third")
        self._say(f"In {len(counts):,} scrapes, finished_total rose to {counts[-1]:,.0f}.")

    def _judge_wal(self):
        sizes = [sample.largest_wal_mb for sample in self.samples]
        History(samples={"largest_wal_mb": sizes}).check(Bounded(largest_wal_mb=LARGEST_WAL_MB))
        self._say(f"No log of SQLite passed {max(sizes):.1f} MB.")

    def _judge_trend(self, name):
        found = trend([getattr(sample, name) for sample in self.veteran], ALLOWANCES[name])
        if not found.before:
            raise Broken("Nothing was measured")
        if self._planned < SHORTEST:
            self._say(f"Not judged in so short a soak: {found}.")
        elif found.is_flat:
            self._say(f"Flat: {found}.")
        else:
            raise Broken(f"It grows: {found}")


def _sizes(directory):
    """In bytes, by path within the directory. A running worker can delete any of it."""
    sizes = Counter()
    with suppress(FileNotFoundError):
        for path in directory.rglob("*"):
            with suppress(FileNotFoundError):
                sizes[str(path.relative_to(directory))] = path.stat().st_size if path.is_file() else 0
    return sizes

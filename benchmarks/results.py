"""The saved figures: a row for each workload and contender, with all its runs."""

import datetime
import json
import os
import platform
import statistics
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import psutil

from benchmarks.workloads import CONTENDERS, OURS, WORKLOADS

LATEST = Path(__file__).with_name("results.json")
FAULTS = ("lost", "repeated", "reordered", "invented")
METHOD = {
    "clock": "LogAppendTime of the output topic",
    "left_out": "the first third of each run",
    "summary": "the median of interleaved runs",
    "memory": "peak resident, sampled ten times a second",
}


def machine() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    models = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    processor = models[0] if models else platform.machine()
    return f"{processor}, {os.cpu_count()} cores, {psutil.virtual_memory().total / 2**30:.0f} GiB, {platform.system()}"


def faults_in(run: dict[str, float], workload: str, contender: str) -> str:
    """What was wrong with a run's output. A crash or a rebalance may repeat records; those are counted, not faults."""
    may_repeat = WORKLOADS[workload].trial == "crash" or CONTENDERS[contender].workers > 1
    found = [name for name in FAULTS if run[name] and not (name == "repeated" and may_repeat)]
    return ", ".join(f"{run[name]:,.0f} {name}" for name in found)


class Results:
    def __init__(self, path: Path | None) -> None:
        """With no path, nothing is saved."""
        self._path = path
        saved = json.loads(path.read_text()) if path and path.exists() else {}
        self.rows: dict[str, dict[str, Any]] = saved.get("rows", {})
        self._replaced: set[str] = set()
        self._began = datetime.datetime.now()

    def add(self, name: str, conditions: dict[str, Any], outcome: dict[str, float] | str) -> None:
        """Saves a run's figures or its failure. The first for a row replaces what an earlier benchmark left there."""
        if name not in self._replaced:
            self._replaced.add(name)
            began = {"date": self._began.date().isoformat(), "time": self._began.time().isoformat()}
            self.rows[name] = {**began, **conditions, "runs": []}
        if isinstance(outcome, str):
            self.rows[name]["failure"] = outcome
        else:
            self.rows[name]["runs"].append({metric: round(value, 2) for metric, value in outcome.items()})
        if self._path:
            partial = self._path.with_suffix(".partial")
            partial.write_text(json.dumps({"method": METHOD, "rows": self.rows}, indent=1, sort_keys=True) + "\n")
            partial.replace(self._path)

    def measured_together(self, rows: Iterable[tuple[str, str]]) -> bool:
        """Whether one benchmark gave them all. The machine's speed drifts, so other ratios say less."""
        saved = [self.rows.get(f"{workload}/{contender}") for workload, contender in rows]
        return len({(row["date"], row.get("time")) for row in saved if row}) <= 1

    def failure(self, workload: str, contender: str = OURS) -> str | None:
        return self.rows.get(f"{workload}/{contender}", {}).get("failure")

    def values(self, metric: str, workload: str, contender: str = OURS) -> list[float]:
        """The metric in each run. A row with any failed run has no figures."""
        row = self.rows.get(f"{workload}/{contender}")
        return [run[metric] for run in row["runs"] if metric in run] if row and "failure" not in row else []

    def median(self, metric: str, workload: str, contender: str = OURS) -> float | None:
        values = self.values(metric, workload, contender)
        return statistics.median(values) if values else None

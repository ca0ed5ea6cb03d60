"""`app.scan` of a table with ten million keys in four partitions, on one worker.

The memory is the worker's highest while it scans. Filling the table takes most of the row's three minutes.
"""

import json

from benchmarks import workers
from benchmarks.calls.rig import Figures, Rig, row
from benchmarks.errors import Failure
from benchmarks.targets import Target

STRIDE = 2_000_000  # Each wait for so many records has a time limit of its own.


def ten_million(rig: Rig) -> Figures:
    keys = 200_000 if rig.smoke else 10_000_000
    rig.create_topics()
    worker = _start(rig)
    rig.send((b"%010d" % number, b"%d" % number) for number in range(keys))
    for reached in (*range(STRIDE, keys, STRIDE), keys):
        rig.watch(lambda reached=reached: rig.committed() >= reached, "did not fill its table")
    rig.idle(2)  # The last commit reaches the disk after the broker.
    home = rig.directory / "worker-0"
    worker.peak_bytes = 0
    (home / "begin").touch()
    rig.watch((home / "found").exists, "did not finish its scan")
    count, total, seconds, cpu = json.loads((home / "found").read_text())
    if (count, total) != (keys, sum(range(keys))):
        raise Failure(f"scanned {count:,} rows, and not each of {keys:,} once")
    return {"memory_mb": worker.peak_bytes / 1e6, "rate": keys / seconds, "cpu_us": 1e6 * cpu / keys}


def _start(rig: Rig) -> workers.Workers:
    """The app runs its own worker, since only a host program can scan."""
    facts = {"BROKERS": rig.broker.address, "GROUP": rig.group, "SOURCE": rig.source}
    command = [str(rig.environment.python), "-m", "scan_app"]
    worker = workers.Workers(command, workers.variables(rig.environment, facts), rig.directory, 1)
    rig.stack.callback(worker.kill)
    rig.workers.append(worker)
    worker.start()
    return worker


ROWS = {"scan-10m": ten_million}
TARGETS = [
    Target("A scan of ten million keys: memory", "memory_mb", row("scan-10m"), high=150, unit="MB"),
    Target("A scan of ten million keys: rows", "rate", row("scan-10m"), unit="/s"),
]

"""Records that wait for a retry tomorrow, on one worker and 4 partitions. Each has its own key, and 100 bytes.

- retry-tomorrow: a thousand records fail, and then the rest of a million, as one backlog. After each, the worker's
  resident memory is read at rest. It is read again after a restart with the same disk, since a process keeps what it
  needed to work off a backlog. `held` is how far the group's offsets are from the end.
"""

import time
from collections.abc import Iterator

from benchmarks.calls.rig import Figures, Rig, row
from benchmarks.targets import Target
from benchmarks.workers import Workers

FEW = 1000
PROBES = 40  # Records that show that a restarted worker has all of its partitions.
STRIDE = 100_000
REST = 2


def tomorrow(rig: Rig) -> Figures:
    count = 50_000 if rig.smoke else 1_000_000
    rig.create_topics()
    rig.send(_records(0, FEW))
    worker = rig.start("retries_app")
    few = _resident_at_rest(rig, worker, FEW)
    few_restarted = _resident_after_restart(rig, worker, FEW)
    began, cpu = time.monotonic(), worker.cpu[-1][1]
    rig.send(_records(FEW + PROBES, count))
    many = _resident_at_rest(rig, worker, count)
    seconds, cpu = time.monotonic() - began - REST, worker.cpu[-1][1] - cpu
    many_restarted = _resident_after_restart(rig, worker, count)
    return {
        "memory_ratio": many / few,
        "restarted_ratio": many_restarted / few_restarted,
        "held": count + PROBES - rig.committed(),
        "few_mb": few / 1e6,
        "many_mb": many / 1e6,
        "rate": (count - FEW) / seconds,
        "cpu_us": 1e6 * cpu / (count - FEW),
    }


def _records(start: int, stop: int) -> Iterator[tuple[bytes, bytes]]:
    return ((b"%d" % number, b"%0100d" % number) for number in range(start, stop))


def _wait_for(rig: Rig, count: int) -> None:
    rig.watch(lambda: rig.committed() >= count, "did not park its records")


def _resident_at_rest(rig: Rig, worker: Workers, count: int) -> int:
    for reached in (*range(rig.committed() + STRIDE, count, STRIDE), count):
        _wait_for(rig, reached)
    rig.idle(REST)
    return worker.processes[0].memory_info().rss


def _resident_after_restart(rig: Rig, worker: Workers, count: int) -> int:
    worker.stop()
    rig.send(_records(count, count + PROBES))
    worker.start()
    return _resident_at_rest(rig, worker, count + PROBES)


ROWS = {"retry-tomorrow": tomorrow}
TARGETS = [
    Target("A million retries tomorrow: memory against a thousand", "memory_ratio", row("retry-tomorrow"), high=1.1),
    Target("The same, after a restart", "restarted_ratio", row("retry-tomorrow"), high=1.1),
    Target("A million retries tomorrow: offsets held", "held", row("retry-tomorrow"), high=0, unit=""),
]

"""Records that wait for a retry tomorrow, on one worker and 4 partitions. Each has its own key, and 100 bytes.

- retry-tomorrow: a thousand records fail, and then the rest of a million. The worker's resident memory is read when it
  has been at rest for a few seconds after each. `held` is how far the group's offsets are then from the end.
"""

import time
from collections.abc import Iterator

from benchmarks.calls.rig import Figures, Rig, row
from benchmarks.targets import Target
from benchmarks.workers import Workers

FEW = 1000
REST = 4


def tomorrow(rig: Rig) -> Figures:
    count = 50_000 if rig.smoke else 1_000_000
    rig.create_topics()
    rig.send(_records(0, FEW))
    worker = rig.start("retries_app")
    few = _resident_at_rest(rig, worker, FEW)
    began, cpu = time.monotonic(), worker.cpu[-1][1]
    rig.send(_records(FEW, count))
    many = _resident_at_rest(rig, worker, count)
    return {
        "memory_ratio": many / few,
        "held": count - rig.committed(),
        "few_mb": few / 1e6,
        "many_mb": many / 1e6,
        "peak_mb": worker.peak_bytes / 1e6,
        "rate": (count - FEW) / (time.monotonic() - began - REST),
        "cpu_us": 1e6 * (worker.cpu[-1][1] - cpu) / (count - FEW),
    }


def _records(start: int, stop: int) -> Iterator[tuple[bytes, bytes]]:
    return ((b"%d" % number, b"%0100d" % number) for number in range(start, stop))


def _resident_at_rest(rig: Rig, worker: Workers, count: int) -> int:
    rig.watch(lambda: rig.committed() >= count, "did not park its records")
    rig.idle(REST)
    return worker.processes[0].memory_info().rss


ROWS = {"retry-tomorrow": tomorrow}
TARGETS = [
    Target("A million retries tomorrow: memory against a thousand", "memory_ratio", row("retry-tomorrow"), high=1.1),
    Target("A million retries tomorrow: offsets held", "held", row("retry-tomorrow"), high=0, unit=""),
]

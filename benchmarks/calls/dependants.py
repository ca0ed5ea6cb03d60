"""One update of a row that a million rows refer to by foreign key, on one worker with the default settings.

Meanwhile another customer gets a new order ten times a second. `wait` is the longest time from sending one of those
until its pair is committed, and `quiet_wait` is the same before the update. The memory is the worker's highest from
the update until the last of the million pairs. Joining them for the first time takes most of the row's time.
"""

import time
from itertools import count

from benchmarks.calls.rig import Figures, Rig, row
from benchmarks.errors import Failure
from benchmarks.targets import Target

STRIDE = 10_000  # Each wait for so many pairs has a time limit of its own.
QUIET_ORDERS = 30
PACE = 0.1
FIRST, SECOND, OTHER = b"1", b"2", b"3"  # The versions of the large customer, and that of the other.


class Pairs:
    """Counts the committed pairs, and times those of the other customer."""

    def __init__(self, rig: Rig) -> None:
        self.seen = dict.fromkeys((FIRST, SECOND, OTHER), 0)
        self.waits: list[float] = []
        self._rig = rig
        self._sent: dict[bytes, float] = {}
        self._last_sent = 0.0
        self._numbers = count()
        self._consumer = rig.broker.consumer(rig.sink, rig.partitions)
        rig.stack.callback(self._consumer.close)

    def reach(self, version: bytes, wanted: int, *, ordering: bool) -> None:
        def has_reached(step: int) -> bool:
            if ordering and time.monotonic() > self._last_sent + PACE:
                self._order()
            self._read()
            return self.seen[version] >= step

        for step in (*range(STRIDE, wanted, STRIDE), wanted):
            self._rig.watch(lambda step=step: has_reached(step), "did not give every pair")

    def longest_wait(self) -> float:
        """Among the orders since the last call."""
        self.reach(OTHER, self.seen[OTHER] + len(self._sent), ordering=False)
        longest = max(self.waits)
        self.waits.clear()
        return longest

    def _order(self) -> None:
        key = b"other%d" % next(self._numbers)
        self._sent[key] = self._last_sent = time.monotonic()
        self._rig.send([(key, b"1")])

    def _read(self) -> None:
        for message in self._consumer.consume(100_000, timeout=0):
            if not message.error():
                self.seen[message.value()] += 1
                if message.value() == OTHER:
                    self.waits.append(time.monotonic() - self._sent.pop(message.key()))


def million(rig: Rig) -> Figures:
    orders = 20_000 if rig.smoke else 1_000_000
    rig.create_topics()
    rig.send([(b"c0", FIRST), (b"c1", OTHER)])
    rig.send((b"o%07d" % number, b"0") for number in range(orders))
    worker = rig.start("dependants_app")
    pairs = Pairs(rig)
    pairs.reach(FIRST, orders, ordering=False)
    pairs.reach(OTHER, QUIET_ORDERS, ordering=True)
    quiet_wait = pairs.longest_wait()

    worker.peak_bytes = 0
    began, cpu = time.monotonic(), worker.cpu[-1][1]
    rig.send([(b"c0", SECOND)])
    pairs.reach(SECOND, orders, ordering=True)
    seconds, cpu = time.monotonic() - began, worker.cpu[-1][1] - cpu
    wait = pairs.longest_wait()
    if (pairs.seen[FIRST], pairs.seen[SECOND]) != (orders, orders):
        raise Failure("did not give each pair once")
    return {
        "memory_mb": worker.peak_bytes / 1e6,
        "seconds": seconds,
        "cpu_us": 1e6 * cpu / orders,
        "wait": wait,
        "quiet_wait": quiet_wait,
    }


ROWS = {"dependants-1m": million}
TARGETS = [
    Target("An update of a million dependants: memory", "memory_mb", row("dependants-1m"), high=150, unit="MB"),
    Target("An update of a million dependants: time", "seconds", row("dependants-1m"), unit="s"),
    Target("Meanwhile, the longest wait of another key", "wait", row("dependants-1m"), unit="s"),
]

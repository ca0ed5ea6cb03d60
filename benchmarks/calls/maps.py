"""A write to a `MapStore`, on one worker with the default settings. The maps are filled first. Then each record
overwrites an entry that is picked at random, and the figure is the worker's CPU time for each of those.

- map-million: one map of a million entries. `reload` is the time from a restart until it has given its size.
- map-thousand: a thousand maps of a thousand entries. So only the size of a map differs, and not that of the store.
- map-thousand-alone: one map of a thousand entries. A commit logs and saves an entry once, however often it was
  written, so this does less work for each write than any store with a million values can.
"""

import time
from functools import partial
from random import Random

from benchmarks.calls.rig import Figures, Rig, row
from benchmarks.errors import Failure
from benchmarks.targets import Target

FILL = 1000  # Entries for each record that fills.


def overwrite(rig: Rig, maps: int, size: int) -> Figures:
    writes = 20_000 if rig.smoke else 300_000
    if rig.smoke:
        maps, size = max(1, maps // 20), max(FILL, size // 20)
    rig.create_topics(1)
    rig.send(_record(key, first, FILL) for key in range(maps) for first in range(0, size, FILL))
    sent = maps * size // FILL
    worker = rig.start("maps_app")
    _wait_for(rig, sent)
    cpu = worker.cpu[-1][1]
    random = Random(0)
    rig.send(_record(random.randrange(maps), random.randrange(size), 1) for _ in range(writes))
    _wait_for(rig, sent + writes)
    cpu = worker.cpu[-1][1] - cpu
    resident = worker.processes[0].memory_info().rss
    worker.stop()
    rig.send([_record(0, 0, 0)])
    began = time.monotonic()
    worker.start()
    _wait_for(rig, sent + writes + 1)
    reload = time.monotonic() - began
    if [int(message.value()) for message in rig.outputs()] != [size]:
        raise Failure("did not keep every entry")
    return {"cpu_us": 1e6 * cpu / writes, "resident_mb": resident / 1e6, "reload": reload}


def _record(key: int, first: int, count: int) -> tuple[bytes, bytes]:
    return b"%04d" % key, b"[%d,%d]" % (first, count)


def _wait_for(rig: Rig, count: int) -> None:
    rig.watch(lambda: rig.committed() >= count, "did not finish its records")
    rig.idle(0.3)  # The disk is written after the commit.


ROWS = {
    "map-million": partial(overwrite, maps=1, size=1_000_000),
    "map-thousand": partial(overwrite, maps=1000, size=1000),
    "map-thousand-alone": partial(overwrite, maps=1, size=1000),
}
TARGETS = [
    Target(
        "A write to a map of a million against maps of a thousand",
        "cpu_us",
        row("map-million"),
        row("map-thousand"),
        high=1.3,
    ),
    Target("The same against one map of a thousand", "cpu_us", row("map-million"), row("map-thousand-alone")),
    Target("Memory of a worker with that map", "resident_mb", row("map-million"), unit="MB"),
]

"""`gather`, on one worker with 1,000 slots. The time runs from just before the split to the step behind the `gather`.

- parts-200: records of 200 parts, each a call of 1 s, one record after another. The figure is the slowest record's.
- parts-million: one record of a million parts, whose calls only give the event loop a turn.
"""

import json

from benchmarks.calls.rig import Figures, Rig, row
from benchmarks.errors import Failure
from benchmarks.targets import Target


def two_hundred(rig: Rig) -> Figures:
    return {"seconds": max(_run(rig, records=2 if rig.smoke else 10, parts=200, seconds=1))}


def million(rig: Rig) -> Figures:
    parts = 100_000 if rig.smoke else 1_000_000
    [seconds] = _run(rig, records=1, parts=parts, seconds=0)
    return {"rate": parts / seconds}


def _run(rig: Rig, records: int, parts: int, seconds: float) -> list[float]:
    rig.create_topics(1)
    rig.send([(b"document", b"%d" % parts)] * records)
    rig.start("parts_app", SECONDS=seconds)
    rig.watch(lambda: rig.committed() >= records, "did not finish its records")
    outputs = [json.loads(message.value()) for message in rig.outputs()]
    if [in_order for in_order, _ in outputs] != [True] * records:
        raise Failure("did not give each record's results once and in order")
    return [took for _, took in outputs]


ROWS = {"parts-200": two_hundred, "parts-million": million}
TARGETS = [
    Target("200 parts of 1 s", "seconds", row("parts-200"), high=1.1, unit="s"),
    Target("Parts of one record that has a million", "rate", row("parts-million"), unit="/s"),
]

"""What a stage should write, worked out one record at a time with none of the engine's code."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec import Struct

DAWN = 1_600_000_000_000  # The first timestamp.
DUSK = DAWN + 10_000_000  # The timestamp of each source's last record, by which everything has fallen due.
DEAD = "dead"


class Event(Struct, frozen=True):
    """The value of every record. Each stateful step mixes what it has seen of the key into `sum`."""

    id: str
    sum: int = 0


class Item(NamedTuple):
    """An event in the model, with the place of the stage's input that it came of."""

    id: str
    sum: int
    key: str
    timestamp: int
    stamp: int = 0  # The greatest timestamp that its source task had seen.
    partition: tuple[str, int] | None = None
    offset: int | None = None


@dataclass
class Turn:
    """The effects of one record, or of one key's timers. The values in `state` are never changed in place."""

    key: str
    state: dict
    outputs: list[tuple[str, Item]] = field(default_factory=list)
    calls: list[tuple[str, Item]] = field(default_factory=list)
    failed: bool = False

    def write(self, sink, item):
        self.outputs.append((sink, item))

    def announce(self, sink, id, sum, timestamp):
        """Writes something that time has brought about, and no one record."""
        self.write(sink, Item(id, sum, self.key, timestamp, timestamp))


class Serial:
    """Runs `items` through `steps`. Items that are `beside` the stream go only to the steps that join them."""

    def __init__(self, steps, items, beside=(), skipped=()):
        self.outputs = defaultdict(list)
        self.undone = defaultdict(list)  # What records that failed would have written.
        self.calls = defaultdict(list)
        self.states = defaultdict(dict)
        self._steps = steps
        for item in items:
            self._pass_time(item.key, item.stamp)
            self._run(item, item.partition[0] in beside, item.id in skipped)
        for key in list(self.states):
            self._pass_time(key, DUSK)

    def _run(self, record, beside, skipped):
        turn, items = Turn(record.key, dict(self.states[record.key]), failed=skipped), [record]
        for step in self._steps:
            if beside:
                step.meet(turn, record)
            else:
                items = [result for item in items for result in step.run(turn, item)]
        self._keep(turn)
        if turn.failed:
            self.outputs[DEAD].append(record)

    def _pass_time(self, key, time):
        turn = Turn(key, self.states[key])
        for step in self._steps:
            step.fire(turn, time)
        self._keep(turn)

    def _keep(self, turn):
        for name, item in turn.calls:
            self.calls[name].append(item)
        for sink, item in turn.outputs:
            (self.undone if turn.failed else self.outputs)[sink].append(item)
        if not turn.failed:
            self.states[turn.key] = turn.state


def in_time_order(*logs, timeless=()):
    """Merges one task's source partitions by the timestamps at their heads, and stamps each record."""
    queues, time = [list(reversed(log)) for log in logs], 0
    while queues := [queue for queue in queues if queue]:
        item = min(queues, key=lambda queue: queue[-1].timestamp).pop()
        if item.partition[0] not in timeless:
            time = max(time, item.timestamp)
        yield item._replace(stamp=time)

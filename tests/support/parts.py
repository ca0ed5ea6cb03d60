"""The promise of `gather`, as a checker.

A part's `Call` has the id `(record's id, part's number)`, and returns that number. The step behind the `gather`
notes what it is given as `Gathered`.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tests.support.checkers import Checker, _require


class Gathered(NamedTuple):
    id: Hashable
    count: int  # How many parts the record has.
    results: Sequence[int]
    at: float


@dataclass
class WholeParts(Checker):
    """A record goes on with the result of each of its parts, in their order, and only once each has been called.

    In one process, no part runs beside itself or beside a part of another record of its key.
    """

    gathered: Sequence[Gathered]

    def faults(self, history):
        _require(inputs=history.inputs, calls_or_results=history.calls or self.gathered)
        ended = defaultdict(lambda: math.inf)
        for call in history.calls:
            if call.ended is not None:
                ended[call.id] = min(ended[call.id], call.ended)
        for each in self.gathered:
            if list(each.results) != list(range(each.count)):
                yield f"{each} lacks results, or has them out of order"
            if early := [number for number in range(each.count) if ended[each.id, number] > each.at]:
                yield f"{each} came before its parts {early} had ended"
        yield from self._overlaps(history)

    def _overlaps(self, history):
        lanes = defaultdict(list)
        for call in sorted(history.calls, key=lambda call: call.started):
            record = history.by_id[call.id[0]]
            running = lanes[call.process, record.partition, record.key]
            running[:] = [other for other in running if other.ended is None or other.ended > call.started]
            for other in running:
                if other.id == call.id or other.id[0] != record.id:
                    yield f"key {record.key!r} ran twice at once: {other} and {call}"
            running.append(call)

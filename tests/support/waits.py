"""The promises of `supersede=` and of long retries, as checkers."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tests.support.checkers import Checker, KeyOrder, _require


class LastRuns(Checker):
    """Each key's last record has an output or a dead letter, and so has every record with no key."""

    def faults(self, history):
        _require(inputs=history.inputs)
        through = {output.id for output in history.outputs} | set(history.dead_letters)
        last = {(record.partition, record.key): record for record in history.inputs}
        for record in history.inputs:
            must_run = record.key is None or last[record.partition, record.key] is record
            if must_run and record.id not in through:
                yield f"{record.id!r} is the last of key {record.key!r}, and did not run"


class OneAtATime(KeyOrder):
    """A key's calls never overlap. A crash may bring back a record that was superseded, so they have no set order."""

    def faults(self, history):
        _require(inputs=history.inputs, calls=history.calls)
        yield from self._overlaps(history, sorted(history.calls, key=lambda call: call.started))


class Try(NamedTuple):
    """One attempt at a record. `after` is how many of the tries before it had their outcomes committed by then."""

    id: Hashable
    attempt: int
    at: float
    after: int


@dataclass
class KeptSchedule(Checker):
    """Once a failure is committed, the record's next attempt has a higher number and comes no sooner than `delay`.

    `tries` are in order of time, and all of them failed but for each record's last.
    """

    tries: Sequence[Try]
    delay: float

    def faults(self, history):
        _require(tries=self.tries)
        earlier = defaultdict(list)
        for each in self.tries:
            if each.after:
                failed = earlier[each.id][each.after - 1]
                if each.attempt <= failed.attempt:
                    yield f"{each} has forgotten {failed}"
                if each.at < failed.at + self.delay - 0.01:
                    yield f"{each} came less than {self.delay:g} s after {failed}"
            earlier[each.id].append(each)

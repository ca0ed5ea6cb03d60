"""Checks a run's output. The records of each key are numbered from 0, and must come out as 0, 1, 2 and so on."""

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Faults:
    lost: int = 0
    repeated: int = 0
    reordered: int = 0
    invented: int = 0


class Verifier:
    def __init__(self, sent: Sequence[int]) -> None:
        """`sent` has the number of input records for each key."""
        self._sent = sent
        self._next = array("I", [0]) * len(sent)
        self._skipped: set[tuple[int, int]] = set()
        self._repeated = self._reordered = self._invented = 0

    def see(self, outputs: Iterable[tuple[int, int]]) -> None:
        """Takes (key, number) pairs in the order of the output topic."""
        sent, expected, keys = self._sent, self._next, len(self._sent)
        for key, n in outputs:
            if not (0 <= key < keys and 0 <= n < sent[key]):
                self._invented += 1
            elif n == expected[key]:
                expected[key] = n + 1
            else:
                self._out_of_turn(key, n)

    def _out_of_turn(self, key: int, n: int) -> None:
        if n > self._next[key]:
            self._skipped.update((key, missing) for missing in range(self._next[key], n))
            self._next[key] = n + 1
        elif (key, n) in self._skipped:
            self._skipped.remove((key, n))
            self._reordered += 1
        else:
            self._repeated += 1

    def faults(self, owed: Sequence[int]) -> Faults:
        """`owed` has, for each key, how many records the contender reported as done by committing their offsets."""
        short = sum(due - seen for due, seen in zip(owed, self._next, strict=True) if due > seen)
        return Faults(short + len(self._skipped), self._repeated, self._reordered, self._invented)

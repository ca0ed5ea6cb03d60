"""A task's event time.

From sources it is the greatest timestamp so far. Behind a repartition it is the least watermark of the upstream
tasks, leaving out those that are idle, and their greatest when all are.

A task's word that it is idle is not enough: it may have crashed since, or records may have reached it a moment
later, and they would all turn late. So an idle watermark says how far its task had read, and it counts only if
the end offsets of that task's inputs, and of all before them, are no further. They are looked up after the news
in hand arrived.
"""

import zlib
from collections.abc import Iterable, Mapping
from typing import TypeAlias

from asyncstreams._api.durations import MAX_TIME, MIN_TIME
from asyncstreams._formats.stamps import BEHIND, BUSY, IDLE

Mark: TypeAlias = tuple[int, int, int]  # A task's watermark, its state and how far it had read.

_UNHEARD = (MIN_TIME, BEHIND, 0)


def channel(origin: int, topic: str) -> int:
    """Names one writer of one topic. A watermark says nothing of what its task wrote to another topic."""
    return origin ^ zlib.crc32(topic.encode())


class StreamTime:
    def __init__(self, time: int, high: int, marks: Mapping[int, Mark]) -> None:
        self.time = time
        self.high = high  # The greatest timestamp from a source.
        self.marks = dict(marks)  # For each upstream task.
        self.any_idle = any(state == IDLE for _, state, _ in marks.values())
        self.upstream = IDLE  # The least state of any upstream task.
        self._ends: dict[int, int] = {}
        self._laggard: int | None = None

    def expect(self, origins: Iterable[int]) -> None:
        """Sets the upstream tasks. Time stands still until each has been heard."""
        self.marks = {origin: self.marks.get(origin, _UNHEARD) for origin in origins}
        self.vouch(dict.fromkeys(self.marks, MAX_TIME))

    def vouch(self, ends: dict[int, int]) -> None:
        """Takes how far each upstream task must have read to be idle."""
        self._ends = ends
        self._settle()

    def observe(self, timestamp: int) -> int:
        """Takes the timestamp of a record from a source, and returns the record's stamp."""
        if timestamp > self.high:
            self.high = timestamp
        if self.high > self.time:
            if self.upstream != IDLE:
                return self.high
            self.time = self.high
        return self.time

    def hear(self, origin: int, watermark: int, state: int | None = None, read: int = 0) -> None:
        """Takes a watermark. One with no `state` came on a record."""
        if (known := self.marks.get(origin)) is None:
            return
        self.marks[origin] = (max(known[0], watermark), min(known[1], BUSY) if state is None else state, read)
        if state is not None or known[1] == IDLE or origin == self._laggard:
            self._settle()

    def hear_all(self, marks: dict[int, Mark]) -> None:
        for origin, (watermark, state, read) in marks.items():
            if (known := self.marks.get(origin)) is not None:
                self.marks[origin] = (max(known[0], watermark), state, read)
        self._settle()

    def _settle(self) -> None:
        least = MAX_TIME
        greatest = self.high
        self.upstream = IDLE
        self.any_idle = False
        self._laggard = None
        for origin, (watermark, state, read) in self.marks.items():
            greatest = max(greatest, watermark)
            if state == IDLE:
                self.any_idle = True
                if read >= self._ends.get(origin, MAX_TIME):
                    continue
            self.upstream = min(self.upstream, BEHIND if state == IDLE else state)
            if self._laggard is None or watermark < least:
                least = watermark
                self._laggard = origin
        self.time = max(self.time, greatest if self.upstream == IDLE else least)

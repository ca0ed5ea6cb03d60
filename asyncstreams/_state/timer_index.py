"""Which keys of a task have something due soonest, on one clock, in bounded memory.

Every key with a row due before the horizon is listed at or before that row's time. The rest are found on disk
when time reaches the horizon. An entry may be early, in which case the key is looked at and listed again.
"""

from collections.abc import Iterable
from heapq import heappop, heappush
from typing import Final

from asyncstreams._api.durations import MAX_TIME, MIN_TIME

PAGE = 10_000  # How many entries are read from disk at once.
_OPEN: Final = (MAX_TIME, b"")


class TimerIndex:
    def __init__(self, *, complete: bool) -> None:
        self.horizon = _OPEN if complete else (MIN_TIME, b"")
        self.earliest = self.horizon[0]  # Nothing is due before this.
        self._heap: list[tuple[int, bytes]] = []
        self._listed: dict[bytes, int] = {}
        self._reading: int | None = None  # The old horizon, while the next page is on its way.

    def note(self, key: bytes, due: int) -> None:
        if due < self._listed.get(key, MAX_TIME) and (due, key) < self.horizon:
            self._listed[key] = due
            heappush(self._heap, (due, key))
            self.earliest = min(self.earliest, due)
            if len(self._heap) > 4 * PAGE:
                self._shrink()

    def peek(self, time: int) -> tuple[int, bytes] | None:
        """The first entry, if it is due by `time`."""
        heap = self._heap
        while heap and self._listed.get(heap[0][1]) != heap[0][0]:
            heappop(heap)
        beyond = self.horizon[0] if self._reading is None else self._reading
        self.earliest = min(heap[0][0], beyond) if heap else beyond
        return heap[0] if heap and heap[0][0] <= time else None

    def pop(self) -> None:
        """Removes the entry that `peek` returned."""
        del self._listed[heappop(self._heap)[1]]

    def soonest(self, time: int, most: int) -> list[bytes]:
        """Some of the keys that are due by `time`, to load them together."""
        return [key for due, key in self._heap[:most] if due <= time]

    def needs_page(self, time: int) -> bool:
        return self._reading is None and self.horizon != _OPEN and self.horizon[0] <= time

    def begin_page(self) -> tuple[int, bytes]:
        """Where the page starts. Until it is here everything is noted, so that no write falls between."""
        start = self.horizon
        self.horizon = _OPEN
        self._reading = start[0]
        return start

    def end_page(self, entries: Iterable[tuple[int, bytes]], following: tuple[int, bytes] | None) -> None:
        self._reading = None
        self.horizon = min(self.horizon, following or _OPEN)
        for due, key in entries:
            self.note(key, due)
        self.peek(MIN_TIME)

    def _shrink(self) -> None:
        live = sorted((due, key) for key, due in self._listed.items())
        if len(live) > 2 * PAGE:
            self.horizon = min(self.horizon, live[2 * PAGE])
        self._heap = live[: 2 * PAGE]
        self._listed = {key: due for due, key in self._heap}

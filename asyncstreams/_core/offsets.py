"""Which offsets of one partition are finished.

Only unfinished offsets are kept, so holes from compaction, markers and aborted batches cost nothing, and
neither does a record that finishes as it is admitted. What an earlier owner finished is carried into every
cut until the task has passed it.
"""

from bisect import bisect_right
from collections.abc import Sequence
from typing import Generic, TypeVar

from asyncstreams._broker.protocol import Incoming
from asyncstreams._formats.progress import Progress

T = TypeVar("T")


class Tracker(Generic[T]):
    def __init__(self, recovered: Progress) -> None:
        self.recovered = recovered
        self.unfinished: dict[int, T] = {}  # Entered in offset order.
        self._ends = [end for _, end in recovered.gaps]

    def first_needed(self, offset: int) -> int:
        """The lowest offset from `offset` on that an earlier owner did not finish."""
        at = bisect_right(self._ends, offset)
        return max(offset, self.recovered.gaps[at][0] if at < len(self._ends) else self.recovered.position)

    def needed(self, records: Sequence[Incoming]) -> Sequence[Incoming]:
        if not records or records[0].offset >= self.recovered.position:
            return records
        return [record for record in records if self.first_needed(record.offset) == record.offset]

    def cut(self, position: int) -> Progress:
        """The progress when everything below `position` has been admitted."""
        gaps: list[tuple[int, int]] = []
        start = end = -1
        for offset in self.unfinished:
            if offset != end:
                if end >= 0:
                    gaps.append((start, end))
                start = offset
            end = offset + 1
        if end >= 0:
            gaps.append((start, end))
        recovered = self.recovered
        if position >= recovered.position:
            return Progress(position, gaps)
        gaps += [(max(start, position), end) for start, end in recovered.gaps if end > position]
        stamps = {offset: stamp for offset, stamp in recovered.stamps.items() if offset >= position}
        return Progress(recovered.position, gaps, stamps)

"""Notices when a join misses only because its records are older than the table's rows."""

import logging
from collections import OrderedDict
from collections.abc import Callable

log = logging.getLogger("asyncstreams")

_KEYS_KEPT = 1000


class Misses:
    """The latest misses in one table, which are compared with the rows that are read after them."""

    def __init__(self, topic: str, wall: Callable[[], int]) -> None:
        self.topic = topic
        self.warned = False
        self.recent: OrderedDict[bytes, tuple[str, int, int]] = OrderedDict()  # The step, event time and wall time.
        self._wall = wall

    def note(self, step: str, key: bytes, timestamp: int) -> None:
        self.recent[key] = (step, timestamp, self._wall())
        if len(self.recent) > _KEYS_KEPT:
            self.recent.popitem(last=False)

    def check_row(self, key: bytes, timestamp: int, written: int) -> None:
        """Warns if the row was in its topic when its key was missed."""
        if (miss := self.recent.pop(key, None)) is not None:
            step, missed_time, missed_at = miss
            if missed_time < timestamp and written < missed_at:
                self.warn(step)

    def warn(self, step: str) -> None:
        self.warned = True
        self.recent.clear()
        log.warning(
            "Step %s finds no match for records that are older than the rows of %s, since a join sees a table as it "
            "was at each record's time. If rows should match older records too, give the table "
            "timestamp=lambda _: 0, or read it with global_table.",
            step,
            self.topic,
        )

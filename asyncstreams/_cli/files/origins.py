"""Which line of which file a record came from, so that messages can say that instead of an offset.

In a topic that only files fill, the offset is the line number, counted on from one file to the next. A record that
the app writes to itself has another offset there, so in such an app every record carries its place in a header.
"""

import logging
import re
from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Sequence

from asyncstreams._broker.protocol import Headers, Outgoing

HEADER = "input.line"

_REMEMBERED = 100_000
_PLACE = re.compile(r"topic ([\w.-]+), partition 0, offset (\d+)(?:, key null)?")


class Origins(logging.Filter):
    """As a filter, it puts the runtime's log lines in terms of files."""

    def __init__(self) -> None:
        super().__init__()
        self._files: defaultdict[str, list[tuple[int, str]]] = defaultdict(list)
        self._places: defaultdict[str, deque[bytes | None]] = defaultdict(lambda: deque(maxlen=_REMEMBERED))
        self._starts: dict[str, int] = {}  # The first offset that is no line number.
        self._ends: dict[str, int] = {}

    def begin_file(self, topic: str, base: int, name: str) -> None:
        """Line 1 of the file gets the offset after `base`."""
        self._files[topic].append((base, name))

    def remember(self, topic: str, records: Sequence[Outgoing], end: int) -> None:
        self._places[topic].extend(_carried(record[3]) for record in records)
        self._starts.setdefault(topic, end - len(records))
        self._ends[topic] = end

    def is_written(self, topic: str) -> bool:
        return topic in self._starts

    def find(self, topic: str, offset: int, headers: Headers = ()) -> str | None:
        if offset >= self._starts.get(topic, offset + 1):
            places, back = self._places[topic], self._ends[topic] - offset
            place = _carried(headers) or (places[-back] if 0 < back <= len(places) else None)
            return place.decode(errors="replace") if place else None
        if not (files := self._files.get(topic)):
            return None
        base, name = files[bisect_left(files, offset, key=lambda file: file[0]) - 1]
        return f"{name}, line {offset - base}"

    def rewrite(self, message: str) -> str:
        return _PLACE.sub(lambda found: self.find(found[1], int(found[2])) or found[0], message, count=1)

    def filter(self, record: logging.LogRecord) -> bool:
        message = record.getMessage()
        advice = "Give them keys with --key" if self._files else "Give them keys"
        record.msg, record.args = self.rewrite(message).replace("Give them keys", advice), ()
        # Workers, topics and partitions mean nothing here, and every dead letter is shown when it is written.
        return not (message.startswith(("Starting ", "Created ", "Assigned ")) or "It was dead-lettered" in message)


def header_for(name: str, number: int) -> Headers:
    return ((HEADER, f"{name}, line {number}".encode(errors="replace")),)


def _carried(headers: Headers) -> bytes | None:
    return next((value for name, value in headers if name == HEADER), None)

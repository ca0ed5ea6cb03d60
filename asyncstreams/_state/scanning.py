"""Reads a file in pages, in the order of its keys.

Commits share the disk thread with a scan, so a page is bounded by the rows that it passes, whichever store they are
of. Nothing stays open between pages: the next one starts from a key, which means the same in any copy of the file.
"""

from typing import NamedTuple

from asyncstreams._formats.rows import Row
from asyncstreams._state.sqlite import SqliteStore
from asyncstreams._state.statements import Place

PAGE_ROWS = 1000
PAGE_BYTES = 1 << 20

_IN_PAGE = "(key, slot) >= (?, ?) AND (key, slot) <= (?, ?) AND slot >= ? AND slot < ?"


class Page(NamedTuple):
    rows: list[tuple[bytes, bytes, Row]]
    resume: Place | None


def read_page(disk: SqliteStore, prefix: bytes, start: Place, end: bytes | None, whole_keys: bool) -> Page:
    """Rows from `start` on whose slots begin with `prefix`, and whose keys are below `end`."""
    slots = (prefix, prefix[:-1] + b"\1")
    count = PAGE_ROWS
    while True:
        passed, last = disk.pass_rows(start, end, count)
        if last is None:
            return Page([], None)
        size = disk.size_where(_IN_PAGE, *start, *last, *slots)
        if size <= PAGE_BYTES or passed == 1:
            break
        count = max(1, min(passed // 2, passed * PAGE_BYTES // size))
    key, slot = last
    if whole_keys:
        rows = disk.rows_where(_IN_PAGE, *start, key, b"", *slots)
        rows = [row for row in rows if row[0] != key] + disk.load_under([key], prefix)
        resume = (key + b"\0", b"")
    else:
        rows = disk.rows_where(_IN_PAGE, *start, *last, *slots)
        resume = (key, slot + b"\0")
    return Page(sorted(rows), resume if passed == count else None)

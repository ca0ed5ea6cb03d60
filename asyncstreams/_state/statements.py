"""Statements that carry many rows into SQLite at once.

Listing each row's five values makes SQLite compile five variables a row, which costs as much as storing it. But the
rows of a commit mostly differ only in key and value. So rows of one shape go as one array, which SQLite cuts apart.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, TypeAlias

import apsw

from asyncstreams._formats.rows import Row

Place: TypeAlias = tuple[bytes, bytes]  # Key and slot.
Statement: TypeAlias = tuple[str, list[Any]]
_Shape: TypeAlias = tuple[int, bytes, int, int]  # The key's length, slot, clock and due time.

AT_PLACES = "(key, slot) IN (SELECT column1, column2 FROM (VALUES {}))"
# In the order of their keys, rows visit each page once. The cache holds few pages.
_UPSERT = """INSERT INTO rows SELECT * FROM ({}) WHERE true ORDER BY 1
    ON CONFLICT DO UPDATE SET value = excluded.value, clock = excluded.clock, due = excluded.due"""
# Any part of an empty blob is NULL.
_CUT_APART = "SELECT ifnull(substr(value, 1, ?), x''), ?, ifnull(substr(value, ?), x''), ?, ? FROM carray(?)"
_MOST_SHAPES = 128


def writing(changes: Mapping[Place, Row | None], variables: int) -> Iterator[Statement]:
    """Statements that apply the changes, with at most so many variables each."""
    shapes: defaultdict[_Shape, list[bytes]] = defaultdict(list)
    deleted = []
    for (key, slot), row in changes.items():
        if row is None:
            deleted.append((key, slot))
            continue
        value, clock, due = row
        shapes[len(key), slot, clock, due].append(key + value)
        if len(shapes) > _MOST_SHAPES:
            yield from _writing_each(changes, variables)
            return
    yield from listing(f"DELETE FROM rows WHERE {AT_PLACES}", deleted, variables)
    parts = [
        (size, slot, size + 1, clock, due, apsw.carray(tuple(joined)))
        for (size, slot, clock, due), joined in shapes.items()
    ]
    for chunk in _chunks(parts, variables):
        yield _UPSERT.format(" UNION ALL ".join([_CUT_APART] * len(chunk))), list(chain.from_iterable(chunk))


def listing(template: str, rows: Sequence[tuple[Any, ...]], variables: int) -> Iterator[Statement]:
    """The template with the rows listed in it, as often as it takes."""
    for chunk in _chunks(rows, variables):
        marks = f"({','.join('?' * len(chunk[0]))})"
        yield template.format(",".join([marks] * len(chunk))), list(chain.from_iterable(chunk))


def _writing_each(changes: Mapping[Place, Row | None], variables: int) -> Iterator[Statement]:
    """For rows that have little in common, such as timers and the records of a join."""
    deleted = [place for place, row in changes.items() if row is None]
    written = [place + row for place, row in changes.items() if row is not None]
    yield from listing(f"DELETE FROM rows WHERE {AT_PLACES}", deleted, variables)
    yield from listing(_UPSERT.format("VALUES {}"), written, variables)


def _chunks(rows: Sequence[tuple[Any, ...]], variables: int) -> Iterator[Sequence[tuple[Any, ...]]]:
    most = variables // len(rows[0]) if rows else 1
    return (rows[start : start + most] for start in range(0, len(rows), most))

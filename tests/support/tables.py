"""The promises of tables, as checkers. A table is a mapping from keys to values, and None is no row."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tests.support.checkers import Checker


@dataclass
class EqualToSql(Checker):
    """When its inputs have stopped, a table has the rows that the same query gives in SQL."""

    what: str
    queried: Mapping
    found: Mapping

    def faults(self, history):
        for key in {**self.queried, **self.found}:
            queried, found = self.queried.get(key), self.found.get(key)
            if queried != found:
                yield f"{self.what} has {found} for key {key!r}, and SQL gives {queried}"


@dataclass
class DeletedOnce(Checker):
    """A table's changes give None only for a row that they have given before, and not deleted since."""

    what: str
    changes: Sequence[tuple[Hashable, Any]]

    def faults(self, history):
        rows = {}
        for key, value in self.changes:
            if value is None and rows.get(key) is None:
                yield f"{self.what} deletes key {key!r}, which has no row"
            rows[key] = value


@dataclass
class WholeScan(Checker):
    """A scan gives each row that was there throughout exactly once, whatever moved meanwhile."""

    what: str
    rows: Mapping
    scanned: Sequence[tuple[Hashable, Any]]

    def faults(self, history):
        found = {}
        for key, value in self.scanned:
            if key in found:
                yield f"the scan of {self.what} gives key {key!r} twice"
            found[key] = value
        for key in {**self.rows, **found}:
            if found.get(key) != self.rows.get(key) or found.get(key, key) is None:
                yield f"the scan of {self.what} gives {found.get(key)} for key {key!r}, which has {self.rows.get(key)}"


@dataclass
class TrueToReference(Checker):
    """A join by foreign key takes a row's values in their order, each with a value of the row that it refers to."""

    what: str
    pairs: Sequence[tuple[Hashable, Any]]
    left: Sequence[tuple[Hashable, Any]]
    right: Sequence[tuple[Hashable, Any]]
    reference: Callable[[Any], Hashable]

    def faults(self, history):
        to_come = {}
        for key, value in self.left:
            to_come.setdefault(key, []).append(value)
        for key, (left, right) in ((key, pair) for key, pair in self.pairs if pair is not None):
            if left not in to_come.get(key, []):
                yield f"{self.what} gives {left} for key {key!r}, which the row did not have, or had left behind"
                continue
            del to_come[key][: to_come[key].index(left)]
            if right is not None and (self.reference(left), right) not in self.right:
                yield f"{self.what} pairs {left} with {right}, which row {self.reference(left)!r} never was"

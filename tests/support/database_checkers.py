"""The promises of `asyncstreams.postgres`, as checkers. What they judge is read from the database."""

from collections import Counter

from tests.support.checkers import Checker, _require


class AppliedOnce(Checker):
    """`once` has applied each good input exactly once, and no other. `applied` has an id for each effect."""

    def __init__(self, applied):
        self._applied = Counter(applied)

    def faults(self, history):
        _require(inputs=history.inputs)
        expected = Counter(record.id for record in history.good)
        for id in expected | self._applied:
            if self._applied[id] != expected[id]:
                yield f"{id} was applied {self._applied[id]} times"


class NewestRows(Checker):
    """`upsert` has left each key's last input. `rows` maps keys to ids, and `tombstones` are ids."""

    def __init__(self, rows, tombstones=()):
        self._rows, self._tombstones = rows, set(tombstones)

    def faults(self, history):
        _require(inputs=history.inputs)
        last = {record.key: record.id for record in history.good}
        expected = {key: id for key, id in last.items() if id not in self._tombstones}
        for key in {**expected, **self._rows}:
            if self._rows.get(key) != expected.get(key):
                yield f"the row of {key} is from {self._rows.get(key)}, and should be from {expected.get(key)}"

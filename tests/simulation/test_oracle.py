"""A few seeds of tables against SQLite, and planted bugs that the comparison catches."""

import logging
from collections import defaultdict
from itertools import count, islice

import pytest

from asyncstreams._operators import dependants, derived, foreign, regroup
from asyncstreams._operators.history import History
from asyncstreams._operators.table_rows import Change, TableStep
from asyncstreams._state.pages import ColdPages
from asyncstreams._state.sqlite import SqliteStore
from asyncstreams._task.restore import Restore
from tests.simulation import relations
from tests.simulation.oracle import TableScenario, TableWorld, query
from tests.simulation.world import Failed, simulate


@pytest.fixture(autouse=True)
def _no_log():
    logging.disable()
    yield
    logging.disable(logging.NOTSET)


@pytest.mark.parametrize("seeds", [range(16), pytest.param(range(16, 300), marks=pytest.mark.slow)], ids=str)
def test_every_table_ends_as_its_query_in_sql(seeds):
    with_rows, faults = set(), set()
    for seed in seeds:
        world = simulate(seed, TableWorld)
        rows = query(world.scenario)
        with_rows |= {type(relation) for relation in world.scenario.relations if rows[relation.name]}
        faults |= set(world.counts)
    assert with_rows == set(relations.KINDS)
    assert {"crash", "stop", "rebalance"} <= faults


def _delete_regardless(self, job, item, state, data, value, put=TableStep.put):
    following = put(self, job, item, state, data, value)
    if following is None and data is None:
        item.value = None
        return self.next
    return following


def _keep_failing_rows(self, job, item, state, update=derived.FilterRows.update):
    fails = item.value.new is not None and not self._passes(item.value.new)
    return None if fails else update(self, job, item, state)


def _new_value_as_old(self, job, item, state, update=regroup.GroupBy.update):
    item.value = Change(item.value.new or item.value.old, item.value.new)
    return update(self, job, item, state)


def _never_empty(data, unpack=regroup.unpack_group):
    members, checksum, total = unpack(data)
    return members + 1, checksum, total


def _expire_in_silence(self, job, item, state, slot, row, expire=TableStep.expire):
    return None if slot == self.prefix else expire(self, job, item, state, slot, row)


def _always_the_latest(self, *arguments, add=History.add):
    add(self, *arguments)
    return True


def _overlook_deletions(self, job, item, state, update=derived.JoinRows.update):
    return None if item.value.new is None else update(self, job, item, state)


def _any_ticket(data, unpack=foreign.unpack_side):
    is_left, ticket, value, timestamp = unpack(data)
    return is_left, ticket and b"any", value, timestamp


def _first_page_only(self, job, item, state, sweep, go_on=dependants.Dependants._go_on):
    sweep.page.end = None
    go_on(self, job, item, state, sweep)


async def _do_nothing(*_):
    pass


def _pass_one_row_fewer(self, start, end, most, pass_rows=SqliteStore.pass_rows):
    count, _ = pass_rows(self, start, end, most)
    return pass_rows(self, start, end, max(1, count - 1))


# What is replaced, with what, the checker that must notice, and the relation in which it could show.
BUGS = {
    "ending a page a row early": (SqliteStore, "pass_rows", _pass_one_row_fewer, "WholeScan", "Filter"),
    "deleting a row that never was": (TableStep, "put", _delete_regardless, "DeletedOnce", "Filter"),
    "keeping a row that stops passing": (derived.FilterRows, "update", _keep_failing_rows, "EqualToSql", "Filter"),
    "subtracting the new value": (regroup.GroupBy, "update", _new_value_as_old, "EqualToSql", "Regroup"),
    "keeping an emptied group": (regroup, "unpack_group", _never_empty, "EqualToSql", "Regroup"),
    "expiring in silence": (TableStep, "expire", _expire_in_silence, "EqualToSql", "Expiring"),
    "letting an older update win": (History, "add", _always_the_latest, "EqualToSql", "TopicWithHistory"),
    "keeping a pair whose side is deleted": (derived.JoinRows, "update", _overlook_deletions, "EqualToSql", "Join"),
    "taking a stale answer": (foreign, "unpack_side", _any_ticket, "TrueToReference", "ForeignJoin"),
    "answering one page": (dependants.Dependants, "_go_on", _first_page_only, "EqualToSql", "ForeignJoin"),
    "overlooking unsaved dependants": (
        ColdPages,
        "_unsaved",
        lambda *_: defaultdict(dict),
        "EqualToSql",
        "ForeignJoin",
    ),
    "taking a task over without its changelogs": (Restore, "_catch_up", _do_nothing, "EqualToSql", "Regroup"),
}


def _could_show(scenario, kind):
    """A standby that differs would give the fault away before the tables are compared."""
    return scenario.has(kind) and not scenario.settings["standby_replicas"]


@pytest.mark.plain
@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_is_caught(bug, monkeypatch):
    owner, name, replacement, checker, kind = BUGS[bug]
    monkeypatch.setattr(owner, name, replacement)
    with pytest.raises(Failed, match=rf"(?s)^Broken: .*{checker}: .*python -m tests.simulation --tables --seed \d+$"):
        for seed in islice((seed for seed in count() if _could_show(TableScenario(seed), kind)), 50):
            simulate(seed, TableWorld)

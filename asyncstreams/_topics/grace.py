"""Lets a deploy change `grace`.

Grace is part of each row's due time, in its own step and in all that wait for that step's results. The manifest
keeps the grace that a step first had, and changelogs go on giving due times by that one. A worker with another
grace adds a *shift* to each due time that it restores, and takes it off each that it logs. So nothing is rewritten,
workers with different graces can take turns at a task, and a rollback finds the rows as it would have written them.
"""

from collections.abc import Mapping

from asyncstreams._formats import names
from asyncstreams._formats.manifest import Entry
from asyncstreams._plan import Node, Stage, lags

_GRACE = " grace="


def without_grace(shape: str) -> str:
    return shape.partition(_GRACE)[0]


def shifts(stage: Stage, group: str, entries: Mapping[str, Entry]) -> dict[str, int]:
    """How much later the rows of each changelog fall due than they would with the graces in the manifest."""
    added: dict[Node, int] = {}
    for node in stage.nodes:
        for stored in node.stores:
            if _GRACE in stored.shape:
                added[node] = _grace(stored.shape) - _grace(entries[names.changelog(group, stored.name)].shape)
        if node.timed and node.beside:  # The right side of a join.
            added[node] = added[node.beside]
    first_lags = lags(stage.nodes, added)
    return {
        names.changelog(group, stored.name): added.get(node, 0) + node.lag - first_lags[node]
        for node in stage.nodes
        for stored in node.stores
        if node in added or stored.shape == "timers"
    }


def _grace(shape: str) -> int:
    return int(shape.partition(_GRACE)[2])

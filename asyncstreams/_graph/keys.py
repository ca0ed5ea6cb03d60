"""Checks that the streams which meet in a join or a store write their keys alike, since they meet by bytes."""

import logging
from itertools import combinations
from typing import Any

from asyncstreams._api.errors import UsageError
from asyncstreams._codecs.key_formats import Agreement, agreement, describe_key
from asyncstreams._plan import Node, Stage

log = logging.getLogger("asyncstreams")


def check_keys(stage: Stage) -> None:
    """Refuses a join that can never match. Other mixtures may work today, and get a warning."""
    arriving = _key_types(stage)
    by_store: dict[str, list[Any]] = {}
    for node in stage.nodes:
        for stored in node.stores:
            by_store.setdefault(stored.name, []).extend(arriving[node])
        if node.beside:
            _compare(f"join {node.name.removesuffix('-right')}", [node.beside.key_type, node.key_type], refuse=True)
    for name, types in by_store.items():
        _compare(name, types, refuse=False)


def _key_types(stage: Stage) -> dict[Node, list[Any]]:
    """The key types of the inputs that lead to each node."""
    arriving = {node: [node.input.key] if node.input else [] for node in stage.nodes}
    for node in stage.nodes:
        # A join has been checked, and its results have the key type of its left side.
        is_right_side = node.beside is not None and node.timed
        for child in () if is_right_side else node.children:
            arriving[child] += [each for each in arriving[node] if each not in arriving[child]]
    return arriving


def _compare(place: str, types: list[Any], *, refuse: bool) -> None:
    for one, other in combinations(types, 2):
        found = agreement(one, other)
        if found is not Agreement.ALWAYS:
            meeting = f"Keys of type {describe_key(one)} and {describe_key(other)} meet in {place}"
            advice = "Give both sides the same key=, and put a key_by on one side if its topic's keys really differ."
            if refuse and found is Agreement.NEVER:
                raise UsageError(f"{meeting}, and can never match, because their bytes differ. {advice}")
            log.warning("%s, and match only where their bytes are the same. %s", meeting, advice)
            return

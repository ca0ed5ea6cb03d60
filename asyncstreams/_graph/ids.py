"""Finds where a topology's ids could collide or shift, and mends that or warns of it.

Deployed apps have stored their ids, so one that is unique must stay as it is. Where that rules a cure out, the user
is told what to change.
"""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import product
from typing import NamedTuple, TypeAlias

from asyncstreams._graph.walks import reached
from asyncstreams._operators.merge import Arm, Merge
from asyncstreams._operators.windows import LATE
from asyncstreams._plan import Node

log = logging.getLogger("asyncstreams")

Output: TypeAlias = tuple[Node, int]  # A node and one of its ports.

_NAMED_IN_IDS = ("flat_map", "process", "join", "global_join", "to_table", "table.map", "table.filter", "group_by")
_FOLDS = ("count", "reduce", "aggregate")


class _Way(NamedTuple):
    """How an id gets from an output to an arm of a merge, unchanged."""

    start: Output
    through: Node  # The first node on the way.
    repartitioned: bool
    certain: bool  # Whether nothing on the way can hold an item back.


def warn_of_shifting_ids(default_names: Mapping[Node, str]) -> None:
    """A default name that repeats gets a suffix by the order of the steps, and some names are part of ids."""
    uses = Counter(default_names.values())
    for node, default in default_names.items():
        named_in_ids = node.kind in _NAMED_IN_IDS and not (node.beside and node.timed)  # Not a join's right side.
        if named_in_ids and (uses[default] > 1 or node.name != default) and _ids_are_read_after(node):
            log.warning(
                "Step %s has no name of its own, and its place among the steps called %s is part of the ids after it. "
                "Adding or moving a step can change those ids. To keep them, give it name=%r, or the name that it had "
                "in the last deploy.",
                node.name,
                default,
                node.name,
            )


def separate_branches(nodes: list[Node], merges: Mapping[Node, list[Output]]) -> list[Node]:
    """Puts arms before each of the merges that one id can reach twice, and returns them."""
    parents: dict[Node, list[Output]] = {node: [] for node in nodes}
    for node in nodes:
        for number, port in enumerate(node.ports):
            for child in port:
                parents[child].append((node, number))
    ways = {merge: [_ways_to(merge, output, parents) for output in outputs] for merge, outputs in merges.items()}
    twins = {merge: _twins(merge, merges[merge], ways[merge]) for merge in merges}
    meeting = [merge for merge in merges if any(twins[merge])]
    arms = []
    for merge in meeting:
        # Tags differ from merge to merge by this count. A merge's name would shift when another is added.
        depth = len({way.start[0] for arm in ways[merge] for way in arm}.intersection(meeting))
        merge.build = Merge
        for number, output in enumerate(merges[merge]):
            always = _always_has_twins(merge, twins[merge][number])
            build = partial(Arm, number=number, tag=b"/merge %d:%d" % (depth, number), always=always)
            arms.append(arm := Node("merge", f"{merge.name}:{number}", build, [[merge]]))
            port = output[0].ports[output[1]]
            port[port.index(merge)] = arm
    return arms


def _ways_to(merge: Node, output: Output, parents: Mapping[Node, list[Output]]) -> set[_Way]:
    found: set[_Way] = set()
    waiting = [_Way(output, merge, repartitioned=False, certain=True)]
    while waiting:
        way = waiting.pop()
        node, port = way.start
        windowed = node.kind in _FOLDS and node.timed
        if way not in found and node.kind not in _NAMED_IN_IDS and (not windowed or port == LATE):
            repartitioned = way.repartitioned or node.kind == "key_by"
            certain = way.certain and not windowed and node.kind not in ("filter", "branch", "distinct")
            waiting += [_Way(parent, node, repartitioned, certain) for parent in parents[node]]
        found.add(way)
    return found


def _twins(merge: Node, outputs: list[Output], ways: list[set[_Way]]) -> list[list[tuple[_Way, _Way]]]:
    """For each arm, the pairs of ways by which one id gets both to an earlier arm and to this one."""
    twins = []
    for number, own in enumerate(ways):
        pairs = [pair for earlier in ways[:number] for pair in _parting(earlier, own)]
        if outputs[number] in outputs[:number]:  # A stream that is merged with itself.
            direct = _Way(outputs[number], merge, repartitioned=False, certain=True)
            pairs.append((direct, direct))
        twins.append(pairs)
    return twins


def _parting(first: set[_Way], second: set[_Way]) -> Iterator[tuple[_Way, _Way]]:
    for start in {way.start for way in first} & {way.start for way in second}:
        ones = [way for way in first if way.start == start]
        others = [way for way in second if way.start == start]
        # With the same branches on both sides, those have met at an earlier merge, which has told them apart.
        if {way.through for way in ones} != {way.through for way in others}:
            yield from ((one, other) for one, other in product(ones, others) if one.through is not other.through)


def _always_has_twins(merge: Node, pairs: list[tuple[_Way, _Way]]) -> bool:
    """Whether each of an arm's items has a twin in another job. If only some may, the others' ids are right."""
    apart = [(one, other) for one, other in pairs if one.repartitioned or other.repartitioned]
    always = any(one.certain for one, _ in apart)
    if apart and not always and _ids_are_read_after(merge):
        log.warning(
            "Branches of one stream meet at step %s behind a key_by, so a record that takes both has the same id "
            "twice. If none takes both, split the stream with branch(). Otherwise, give one branch ids of its own "
            "with .flat_map(lambda value: [value], name=...).",
            merge.name,
        )
    return always


def _ids_are_read_after(node: Node) -> bool:
    return any(each.reads_ids for each in reached(node.children, lambda parent: parent.children))

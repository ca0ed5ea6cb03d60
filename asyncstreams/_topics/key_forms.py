"""Decides which stages get their keys from `key_by` in canonical form.

That form moves some keys, such as Decimal("2.50"). So a stage has it only if it was first deployed with it, and if
all its keys come from a `key_by`: another producer's keys would not follow. A stage then keeps its choice for good.
"""

from collections.abc import Mapping

from asyncstreams._formats import names
from asyncstreams._formats.manifest import Entry
from asyncstreams._plan import Plan, Stage


def canonical_topics(plan: Plan, group: str, stored: Mapping[str, Entry]) -> set[str]:
    """The repartition topics and changelogs of those stages."""
    found: set[str] = set()
    for stage in plan.stages:
        if _is_canonical(stage, plan, group, stored):
            found.update(_topics_of(stage, group))
    return found


def _is_canonical(stage: Stage, plan: Plan, group: str, stored: Mapping[str, Entry]) -> bool:
    if deployed := [stored[topic] for topic in _topics_of(stage, group) if topic in stored]:
        return all(entry.has_canonical_keys for entry in deployed)
    entries = [entry for _, entry in stage.entries]
    origins = [other for other in plan.stages if any(entry.keys_of in other.stores for entry in entries)]
    is_rekeyed = all(entry.kind == "repartition" for entry in entries)
    return is_rekeyed and all(_is_canonical(origin, plan, group, stored) for origin in origins)


def _topics_of(stage: Stage, group: str) -> list[str]:
    return [*stage.topics, *(names.changelog(group, name) for name in stage.stores)]

"""Decides which stages get their keys from `key_by` in canonical form.

That form moves some keys, such as Decimal("2.50"). So a stage has it only if it was first deployed with it, and if
all its keys come from a `key_by`: another producer's keys would not follow. A stage then keeps its choice for good.
"""

from collections.abc import Mapping

from asyncstreams._formats import names
from asyncstreams._formats.manifest import Entry
from asyncstreams._plan import Plan


def canonical_topics(plan: Plan, group: str, stored: Mapping[str, Entry]) -> set[str]:
    """The repartition topics and changelogs of those stages."""
    found: set[str] = set()
    for stage in plan.stages:
        topics = [*stage.topics, *(names.changelog(group, name) for name in stage.stores)]
        if deployed := [stored[topic] for topic in topics if topic in stored]:
            canonical = all(entry.has_canonical_keys for entry in deployed)
        else:
            canonical = all(entry.kind == "repartition" for _, entry in stage.entries)
        if canonical:
            found.update(topics)
    return found

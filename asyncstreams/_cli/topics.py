"""The topics of a plan, each with what it is for."""

from asyncstreams._config.settings import Settings
from asyncstreams._formats import names
from asyncstreams._plan import Plan
from asyncstreams._topics.layout import CHECKPOINTS, PARKED, Layout

_CHANGELOG_ROLES = {PARKED: "parked records", CHECKPOINTS: "checkpoints"}


def outside_topics(plan: Plan, settings: Settings) -> dict[str, str]:
    """Those that belong to the user."""
    read = {
        topic: entry.kind.replace("_", " ")
        for entry in plan.outside_inputs
        for topic in (*entry.topics, *(f"/{pattern.pattern}/" for pattern in entry.patterns))
    }
    written = dict.fromkeys(plan.sinks, "sink") | (
        {settings.dead_letter: "dead letters"} if settings.dead_letter else {}
    )
    return {topic: f"{role}, must exist" for topic, role in read.items()} | {
        topic: role for topic, role in written.items() if topic not in read
    }


def internal_topics(layout: Layout, settings: Settings) -> dict[str, str]:
    """Those that the app keeps for itself."""
    group, stages = settings.group, layout.plan.stages
    topics: dict[str, str] = {}
    for stage in stages:
        topics |= dict.fromkeys(stage.feeds, "repartition")
        for unit in layout.units_of(stage):
            for name, topic in layout.changelogs(stage, unit[0]).items():
                topics[topic] = f"{_CHANGELOG_ROLES.get(name, 'state')}, compacted"
    if topics:
        topics[names.manifest(group)] = "what the app stores, compacted"
    if any(stage.transactional for stage in stages):
        topics[names.progress(group)] = "progress that outgrows a commit, compacted"
    topics[names.controls(group)] = "controls, compacted"
    if layout.plan.reads_ids:
        topics[names.source_ids(group)] = "which topics the sources are, compacted"
    if settings.http or names.reports(group) in layout.counts:
        topics[names.reports(group)] = "the workers' reports, kept for an hour"
    topics |= {topic: "replayed dead letters" for topic, feed in layout.feeds.items() if feed.replays}
    if settings.dead_letter:
        topics |= {names.replay(group, topic): "replayed dead letters" for topic in layout.inputs}
        topics[names.replayed(group)] = "which letters were replayed, compacted"
    return topics

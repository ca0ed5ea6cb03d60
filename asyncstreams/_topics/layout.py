"""A plan laid over the topics that exist: which partitions make up each task."""

import zlib
from collections.abc import Mapping
from typing import NamedTuple

from asyncstreams._api.errors import BrokerError
from asyncstreams._broker.protocol import Partition
from asyncstreams._config.settings import Settings, nearest
from asyncstreams._formats import names
from asyncstreams._plan import Input, Node, Plan, Stage

PARKED = ".parked"  # The name that parked records are stored under. No user's store can have it.
CHECKPOINTS = ".checkpoints"


class Feed(NamedTuple):
    """One topic that a stage reads."""

    stage: Stage
    node: Node
    input: Input
    topic: str
    replays: bool = False  # Whether this stands for the private topic through which `topic`'s dead letters return.

    @property
    def is_internal(self) -> bool:
        return self.replays or self.input.kind == "repartition"


class Layout:
    """A *unit* is a list of topics that go into the same tasks: a task reads one partition number of each of them.

    A task is known by its partition of the unit's first topic.
    """

    def __init__(self, plan: Plan, settings: Settings, counts: Mapping[str, int]) -> None:
        self.plan = plan
        self.group = settings.group
        self.counts = dict(counts)
        self.feeds: dict[str, Feed] = {}
        self.units: list[list[list[str]]] = []
        self._settings = settings
        taken = {topic for stage in plan.stages for topic in stage.topics}
        taken |= {topic for node in plan.global_tables if node.input for topic in node.input.topics}
        taken |= {*plan.sinks, settings.dead_letter or ""}
        for stage in plan.stages:
            topics = []
            for node, entry in stage.entries:
                free = sorted(counts.keys() - taken) if entry.patterns else []
                matched = [topic for topic in free if self._matches(entry, topic)]
                taken.update(matched)
                topics += entry.topics + matched
                self.feeds |= {topic: Feed(stage, node, entry, topic) for topic in entry.topics + matched}
            units = [sorted(topics)] if stage.joint else [[topic] for topic in sorted(topics)]
            self.units.append([unit + self._replay_topics(unit) for unit in units])

    @property
    def inputs(self) -> list[str]:
        return [topic for topic, feed in self.feeds.items() if not feed.replays]

    @property
    def has_patterns(self) -> bool:
        return any(entry.patterns for stage in self.plan.stages for _, entry in stage.entries)

    @property
    def sources(self) -> list[str]:
        """The topics that must exist before the app starts."""
        tables = [topic for node in self.plan.global_tables if node.input for topic in node.input.topics]
        return [topic for topic in self.inputs if self.feeds[topic].input.kind != "repartition"] + tables

    @property
    def named(self) -> set[str]:
        """Every topic that the plan gives the name of, whether or not it exists."""
        group, dead_letter = self.group, self._settings.dead_letter
        named = {*self.inputs, *self.sources, *self.plan.sinks, names.manifest(group), names.progress(group)}
        named.add(names.reports(group))
        named |= {names.replay(group, topic) for topic in self.inputs}
        for stage, units in zip(self.plan.stages, self.units, strict=True):
            named |= {topic for unit in units for topic in self.changelogs(stage, unit[0]).values()}
        return named | {dead_letter} if dead_letter else named

    @property
    def fingerprint(self) -> str:
        """What two workers must agree on to share tasks."""
        stages = [
            (
                stage.joint,
                stage.transactional,
                stage.parks,
                stage.topics,
                [pattern.pattern for _, entry in stage.entries for pattern in entry.patterns],
            )
            for stage in self.plan.stages
        ]
        return f"{self._settings.guarantee} {zlib.crc32(repr(stages).encode()):08x}"

    def units_of(self, stage: Stage) -> list[list[str]]:
        return self.units[self.plan.stages.index(stage)]

    def unit_with(self, topic: str) -> list[str]:
        return next(unit for unit in self.units_of(self.feeds[topic].stage) if topic in unit)

    def inputs_of(self, unit: list[str]) -> list[str]:
        """Its topics, without those through which dead letters return."""
        return [topic for topic in unit if not self.feeds[topic].replays]

    def partitions(self, topics: list[str]) -> list[Partition]:
        return [Partition(topic, number) for topic in topics for number in range(self.counts.get(topic, 0))]

    def changelogs(self, stage: Stage, first_topic: str) -> dict[str, str]:
        """The changelog topic of each thing that a task of the stage stores."""
        changelogs = {name: names.changelog(self.group, name) for name in stage.stores}
        if stage.parks:
            changelogs[PARKED] = names.parked(self.group, first_topic)
        if stage.checkpoints:
            changelogs[CHECKPOINTS] = names.checkpoints(self.group, first_topic)
        return changelogs

    def written_by(self, stage: Stage, task: Partition) -> list[Partition]:
        """Where the task's transactions can write, but for the topics that a handler chooses."""
        shared = {node.topic for node in stage.nodes if node.kind == "sink"} | stage.feeds.keys()
        shared |= {self._settings.dead_letter, names.progress(self.group)}
        own = [Partition(topic, task.number) for topic in self.changelogs(stage, task.topic).values()]
        return own + self.partitions(sorted(filter(None, shared)))

    def check_sources(self) -> None:
        for topic in self.sources:
            if topic not in self.counts:
                raise BrokerError(
                    f"The source topic {topic!r} does not exist on {self._settings.brokers}, or this client may not "
                    f"see it. `asyncstreams create` makes missing sources.{nearest(topic, self.counts)}"
                )

    def check_partitions(self, counts: Mapping[str, int]) -> None:
        """Raises unless each task's inputs and changelogs have the same number of partitions."""
        for stage, units in zip(self.plan.stages, self.units, strict=True):
            for unit in units:
                inputs = {topic: counts[topic] for topic in self.inputs_of(unit) if topic in counts}
                _require_equal(inputs, [topic for topic in inputs if self.feeds[topic].input.kind == "repartition"])
                changelogs = self.changelogs(stage, unit[0])
                changelogs.pop(CHECKPOINTS, None)  # They go by offset and not by key, so their topic can grow.
                for changelog in changelogs.values():
                    for topic, count in inputs.items():
                        if (kept := counts.get(changelog, count)) != count:
                            raise BrokerError(
                                f"{topic} has {count} partitions, but the state in {changelog} is kept in {kept}, so "
                                f"keys would be parted from their state. Use a topic with {kept} partitions, or start "
                                "the app over with `asyncstreams reset`."
                            )

    def _matches(self, entry: Input, topic: str) -> bool:
        return any(pattern.fullmatch(topic) for pattern in entry.patterns) and not names.is_internal(self.group, topic)

    def _replay_topics(self, unit: list[str]) -> list[str]:
        found = {names.replay(self.group, topic): topic for topic in unit}
        found = {replay: topic for replay, topic in found.items() if replay in self.counts}
        self.feeds |= {replay: self.feeds[topic]._replace(replays=True) for replay, topic in found.items()}
        return list(found)


def _require_equal(counts: Mapping[str, int], repartitions: list[str]) -> None:
    if len(set(counts.values())) > 1:
        sizes = " and ".join(f"{topic} has {count}" for topic, count in counts.items())
        fix = "Put key_by on the stream to repartition it, or read the table with global_table."
        if repartitions and len({count for topic, count in counts.items() if topic not in repartitions}) <= 1:
            fix = "A key_by's topic keeps the size that it was made with. Give that step a new name for a new one."
        raise BrokerError(
            f"Topics that are joined or share state must be co-partitioned, but {sizes} partitions. {fix}"
        )

"""The topics that an app needs: found, checked against what it stored before, and created."""

import logging
from collections.abc import Mapping
from random import Random

from asyncstreams._api.errors import AsyncStreamsError, BrokerError, UsageError
from asyncstreams._broker.brief import write_once
from asyncstreams._broker.protocol import Broker, Partition, Refused, TopicSpec
from asyncstreams._config.settings import Settings, topic_name
from asyncstreams._formats import manifest, names
from asyncstreams._formats.manifest import Entry
from asyncstreams._plan import Plan
from asyncstreams._topics import deploy_checks, grace
from asyncstreams._topics.key_forms import canonical_topics
from asyncstreams._topics.layout import PARKED, Layout

log = logging.getLogger("asyncstreams")

COMPACTED = {"cleanup.policy": "compact"}
# Backfills carry old timestamps, so records here are removed after they are committed and never by age.
KEPT = {"cleanup.policy": "delete", "retention.ms": "-1", "retention.bytes": "-1"}
# A repartitioned record's timestamp is its event time, which a cluster's default of LogAppendTime would overwrite.
_REPARTITIONED = KEPT | {"message.timestamp.type": "CreateTime"}
_HEADROOM = 16_384  # For the headers that a dead letter or a parked record adds.
_MAX_SIZE = "max.message.bytes"


class InternalTopics:
    layout: Layout

    def __init__(self, broker: Broker, plan: Plan, settings: Settings, random: Random) -> None:
        self.configs: dict[str, dict[str, str]] = {}
        self.entries: dict[str, Entry] = {}  # The manifest.
        self.shifts: dict[str, int] = {}  # For each changelog, what changes of grace add to its due times.
        self._broker = broker
        self.plan = plan
        self._settings = settings
        self._random = random
        self._group = settings.group
        self._abandoned: dict[str, Entry] = {}
        self._earlier: set[str] = set()  # The topics that the manifest names.
        self._bare = self._lay_out({})  # What follows from the plan alone.

    @property
    def canonical_topics(self) -> set[str]:
        return {topic for topic, entry in self.entries.items() if entry.has_canonical_keys}

    async def prepare(self, now: int) -> None:
        """Every check that needs no new topic comes before anything is created."""
        if self._settings.isolation_level != "read_committed" and any(stage.feeds for stage in self.plan.stages):
            raise UsageError(
                "Records behind a key_by would count twice after a crash, since read_uncommitted also reads the app's "
                "own aborted records. Leave isolation_level unset."
            )
        existing = await self._list()
        layout = self._lay_out(existing)
        layout.check_sources()
        specs = await self._specs(layout)
        counts = {spec.name: spec.partitions for spec in specs} | existing
        layout.check_partitions(counts)
        stored = await read_manifest(self._broker, self._group, existing)
        self._earlier = {topic for name, entry in stored.items() for topic in (name, *entry.source.split())}
        if unlisted := self._earlier - layout.named - existing.keys():
            existing |= await self._broker.topics(unlisted)
        kept = {topic: entry for topic, entry in stored.items() if topic in existing}
        wanted = self._entries(layout, counts, kept)
        deploy_checks.refuse_stale_groups(self.plan, self._group, kept)
        self._abandoned = deploy_checks.abandoned(kept, wanted)
        await deploy_checks.refuse_stranding(self._broker, self._abandoned, existing)
        deleted = sorted(stored.keys() & wanted.keys() - kept.keys())
        for topic in deleted:
            log.warning("%s was deleted, and what it held is gone. The app goes on from its offsets without it.", topic)
        self.entries = kept | deploy_checks.left_behind(kept, wanted, now) | wanted
        for stage in self.plan.stages:
            self.shifts |= grace.shifts(stage, self._group, self.entries)
        if self.entries:
            specs.append(TopicSpec(names.manifest(self._group), 1, COMPACTED))
        if deleted:  # First, or a crash would leave a new topic under the old token, and old local files trusted.
            await self._write_manifest(now)
        await self.ensure(specs, existing)
        if self.entries != stored and not deleted:
            await self._write_manifest(now)
        deploy_checks.warn_of_gaps(kept, wanted)
        deploy_checks.warn_of_empty_tables(self.plan, self._group, kept)
        made = {spec.name: counts.get(spec.name, spec.partitions) for spec in specs}
        self.layout = self._lay_out(made | await self._list())

    async def create_missing(self, now: int) -> None:
        """Makes the topics that `prepare` would. It is no deploy, so an earlier version may be running meanwhile."""
        existing = await self._broker.topics()
        layout = self._lay_out(existing)
        specs = await self._specs(layout)
        layout.check_partitions({spec.name: spec.partitions for spec in specs} | existing)
        stored = await read_manifest(self._broker, self._group, existing)
        if deleted := sorted(stored.keys() & {spec.name for spec in specs} - existing.keys()):
            log.warning("These topics were deleted, and what they held is gone: %s", ", ".join(deleted))
            # Under their old tokens, old local files would be trusted.
            self.entries = {topic: entry for topic, entry in stored.items() if topic not in deleted}
            await self._write_manifest(now)
        await self.ensure(specs, existing)

    def token(self, topic: str) -> str:
        """What a local copy of the changelog must be marked with. Its due times include the shift."""
        token, shift = self.entries[topic].token, self.shifts.get(topic, 0)
        return f"{token}{shift:+}" if shift else token

    async def confirm_deploy(self) -> None:
        """Workers of the previous deploy go on writing until this one has joined, so its queues are checked again."""
        await deploy_checks.refuse_stranding(self._broker, self._abandoned, self.layout.counts)

    async def refresh(self) -> bool:
        """Looks for new topics and partitions, and says whether the tasks have changed."""
        old, found = self.layout, await self._list()
        layout = self._lay_out(found)
        layout.check_sources()
        # A broker that lags may not know a topic yet. One that is really gone fails when it is written to.
        counts = {topic: count for topic, count in old.counts.items() if names.is_internal(self._group, topic)} | found
        layout = self._with_counts(layout, counts)
        layout.check_partitions(counts)
        if self._settings.create_topics and self._settings.dead_letter:
            specs = await self.replay_specs(layout, layout.inputs, counts)
            await self.ensure([spec for spec in specs if counts.get(spec.name, 0) < spec.partitions], counts, grow=True)
            grown = {spec.name: max(spec.partitions, counts.get(spec.name, 0)) for spec in specs}
            layout = self._with_counts(layout, counts | grown)
        self.layout = layout
        return layout.partitions(list(layout.feeds)) != old.partitions(list(old.feeds))

    async def ensure(self, specs: list[TopicSpec], existing: Mapping[str, int], *, grow: bool = False) -> None:
        """Creates the missing topics, checks the others, and learns the settings of all."""
        missing = [spec for spec in specs if spec.name not in existing]
        for spec in missing:
            topic_name(spec.name, "The name of an internal topic, made from the group's and a step's or a source's,")
        if missing and not self._settings.create_topics:
            lines = "".join(f"\n  {_describe(spec)}" for spec in missing)
            raise BrokerError(f"create_topics is off, and these topics are missing. Create them:{lines}")
        if missing:
            await self._create(missing)
            log.info("Created %s", ", ".join(spec.name for spec in missing))
        for spec in specs:
            if grow and existing.get(spec.name, spec.partitions) < spec.partitions:
                await self._broker.grow_topic(spec.name, spec.partitions)
            _check_config(spec, await self.config(spec.name))

    async def extend(self, partition: Partition) -> None:
        """Grows a topic of checkpoints to hold this partition, since its source has grown."""
        topic, wanted = partition.topic, partition.number + 1
        if self.layout.counts.get(topic, 0) >= wanted or (await self._broker.topics([topic])).get(topic, 0) >= wanted:
            return
        if not self._settings.create_topics:
            raise BrokerError(f"create_topics is off, and {topic} must have as many partitions as its source. Grow it.")
        await self._broker.grow_topic(topic, wanted)

    async def config(self, topic: str) -> dict[str, str]:
        if topic not in self.configs:
            self.configs[topic] = await self._broker.topic_config(topic)
        return self.configs[topic]

    def sink_spec(self, layout: Layout, topic: str) -> TopicSpec:
        return TopicSpec(topic, max((layout.counts.get(source, 1) for source in layout.inputs), default=1), {})

    async def replay_specs(self, layout: Layout, topics: list[str], counts: Mapping[str, int]) -> list[TopicSpec]:
        config = KEPT | await self._roomy(layout, topics)
        return [TopicSpec(names.replay(self._group, topic), counts[topic], config) for topic in topics]

    async def _list(self) -> dict[str, int]:
        """The app's topics. All of a large cluster's are listed only for a pattern, or to suggest a missing source."""
        bare = self._bare
        if not bare.has_patterns:
            found = await self._broker.topics(bare.named | self._earlier | self.configs.keys())
            if all(topic in found for topic in bare.sources):
                return found
        return await self._broker.topics()

    async def _create(self, specs: list[TopicSpec]) -> None:
        """A managed service caps message size, and a source may be at the cap already."""
        try:
            await self._broker.create_topics(specs)
        except Refused as refusal:
            if _MAX_SIZE not in str(refusal):
                raise
            for spec in specs:
                await self._create_within_cap(spec)

    async def _create_within_cap(self, spec: TopicSpec) -> None:
        try:
            await self._broker.create_topics([spec])
        except Refused as refusal:
            if _MAX_SIZE not in str(refusal) or _MAX_SIZE not in spec.config:
                raise
            size = int(spec.config[_MAX_SIZE]) - _HEADROOM
            await self._broker.create_topics([spec._replace(config={**spec.config, _MAX_SIZE: str(size)})])
            log.warning(
                "%s takes messages of %d bytes, which is no more than its source does. A record within %d bytes of "
                "that may not fit with the headers that are added to it. %s",
                spec.name,
                size,
                _HEADROOM,
                refusal,
            )

    def _lay_out(self, counts: Mapping[str, int]) -> Layout:
        return Layout(self.plan, self._settings, counts)

    def _with_counts(self, layout: Layout, counts: Mapping[str, int]) -> Layout:
        return layout if counts == layout.counts else self._lay_out(counts)

    async def _roomy(self, layout: Layout, topics: list[str]) -> dict[str, str]:
        """The setting for a topic that must take any record of `topics`, and some headers."""
        sources = [topic for topic in topics if topic in layout.counts]
        sizes = [int((await self.config(topic))[_MAX_SIZE]) for topic in sources]
        return {_MAX_SIZE: str(min(max(sizes, default=1 << 20) + _HEADROOM, 2**31 - 1))}

    async def _specs(self, layout: Layout) -> list[TopicSpec]:
        settings, counts = self._settings, dict(layout.counts)
        specs = [self.sink_spec(layout, topic) for topic in self.plan.sinks]
        for stage, units in zip(self.plan.stages, layout.units, strict=True):
            for unit in units:
                inputs = layout.inputs_of(unit)
                known = [counts[topic] for topic in inputs if topic in counts]
                size = known[0] if known else self.sink_spec(layout, "").partitions
                for topic in inputs:
                    if layout.feeds[topic].input.kind == "repartition":
                        specs.append(TopicSpec(topic, counts.setdefault(topic, size), _REPARTITIONED))
                for name, topic in layout.changelogs(stage, unit[0]).items():
                    roomy = await self._roomy(layout, inputs) if name == PARKED else {}
                    specs.append(TopicSpec(topic, size, COMPACTED | roomy))
        if any(stage.transactional for stage in self.plan.stages):
            specs.append(TopicSpec(names.progress(self._group), 1, COMPACTED))
        if settings.dead_letter:
            spec = self.sink_spec(layout, settings.dead_letter)
            specs.append(spec._replace(config=await self._roomy(layout, layout.inputs)))
            if settings.create_topics:
                specs += await self.replay_specs(layout, layout.inputs, counts)
        return list({spec.name: spec for spec in specs}.values())

    def _entries(self, layout: Layout, counts: Mapping[str, int], stored: Mapping[str, Entry]) -> dict[str, Entry]:
        shapes: dict[str, tuple[str, str]] = {}
        for stage, units in zip(self.plan.stages, layout.units, strict=True):
            shapes |= dict.fromkeys(stage.feeds, ("repartition", ""))
            for unit in units:
                for name, topic in layout.changelogs(stage, unit[0]).items():
                    inputs = " ".join(layout.inputs_of(unit))
                    shape = stage.stores[name].shape if name in stage.stores else name.removeprefix(".")
                    shapes[topic] = (shape, inputs if name == PARKED else "")
        entries, canonical = {}, canonical_topics(self.plan, self._group, stored)
        for topic, (shape, source) in shapes.items():
            old = stored.get(topic)
            resized = old is not None and old.partitions != counts[topic] and shape != "checkpoints"
            if old and (resized or grace.without_grace(old.shape) != grace.without_grace(shape)):
                raise AsyncStreamsError(
                    f"{topic} holds a {old.shape} in {old.partitions} partitions, and this topology needs a {shape} "
                    f"in {counts[topic]}. Give the step or store a new name, undo the change, or start the app over "
                    "with `asyncstreams reset`."
                )
            mark = manifest.CANONICAL if topic in canonical else ""
            token = old.token if old else f"{mark}{self._random.getrandbits(64):016x}"
            entries[topic] = Entry(old.shape if old else shape, counts[topic], token, source)
        return entries

    async def _write_manifest(self, now: int) -> None:
        record = (manifest.KEY, manifest.encode(self.entries), now, ())
        await write_once(self._broker, Partition(names.manifest(self._group), 0), [record])


async def read_manifest(broker: Broker, group: str, counts: Mapping[str, int]) -> dict[str, Entry]:
    topic = names.manifest(group)
    latest = (await read_latest(broker, topic)).get(manifest.KEY) if topic in counts else None
    return manifest.decode(latest) if latest else {}


async def read_latest(broker: Broker, topic: str) -> dict[bytes, bytes]:
    """The last value of each key in a compacted topic of one partition."""
    partition = Partition(topic, 0)
    start = (await broker.start_offsets([partition]))[partition]
    end = (await broker.end_offsets([partition], committed=False))[partition]
    latest: dict[bytes | None, bytes | None] = {}
    async for fetched in broker.read(partition, start, end):
        latest |= {record.key: record.value for record in fetched.records}
    return {key: value for key, value in latest.items() if key and value}


def _check_config(spec: TopicSpec, config: Mapping[str, str]) -> None:
    for setting, value in spec.config.items():
        if setting != _MAX_SIZE and config.get(setting, value) != value:
            lost = "event time" if setting == "message.timestamp.type" else "records"
            raise BrokerError(
                f"The internal topic {spec.name} has {setting}={config[setting]}, and would lose {lost}. "
                f"Set it to {value}."
            )


def _describe(spec: TopicSpec) -> str:
    settings = "".join(f" --config {setting}={value}" for setting, value in spec.config.items())
    return f"--topic {spec.name} --partitions {spec.partitions}{settings}"

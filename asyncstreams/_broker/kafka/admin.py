"""Topics, offsets and the group, seen from outside. Requests are repeated through passing faults."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from typing import Any, TypeVar

from aiokafka import TopicPartition, errors
from aiokafka.admin import AIOKafkaAdminClient, NewPartitions, NewTopic, RecordsToDelete
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType
from aiokafka.protocol.admin import DeleteGroupsRequest
from aiokafka.protocol.offset import OffsetRequest

from asyncstreams._broker.kafka.calls import Backoff, call, end, spawn
from asyncstreams._broker.kafka.clients import unwrap
from asyncstreams._broker.kafka.commits import UNSETTLED, FetchCommits
from asyncstreams._broker.kafka.faults import translate
from asyncstreams._broker.kafka.link import Link, Warnings
from asyncstreams._broker.protocol import Committed, Partition, Refused, TopicSpec, Unavailable

T = TypeVar("T")

_EARLIEST, _LATEST = -2, -1
_NEWS_TRAVELS = 1.0  # Seconds for which an unknown topic may be a new one that this node has yet to hear of.
_DELETION_DISABLED = 73


class Admin:
    """The part of `KafkaBroker` that goes through the admin client."""

    _link: Link

    def __init__(self, group: str, deadline: float) -> None:
        self._group = group
        self._deadline = deadline
        self._made: Any = None
        self._size_limits: dict[str, int] = {}

    async def _connect(self, made: Any, warnings: Warnings) -> None:
        self._link = Link(unwrap(made, AIOKafkaAdminClient)._client, warnings, patient=False)
        self._made = made
        await call(made.start(), "connect to Kafka", 6)

    async def _disconnect(self) -> None:
        if self._made is not None and not self._link.severed:
            self._link.sever()
            closing = spawn(self._made.close())
            await asyncio.wait([closing], timeout=1)
            await end(closing)

    async def topics(self) -> dict[str, int]:
        async def attempt() -> dict[str, int]:
            listed = await self._made.describe_topics()  # Naming topics here could create them.
            return {each["topic"]: len(each["partitions"]) for each in listed if not each["is_internal"]}

        return await self._persist(attempt, "list topics")

    async def topic_config(self, topic: str) -> dict[str, str]:
        async def attempt() -> dict[str, str]:
            (response,) = await self._made.describe_configs([ConfigResource(ConfigResourceType.TOPIC, topic)])
            code, message, _, _, entries = response.resources[0]
            _check(code, topic, message)
            return {name: value for name, value, *_ in entries if value is not None}

        config = await self._persist(attempt, f"read the settings of topic {topic}", "DescribeConfigs")
        self._size_limits[topic] = int(config["max.message.bytes"])
        return config

    async def size_limit(self, topic: str) -> int:
        """The topic's `max.message.bytes` when its settings were last read."""
        if topic not in self._size_limits:
            await self.topic_config(topic)
        return self._size_limits[topic]

    async def require_partition(self, partition: Partition) -> None:
        await self._persist(lambda: self._leaders([partition]), f"write to {partition}", "Write")

    async def create_topics(self, topics: Sequence[TopicSpec]) -> None:
        async def attempt() -> None:
            # Asking for a topic that exists would need the right to create it.
            known = {name for code, name, *_ in (await self._link.metadata(names)).topics if not code}
            if missing := [_new_topic(topic) for topic in topics if topic.name not in known]:
                for name, code, message in (await self._made.create_topics(missing)).topic_errors:
                    if code != errors.TopicAlreadyExistsError.errno:
                        _check(code, name, message)

        if names := [topic.name for topic in topics]:
            doing = f"create topic {', '.join(names)}"
            await self._persist(attempt, doing, "Create")
            await self._await_usable(dict.fromkeys(names, 1), doing)

    async def grow_topic(self, topic: str, partitions: int) -> None:
        async def attempt() -> None:
            ((code, _, _, existing),) = (await self._link.metadata([topic])).topics
            _check(code, topic)
            try:
                if len(existing) < partitions:
                    await self._made.create_partitions({topic: NewPartitions(partitions)})
            except errors.InvalidPartitionsError as error:
                if "already has" not in str(error) and "currently has" not in str(error):
                    raise
            except errors.TopicAuthorizationFailedError:
                raise errors.TopicAuthorizationFailedError(topic) from None

        doing = f"add partitions to topic {topic}"
        await self._persist(attempt, doing, "Alter")
        await self._await_usable({topic: partitions}, doing)

    async def delete_topics(self, topics: Collection[str]) -> None:
        async def attempt() -> None:
            for name, code in (await self._made.delete_topics(list(set(topics)))).topic_error_codes:
                if code == _DELETION_DISABLED:
                    raise Refused(f"Cannot delete topic {name}: the broker's delete.topic.enable is false.")
                if code != errors.UnknownTopicOrPartitionError.errno:
                    _check(code, name)
                self._size_limits.pop(name, None)

        async def gone() -> None:
            if any(not code for view in await self._views(topics) for code, *_ in view.topics):
                raise errors.StaleMetadata("a node still lists it")

        if topics:
            doing = f"delete topic {', '.join(topics)}"
            await self._persist(attempt, doing, "Delete")
            await self._persist(gone, doing)

    async def trim(self, offsets: Mapping[Partition, int]) -> None:
        async def attempt() -> None:
            await self._leaders(offsets)
            try:
                await self._made.delete_records({TopicPartition(*at): RecordsToDelete(n) for at, n in offsets.items()})
            except errors.TopicAuthorizationFailedError:
                raise errors.TopicAuthorizationFailedError(_topics(offsets)) from None

        if offsets:
            await self._persist(attempt, f"delete records of {', '.join(_topics(offsets))}", "Delete")

    async def start_offsets(self, partitions: Collection[Partition]) -> dict[Partition, int]:
        return await self._persist(lambda: self._offsets(partitions, _EARLIEST, False), "read start offsets")

    async def end_offsets(self, partitions: Collection[Partition], *, committed: bool) -> dict[Partition, int]:
        return await self._persist(lambda: self._offsets(partitions, _LATEST, committed), "read end offsets")

    async def committed(
        self, partitions: Collection[Partition], *, settled: bool = False
    ) -> dict[Partition, Committed]:
        async def attempt() -> dict[Partition, Committed]:
            response = await self._link.send(await self._coordinator(), FetchCommits(self._group, partitions, settled))
            _check(response.error_code, self._group)
            found = {}
            for topic, answers in response.topics:
                for number, offset, *_, metadata, code in answers:
                    if code == UNSETTLED:
                        raise errors.KafkaError(f"a transaction that commits {topic}[{number}] has not ended")
                    _check(code, topic)
                    found[Partition(topic, number)] = Committed(offset, metadata or "")
            if any(partition not in found for partition in partitions):
                raise errors.GroupLoadInProgressError
            return {partition: commit for partition, commit in found.items() if commit.offset >= 0}

        return await self._persist(attempt, f"read the offsets of group {self._group}") if partitions else {}

    async def group_members(self) -> int:
        async def attempt() -> int:
            (response,) = await self._made.describe_consumer_groups([self._group], await self._coordinator())
            code, _, _, _, _, members, *_ = response.groups[0]
            if code != errors.GroupIdNotFound.errno:
                _check(code, self._group)
            return len(members)

        return await self._persist(attempt, f"describe group {self._group}")

    async def delete_group(self) -> None:
        async def attempt() -> None:
            response = await self._link.send(await self._coordinator(), DeleteGroupsRequest([self._group]))
            ((_, code),) = response.results
            if code == errors.GroupAuthorizationFailedError.errno:
                raise Refused(f"Cannot delete group {self._group}: an ACL is missing. Allow Delete on the group.")
            if code != errors.GroupIdNotFound.errno:
                _check(code, self._group)

        await self._persist(attempt, f"delete group {self._group}")

    async def _persist(
        self, attempt: Callable[[], Awaitable[T]], doing: str, topic_acl: str = "Describe", *, new: bool = False
    ) -> T:
        """Repeats `attempt`. Unless the topics are `new`, one that stays unknown is a lasting fault."""
        last: BaseException | None = None

        async def repeat() -> T:
            nonlocal last
            backoff, unknown_since = Backoff(0.5), None
            while True:
                try:
                    return await attempt()
                except (errors.KafkaError, OSError) as error:
                    last = translate(error, doing, topic_acl)
                    if not isinstance(last, Unavailable):
                        raise
                    unknown = isinstance(error, errors.UnknownTopicOrPartitionError) and not new
                    unknown_since = (unknown_since or time.monotonic()) if unknown else None
                    if unknown_since and time.monotonic() - unknown_since > _NEWS_TRAVELS:
                        name = error.args[0] if error.args else "the topic"
                        raise Refused(f"Cannot {doing}: {name} does not exist.") from error
                self._link.client.force_metadata_update()
                await backoff.wait()

        try:
            return await call(repeat(), doing, self._deadline, topic_acl=topic_acl)
        except Unavailable as timeout:
            raise (last or timeout) from (last or timeout).__cause__

    async def _coordinator(self) -> Any:
        try:
            return await self._made.find_coordinator(self._group)
        except errors.GroupAuthorizationFailedError:
            raise errors.GroupAuthorizationFailedError(self._group) from None

    async def _views(self, topics: Collection[str]) -> list[Any]:
        """What each live node knows of the topics."""
        first = await self._link.metadata(topics)
        self._link.client.cluster.update_metadata(first)
        if len(first.brokers) == 1:
            return [first]
        return [await self._link.metadata(topics, node) for node, *_ in first.brokers]

    async def _await_usable(self, least_counts: Mapping[str, int], doing: str) -> None:
        async def attempt() -> None:
            partitions: set[Partition] = set()
            for view in await self._views(least_counts):
                for code, topic, _, listed in view.topics:
                    _check(code, topic)
                    if len(listed) < least_counts[topic]:
                        raise errors.StaleMetadata(topic)
                    partitions.update(Partition(topic, number) for number in range(len(listed)))
            await self._offsets(partitions, _LATEST, False)  # A leader is named before it has opened its log.

        await self._persist(attempt, doing, new=True)

    async def _leaders(self, partitions: Collection[Partition]) -> dict[Partition, int]:
        metadata = await self._link.metadata(_topics(partitions))
        self._link.client.cluster.update_metadata(metadata)
        leaders = {}
        for code, topic, _, listed in metadata.topics:
            _check(code, topic)
            leaders.update({Partition(topic, number): leader for _, number, leader, *_ in listed})
        for partition in partitions:
            if partition not in leaders:
                raise errors.UnknownTopicOrPartitionError(str(partition))
            if leaders[partition] < 0:
                raise errors.LeaderNotAvailableError(str(partition))
        return {partition: leaders[partition] for partition in partitions}

    async def _offsets(self, partitions: Collection[Partition], which: int, committed: bool) -> dict[Partition, int]:
        wanted: dict[int, dict[str, list[tuple[int, int]]]] = defaultdict(lambda: defaultdict(list))
        for (topic, number), leader in (await self._leaders(partitions)).items():
            wanted[leader][topic].append((number, which))
        offsets = {}
        for leader, topics in wanted.items():
            response = await self._link.send(leader, OffsetRequest(-1, int(committed), list(topics.items())))
            for topic, answers in response.topics:
                for number, code, _, offset, *_ in answers:
                    _check(code, topic)
                    offsets[Partition(topic, number)] = offset
        return offsets


def _topics(partitions: Collection[Partition]) -> list[str]:
    return sorted({partition.topic for partition in partitions})


def _check(code: int, name: str, message: str | None = None) -> None:
    if code:
        kind = errors.for_code(code)
        by_name = kind in (errors.TopicAuthorizationFailedError, errors.UnknownTopicOrPartitionError)
        raise kind(name if by_name or not message else f"{name}: {message}")


def _new_topic(topic: TopicSpec) -> Any:
    new = NewTopic(topic.name, topic.partitions, 1, topic_configs=dict(topic.config))
    new.replication_factor = -1  # The broker's default, which the constructor refuses.
    return new

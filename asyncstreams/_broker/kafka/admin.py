"""Topics, offsets and the group, seen from outside. Requests are repeated through passing faults."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

from aiokafka import TopicPartition, errors
from aiokafka.admin import AIOKafkaAdminClient, NewPartitions, NewTopic, RecordsToDelete
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType
from aiokafka.client import CoordinationType
from aiokafka.protocol.admin import DeleteGroupsRequest
from aiokafka.protocol.commit import OffsetCommitRequest

from asyncstreams._broker.kafka import codes
from asyncstreams._broker.kafka.calls import Backoff, call, end, spawn
from asyncstreams._broker.kafka.clients import unwrap
from asyncstreams._broker.kafka.describing import Open
from asyncstreams._broker.kafka.faults import translate
from asyncstreams._broker.kafka.link import Link, Sessions
from asyncstreams._broker.kafka.lookups import Lookups
from asyncstreams._broker.kafka.views import View
from asyncstreams._broker.kafka.wire import ListOffsets
from asyncstreams._broker.protocol import Committed, Partition, Refused, TopicSpec, Unavailable

T = TypeVar("T")

_NEWS_TRAVELS = 1.0  # Seconds for which an unknown topic may be a new one that this node has yet to hear of.
_NO_GENERATION = -1  # Kafka takes such a commit only for an empty group.
_HAS_MEMBERS = (errors.UnknownMemberIdError.errno, errors.RebalanceInProgressError.errno)


class Admin:
    """The part of `KafkaBroker` that goes through the admin client."""

    _link: Link
    _lookups: Lookups

    def __init__(self, group: str, deadline: float) -> None:
        self.group = group
        self.deadline = deadline
        self._made: Any = None
        self._size_limits: dict[str, int] = {}
        self._reading_limit = asyncio.Lock()

    async def _connect(self, made: Any, sessions: Sessions) -> None:
        inner = unwrap(made, AIOKafkaAdminClient)
        self._link = link = Link(inner._client, sessions, patient=False)
        self._lookups = Lookups(link, self.group, self._coordinator)
        link.follow_metadata()
        # aiokafka would create the topics that it is asked about, and list the whole cluster before each deletion.
        inner._get_cluster_metadata = lambda topics=(): link.cluster.view(topics)
        self._made = made
        await call(made.start(), "connect to Kafka", 6)

    async def _disconnect(self) -> None:
        if self._made is not None and not self._link.severed:
            self._link.sever()
            closing = spawn(self._made.close())
            await asyncio.wait([closing], timeout=1)
            await end(closing)

    async def topics(self, names: Collection[str] | None = None) -> dict[str, int]:
        async def attempt() -> dict[str, int]:
            listed = await self._made.describe_topics(None if names is None else sorted(names))
            found = [each for each in listed if not each["is_internal"] and not each["error_code"]]
            return {each["topic"]: len(each["partitions"]) for each in found}

        return await self._persist(attempt, "list topics")

    async def topic_ids(self, topics: Collection[str]) -> dict[str, bytes]:
        cluster = self._link.cluster
        await self._persist(lambda: cluster.confirm(topics), "read the ids of topics")
        return {topic: cluster.topics[topic].id for topic in topics if cluster.topics[topic].id}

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
            async with self._reading_limit:  # Every task's producer asks at about the same time.
                if topic not in self._size_limits:
                    await self.topic_config(topic)
        return self._size_limits[topic]

    async def require_partition(self, partition: Partition) -> None:
        await self._persist(lambda: self._find_leaders([partition]), f"write to {partition}", "Write")

    async def create_topics(self, topics: Sequence[TopicSpec]) -> None:
        async def attempt() -> None:
            # Asking for a topic that exists would need the right to create it.
            known = {name for name, topic in (await self._link.cluster.view(names)).topics.items() if not topic.code}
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
            code, _, _, existing = (await self._link.cluster.view([topic])).topics[topic]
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
                if code != errors.UnknownTopicOrPartitionError.errno:
                    _check(code, name)
                self._size_limits.pop(name, None)

        async def gone() -> None:
            if any(not topic.code for view in await self._views(topics) for topic in view.topics.values()):
                raise errors.StaleMetadata("a node still lists it")

        if topics:
            doing = f"delete topic {', '.join(topics)}"
            await self._persist(attempt, doing, "Delete")
            await self._persist(gone, doing)

    async def trim(self, offsets: Mapping[Partition, int]) -> None:
        async def attempt() -> None:
            await self._find_leaders(offsets)
            try:
                await self._made.delete_records({TopicPartition(*at): RecordsToDelete(n) for at, n in offsets.items()})
            except errors.TopicAuthorizationFailedError:
                raise errors.TopicAuthorizationFailedError(_topics(offsets)) from None

        if offsets:
            await self._persist(attempt, f"delete records of {', '.join(_topics(offsets))}", "Delete")

    async def start_offsets(self, partitions: Collection[Partition]) -> dict[Partition, int]:
        attempt = partial(self._lookups.offsets, partitions, ListOffsets.EARLIEST, False)
        return await self._persist(attempt, "read start offsets")

    async def end_offsets(self, partitions: Collection[Partition], *, committed: bool) -> dict[Partition, int]:
        attempt = partial(self._lookups.offsets, partitions, ListOffsets.LATEST, committed)
        return await self._persist(attempt, "read end offsets")

    async def offsets_at(self, partitions: Collection[Partition], timestamp: int) -> dict[Partition, int]:
        ends = await self.end_offsets(partitions, committed=True)  # First, or a record could slip in between.
        attempt = partial(self._lookups.offsets_at, partitions, max(0, timestamp))
        found = await self._persist(attempt, "look up offsets by time")
        return {partition: ends[partition] if offset < 0 else offset for partition, offset in found.items()}

    async def committed(
        self, partitions: Collection[Partition], *, settled: bool = False
    ) -> dict[Partition, Committed]:
        attempt = partial(self._lookups.commits, partitions, settled)
        return await self._persist(attempt, f"read the offsets of group {self.group}") if partitions else {}

    async def unsettled(self, partitions: Collection[Partition]) -> list[Partition]:
        """Those whose offset a transaction holds."""
        attempt = partial(self._lookups.unsettled, partitions)
        return await self._persist(attempt, f"read the offsets of group {self.group}") if partitions else []

    async def open_transactions(self, partitions: Collection[Partition], producer: int) -> dict[Partition, Open]:
        """Leaves out partitions that do not exist or may not be read, and all on a broker that cannot say."""
        attempt = partial(self._lookups.open_transactions, partitions, producer)
        return await self._persist(attempt, "look for open transactions") if partitions else {}

    async def set_committed(self, offsets: Mapping[Partition, Committed]) -> None:
        topics = [
            (topic, [(at.number, *commit) for at, commit in offsets.items() if at.topic == topic])
            for topic in _topics(offsets)
        ]

        async def attempt() -> None:
            request = OffsetCommitRequest(self.group, _NO_GENERATION, "", -1, topics)
            response = await self._link.send(await self._coordinator(), request)
            for topic, answers in response.topics:
                for _, code in answers:
                    if code in _HAS_MEMBERS:
                        raise Refused(f"Cannot set the offsets of group {self.group}: it has members.")
                    _check(code, self.group if code == errors.GroupAuthorizationFailedError.errno else topic)

        if offsets:
            await self._persist(attempt, f"set the offsets of group {self.group}", "Read")

    async def group_members(self) -> int:
        async def attempt() -> int:
            (response,) = await self._made.describe_consumer_groups([self.group], await self._coordinator())
            code, _, _, _, _, members, *_ = response.groups[0]
            if code != errors.GroupIdNotFound.errno:
                _check(code, self.group)
            return len(members)

        return await self._persist(attempt, f"describe group {self.group}")

    async def delete_group(self) -> None:
        async def attempt() -> None:
            response = await self._link.send(await self._coordinator(), DeleteGroupsRequest([self.group]))
            ((_, code),) = response.results
            if code == errors.GroupAuthorizationFailedError.errno:
                raise Refused(f"Cannot delete group {self.group}: an ACL is missing. Allow Delete on the group.")
            if code != errors.GroupIdNotFound.errno:
                _check(code, self.group)

        await self._persist(attempt, f"delete group {self.group}")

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
                    if not new:
                        self._note(error)
                self._link.cluster.refresh_soon()
                await backoff.wait()

        if self._link.severed:
            raise Unavailable(f"Cannot {doing}: the client was closed.")
        try:
            return await call(repeat(), doing, self.deadline, topic_acl=topic_acl)
        except Unavailable as timeout:
            raise (last or timeout) from (last or timeout).__cause__

    def _note(self, error: Any) -> None:
        if error.args and isinstance(partition := error.args[0], Partition):
            self._link.holdups.note_leader(partition, codes.name(error.errno))

    async def _coordinator(self) -> int:
        return await self._link.cluster.coordinator(CoordinationType.GROUP, self.group)

    async def _views(self, topics: Collection[str]) -> list[View]:
        """What each live node knows of the topics."""
        link = self._link
        merged = await link.cluster.view(topics)
        if len(merged.brokers) == 1:
            return [merged]
        return [merged, *await asyncio.gather(*(link.cluster.ask(node, topics) for node in link.pool.brokers))]

    async def _await_usable(self, least_counts: Mapping[str, int], doing: str) -> None:
        async def attempt() -> None:
            partitions: set[Partition] = set()
            for view in await self._views(least_counts):
                for name, topic in view.topics.items():
                    _check(topic.code, name)
                    if len(topic.partitions) < least_counts[name]:
                        raise errors.StaleMetadata(name)
                    partitions.update(Partition(name, number) for number in topic.partitions)
            # A leader is named before it has opened its log.
            await self._lookups.offsets(partitions, ListOffsets.LATEST, False)

        await self._persist(attempt, doing, new=True)

    async def _find_leaders(self, partitions: Collection[Partition]) -> None:
        await self._link.cluster.refresh(_topics(partitions))
        for partition in partitions:
            self._link.cluster.leadership(*partition)


def _topics(partitions: Collection[Partition]) -> list[str]:
    return sorted({partition.topic for partition in partitions})


def _check(code: int, name: str, message: str | None = None) -> None:
    by_name = code in (codes.TOPIC_DENIED, codes.UNKNOWN_TOPIC)
    codes.check(code, name if by_name or not message else f"{name}: {message}")


def _new_topic(topic: TopicSpec) -> Any:
    new = NewTopic(topic.name, topic.partitions, 1, topic_configs=dict(topic.config))
    new.replication_factor = -1  # The broker's default, which the constructor refuses.
    return new

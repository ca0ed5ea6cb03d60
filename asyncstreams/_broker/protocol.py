"""All that the runtime asks of a broker. `tests/broker` holds both implementations to it.

No method waits forever unless it says so: each has a deadline, and raises `Unavailable` when it passes.
Time for which a quota holds writes back does not count. Calls that many tasks make at once share requests.
Every method may be cancelled. No exception of a client library gets past this boundary.
"""

from collections.abc import AsyncGenerator, Callable, Collection, Mapping, Sequence
from typing import Final, Literal, NamedTuple, Protocol, TypeAlias

from asyncstreams._api.errors import BrokerError

Headers: TypeAlias = Sequence[tuple[str, bytes | None]]
# Key, value, timestamp in epoch milliseconds, headers. A bare tuple, since one is made for each output.
Outgoing: TypeAlias = tuple[bytes | None, bytes | None, int, Headers]

# A record fits a topic when its key, value and headers, plus this much and `HEADER_OVERHEAD` for each header,
# are within the topic's `max.message.bytes`.
RECORD_OVERHEAD: Final = 96
HEADER_OVERHEAD: Final = 10


class Unavailable(BrokerError):
    """A passing fault: no connection, no leader, a timeout. The request may or may not have taken effect."""


class Refused(BrokerError):
    """Asking again will not help: wrong credentials, a missing ACL, a record that the topic does not take."""


class Fenced(BrokerError):
    """Another producer has this transactional id, the transaction timed out, or the group has moved on."""


class MetadataTooLarge(BrokerError):
    """The broker's `offset.metadata.max.bytes` is below the size of a commit's metadata."""


class OutOfRange(BrokerError):
    """`Broker.read` was asked for an offset that the log does not hold."""


class Partition(NamedTuple):
    topic: str
    number: int

    def __str__(self) -> str:
        return f"{self.topic}[{self.number}]"


class Incoming(Protocol):
    """A record as the broker delivered it. The runtime never changes one.

    In a header's name, whatever was not UTF-8 has become U+FFFD.
    """

    @property
    def offset(self) -> int: ...
    @property
    def key(self) -> bytes | None: ...
    @property
    def value(self) -> bytes | None: ...
    @property
    def timestamp(self) -> int: ...
    @property
    def headers(self) -> Headers: ...


class Fetched(NamedTuple):
    partition: Partition
    records: Sequence[Incoming]  # In offset order. Empty when only `position` or `end` has changed.
    position: int  # The next offset to fetch: past these records, and any markers and aborted batches seen.
    end: int  # The latest known end of what this isolation level may read. Never below `position`.
    out_of_range: bool = False  # The log does not hold `position`. The partition is silent until the next seek.


class Committed(NamedTuple):
    offset: int
    metadata: str


class TopicSpec(NamedTuple):
    name: str
    partitions: int
    config: Mapping[str, str]


HoldupKind: TypeAlias = Literal["network", "replicas", "leader", "quota", "transaction", "error"]


class Holdup(NamedTuple):
    """Why requests are waiting: an unreachable node, too few replicas, a missing or stale leader, a quota, or else."""

    kind: HoldupKind
    message: str  # Whole sentences, for an operator.


class Share(NamedTuple):
    """What the group's leader gives one member."""

    partitions: Sequence[Partition]
    data: bytes


class Member(Protocol):
    """The runtime's side of a consumer group. An exception from any method is raised by `Consumer.poll`."""

    def describe(self) -> bytes:
        """What this member tells the leader. Called at each join."""

    def assign(self, members: Mapping[str, bytes], partition_counts: Mapping[str, int]) -> Mapping[str, Share]:
        """Called on the leader, with the count of each existing topic that any member subscribes to."""

    async def revoked(self) -> None:
        """A rebalance has begun, or this member was dropped. `Consumer.commit` still may work in here.

        Called once before each `assigned` but the first, and never by `Consumer.close`. It may take up to 20 s.
        """

    def assigned(self, share: Share, generation: int) -> None:
        """The rebalance is over. Every partition, kept or new, is silent until `Consumer.seek`.

        `generation` is one more than last time only if no other member can have held these partitions between.
        """


class Consumer(Protocol):
    """A member of the app's group. It rejoins by itself after any passing fault."""

    def subscribe(self, topics: Collection[str]) -> None:
        """Sets the topics and causes a rebalance on fresh partition counts, even if the topics are the same."""

    def keep(self, partitions: Collection[Partition], on_dropped: Callable[[], None]) -> None:
        """Has these of its partitions delivered through the next rebalance too, up to `Member.assigned`.

        If it turns out before then that the group has gone on without this member, or may have, they fall silent
        and `on_dropped` is called. Otherwise the leader of every generation between has had this member's offer.
        """

    async def poll(self, limit: int) -> list[Fetched]:
        """Waits, without deadline, for news of partitions that are not paused. Raises only what is fatal.

        Returns at most `limit` records of each partition, fewer where they would pass its share of `buffer_bytes`
        once inflated, and serves partitions fairly. Results are current at the moment of return: nothing in them
        predates a `seek`, `pause` or `revoked`. The caller always polls again promptly, and cancels a poll only
        before `close`.
        """

    def seek(self, partition: Partition, offset: int) -> None:
        """Starts delivery at `offset`, ending any pause. During a rebalance, this and the next two need a `keep`."""

    def pause(self, partition: Partition) -> None:
        """Stops delivery. This and `resume` are cheap, and lose nothing that was already fetched."""

    def resume(self, partition: Partition) -> None:
        """Undoes `pause`, and wakes a waiting poll if it now has something to return."""

    def in_touch(self, partition: Partition) -> bool:
        """Whether the partition's leader answered a fetch in the last few seconds, so that silence means quiet."""

    async def commit(self, offsets: Mapping[Partition, Committed]) -> None:
        """Commits as this member of this generation, or raises `Fenced`; a rebalance then follows.

        Once it has returned, raised or been cancelled, it is never sent again. One that gets no answer may yet
        arrive, and raises `Unavailable`.
        """

    async def confirm(self) -> bool:
        """Asks the coordinator whether this member's assignment still stands. If not, a rebalance follows."""

    async def close(self) -> None:
        """Leaves the group. Returns within two seconds whatever the broker does, and never raises."""


class Producer(Protocol):
    """Runs one call at a time. After any exception or cancellation, only `close` may be called."""

    async def settle(self, reads: Collection[Partition], writes: Collection[Partition]) -> None:
        """Sees to it that earlier holders of the id have no transaction open in `writes` or the offsets of `reads`.

        Fencing ends those, but Kafka can fail to tell a partition. One that is known to have been committed is
        committed again. Any other is waited out without deadline, as a holdup. This comes before the first `send`,
        and may be repeated after `Unavailable`.
        """

    async def send(self, batches: Mapping[Partition, Sequence[Outgoing]]) -> Mapping[Partition, int]:
        """Appends the records in order and waits until all are acknowledged by all in-sync replicas.

        A transactional producer begins a transaction if none is open. Each record fits its topic; a sequence is
        never empty, and may be of any length. Returns the offset after the last record of each partition.
        """

    async def commit(self, offsets: Mapping[Partition, Committed]) -> None:
        """Adds the group's offsets, if any, to the open transaction or a new one, and commits it.

        A request that gets no answer raises `Unavailable` and is not sent again, since it may yet arrive.
        """

    async def close(self) -> None:
        """Drops whatever is unsent and leaves any transaction open. Returns promptly and never raises."""


class Broker(Protocol):
    """One worker's connection to a cluster, for the group and isolation level in its settings."""

    async def start(self) -> None:
        """Connects, or raises within a few seconds a `BrokerError` that says why not."""

    async def close(self) -> None:
        """Closes this and every client made from it. Returns within two seconds and never raises."""

    async def consumer(self, member: Member) -> Consumer:
        """A consumer that joins the group at its first `subscribe`."""

    async def producer(self, transactional_id: str | None = None) -> Producer:
        """An idempotent producer. With an id, it has fenced the id's last holder and settled its transaction."""

    def read(
        self, partition: Partition, start: int, end: int | None, *, committed: bool = True
    ) -> AsyncGenerator[Fetched, None]:
        """Reads outside the group from `start` until the position reaches `end`; forever if that is None.

        Nothing at or past `end` is yielded. Passing faults and open transactions are waited out without deadline.
        Hundreds may run at once: they share connections, requests and half of `buffer_bytes`.
        """

    def holdups(self) -> Sequence[Holdup]:
        """What has delayed requests in the last few seconds, gravest first. A moment's trouble is left out."""

    async def topics(self, names: Collection[str] | None = None) -> dict[str, int]:
        """The partition count of those of `names` that exist, or of every topic but Kafka's own. Creates nothing."""

    async def topic_ids(self, topics: Collection[str]) -> dict[str, bytes]:
        """The id of each that exists, which changes only if it is made again. Kafka before 2.8 gives none."""

    async def topic_config(self, topic: str) -> dict[str, str]:
        """The topic's effective settings, `max.message.bytes` and `cleanup.policy` among them."""

    async def create_topics(self, topics: Sequence[TopicSpec]) -> None:
        """Creates those that do not exist, with the broker's replication, and waits until all are usable."""

    async def grow_topic(self, topic: str, partitions: int) -> None:
        """Raises the partition count to `partitions`, unless it is there already."""

    async def delete_topics(self, topics: Collection[str]) -> None:
        """Deletes those that exist, and waits until `topics` no longer lists them."""

    async def trim(self, offsets: Mapping[Partition, int]) -> None:
        """Deletes the records below each offset."""

    async def start_offsets(self, partitions: Collection[Partition]) -> dict[Partition, int]: ...

    async def end_offsets(self, partitions: Collection[Partition], *, committed: bool) -> dict[Partition, int]:
        """With `committed`, an open transaction holds the end back.

        Here and in `committed`, a node that is cut off from its cluster is not believed, if it knows of any other.
        """

    async def offsets_at(self, partitions: Collection[Partition], timestamp: int) -> dict[Partition, int]:
        """The first offset whose record has that timestamp or a later one, or else the committed end."""

    async def committed(
        self, partitions: Collection[Partition], *, settled: bool = False
    ) -> dict[Partition, Committed]:
        """The group's commits. A partition is left out only if it certainly has none.

        With `settled`, there is no answer while a transaction holds an offset of one of the partitions.
        """

    async def set_committed(self, offsets: Mapping[Partition, Committed]) -> None:
        """Commits from outside the group. Raises `Refused` while it has members."""

    async def group_members(self) -> int:
        """How many members the group has."""

    async def delete_group(self) -> None:
        """Forgets the group's commits, if there are any. Raises `Refused` while it has members."""

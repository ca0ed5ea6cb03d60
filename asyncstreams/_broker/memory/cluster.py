"""The cluster's state. Every change is synchronous, so a test or the harness can make one between any two steps."""

import asyncio
from collections.abc import Callable, Mapping, Sequence

from asyncstreams._api.errors import UsageError
from asyncstreams._broker.memory.group import Group
from asyncstreams._broker.memory.log import Log, Stored
from asyncstreams._broker.memory.transactions import Participant, Transactions
from asyncstreams._broker.protocol import Committed, Headers, Outgoing, Partition, Refused
from asyncstreams._config.settings import topic_name

_DEFAULTS = {"cleanup.policy": "delete", "retention.ms": "604800000"}


class _Listeners:
    def __init__(self) -> None:
        self._callbacks: dict[object, Callable[[Partition], object]] = {}

    def add(self, callback: Callable[[Partition], object]) -> Callable[[], None]:
        token = object()
        self._callbacks[token] = callback

        def remove() -> None:
            self._callbacks.pop(token, None)

        return remove

    def tell(self, partition: Partition) -> None:
        for callback in list(self._callbacks.values()):
            callback(partition)


class MemoryCluster:
    """Nothing is deleted or compacted by age: call `trim` and `compact`.

    Kafka acknowledges a commit before it writes the markers. Set `marker_delay` to have a transaction's records and
    offsets appear that many seconds late, or when its transactional id is next used. Set `message_cap` to refuse topics
    with a higher `max.message.bytes`, as a managed service does.
    """

    def __init__(
        self, metadata_limit: int = 4096, max_message_bytes: int = 1048588, tombstones_kept: int = 86400
    ) -> None:
        self.marker_delay = 0.0
        self.message_cap = 2**31 - 1
        self._metadata_limit = metadata_limit
        self._defaults = _DEFAULTS | {
            "max.message.bytes": str(max_message_bytes),
            "delete.retention.ms": str(1000 * tombstones_kept),
        }
        self._configs: dict[str, dict[str, str]] = {}
        self._counts: dict[str, int] = {}
        self._ids: dict[str, bytes] = {}  # Of each topic that there ever was.
        self._topics_made = 0
        self._logs: dict[Partition, Log] = {}
        self._groups: dict[str, Group] = {}
        self._transactions: dict[str, Transactions] = {}
        self._fetch_positions: dict[tuple[str, Partition], int] = {}
        self._sequence = 0
        self._visible = _Listeners()
        self._changes = _Listeners()
        self._fetches = _Listeners()

    # Topics

    def topics(self) -> dict[str, int]:
        return dict(self._counts)

    def topic_ids(self) -> dict[str, bytes]:
        return {topic: self._ids[topic] for topic in self._counts}

    def topic_config(self, name: str) -> dict[str, str]:
        self.log(Partition(name, 0))
        return dict(self._configs[name])

    def create_topic(self, name: str, partitions: int, config: Mapping[str, str] | None = None) -> None:
        """Leaves a topic that exists as it is."""
        if name in self._counts:
            return
        self._check_name(name)
        if partitions < 1:
            raise Refused(f"topic {name} needs at least one partition, not {partitions}")
        if int((config or {}).get("max.message.bytes", 0)) > self.message_cap:
            raise Refused(f"topic {name} has a max.message.bytes above the limit of {self.message_cap}")
        self._configs[name] = self._defaults | dict(config or {})
        self._topics_made += 1
        self._ids[name] = self._topics_made.to_bytes(16, "little")
        self._counts[name] = 0
        self.grow_topic(name, partitions)

    def _check_name(self, name: str) -> None:
        try:
            topic_name(name, "a topic's name")
        except UsageError as error:
            raise Refused(str(error)) from None
        for other in self._counts:
            if other.replace(".", "_") == name.replace(".", "_"):
                raise Refused(f"topic {name} collides with {other}: Kafka does not tell '.' from '_'")

    def grow_topic(self, name: str, partitions: int) -> None:
        if name not in self._counts:
            raise Refused(f"topic {name} does not exist")
        for number in range(self._counts[name], partitions):
            partition = Partition(name, number)
            self._logs[partition] = Log(partition, self._configs[name])
            self._counts[name] = number + 1
            self._changes.tell(partition)

    def delete_topic(self, name: str) -> None:
        """Deletes the topic, if it exists, and with it every group's offsets in it."""
        self._configs.pop(name, None)
        for number in range(self._counts.pop(name, 0)):
            del self._logs[Partition(name, number)]
        for group in self._groups.values():
            group.offsets.forget(name)
        self._fetch_positions = {key: at for key, at in self._fetch_positions.items() if key[1].topic != name}

    # Records

    def append(
        self,
        partition: Partition,
        key: bytes | None,
        value: bytes | None,
        timestamp: int,
        headers: Headers = (),
        offset: int | None = None,
    ) -> int:
        """Appends a record at the end, or at a later `offset`, and returns its offset."""
        return self.write(self.log(partition), [(key, value, timestamp, headers)], offset=offset) - 1

    def records(self, partition: Partition, start: int = 0, committed: bool = True) -> list[Stored]:
        log = self.log(partition)
        return log.between(start, log.end(committed), None, committed)[0]

    def start_offset(self, partition: Partition) -> int:
        return self.log(partition).start

    def end_offset(self, partition: Partition, committed: bool = True) -> int:
        return self.log(partition).end(committed)

    def trim(self, partition: Partition, offset: int) -> None:
        """Deletes the records below `offset`, as retention does."""
        log = self.log(partition)
        log.trim(offset)
        self._announce(log)

    def compact(self, partition: Partition, *, tombstones: bool = True) -> None:
        """Keeps each key's last stable record. Without `tombstones`, it is as if `delete.retention.ms` had passed."""
        self.log(partition).compact(tombstones=tombstones)

    def expect_more(self, partition: Partition, expected: bool) -> None:
        """While true, `Fetched.end` is one past the real end, so that readers know that they have not caught up."""
        self.log(partition).expects_more = expected
        self._changes.tell(partition)

    def watch(self, callback: Callable[[Partition], object]) -> Callable[[], None]:
        """Calls back when a partition's committed end has moved, if only past a marker. Returns what stops that."""
        return self._visible.add(callback)

    # Groups

    def committed(self, group: str, partition: Partition) -> Committed | None:
        return self.group(group).offsets.get(partition)

    def set_committed(self, group: str, partition: Partition, committed: Committed) -> None:
        self.group(group).offsets.set(partition, committed)

    def rebalance(self, group: str) -> None:
        """Makes every member join again."""
        self.group(group).rebalance()

    def fetch_position(self, group: str, partition: Partition) -> int:
        """Where the group's last seek or poll left the partition; 0 before the first."""
        return self._fetch_positions.get((group, partition), 0)

    async def wait_fetched(self, group: str, partition: Partition, offset: int) -> None:
        """Waits, without deadline, until `fetch_position` is at least `offset`."""
        moved = asyncio.Event()
        stop = self._fetches.add(lambda _: moved.set())
        try:
            while self.fetch_position(group, partition) < offset:
                await moved.wait()
                moved.clear()
        finally:
            stop()

    # The rest serves the clients in this package.

    def find(self, partition: Partition) -> Log | None:
        return self._logs.get(partition)

    def log(self, partition: Partition) -> Log:
        if partition not in self._logs:
            raise Refused(f"{partition} does not exist")
        return self._logs[partition]

    def group(self, name: str) -> Group:
        if name not in self._groups:
            self._groups[name] = Group(name, self._metadata_limit)
        return self._groups[name]

    def transactions(self, transactional_id: str) -> Transactions:
        if transactional_id not in self._transactions:
            self._transactions[transactional_id] = Transactions(transactional_id, self._marker_written)
        return self._transactions[transactional_id]

    def write(
        self, log: Log, records: Sequence[Outgoing], *, offset: int | None = None, transaction: str | None = None
    ) -> int:
        end = log.append(records, self._sequence, offset=offset, transaction=transaction)
        self._sequence += len(records)
        self._announce(log)
        return end

    def on_change(self, callback: Callable[[Partition], object]) -> Callable[[], None]:
        """Like `watch`, for anything that could be news to a reader at either isolation level."""
        return self._changes.add(callback)

    def wake_readers(self, partition: Partition) -> None:
        self._changes.tell(partition)

    def note_fetch(self, group: str, partition: Partition, position: int) -> None:
        self._fetch_positions[group, partition] = position
        self._fetches.tell(partition)

    def _marker_written(self, participant: Participant) -> None:
        if isinstance(participant, Log) and self.find(participant.partition) is participant:
            self._announce(participant)

    def _announce(self, log: Log) -> None:
        self._changes.tell(log.partition)
        if log.announced < (stable := log.end(committed=True)):
            log.announced = stable
            self._visible.tell(log.partition)

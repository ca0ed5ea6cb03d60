"""The way between one worker and the cluster, and the hook through which a test disturbs it."""

import asyncio
import math
from collections.abc import Callable
from typing import Generic, Literal, NamedTuple, Protocol, TypeAlias, TypeVar

from asyncstreams._broker.holdups import Holdups
from asyncstreams._broker.protocol import Partition, Unavailable

T = TypeVar("T")

RETRY_BACKOFF = 0.1
SILENCE_TIMEOUT = 5.0
_QUOTA_BURST = 1.0  # Seconds' worth of a quota that an idle client may use at once.
_NEVER_REPEATED = ("commit", "send_offsets", "commit_transaction")

Operation: TypeAlias = Literal[
    # A consumer's. It retries the first four by itself, and does without a `leave` that fails.
    "join",
    "sync",
    "heartbeat",
    "fetch",
    "leave",
    "commit",
    "confirm",
    # A producer's. `Producer.send` makes a `send` for each batch, and `Producer.commit` makes the last two.
    "init_producer",
    "send",
    "send_offsets",
    "commit_transaction",
    # The `Broker` methods of these names. A `read` is one fetch, and is retried.
    "start",
    "read",
    "topics",
    "topic_config",
    "create_topics",
    "grow_topic",
    "delete_topics",
    "trim",
    "start_offsets",
    "end_offsets",
    "committed",
    "group_members",
    "delete_group",
]


class Request(NamedTuple, Generic[T]):
    operation: Operation
    partition: Partition | None  # Of a `send` or a `read`.
    apply: Callable[[], T]  # Makes it take effect, and returns the cluster's answer or raises its `BrokerError`.


class Network(Protocol):
    async def carry(self, request: Request[T]) -> T:
        """Takes a request to the cluster and brings back the answer. A perfect network returns `request.apply()`.

        Sleep to delay it. Raise before `apply` to lose the request, or after to lose the answer. Keep `apply` and call
        it later to have a request land after its caller has given up. Call it once at most.
        """


class StaleEnds(NamedTuple):
    """Where a partition's log ended when its leader was cut off."""

    uncommitted: int
    committed: int
    since: float
    believed: bool


class Link:
    """What all the clients of one `MemoryBroker` share."""

    def __init__(self, network: Network | None) -> None:
        self.network = network
        self.holdups = Holdups()
        self.closed = False  # Nothing new is sent, but what the network holds can still land.
        self.severed = False  # Not even that, unless it `flushes`.
        self.flushes = False
        self.silent_until = -math.inf
        self.quota: float | None = None  # Bytes a second.
        self.stale_ends: dict[Partition, StaleEnds] = {}
        self._throttled_until = -math.inf
        self._thawed = asyncio.Event()
        self._thawed.set()

    @property
    def frozen(self) -> bool:
        return not self._thawed.is_set()

    def freeze(self) -> None:
        self._thawed.clear()

    def thaw(self) -> None:
        self._thawed.set()

    async def until_thawed(self) -> None:
        while self.frozen:
            await self._thawed.wait()

    @property
    def silent(self) -> bool:
        return self.silent_until > asyncio.get_running_loop().time()

    async def await_quota(self) -> None:
        while self.quota and (remaining := self._throttled_until - asyncio.get_running_loop().time()) > 1e-6:
            await asyncio.sleep(min(remaining, 1))

    def charge(self, size: int) -> None:
        """As in Kafka, a write of any size is taken, and the next one pays for it."""
        if self.quota:
            now = asyncio.get_running_loop().time()
            self._throttled_until = max(self._throttled_until, now - _QUOTA_BURST) + size / self.quota
            if self._throttled_until > now:
                self.holdups.note_quota("writes", "producer_byte_rate", self._throttled_until - now)

    def require_leader(self, partition: Partition) -> None:
        if partition in self.stale_ends:
            self.holdups.note_leader(partition, "UNKNOWN_LEADER_EPOCH")
            raise Unavailable(f"{partition} has a stale leader")

    async def request(
        self,
        operation: Operation,
        effect: Callable[[], T],
        partition: Partition | None = None,
        withdrawn: Callable[[], bool] | None = None,
    ) -> T:
        """`withdrawn` is asked at the last moment before the request leaves."""

        def apply() -> T:
            if self.severed and not self.flushes:
                raise Unavailable(f"{operation} failed: the connection is lost")
            return effect()

        await asyncio.sleep(0)
        if self.silent:
            await asyncio.sleep(self.silent_until - asyncio.get_running_loop().time())
            if operation in _NEVER_REPEATED:
                raise Unavailable(f"{operation} got no answer: the connection went silent")
        await self.until_thawed()
        if self.closed or self.severed or (withdrawn and withdrawn()):
            raise Unavailable(f"{operation} failed: the connection is closed")
        if self.network is None:
            return apply()
        try:
            answer = await self.network.carry(Request(operation, partition, apply))
        except Exception:
            await self.until_thawed()
            raise
        await self.until_thawed()
        if self.severed:
            raise Unavailable(f"{operation} got no answer: the connection is lost")
        return answer

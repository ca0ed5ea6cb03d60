"""The group's consumer, which outlives the aiokafka consumers behind it.

aiokafka's coordinator can end for good on an answer that it does not expect. Any such fault that is not a refusal
is met by replacing the whole client, which the member sees as one more rebalance.
"""

import asyncio
import contextvars
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, TypeVar

from aiokafka import TopicPartition, errors
from aiokafka.structs import OffsetAndMetadata

from asyncstreams._broker.kafka.calls import Backoff, call, end, spawn
from asyncstreams._broker.kafka.faults import translate
from asyncstreams._broker.kafka.fetcher import Fetcher, Options
from asyncstreams._broker.kafka.fetching import Fetching
from asyncstreams._broker.kafka.link import Session
from asyncstreams._broker.kafka.membership import Membership
from asyncstreams._broker.protocol import Committed, Fenced, Fetched, Member, Partition, Share, Unavailable

T = TypeVar("T")


class KafkaConsumer:
    def __init__(
        self, member: Member, make: Callable[[Membership], Fetching], group: str, budget: int, deadline: float
    ) -> None:
        self.closed = False
        self._member = member
        self._make = make
        self._group = group
        self._budget = budget
        self._deadline = deadline
        self._context = contextvars.copy_context()  # The member's code runs in this, not in aiokafka's.
        self._topics: frozenset[str] = frozenset()
        self._subscribed = asyncio.Event()
        self._outdated = False  # Whether `subscribe` was called after the latest join was sent.
        self._owned: frozenset[Partition] | None = None  # None during a rebalance.
        self._kept: frozenset[Partition] = frozenset()  # These are delivered during a rebalance too.
        self._on_dropped: Callable[[], None] | None = None
        self._revocation: asyncio.Task[None] | None = None
        self._member_id = ""
        self._generation = self._skipped = 0
        self._fatal: BaseException | None = None
        self._wake = asyncio.Event()
        self._broken = asyncio.Event()
        self._backoff = Backoff(5.0)
        self._membership = self._new_membership()
        self._supervisor = spawn(self._supervise())

    def subscribe(self, topics: Collection[str]) -> None:
        self._topics = frozenset(topics)
        self._outdated = True
        self._subscribed.set()
        self._membership.rejoin()

    def keep(self, partitions: Collection[Partition], on_dropped: Callable[[], None]) -> None:
        self._kept = frozenset(partitions)
        self._on_dropped = on_dropped

    async def poll(self, limit: int) -> list[Fetched]:
        await asyncio.sleep(0)  # However much is buffered, fetches and heartbeats get their turn.
        while True:
            if self._fatal:
                raise self._fatal
            self._wake.clear()
            if (self._owned is None and not self._kept) or self._broken.is_set():
                await self._wake.wait()
                continue
            prefetcher = self._membership.fetching.prefetcher
            if prefetcher.failure:
                self.troubled(prefetcher.failure)
            elif not prefetcher.has_news():
                await self._wake.wait()
            else:
                try:
                    if fetched := await prefetcher.take(limit):
                        return fetched
                except Exception as error:
                    if self._owned is not None or not isinstance(error, errors.KafkaError):
                        self.troubled(error)
                await asyncio.sleep(0)

    def seek(self, partition: Partition, offset: int) -> None:
        if self._holds(partition):
            self._membership.fetching.made.seek(TopicPartition(*partition), offset)
            self.resume(partition)

    def pause(self, partition: Partition) -> None:
        if self._holds(partition):
            self._membership.fetching.made.pause(TopicPartition(*partition))

    def resume(self, partition: Partition) -> None:
        if self._holds(partition):
            self._membership.fetching.made.resume(TopicPartition(*partition))
            self._membership.fetching.prefetcher.resumed(partition)

    def in_touch(self, partition: Partition) -> bool:
        return self._holds(partition) and self._membership.fetching.prefetcher.in_touch(partition)

    async def commit(self, offsets: Mapping[Partition, Committed]) -> None:
        if not offsets:
            return
        doing = f"commit offsets for group {self._group}"
        try:
            await call(self._commit(offsets), doing, self._deadline, topic_acl="Read")
        except Fenced:
            if self._owned is not None:
                self._membership.rejoin()
            raise

    async def confirm(self) -> bool:
        return await call(self._membership.confirm(), f"reach the coordinator of group {self._group}", self._deadline)

    async def close(self) -> None:
        if not self.closed:
            self.closed = True
            self._stop(Unavailable(f"Cannot read as group {self._group}: the client was closed."))
            self._owned = None
            self._kept = frozenset()
            self._on_dropped = None
            await asyncio.shield(spawn(self._shut_down()))

    # What the membership reports.

    def joining(self) -> tuple[frozenset[str], bytes]:
        self._outdated = False
        return self._topics, self._ask(self._member.describe)

    def leading(self, members: dict[str, bytes], counts: dict[str, int]) -> dict[str, Share]:
        return dict(self._ask(self._member.assign, members, counts))

    async def revoking(self) -> None:
        membership = self._membership
        if self._owned is not None:
            self._owned = None
            membership.fetching.prefetcher.forget(self._kept)
            self._revocation = asyncio.create_task(self._revoke(), context=self._context.copy())
        if self._revocation is not None:
            await asyncio.wait([self._revocation])
        membership.give_up()

    def dropped(self) -> None:
        if on_dropped := self._on_dropped:
            self._on_dropped = None
            self.reassigning()
            self._context.copy().run(on_dropped)

    def reassigning(self) -> None:
        if self._kept and self._owned is None:
            self._membership.fetching.prefetcher.forget()
        self._kept = frozenset()

    def joined(self, share: Share, member_id: str, generation: int) -> None:
        if self._broken.is_set() or self._fatal:
            return
        # A group that was deleted and formed again counts from 1, and could land on the next number by chance.
        if self._member_id not in ("", member_id) and generation == self._generation + 1:
            self._skipped += 1
        self._member_id, self._generation = member_id, generation
        self._owned = frozenset(share.partitions)
        self._on_dropped = None
        self._ask(self._member.assigned, share, generation + self._skipped)
        if self._outdated:
            self._membership.rejoin()

    def troubled(self, error: BaseException) -> None:
        if self._broken.is_set() or self._fatal:
            return
        error = translate(error, f"read as group {self._group}", "Read")
        if isinstance(error, Unavailable | Fenced):
            self._membership.fetching.link.holdups.warn("consumer", f"{error} Joining again with a new consumer.")
            self._broken.set()
        else:
            self._stop(error)

    def _stop(self, error: BaseException) -> None:
        self._fatal = self._fatal or error
        self._wake.set()

    def _ask(self, method: Callable[..., T], *arguments: Any) -> T:
        """Calls the member. After a fatal error, the rebalance that wanted the answer goes no further."""
        if not self._fatal:
            try:
                return self._context.copy().run(method, *arguments)
            except Exception as error:
                self._stop(error)
        raise asyncio.CancelledError

    async def _revoke(self) -> None:
        try:
            await self._member.revoked()
        except Exception as error:
            self._stop(error)

    def _holds(self, partition: Partition) -> bool:
        return partition in (self._kept if self._owned is None else self._owned)

    async def _commit(self, offsets: Mapping[Partition, Committed]) -> None:
        made = self._membership.fetching.made
        try:
            await made.commit({TopicPartition(*at): OffsetAndMetadata(*commit) for at, commit in offsets.items()})
        except errors.IllegalStateError as error:  # The partitions are no longer, or not yet, this member's.
            raise errors.CommitFailedError from error

    def _new_membership(self) -> Membership:
        membership = Membership(self)
        membership.fetching = self._make(membership)
        return membership

    async def _supervise(self) -> None:
        try:
            while True:
                await self._serve(self._membership)
                self.dropped()
                await self.revoking()
                await self._membership.leave()
                await self._backoff.wait()
                self._membership = self._new_membership()
                self._broken.clear()
        except Exception as error:
            self._stop(translate(error, f"join group {self._group}"))

    async def _serve(self, membership: Membership) -> None:
        """Returns when this client has to be replaced."""
        with ExitStack() as stack:
            await membership.fetching.start(partial(self._new_fetcher, stack), self._wake)
            await self._subscribed.wait()
            membership.join(self._topics)
            await self._broken.wait()

    def _new_fetcher(self, stack: ExitStack, session: Session, options: Options) -> Fetcher:
        fetcher = Fetcher(session, options, lambda: self._budget, name=self)
        stack.callback(fetcher.disconnect)
        stack.callback(fetcher.close)
        return fetcher

    async def _shut_down(self) -> None:
        await end(self._supervisor, self._revocation)
        await self._membership.leave()

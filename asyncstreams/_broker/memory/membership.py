"""A consumer's side of the group protocol: one task that joins, waits for the next rebalance, and joins again."""

import asyncio
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import partial
from typing import TypeVar

from asyncstreams._broker.memory.cluster import MemoryCluster
from asyncstreams._broker.memory.group import Application, Joined, Session, Ticket
from asyncstreams._broker.memory.network import RETRY_BACKOFF, Link, Operation
from asyncstreams._broker.protocol import Committed, Fenced, Member, Partition, Share, Unavailable
from asyncstreams._config.settings import Settings

T = TypeVar("T")

HEARTBEAT_INTERVAL = 0.5  # How long a thawed member goes on before it hears what it missed.
LEAVE_TIMEOUT = 1.0


class Membership:
    def __init__(
        self,
        cluster: MemoryCluster,
        settings: Settings,
        link: Link,
        member: Member,
        silence: Callable[[Collection[Partition]], None],
    ) -> None:
        """`silence` ends the delivery of all partitions but those that it is given."""
        self.failure: Exception | None = None
        self._cluster = cluster
        self._group = cluster.group(settings.group)
        self._link = link
        self._member = member
        self._silence = silence
        self._nudged = asyncio.Event()
        self._session = Session(settings.session_timeout, self._nudged.set)
        self._topics: list[str] = []
        self._ticket = Ticket("", -1)
        self._partitions: frozenset[Partition] = frozenset()  # Of the ticket's generation.
        self._assigned = False  # False during a rebalance.
        self._kept: frozenset[Partition] = frozenset()
        self._on_dropped: Callable[[], None] | None = None
        self._must_rejoin = False
        self._stopped = False
        self._task: asyncio.Task[None] | None = None

    def subscribe(self, topics: Collection[str]) -> None:
        self._topics = sorted(topics)
        self._must_rejoin = True
        self._nudged.set()
        if self._task is None and not self._stopped:
            self._task = asyncio.create_task(self._run(), name=f"membership of {self._group.name}")

    def keep(self, partitions: Collection[Partition], on_dropped: Callable[[], None]) -> None:
        self._kept = frozenset(partitions)
        self._on_dropped = on_dropped

    def holds(self, partition: Partition) -> bool:
        return partition in (self._partitions if self._assigned else self._kept)

    async def commit(self, offsets: Mapping[Partition, Committed]) -> None:
        ticket, offsets = self._ticket, dict(offsets)
        foreign = [partition for partition in offsets if partition not in self._partitions]

        def commit() -> None:
            if foreign:
                raise Fenced(f"{foreign[0]} is not this member's in generation {ticket.generation}")
            self._group.commit(ticket, offsets)

        try:
            await self._link.request("commit", commit)
        except Fenced:
            self._rejoin()
            raise

    async def confirm(self) -> bool:
        ticket = self._ticket
        try:
            stands = await self._link.request("confirm", lambda: self._group.stands(ticket))
        except Fenced:
            stands = False
        if stands and self._assigned and ticket == self._ticket:
            return True
        self._rejoin()
        return False

    def set_silent(self, silent: bool) -> None:
        self._group.set_silent(self._session, silent or self._stopped)

    def stop(self) -> None:
        """Falls silent for good, without telling the group."""
        if not self._stopped and self._task:
            self._task.cancel()
        self._stopped = True
        self.set_silent(True)
        self._hold(None)

    def expire(self) -> None:
        self._group.remove(self._session)

    async def leave(self) -> None:
        self.stop()
        if self._task is None:
            return
        with suppress(Exception):  # Then the session runs out instead.
            async with asyncio.timeout(LEAVE_TIMEOUT):
                await self._link.request("leave", self.expire)
                await asyncio.wait([self._task])

    def _rejoin(self) -> None:
        if self._assigned:  # Otherwise a rebalance is under way already.
            self._must_rejoin = True
            self._nudged.set()

    def _hold(self, share: Share | None) -> None:
        self._assigned = share is not None
        if share is not None:
            self._partitions = frozenset(share.partitions)
        self._kept = frozenset()
        self._on_dropped = None
        self._silence(())

    def _begin_rebalance(self) -> None:
        self._assigned = False
        self._silence(self._kept)
        if not self._group.knows(self._ticket):
            self._drop()

    def _drop(self) -> None:
        on_dropped = self._on_dropped
        self._hold(None)
        if on_dropped:
            on_dropped()

    async def _run(self) -> None:
        try:
            while not self._stopped:
                self._ticket, share = await self._join()
                self._hold(share)
                self._member.assigned(share, self._ticket.generation)
                await self._until_rebalance()
                self._begin_rebalance()
                await self._member.revoked()
        except Exception as error:
            self.failure = error
            self._hold(None)

    async def _until_rebalance(self) -> None:
        while not self._must_rejoin:
            if self._group.stands(self._ticket):
                self._nudged.clear()
                await self._nudged.wait()
            elif self._link.frozen:
                await self._link.until_thawed()
                await asyncio.sleep(HEARTBEAT_INTERVAL)
            else:
                await self._heartbeat()

    async def _heartbeat(self) -> None:
        try:
            if not await self._link.request("heartbeat", lambda: self._group.stands(self._ticket)):
                self._must_rejoin = True
        except Fenced:
            self._must_rejoin = True
        except Unavailable:
            await asyncio.sleep(RETRY_BACKOFF)

    async def _join(self) -> tuple[Ticket, Share]:
        last = self._ticket
        while True:
            self._must_rejoin = False
            if not self._group.knows(last):
                self._drop()
            application = Application(self._topics, self._member.describe())
            joined = await self._ask("join", partial(self._group.join, self._session, application))
            if joined is None:
                continue
            if joined.ticket != Ticket(last.member, last.generation + 1):
                self._drop()
            last = joined.ticket
            share = await self._ask("sync", partial(self._group.sync, joined.ticket, self._assign(joined)))
            if share is not None:
                return joined.ticket, share

    async def _ask(self, operation: Operation, effect: Callable[[], asyncio.Future[T | None]]) -> T | None:
        """A request that the coordinator answers when it is ready. None means that the join starts over."""
        try:
            pending = await self._link.request(operation, effect)
        except (Unavailable, Fenced):
            await asyncio.sleep(RETRY_BACKOFF)
            return None
        answer = await pending
        await self._link.until_thawed()
        return answer

    def _assign(self, joined: Joined) -> Mapping[str, Share] | None:
        if not joined.applications:
            return None
        counts = self._cluster.topics()
        wanted = sorted({topic for application in joined.applications.values() for topic in application.topics})
        descriptions = {member: application.description for member, application in joined.applications.items()}
        return dict(self._member.assign(descriptions, {topic: counts[topic] for topic in wanted if topic in counts}))

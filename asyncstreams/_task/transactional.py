"""Commits for one task with its own producer: outputs, state and progress land together or not at all.

A transaction holds only what has finished, so it never waits for a handler. Any error leaves its outcome unknown,
and ends the task: whoever takes it over next, this worker included, learns the outcome from the broker.
"""

import asyncio
from collections.abc import Mapping

import anyio

from asyncstreams._api.errors import BrokerError
from asyncstreams._broker.protocol import Committed, MetadataTooLarge, Partition, Producer
from asyncstreams._broker.spool import Spool
from asyncstreams._core.outbox import Outbox
from asyncstreams._core.phase import Hold
from asyncstreams._formats import names, progress
from asyncstreams._formats.progress import Progress, Spill
from asyncstreams._task.committer import CommitTimer, MetadataLimit
from asyncstreams._task.context import Capacity, WorkerContext
from asyncstreams._task.driver import TaskDriver
from asyncstreams._task.stored_progress import write_spill

# Nobody sees outputs before the commit, so they are sent ahead of it only in requests worth their cost.
_SEND_AT = 512 << 10


class TransactionalCommitter:
    _driver: TaskDriver

    def __init__(self, context: WorkerContext, capacity: Capacity, producer: Producer, limit: MetadataLimit) -> None:
        self.timer = CommitTimer(context.settings.commit_interval)
        room = context.pace.allow(capacity.outbox_bytes)
        self.outbox = Outbox(_SEND_AT, room, self.timer.signal.set, lambda on: self._driver.task.hold(Hold.OUTBOX, on))
        self.stored: dict[Partition, Committed] = {}
        self.commits = 0
        self._context = context
        self._capacity = capacity
        self._producer = producer
        self._limit = limit
        self._last: dict[Partition, Progress] = {}
        self._in_transaction = False
        self._in_doubt = False  # Whether to commit even with nothing new, to learn if the producer has been fenced.
        self._next_commit_ended = asyncio.Event()

    def attach(self, driver: TaskDriver, stored: dict[Partition, Committed]) -> None:
        self._driver = driver
        self.stored = stored
        driver.background.start(self._run())

    def set_limits(self) -> None:
        pace = self._context.pace
        self.outbox.limit = pace.allow(self._capacity.outbox_bytes)
        if cache := self._driver.task.cache:
            cache.budget = self._capacity.cache_bytes
            cache.max_unsaved = pace.allow(cache.budget)

    def doubt(self, driver: TaskDriver) -> None:
        """Any owner in between has fenced its producer."""
        self._in_doubt = True
        self.timer.hurry()

    async def commit(self) -> None:
        self.timer.hurry()
        await self._next_commit_ended.wait()

    async def _run(self) -> None:
        ended = self._next_commit_ended
        try:
            while True:
                await self.timer.signal.wait()
                await anyio.lowlevel.checkpoint_if_cancelled()
                self.timer.signal.clear()
                if self.timer.due:
                    self.timer.begin()
                    ended, self._next_commit_ended = self._next_commit_ended, asyncio.Event()
                    await self._commit()
                    self.timer.end()
                    ended.set()
                else:
                    await self._send(self.outbox.take())
        finally:
            self.timer.begin()
            self.timer.end()
            ended.set()
            self._next_commit_ended.set()

    async def _send(self, batches: Mapping[Partition, Spool], state: int = 0) -> Mapping[Partition, int]:
        """`state` is the room that the changes among the batches took in the cache."""
        ends: Mapping[Partition, int] = {}
        if batches:
            self._in_transaction = True
            cache = self._driver.task.cache
            cramped = cache is not None and state > cache.max_unsaved // 2
            with self._context.pace.sending(self.outbox, self._capacity.outbox_bytes, state, cramped=cramped):
                ends = await self._producer.send(batches)
            self.set_limits()
        self.outbox.acknowledged()
        return ends

    async def _commit(self) -> None:
        cache = self._driver.task.cache
        state = cache.unsaved if cache else 0
        cuts, changelogs = self._driver.seal(self._limit.characters)
        ends = await self._send(self.outbox.take() | changelogs, state)
        changed = {at: cut for at, cut in cuts.items() if self._in_doubt or cut != self._last.get(at)}
        self._in_doubt = False
        if changed or self._in_transaction:
            offsets = {partition: await self._encode(partition, cut) for partition, cut in changed.items()}
            try:
                await self._producer.commit(offsets)
            except MetadataTooLarge as error:
                self._limit.lower(offsets, error)
                raise
            self.stored |= offsets
            self.commits += 1
            self._last = cuts
            self._in_transaction = False
        await self._driver.save({partition.topic: ends[partition] for partition in changelogs})

    async def _encode(self, partition: Partition, cut: Progress) -> Committed:
        """A finished record must never run again here, so a map that is too large is stored whole elsewhere."""
        detail = progress.encode_detail(cut)
        mark = self._context.topic_marks.of(partition)
        metadata = progress.encode(cut, detail, mark)
        if len(metadata) > self._limit.characters:
            spill = await self._spill(partition, detail)
            metadata = progress.encode(cut, spill, mark)
            if len(metadata) > self._limit.characters:
                metadata = progress.encode(cut, spill)
        if self._limit.characters < min(40, len(metadata)):
            raise BrokerError(
                "The broker takes too little commit metadata. Raise its offset.metadata.max.bytes to 128."
            )
        return Committed(cut.offset, metadata)

    async def _spill(self, partition: Partition, detail: bytes) -> Spill:
        group = self._context.settings.group
        limit = self._context.destinations.get(names.progress(group)).limit
        now = self._context.environment.wall()
        return await write_spill(self._producer, group, partition, detail, max_message_bytes=limit, now=now)

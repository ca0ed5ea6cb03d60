"""Commits for the tasks that need no transaction. They share one producer, and commit through the consumer."""

import asyncio
import logging
from collections.abc import Callable, Iterable
from functools import partial

from asyncstreams._broker.protocol import (
    Committed,
    Consumer,
    Fenced,
    MetadataTooLarge,
    Outgoing,
    Partition,
    Producer,
    Unavailable,
)
from asyncstreams._formats import progress
from asyncstreams._runtime.background import Background
from asyncstreams._runtime.commons import Commons
from asyncstreams._runtime.outbox import CommitTimer, Outbox
from asyncstreams._runtime.task import Task

log = logging.getLogger("asyncstreams")

_REPEATS = (1, 2, 4, 8, 16, 32)  # Seconds between the repeats that follow a commit with no answer.


class AtLeastOnceCommitter:
    def __init__(self, commons: Commons, consumer: Consumer, tasks: Callable[[], Iterable[Task]]) -> None:
        self.cadence = CommitTimer(commons.settings.commit_interval)
        self.stored: dict[Partition, Committed] = {}  # The last commit that the broker is known to have.
        self._commons = commons
        self._consumer = consumer
        self._tasks = tasks
        self._background = Background(self._broke)
        self._committing: asyncio.Task[None] | None = None
        self._repeating: asyncio.Task[None] | None = None
        self._producer: Producer | None = None
        self._flushes: list[asyncio.Future[None]] = []
        self._to_send = asyncio.Event()
        self._to_repeat: set[Partition] = set()
        self._closed = self.broken = False
        self.outbox = self._new_outbox()
        self._background.start(self._keep_sending())

    @property
    def settled(self) -> bool:
        """Whether every output has been acknowledged."""
        return not (self.outbox.size or self.outbox.sending)

    def resume(self) -> None:
        if self._committing is None and not self._closed:
            self._committing = self._background.start(self._keep_committing())

    async def suspend(self) -> None:
        """Ends any commit in progress, so that none is sent once partitions may have moved."""
        if committing := self._committing:
            self._committing = None
            committing.cancel()
            await asyncio.wait([committing])

    async def commit(self) -> None:
        """Commits what has finished by now, as soon as its outputs are acknowledged."""
        cuts = {task: task.cut() for task in self._tasks() if task.dirty}
        try:
            if cuts:
                await self._flush()
                await self._commons.outage.outlast(partial(self._store, cuts))
            cuts = {}
        except Fenced as error:
            log.info("A commit was turned down, and follows after the rebalance: %s", error)
        finally:
            for task in cuts:
                task.touch()

    async def discard(self) -> None:
        """Drops every output that is not acknowledged. The tasks that made them must be closed."""
        self.outbox = self._new_outbox()  # Before any wait: a task that starts meanwhile keeps the one that it finds.
        await self._halt()
        if not self._closed:
            self._background.start(self._keep_sending())

    async def close(self) -> None:
        self._closed = True
        await self._halt()

    async def _halt(self) -> None:
        self._committing = None
        try:
            await self._background.stop()
        finally:
            self.cadence.close()
            await self._drop_producer()

    def _new_outbox(self) -> Outbox:
        outbox = Outbox(0, self._to_send.set, self._hold)
        outbox.limit = self._commons.settings.buffer_bytes // 2
        return outbox

    def _hold(self, on: bool) -> None:
        for task in self._tasks():
            task.hold("outbox", on)

    def _broke(self, error: BaseException) -> None:
        self.broken = True
        self._commons.fail(error)

    async def _store(self, cuts: dict[Task, dict[Partition, progress.Progress]]) -> None:
        while offsets := self._encode(cuts):
            try:
                await self._consumer.commit(offsets)
            except MetadataTooLarge as error:
                lower_metadata_limit(self._commons, offsets, error)
            except (Unavailable, asyncio.CancelledError):
                self._expect_straggler()
                raise
            else:
                self.stored |= offsets
                self._to_repeat.difference_update(offsets)
                return

    def _expect_straggler(self) -> None:
        if self._repeating:
            self._repeating.cancel()
        self._repeating = self._background.start(self._repeat_commits())

    async def _repeat_commits(self) -> None:
        """A commit with no answer can land after later ones. With no new record, nothing would ever set that right."""
        for delay in _REPEATS:
            await asyncio.sleep(delay)
            for task in self._tasks():
                self._to_repeat.update(reader.partition for reader in task.readers)
                task.touch()

    def _encode(self, cuts: dict[Task, dict[Partition, progress.Progress]]) -> dict[Partition, Committed]:
        offsets = {
            partition: Committed(cut.offset, progress.encode_within(cut, self._commons.metadata_limit))
            for task, partitions in cuts.items()
            if not task.closed
            for partition, cut in partitions.items()
        }
        return {at: commit for at, commit in offsets.items() if commit != self.stored.get(at) or at in self._to_repeat}

    async def _keep_committing(self) -> None:
        while True:
            await self.cadence.signal.wait()
            self.cadence.signal.clear()
            self.cadence.begin()
            await self.commit()
            self.cadence.end()

    async def _flush(self) -> None:
        self._flushes.append(flushed := self._commons.loop.create_future())
        self._to_send.set()
        await flushed

    async def _keep_sending(self) -> None:
        outbox, commons = self.outbox, self._commons
        while True:
            await self._to_send.wait()
            if not (self._flushes or outbox.full):
                await asyncio.sleep(commons.environment.linger)
            self._to_send.clear()
            flushes, self._flushes = self._flushes, []
            if batches := outbox.take():
                await commons.outage.outlast(partial(self._send, batches))
            outbox.acknowledged()
            for flushed in flushes:
                if not flushed.done():
                    flushed.set_result(None)

    async def _send(self, batches: dict[Partition, list[Outgoing]]) -> None:
        """After a failure the whole of it is sent again, so each key repeats a suffix and its last write wins."""
        self._producer = self._producer or await self._commons.broker.producer()
        try:
            await self._producer.send(batches)
        except (Unavailable, Fenced) as error:
            await self._drop_producer()
            raise Unavailable(str(error)) from error

    async def _drop_producer(self) -> None:
        producer, self._producer = self._producer, None
        if producer:
            await producer.close()


def lower_metadata_limit(commons: Commons, offsets: dict[Partition, Committed], error: MetadataTooLarge) -> None:
    longest = max(len(commit.metadata) for commit in offsets.values())
    if not longest:
        raise error
    commons.metadata_limit = min(commons.metadata_limit, longest // 2)
    log.warning("The broker refused %d characters of commit metadata. Keeping to %d.", longest, commons.metadata_limit)

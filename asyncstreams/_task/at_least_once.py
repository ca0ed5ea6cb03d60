"""Commits for the tasks that need no transaction. They share one producer, and commit through the consumer."""

import asyncio
import logging
from functools import partial

import anyio

from asyncstreams._broker.protocol import (
    Committed,
    Consumer,
    Fenced,
    MetadataTooLarge,
    Partition,
    Unavailable,
)
from asyncstreams._core.outbox import Outbox
from asyncstreams._core.phase import Hold
from asyncstreams._core.task import Task
from asyncstreams._formats import progress
from asyncstreams._task.background import Background
from asyncstreams._task.committer import CommitTimer, MetadataLimit, Stale
from asyncstreams._task.context import WorkerContext
from asyncstreams._task.driver import TaskDriver
from asyncstreams._task.plain_producer import PlainProducer

log = logging.getLogger("asyncstreams")

_REPEATS = (1, 2, 4, 8, 16, 32)  # Seconds between the repeats that follow a commit with no answer.


class AtLeastOnceCommitter:
    def __init__(self, context: WorkerContext, consumer: Consumer, limit: MetadataLimit, chores: Background) -> None:
        self.timer = CommitTimer(context.settings.commit_interval)
        self.stored: dict[Partition, Committed] = {}
        self._context = context
        self._consumer = consumer
        self._limit = limit
        self._chores = chores
        self._attached: dict[Partition, Task] = {}
        self._producer = PlainProducer(context.broker)
        self._flushes: list[asyncio.Future[None]] = []
        self._to_send = asyncio.Event()
        self._to_repeat: set[Partition] = set()
        self._refused = False
        self._share = max(1, context.settings.buffer_bytes // 2)
        self._committing: anyio.TaskHandle[None] | None = None
        self._repeating: anyio.TaskHandle[None] | None = None
        self.outbox = self._new_outbox()
        self._sending = chores.start(self._keep_sending(self.outbox))

    @property
    def settled(self) -> bool:
        """Whether every output has been acknowledged."""
        return not (self.outbox.size or self.outbox.sending)

    @property
    def broken(self) -> bool:
        """Whether an error has ended commits. If it ended the sender, outputs are lost and none may follow."""
        return self._refused or self._sending.status is anyio.TaskHandle.Status.FINISHED

    def attach(self, driver: TaskDriver, stored: dict[Partition, Committed]) -> None:
        self._attached[driver.task.id] = driver.task
        for queue in driver.task.queues:
            self.stored.pop(queue.partition, None)
        self.stored |= stored
        driver.task.hold(Hold.OUTBOX, self.outbox.full)

    def set_limits(self) -> None:
        self.outbox.limit = self._context.pace.allow(self._share)

    def doubt(self, driver: TaskDriver) -> None:
        """The task keeps its work only if the stored progress is its own last commit."""
        if driver.task.dirty:
            driver.end(Stale("another worker may have run it meanwhile"))
        else:
            driver.task.hold(Hold.DOUBT, True)
            driver.background.start(self._verify(driver.task))

    async def commit(self) -> None:
        cuts = {task: task.cut() for task in self._tasks() if task.dirty and not self.broken}
        try:
            if cuts:
                await self._flush()
                await self._context.outage.outlast(partial(self._store, cuts))
            cuts = {}
        except Fenced as error:
            log.info("A commit was turned down, and follows after the rebalance: %s", error)
        except Exception:
            self._refused = True
            raise
        finally:
            for task in cuts:
                task.touch()

    def send_now(self) -> asyncio.Future[None]:
        """The future is done when the outputs so far have been acknowledged."""
        self._flushes.append(flushed := asyncio.get_running_loop().create_future())
        self._to_send.set()
        return flushed

    def resume(self) -> None:
        self._committing = self._committing or self._chores.start(self._keep_committing())

    async def suspend(self) -> None:
        """Ends any commit in progress, so that none is sent once partitions may have moved."""
        if committing := self._committing:
            self._committing = None
            committing.cancel()
            await committing.wait()

    async def discard(self) -> None:
        """Drops every output that is not acknowledged. The tasks that made them must be closed."""
        self.outbox = self._new_outbox()  # Before any wait: a task that starts meanwhile keeps the one that it finds.
        self._sending.cancel()
        await self._sending.wait()
        self._sending = self._chores.start(self._keep_sending(self.outbox))

    def _tasks(self) -> list[Task]:
        self._attached = {name: task for name, task in self._attached.items() if not task.closed}
        return list(self._attached.values())

    def _new_outbox(self) -> Outbox:
        return Outbox(0, self._context.pace.allow(self._share), self._to_send.set, self._hold)

    def _hold(self, on: bool) -> None:
        for task in self._tasks():
            task.hold(Hold.OUTBOX, on)

    async def _verify(self, task: Task) -> None:
        partitions = [queue.partition for queue in task.queues]
        stored = await self._context.outage.outlast(lambda: self._context.broker.committed(partitions))
        if any(stored.get(partition) != self.stored.get(partition) for partition in partitions):
            raise Stale("another worker has run it meanwhile")
        task.hold(Hold.DOUBT, False)

    async def _store(self, cuts: dict[Task, dict[Partition, progress.Progress]]) -> None:
        while offsets := self._encode(cuts):
            try:
                await self._consumer.commit(offsets)
            except MetadataTooLarge as error:
                self._limit.lower(offsets, error)
            except (Unavailable, asyncio.CancelledError):
                if self._repeating:
                    self._repeating.cancel()
                if self._tasks():  # The commit before a rebalance can outlast the worker's chores.
                    self._repeating = self._chores.start(self._repeat_commits())
                raise
            else:
                self.stored |= offsets
                self._to_repeat.difference_update(offsets)
                return

    async def _repeat_commits(self) -> None:
        """A commit with no answer can land after later ones. With no new record, nothing would ever set that right."""
        for delay in _REPEATS:
            await asyncio.sleep(delay)
            for task in self._tasks():
                self._to_repeat.update(queue.partition for queue in task.queues)
                task.touch()

    def _encode(self, cuts: dict[Task, dict[Partition, progress.Progress]]) -> dict[Partition, Committed]:
        limit, marks = self._limit.characters, self._context.topic_marks
        offsets = {
            partition: Committed(cut.offset, progress.encode_within(cut, limit, marks.of(partition)))
            for task, partitions in cuts.items()
            if not task.closed
            for partition, cut in partitions.items()
        }
        return {at: commit for at, commit in offsets.items() if commit != self.stored.get(at) or at in self._to_repeat}

    async def _keep_committing(self) -> None:
        while True:
            await self.timer.signal.wait()
            self.timer.signal.clear()
            self.timer.begin()
            try:
                await self.commit()
            finally:
                self.timer.end()

    async def _flush(self) -> None:
        await self.send_now()

    async def _keep_sending(self, outbox: Outbox) -> None:
        """After a failure a whole send is repeated, so each key repeats a suffix and its last write wins."""
        try:
            while True:
                await self._to_send.wait()
                if not (self._flushes or outbox.full):
                    await asyncio.sleep(self._context.environment.linger)
                await anyio.lowlevel.checkpoint_if_cancelled()
                self._to_send.clear()
                flushes, self._flushes = self._flushes, []
                if batches := outbox.take():
                    with self._context.pace.sending(outbox, self._share):
                        await self._context.outage.outlast(partial(self._producer.send, batches))
                    self.set_limits()
                outbox.acknowledged()
                for flushed in flushes:
                    if not flushed.done():
                        flushed.set_result(None)
        finally:
            await self._producer.close()

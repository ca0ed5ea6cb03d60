"""This worker's hold on one task, from its assignment until it moves.

Taking over is always the same: fence the last owner, read progress, restore, seek. Whenever the outcome of a
request is unknown, the task is thrown away and taken over again.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Protocol

from asyncstreams._api.errors import BrokerError
from asyncstreams._broker.protocol import (
    Committed,
    Consumer,
    Fenced,
    Fetched,
    MetadataTooLarge,
    OutOfRange,
    Partition,
    Producer,
    Unavailable,
)
from asyncstreams._formats import names
from asyncstreams._runtime.commons import Commons
from asyncstreams._runtime.plain import AtLeastOnceCommitter
from asyncstreams._runtime.program import LAST, make_shelf
from asyncstreams._runtime.reader import Reader
from asyncstreams._runtime.recovery import after_loss, recover
from asyncstreams._runtime.restore import Restore, Restoring
from asyncstreams._runtime.task import Start, Task
from asyncstreams._runtime.transactional import TransactionalCommitter
from asyncstreams._state.cache import State
from asyncstreams._state.sqlite import Corrupt
from asyncstreams._topics.layout import PARKED, Feed

log = logging.getLogger("asyncstreams")

_MAX_TAKEOVERS = 10  # In a row, with no commit between.


class Stale(Exception):
    """What the task knows no longer matches the broker."""


class Seat(Protocol):
    """What a tenure needs from the worker's membership."""

    consumer: Consumer
    plain: AtLeastOnceCommitter
    stable: asyncio.Event
    restores: asyncio.Semaphore
    directory: Path
    tables_loaded: Callable[[], Awaitable[None]]
    unstarted: dict[Partition, int]


class Tenure:
    def __init__(self, commons: Commons, seat: Seat, feeds: dict[Partition, Feed]) -> None:
        self.id, first = next(iter(feeds.items()))
        self.feeds = feeds
        self.stage = first.stage
        self.task: Task | None = None
        self.committer: TransactionalCommitter | None = None
        self.restoring: Restoring | None = None
        self.takeovers = 0
        self._commons = commons
        self._seat = seat
        self._readers: dict[Partition, Reader] = {}
        self._ending: asyncio.Future[BaseException] = commons.loop.create_future()

    async def run(self, files: asyncio.Lock) -> None:
        async with files:  # An earlier tenure of the task has them open until it has ended.
            await self._keep_taking_over()

    async def _keep_taking_over(self) -> None:
        strikes = 0
        while not self._commons.stopping.is_set():
            async with AsyncExitStack() as stack:
                await self._commons.outage.outlast(lambda: self._take_over(stack))
                reason = await self._ending
                committed = self.committer is not None and self.committer.commits > 0
            if not isinstance(reason, Stale | Fenced | Unavailable | MetadataTooLarge | Corrupt):
                raise reason
            strikes = 0 if committed or isinstance(reason, Stale) else strikes + 1
            if strikes >= _MAX_TAKEOVERS:
                raise BrokerError(
                    f"Task {self.id} was taken over {strikes} times in a row and never committed. Is another app or "
                    f"cluster of workers using the group {self._commons.settings.group}? The last error: {reason}"
                )
            log.warning("Task %s starts again from its last commit: %s", self.id, reason)
            await asyncio.sleep(0.05 * strikes**2)

    def end(self, reason: BaseException) -> None:
        """Closes the task at once. `run` takes it over again if the reason allows."""
        if task := self.task:
            self.task, self._readers = None, {}
            task.close()
            for partition in self.feeds:
                self._seat.consumer.pause(partition)
            if not self._ending.done():
                self._ending.set_result(reason)

    def receive(self, fetched: Fetched) -> None:
        if self.task is None:
            return
        reader = self._readers[fetched.partition]
        if fetched.out_of_range:
            self.task.background.start(self._find_footing(reader, fetched.position))
        else:
            self.task.receive(reader, fetched)

    def carry_on(self, *, unbroken: bool) -> None:
        """The task is still this worker's after a rebalance. Unless `unbroken`, another may have had it meanwhile."""
        if (task := self.task) is None:
            return
        self.divide()
        if task.timeline:
            task.timeline.follow_layout()
        for reader in task.readers:
            reader.seek(self._seat.consumer, reader.position)
        if not unbroken:
            self._doubt(task)
        task.hold("rebalance", False)

    def divide(self) -> None:
        """Sets the task's share of the worker's memory."""
        settings, tasks = self._commons.settings, self._commons.buffer.tasks
        stateful = sum(own for stage, (own, _) in self._commons.tasks_per_stage.items() if stage.stores or stage.parks)
        if self.committer:
            self.committer.outbox.limit = max(1, settings.buffer_bytes // (2 * tasks))
        if self.task and self.task.state:
            self.task.state.budget = max(4096, settings.cache_bytes // max(1, stateful))

    async def _take_over(self, stack: AsyncExitStack) -> None:
        commons, seat = self._commons, self._seat
        await stack.aclose()  # Whatever an attempt that the broker cut short has left.
        await seat.tables_loaded()
        producer = await self._fence(stack) if self.stage.transactional else None
        starts, stored = await recover(commons, self.feeds, seat.unstarted)
        state = await self._restore(stack)
        if state and not state.complete:
            self._report_lost_offsets(starts, stored)
        self._ending = commons.loop.create_future()
        self.committer = TransactionalCommitter(commons, producer, stored) if producer else None
        through = self.committer or seat.plain
        self.task = task = Task(commons, seat.consumer, starts, state, (through.outbox, through.cadence), self.end)
        stack.push_async_callback(self._close, task)
        if self.committer:
            self.committer.task = task
            task.background.start(self.committer.run())
        else:
            seat.plain.stored = {each: commit for each, commit in seat.plain.stored.items() if each not in self.feeds}
            seat.plain.stored |= stored
            task.hold("outbox", seat.plain.outbox.full)
        self._readers = {reader.partition: reader for reader in task.readers}
        self.takeovers += 1
        self.divide()
        for reader in task.readers:
            reader.seek(seat.consumer, reader.position)
        if commons.stopping.is_set():
            task.drain()
        task.hold("rebalance", not seat.stable.is_set())

    def _report_lost_offsets(self, starts: list[Start], stored: dict[Partition, Committed]) -> None:
        for partition, feed, progress, _ in starts:
            if partition not in stored and not feed.replays:
                log.warning(
                    "%s has no committed offset, though its task has state. Going on from %d. Unless this input is "
                    "new, the group's offsets have expired or were deleted, and records may count twice or not at all.",
                    partition,
                    progress.offset,
                )

    async def _close(self, task: Task) -> None:
        self.end(Stale("it is no longer this worker's"))
        await task.background.stop()

    async def _fence(self, stack: AsyncExitStack) -> Producer:
        """Takes the transactional id of every input, since an earlier deploy may have gone by another of them."""
        commons, seat = self._commons, self._seat
        await seat.stable.wait()
        while self.takeovers and not await seat.consumer.confirm():  # A zombie must not fence its successor.
            await asyncio.sleep(0.1)
            await seat.stable.wait()
        inputs = [partition for partition, feed in self.feeds.items() if not feed.replays]
        first, *others = (names.transactional_id(commons.settings.group, *partition) for partition in inputs)
        for other in others:
            await (await commons.broker.producer(other)).close()
        producer = await commons.broker.producer(first)
        stack.push_async_callback(producer.close)
        return producer

    async def _restore(self, stack: AsyncExitStack) -> State | None:
        commons = self._commons
        shelves = list(commons.programs[self.stage].shelves.values())
        if self.stage.parks:
            shelves.append(
                make_shelf(commons, PARKED, names.parked(commons.settings.group, self.id.topic), LAST, cold=True)
            )
        if not shelves:
            return None
        restore = Restore(
            commons, self.id, shelves, self._seat.directory / f"{self.id.topic[:200]}-{self.id.number}.sqlite"
        )
        stack.push_async_callback(lambda: asyncio.shield(commons.offload(restore.disk.close)))
        self.restoring = restore.progress
        try:
            async with self._seat.restores:
                return await restore.run()
        except (Corrupt, OutOfRange) as error:
            raise Unavailable(f"The restore of {self.id} must start again: {error}") from None
        finally:
            self.restoring = None

    def _doubt(self, task: Task) -> None:
        if self.committer:  # Any owner in between has fenced its producer.
            self.committer.in_doubt = True
            self.committer.cadence.hurry()
        elif task.dirty:
            self.end(Stale("another worker may have run it meanwhile"))
        else:
            task.hold("doubt", True)
            task.background.start(self._verify(task))

    async def _verify(self, task: Task) -> None:
        """A plain task keeps its work only if the stored progress is its own last commit."""
        commons, known = self._commons, self._seat.plain.stored
        stored = await commons.outage.outlast(lambda: commons.broker.committed(list(self.feeds)))
        if any(stored.get(partition) != known.get(partition) for partition in self.feeds):
            raise Stale("another worker has run it meanwhile")
        task.hold("doubt", False)

    async def _find_footing(self, reader: Reader, missing: int) -> None:
        commons, partition = self._commons, reader.partition
        broker, outlast = commons.broker, commons.outage.outlast
        first = (await outlast(lambda: broker.start_offsets([partition])))[partition]
        end = (await outlast(lambda: broker.end_offsets([partition], committed=False)))[partition]
        if missing >= first:  # The log was shorter than that, even if it has grown since.
            self._seat.unstarted.pop(partition, None)
            raise Stale(f"{partition} was cut short or made again, and did not hold its position {missing}")
        if (position := reader.tracker.first_needed(reader.position)) < first:
            if reader.feed.is_internal:  # Going on could call a key's later records ahead of those that are parked.
                raise Stale(f"{partition} was trimmed after another worker's commit")
            position = after_loss(commons.settings, reader.feed, partition, position, first, end)
        reader.seek(self._seat.consumer, position)

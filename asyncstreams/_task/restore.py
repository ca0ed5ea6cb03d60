"""Brings a task's local state up to the end of its changelogs."""

import asyncio
import logging
from collections.abc import Awaitable
from contextlib import aclosing, nullcontext
from dataclasses import dataclass
from pathlib import Path

from asyncstreams._broker.protocol import Fetched, Partition
from asyncstreams._formats import Unreadable, rows
from asyncstreams._formats.rows import PARKED_RECORD
from asyncstreams._state.cache import Changes, StateCache
from asyncstreams._state.keyed import StoreInfo
from asyncstreams._state.local import LocalState
from asyncstreams._state.sqlite import Bookmark, Corrupt, SqliteStore
from asyncstreams._task.context import WorkerContext
from asyncstreams._topics.layout import CHECKPOINTS

log = logging.getLogger("asyncstreams")

_ROWS_A_WRITE = 16_384
_BYTES_A_WRITE = 4 << 20
# A short restore is all round trips, so any number run at once, each in little memory. Longer ones take turns.
_SHORT = 20_000  # Offsets.
_BYTES_A_SHORT_WRITE = 64 << 10


@dataclass
class Restoring:
    """How far a restore is, in changelog offsets."""

    done: int = 0
    total: int = 0


class Restore:
    def __init__(self, context: WorkerContext, task: Partition, stores: list[StoreInfo], path: Path) -> None:
        self.disk = SqliteStore(path)
        self.progress = Restoring()
        self._context = context
        self._task = task
        self._stores = {Partition(store.topic, task.number): store for store in stores}
        self._logged = asyncio.get_running_loop().time()

    async def run(self, turns: asyncio.Semaphore) -> LocalState:
        """The caller has fenced the last owner, so the changelogs' ends are final."""
        context = self._context
        offload = context.offload
        partitions = list(self._stores)
        saved, ends = await self.open()
        began = context.environment.wall()
        self.progress.total = sum(ends[each] - saved[each].position for each in partitions)
        async with turns if self.progress.total > _SHORT else nullcontext():
            for partition in partitions:
                await self._catch_up(partition, saved[partition].position, ends[partition], saved[partition].at)
        await offload(self.disk.write, {}, {each.topic: bookmark(context, each.topic, ends[each]) for each in ends})
        if self.progress.total > len(partitions):
            seconds = (context.environment.wall() - began) / 1000
            log.info("Restored %s from %s changelog offsets in %.1f s", self._task, f"{self.progress.total:,}", seconds)
        cache = StateCache(self._stores.values(), empty=await offload(self.disk.is_empty))
        if any(store.is_map for store in self._stores.values()):
            cache.large_keys = context.large_keys
        return LocalState(cache, self.disk, offload, await offload(self.disk.count, PARKED_RECORD))

    async def open(self) -> tuple[dict[Partition, Bookmark], dict[Partition, int]]:
        """Opens the file, emptied if it cannot be trusted. Returns where to read each changelog from, and its end."""
        context = self._context
        partitions = list(self._stores)
        for partition in partitions:
            if self._stores[partition].name == CHECKPOINTS:
                await context.topics.extend(partition)
        starts, ends = await asyncio.gather(
            context.broker.start_offsets(partitions), context.broker.end_offsets(partitions, committed=False)
        )
        fresh = {each: bookmark(context, each.topic, starts[each]) for each in partitions}
        saved = await self._open(starts, ends)
        return {each: saved.get(each.topic, fresh[each]) for each in partitions}, ends

    async def _open(self, starts: dict[Partition, int], ends: dict[Partition, int]) -> dict[str, Bookmark]:
        offload = self._context.offload
        try:
            saved = await offload(self.disk.open)
            problem = next(filter(None, (self._distrust(topic, saved[topic], starts, ends) for topic in saved)), None)
        except Corrupt as error:
            problem = str(error)
        if problem is None:
            return saved
        log.warning("Rebuilding the local state of %s from its changelogs. %s", self._task, problem)
        await offload(self.disk.remove)
        return await offload(self.disk.open)

    def _distrust(
        self, topic: str, saved: Bookmark, starts: dict[Partition, int], ends: dict[Partition, int]
    ) -> str | None:
        topics = self._context.topics
        partition = Partition(topic, self._task.number)
        if partition not in ends or topics.token(topic) != saved.token:
            return f"It belongs to an earlier {topic}, or to another grace."
        if not starts[partition] <= saved.position <= ends[partition]:
            return f"Its position is outside {topic}."
        kept_for = tombstones_kept(self._context, topic)
        if self._context.environment.wall() - saved.at > kept_for and ends[partition] > saved.position + 1:
            return f"It is older than the delete.retention.ms of {topic}, and may have missed deletions."
        return None

    async def _catch_up(self, partition: Partition, start: int, end: int, since: int) -> None:
        """Reads the next batch while the disk thread writes the last."""
        context = self._context
        changes: Changes = {}
        size = 0
        most = _BYTES_A_WRITE if self.progress.total > _SHORT else _BYTES_A_SHORT_WRITE
        position = start
        writing: Awaitable[None] | None = None
        if start >= end:
            return
        async with aclosing(context.broker.read(partition, start, end)) as batches:
            async for fetched in batches:
                size += read_changes(self._stores[partition], fetched, changes)
                self._report(min(fetched.position, end) - position)
                position = min(fetched.position, end)
                if len(changes) >= _ROWS_A_WRITE or size >= most:
                    await (writing or asyncio.sleep(0))
                    reached = bookmark(context, partition.topic, position)._replace(at=since)
                    writing = context.offload(self.disk.write, changes, {partition.topic: reached})
                    changes = {}
                    size = 0
                await asyncio.sleep(0)
        await (writing or asyncio.sleep(0))
        await context.offload(self.disk.write, changes, {partition.topic: bookmark(context, partition.topic, end)})

    def _report(self, offsets: int) -> None:
        self.progress.done += offsets
        if (now := asyncio.get_running_loop().time()) > self._logged + 5:
            self._logged = now
            log.info("Restoring %s: %d%%", self._task, 100 * self.progress.done // max(1, self.progress.total))


def read_changes(store: StoreInfo, fetched: Fetched, changes: Changes) -> int:
    """Adds a changelog's records to `changes`, and returns their size."""
    size = 0
    for record in fetched.records:
        value = record.value
        try:
            key, sub = rows.decode_key(record.key)
            row = None if value is None else rows.decode_row(value)
        except Unreadable as error:
            raise Unreadable(f"{fetched.partition} at offset {record.offset}: {error}") from None
        changes[key, store.slot(sub) if sub else store.prefix] = rows.shifted(row, store.shift) if store.shift else row
        size += len(value or b"")
    return size


def tombstones_kept(context: WorkerContext, topic: str) -> int:
    """For how many milliseconds a changelog remembers that a key was deleted."""
    return int(context.topics.configs[topic].get("delete.retention.ms", 86_400_000))


def bookmark(context: WorkerContext, topic: str, position: int) -> Bookmark:
    return Bookmark(context.topics.token(topic), position, context.environment.wall())

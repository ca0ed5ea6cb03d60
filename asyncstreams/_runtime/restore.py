"""Brings a task's local state up to the end of its changelogs, and keeps global tables current."""

import asyncio
import logging
from collections.abc import Awaitable
from contextlib import aclosing
from dataclasses import dataclass
from pathlib import Path

from asyncstreams._broker.protocol import Partition
from asyncstreams._formats import Unreadable, rows
from asyncstreams._formats.rows import PARKED_RECORD
from asyncstreams._runtime.commons import Commons
from asyncstreams._state.cache import Changes, State
from asyncstreams._state.global_store import GlobalStore
from asyncstreams._state.keyed import StoreInfo
from asyncstreams._state.sqlite import Checkpoint, Corrupt, SqliteStore

log = logging.getLogger("asyncstreams")

_ROWS_A_WRITE = 16_384
_BYTES_A_WRITE = 4 << 20


@dataclass
class Restoring:
    """How far a restore is, in changelog offsets."""

    done: int = 0
    total: int = 0


class Restore:
    def __init__(self, commons: Commons, task: Partition, shelves: list[StoreInfo], path: Path) -> None:
        self.disk = SqliteStore(path)
        self.progress = Restoring()
        self._commons = commons
        self._task = task
        self._shelves = {Partition(shelf.topic, task.number): shelf for shelf in shelves}
        self._logged = commons.loop.time()

    async def run(self) -> State:
        """The caller has fenced the last owner, so the changelogs' ends are final."""
        commons, partitions, offload = self._commons, list(self._shelves), self._commons.offload
        starts = await commons.broker.start_offsets(partitions)
        ends = await commons.broker.end_offsets(partitions, committed=False)
        began, saved = commons.environment.wall(), await self._open(starts, ends)
        positions = {each: saved[each.topic].position if each.topic in saved else starts[each] for each in partitions}
        self.progress.total = sum(ends[each] - positions[each] for each in partitions)
        for partition in partitions:
            since = saved[partition.topic].at if partition.topic in saved else began
            await self._catch_up(partition, positions[partition], ends[partition], since)
        await offload(self.disk.write, {}, {each.topic: checkpoint(commons, each.topic, ends[each]) for each in ends})
        if self.progress.total > len(partitions):
            seconds = (commons.environment.wall() - began) / 1000
            log.info("Restored %s from %s changelog offsets in %.1f s", self._task, f"{self.progress.total:,}", seconds)
        state = State(self._shelves.values(), self.disk, offload, empty=await offload(self.disk.is_empty))
        state.parked = await offload(self.disk.count, PARKED_RECORD)
        return state

    async def _open(self, starts: dict[Partition, int], ends: dict[Partition, int]) -> dict[str, Checkpoint]:
        offload = self._commons.offload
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
        self, topic: str, saved: Checkpoint, starts: dict[Partition, int], ends: dict[Partition, int]
    ) -> str | None:
        topics, partition = self._commons.topics, Partition(topic, self._task.number)
        if partition not in ends or topics.token(topic) != saved.token:
            return f"It belongs to an earlier {topic}, or to another grace."
        if not starts[partition] <= saved.position <= ends[partition]:
            return f"Its position is outside {topic}."
        kept_for = int(topics.configs[topic].get("delete.retention.ms", 86_400_000))
        if self._commons.environment.wall() - saved.at > kept_for and ends[partition] > saved.position + 1:
            return f"It is older than the delete.retention.ms of {topic}, and may have missed deletions."
        return None

    async def _catch_up(self, partition: Partition, start: int, end: int, since: int) -> None:
        """Reads the next batch while the disk thread writes the last."""
        commons, shelf = self._commons, self._shelves[partition]
        changes: Changes = {}
        size, position = 0, start
        writing: Awaitable[None] | None = None
        if start >= end:
            return
        async with aclosing(commons.broker.read(partition, start, end)) as batches:
            async for fetched in batches:
                try:
                    for record in fetched.records:
                        (key, sub), value = rows.decode_key(record.key), record.value
                        row = None if value is None else rows.decode_row(value)
                        changes[key, shelf.slot(sub) if sub else shelf.prefix] = (
                            rows.shifted(row, shelf.shift) if shelf.shift else row
                        )
                        size += len(value or b"")
                except Unreadable as error:
                    raise Unreadable(f"{partition} at offset {record.offset}: {error}") from None
                self._report(min(fetched.position, end) - position)
                position = min(fetched.position, end)
                if len(changes) >= _ROWS_A_WRITE or size >= _BYTES_A_WRITE:
                    await (writing or asyncio.sleep(0))
                    reached = checkpoint(commons, partition.topic, position)._replace(at=since)
                    writing = commons.offload(self.disk.write, changes, {partition.topic: reached})
                    changes, size = {}, 0
                await asyncio.sleep(0)
        await (writing or asyncio.sleep(0))
        await commons.offload(self.disk.write, changes, {partition.topic: checkpoint(commons, partition.topic, end)})

    def _report(self, offsets: int) -> None:
        self.progress.done += offsets
        if (now := self._commons.loop.time()) > self._logged + 5:
            self._logged = now
            log.info("Restoring %s: %d%%", self._task, 100 * self.progress.done // max(1, self.progress.total))


def checkpoint(commons: Commons, topic: str, position: int) -> Checkpoint:
    return Checkpoint(commons.topics.token(topic), position, commons.environment.wall())


async def follow(commons: Commons, table: GlobalStore, partition: Partition, loaded: asyncio.Event) -> None:
    """Reads one partition of a global table for good. Sets `loaded` on reaching the end that it had at first."""
    broker, outlast = commons.broker, commons.outage.outlast
    committed = commons.settings.isolation_level == "read_committed"
    position = (await outlast(lambda: broker.start_offsets([partition])))[partition]
    end = (await outlast(lambda: broker.end_offsets([partition], committed=committed)))[partition]
    if position >= end:
        loaded.set()
    async with aclosing(broker.read(partition, position, None, committed=committed)) as batches:
        async for fetched in batches:
            await table.take_in((record.key, record.value) for record in fetched.records)
            if fetched.position >= end:
                loaded.set()

"""A copy of a task's state that follows its changelogs while another worker runs the task.

It reads only what is committed, and writes the very file that a takeover here would open. So a takeover is the same
with or without it, and merely finds little left to restore.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from pathlib import Path

import anyio

from asyncstreams._broker.protocol import Fetched, OutOfRange, Partition
from asyncstreams._core.phase import Life, Phase
from asyncstreams._state.cache import Changes
from asyncstreams._state.keyed import StoreInfo
from asyncstreams._state.sqlite import Bookmark, Corrupt
from asyncstreams._task.background import background
from asyncstreams._task.committer import Stale
from asyncstreams._task.context import WorkerContext
from asyncstreams._task.restore import Restore, read_changes, tombstones_kept

log = logging.getLogger("asyncstreams")

_WARM_WITHIN = 2000  # A copy has caught up if it holds all that was committed this many milliseconds ago.


class Tail:
    """How far the copy of one changelog partition is. A busy changelog's end moves on, so it is chased in laps."""

    def __init__(self, saved: Bookmark, end: int, now: int) -> None:
        self.bookmark = saved
        self.end = end
        self.caught_up = False  # Whether it ever has.
        self._goal: tuple[int, int] | None = (end, now)  # An end that it has yet to reach, and when that was the end.
        self._lapped = False
        self.note_end(end, now)

    @property
    def lag(self) -> int:
        return max(0, self.end - self.bookmark.position)

    def is_warm(self, now: int) -> bool:
        return not self.lag or (self._lapped and now - self.bookmark.at < _WARM_WITHIN)

    def advance(self, fetched: Fetched, now: int) -> None:
        self.bookmark = self.bookmark._replace(position=fetched.position)
        self.note_end(fetched.end, now)

    def note_end(self, end: int, now: int) -> None:
        self.end = max(self.end, end)
        goal = self._goal if self.lag else (self.end, now)
        if goal and self.bookmark.position >= goal[0]:
            self.bookmark = self.bookmark._replace(at=goal[1])
            self._lapped = True
            self._goal = None
        if self.lag and self._goal is None:
            self._goal = (self.end, now)
        self.caught_up |= self.is_warm(now)


class Follower:
    def __init__(
        self, context: WorkerContext, task: Partition, stores: list[StoreInfo], path: Path, turn: asyncio.Lock
    ) -> None:
        """Followers share `turn`, so only one batch is decoded at a time, and running tasks get at the disk between."""
        self.id = task
        self.life = Life(Phase.FOLLOWING)
        self.tails: dict[Partition, Tail] = {}  # Empty until the file is open.
        self._context = context
        self._stores = {Partition(store.topic, task.number): store for store in stores}
        self._restore = Restore(context, task, stores, path)
        self.disk = self._restore.disk
        self._turn = turn
        self._scope = anyio.CancelScope()

    @property
    def lag(self) -> int | None:
        return sum(tail.lag for tail in self.tails.values()) if self.tails else None

    @property
    def warm(self) -> bool:
        now = self._context.environment.wall()
        return bool(self.tails) and all(tail.is_warm(now) for tail in self.tails.values())

    async def run(self, files: asyncio.Lock, tables_loaded: Callable[[], Awaitable[None]]) -> None:
        with self._scope:
            await tables_loaded()  # The task could not run here before that.
            async with files:
                while True:
                    await self._follow_once()
                    await asyncio.sleep(1)

    def stop(self) -> None:
        self._scope.cancel()

    async def _follow_once(self) -> None:
        context = self._context
        try:
            await context.outage.outlast(self._open)
            await self._read_all()
        except (Corrupt, OutOfRange, Stale) as error:
            log.warning("The standby copy of %s starts again: %s", self.id, error)
            self.tails = {}
            await context.offload(self.disk.remove)
        finally:
            with anyio.CancelScope(shield=True):
                await context.offload(self.disk.close)

    async def _open(self) -> None:
        now = self._context.environment.wall()
        saved, ends = await self._restore.open()
        self.tails = {partition: Tail(saved[partition], ends[partition], now) for partition in self._stores}

    async def _read_all(self) -> None:
        """Ends only by an error."""
        failures: asyncio.Queue[BaseException] = asyncio.Queue()
        async with background(failures.put_nowait) as readers:
            for partition, tail in self.tails.items():
                readers.start(self._read(partition, tail))
            raise await failures.get()

    async def _read(self, partition: Partition, tail: Tail) -> None:
        context = self._context
        reading = context.broker.read(partition, tail.bookmark.position, None, committed=True)
        async with aclosing(reading) as batches:
            async for fetched in batches:
                now = context.environment.wall()
                # Half the time, since a batch may be as much older than the moment at which it is seen here.
                if tail.caught_up and now - tail.bookmark.at > tombstones_kept(context, partition.topic) / 2:
                    raise Stale(f"It was behind {partition} for so long that it may have missed deletions.")
                async with self._turn:
                    await anyio.lowlevel.checkpoint_if_cancelled()
                    await self._write(tail, fetched, now)

    async def _write(self, tail: Tail, fetched: Fetched, seen_at: int) -> None:
        changes: Changes = {}
        read_changes(self._stores[fetched.partition], fetched, changes)
        tail.advance(fetched, seen_at)
        await self._context.offload(self.disk.write, changes, {fetched.partition.topic: tail.bookmark})

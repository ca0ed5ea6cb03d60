"""Answers requests from this worker's own files, which hold exactly what is committed."""

import asyncio
from collections.abc import Callable
from typing import Any, TypeVar

from asyncstreams._api.errors import AsyncStreamsError, NotLocal, UsageError
from asyncstreams._broker.protocol import Partition
from asyncstreams._formats.queries import LONGEST_REPLY, Get, Request, Rows
from asyncstreams._formats.rows import Row
from asyncstreams._plan import Stage
from asyncstreams._state.keyed import StoreInfo
from asyncstreams._state.scanning import read_page
from asyncstreams._state.sqlite import Corrupt, SqliteStore
from asyncstreams._task.program import Program
from asyncstreams._worker.worker import Worker

T = TypeVar("T")

_GETS_AT_ONCE = 8


class LocalReads:
    """A commit shares the disk thread with these. It waits for one page and a few keys at most."""

    def __init__(self, worker: Worker) -> None:
        self.page_turn = asyncio.Lock()
        self._get_turns = asyncio.Semaphore(_GETS_AT_ONCE)
        self._worker = worker

    def find(self, name: str) -> tuple[Program, StoreInfo]:
        for program in self._worker.programs.values():
            if name in program.stores:
                return program, program.stores[name]
        raise UsageError(f"This topology has no store or table called {name}.")

    def tasks_of(self, stage: Stage) -> list[Partition]:
        """All of the group's, by number."""
        return self._worker.context.topics.layout.partitions(stage.topics[:1])

    async def answer(self, request: Request) -> Rows:
        """Raises `NotLocal` unless the partitions run here."""
        program, store = self.find(request.store)
        if isinstance(request, Get):
            return await self._get(program.stage, store, request)
        bounds = (request.start, request.end, request.whole_keys)
        async with self.page_turn:
            page, time = await self._read(program.stage, request.partition, read_page, store.prefix, *bounds)
        return Rows(page.rows, time, page.resume)

    async def _get(self, stage: Stage, store: StoreInfo, request: Get) -> Rows:
        for number in request.partitions:
            async with self._get_turns:
                rows, time = await self._read(stage, number, _rows_of_key, store, request.key)
            if rows:
                return Rows(rows, time)
        return Rows([], 0)

    async def _read(self, stage: Stage, number: int, read: Callable[..., T], *arguments: Any) -> tuple[T, int]:
        """A task's file is closed on the disk thread too, and so only after a read that found the task open."""
        membership = self._worker.membership
        task = Partition(stage.topics[0], number)
        lifecycle = membership.lifecycles.get(task)
        driver = lifecycle.driver if lifecycle else None
        if driver is None or driver.state is None:
            where = "is still restoring" if lifecycle else "has moved to another worker"
            raise NotLocal(f"The partition {task} {where}.", membership.owner(task))
        time = driver.task.event_time.clock.time if driver.task.event_time else 0
        try:
            return await driver.state.offload(read, driver.state.disk, *arguments), time
        except Corrupt as error:
            driver.end(error)
            raise NotLocal(f"{error} It is being rebuilt.", membership.owner(task)) from None


def _rows_of_key(disk: SqliteStore, store: StoreInfo, key: bytes) -> list[tuple[bytes, bytes, Row]]:
    """Measures them first, since a map can be far larger than a reply."""
    size = disk.size_where("key = ? AND slot >= ? AND slot < ?", key, store.prefix, store.prefix[:-1] + b"\1")
    if size > LONGEST_REPLY:
        raise AsyncStreamsError(
            f"The key has {size:,} bytes in {store.name}, and remote=True gets at most {LONGEST_REPLY:,}. "
            "Read a large map with scan."
        )
    return disk.load_under([key], store.prefix) if size else []

"""The tasks' files in a worker's folder: who has each open, and the deletion of those that nothing uses."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

from asyncstreams._broker.protocol import Partition
from asyncstreams._environment import Offload
from asyncstreams._state.directory import StateDirectory
from asyncstreams._state.sqlite import SqliteStore

log = logging.getLogger("asyncstreams")


class TaskFiles:
    def __init__(self, directory: StateDirectory, offload: Offload) -> None:
        self._directory = directory
        self._offload = offload
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._unused_since: dict[str, float] = {}

    def path(self, task: Partition) -> Path:
        return self._directory.path / _name(task)

    def lock(self, task: Partition) -> asyncio.Lock:
        """For a lifecycle or a follower to hold until it has ended. An earlier one may still have the file open."""
        self._unused_since.pop(_name(task), None)
        return self._locks[_name(task)]

    async def sweep(self, kept_for: float, others: Collection[Path]) -> None:
        """Deletes the files that sweeps have found unused for `kept_for` seconds, but for `others`."""
        now = asyncio.get_running_loop().time()
        for path in await self._offload(_task_files, self._directory.path):
            if path in others or self._locks[path.name].locked():
                self._unused_since.pop(path.name, None)
            elif now >= self._unused_since.setdefault(path.name, now) + kept_for:
                del self._unused_since[path.name]
                log.info("Deleting %s, which this worker has not used for %.0f s", path, kept_for)
                await self._offload(SqliteStore(path).remove)


def _name(task: Partition) -> str:
    return f"{task.topic[:200]}-{task.number}.sqlite"


def _task_files(directory: Path) -> list[Path]:
    return sorted(directory.glob("*-[0-9]*.sqlite"))

"""The tasks' files in a worker's folder: who has each open, and the deletion of those that nothing uses."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

from asyncstreams._broker.protocol import Partition
from asyncstreams._environment import Offload
from asyncstreams._state.sqlite import SqliteStore

log = logging.getLogger("asyncstreams")


class TaskFiles:
    def __init__(self, directory: Path, offload: Offload) -> None:
        self._directory = directory
        self._offload = offload
        self._locks: defaultdict[Path, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._unused_since: dict[Path, float] = {}

    def path(self, task: Partition) -> Path:
        return self._directory / f"{task.topic[:200]}-{task.number}.sqlite"

    def lock(self, task: Partition) -> asyncio.Lock:
        """For a lifecycle or a follower to hold until it has ended. An earlier one may still have the file open."""
        self._unused_since.pop(self.path(task), None)
        return self._locks[self.path(task)]

    async def sweep(self, kept_for: float, others: Collection[Path]) -> None:
        """Deletes the files that sweeps have found unused for `kept_for` seconds, but for `others`."""
        now = asyncio.get_running_loop().time()
        for path in await self._offload(self._list):
            if path in others or self._locks[path].locked():
                self._unused_since.pop(path, None)
            elif now >= self._unused_since.setdefault(path, now) + kept_for:
                del self._unused_since[path]
                log.info("Deleting %s, which this worker has not used for %.0f s", path, kept_for)
                await self._offload(SqliteStore(path).remove)

    def _list(self) -> list[Path]:
        return sorted(self._directory.glob("*-[0-9]*.sqlite"))

"""What the two kinds of committer have in common."""

import asyncio
import logging
import math
from typing import Protocol

from asyncstreams._broker.protocol import Committed, MetadataTooLarge, Partition
from asyncstreams._core.outbox import Outbox
from asyncstreams._task.driver import TaskDriver

log = logging.getLogger("asyncstreams")


class Stale(Exception):
    """What a task knows no longer matches the broker, so it must be taken over again."""


class CommitTimer:
    """Says when to commit: an interval after the last time, and only if something has changed."""

    def __init__(self, interval: float) -> None:
        self.due = False
        self.began: float | None = None  # When the commit that is under way did.
        self.signal = asyncio.Event()
        self._interval = interval
        self._loop = asyncio.get_running_loop()
        self._last = -math.inf
        self._timer: asyncio.TimerHandle | None = None

    def changed(self) -> None:
        if self._timer is None and not self.due:
            self._timer = self._loop.call_at(max(self._loop.time(), self._last + self._interval), self.hurry)

    def commit_in(self, seconds: float) -> None:
        """Sets the time of the next commit, but to no more than an interval from now."""
        if self._timer:
            self._timer.cancel()
        self._timer = self._loop.call_later(min(seconds, self._interval), self.hurry)

    def hurry(self) -> None:
        self.due = True
        self.signal.set()

    def begin(self) -> None:
        """A commit is beginning, or there will be no more."""
        if self._timer:
            self._timer.cancel()
        self._timer = None
        self.began = self._last = self._loop.time()
        self.due = False

    def end(self) -> None:
        self.began = None


class Committer(Protocol):
    outbox: Outbox
    timer: CommitTimer
    stored: dict[Partition, Committed]  # The last commits that the broker is known to have.

    def attach(self, driver: TaskDriver, stored: dict[Partition, Committed]) -> None:
        """Starts to commit for a task that was taken over at `stored`."""

    def set_limits(self) -> None:
        """Gives the outbox and the state their shares of the worker's memory, as far as its pace allows."""

    def doubt(self, driver: TaskDriver) -> None:
        """Finds out whether another worker has had the task meanwhile, and ends it if so."""

    async def commit(self) -> None:
        """Commits what has finished by now, as far as the broker allows."""


class MetadataLimit:
    """The broker does not tell its `offset.metadata.max.bytes`, so it is found by being refused."""

    def __init__(self) -> None:
        self.characters = 4096

    def lower(self, offsets: dict[Partition, Committed], error: MetadataTooLarge) -> None:
        longest = max(len(commit.metadata) for commit in offsets.values())
        if not longest:
            raise error
        self.characters = min(self.characters, longest // 2)
        log.warning("The broker refused %d characters of commit metadata. Keeping to %d.", longest, self.characters)

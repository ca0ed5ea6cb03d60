"""Keeps the update of a row with many dependants only a little ahead of the tasks that make its pairs.

Writing an answer costs far less than pairing it. Left alone, one update would put a million answers in the pairs'
topic within seconds, and the changes of every other key would queue behind them.

The readers may run on other workers, so their commits tell how far they are. Only what the topic held when a wait
began is waited for, so other traffic cannot starve the update. Nor can a reader that has stopped.
"""

import asyncio

import anyio

from asyncstreams._broker.protocol import Committed, Partition
from asyncstreams._core.ports import Committing
from asyncstreams._formats import progress
from asyncstreams._task.context import WorkerContext

_STRIDE = 5000  # Answers between two looks at the readers.
_MOST_UNREAD = 10_000
_PAUSE = 0.1
_PATIENCE = 5  # Seconds beyond two commit intervals, after which a reader counts as stopped.


class Headroom:
    def __init__(self, context: WorkerContext, topics: list[str], commits: Committing) -> None:
        self._context = context
        self._topics = topics
        self._commits = commits
        self._written = 0
        self._stopped: dict[Partition, int] = {}  # Where each reader stood when none would move.
        self._pause: asyncio.Event | None = None
        self._hurried_after: object = None

    def use(self, answers: int) -> bool:
        """Counts a page. Says whether `wait` must come before the next."""
        self._written += answers
        return self._written >= _STRIDE

    async def wait(self) -> None:
        context = self._context
        now = asyncio.get_running_loop().time
        patience = _PATIENCE + 2 * context.settings.commit_interval
        partitions = context.topics.layout.partitions(self._topics)
        self._commits.hurry()  # The readers see nothing before that.
        ends = await context.outage.outlast(lambda: context.broker.end_offsets(partitions, committed=False))
        least, moved_at = None, now()
        while True:
            commits = await context.outage.outlast(lambda: context.broker.committed(partitions))
            positions = {partition: _position(commits.get(partition)) for partition in partitions}
            unread = sum(max(0, ends[each] - at) for each, at in positions.items() if self._stopped.get(each) != at)
            if unread <= _MOST_UNREAD:
                break
            if least is None or unread < least:
                least, moved_at = unread, now()
            elif now() > moved_at + patience:
                self._stopped = positions
                break
            await self._rest()
        self._written = 0

    def hurry(self, commits: object) -> bool:
        """Ends a pause if the worker's `commits` have changed since the last time. Says whether it did."""
        if self._pause is None or commits == self._hurried_after:
            return False
        self._hurried_after = commits
        self._pause.set()
        return True

    async def _rest(self) -> None:
        self._pause = asyncio.Event()
        with anyio.move_on_after(max(_PAUSE, self._context.environment.pace)):
            await self._pause.wait()
        self._pause = None


def _position(commit: Committed | None) -> int:
    """How far its task has read. The offset alone would stay at a single record that is stuck."""
    if commit is None:
        return 0
    summary = progress.summary_if_readable(commit.metadata)
    return summary.position if summary and summary.offset == commit.offset else commit.offset

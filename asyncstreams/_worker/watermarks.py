"""Brings a worker's tasks the watermarks that the tasks upstream have put in their commits.

Writing a watermark to every partition costs a record and a marker for each pair of tasks. A commit is there anyway,
is atomic with the records that it covers, and is read once for all of a worker's tasks. But it has no place in the
log. So the ends of the repartitioned inputs are looked up after it, and it counts once a task has read that far.
"""

import asyncio
from collections.abc import Mapping

import anyio

from asyncstreams._broker.protocol import Committed, Partition
from asyncstreams._core.stream_time import Mark
from asyncstreams._formats import progress
from asyncstreams._task.context import WorkerContext
from asyncstreams._task.driver import TaskDriver
from asyncstreams._worker.membership import Membership

_LONGEST_PAUSE = 1
_READERS_EVERY = 3  # Seconds between looks at who reads the topics that this worker's tasks write.


class WatermarkPoller:
    def __init__(self, context: WorkerContext, membership: Membership) -> None:
        self._context = context
        self._membership = membership
        self._now = asyncio.get_running_loop().time
        self._hurried = asyncio.Event()
        self._polled_after: list[Committed | None] = []  # This worker's own commits, as the last poll began.
        self._readers_due = self._now()
        self._old_readers: set[Partition] = set()

    def hurry(self) -> bool:
        """Polls at once if a task here has committed since the last time. Says whether one has."""
        if behind := self._own_commits() != self._polled_after:
            self._hurried.set()
        return behind

    async def run(self) -> None:
        context = self._context
        pause = min(context.settings.commit_interval, _LONGEST_PAUSE)
        while True:
            with anyio.move_on_after(max(pause, context.environment.pace)):
                await self._hurried.wait()
            self._hurried.clear()
            commits = self._own_commits()
            await context.outage.outlast(self._poll)
            self._polled_after = commits

    def _own_commits(self) -> list[Committed | None]:
        lifecycles = self._membership.lifecycles.values()
        return [each.committer.stored.get(each.id) for each in lifecycles if (task := each.task) and task.event_time]

    async def _poll(self) -> None:
        drivers = self._membership.drivers()
        await self._bring_watermarks([driver for driver in drivers if driver.upstream.writers])
        if self._now() >= self._readers_due:
            await self._find_old_readers({topic for driver in drivers for topic in driver.announcer.topics})
        for driver in drivers:
            driver.announcer.serve(self._old_readers)

    async def _bring_watermarks(self, drivers: list[TaskDriver]) -> None:
        broker = self._context.broker
        if not drivers:
            return
        commits = await broker.committed(sorted(set().union(*(driver.upstream.writers for driver in drivers))))
        marks = {name: mark for each in _watermarks(commits).values() for name, mark in (each or {}).items()}
        news = {
            driver.task: (event_time, changed)
            for driver in drivers
            if (event_time := driver.task.event_time) and (changed := event_time.news_among(marks))
        }
        if not news:
            return
        inputs = [queue.partition for event_time, _ in news.values() for queue in event_time.repartitions]
        ends = await broker.end_offsets(inputs, committed=False)
        for task, (event_time, changed) in news.items():
            event_time.expect_news(changed, [ends[queue.partition] for queue in event_time.repartitions])
            task.wake()

    async def _find_old_readers(self, topics: set[str]) -> None:
        """Every task commits as soon as it is taken over, so its last commit tells which release runs it."""
        if partitions := self._context.topics.layout.partitions(sorted(topics)):
            found = _watermarks(await self._context.broker.committed(partitions))
            self._old_readers = {partition for partition, marks in found.items() if marks is None}
            self._readers_due = self._now() + _READERS_EVERY


def _watermarks(commits: Mapping[Partition, Committed]) -> dict[Partition, dict[int, Mark] | None]:
    """None where a commit has no place for them, or cannot be read."""
    found: dict[Partition, dict[int, Mark] | None] = {}
    for partition, commit in commits.items():
        summary = progress.summary_if_readable(commit.metadata)
        found[partition] = summary.watermarks if summary and summary.offset == commit.offset else None
    return found

"""The copies of state that a worker keeps for tasks that run elsewhere: standbys, and tasks on their way here."""

import asyncio
import logging
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress

import anyio

from asyncstreams._broker.protocol import Partition, Unavailable
from asyncstreams._core.phase import Phase
from asyncstreams._task.background import Background
from asyncstreams._task.context import WorkerContext
from asyncstreams._task.follower import Follower
from asyncstreams._task.lifecycle import Member
from asyncstreams._task.program import Program
from asyncstreams._task.restore import tombstones_kept

log = logging.getLogger("asyncstreams")

_LOOK_EVERY = 0.05
_WAIT_FOR_THE_REST = 5  # Seconds for which a copy that has caught up waits, so that one rebalance moves them all.
_CHECK_EVERY = 5


class Followers:
    def __init__(self, context: WorkerContext) -> None:
        self.by_task: dict[Partition, Follower] = {}
        self.awaited: Collection[Partition] = ()  # Those that move here when they have caught up.
        self._context = context
        self._turn = asyncio.Lock()
        self._watching: anyio.TaskHandle[None] | None = None
        self._checking: anyio.TaskHandle[None] | None = None

    def promote(self, task: Partition) -> Follower | None:
        """Stops following a task that this worker is about to take over."""
        if follower := self.by_task.pop(task, None):
            follower.stop()
        return follower

    def follow(self, wanted: Mapping[Partition, Program], member: Member, chores: Background) -> None:
        """Follows these tasks, and no others."""
        for task in [task for task in self.by_task if task not in wanted]:
            follower = self.by_task.pop(task)
            follower.stop()
            follower.life.move(Phase.CLOSED)
        for task, program in wanted.items():
            if task not in self.by_task:
                follower = Follower(self._context, task, program.stores_of(task), member.files.path(task), self._turn)
                self.by_task[task] = follower
                chores.start(follower.run(member.files.lock(task), member.tables_loaded))
        if self._checking:
            self._checking.cancel()
        self._checking = chores.start(self._keep_checking(wanted)) if wanted else None

    def watch(self, awaited: Collection[Partition], on_caught_up: Callable[[], None], chores: Background) -> None:
        self.stop_watching()
        self.awaited = awaited
        if awaited:
            log.info("Catching up with state before taking it over (tasks: %d)", len(awaited))
            self._watching = chores.start(self._await_catch_up([self.by_task[task] for task in awaited], on_caught_up))

    def stop_watching(self) -> None:
        if self._watching:
            self._watching.cancel()
        self._watching = None

    async def _await_catch_up(self, followers: list[Follower], on_caught_up: Callable[[], None]) -> None:
        while not any(follower.warm for follower in followers):
            await self._context.environment.rest(_LOOK_EVERY)
        with anyio.move_on_after(_WAIT_FOR_THE_REST):
            while not all(follower.warm for follower in followers):
                await self._context.environment.rest(_LOOK_EVERY)
        await anyio.lowlevel.checkpoint_if_cancelled()
        on_caught_up()

    async def _keep_checking(self, programs: Mapping[Partition, Program]) -> None:
        """A read is silent both when there is nothing new and when it is stuck. The changelogs' ends tell which."""
        context = self._context
        topics = {store.topic for task, program in programs.items() for store in program.stores_of(task)}
        interval = min(_CHECK_EVERY, *(tombstones_kept(context, topic) / 8000 for topic in topics))
        while True:
            tails = {at: tail for follower in self.by_task.values() for at, tail in follower.tails.items()}
            now = context.environment.wall()
            with suppress(Unavailable):
                ends = await context.broker.end_offsets(list(tails), committed=True) if tails else {}
                for partition, end in ends.items():
                    tails[partition].note_end(end, now)
            await context.environment.rest(max(interval, _LOOK_EVERY))

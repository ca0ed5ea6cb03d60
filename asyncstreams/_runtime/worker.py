"""A worker's life: prepare, join, work, drain, commit, leave."""

import asyncio
import logging
from collections.abc import Coroutine
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import Any

from asyncstreams._api.errors import BrokerError
from asyncstreams._broker.protocol import Partition, Refused, Unavailable
from asyncstreams._config.environment import Environment
from asyncstreams._config.settings import Settings
from asyncstreams._plan import Plan
from asyncstreams._resource import open_resources
from asyncstreams._runtime import caught_up
from asyncstreams._runtime.background import Background
from asyncstreams._runtime.commons import Commons
from asyncstreams._runtime.membership import Membership
from asyncstreams._runtime.program import Program
from asyncstreams._runtime.restore import follow
from asyncstreams._state.directory import StateDirectory
from asyncstreams._state.global_store import GlobalStore
from asyncstreams._state.sqlite import SqliteStore

log = logging.getLogger("asyncstreams")

_DRAIN_AFTER_FAILURE = 2
_LAST_COMMIT = (3, 10)  # The least and the most seconds that it gets.


class Worker:
    membership: Membership

    def __init__(self, plan: Plan, settings: Settings, environment: Environment) -> None:
        self.commons = Commons(plan, settings, environment)
        self.started = asyncio.Event()
        self.patient = True  # Whether running calls get time to finish at the end.
        self._background = Background(self.commons.fail)
        self._tables_loaded: list[asyncio.Event] = []
        self._followed: set[Partition] = set()
        self._refreshing = asyncio.Lock()
        self._trimmed: dict[Partition, int] = {}

    def stop(self) -> None:
        """Asks `run` to drain, commit and return. Cancelling `run` instead stops at once and commits nothing more."""
        self.commons.stopping.set()

    async def run(self) -> None:
        commons = self.commons
        async with AsyncExitStack() as stack:
            stack.callback(commons.close)
            stack.push_async_callback(commons.broker.close)
            if await self._unless_stopped(self._prepare()) and await self._open_resources(stack):
                self.membership = Membership(commons, self._claim_directory(stack), self._wait_for_tables)
                stack.push_async_callback(self._close)
                if await self._unless_stopped(self._start()):
                    self.started.set()
                    await commons.stopping.wait()
                    await self._wind_down()
        if commons.failure:
            raise commons.failure

    async def refresh(self) -> None:
        """Follows new topics and partitions."""
        commons = self.commons
        async with self._refreshing:
            if await commons.outage.outlast(commons.topics.refresh) or self.membership.overlooked:
                self.membership.subscribe()
            commons.follow_growth()
            self._follow_tables()

    def hurry(self) -> bool:
        """Brings idle time up to date and starts the commits that are owed. Says whether there were any."""
        tasks = self.membership.tasks()
        for task in tasks:
            if task.timeline:
                task.timeline.drift()
            if task.dirty:
                task.cadence.hurry()
        return any(task.dirty or task.dispatcher.queued for task in tasks)

    def run_out_of_time(self) -> None:
        """The input has ended for good: every window closes and every event-time timer fires."""
        timelines = {task: task.timeline for task in self.membership.tasks() if task.timeline}
        last = max((timeline.clock.time for timeline in timelines.values()), default=0)
        for task, timeline in timelines.items():
            task.ran_out = last
            timeline.run_out()

    async def _unless_stopped(self, work: Coroutine[Any, Any, None]) -> bool:
        running = self._background.start(work)
        stopping = self._background.start(self.commons.stopping.wait())
        try:
            await asyncio.wait([running, stopping], return_when=asyncio.FIRST_COMPLETED)
        finally:
            running.cancel()
            stopping.cancel()
            await asyncio.wait([running, stopping])
        return not self.commons.stopping.is_set()

    async def _open_resources(self, stack: AsyncExitStack) -> bool:
        """Like `_unless_stopped`, but in this asyncio task, which is the one that closes them."""
        commons, scope = self.commons, asyncio.timeout(None)

        async def interrupt() -> None:
            await commons.stopping.wait()
            scope.reschedule(commons.loop.time())

        try:
            async with scope:
                watcher = self._background.start(interrupt())
                try:
                    await open_resources(stack, commons.plan.resources, commons.environment.fakes, commons.resources)
                finally:
                    watcher.cancel()
        except TimeoutError:
            if not scope.expired():
                raise
        return not commons.stopping.is_set()

    async def _prepare(self) -> None:
        commons = self.commons
        await commons.broker.start()
        await commons.outage.outlast(lambda: commons.topics.prepare(commons.environment.wall()))
        layout = commons.topics.layout
        for stage in commons.plan.stages:
            for node, entry in stage.entries:
                if entry.patterns and not any(feed.node is node for feed in layout.feeds.values()):
                    log.warning("No topic matches %s yet. A pattern must match the whole name.", node.name)

    def _claim_directory(self, stack: AsyncExitStack) -> Path:
        commons = self.commons
        root = Path(commons.settings.state_dir, commons.settings.group)
        if not (commons.plan.global_tables or any(stage.stores or stage.parks for stage in commons.plan.stages)):
            return root
        directory = StateDirectory(root)
        stack.callback(directory.release)
        return directory.path

    async def _start(self) -> None:
        commons = self.commons
        await self._open_tables()
        commons.programs = {stage: Program(commons, stage) for stage in commons.plan.stages}
        if commons.settings.until_caught_up:
            self._background.start(self._stop_when_caught_up(await caught_up.end_offsets(commons, repartitions=False)))
        await commons.outage.outlast(self.membership.join)
        self._background.start(self._confirm_deploy())
        self._background.start(self._keep_house())

    async def _confirm_deploy(self) -> None:
        while True:
            await self.membership.took_charge.wait()
            self.membership.took_charge.clear()
            await self.commons.outage.outlast(self.commons.topics.confirm_deploy)

    async def _open_tables(self) -> None:
        """Global tables are read anew at each start, so their files need no checks."""
        commons = self.commons
        for node in commons.plan.global_tables:
            disk = SqliteStore(self.membership.directory / f"global-{node.name}.sqlite")
            budget = commons.settings.cache_bytes // (2 * len(commons.plan.global_tables))
            topic, key_type = (node.input.topics[0], node.input.key) if node.input else ("", bytes)
            commons.global_tables[node] = GlobalStore(topic, disk, commons.offload, budget, key_type)
            await commons.offload(disk.remove)
            await commons.offload(disk.open)
        self._follow_tables()

    def _follow_tables(self) -> None:
        commons = self.commons
        for table in commons.global_tables.values():
            for partition in commons.topics.layout.partitions([table.topic]):
                if partition not in self._followed:
                    self._followed.add(partition)
                    self._tables_loaded.append(loaded := asyncio.Event())
                    self._background.start(follow(commons, table, partition, loaded))

    @property
    def tables_loaded(self) -> bool:
        return all(loaded.is_set() for loaded in self._tables_loaded)

    async def _wait_for_tables(self) -> None:
        for loaded in self._tables_loaded:
            await loaded.wait()

    async def _stop_when_caught_up(self, ends: dict[Partition, int]) -> None:
        await caught_up.catch_up(self.commons, ends)
        log.info("Caught up")
        self.stop()

    async def _keep_house(self) -> None:
        commons, doubted = self.commons, False
        while True:
            await commons.environment.rest(commons.settings.session_timeout)
            try:
                await self.refresh()
            except BrokerError:  # One broker's view can lag, so a missing topic must be seen twice.
                if doubted:
                    raise
                doubted = True
            else:
                doubted = False
            await self._trim()

    async def _trim(self) -> None:
        """Deletes the committed records of repartition and replay topics."""
        offsets = {}
        for tenure in self.membership.tenures.values():
            stored = (tenure.committer or self.membership.plain).stored
            for partition, feed in tenure.feeds.items():
                commit = stored.get(partition)
                if feed.is_internal and commit and commit.offset > self._trimmed.get(partition, 0):
                    offsets[partition] = commit.offset
        try:
            if offsets:
                await self.commons.broker.trim(offsets)
        except (Unavailable, Refused) as error:
            self.commons.warn_rarely(Worker, "Internal topics could not be trimmed, and keep growing: %s", error)
        else:
            self._trimmed |= offsets

    async def _wind_down(self) -> None:
        commons, membership, loop = self.commons, self.membership, self.commons.loop
        deadline = loop.time() + commons.settings.shutdown_timeout
        for task in membership.tasks():
            task.drain()
        if self.patient:
            await self._drain(min(deadline, loop.time() + _DRAIN_AFTER_FAILURE) if commons.failure else deadline)
        for task in membership.tasks():
            task.abandon_calls()
        try:
            async with asyncio.timeout(min(max(deadline - loop.time(), _LAST_COMMIT[0]), _LAST_COMMIT[1])):
                await self._commit_last()
        except TimeoutError:
            log.warning("The broker did not take the last commit in time. Its records will run again.")

    async def _drain(self, deadline: float) -> None:
        slots, rested = self.commons.slots, asyncio.Event()
        slots.on_rest = rested.set
        if calls := sum(1 for _ in slots.running()):
            log.info("Stopping: waiting up to %.0f s for %d running calls", deadline - slots.loop.time(), calls)
        with suppress(TimeoutError):
            async with asyncio.timeout_at(deadline):
                while slots.busy or slots.lent or slots.turns:
                    slots.wake()
                    rested.clear()
                    await rested.wait()

    async def _commit_last(self) -> None:
        membership = self.membership
        while membership.tasks():
            await membership.stable.wait()
            await membership.commit()
            if membership.plain.broken or not any(task.dirty for task in membership.tasks()):
                break
            await asyncio.sleep(0.05)  # A rebalance has turned the commit down.
        await self._trim()

    async def _close(self) -> None:
        commons = self.commons
        commons.stopping.set()
        async with AsyncExitStack() as stack:  # A second signal may land here, and must leave nothing open or running.
            for table in commons.global_tables.values():
                stack.push_async_callback(lambda disk: asyncio.shield(commons.offload(disk.remove)), table.disk)
            stack.push_async_callback(self._background.stop)
            try:
                await self.membership.close()
            finally:
                runners = commons.slots.close()
        # Resources close next, so handlers get a moment to unwind first.
        for _ in range(10):
            await asyncio.sleep(0)
        if self.patient and (unwinding := [runner for runner in runners if not runner.done()]):
            await asyncio.wait(unwinding, timeout=1)

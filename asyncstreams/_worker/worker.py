"""A worker's life: prepare, join, work, drain, commit, leave."""

import asyncio
import logging
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, AsyncExitStack, ExitStack
from functools import partial
from pathlib import Path

import anyio

from asyncstreams import _build
from asyncstreams._api.durations import MAX_TIME
from asyncstreams._api.errors import AsyncStreamsError, BrokerError
from asyncstreams._broker.protocol import Partition, Refused, Unavailable
from asyncstreams._calls.resource import open_resources
from asyncstreams._calls.runners import Runners
from asyncstreams._calls.shared import SharedLimits
from asyncstreams._config.settings import Settings
from asyncstreams._core.buffer import Buffer
from asyncstreams._core.ports import Tracer
from asyncstreams._environment import Environment
from asyncstreams._operators.routes import Routes
from asyncstreams._operators.warnings import Warnings
from asyncstreams._plan import Plan, Stage
from asyncstreams._state import descriptors
from asyncstreams._state.directory import StateDirectory
from asyncstreams._state.large_keys import LargeKeys
from asyncstreams._task.background import Background, background
from asyncstreams._task.context import Capacity, Shutdown, WorkerContext
from asyncstreams._task.destinations import Destinations
from asyncstreams._task.failures import FailurePolicy
from asyncstreams._task.files import TaskFiles
from asyncstreams._task.outage import Outage
from asyncstreams._task.pace import Pace
from asyncstreams._task.program import Program
from asyncstreams._task.restore import tombstones_kept
from asyncstreams._task.sending import Sender
from asyncstreams._task.topic_marks import TopicMarks
from asyncstreams._topics.chosen import ChosenTopics
from asyncstreams._topics.internal import InternalTopics
from asyncstreams._topics.source_ids import SourceIds
from asyncstreams._worker import caught_up
from asyncstreams._worker.claims import check_claims
from asyncstreams._worker.controls.follower import ControlsFollower
from asyncstreams._worker.global_tables import GlobalTables
from asyncstreams._worker.membership import Membership
from asyncstreams._worker.watermarks import WatermarkPoller

log = logging.getLogger("asyncstreams")

_DRAIN_AFTER_FAILURE = 2
_LAST_COMMIT = (3, 10)  # The least and the most seconds that it gets.
_UNUSED_FILES_KEPT = 600
_END_OF_TIME = (MAX_TIME + 1) >> 1


class Worker:
    _chores: Background

    def __init__(self, plan: Plan, settings: Settings, environment: Environment) -> None:
        self.plan = plan
        self.loop = asyncio.get_running_loop()
        self._disk_thread = ThreadPoolExecutor(1, thread_name_prefix="asyncstreams disk")
        self.context = context = self._make_context(settings, environment)
        limits = SharedLimits()
        runners = Runners(settings.concurrency, limits, environment.stopwatch, self._runner_failed)
        buffer = Buffer(settings.buffer_records, settings.buffer_bytes, settings.cache_bytes)
        self.capacity = Capacity(runners, limits, buffer)
        self.tables = GlobalTables(context)
        self.programs: dict[Stage, Program] = {}
        self.membership = Membership(context, self.capacity, self.programs)
        self.controls = ControlsFollower(context, self.capacity, self.programs, self.membership)
        timed = any(reader.timed for stage in plan.stages for reader in stage.feeds.values())
        self._watermarks = WatermarkPoller(context, self.membership) if timed else None
        self.tracer: Tracer | None = None
        self.companions: list[AbstractAsyncContextManager[None]] = []  # These end before the broker is closed.
        self.started = asyncio.Event()
        self.queries_answered = 0
        self.patient = True  # Whether running calls get time to finish at the end.
        self._stop_by: float | None = None  # When `shutdown_timeout` ends, once it has been asked to stop.
        self._pools = ExitStack()
        self._refreshing = asyncio.Lock()
        self._trimmed: dict[Partition, int] = {}

    def stop(self) -> None:
        """Asks `run` to drain, commit and return. Cancelling `run` instead stops at once and commits nothing more."""
        settings = self.context.settings
        shutdown = self.context.shutdown
        if self._stop_by is not None or shutdown.begun.is_set():
            return
        self._stop_by = self.loop.time() + settings.shutdown_timeout
        # A static member's tasks wait for it to come back.
        if self.patient and settings.shutdown_timeout and not settings.instance_id and self.membership.has_successor:
            self._chores.start(self._hand_over())
        else:
            shutdown.begin()

    async def run(self) -> None:
        shutdown = self.context.shutdown
        async with AsyncExitStack() as stack:  # A second signal may land in any part, and the rest are still closed.
            stack.callback(self._disk_thread.shutdown, wait=False)
            stack.callback(self.capacity.limits.close)
            stack.enter_context(self._pools)
            stack.push_async_callback(self.context.broker.close)
            stack.push_async_callback(self.context.sender.close)
            for companion in self.companions:
                await stack.enter_async_context(companion)
            if not shutdown.begun.is_set():
                async with shutdown.interrupts():
                    await self._prepare(stack)
            if not shutdown.begun.is_set():
                await self._work(stack)
        if shutdown.failure:
            raise shutdown.failure

    async def refresh(self) -> None:
        """Follows new topics and partitions."""
        context = self.context
        async with self._refreshing:
            changed = await context.outage.outlast(context.topics.refresh)
            if context.shutdown.begun.is_set():
                return
            if changed or self.membership.overlooked:
                self.membership.subscribe()
            context.destinations.follow_growth()
            self.tables.follow(self._chores)

    def hurry(self) -> bool:
        """Brings idle time up to date and starts the commits that are owed. Says whether there were any."""
        for lifecycle in self.membership.lifecycles.values():
            if driver := lifecycle.driver:
                driver.drift.catch_up()
                if driver.task.dirty:
                    lifecycle.committer.timer.hurry()
        if any(task.dirty or task.has_turn for task in self.membership.tasks()):
            return True
        commits = [dict(each.committer.stored) for each in self.membership.lifecycles.values() if each.driver]
        if any(task.headroom and task.headroom.hurry(commits) for task in self.membership.tasks()):
            return True
        return self._watermarks is not None and self._watermarks.hurry()

    def run_out_of_time(self) -> None:
        """The input has ended for good: every window closes and every event-time timer fires."""
        timed = {task: task.event_time for task in self.membership.tasks() if task.event_time}
        last = max((event_time.clock.time for event_time in timed.values()), default=0)
        for task, event_time in timed.items():
            task.ran_out = last
            if any(queue.is_ordinary for queue in event_time.inputs):
                event_time.clock.observe(_END_OF_TIME)
                task.wake()

    def _runner_failed(self, error: BaseException) -> None:
        """An error that the core did not mean may have left a record neither finished nor listed, so commits end."""
        self.context.shutdown.fail(error)
        if not isinstance(error, AsyncStreamsError):
            self.membership.leave()

    def _make_context(self, settings: Settings, environment: Environment) -> WorkerContext:
        broker = environment.broker(settings)
        topics = InternalTopics(broker, self.plan, settings, environment.random)
        outage = Outage()
        destinations = Destinations(topics, ChosenTopics(broker, topics, settings), outage, environment.wall)
        routes = Routes(self.plan, settings, as_json=environment.as_json)
        return WorkerContext(
            settings=settings,
            environment=environment,
            broker=broker,
            topics=topics,
            source_ids=SourceIds(broker, self.plan, settings, environment.wall),
            destinations=destinations,
            sender=Sender(routes, destinations, broker, outage, environment.wall),
            topic_marks=TopicMarks(broker),
            pace=Pace(broker, settings),
            outage=outage,
            offload=environment.offload or partial(self.loop.run_in_executor, self._disk_thread),
            warnings=Warnings(self.loop.time),
            shutdown=Shutdown(),
            large_keys=LargeKeys(settings.cache_bytes),
        )

    async def _prepare(self, stack: AsyncExitStack) -> None:
        context = self.context
        log.info("Starting %s on the %s core", context.settings.group, _build.running())
        descriptors.raise_limit()
        await context.broker.start()
        await context.outage.outlast(lambda: context.topics.prepare(context.environment.wall()))
        feeds = context.topics.layout.feeds.values()
        for node, entry in (pair for stage in self.plan.stages for pair in stage.entries):
            if entry.patterns and not any(feed.node is node for feed in feeds):
                log.warning("No topic matches %s yet. A pattern must match the whole name.", node.name)
        await open_resources(stack, self.plan.resources, context.environment.fakes, self.capacity.limits.resources)

    async def _work(self, stack: AsyncExitStack) -> None:
        shutdown = self.context.shutdown
        directory = StateDirectory(Path(self.context.settings.state_dir, self.context.settings.group))
        stack.callback(directory.release)
        stack.push_async_callback(self._end_runners)
        async with background(shutdown.fail) as self._chores:
            try:
                async with shutdown.interrupts():
                    await self._start(directory, stack)
                    self.started.set()
                await shutdown.begun.wait()
                await self._wind_down()
            finally:
                shutdown.begin()
                self.membership.leave()

    async def _start(self, directory: StateDirectory, stack: AsyncExitStack) -> None:
        context = self.context
        if self.plan.global_tables or any(stage.stateful for stage in self.plan.stages):
            await self.tables.open(self.plan.global_tables, directory.path, stack)
        self.tables.follow(self._chores)
        for stage in self.plan.stages:
            self.programs[stage] = Program(context, self.capacity, stage, self.tables.stores, self._pools, self.tracer)
        await self.controls.start(self._chores)
        if context.settings.until_caught_up:
            self._chores.start(self._stop_when_caught_up(await caught_up.end_offsets(context, repartitions=False)))
        failures = FailurePolicy(context, self.tracer)
        files = TaskFiles(directory, context.offload)
        await context.outage.outlast(
            lambda: self.membership.join(self._chores, failures, files, self.tables.until_loaded)
        )
        stack.push_async_callback(self.membership.member.consumer.close)
        self._chores.start(self._confirm_deploy())
        self._chores.start(self._keep_house())
        if self._watermarks:
            self._chores.start(self._watermarks.run())
        if any(stage.stateful for stage in self.plan.stages):
            self._chores.start(self._keep_sweeping(files))

    async def _hand_over(self) -> None:
        """Leaves the other half of `shutdown_timeout` to the calls that are running by then."""
        patience = self.context.settings.shutdown_timeout / 2
        log.info("Stopping: working on for up to %.0f s, while other workers catch up with the state", patience)
        with anyio.move_on_after(patience) as waiting:
            await self.membership.await_successors()
        if waiting.cancelled_caught:
            log.warning("Stopping before others have caught up. Raise shutdown_timeout, or set standby_replicas.")
        self.context.shutdown.begin()

    async def _keep_sweeping(self, files: TaskFiles) -> None:
        """A file that is older than its changelog's tombstones could not be trusted anyway."""
        context = self.context
        changelogs = [store.topic for program in self.programs.values() for store in program.stores.values()]
        kept_for = min([_UNUSED_FILES_KEPT, *(tombstones_kept(context, topic) / 1000 for topic in changelogs)])
        while True:
            await context.environment.rest(max(1, kept_for / 10))
            await self.membership.stable.wait()
            await files.sweep(kept_for, self.tables.paths)

    async def _confirm_deploy(self) -> None:
        while await self.membership.took_charge.wait():
            self.membership.took_charge.clear()
            await self.context.outage.outlast(self.context.topics.confirm_deploy)

    async def _stop_when_caught_up(self, ends: dict[Partition, int]) -> None:
        await caught_up.catch_up(self.context, ends)
        log.info("Caught up")
        self.context.shutdown.begin()

    async def _keep_house(self) -> None:
        doubted = False
        while True:
            await self.context.environment.rest(self.context.settings.session_timeout)
            try:
                await self.refresh()
            except BrokerError:  # One broker's view can lag, so a missing topic must be seen twice.
                if doubted:
                    raise
                doubted = True
            else:
                doubted = False
            await self._trim()
            await check_claims(self.context.broker, self.membership)

    async def _trim(self) -> None:
        """Deletes the committed records of repartition and replay topics."""
        offsets = {}
        for lifecycle in self.membership.lifecycles.values():
            for partition, feed in lifecycle.feeds.items():
                commit = lifecycle.committer.stored.get(partition)
                if feed.is_internal and commit and commit.offset > self._trimmed.get(partition, 0):
                    offsets[partition] = commit.offset
        try:
            if offsets:
                await self.context.broker.trim(offsets)
        except (Unavailable, Refused) as error:
            self.context.warnings.rarely(Worker, "Internal topics could not be trimmed, and keep growing: %s", error)
        else:
            self._trimmed |= offsets

    async def _wind_down(self) -> None:
        deadline = self._stop_by or self.loop.time() + self.context.settings.shutdown_timeout
        patience = max(0, deadline - self.loop.time())
        for task in self.membership.tasks():
            task.drain()
        if self.patient:
            await self._drain(min(patience, _DRAIN_AFTER_FAILURE) if self.context.shutdown.failure else patience)
        for driver in self.membership.drivers():
            driver.abandon_calls()
        with anyio.move_on_after(min(max(deadline - self.loop.time(), _LAST_COMMIT[0]), _LAST_COMMIT[1])) as last:
            await self._commit_last()
        if last.cancelled_caught:
            log.warning("The broker did not take the last commit in time. Its records will run again.")
        with anyio.CancelScope(deadline=last.deadline):
            await self.context.sender.flush()

    async def _drain(self, patience: float) -> None:
        runners = self.capacity.runners
        if calls := sum(1 for _ in runners.calling()):
            log.info("Stopping: waiting up to %.0f s for %d running call%s", patience, calls, "s" * (calls > 1))
        with anyio.move_on_after(patience):
            await runners.until_at_rest()

    async def _commit_last(self) -> None:
        membership = self.membership
        while membership.tasks():
            await membership.stable.wait()
            await membership.commit(membership.lifecycles.values())
            if membership.member.at_least_once.broken or not any(task.dirty for task in membership.tasks()):
                break
            await asyncio.sleep(0.05)  # A rebalance has turned the commit down.
        await self._trim()

    async def _end_runners(self) -> None:
        """Resources close next, so handlers get a moment to unwind first."""
        runners = self.capacity.runners.close()
        for _ in range(10):
            await asyncio.sleep(0)
        if self.patient and (unwinding := [runner for runner in runners if not runner.done()]):
            await asyncio.wait(unwinding, timeout=1)

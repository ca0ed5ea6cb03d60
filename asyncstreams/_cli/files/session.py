"""One run on files or history: feed the sources, wait until all is done, let time run out, and say what happened."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol

from asyncstreams import _app
from asyncstreams._api.durations import MAX_TIME
from asyncstreams._api.errors import AsyncStreamsError, RecordError
from asyncstreams._cli.files.broker import FileBroker
from asyncstreams._cli.files.printer import nobody_reads
from asyncstreams._cli.files.summary import summarize
from asyncstreams._cli.logs import tell
from asyncstreams._cli.process import discard_output
from asyncstreams._config.settings import Settings
from asyncstreams._environment import Environment
from asyncstreams._plan import Plan
from asyncstreams._task.lifecycle import TaskLifecycle

log = logging.getLogger("asyncstreams.cli")

_LOOK_EVERY = 0.005


class Feeding(Protocol):
    """Fills a source, or a part of one."""

    count: int
    is_global: bool

    async def run(self) -> None:
        """Returns when its last record has been fetched."""

    def end(self) -> None:
        """Tells the tasks that no more will come."""


class Session:
    def __init__(self, plan: Plan, settings: Settings, broker: FileBroker, feeders: Sequence[Feeding]) -> None:
        self._broker = broker
        self._feeders = feeders
        alone = replace(settings, query_token=None)  # No other worker could ask, so no port is opened.
        self._launch = _app.Launch(plan, alone, Environment(lambda _: broker, as_json=broker.as_json))
        self._worker = self._launch.worker
        self._began = asyncio.get_running_loop().time()
        self._complete = False

    async def run(self, launched: Callable[[_app.Launch], None]) -> None:
        printer, origins = self._broker.printer, self._broker.origins
        logging.getLogger("asyncstreams").addFilter(origins)
        try:
            with _app.handling_signals(self._launch):
                launched(self._launch)
                await self._work()
        except RecordError as error:
            if isinstance(error.__cause__, BrokenPipeError) and nobody_reads():
                return discard_output()
            error.args = (origins.rewrite(str(error)),)
            raise
        if printer.closed.is_set():
            return discard_output()
        if self._launch.task.cancelled():
            discard_output()
            raise AsyncStreamsError("Stopped at once by a second signal.")
        seconds = asyncio.get_running_loop().time() - self._began
        lines = sum(feeder.count for feeder in self._feeders)
        tell(summarize(self._worker, self._broker, lines, seconds, complete=self._complete))
        return None

    async def _work(self) -> None:
        driving = asyncio.create_task(self._drive())
        unread = asyncio.create_task(self._broker.printer.closed.wait())
        try:
            await asyncio.wait([self._launch.task, driving, unread], return_when=asyncio.FIRST_COMPLETED)
            if unread.done():
                self._launch.abort()
        finally:
            driving.cancel()
            unread.cancel()
            await self._launch.stop()
        if driving.done() and not driving.cancelled():
            driving.result()

    async def _drive(self) -> None:
        await self._worker.started.wait()
        self._began = asyncio.get_running_loop().time()
        try:
            await self._feed([feeder for feeder in self._feeders if feeder.is_global])
            await self._feed([feeder for feeder in self._feeders if not feeder.is_global])
        except AsyncStreamsError:  # The lines before a bad one are still handled.
            for feeder in self._feeders:
                feeder.end()
            await self._settle()
            raise
        await self._settle()
        self._worker.run_out_of_time()
        await self._settle()
        self._complete = True
        if any(task.timers and task.timers.wall.earliest < MAX_TIME for task in self._worker.membership.tasks()):
            log.warning("The input has ended, and timers on the wall clock that are not yet due will not fire.")

    async def _feed(self, feeders: list[Feeding]) -> None:
        feeding = [asyncio.create_task(feeder.run()) for feeder in feeders]
        try:
            await asyncio.gather(*feeding)
        finally:
            for each in feeding:
                each.cancel()

    async def _settle(self) -> None:
        """Waits until no record, timer or watermark is on its way anywhere."""
        calm = 0
        while calm < 2:
            await asyncio.sleep(_LOOK_EVERY)
            calm = calm + 1 if self._at_rest() and not self._worker.hurry() else 0

    def _at_rest(self) -> bool:
        membership = self._worker.membership
        return membership.stable.is_set() and all(map(self._is_done, membership.lifecycles.values()))

    def _is_done(self, lifecycle: TaskLifecycle) -> bool:
        task = lifecycle.task
        outbox = lifecycle.committer.outbox
        if task is None or task.buffer.used.records or task.parked or task.intake.waiting or outbox.sending:
            return False
        if task.timers_due or outbox.size:
            self._worker.hurry()
            return False
        ends = self._broker.cluster.end_offset
        return not any(queue.lagging or queue.next_offset < ends(queue.partition) for queue in task.queues)

"""`idle=`: event time follows the clock once every source of a task has been caught up and quiet for that long."""

import asyncio

from asyncstreams._api.durations import MAX_TIME, MIN_TIME
from asyncstreams._broker.protocol import Consumer
from asyncstreams._core.inputs import InputQueue
from asyncstreams._core.phase import Hold
from asyncstreams._core.task import Task
from asyncstreams._environment import Environment
from asyncstreams._task.background import Background
from asyncstreams._task.recovery import Start


class IdleDrift:
    def __init__(
        self, environment: Environment, starts: list[Start], task: Task, consumer: Consumer, background: Background
    ) -> None:
        self._environment = environment
        self._task = task
        self._consumer = consumer
        self._streams = task.event_time.streams if task.event_time else []
        self._idle = max(start.feed.input.idle or 0 for start in starts) if self._streams else 0
        self._feeds = bool(starts[0].feed.stage.feeds)
        self._now = asyncio.get_running_loop().time
        self._quiet_since = self._now()
        self._base: int | None = None  # The event time when it began to follow the clock.
        if self._idle:
            background.start(self._keep_drifting())

    def heard_from(self, queue: InputQueue) -> None:
        if queue in self._streams:
            self._start_over()

    def catch_up(self) -> None:
        task = self._task
        if not self._idle or task.event_time is None:
            return
        if any(map(self._is_busy, self._streams)) or task.event_time.recovering or Hold.REBALANCE in task.holds:
            self._start_over()
        clock = task.event_time.clock
        drifted = self._now() - self._quiet_since - self._idle
        if drifted <= 0 or max(clock.time, clock.high) == MIN_TIME:
            return
        if self._base is None:
            self._base = max(clock.time, clock.high)
        if (time := self._base + round(drifted * 1000)) > clock.high:
            clock.observe(time)
            # This also gets the new time committed, so that a restart does not set a waiting timer back.
            if self._feeds or (task.timers and task.timers.event.earliest != MAX_TIME):
                task.wake()

    def _start_over(self) -> None:
        self._quiet_since = self._now()
        self._base = None

    def _is_busy(self, queue: InputQueue) -> bool:
        return bool(queue.inbox) or queue.lagging or not self._consumer.in_touch(queue.partition)

    async def _keep_drifting(self) -> None:
        while True:
            await self._environment.rest(min(1, self._idle / 2))
            self.catch_up()

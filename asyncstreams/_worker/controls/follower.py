"""Keeps a worker in step with the controls topic, from before it joins its group."""

import asyncio
import logging
from collections.abc import Mapping
from contextlib import aclosing

from asyncstreams._broker.protocol import OutOfRange, Refused, Unavailable
from asyncstreams._formats import controls
from asyncstreams._formats.controls import Override, Pause, Record, RetryNow, Selector
from asyncstreams._plan import Stage
from asyncstreams._task.background import Background
from asyncstreams._task.context import Capacity, WorkerContext
from asyncstreams._task.program import Program
from asyncstreams._topics.controls import Board, ControlsTopic
from asyncstreams._worker.controls.brakes import Brakes
from asyncstreams._worker.controls.overrides import Overrides
from asyncstreams._worker.controls.retrying import retry_now
from asyncstreams._worker.controls.selection import Selection
from asyncstreams._worker.controls.skips import Skips
from asyncstreams._worker.membership import Membership

log = logging.getLogger("asyncstreams")

_TRY_AGAIN = 30  # Seconds between looks at a topic that is missing or forbidden.
_PURGE_EVERY = 10


class ControlsFollower:
    def __init__(
        self, context: WorkerContext, capacity: Capacity, programs: Mapping[Stage, Program], membership: Membership
    ) -> None:
        self.topic = ControlsTopic(context.broker, context.settings.group, context.environment.wall)
        self.board = Board()
        self.is_following = False
        self.refusal: str | None = None  # Why this worker runs without controls.
        self._context = context
        self._capacity = capacity
        self._membership = membership
        self._skips = Skips(context, capacity, membership, self.topic, self._enforce)
        self.brakes = Brakes(programs, capacity.runners.scheduler, self._skips.wants, self._skips.look)
        self.overrides = Overrides(capacity, programs)
        self._may_create = context.settings.create_topics
        self._has_complained = False
        self._engaged = asyncio.Event()
        self._advanced = asyncio.Event()

    async def start(self, chores: Background) -> None:
        """Returns once the controls that are in force hold here too."""
        await self._context.outage.outlast(self._connect)
        chores.start(self._keep_following(chores))
        chores.start(self._skips.run())
        chores.start(self._keep_purging())

    async def reach(self, offset: int) -> None:
        """Waits until the records below `offset` have taken effect, if this worker reads them."""
        while self.is_following and self.board.position < offset:
            await self._advanced.wait()

    async def _connect(self) -> None:
        try:
            if await self.topic.exists() or await self._create():
                self.board = await self.topic.load()
                self.is_following = True
                self.refusal = None
                self._enforce()
        except OutOfRange as error:
            raise Unavailable(str(error)) from None
        except Refused as refusal:
            self._do_without(refusal)

    async def _create(self) -> bool:
        """A topic that is missing holds no pause, so a cluster that cannot make one just now holds nothing up."""
        if not self._may_create:
            name = self.topic.name
            raise Refused(f"To have them, create --topic {name} --partitions 1 --config cleanup.policy=compact")
        try:
            await self._context.broker.create_topics([self.topic.spec])
        except Unavailable:
            return False
        except Refused:
            self._may_create = False
            raise
        return True

    def _do_without(self, refusal: Refused) -> None:
        """What was in force stays so, since nobody has lifted it."""
        self.refusal = self.refusal or str(refusal)
        if not self._has_complained:
            self._has_complained = True
            log.warning("This worker runs without controls, such as pause and skip. %s", refusal)

    async def _keep_following(self, chores: Background) -> None:
        while True:
            try:
                if self.is_following:
                    await self._follow(chores)
            except Refused as refusal:
                self._do_without(refusal)
            except (OutOfRange, Unavailable) as error:
                log.warning("Reading the controls again from their start. %s", error)
            finally:
                self.is_following = False
                self._announce()
            await self._context.environment.rest(_TRY_AGAIN if self.refusal else 0.5)
            try:
                await self._connect()
            except Unavailable:
                continue

    async def _follow(self, chores: Background) -> None:
        async with aclosing(self.topic.read(self.board, None, gapless=True)) as batches:
            async for changes in batches:
                if changes:
                    self._enforce()
                for key, record in changes:
                    self._act_once(key, record, chores)
                self._announce()

    def _enforce(self) -> None:
        self._skips.follow(self.board)
        self.overrides.set(self.board.all(Override))
        paused = Selection(pause.selector for pause in self.board.all(Pause))
        self.brakes.set(paused, skipping=self._skips.is_active)
        if self.board.records:
            self._engaged.set()
        else:
            self._engaged.clear()

    def _act_once(self, key: bytes, record: Record | None, chores: Background) -> None:
        if isinstance(record, RetryNow):
            for lifecycle in self._membership.lifecycles.values():
                chores.start(retry_now(self._capacity, self._membership, lifecycle, Selection([record.selector])))
        elif record is None and (tenant := controls.tenant_of(key)) is not None:
            self._capacity.runners.tenants.resume(tenant)
        elif record is None and key == controls.pause_key(Selector("app")):
            self._capacity.runners.tenants.resume(None)

    def _announce(self) -> None:
        self._advanced.set()
        self._advanced = asyncio.Event()

    async def _keep_purging(self) -> None:
        """A job that is held keeps its task's state in memory, even after the task has moved."""
        while await self._engaged.wait():
            await self._context.environment.rest(_PURGE_EVERY)
            self.brakes.purge()

"""Reads the reports of a group's workers.

A report that arrives during the reading is as old as the reader's own clock says, so clocks need not agree.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from contextlib import aclosing, asynccontextmanager

import anyio
import msgspec

from asyncstreams._api.errors import AsyncStreamsError
from asyncstreams._broker.protocol import Broker, Incoming, Partition
from asyncstreams._formats import Unreadable, reports
from asyncstreams._observe import group
from asyncstreams._observe.group import Heard, Member
from asyncstreams._observe.hidden_keys import KeyFinder
from asyncstreams._observe.reporter import Reporter
from asyncstreams._observe.status import Status
from asyncstreams._observe.text import printable
from asyncstreams._task.background import background
from asyncstreams._worker.worker import Worker

log = logging.getLogger("asyncstreams")

WHY_UNREPORTED = "A worker sends none if it has only just started, is of another release, or may not write to {topic}."
_TAIL = 5000  # Reports that are read to begin with.
_WATCHED_FOR = 60


class Roster:
    def __init__(self, broker: Broker, partition: Partition, inputs: Collection[str], wall: Callable[[], int]) -> None:
        self.everyone: Sequence[Heard] = ()  # Replaced whole, so any thread may read it.
        self.loaded = False
        self.changed = asyncio.Event()
        self._broker = broker
        self._partition = partition
        self._wall = wall
        self._finder = KeyFinder(broker, inputs)
        self._heard: dict[bytes, Heard] = {}

    async def follow(self) -> None:
        broker, partition = self._broker, self._partition
        first = (await broker.start_offsets([partition]))[partition]
        end = (await broker.end_offsets([partition], committed=False))[partition]
        latest: dict[bytes, Incoming] = {}
        async with aclosing(broker.read(partition, max(first, end - _TAIL), end, committed=False)) as fetches:
            async for fetched in fetches:
                latest |= _by_worker(fetched.records)
        await self._take(latest, live=False)
        async with aclosing(broker.read(partition, end, None, committed=False)) as fetches:
            async for fetched in fetches:
                await self._take(_by_worker(fetched.records), live=True)

    async def _take(self, latest: dict[bytes, Incoming], *, live: bool) -> None:
        now = self._wall()
        since = now - 1000 * group.FORGOTTEN_AFTER
        self._heard = {id: heard for id, heard in self._heard.items() if id not in latest and heard.at > since}
        decoded = {
            id: _decode(id, record, now if live else min(now, record.timestamp)) for id, record in latest.items()
        }
        news = {id: heard for id, heard in decoded.items() if heard and heard.at > since}
        await self._finder.look_up([heard.status for heard in news.values()])
        self._heard |= {id: heard._replace(status=self._finder.reveal(heard.status)) for id, heard in news.items()}
        self.everyone = tuple(self._heard.values())
        self.loaded = True
        self.changed.set()


class Peers:
    """A worker's view of the others. It reads their reports only while somebody looks."""

    def __init__(self, worker: Worker, reporter: Reporter) -> None:
        self._worker = worker
        self._reporter = reporter
        self._wall = worker.context.environment.wall
        self._roster: Roster | None = None
        self._asked = asyncio.Event()
        self._refusal = ""

    @asynccontextmanager
    async def watching(self) -> AsyncIterator[None]:
        async with background(lambda error: log.error("Reports are no longer read.", exc_info=error)) as chores:
            chores.start(self._read_when_asked())
            yield

    def ask(self) -> None:
        """Any thread may call this, and the three below."""
        self._worker.loop.call_soon_threadsafe(self._asked.set)

    @property
    def is_loading(self) -> bool:
        return self._reporter.has_reported and not (self._refusal or (self._roster and self._roster.loaded))

    @property
    def why_unreported(self) -> str:
        refusal = printable(self._reporter.refusal or self._refusal)
        if not refusal and self.is_loading:
            return "This worker has not been able to read any from the broker."
        return refusal or WHY_UNREPORTED.format(topic=self._reporter.partition.topic)

    def members(self, own: Status) -> list[Member]:
        now, reporter = self._wall(), self._reporter
        this = Heard(reporter.id, reporter.name, reporter.started, now, own)
        everyone = self._roster.everyone if self._roster else ()
        others = [heard for heard in everyone if heard.id != this.id]
        if any(group.is_fresh(heard, now) for heard in everyone):
            members = [member for member in group.members_of([this, *others], now, own.workers) if member.id != this.id]
        else:
            members = [group.out_of_touch(heard, now) for heard in others]
        return [group.working(this, now, local=True), *members]

    async def _read_when_asked(self) -> None:
        while True:
            await self._asked.wait()
            async with anyio.create_task_group() as reading:
                reading.start_soon(self._keep_reading)
                while self._asked.is_set():
                    self._asked.clear()
                    await self._worker.context.environment.rest(_WATCHED_FOR)
                reading.cancel_scope.cancel()
            self._roster = None

    async def _keep_reading(self) -> None:
        context = self._worker.context
        while not self._reporter.has_reported:
            await context.environment.rest(0.1)
        self._roster = Roster(context.broker, self._reporter.partition, context.topics.layout.feeds, self._wall)
        while True:
            try:
                self._refusal = ""
                await self._roster.follow()
            except AsyncStreamsError as error:
                self._refusal = str(error)
            await context.environment.rest(group.REPORT_EVERY)


def _by_worker(records: Sequence[Incoming]) -> dict[bytes, Incoming]:
    return {record.key: record for record in records if record.key}


def _decode(id: bytes, record: Incoming, at: int) -> Heard | None:
    """None for a goodbye, and for a report that this release cannot read."""
    try:
        report = reports.decode(record.value or b"")
        status = msgspec.convert(report.status, Status)
    except (Unreadable, msgspec.ValidationError):
        return None
    return Heard(id.decode("latin-1"), printable(report.name), report.started, at, status)

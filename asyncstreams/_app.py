"""A running topology, as its host program sees it."""

from __future__ import annotations

import asyncio
import logging
import signal
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from datetime import datetime
from typing import Any, TypeVar, overload

from asyncstreams._api.errors import AsyncStreamsError, UsageError
from asyncstreams._api.record import DeadLetter, GivenHeaders, Windowed
from asyncstreams._api.store import MapStore, Store
from asyncstreams._broker.kafka import KafkaBroker
from asyncstreams._config.extras import require
from asyncstreams._config.settings import Settings
from asyncstreams._control.controls import Controls
from asyncstreams._environment import Environment
from asyncstreams._graph.stream import GlobalTable, Table, WindowedTable
from asyncstreams._observe import http
from asyncstreams._observe.observer import Observer
from asyncstreams._observe.reporter import Reporter
from asyncstreams._observe.roster import Peers
from asyncstreams._observe.server import serve_worker
from asyncstreams._observe.status import Status
from asyncstreams._plan import Plan
from asyncstreams._queries.prefixes import KeyPrefix
from asyncstreams._queries.queries import Queries
from asyncstreams._topics.replay import Replay
from asyncstreams._worker.worker import Worker

K = TypeVar("K")
V = TypeVar("V")
log = logging.getLogger("asyncstreams")


class App:
    """Given by `Topology.running`."""

    def __init__(self, worker: Worker, observer: Observer, queries: Queries) -> None:
        self._worker = worker
        self._observer = observer
        self._queries = queries
        self._replaying = asyncio.Lock()

    @property
    def control(self) -> Controls:
        """Pauses, retries, skips and overrides, for every worker of the app. Each call returns once this one obeys."""
        context = self._worker.context
        return Controls(
            self._worker.plan, context.settings, context.broker, context.environment, self._worker.controls.reach
        )

    @overload
    async def get(self, store_or_table: Store[V], key: Any, *, remote: bool = False) -> V | None: ...
    @overload
    async def get(self, store_or_table: MapStore[K, V], key: Any, *, remote: bool = False) -> dict[K, V]: ...
    @overload
    async def get(
        self, store_or_table: Table[K, V] | GlobalTable[K, V], key: K, *, remote: bool = False
    ) -> V | None: ...
    @overload
    async def get(self, store_or_table: WindowedTable[K, V], key: K, *, remote: bool = False) -> list[Windowed[V]]: ...
    async def get(self, store_or_table: Any, key: Any, *, remote: bool = False) -> Any:
        """The key's committed value, or its open windows.

        Raises `NotLocal` unless this worker has the key. With `remote` it asks the owner, and waits out a move.
        """
        name, is_global = _named(store_or_table, "get")
        return await self._queries.get(name, key, is_global=is_global, remote=remote)

    @overload
    def scan(
        self, table_or_store: Store[V], *, prefix: KeyPrefix = None, remote: bool = False
    ) -> AsyncIterator[tuple[Any, V]]: ...
    @overload
    def scan(
        self, table_or_store: MapStore[K, V], *, prefix: KeyPrefix = None, remote: bool = False
    ) -> AsyncIterator[tuple[tuple[Any, K], V]]: ...
    @overload
    def scan(
        self, table_or_store: Table[K, V] | GlobalTable[K, V], *, prefix: KeyPrefix = None, remote: bool = False
    ) -> AsyncIterator[tuple[K, V]]: ...
    @overload
    def scan(
        self, table_or_store: WindowedTable[K, V], *, prefix: KeyPrefix = None, remote: bool = False
    ) -> AsyncIterator[tuple[K, list[Windowed[V]]]]: ...
    def scan(self, table_or_store: Any, *, prefix: KeyPrefix = None, remote: bool = False) -> AsyncIterator[Any]:
        """The committed keys and values of this worker's partitions, or with `remote` of all. It reads page by page."""
        name, is_global = _named(table_or_store, "scan")
        return self._queries.scan(name, prefix, is_global=is_global, remote=remote)

    async def send(
        self,
        topic: str,
        value: Any,
        key: Any = None,
        *,
        timestamp: datetime | int | None = None,
        headers: GivenHeaders | None = None,
    ) -> None:
        """Writes one record with the topology's codecs for `topic`, and returns when it is acknowledged."""
        await self._worker.context.sender.send(None, topic, value, key, timestamp, headers)

    async def replay(self, where: Callable[[DeadLetter], object] | None = None) -> int:
        """Runs dead letters again, each at most once, and returns how many. `where` picks among them."""
        context = self._worker.context
        async with self._replaying:
            count = await Replay(context.broker, context.topics, context.settings, context.environment.wall).run(where)
        await self._worker.refresh()
        return count

    def status(self) -> Status:
        """What the dashboard shows. Call it on the app's event loop."""
        return self._observer.status()


def _named(store_or_table: Any, call: str) -> tuple[str, bool]:
    """Its name, and whether it is a global table."""
    if isinstance(store_or_table, Store | MapStore):
        return store_or_table._name, False
    node = getattr(getattr(store_or_table, "_place", None), "node", None)
    if node is None or (not hasattr(store_or_table, "changes") and node.kind != "global_table"):
        raise UsageError(f"{call} takes a Store or a table, not {type(store_or_table).__name__}.")
    return node.name, node.kind == "global_table"


class Launch:
    """A worker in an asyncio task of its own, so that its resources open and close in one.

    Unless `observed`, it has no threads, chores or server beside the worker's own.
    """

    def __init__(
        self, plan: Plan, settings: Settings, environment: Environment | None = None, *, observed: bool = True
    ) -> None:
        self._tracing = require("asyncstreams._observe.tracing", "otel") if observed and settings.tracing else None
        self.worker = Worker(plan, settings, environment or Environment(KafkaBroker))
        self._observer = Observer(self.worker)
        self._reporter = Reporter(self.worker, self._observer)
        self.peers = Peers(self.worker, self._reporter)
        self._listener = http.listen(settings.http) if observed and settings.http else None
        self.url = http.url_of(self._listener) if self._listener else None
        self._queries = Queries(self.worker)
        self.app = App(self.worker, self._observer, self._queries)
        run = self._run_observed if observed else self.worker.run
        self.task = asyncio.create_task(run(), name="asyncstreams worker")
        if listener := self._listener:
            self.task.add_done_callback(lambda _: listener.close())

    async def started(self) -> None:
        """Returns when the worker has asked to join its group, or raises why it could not."""
        waiter = asyncio.create_task(self.worker.started.wait())
        try:
            await asyncio.wait([waiter, self.task], return_when=asyncio.FIRST_COMPLETED)
        finally:
            waiter.cancel()
        if self.task.done():
            self.task.result()

    async def stop(self) -> None:
        """Stops gracefully, and raises what stopped the worker. If this is cancelled, it stops at once."""
        self.worker.stop()
        try:
            await asyncio.wait([self.task])
        except asyncio.CancelledError:
            self.abort()
            await asyncio.wait([self.task])
            raise
        if not self.task.cancelled():
            self.task.result()

    def abort(self) -> None:
        self.worker.patient = False
        self.task.cancel()

    async def _run_observed(self) -> None:
        async with AsyncExitStack() as stack:
            await stack.enter_async_context(self._observer.watching())
            if not self.worker.context.environment.as_json:  # A run on files has no group.
                self.worker.companions.append(self._reporter.reporting())
            self.worker.companions.append(self._queries.answering())
            if self._listener:
                self.worker.companions.append(self.peers.watching())
                stack.enter_context(serve_worker(self._listener, self._observer, self.peers))
                log.info("Serving the dashboard, metrics and probes at %s", self.url)
            if self._tracing:
                self.worker.tracer = tracer = self._tracing.Tracing(self.worker.context)
                await stack.enter_async_context(tracer.sweeping())
            await self.worker.run()


@asynccontextmanager
async def running(plan: Plan, settings: Settings) -> AsyncIterator[App]:
    launch, host = Launch(plan, settings), asyncio.current_task()
    interrupted = False
    inside = True

    def interrupt(ended: asyncio.Task[None]) -> None:
        nonlocal interrupted
        if inside and host and not ended.cancelled() and ended.exception():
            interrupted = host.cancel()

    try:
        await launch.started()
        launch.task.add_done_callback(interrupt)
        yield launch.app
    finally:
        inside = False
        if interrupted and host:
            host.uncancel()
        await launch.stop()


async def run(plan: Plan, settings: Settings, launched: Callable[[Launch], None] | None = None) -> None:
    launch = Launch(plan, settings)
    with handling_signals(launch):
        try:
            if launched:
                launched(launch)
            await asyncio.wait([launch.task])
        finally:
            await launch.stop()
    if launch.task.cancelled():
        raise AsyncStreamsError("Stopped at once by a second signal. Whatever was not committed will run again.")


@contextmanager
def handling_signals(launch: Launch) -> Iterator[None]:
    """The first SIGINT or SIGTERM drains the worker, and a second stops it at once."""
    loop, received = asyncio.get_running_loop(), []

    def handle(number: int) -> None:
        received.append(number)
        if len(received) > 1:
            launch.abort()
        else:
            log.info("Stopping on %s. Send it again to stop at once.", signal.Signals(number).name)
            launch.worker.stop()

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {
        number: signal.signal(number, lambda number, _: loop.call_soon_threadsafe(handle, number)) for number in numbers
    }
    try:
        yield
    finally:
        for number, handler in previous.items():
            with suppress(TypeError):  # A handler that was not installed from Python cannot be put back.
                signal.signal(number, handler)

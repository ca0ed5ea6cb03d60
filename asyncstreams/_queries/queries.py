"""`app.scan`, and `app.get` across workers: from names and keys to requests, and from rows to values."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext
from functools import partial
from typing import Any

from asyncstreams._api.errors import NotLocal, UsageError
from asyncstreams._broker.protocol import Partition
from asyncstreams._codecs import codec_for, when_ready
from asyncstreams._formats.partitioner import partition_of
from asyncstreams._formats.queries import Get, Rows, Scan
from asyncstreams._plan import Input
from asyncstreams._queries import decoding
from asyncstreams._queries.local import LocalReads
from asyncstreams._queries.owners import Owners
from asyncstreams._queries.prefixes import Prefix
from asyncstreams._queries.server import serving
from asyncstreams._state.global_store import GlobalStore
from asyncstreams._state.statements import Place
from asyncstreams._worker.lookup import look_up, reader_of, stored_key
from asyncstreams._worker.worker import Worker


class Queries:
    """A global table goes by the name of its topic, which a store may have too."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._reads = LocalReads(worker)
        self._owners = Owners(worker, self._reads)

    @asynccontextmanager
    async def answering(self) -> AsyncIterator[None]:
        """Without a token, nothing listens."""
        token = self._worker.context.settings.query_token
        try:
            async with serving(self._worker, self._reads, token) if token else nullcontext():
                yield
        finally:
            self._owners.close()

    async def get(self, name: str, key: Any, *, is_global: bool, remote: bool) -> Any:
        here = partial(look_up, self._worker, name, key, is_global=is_global)
        if not remote:
            return await here()
        if is_global:
            return await self._owners.patiently(here)
        program, store = self._reads.find(name)
        stage = program.stage
        raw = await when_ready(stored_key, stage, store, key, self._worker.context.topics.canonical_topics)
        tasks = self._reads.tasks_of(stage)
        is_placed_here = all(entry.kind == "repartition" for _, entry in stage.entries)
        found = await self._owners.patiently(partial(self._find_key, name, raw, tasks, is_placed_here))
        return await when_ready(reader_of(program, store), {slot: row for _, slot, row in found.rows}, found.time)

    def scan(self, name: str, prefix: object, *, is_global: bool, remote: bool) -> AsyncIterator[tuple[Any, Any]]:
        if not is_global:
            program, _ = self._reads.find(name)
            node = next(node for node in program.stage.nodes if any(each.name == name for each in node.stores))
            return self._scan_store(name, Prefix(prefix, node.key_type, name), remote)
        for node, table in self._worker.tables.stores.items():
            if node.name == name and node.input:
                return self._scan_global(table, node.input, Prefix(prefix, node.input.key, name), remote)
        raise UsageError(f"This topology has no global table called {name}.")

    async def _find_key(self, name: str, key: bytes, tasks: list[Partition], is_placed_here: bool) -> Rows:
        """State follows the source partition. Unless this app placed the key, another partitioner may have."""
        home = tasks[partition_of(key, len(tasks))]
        found = await self._owners.ask(home, Get(name, [home.number], key))
        if found.rows or is_placed_here:
            return found
        others: dict[str | None, list[Partition]] = {}
        for task in tasks:
            if task != home:
                others.setdefault(self._owners.address_of(task), []).append(task)
        for held in others.values():
            found = await self._owners.ask(held[0], Get(name, [task.number for task in held], key))
            if found.rows:
                break
        return found

    async def _scan_store(self, name: str, prefix: Prefix, remote: bool) -> AsyncIterator[tuple[Any, Any]]:
        program, store = self._reads.find(name)
        read = reader_of(program, store)
        tasks = self._reads.tasks_of(program.stage)
        for task in tasks if remote else self._own(tasks):
            start: Place | None = (prefix.start, b"")
            while start is not None:
                page = await self._page(
                    task, Scan(name, task.number, start, prefix.end, whole_keys=not store.is_map), remote
                )
                start = page.resume
                for pair in await when_ready(decoding.of_store, store, read, prefix, page):
                    yield pair

    def _own(self, tasks: list[Partition]) -> list[Partition]:
        self._owners.require_running()
        membership = self._worker.membership
        if membership.assignment is None:
            raise NotLocal("This worker has not joined its group yet. remote=True waits for that.")
        return [task for task in tasks if task in membership.lifecycles]

    async def _page(self, task: Partition, request: Scan, remote: bool) -> Rows:
        if remote:
            return await self._owners.patiently(partial(self._owners.ask, task, request))
        self._owners.require_running()
        try:
            return await self._reads.answer(request)
        except NotLocal as error:
            raise NotLocal(f"The scan is incomplete. {error} remote=True would go on.", error.owner) from None

    async def _scan_global(
        self, table: GlobalStore, entry: Input, prefix: Prefix, remote: bool
    ) -> AsyncIterator[tuple[Any, Any]]:
        async def require_loaded() -> None:
            self._owners.require_running()
            if not self._worker.tables.loaded:
                raise NotLocal(f"The global table {table.topic} is still loading.")

        decode = codec_for(entry.value, table.topic).decode
        start: Place | None = (prefix.start, b"")
        while start is not None:
            await (self._owners.patiently(require_loaded) if remote else require_loaded())
            async with self._reads.page_turn:
                page, start = await table.page(start, prefix.end)
            for pair in await when_ready(decoding.of_global_table, table, decode, prefix, page):
                yield pair

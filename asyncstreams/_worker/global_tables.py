"""Keeps a worker's global tables current. They are read anew at each start, so their files need no checks."""

import asyncio
from contextlib import AsyncExitStack, aclosing
from pathlib import Path

from asyncstreams._broker.protocol import Partition
from asyncstreams._plan import Node
from asyncstreams._state.global_store import GlobalStore
from asyncstreams._state.sqlite import SqliteStore
from asyncstreams._task.background import Background
from asyncstreams._task.context import WorkerContext


class GlobalTables:
    def __init__(self, context: WorkerContext) -> None:
        self.stores: dict[Node, GlobalStore] = {}
        self.paths: list[Path] = []
        self._context = context
        self._loaded: dict[Partition, asyncio.Event] = {}

    @property
    def loaded(self) -> bool:
        return all(loaded.is_set() for loaded in list(self._loaded.values()))

    async def until_loaded(self) -> None:
        for loaded in list(self._loaded.values()):
            await loaded.wait()

    async def open(self, nodes: list[Node], directory: Path, stack: AsyncExitStack) -> None:
        offload = self._context.offload
        for node in nodes:
            disk = SqliteStore(directory / f"global-{node.name}.sqlite")
            self.paths.append(disk.path)
            budget = self._context.settings.cache_bytes // (2 * len(nodes))
            topic, key_type = (node.input.topics[0], node.input.key) if node.input else ("", bytes)
            self.stores[node] = GlobalStore(topic, disk, offload, budget, key_type)
            stack.push_async_callback(lambda disk: asyncio.shield(offload(disk.remove)), disk)
            await offload(disk.remove)
            await offload(disk.open)

    def follow(self, chores: Background) -> None:
        """Starts to read the partitions that are not being read yet."""
        for store in self.stores.values():
            for partition in self._context.topics.layout.partitions([store.topic]):
                if partition not in self._loaded:
                    self._loaded[partition] = asyncio.Event()
                    chores.start(self._read(store, partition))

    async def _read(self, store: GlobalStore, partition: Partition) -> None:
        """The partition is loaded on reaching the end that it had at first."""
        broker = self._context.broker
        outlast = self._context.outage.outlast
        committed = self._context.reads_committed
        start = (await outlast(lambda: broker.start_offsets([partition])))[partition]
        end = (await outlast(lambda: broker.end_offsets([partition], committed=committed)))[partition]
        if start >= end:
            self._loaded[partition].set()
        async with aclosing(broker.read(partition, start, None, committed=committed)) as batches:
            async for fetched in batches:
                await store.take_in((record.key, record.value) for record in fetched.records)
                if fetched.position >= end:
                    self._loaded[partition].set()

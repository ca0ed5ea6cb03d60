"""Keeps a worker's global tables current. They are read anew at each start, and whenever a file is found damaged."""

import asyncio
import logging
from contextlib import AsyncExitStack, aclosing
from pathlib import Path

import anyio

from asyncstreams._broker.protocol import Partition
from asyncstreams._plan import Node
from asyncstreams._state.global_store import GlobalStore
from asyncstreams._state.sqlite import SqliteStore
from asyncstreams._task.background import Background
from asyncstreams._task.context import WorkerContext

log = logging.getLogger("asyncstreams")


class GlobalTables:
    def __init__(self, context: WorkerContext) -> None:
        self.stores: dict[Node, GlobalStore] = {}
        self.paths: list[Path] = []
        self._context = context
        self._loaded: dict[Partition, asyncio.Event] = {}
        self._readers: dict[GlobalStore, dict[Partition, anyio.TaskHandle[None]]] = {}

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
            if store not in self._readers:
                self._readers[store] = {}
                chores.start(self._keep_sound(store, chores))
            for partition in self._context.topics.layout.partitions([store.topic]):
                if partition not in self._loaded:
                    self._loaded[partition] = asyncio.Event()
                    self._readers[store][partition] = chores.start(self._read(store, partition))

    async def _keep_sound(self, store: GlobalStore, chores: Background) -> None:
        readers = self._readers[store]
        while True:
            log.warning("Reading the global table %s again. %s", store.topic, await store.damage.get())
            while running := [each for each in readers.values() if each.status is anyio.TaskHandle.Status.PENDING]:
                running[0].cancel()
                await running[0].wait()
            reopened = self._context.offload(store.disk.open)  # Ahead of any write by a new partition's reader.
            while not store.damage.empty():
                store.damage.get_nowait()
            for partition in readers:
                self._loaded[partition].clear()
                readers[partition] = chores.start(self._read(store, partition))
            await reopened
            await self.until_loaded()
            if store.damage.empty():
                store.sound.set()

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

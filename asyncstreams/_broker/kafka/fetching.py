"""Starting and stopping an aiokafka consumer, in or outside the group."""

import asyncio
from collections.abc import Callable
from typing import Any

from aiokafka import AIOKafkaConsumer

from asyncstreams._broker.kafka.batches import Inflater
from asyncstreams._broker.kafka.calls import end, spawn
from asyncstreams._broker.kafka.clients import Clients, require_kept, unwrap
from asyncstreams._broker.kafka.link import Link, Warnings
from asyncstreams._broker.kafka.prefetch import Prefetcher


class Fetching:
    """One consumer from the user's factory. Traffic goes through `made`, and workarounds go into `inner`."""

    prefetcher: Prefetcher

    def __init__(self, clients: Clients, config: dict[str, Any], warnings: Warnings, inflater: Inflater) -> None:
        self._inflater = inflater
        self.made = clients.consumer(**config)
        self.inner = inner = unwrap(self.made, AIOKafkaConsumer)
        require_kept(
            inner,
            config,
            group_id=inner._group_id,
            enable_auto_commit=inner._enable_auto_commit,
            isolation_level=inner._isolation_level,
            client_rack=inner._client_rack,
        )
        self.link = Link(inner._client, warnings)

    async def start(self, budget: Callable[[], int], wake: asyncio.Event) -> None:
        await self.made.start()
        self.prefetcher = Prefetcher(self.made, self.inner, self.link, budget, self._inflater, wake)
        await asyncio.sleep(0)  # aiokafka's `stop` raises CancelledError if its tasks have yet to take a step.

    async def close(self) -> None:
        """Gives `stop` a second to say goodbye."""
        stopping = spawn(self.made.stop())
        try:
            await asyncio.wait([stopping], timeout=1)
        finally:
            self.link.sever()
            self.inner._closed = True
            names = ("_coordination_task", "_heartbeat_task", "_commit_refresh_task", "_reset_committed_task")
            tasks = [getattr(self.inner._coordinator, name, None) for name in names]
            await end(stopping, getattr(self.inner._fetcher, "_fetch_task", None), *tasks)

"""Starting and stopping an aiokafka consumer, in or outside the group."""

import asyncio
from collections.abc import Callable
from typing import Any

from aiokafka import AIOKafkaConsumer

from asyncstreams._broker.kafka.batches import Inflater
from asyncstreams._broker.kafka.calls import end, spawn
from asyncstreams._broker.kafka.clients import Clients, require_kept, unwrap
from asyncstreams._broker.kafka.fetcher import Fetcher, Options
from asyncstreams._broker.kafka.link import Link, Session, Sessions
from asyncstreams._broker.kafka.prefetch import Prefetcher


class Fetching:
    """One consumer from the user's factory. Traffic goes through `made`, and workarounds go into `inner`."""

    prefetcher: Prefetcher

    def __init__(self, clients: Clients, config: dict[str, Any], sessions: Sessions, inflater: Inflater) -> None:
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
        self.link = Link(inner._client, sessions)
        self._inflater = inflater

    async def start(self, find_fetcher: Callable[[Session, Options], Fetcher], wake: asyncio.Event) -> None:
        await self.made.start()
        if self.link.severed:
            await self._end_tasks()
            raise asyncio.CancelledError
        options = Options(*(getattr(self.inner._fetcher, f"_{name}") for name in Options._fields))
        fetcher = find_fetcher(self.link.session, options)
        self.prefetcher = Prefetcher(self.made, self.inner, fetcher, self._inflater, wake)
        await asyncio.sleep(0)  # aiokafka's `stop` raises CancelledError if its tasks have yet to take a step.

    async def close(self) -> None:
        """Gives `stop` a second to say goodbye."""
        stopping = spawn(self.made.stop())
        try:
            await asyncio.wait([stopping], timeout=1)
        finally:
            self.link.sever()
            self.inner._closed = True
            if isinstance(self.inner._fetcher, Prefetcher):
                self.inner._fetcher.forget()
            await self._end_tasks(stopping)

    async def _end_tasks(self, *others: asyncio.Task[Any]) -> None:
        names = ("_coordination_task", "_heartbeat_task", "_commit_refresh_task", "_reset_committed_task")
        tasks = [getattr(self.inner._coordinator, name, None) for name in names]
        await end(*others, getattr(self.inner._fetcher, "_fetch_task", None), *tasks)

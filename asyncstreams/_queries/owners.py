"""Takes a request to the worker that runs its task, and waits out a move.

Addresses come from the terms of the last rebalance and from nowhere else. No reply can name another.
"""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

from asyncstreams._api.errors import NotLocal, UsageError
from asyncstreams._broker.protocol import Partition
from asyncstreams._formats import queries
from asyncstreams._formats.queries import LONGEST_REQUEST, Declined, Request, Rows
from asyncstreams._queries.address import is_loopback
from asyncstreams._queries.channel import Refusal
from asyncstreams._queries.connections import Connections
from asyncstreams._queries.local import LocalReads
from asyncstreams._worker.worker import Worker

T = TypeVar("T")

_SESSIONS_WAITED = 3  # The group takes one session to notice a crash, and the new owner must then restore.
_REPLY_WITHIN = 5
_PAUSES = (0.02, 0.5)
_FIRST_RELEASE = "runs the first release of asyncstreams, which knows no queries. Finish the deploy."


class _Final(Exception):
    """Waiting would not help. The arguments are those of the `NotLocal` that it becomes."""


class Owners:
    def __init__(self, worker: Worker, reads: LocalReads) -> None:
        settings = worker.context.settings
        self._worker = worker
        self._reads = reads
        self._connections = Connections(settings.group, settings.query_token) if settings.query_token else None
        self._patience = _SESSIONS_WAITED * settings.session_timeout
        self._rebalances = 0

    def close(self) -> None:
        if self._connections:
            self._connections.keep_only(())

    async def patiently(self, attempt: Callable[[], Awaitable[T]]) -> T:
        """Tries again after each `NotLocal`, up to the deadline."""
        now = self._worker.loop.time
        deadline = now() + self._patience
        pause, longest_pause = _PAUSES
        while True:
            self.require_running()
            try:
                return await attempt()
            except _Final as final:
                raise NotLocal(*final.args) from None
            except NotLocal as error:
                if now() + pause >= deadline:
                    raise NotLocal(f"There was no answer within {self._patience:g} s. {error}", error.owner) from None
            await asyncio.sleep(pause)
            pause = min(2 * pause, longest_pause)

    def require_running(self) -> None:
        if self._worker.context.shutdown.begun.is_set():
            raise NotLocal("This worker is stopping.")

    def address_of(self, task: Partition) -> str | None:
        """None for a task of this worker's. Call this and `ask` only within `patiently`."""
        membership = self._worker.membership
        if task in membership.lifecycles:
            return None
        terms = membership.assignment
        if terms is None or task.number >= len(terms.owners.get(task.topic, ())):
            raise NotLocal(f"The group has not given {task} to a worker yet.")
        if self._connections is None:
            raise UsageError(f"Another worker has {task}. To ask it, give every worker the same query_token.")
        owner = membership.owner(task)
        if terms.moves is None:
            raise _Final(f"Another worker has {task}, and the group's leader {_FIRST_RELEASE}", owner)
        address = terms.queries[terms.owners[task.topic][task.number]] if terms.queries else ""
        if address is None:
            raise _Final(f"The worker that has {task} {_FIRST_RELEASE}", owner)
        if not address:
            raise _Final(f"The worker that has {task} answers no queries. Give it the same query_token.", owner)
        return address

    async def ask(self, task: Partition, request: Request) -> Rows:
        address = self.address_of(task)
        if address is None or self._connections is None:
            return await self._reads.answer(request)
        membership = self._worker.membership
        if membership.assignment and membership.rebalances != self._rebalances:
            self._rebalances = membership.rebalances
            self._connections.keep_only(membership.assignment.queries)
        message = queries.encode(request)
        if len(message) > LONGEST_REQUEST:
            raise UsageError(f"The key is too long to ask another worker. A query holds {LONGEST_REQUEST:,} bytes.")
        who, owner = f"The worker at {address}, which has {task},", membership.owner(task)
        try:
            async with asyncio.timeout(min(_REPLY_WITHIN, self._patience)):
                reply = await self._connections.ask(address, message)
        except Refusal as refusal:
            raise _Final(f"{who} {refusal}.", owner) from None
        except OSError as error:
            advice = "If it is on another machine, set" if is_loopback(address) else "Check the network, and"
            why = str(error) or "it is silent"
            raise NotLocal(f"{who} cannot be reached ({why}). {advice} its query_address.", owner) from None
        if isinstance(reply, Declined):
            raise (_Final if reply.final else NotLocal)(f"The worker at {address} says: {reply.reason}", owner)
        return reply

"""What user code can find out about where it runs: the worker's resources and limits, and the job in hand.

The variable is set once per pooled runner, and `job` changes as an attribute, so a record pays nothing for it.
"""

from __future__ import annotations

import asyncio
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from asyncstreams._policies import Limit
    from asyncstreams._scheduling.job import Job
    from asyncstreams._scheduling.limits import Limiter


class Surroundings(Protocol):
    loop: asyncio.AbstractEventLoop
    resources: dict[Any, Any]

    def limiter(self, limit: Limit, job: Job | None) -> Limiter: ...


class Scope:
    __slots__ = ("job", "surroundings")

    def __init__(self, surroundings: Surroundings) -> None:
        self.surroundings = surroundings
        self.job: Job | None = None

    def lend_slot(self) -> AbstractContextManager[None]:
        """Frees the call's slot and stops its timeout clock for the length of the block."""
        return nullcontext()

    async def sit_out(self, turn: asyncio.Future[None]) -> None:
        """Waits for a limit, with the slot lent."""
        await turn


SCOPE: ContextVar[Scope | None] = ContextVar("asyncstreams.scope", default=None)

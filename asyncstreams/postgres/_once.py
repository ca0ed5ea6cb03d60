"""`Database.once`.

A high-water offset in the transaction would be less to store. But records finish out of order, so it would pass over
those that are still to come. Each item's id is stored instead.
"""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import asyncpg

from asyncstreams import Record, Reject, UsageError
from asyncstreams.postgres._step import Known, Records, Step, id_of
from asyncstreams.postgres._transactions import Work, require_intact


class Once(Step):
    def __init__(
        self,
        function: Callable[[asyncpg.Connection, list[Any]], Awaitable[object]],
        name: str,
        schema: str | None,
        keep: float,
    ) -> None:
        super().__init__(schema, keep)
        self._function = function
        self._name = name

    def placed(self, *, after_state: bool, shares_records: bool) -> None:
        if shares_records:
            raise UsageError(
                f"The function that once made for {self._name!r} is in two steps that one record can reach, so the "
                "second would leave out what the first has applied. Call once for each step, with its own name."
            )

    async def _plan(self, connection: asyncpg.Connection, records: Records) -> tuple[str, Work]:
        return self._name, partial(self._apply, {id_of(record): record for record in records})

    async def _apply(self, items: dict[str, Record[Any, Any]], connection: asyncpg.Connection) -> None:
        name = self._name
        known = await self._claim(connection, name, items)
        if Known.CLASH in known.values():
            raise Reject(
                f"{name} has applied another record with the same id, so offsets have started over: this is a run on "
                "files, a test or a new cluster. Use another database or schema=, or give the app another group."
            )
        self._note_left_out(name, len(known), "it has applied before")
        if values := [record.value for id, record in items.items() if id not in known]:
            result = await self._function(connection, values)
            if isinstance(result, list | tuple) and any(isinstance(each, BaseException) for each in result):
                raise UsageError(f"The function of {name} returned an exception. A batch is all or nothing: raise it.")
            await require_intact(connection, name)

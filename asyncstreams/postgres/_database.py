"""`Database`: a pool of connections as a resource, and the functions for `map_batch` that write through it."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import asyncpg

from asyncstreams import Record, Resource, UsageError
from asyncstreams.postgres import _arguments as arguments
from asyncstreams.postgres._once import Once
from asyncstreams.postgres._step import Step
from asyncstreams.postgres._transactions import GOODBYE
from asyncstreams.postgres._upsert import Upsert

V = TypeVar("V")

_WEEK = timedelta(days=7)


class Database(Resource[asyncpg.Pool]):
    """A resource, whose `get()` gives an `asyncpg.Pool`. Further keywords go to `asyncpg.create_pool`.

    `schema` is where `once` and `upsert` keep their own tables. By default they follow the search path.
    """

    def __init__(self, url: str, *, schema: str | None = None, **options: Any) -> None:
        arguments.check_url(url)
        self._schema = None if schema is None else arguments.identifier(schema, "schema=")
        self._steps: list[Step] = []
        self._callers: dict[asyncpg.Pool, dict[str, Step]] = {}  # For each running app, who has used each name.

        async def database() -> AsyncIterator[asyncpg.Pool]:
            pool = await asyncpg.create_pool(url, **{"min_size": 1, **options})
            self._callers[pool] = {}
            try:
                for step in self._steps:
                    await step.prepare(pool)
                yield pool
            finally:
                del self._callers[pool]
                await _close(pool)

        super().__init__(database)

    def once(
        self,
        fn: Callable[[asyncpg.Connection, list[V]], Awaitable[object]],
        *,
        name: str,
        keep: float | timedelta = _WEEK,
    ) -> Callable[[Sequence[Record[Any, V]]], Awaitable[None]]:
        """A function for `records().map_batch`, which calls `fn(connection, values)` in a transaction.

        The items' ids are stored under `name` in that transaction, and items that are there already are left out.
        """
        if not callable(fn):
            raise UsageError(f"once takes an async function of a connection and a list of values, not {fn!r}.")
        step = Once(fn, arguments.step_name(name), self._schema, arguments.seconds_to_keep(keep))
        return self._function(step, name)

    def upsert(
        self, table: str | tuple[str, str], *, key: str | Sequence[str], keep: float | timedelta = _WEEK
    ) -> Callable[[Sequence[Record[Any, Any]]], Awaitable[None]]:
        """A function for `records().map_batch`, which writes each value's fields to the columns of the same names.

        A value of None deletes its row. `key` names the columns of the table's primary key, or of a unique index.
        """
        parts = arguments.table_name(table)
        step = Upsert(parts, arguments.key_columns(key), self._schema, arguments.seconds_to_keep(keep))
        return self._function(step, f"upsert-{parts[-1]}")

    def _function(self, step: Step, name: str) -> Callable[[Sequence[Record[Any, Any]]], Awaitable[None]]:
        async def write(records: Sequence[Record[Any, Any]]) -> None:
            pool = self.get()
            if isinstance(step, Once) and self._callers.get(pool, {}).setdefault(name, step) is not step:
                raise UsageError(
                    f"Two calls of once have name={name!r}, so each would leave out what the other has applied. "
                    "Give each its own name."
                )
            await step.write(pool, records)

        self._steps.append(step)
        write.__name__ = name  # The step's default name.
        vars(write)["__asyncstreams_placed__"] = step.placed
        return write


async def _close(pool: asyncpg.Pool) -> None:
    try:
        async with asyncio.timeout(GOODBYE):
            await pool.close()
    except Exception:
        pool.terminate()

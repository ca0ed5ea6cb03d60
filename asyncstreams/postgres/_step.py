"""What `once` and `upsert` share: the ids of the items that they have applied."""

import asyncio
import logging
import math
import zlib
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from enum import Enum
from hashlib import blake2b
from typing import Any
from uuid import uuid4

import asyncpg

from asyncstreams import Record, UsageError
from asyncstreams.postgres._tables import IDS, Table
from asyncstreams.postgres._transactions import Transactions, Work, connected, is_lost

log = logging.getLogger("asyncstreams.postgres")

_PRUNE_EVERY = 60
_PRUNE_ROWS = 10_000
_LOG_EVERY = 10
_CONNECTIONS_TRIED = 3  # For one call. The ids make that safe, even if a commit had gone through.

# An id that another transaction has inserted makes this one wait for the outcome. In order, so they cannot deadlock.
_CLAIM = """
WITH claimed AS (
    INSERT INTO {table} (name, expires, id, "offset", timestamp_ms, checksum)
    SELECT $1, now() + make_interval(secs => $2), *
    FROM unnest($3::uuid[], $4::bigint[], $5::bigint[], $6::bigint[]) AS given (id) ORDER BY id
    ON CONFLICT DO NOTHING RETURNING id
)
SELECT unnest($3::uuid[]) EXCEPT SELECT id FROM claimed
"""
_READ = 'SELECT id, "offset", timestamp_ms, checksum FROM {table} WHERE name = $1 AND id = ANY ($2::uuid[])'

Records = Sequence[Record[Any, Any]]


class Known(Enum):
    """What an id that is already stored says of an item."""

    APPLIED = "it has been applied"
    COPY = "it has been applied from another offset, as when a repartition topic holds it twice"
    # Either may differ when an item comes by again. If both do, then offsets have started over unknown to the app,
    # as they do on a new cluster and in each run on files.
    CLASH = "an item with another timestamp and another value had its id"


def digest(text: str) -> str:
    return blake2b(text.encode(), digest_size=16).hexdigest()


def checksum(value: object) -> int:
    return zlib.crc32(repr(value).encode(errors="replace"))


class Step(ABC):
    def __init__(self, schema: str | None, keep: float) -> None:
        self._keep = keep
        self._ids = Table(schema, IDS)
        self._tables = [self._ids]
        self._prepared: asyncpg.Pool | None = None
        self._run = ""  # Tells this run of the app from every other.
        self._transactions: dict[str, Transactions] = {}
        self._prune_at = self._log_at = -math.inf

    @abstractmethod
    def placed(self, *, after_state: bool, shares_records: bool) -> None:
        """A topology has got a step with this function.

        `after_state` says whether its values are worked out from state, and `shares_records` whether its records can
        reach another such step.
        """

    @abstractmethod
    async def _plan(self, connection: asyncpg.Connection, records: Records) -> tuple[str, Work]:
        """The name that the ids are stored under, and what to do in the transaction."""

    async def prepare(self, pool: asyncpg.Pool) -> None:
        async with connected(pool) as connection:
            for table in self._tables:
                await table.prepare(connection)
        self._prepared = pool
        self._run = uuid4().hex

    async def write(self, pool: asyncpg.Pool, records: Records) -> None:
        if not (isinstance(records, Sequence) and all(isinstance(record, Record) for record in records)):
            raise UsageError("once and upsert take batches of records. Write stream.records().map_batch(...).")
        if not records:
            return
        if pool is not self._prepared:  # A test may have replaced the resource.
            await self.prepare(pool)
        for tries_left in reversed(range(_CONNECTIONS_TRIED)):
            async with connected(pool) as connection:
                try:
                    await self._write(connection, records)
                    return
                except Exception as error:
                    if not (tries_left and is_lost(connection)):
                        raise
                    log.warning("A batch has lost its connection (%s), and takes another.", type(error).__name__)

    async def _write(self, connection: asyncpg.Connection, records: Records) -> None:
        name, work = await self._plan(connection, records)
        await self._prune(connection, name, max(_PRUNE_ROWS, 2 * len(records)))
        if name not in self._transactions:
            self._transactions[name] = Transactions(name)
        await self._transactions[name].run(connection, work)

    async def _claim(
        self, connection: asyncpg.Connection, name: str, items: Mapping[str, Record[Any, Any]]
    ) -> dict[str, Known]:
        """Stores the ids of `items`, and returns those that were there already."""
        offsets = [record.offset for record in items.values()]
        timestamps = [record.timestamp_ms for record in items.values()]
        checksums = [checksum(record.value) for record in items.values()]
        claim = _CLAIM.format(table=self._ids.name)
        found = await connection.fetch(claim, name, self._keep, list(items), offsets, timestamps, checksums)
        taken = [id for (id,) in found]
        known = {id.hex: Known.APPLIED for id in taken}
        if taken:
            read = _READ.format(table=self._ids.name)
            for id, offset, timestamp, stored in await connection.fetch(read, name, taken):
                record = items[id.hex]
                if timestamp != record.timestamp_ms and stored != checksum(record.value):
                    known[id.hex] = Known.CLASH
                elif offset != record.offset:
                    known[id.hex] = Known.COPY
        return known

    def _note_left_out(self, name: str, count: int, why: str) -> None:
        now = asyncio.get_running_loop().time()
        if count and now >= self._log_at:
            self._log_at = now + _LOG_EVERY
            log.info("%s leaves out %d items of a batch, which %s.", name, count, why)

    async def _prune(self, connection: asyncpg.Connection, name: str, most: int) -> None:
        now = asyncio.get_running_loop().time()
        if now < self._prune_at:
            return
        self._prune_at = now + min(_PRUNE_EVERY, self._keep)
        for table in self._tables:
            if await table.prune(connection, name, self._keep, most) == most:
                self._prune_at = now  # The next batch goes on with it.


def id_of(record: Record[Any, Any]) -> str:
    """As 32 hex digits. A record that a test has made may have any id."""
    id = record.id
    if not id:
        raise UsageError("The record has no id. In a test, give each its own, as in Record(key, value, id='1').")
    return id if len(id) == 32 and not id.strip("0123456789abcdef") else digest(id)

"""`Database.upsert`, and how it tells an older change from a newer one.

Offsets alone cannot: they start over when a topic is made again, timers have none, and the children of a record share
one. Timestamps alone cannot, since they need not rise. Ids nearly can. Whatever a frozen worker still holds, its
successor applies before anything newer of that key, so an item whose id is stored is not new.

That leaves the older item that nobody has applied: a replayed dead letter, or one that the successor gave up. For those
each row's last position is kept too, also after a delete.

A stage with several inputs may take them in another order after a crash, and then an item that was applied brings a
newer row than it did. So a run that made a row's last change may go on changing it: its own items come in key order.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import asyncpg

from asyncstreams.postgres._rows import Row, row_of
from asyncstreams.postgres._step import Known, Records, Step, digest, id_of
from asyncstreams.postgres._tables import POSITIONS, Table
from asyncstreams.postgres._target import Target
from asyncstreams.postgres._transactions import Work

# Locks each row's position, even one that is not there yet. In order, so that batches cannot deadlock.
_LOCK = """
INSERT INTO {table} (id, name, expires)
SELECT id, $1, now() + make_interval(secs => $2) FROM unnest($3::uuid[]) AS id ORDER BY id
ON CONFLICT (id, name) DO UPDATE SET expires = excluded.expires
RETURNING id, last, writer, topic, partition, "offset", timestamp_ms
"""
_MOVE = """
INSERT INTO {table} (name, expires, id, last, writer, topic, partition, "offset", timestamp_ms)
SELECT $1, now(), *
FROM unnest($2::uuid[], $3::uuid[], $4::uuid[], $5::text[], $6::integer[], $7::bigint[], $8::bigint[])
ON CONFLICT (id, name) DO UPDATE SET last = excluded.last, writer = excluded.writer, topic = excluded.topic,
    partition = excluded.partition, "offset" = excluded."offset", timestamp_ms = excluded.timestamp_ms
"""


class Position(NamedTuple):
    id: str
    writer: str
    topic: str
    partition: int
    offset: int
    timestamp_ms: int


def replaces(item: Position, last: Position | None, known: Known | None) -> bool:
    """Whether `item` may change a row that `last` wrote. `known` is None if its id is new."""
    if last is None or item.id == last.id:  # Writing the last again does no harm, and lets a reset refill the table.
        return True
    same_log = (item.topic, item.partition) == (last.topic, last.partition) and min(item.offset, last.offset) >= 0
    if known is Known.COPY:
        return False
    if known is Known.APPLIED:
        same_input = (item.topic, item.offset < 0) == (last.topic, last.offset < 0)  # Timers count as an input.
        return same_log and item.offset > last.offset if same_input else item.writer == last.writer
    # A lower offset with a later timestamp is what a topic that was made again brings.
    return not (same_log and item.offset < last.offset and item.timestamp_ms <= last.timestamp_ms)


class Upsert(Step):
    def __init__(self, table: Sequence[str], key: Sequence[str], schema: str | None, keep: float) -> None:
        super().__init__(schema, keep)
        self._table = table
        self._key = key
        self._positions = Table(schema, POSITIONS)
        self._tables.append(self._positions)

    async def _plan(self, connection: asyncpg.Connection, records: Records) -> tuple[str, Work]:
        target = await Target.describe(connection, self._table, self._key)
        rows = [row_of(record, self._key) for record in records]
        for row in rows:
            target.check(row)
        return target.name, partial(self._apply, target, records, rows)

    async def _apply(self, target: Target, records: Records, rows: list[Row], connection: asyncpg.Connection) -> None:
        keys = [digest(text) for text in await target.spell_keys(connection, rows)]
        ids = [digest(id_of(record) + key) for record, key in zip(records, keys, strict=True)]
        known = await self._claim(connection, target.name, dict(zip(ids, records, strict=True)))
        positions = await self._lock(connection, target.name, set(keys))
        deleted: dict[str, Row] = {}
        written: dict[str, Row] = {}
        left_out = 0
        for record, row, key, id in zip(records, rows, keys, ids, strict=True):
            position = Position(id, self._run, record.topic, record.partition, record.offset, record.timestamp_ms)
            if not replaces(position, positions.get(key), known.get(id)):
                left_out += 1
                continue
            positions[key] = position
            if record.value is None:
                deleted[key] = row
                written.pop(key, None)
            else:
                written[key] = written.get(key, {}) | row
        self._note_left_out(target.name, left_out, "are older than their rows")
        await target.delete(connection, list(deleted.values()))
        await target.upsert(connection, written.values())
        if moved := [(key, *positions[key]) for key in deleted | written]:
            await connection.execute(_MOVE.format(table=self._positions.name), target.name, *zip(*moved, strict=True))

    async def _lock(self, connection: asyncpg.Connection, name: str, keys: set[str]) -> dict[str, Position]:
        found = await connection.fetch(_LOCK.format(table=self._positions.name), name, self._keep, list(keys))
        return {key.hex: Position(last.hex, writer.hex, *place) for key, last, writer, *place in found if last}

"""`Database.upsert`."""

from collections.abc import Sequence
from functools import partial

import asyncpg

from asyncstreams.postgres._order import Position, furthest, replaces, replay_replaces
from asyncstreams.postgres._rows import Row, row_of
from asyncstreams.postgres._step import Records, Step, digest, id_of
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


class Upsert(Step):
    def __init__(self, table: Sequence[str], key: Sequence[str], schema: str | None, keep: float) -> None:
        super().__init__(schema, keep)
        self._table = table
        self._key = key
        self._positions = Table(schema, POSITIONS)
        self._tables.append(self._positions)
        self._after_state: set[bool] = set()  # Of each step that it is the function of.

    def placed(self, *, after_state: bool, shares_records: bool) -> None:
        self._after_state.add(after_state)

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
        after_state = any(self._after_state) if len(self._after_state) == 1 else None
        for record, row, key, id in zip(records, rows, keys, ids, strict=True):
            position = Position(id, self._run, record.topic, record.partition, record.offset, record.timestamp_ms)
            last = positions.get(key)
            if record.replayed:
                is_newer = replay_replaces(position, last, known.get(id), after_state)
                position = furthest(position, last)
            else:
                is_newer = replaces(position, last, known.get(id))
            if not is_newer:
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

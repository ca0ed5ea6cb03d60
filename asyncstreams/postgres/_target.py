"""The user's table that `upsert` writes, and the statements for it."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import asyncpg

from asyncstreams import Reject, UsageError
from asyncstreams.postgres._arguments import quoted
from asyncstreams.postgres._rows import Column, Row, encode

_DESCRIBE = """
SELECT nspname, relname, attname, format_type(atttypid, atttypmod), coalesce(element.typname, base.typname)
FROM pg_attribute
    JOIN pg_class ON pg_class.oid = attrelid
    JOIN pg_namespace ON pg_namespace.oid = relnamespace
    JOIN pg_type own ON own.oid = atttypid
    JOIN pg_type base ON base.oid = coalesce(nullif(own.typbasetype, 0), own.oid)
    LEFT JOIN pg_type element ON element.oid = base.typelem AND base.typcategory = 'A'
WHERE attrelid = to_regclass($1) AND attnum > 0 AND NOT attisdropped
"""


@dataclass(frozen=True)
class Target:
    name: str  # Quoted, and with its schema.
    columns: dict[str, Column]
    key: Sequence[str]

    @classmethod
    async def describe(cls, connection: asyncpg.Connection, table: Sequence[str], key: Sequence[str]) -> Self:
        """Asked for each batch, so that a migration needs no restart."""
        found = await connection.fetch(_DESCRIBE, quoted(*table))
        if not found:
            raise UsageError(f"There is no table {quoted(*table)}. Create it, or check its name, in which case counts.")
        columns = {name: Column(type, kind) for _, _, name, type, kind in found}
        target = cls(quoted(found[0]["nspname"], found[0]["relname"]), columns, key)
        if missing := [name for name in key if name not in columns]:
            raise UsageError(f"key= names the column {missing[0]!r}, which {target.name} does not have.")
        return target

    def check(self, row: Row) -> None:
        for field in row:
            if field not in self.columns:
                raise Reject(f"{self.name} has no column {field!r}. Add it, or drop the field in an earlier map.")

    async def spell_keys(self, connection: asyncpg.Connection, rows: Sequence[Row]) -> list[str]:
        """Each row's key as PostgreSQL writes it, in which 7 and "07" are the same integer."""
        names = ", ".join(f"key{number}" for number in range(len(self.key)))
        given = f"ROWS FROM (json_to_recordset($1::text::json) AS ({self._typed(self.key)})) WITH ORDINALITY"
        query = f"SELECT ROW({names})::text FROM {given} AS given ({names}, place) ORDER BY place"
        return [text for (text,) in await connection.fetch(query, self._keys(rows))]

    async def delete(self, connection: asyncpg.Connection, rows: Sequence[Row]) -> None:
        if rows:
            same = " AND ".join(f"target.{quoted(name)} = given.{quoted(name)}" for name in self.key)
            query = f"DELETE FROM {self.name} AS target USING {self._given(self.key)} WHERE {same}"
            await connection.execute(query, self._keys(rows))

    async def upsert(self, connection: asyncpg.Connection, rows: Iterable[Row]) -> None:
        alike = defaultdict(list)
        for row in rows:
            alike[tuple(sorted(row))].append(row)
        for names, group in alike.items():
            changes = ", ".join(f"{quoted(name)} = excluded.{quoted(name)}" for name in names if name not in self.key)
            query = (
                f"INSERT INTO {self.name} AS target ({_listed(names)}) OVERRIDING SYSTEM VALUE "
                f"SELECT * FROM {self._given(names)} "
                f"ON CONFLICT ({_listed(self.key)}) DO {f'UPDATE SET {changes}' if changes else 'NOTHING'}"
            )
            try:
                await connection.execute(query, encode(group, self.columns))
            except asyncpg.InvalidColumnReferenceError as error:
                raise UsageError(
                    f"{self.name} needs a primary key or a unique index on exactly ({_listed(self.key)})."
                ) from error

    def _keys(self, rows: Sequence[Row]) -> str:
        return encode([{name: row[name] for name in self.key} for row in rows], self.columns)

    def _given(self, names: Iterable[str]) -> str:
        return f"json_to_recordset($1::text::json) AS given ({self._typed(names)})"

    def _typed(self, names: Iterable[str]) -> str:
        return ", ".join(f"{quoted(name)} {self.columns[name].type}" for name in names)


def _listed(names: Iterable[str]) -> str:
    return ", ".join(map(quoted, names))

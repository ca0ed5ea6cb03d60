"""The tables that the library keeps in the user's database. docs/formats.md describes them."""

import re

import asyncpg

from asyncstreams import AsyncStreamsError
from asyncstreams.postgres._arguments import quoted

VERSION = 1

IDS = "asyncstreams_ids"
POSITIONS = "asyncstreams_positions"

_OWN_COLUMNS = {
    IDS: '"offset" bigint NOT NULL, timestamp_ms bigint NOT NULL, checksum bigint NOT NULL',
    POSITIONS: 'last uuid, writer uuid, topic text, partition integer, "offset" bigint, timestamp_ms bigint',
}
_CREATE = """\
CREATE TABLE {table} (
    id uuid, name text COLLATE "C", expires timestamptz NOT NULL,
    {columns},
    PRIMARY KEY (id, name)
);
CREATE INDEX ON {table} (name, expires);
COMMENT ON TABLE {table} IS 'asyncstreams format {version}';
"""
_FIND = """
SELECT obj_description(oid, 'pg_class') AS comment,
    bool_and(has_table_privilege(oid, privilege)) AS usable
FROM pg_class, unnest('{SELECT,INSERT,UPDATE,DELETE}'::text[]) AS privilege
WHERE oid = to_regclass($1) GROUP BY oid
"""
# Time is measured by the step's last write before the grace, and not by the clock. So a stop of any length expires
# nothing until the app has had the grace to come by the items that were under way.
_PRUNE = """
DELETE FROM {table} WHERE ctid = ANY (ARRAY (
    SELECT ctid FROM {table} WHERE name = $1 AND expires < (
        SELECT max(expires) - make_interval(secs => $2) FROM {table}
        WHERE name = $1 AND expires < now() + make_interval(secs => $2) - make_interval(secs => $3)
    )
    LIMIT $4 FOR UPDATE SKIP LOCKED
))
"""
_GRACE = 3600


class Table:
    def __init__(self, schema: str | None, name: str) -> None:
        self.name = quoted(name) if schema is None else quoted(schema, name)
        self.definition = _CREATE.format(table=self.name, columns=_OWN_COLUMNS[name], version=VERSION)
        self._grant = f"GRANT SELECT, INSERT, UPDATE, DELETE ON {self.name} TO the_role;"

    async def prepare(self, connection: asyncpg.Connection) -> None:
        """Makes the table if it is missing, and checks that this release and this role can use it."""
        found = await connection.fetchrow(_FIND, self.name) or await self._create(connection)
        version = re.fullmatch(r"asyncstreams format (\d+)", found["comment"] or "")
        if version and int(version[1]) > VERSION:
            raise AsyncStreamsError(
                f"The table {self.name} is in format {version[1]}, and this release reads up to {VERSION}. "
                "Upgrade asyncstreams."
            )
        if not found["usable"]:
            raise AsyncStreamsError(f"This role may not use the table {self.name}. Have its owner run: {self._grant}")

    async def _create(self, connection: asyncpg.Connection) -> asyncpg.Record:
        try:
            await connection.execute(self.definition)  # One message, and so one transaction.
        except asyncpg.PostgresError as error:
            if found := await connection.fetchrow(_FIND, self.name):  # Another worker was first.
                return found
            raise AsyncStreamsError(
                f"The table {self.name} is missing, and could not be made: {error.message}. Give Database a schema= "
                f"in which this role may create tables, or have another role run: {' '.join(self.definition.split())} "
                f"{self._grant}"
            ) from error
        return await connection.fetchrow(_FIND, self.name)

    async def prune(self, connection: asyncpg.Connection, name: str, keep: float, most: int) -> int:
        """Deletes up to `most` of a step's expired rows, and returns how many."""
        status = await connection.execute(_PRUNE.format(table=self.name), name, keep, min(keep, _GRACE), most)
        return int(status.split()[-1])

"""Applies change events to a PostgreSQL table in batches. A tombstone deletes its row.

DATABASE_URL=postgresql://localhost/shop asyncstreams run replicate.py:topology
"""

import os
from collections.abc import AsyncIterator
from dataclasses import dataclass

import asyncpg

from asyncstreams import Breaker, Record, Reject, Retry, Topology, resource

CONNECTIONS = 4
SCHEMA = "CREATE TABLE IF NOT EXISTS products (id text PRIMARY KEY, name text, cents integer CHECK (cents >= 0))"
UPSERT = "INSERT INTO products VALUES ($1, $2, $3) ON CONFLICT (id) DO UPDATE SET name = $2, cents = $3"
DELETE = "DELETE FROM products WHERE id = ANY($1)"


@dataclass
class Product:
    name: str
    cents: int


@resource
async def database() -> AsyncIterator[asyncpg.Pool]:
    async with asyncpg.create_pool(os.environ["DATABASE_URL"], min_size=1, max_size=CONNECTIONS) as pool:
        await pool.execute(SCHEMA)
        yield pool


async def apply(changes: list[Record[str, Product | None]]) -> None:
    # A batch has at most one change for each key, so the order within it does not matter.
    rows = [(change.key, change.value.name, change.value.cents) for change in changes if change.value]
    deleted = [change.key for change in changes if change.value is None]
    try:
        async with database.get().acquire() as connection, connection.transaction():
            await connection.executemany(UPSERT, rows)
            await connection.execute(DELETE, deleted)
    except (asyncpg.IntegrityConstraintViolationError, asyncpg.DataError) as error:
        raise Reject(str(error)) from error  # The batch is halved until the bad row is alone.


topology = Topology("replicate", resources=[database], dead_letter="products-dead")
changes = topology.source("products", value=Product | None).records()
changes.map_batch(apply, size=500, concurrency=CONNECTIONS, timeout=30, retry=Retry(5), breaker=Breaker(5))

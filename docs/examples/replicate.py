"""Applies change events to a PostgreSQL table in batches. A tombstone deletes its row.

DATABASE_URL=postgresql://localhost/shop asyncstreams run replicate.py:topology
"""

import os
from collections.abc import AsyncIterator
from dataclasses import dataclass

from asyncstreams import Breaker, Retry, Topology, resource
from asyncstreams.postgres import Database

CONNECTIONS = 4
SCHEMA = "CREATE TABLE IF NOT EXISTS products (id text PRIMARY KEY, name text, cents integer CHECK (cents >= 0))"

database = Database(os.environ["DATABASE_URL"], max_size=CONNECTIONS)


@dataclass
class Product:
    name: str
    cents: int


@resource
async def tables() -> AsyncIterator[None]:
    await database.get().execute(SCHEMA)
    yield


topology = Topology("replicate", resources=[database, tables], dead_letter="products-dead")
changes = topology.source("products", value=Product | None).records()

# The record's key goes into the column id. A row that PostgreSQL refuses becomes a dead letter, and the rest go on.
write = database.upsert("products", key="id")
changes.map_batch(write, size=500, concurrency=CONNECTIONS, timeout=30, retry=Retry(5), breaker=Breaker(5))

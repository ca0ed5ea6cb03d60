"""A ledger in PostgreSQL. Each transfer moves its money exactly once, and a table of customers follows its topic.

DATABASE_URL=postgresql://localhost/bank asyncstreams run ledger.py:topology
"""

import os
from collections import Counter
from dataclasses import dataclass

import asyncpg

from asyncstreams import Breaker, Reject, Retry, Topology
from asyncstreams.postgres import Database

# Run this once, before the app.
SCHEMA = """
CREATE TABLE accounts (id text PRIMARY KEY, cents bigint NOT NULL);
CREATE TABLE customers (id text PRIMARY KEY, name text NOT NULL, email text);
"""
# Batches that lock their rows in the same order cannot deadlock.
ADD = """
INSERT INTO accounts SELECT * FROM unnest($1::text[], $2::bigint[]) AS change (id, cents) ORDER BY id
ON CONFLICT (id) DO UPDATE SET cents = accounts.cents + excluded.cents
"""


@dataclass
class Transfer:
    payer: str
    payee: str
    cents: int


@dataclass
class Customer:
    name: str
    email: str | None = None


async def book(connection: asyncpg.Connection, transfers: list[Transfer]) -> None:
    changes: Counter[str] = Counter()
    for transfer in transfers:
        if transfer.cents <= 0:
            raise Reject("The amount must be positive.")  # The batch is halved until this transfer is alone.
        changes[transfer.payer] -= transfer.cents
        changes[transfer.payee] += transfer.cents
    await connection.execute(ADD, list(changes), list(changes.values()))


bank = Database(os.environ["DATABASE_URL"])
topology = Topology("ledger", resources=[bank], dead_letter="ledger-dead")

transfers = topology.source("transfers", value=Transfer).records()
transfers.map_batch(bank.once(book, name="book"), size=500, timeout=60, retry=Retry(10), breaker=Breaker(5))

customers = topology.source("customers", value=Customer | None).records()
customers.map_batch(bank.upsert("customers", key="id"), size=500, timeout=60, retry=Retry(10), breaker=Breaker(5))

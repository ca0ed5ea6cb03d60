"""Credits accounts in PostgreSQL, with `Database.once` or in a plain transaction."""

import os

import msgspec

from asyncstreams import Retry, Topology
from asyncstreams.postgres import Database

shop = Database(os.environ["BENCH_DATABASE"])


class Payment(msgspec.Struct):
    account: int
    cents: int


async def credit(connection, payments):
    changes = sorted((payment.account, payment.cents) for payment in payments)
    await connection.executemany("UPDATE accounts SET cents = cents + $2 WHERE id = $1", changes)


async def credit_plainly(payments):
    async with shop.get().acquire() as connection, connection.transaction():
        await credit(connection, payments)


topology = Topology("ledger", resources=[shop])
payments = topology.source(os.environ["BENCH_SOURCE"], value=Payment)
options = {"size": 500, "concurrency": 4, "retry": Retry(5)}
if os.environ["BENCH_ONCE"] == "True":
    payments.records().map_batch(shop.once(credit, name="credit"), **options)
else:
    payments.map_batch(credit_plainly, **options)

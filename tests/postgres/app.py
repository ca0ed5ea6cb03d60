"""The worker that the tests on Kafka kill and freeze. It stops itself in the transaction of the record STOP_AT."""

import os
import signal

from asyncstreams import Retry, Topology
from asyncstreams.postgres import Database, _transactions

_transactions.LOCK_WAIT, _transactions.SILENCE = 0.5, 1.0

GROUP = os.environ["GROUP"]
shop = Database(os.environ["DATABASE_URL"])


async def enter(connection, ids):
    await connection.execute("INSERT INTO entries (id) SELECT unnest($1::integer[])", ids)
    if int(os.environ["STOP_AT"]) in ids:
        os.kill(os.getpid(), signal.SIGSTOP)


def row(record):
    return None if record.value % 5 == 0 else {"last": record.value}


topology = Topology(GROUP, resources=[shop])
ids = topology.source(f"{GROUP}-in", value=int).records()
entered = ids.map_batch(shop.once(enter, name="enter"), size=7, wait=0.005, retry=Retry(5))
entered.map(row).records().map_batch(shop.upsert("rows", key="key"), size=7, wait=0.005, retry=Retry(5))

"""`docs/examples/revenue.py`, as two workers under uvicorn on real Kafka and PostgreSQL."""

import asyncio
import json
import os
import runpy
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from random import Random

import httpx
import pytest
from confluent_kafka import Producer

from tests.postgres.rig import ONE_SERVER
from tests.support.outsider import Outsider, eventually

pytestmark = ONE_SERVER

EXAMPLES = Path(__file__).parents[2] / "docs" / "examples"
COUNTRIES = ("DE", "JP", "US")
SHOP = """
CREATE TABLE customers (id integer PRIMARY KEY, country text);
CREATE TABLE orders (id integer PRIMARY KEY, customer_id integer, cents integer, status text, placed_at timestamptz);
"""
QUERY = """
SELECT country, (placed_at AT TIME ZONE zone)::date AS day, count(*) AS orders, sum(cents) AS cents
FROM orders JOIN customers ON customers.id = customer_id
JOIN (VALUES ('DE', 'Europe/Berlin'), ('JP', 'Asia/Tokyo'), ('US', 'America/New_York')) AS zones (country, zone)
USING (country) WHERE status = 'paid' GROUP BY 1, 2
"""


class Shop:
    """Changes its tables at random, and writes the events that Debezium would.

    Its producer partitions by CRC32 and puts spaces into keys, and the two topics differ in size.
    """

    def __init__(self, sql, brokers, prefix):
        self._sql, self._prefix, self._random = sql, prefix, Random(0)
        self._producer = Producer({"bootstrap.servers": brokers})
        for table, partitions in (("orders", 2), ("customers", 1)):
            Outsider(brokers).create(f"{prefix}.public.{table}", partitions)

    async def change(self, times):
        random = self._random
        for _ in range(times):
            if random.random() < 0.25:
                await self._write("customers", random.randrange(8), {"country": random.choice(COUNTRIES)})
                continue
            order = {
                "customer_id": random.choice([None, *range(9)]),
                "cents": random.randrange(10_000),
                "status": random.choice(("paid", "paid", "paid", "refunded")),
                "placed_at": f"2025-03-{random.choice((29, 30))}T{random.randrange(24):02}:30:00.000000Z",
            }
            await self._write("orders", random.randrange(60), order)
        assert self._producer.flush(30) == 0

    async def _write(self, table, id, columns):
        before = await self._sql.fetchval(f"DELETE FROM {table} WHERE id = $1 RETURNING to_json({table})", id)
        after = None if before and self._random.random() < 0.2 else {"id": id, **columns}
        event = {"before": before and json.loads(before), "after": after, "source": {"table": table}}
        event["op"] = "c" if not before else "u" if after else "d"
        topic, key = f"{self._prefix}.public.{table}", json.dumps({"id": id})
        self._producer.produce(topic, json.dumps(event), key)
        if after:
            insert = f"INSERT INTO {table} SELECT * FROM json_populate_record(NULL::{table}, $1)"
            await self._sql.execute(insert, json.dumps(after))
        else:
            self._producer.produce(topic, None, key)


@pytest.fixture
def start_worker(kafka, url, unique, tmp_path):
    settings = {"BROKERS": kafka, "GROUP": unique, "STATE_DIR": str(tmp_path), "QUERY_TOKEN": "a secret of the test"}
    variables = {f"ASYNCSTREAMS_{name}": value for name, value in settings.items()}
    variables |= {"DATABASE_URL": url, "DEBEZIUM_TOPIC_PREFIX": unique}
    with ExitStack() as stack:

        def start():
            with socket.create_server(("127.0.0.1", 0)) as listener:
                address, fd = f"http://127.0.0.1:{listener.getsockname()[1]}", listener.fileno()
                command = [sys.executable, "-m", "uvicorn", "revenue:api", f"--fd={fd}", "--no-access-log"]
                process = subprocess.Popen(command, cwd=EXAMPLES, env=os.environ | variables, pass_fds=[fd])
            stack.callback(process.wait)
            stack.callback(process.kill)
            client = httpx.Client(base_url=address, trust_env=False, verify=False, timeout=60)
            return process, stack.enter_context(client)

        yield start


def totals(rows):
    return {(row["country"], str(row["day"])): {"orders": row["orders"], "cents": row["cents"]} for row in rows}


def served(worker):
    replies = {country: worker.get(f"/revenue/{country}") for country in COUNTRIES}
    days = {country: reply.json() for country, reply in replies.items() if reply.is_success}
    return {(country, day): total for country in days for day, total in days[country].items()}


async def assert_equal_to_sql(sql, workers):
    expected, loop = totals(await sql.fetch(QUERY)), asyncio.get_running_loop()
    assert len(expected) > 5

    def stored():
        return totals(asyncio.run_coroutine_threadsafe(sql.fetch("SELECT * FROM revenue"), loop).result())

    def by_day(worker):
        return {(country, day): worker.get(f"/revenue/{country}/{day}").json() for country, day in expected}

    def agree():
        return stored() == expected and all(served(each) == by_day(each) == expected for each in workers)

    await asyncio.to_thread(eventually, agree)


async def test_every_worker_and_the_database_have_what_sql_gives(kafka, url, sql, unique, start_worker, monkeypatch):
    monkeypatch.setenv("DATABASE_URL", url)
    await sql.execute(SHOP + runpy.run_path(str(EXAMPLES / "revenue.py"))["SCHEMA"])
    shop = Shop(sql, kafka, unique)
    await shop.change(150)
    (leaving, first), (_, second) = start_worker(), start_worker()
    await assert_equal_to_sql(sql, [first, second])
    assert first.get("/revenue/DE/2020-01-01").json() == {"orders": 0, "cents": 0}

    await shop.change(75)
    leaving.terminate()
    await shop.change(75)
    await assert_equal_to_sql(sql, [second])

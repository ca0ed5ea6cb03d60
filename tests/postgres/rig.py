"""Calls the functions of a `Database` as a worker would, with records of the test's own making."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from asyncstreams import Record, Topology
from asyncstreams.testing import Harness

ONE_SERVER = pytest.mark.xdist_group("postgres")
ENTRIES = "CREATE TABLE entries (place serial, id integer CHECK (id >= 0))"


async def enter(connection, ids):
    await connection.execute("INSERT INTO entries (id) SELECT unnest($1::integer[])", ids)


async def entries(sql):
    return [id for (id,) in await sql.fetch("SELECT id FROM entries ORDER BY place")]


def record(offset, value, key="k", topic="in", **facts):
    return Record(key, value, **{"topic": topic, "offset": offset, "id": f"{topic}-{offset}", **facts})


@asynccontextmanager
async def opened(*databases):
    topology = Topology("app", resources=databases)
    topology.source("in").sink("out")
    async with Harness(topology, clock="real"):
        yield


async def until(condition, timeout=50):
    async with asyncio.timeout(timeout):
        while not await condition():
            await asyncio.sleep(0.02)

"""Scans of keys and values whose schemas are in a registry."""

from typing import Annotated

import msgspec
import pytest

from asyncstreams import Topology
from asyncstreams.serdes import Avro, JsonSchema, SchemaRegistry
from asyncstreams.testing import Harness
from tests.observe.rig import until
from tests.queries.group import pairs


class Id(msgspec.Struct, frozen=True, order=True):
    id: int


class Order(msgspec.Struct):
    customer: int


class Customer(msgspec.Struct):
    country: str


def shop(serde):
    key = Annotated[Id, serde]
    topology = Topology("t", commit_interval=0.02)
    orders = topology.table("orders", key=key, value=Annotated[Order, serde])
    customers = topology.table("customers", key=key, value=Annotated[Customer, serde])
    placed = orders.join(customers, on=lambda order: Id(order.customer), name="placed")
    counts = placed.group_by(lambda pair: Id(pair[0].customer), key=key, name="by-customer").count(name="counts")
    return topology, (orders, placed, counts)


@pytest.mark.parametrize("serde", [Avro, JsonSchema])
async def test_a_scan_fetches_the_schemas_that_its_worker_has_not_met(server, serde, tmp_path):
    expected = [
        [(Id(number), Order(7)) for number in range(3)],
        [(Id(number), (Order(7), Customer("NO"))) for number in range(3)],
        [(Id(7), 3)],
    ]

    async def scanned():
        return [sorted(await pairs(harness.scan(table, remote=True))) for table in tables]

    async def is_complete():
        return await scanned() == expected

    topology, tables = shop(serde(SchemaRegistry(server.url)))
    async with Harness(topology, clock="real", state_dir=tmp_path) as harness:
        await harness.send("customers", Customer("NO"), Id(7), wait=False)
        for number in range(3):
            await harness.send("orders", Order(7), Id(number), wait=False)
        await until(is_complete)

    topology, tables = shop(serde(SchemaRegistry(server.url)))
    cluster, harness = harness._cluster, Harness(topology, clock="real", state_dir=tmp_path)
    harness._cluster = cluster
    async with harness:
        asked = len(server.requests)
        assert await scanned() == expected
        assert len(server.requests) > asked

"""What producers may vary without changing the meaning: a key's schema id, and a byte order mark."""

import asyncio
from codecs import BOM_UTF8
from typing import Annotated

import msgspec

from asyncstreams import Topology
from asyncstreams.serdes import Avro, JsonSchema
from asyncstreams.testing import Harness
from tests.serdes.driving import read, record, until, write


class Customer(msgspec.Struct):
    id: int


async def test_a_global_table_finds_a_key_that_was_written_with_another_schema(server, registry):
    older, newer = (server.add("customers-key", record("Customer", id=kind)) for kind in ("int", "long"))
    topology, seen = Topology("t"), []
    key = Annotated[Customer, Avro(registry)]
    customers = topology.global_table("customers", key=key)
    topology.source("orders", key=key).left_join(customers).for_each(seen.append)
    async with Harness(topology, clock="real") as harness:
        await harness.send("customers", "Ada", key=b"\0" + older.to_bytes(4) + b"\x0e")
        async with asyncio.timeout(20):  # The table is followed in the background, and must fetch the schema first.
            while await harness.get(customers, Customer(7)) is None:
                await asyncio.sleep(0.005)
        await harness.send("orders", "tea", key=b"\0" + newer.to_bytes(4) + b"\x0e")
        await until(lambda: seen)
    assert seen == [("tea", "Ada")]


async def test_a_json_schema_payload_may_start_with_a_byte_order_mark(registry):
    data = await write(Customer, JsonSchema(registry), Customer(7))
    assert await read(Customer, JsonSchema(registry), data[:5] + BOM_UTF8 + data[5:]) == Customer(7)

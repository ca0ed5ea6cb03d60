"""A result whose codec must ask a schema registry first."""

from typing import Annotated

import msgspec

from asyncstreams.serdes import Avro, SchemaRegistry
from asyncstreams.testing import Harness
from tests.checkpoints.rig import handling
from tests.flow.rig import outputs
from tests.support.registry import Registry


class Price(msgspec.Struct):
    cents: int


async def test_the_wait_for_a_schema_does_not_repeat_the_call():
    calls = []
    with Registry() as server:

        def price() -> Annotated[Price, Avro(SchemaRegistry(server.url))]:
            calls.append(None)
            return Price(5)

        async def handle(record, ctx):
            ctx.emit((await ctx.checkpoint("price", price)).cents)

        async with Harness(handling(handle), clock="real") as harness:
            await harness.send("in", 0, "k")
            assert outputs(harness) == [5]
        assert any(request.startswith("POST") for request in server.requests)
    assert len(calls) == 1

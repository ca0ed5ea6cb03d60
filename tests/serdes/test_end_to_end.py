"""The registry's serdes under the real runtime. The clock is real, because they use sockets."""

import asyncio
from typing import Annotated

import msgspec
import pytest
from confluent_kafka.schema_registry.avro import AvroDeserializer

from asyncstreams import AsyncStreamsError, Retry, Store, Topology
from asyncstreams.serdes import Avro, Long, MsgPack
from asyncstreams.testing import Harness
from tests.serdes.driving import BY_TOPIC, ORDERS, record, until


class Order(msgspec.Struct):
    amount: int


def framed(schema_id, amount):
    """An Order in Avro, for an amount below 64."""
    return b"\0" + schema_id.to_bytes(4) + bytes([amount * 2])


def collecting(registry, seen):
    topology = Topology("t", dead_letter="dead")
    topology.source("orders", value=Annotated[Order, Avro(registry)]).for_each(lambda order: seen.append(order.amount))
    return topology


async def test_an_outage_dead_letters_nothing_and_keeps_order(server, registry):
    known, later = (server.add("orders-value", record("Order", amount=kind)) for kind in ("int", "long"))
    seen = []
    async with Harness(collecting(registry, seen), clock="real") as harness:
        await harness.send("orders", framed(known, 0), key="a")
        server.outage = 503
        for amount, schema_id in enumerate([later, known, later, known], 1):
            await harness.send("orders", framed(schema_id, amount), key="a", wait=False)
        await until(lambda: server.requests.count(f"GET /schemas/ids/{later}") >= 4)
        assert seen == [0]
        server.outage = None
        await until(lambda: len(seen) == 5)
        assert seen == [0, 1, 2, 3, 4]
        assert not harness.dead_letters


async def test_a_bad_record_is_dead_lettered_and_the_rest_go_on(server, registry):
    known = server.add("orders-value", record("Order", amount="long"))
    bad = [b"not avro", framed(99, 1), framed(2**31, 1), framed(known, 1)[:5]]
    seen = []
    async with Harness(collecting(registry, seen), clock="real") as harness:
        for data in [*bad, framed(known, 7)]:
            await harness.send("orders", data, key="a")
        assert seen == [7]
        assert [letter.record.value for letter in harness.dead_letters] == bad


async def test_a_sink_waits_for_the_registry_without_running_the_step_again(server, registry, confluent):
    calls = []

    def to_order(amount):
        calls.append(amount)
        return Order(amount)

    topology = Topology("t", dead_letter="dead")
    orders = topology.source("amounts", value=int).map(to_order, retry=Retry(1))
    orders.sink("orders", value=Annotated[Order, Avro(registry)])
    server.outage = "drop"
    async with Harness(topology, clock="real") as harness:
        for amount in range(3):
            await harness.send("amounts", amount, key="a", wait=False)
        await until(lambda: len(server.requests) >= 3)
        server.outage = None
        await harness.send("amounts", 3, key="a")
        written = [AvroDeserializer(confluent, conf=BY_TOPIC)(r.value, ORDERS) for r in harness.read("orders", bytes)]
        assert written == [{"amount": amount} for amount in range(4)]
        assert calls == [0, 1, 2, 3]
        assert not harness.dead_letters


async def test_a_key_that_needs_the_registry(server, registry):
    key = b"\0" + server.add("orders-key", '"string"').to_bytes(4) + b"\2a"
    seen = []
    topology = Topology("t", dead_letter="dead")
    orders = topology.source("orders", key=Annotated[str, Avro(registry)], value=int)
    orders.records().for_each(lambda record: seen.append(record.key))
    async with Harness(topology, clock="real") as harness:
        await harness.send("orders", 1, key=key)
        assert seen == ["a"]


@pytest.mark.parametrize("side", ["source", "sink"])
async def test_a_refusal_stops_the_app_and_dead_letters_nothing(server, registry, side):
    avro = Annotated[Order, Avro(registry)]
    topology = Topology("t", dead_letter="dead")
    topology.source("orders", value=avro if side == "source" else Order).sink("out", value=avro)
    server.outage = 401
    harness = Harness(topology, clock="real")
    with pytest.raises(AsyncStreamsError, match=r"401.*password="):
        async with harness:
            await harness.send("orders", framed(1, 1) if side == "source" else Order(1), key="a")
    assert not harness.dead_letters


async def test_stopping_during_an_outage_leaves_nothing_behind(server, registry):
    server.outage = "hang"
    topology = Topology("t", shutdown_timeout=0.1)
    topology.source("orders", value=Annotated[Order, Avro(registry)]).sink("out")
    before = asyncio.all_tasks()
    async with Harness(topology, clock="real") as harness:
        await harness.send("orders", framed(1, 1), key="a", wait=False)
        await until(lambda: server.requests)
    assert asyncio.all_tasks() == before
    await until(lambda: not server.connections)


async def test_serdes_for_keys_and_values():
    topology = Topology("t")
    topology.source("in", key=Annotated[int, Long], value=Order | None).sink(
        "out", value=Annotated[Order | None, MsgPack]
    )
    async with Harness(topology) as harness:
        await harness.send("in", Order(1), key=1)
        await harness.send("in", None, key=1)
        written = [(record.key, record.value) for record in harness.read("out", bytes | None, key=bytes)]
        assert written == [(b"\0" * 7 + b"\1", b"\x81\xa6amount\x01"), (b"\0" * 7 + b"\1", None)]


async def test_a_repartition_and_a_store_in_avro(server, registry):
    avro = Annotated[Order, Avro(registry)]
    total = Store("total", avro)

    def add(record, ctx):
        state = ctx.state(total)
        state.set(Order(state.get(Order(0)).amount + record.value.amount))

    topology = Topology("t", dead_letter="dead")
    orders = topology.source("orders", value=avro)
    keyed = orders.key_by(lambda order: "all", name="all", key=Annotated[str, Avro(registry)], value=avro)
    keyed.process(add, stores=[total])
    async with Harness(topology, clock="real") as harness:
        for amount in (1, 2, 3):
            await harness.send("orders", Order(amount), key=str(amount))
        assert await harness.get(total, "all") == Order(6)
        assert not harness.dead_letters

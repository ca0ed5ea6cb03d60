import pytest
from confluent_kafka.schema_registry.protobuf import ProtobufDeserializer, ProtobufSerializer

from asyncstreams._api.errors import AsyncStreamsError, UsageError
from asyncstreams.serdes import Protobuf, SchemaRegistry
from tests.serdes.driving import BY_TOPIC, ORDERS, read, write
from tests.serdes.messages import Line, NewerOrder, Order, Refund

ORDER = Order(order_id="a", total={"cents": 5}, at={"seconds": 9})


@pytest.mark.parametrize("message", [ORDER, Order(), Refund(order_id="a"), Line(sku="s")])
async def test_bytes_go_both_ways(server, registry, confluent, message):
    kind = type(message)
    ours = await write(kind, Protobuf(registry), message)
    assert list(server.subjects) == ["shop/money.proto", "orders-value"]
    assert ProtobufDeserializer(kind, BY_TOPIC, confluent)(ours, ORDERS) == message
    confluent.clear_caches()  # In confluent-kafka 2.12, registering a schema that it has just read garbles the answer.
    theirs = ProtobufSerializer(kind, confluent, BY_TOPIC)(message, ORDERS)
    assert theirs == ours
    assert await read(kind, Protobuf(SchemaRegistry(server.url)), theirs) == message


async def test_old_and_new_classes_read_each_other(registry):
    serde = Protobuf(registry)
    assert (
        await read(Order, serde, await write(NewerOrder, serde, NewerOrder(order_id="a", note="n")))
    ).order_id == "a"
    assert (await read(NewerOrder, serde, await write(Order, serde, ORDER))).total.cents == 5


async def test_another_message_is_refused_though_it_would_parse(server, registry):
    serde = Protobuf(registry, subject="topic-record")
    data = await write(Order | Refund, serde, Refund(order_id="a"))
    assert "orders-shop.Refund" in server.subjects
    assert await read(Order | Refund, serde, data) == Refund(order_id="a")
    with pytest.raises(ValueError, match=r"is a shop\.Refund, but the type is Order"):
        await read(Order, serde, data)
    for cut in (data[:5], data[:6], data[:5] + b"\x01\x01"):
        with pytest.raises(ValueError, match="no message index"):
            await read(Order, serde, cut)


@pytest.mark.parametrize("use", ["lookup", "latest"])
async def test_without_registering(server, registry, use):
    with pytest.raises(AsyncStreamsError, match="Register the schema"):
        await write(Line, Protobuf(registry, use=use), Line())
    assert not server.subjects
    data = await write(Line, Protobuf(registry), Line(sku="s"))
    assert await write(Line, Protobuf(registry, use=use), Line(sku="s")) == data


async def test_a_registry_that_serves_only_text_stops_the_app(server, registry):
    server.add("orders-value", 'syntax = "proto3"; message Order {}', "PROTOBUF")
    with pytest.raises(AsyncStreamsError, match="format=serialized"):
        await read(Order, Protobuf(registry), b"\0\0\0\0\1\0")


def test_only_generated_classes(registry):
    with pytest.raises(UsageError, match="protoc"):
        Protobuf(registry).bind(dict, "orders", False)

import json
from dataclasses import dataclass, field

import msgspec
import pydantic
import pytest
from confluent_kafka.schema_registry import Schema, SchemaReference
from confluent_kafka.schema_registry.json_schema import JSONDeserializer, JSONSerializer

from asyncstreams._api.errors import UsageError
from asyncstreams.serdes import JsonSchema, SchemaRegistry
from tests.serdes.driving import BY_TOPIC, ORDERS, read, write

ORDER = {"title": "Order", "type": "object", "properties": {"amount": {"type": "integer", "minimum": 1}}}


class Order(msgspec.Struct):
    amount: int
    currency: str = "EUR"


class Line(pydantic.BaseModel):
    sku_id: str = pydantic.Field(alias="sku")


class Basket(pydantic.BaseModel):
    lines: list[Line]


class Visit(msgspec.Struct):
    basket: Basket
    place: tuple[int, int]


@dataclass
class Node:
    children: list["Node"] = field(default_factory=list)


BASKET = Basket(lines=[Line(sku="a")])


async def test_bytes_go_both_ways_and_defaults_fill_the_gaps(registry, confluent):
    data = JSONSerializer(json.dumps(ORDER), confluent, conf=BY_TOPIC)({"amount": 5, "old": 1}, ORDERS)
    assert await read(Order, JsonSchema(registry), data) == Order(5)
    ours = await write(Order, JsonSchema(registry, ORDER), Order(5))
    assert ours[:5] == data[:5]
    assert JSONDeserializer(None, None, confluent, BY_TOPIC)(ours, ORDERS) == {"amount": 5, "currency": "EUR"}


@pytest.mark.parametrize("value", [Order(5), BASKET, Visit(BASKET, (1, 2)), Node([Node()])])
async def test_a_derived_schema_admits_its_values(server, registry, confluent, value):
    kind = type(value)
    data = await write(kind, JsonSchema(registry, subject="record"), value)
    assert server.latest(kind.__name__)["additionalProperties"] is False
    assert JSONDeserializer(None, None, confluent, BY_TOPIC)(data, ORDERS) == json.loads(data[5:])
    assert await read(kind, JsonSchema(SchemaRegistry(server.url)), data) == value


async def test_validation_names_the_place_and_not_the_value(registry):
    message = r'what is at \$\.amount: it asks for {"minimum": 1}\.$'
    with pytest.raises(ValueError, match=message):
        await write(Order, JsonSchema(registry, ORDER), Order(-77))
    data = await write(Order, JsonSchema(registry, ORDER, validate=False), Order(-77))
    assert await read(Order, JsonSchema(registry, validate=False), data) == Order(-77)
    with pytest.raises(ValueError, match=message):
        await read(Order, JsonSchema(registry), data)


async def test_references_go_both_ways(server, registry, confluent):
    server.add("order", ORDER, "JSON")
    schema = {"title": "Sale", "type": "object", "properties": {"order": {"$ref": "order.json"}}}
    given = Schema(json.dumps(schema), "JSON", [SchemaReference("order.json", "order", 1)])
    value = {"order": {"amount": 5}}
    data = JSONSerializer(given, confluent, conf=BY_TOPIC)(value, ORDERS)
    assert await read(dict, JsonSchema(registry), data) == value
    serde = JsonSchema(registry, schema, references={"order.json": "order"})
    ours = await write(dict, serde, value)
    assert ours[:5] == data[:5]
    assert JSONDeserializer(None, None, confluent, BY_TOPIC)(ours, ORDERS) == value
    with pytest.raises(ValueError, match=r"\$\.order\.amount"):
        await write(dict, serde, {"order": {"amount": 0}})


async def test_a_ref_outside_the_registry_is_never_fetched_and_stops_the_app(server, registry):
    serde = JsonSchema(registry, {"properties": {"a": {"$ref": f"{server.url}/elsewhere.json"}}})
    with pytest.raises(UsageError, match=r"elsewhere\.json.*references="):
        await write(dict, serde, {"a": 1})
    assert server.requests == ["POST /subjects/orders-value/versions"]


def test_an_invalid_schema_fails_at_once(registry):
    with pytest.raises(UsageError, match="not valid"):
        JsonSchema(registry, {"type": "thing"})

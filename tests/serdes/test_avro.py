import json
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from typing import Any, Literal, TypedDict
from uuid import UUID

import avro.schema
import msgspec
import pydantic
import pytest
from avro.compatibility import ReaderWriterCompatibilityChecker, SchemaCompatibilityType
from confluent_kafka.schema_registry import Schema, SchemaReference
from confluent_kafka.schema_registry.avro import AvroDeserializer, AvroSerializer

from asyncstreams._api.errors import AsyncStreamsError, UsageError
from asyncstreams.serdes import Avro, SchemaRegistry
from tests.serdes.driving import BY_TOPIC, ORDERS, read, record, write

ORDER = record("Order", id="string", amount="long")
PLAIN = {"id": "a", "amount": 5}
NOON = datetime(2024, 5, 1, 12, 0, 0, 123000, tzinfo=UTC)


class Order(msgspec.Struct):
    id: str
    amount: int


@dataclass
class OrderData:
    id: str
    amount: int


class OrderDict(TypedDict):
    id: str
    amount: int


class OrderModel(pydantic.BaseModel):
    order_id: str = pydantic.Field(alias="id")
    amount: int


class Partial(TypedDict, total=False):
    note: str


class Refund(msgspec.Struct):
    id: str


class Status(Enum):
    OPEN = "open"
    PAID = "paid"


class Card(msgspec.Struct, tag=True):
    number: str


class Voucher(msgspec.Struct, tag=True):
    number: str


class Customer(pydantic.BaseModel):
    since: datetime
    status: Status = Status.OPEN
    photo: bytes | None = None
    tags: list[str] = pydantic.Field(default_factory=list)


class Event(pydantic.BaseModel):
    about: list[Customer | OrderModel | None]
    last: Customer | OrderModel | None = None


@dataclass
class Node:
    children: list["Node"] = field(default_factory=list)


class Everything(msgspec.Struct, rename="camel"):
    order_id: UUID
    at: datetime
    day: date
    hour: time
    lasts: timedelta
    price: Decimal
    blob: bytes
    prices: dict[str, float]
    labels: set[str]
    payment: Card | Voucher
    customer: Customer
    tree: Node
    size: Literal["s", "m"]
    status: Status
    before: Status | None = Status.OPEN
    note: str | None = "none"
    paid: bool = False


def theirs(confluent, schema, value):
    text = schema if isinstance(schema, Schema) else json.dumps(schema)
    return AvroSerializer(confluent, text, conf=BY_TOPIC)(value, ORDERS)


def read_by_them(confluent, data):
    return AvroDeserializer(confluent, conf=BY_TOPIC)(data, ORDERS)


@pytest.mark.parametrize("value", [Order("a", 5), OrderData("a", 5), OrderModel(id="a", amount=5), PLAIN])
async def test_bytes_go_both_ways(registry, confluent, value):
    data = theirs(confluent, ORDER, PLAIN)
    kind = OrderDict if value is PLAIN else type(value)
    assert await read(kind, Avro(registry), data) == value
    assert await write(kind, Avro(registry, ORDER), value) == data
    assert read_by_them(confluent, await write(kind, Avro(registry), value)) == PLAIN


@pytest.mark.parametrize(("kind", "schema", "value"), [(str, "string", "a"), (int, "long", 5), (bytes, "bytes", b"ab")])
async def test_primitives_go_both_ways(registry, confluent, kind, schema, value):
    if kind is bytes:
        pytest.importorskip("confluent_kafka", "2.13")  # Before that it put a length first, unlike Java's serializer.
    data = theirs(confluent, schema, value)
    assert await read(kind, Avro(registry), data) == value
    assert (await write(kind, Avro(registry), value))[5:] == data[5:]


async def test_a_derived_schema_is_valid_avro_and_loses_nothing(server, registry, confluent):
    value = Everything(
        *(UUID(int=1), NOON, NOON.date(), NOON.time(), timedelta(hours=1), Decimal("1.10"), b"\xff", {"a": 1.5}),
        *({"x"}, Voucher("1"), Customer(since=NOON, photo=b"\xff"), Node([Node()]), "m", Status.PAID),
    )
    data = await write(Everything, Avro(registry, namespace="shop"), value)
    assert await read(Everything, Avro(SchemaRegistry(server.url)), data) == value
    assert read_by_them(confluent, data)["at"] == NOON
    schema = server.latest("orders-value")
    assert avro.schema.parse(json.dumps(schema)).fullname == "shop.Everything"
    assert schema["fields"][-2] == {"name": "note", "type": ["string", "null"], "default": "none"}


async def test_unions_within_a_pydantic_model(registry):
    value = Event(about=[OrderModel(id="a", amount=5), None, Customer(since=NOON)])
    assert await read(Event, Avro(registry), await write(Event, Avro(registry), value)) == value


async def test_a_new_field_with_a_default_keeps_a_derived_schema_compatible(server, registry):
    fields = [("id", str), ("amount", int), ("note", str | None, None), ("tags", list[str], [])]
    newer = msgspec.defstruct("Order", fields)
    old_data, new_data = (
        await write(Order, Avro(registry), Order("a", 5)),
        await write(newer, Avro(registry), newer("a", 5)),
    )
    old, new = (avro.schema.parse(entry["schema"]) for entry in server.schemas)
    verdict = ReaderWriterCompatibilityChecker().get_compatibility(new, old)
    assert verdict.compatibility is SchemaCompatibilityType.compatible
    assert await read(newer, Avro(registry), old_data) == newer("a", 5)
    assert await read(Order, Avro(registry), new_data) == Order("a", 5)


async def test_a_given_schema_is_the_reader(registry, confluent):
    reader = record("Order", key="string", amount="double", currency=("string", "EUR"))
    reader["fields"][0]["aliases"] = ["id"]
    data = theirs(confluent, ORDER, PLAIN)
    assert await read(dict, Avro(registry, reader), data) == {"key": "a", "amount": 5.0, "currency": "EUR"}
    with pytest.raises(Exception, match="currency"):
        await read(dict, Avro(registry, record("Order", currency="string")), data)


async def test_logical_types_of_a_given_schema(registry, confluent):
    price = {"type": "bytes", "logicalType": "decimal", "precision": 6, "scale": 2}
    schema = record("Sale", price=price, at=["null", {"type": "long", "logicalType": "timestamp-millis"}])
    sale = msgspec.defstruct("Sale", [("price", Decimal), ("at", datetime | None)])
    data = theirs(confluent, schema, {"price": Decimal("1.10"), "at": NOON})
    assert await read(sale, Avro(registry), data) == sale(Decimal("1.10"), NOON)
    assert await write(sale, Avro(registry, schema), sale(Decimal("1.10"), NOON)) == data


async def test_references_go_both_ways(server, registry, confluent):
    server.add("country", {"type": "enum", "name": "geo.Country", "symbols": ["NL", "PT"]})
    country = {"name": "geo.Country", "subject": "country", "version": 1}
    server.add("address", record("Address", country="geo.Country"), references=[country])
    schema = record("Order", bill="Address", ship=["null", "shop.Address"], origin="geo.Country")
    value = {"bill": {"country": "NL"}, "ship": {"country": "PT"}, "origin": "PT"}
    data = theirs(confluent, Schema(json.dumps(schema), "AVRO", [SchemaReference("shop.Address", "address", 1)]), value)
    assert await read(Any, Avro(registry), data) == value
    for target in ("address", ("address", 1)):
        serde = Avro(registry, schema, references={"shop.Address": target})
        assert await read(dict, serde, data) == value
        assert await write(dict, serde, value) == data


@pytest.mark.parametrize(
    ("subject", "is_key", "expected"),
    [
        ("topic", False, "orders-value"),
        ("topic", True, "orders-key"),
        ("record", False, "shop.Order"),
        ("topic-record", False, "orders-shop.Order"),
        (lambda topic, name, is_key: f"{topic}/{name}/{is_key}", True, "orders/shop.Order/True"),
    ],
)
async def test_subject_naming(server, registry, subject, is_key, expected):
    await write(Order, Avro(registry, subject=subject, namespace="shop"), Order("a", 5), is_key=is_key)
    assert list(server.subjects) == [expected]


async def test_a_union_is_several_kinds_of_record_on_one_topic(server, registry):
    serde = Avro(registry, subject="record")
    for value in (Order("a", 5), Refund("a")):
        assert await read(Order | Refund, serde, await write(Order | Refund, serde, value)) == value
    assert list(server.subjects) == ["Order", "Refund"]
    with pytest.raises(ValueError, match="The record is a Node"):
        await read(Order | Refund, serde, await write(Node, serde, Node()))


async def test_latest_and_lookup_register_nothing(server, registry, confluent):
    first = server.add("orders-value", ORDER)
    server.add("orders-value", record("Order", id="string", amount="long", currency=("string", "EUR")))
    assert (await write(Order, Avro(registry, ORDER, use="lookup"), Order("a", 5)))[4] == first
    assert read_by_them(confluent, await write(dict, Avro(registry, use="latest"), PLAIN))["currency"] == "EUR"
    assert not [request for request in server.requests if request.endswith("/versions")]


@pytest.mark.parametrize("amount", [1.5, "secret", None, 2**63])
async def test_a_value_that_the_schema_does_not_admit_names_its_field_alone(registry, amount):
    with pytest.raises(ValueError, match=r"what is in shop\.Order\.amount\.$"):
        await write(Order, Avro(registry, ORDER), Order("a", amount))


async def test_a_value_of_another_class_is_the_records_fault(registry):
    with pytest.raises(TypeError, match="Expected Order, got Refund"):
        await write(Order, Avro(registry), Refund("a"))


async def test_a_writer_that_cannot_exist_stops_the_app(registry):
    with pytest.raises(AsyncStreamsError, match="Give Avro a schema="):
        await write(dict, Avro(registry), PLAIN)
    with pytest.raises(AsyncStreamsError, match=r"Partial\.note may be absent"):
        await write(Partial, Avro(registry), {})
    with pytest.raises(AsyncStreamsError, match="needs a record name"):
        await write(str, Avro(registry, subject="record"), "a")


@pytest.mark.parametrize(
    "options",
    [
        {"schema": "order.avsc"},
        {"schema": record("Order", address="Address")},
        {"schema": ORDER, "namespace": "shop"},
        {"references": {"a": "b"}},
        {"subject": "orders-value"},
        {"use": "newest"},
    ],
)
def test_wrong_options_fail_at_once(registry, options):
    with pytest.raises(UsageError):
        Avro(registry, **options)

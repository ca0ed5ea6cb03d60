"""What the serdes need of a registry. It runs on the stand-in, and with TEST_REAL_REGISTRY set on Apicurio too."""

import json
import os
from typing import Any

import httpx
import msgspec
import pytest

from asyncstreams import AsyncStreamsError
from asyncstreams.serdes import Avro, JsonSchema, Protobuf, SchemaRegistry
from tests.serdes.driving import read, record, write
from tests.serdes.messages import Line
from tests.serdes.messages import Order as OrderMessage
from tests.support.apicurio import apicurio
from tests.support.registry import Registry

ORDER = record("Order", id="string")
NEWER = record("Order", id="string", note=("string", "none"))
pytestmark = pytest.mark.timeout(900)  # The first run builds Apicurio.


class Order(msgspec.Struct):
    id: str


class Refund(msgspec.Struct):
    id: str


class Server:
    """A registry's HTTP API. Subjects get a prefix, since the tests share the registry."""

    def __init__(self, http, prefix, stand_in):
        self.http, self.prefix, self._stand_in = http, prefix, stand_in
        self.url = str(http.base_url)

    def serde(self, kind, *schema, subject="orders", **options):
        """One that has asked the registry nothing yet."""
        return kind(SchemaRegistry(self.url), *schema, subject=lambda *_: self.prefix + subject, **options)

    def post(self, path, schema, kind="AVRO", **more):
        return self.http.post(path, json={"schema": json.dumps(schema), "schemaType": kind, **more})

    def add(self, subject, schema, kind="AVRO", **more):
        return (
            self.post(f"subjects/{self.prefix}{subject}/versions", schema, kind, **more).raise_for_status().json()["id"]
        )

    def demand_compatibility(self, subject):
        if self._stand_in:
            self._stand_in.frozen.add(self.prefix + subject)
        else:
            self.http.put(f"config/{self.prefix}{subject}", json={"compatibility": "BACKWARD"}).raise_for_status()


@pytest.fixture(
    scope="module", params=["stand-in", "apicurio"] if os.environ.get("TEST_REAL_REGISTRY") else ["stand-in"]
)
def started(request, tmp_path_factory):
    if request.param == "apicurio":
        with apicurio(tmp_path_factory.mktemp("apicurio")) as url:
            yield url, None
    else:
        with Registry() as stand_in:
            yield stand_in.url, stand_in


@pytest.fixture
def server(started, unique):
    url, stand_in = started
    with httpx.Client(base_url=url, trust_env=False, verify=False) as http:
        yield Server(http, unique, stand_in)


def refusal(response):
    return response.status_code, response.json()["error_code"]


def test_a_schema_has_one_id_and_a_version_in_each_subject(server):
    first, second = server.add("a", ORDER), server.add("a", NEWER)
    assert first != second and server.add("a", NEWER) == server.add("b", NEWER) == second
    for path, number, schema_id in [
        ("a/versions/1", 1, first),
        ("a/versions/latest", 2, second),
        ("b/versions/1", 1, second),
    ]:
        found = server.http.get(f"subjects/{server.prefix}{path}").json()
        assert (found["subject"], found["version"], found["id"]) == (server.prefix + path[0], number, schema_id)
    found = server.post(f"subjects/{server.prefix}a", ORDER).json()
    assert (found["version"], found["id"], json.loads(found["schema"])) == (1, first, ORDER)


@pytest.mark.parametrize("query", [{}, {"subject": "one-that-lacks-it"}])
def test_an_id_gives_its_schema_and_a_type_unless_that_is_avro(server, query):
    described = {"$schema": "http://json-schema.org/draft-07/schema#", "type": "string"}
    for schema, kind, served in [(ORDER, "AVRO", None), (described, "JSON", "JSON")]:
        found = server.http.get(f"schemas/ids/{server.add(kind, schema, kind)}", params=query).json()
        assert (json.loads(found["schema"]), found.get("schemaType")) == (schema, served)


def test_what_is_missing_has_a_code_of_its_own(server):
    server.add("a", ORDER)
    subjects = f"subjects/{server.prefix}"
    assert refusal(server.http.get(f"{subjects}b/versions/latest")) == (404, 40401)
    assert refusal(server.post(f"{subjects}b", ORDER)) == (404, 40401)
    assert refusal(server.http.get(f"{subjects}a/versions/2")) == (404, 40402)
    assert refusal(server.post(f"{subjects}a", NEWER)) in [(404, 40401), (404, 40403)]  # Apicurio's, and Confluent's.
    for schema_id in (0, 2**31 - 1):
        assert refusal(server.http.get(f"schemas/ids/{schema_id}")) == (404, 40403)


@pytest.mark.parametrize("path", [f"schemas/ids/{2**31}", "wrong/schemas/ids/1"])
def test_an_id_that_is_no_java_int_looks_like_a_wrong_url(server, path):
    status, code = refusal(server.http.get(path))
    assert status == 404 and code not in (40401, 40402, 40403)


@pytest.mark.parametrize(
    ("serde", "value"),
    [
        (Avro, Order("a")),
        (Avro, "a"),
        (JsonSchema, Order("a")),
        (Protobuf, Line(sku="s")),
        (Protobuf, OrderMessage(order_id="a", total={"cents": 5})),
    ],
)
async def test_what_one_process_registers_another_finds_and_reads(server, serde, value):
    kind = type(value)
    data = await write(kind, server.serde(serde), value)
    assert await read(kind, server.serde(serde), data) == value
    assert await read(kind, server.serde(serde, subject="a-copy"), data) == value
    for use in ("register", "lookup", "latest"):
        assert await write(kind, server.serde(serde, use=use), value) == data


async def test_a_schema_with_references(server):
    server.add("order", ORDER)
    server.add("refund", record("Refund", id="string"))
    references = {"shop.Order": f"{server.prefix}order", "shop.Refund": f"{server.prefix}refund"}
    schema = record("Event", last=list(references))
    plain = {"last": ("shop.Refund", {"id": "a"})}
    data = await write(dict, server.serde(Avro, schema, references=references), plain)
    assert await read(Any, server.serde(Avro), data) == {"last": {"id": "a"}}


async def test_a_top_level_union(server):
    server.add("orders", [ORDER, record("Refund", id="string")])
    data = await write(Order | Refund, server.serde(Avro, use="latest"), Refund("a"))
    assert await read(Order | Refund, server.serde(Avro), data) == Refund("a")


@pytest.mark.parametrize("schema_id", [0, 2**31 - 1, 2**31, 2**32 - 1])
async def test_an_id_that_was_never_given_is_the_records_error(server, schema_id):
    with pytest.raises(ValueError, match=f"id, {schema_id}") as caught:
        await read(str, server.serde(Avro), b"\0" + schema_id.to_bytes(4) + b"\2a")
    assert not isinstance(caught.value, AsyncStreamsError)


async def test_a_refusal_stops_the_app_with_advice(server):
    server.add("orders", record("Order", id="long"))
    server.demand_compatibility("orders")
    for options, advice in [
        ({}, "Make the schema compatible"),
        ({"use": "lookup"}, "Register the schema"),
        ({"use": "latest", "subject": "new"}, "Register the schema"),
    ]:
        with pytest.raises(AsyncStreamsError, match=advice):
            await write(Order, server.serde(Avro, ORDER, **options), Order("a"))

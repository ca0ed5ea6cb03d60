"""Records with equal fields stay apart in a union, wherever it is and whoever wrote it."""

import io
from dataclasses import dataclass
from typing import Any, Generic, Literal, TypeVar

import fastavro
import msgspec
import pydantic
import pytest

from asyncstreams import AsyncStreamsError
from asyncstreams.serdes import Avro, SchemaRegistry
from tests.serdes.driving import read, record, write

T = TypeVar("T")
CREATED, CANCELLED, SHIPPED = (record(name, id="string") for name in ("Created", "Cancelled", "Shipped"))


def models(*names):
    return [pydantic.create_model(name, id=(str, ...)) for name in names]


def structs(*names, **options):
    return [msgspec.defstruct(name, [("id", str)], **options) for name in names]


def dataclasses(*names):
    return [dataclass(type(name, (), {"__annotations__": {"id": str}})) for name in names]


Created, Cancelled = models("Created", "Cancelled")
EVERY_KIND = pytest.mark.parametrize("classes", [models, structs, dataclasses])


@dataclass
class Box(Generic[T]):
    content: T


class History(pydantic.BaseModel):
    last: Created | Cancelled = pydantic.Field(alias="lastEvent")
    first: Created | Cancelled | None = None
    every: list[Created | Cancelled] = []
    by_name: dict[str, Created | Cancelled | int] = {}
    earlier: "History | None" = None


class Envelope(msgspec.Struct, rename="camel"):
    order_history: History


def theirs(server, schema, plain, subject="orders-value"):
    """A pair in `plain` names the branch of a union."""
    out = io.BytesIO()
    fastavro.schemaless_writer(out, schema, plain)
    return b"\0" + server.add(subject, schema).to_bytes(4) + out.getvalue()


@pytest.mark.parametrize("namespace", [None, "shop"])
async def test_unions_come_back_as_they_went_in_at_every_depth(server, registry, namespace):
    made, gone = Created(id="a"), Cancelled(id="a")
    earlier = History(lastEvent=made, first=gone)
    history = History(lastEvent=gone, every=[gone, made], by_name={"a": gone, "b": made, "c": 1}, earlier=earlier)
    for kind, value in [(History, history), (Envelope, Envelope(history)), (list[Created | Cancelled], [gone, made])]:
        data = await write(kind, Avro(registry, namespace=namespace), value)
        assert await read(kind, Avro(SchemaRegistry(server.url)), data) == value


@EVERY_KIND
@pytest.mark.parametrize("options", [{"use": "latest"}, {"schema": [CREATED, CANCELLED]}], ids=["latest", "given"])
async def test_a_top_level_union_goes_both_ways(server, registry, classes, options):
    created, cancelled = classes("Created", "Cancelled")
    serde = Avro(registry, **options)
    for kind in (created, cancelled):
        data = theirs(server, [CREATED, CANCELLED], (f"shop.{kind.__name__}", {"id": "a"}))
        assert await read(created | cancelled, serde, data) == kind(id="a")
        assert await write(created | cancelled, serde, kind(id="a")) == data
        assert await write(kind, serde, kind(id="a")) == data
        assert await read(Any, serde, data) == {"id": "a"}


@EVERY_KIND
async def test_a_top_level_union_of_references(server, registry, classes):
    created, cancelled = classes("Created", "Cancelled")
    server.add("created", CREATED)
    server.add("cancelled", CANCELLED)
    references = {"shop.Created": "created", "shop.Cancelled": "cancelled"}
    data = await write(created | cancelled, Avro(registry, list(references), references=references), cancelled(id="a"))
    assert data[5:] == b"\2\2a"
    assert await read(created | cancelled, Avro(SchemaRegistry(server.url)), data) == cancelled(id="a")


@EVERY_KIND
async def test_a_branch_that_the_type_lacks_is_that_records_error(server, registry, classes):
    created, cancelled = classes("Created", "Cancelled")
    schema = ["null", CREATED, CANCELLED, SHIPPED]
    with pytest.raises(ValueError, match=r"is a shop\.Shipped, and no class"):
        await read(created | cancelled, Avro(registry), theirs(server, schema, ("shop.Shipped", {"id": "a"})))
    with pytest.raises(ValueError, match=r"is a shop\.Shipped, and no class"):
        await read(
            created | cancelled, Avro(registry), theirs(server, [CREATED, SHIPPED], ("shop.Shipped", {"id": "a"}))
        )
    with pytest.raises(ValueError, match="Expected an Avro record"):
        await read(created | cancelled, Avro(registry), theirs(server, schema, None))


@pytest.mark.parametrize("schema", [CREATED, [CREATED, "string"], [CREATED, SHIPPED]])
async def test_a_class_is_not_written_as_its_rival(server, registry, schema):
    server.add("orders-value", schema)
    with pytest.raises(ValueError, match="no record called Cancelled"):
        await write(Created | Cancelled, Avro(registry, use="latest"), Cancelled(id="a"))


@pytest.mark.parametrize("given", [False, True], ids=["type reads", "schema reads"])
async def test_another_producers_field_needs_no_tag_and_need_not_be_a_union(server, registry, given):
    created, cancelled = structs("Created", "Cancelled", tag=True)
    tagged = msgspec.defstruct("Event", [("content", created | cancelled)])
    schema = record("Event", content=[CREATED, CANCELLED])
    serde = Avro(registry, schema if given else None)
    older = theirs(server, record("Event", content=CANCELLED), {"content": {"id": "a"}})
    swapped = theirs(
        server, record("Event", content=[CANCELLED, CREATED]), {"content": ("shop.Cancelled", {"id": "a"})}
    )
    data = theirs(server, schema, {"content": ("shop.Cancelled", {"id": "a"})})
    for each in (older, swapped, data):
        assert await read(tagged, serde, each) == tagged(cancelled("a"))
        assert await read(Box[Created | Cancelled], serde, each) == Box(Cancelled(id="a"))
    assert await write(tagged, Avro(registry, schema), tagged(cancelled("a"))) == data


async def test_a_root_model_stands_for_its_union(server, registry):
    event = pydantic.RootModel[Created | Cancelled]
    data = theirs(server, [CREATED, CANCELLED], ("shop.Cancelled", {"id": "a"}))
    assert await read(event, Avro(registry), data) == event(Cancelled(id="a"))
    assert await write(event, Avro(registry, use="latest"), event(Cancelled(id="a"))) == data


async def test_fields_decide_where_the_names_say_nothing(server, registry):
    Paid = pydantic.create_model("Paid", cents=(int, ...))
    schema = record("Event", content=[record("A", id="string"), record("B", cents="long")])
    data = theirs(server, schema, {"content": {"cents": 5}})
    assert await read(Box[Created | Paid], Avro(registry), data) == Box(Paid(cents=5))
    assert await write(Box[Created | Paid], Avro(registry, schema), Box(Paid(cents=5))) == data


async def test_a_tag_in_the_data_outranks_the_branch_that_the_first_release_chose(server, registry):
    opened, closed = (pydantic.create_model(name, kind=(Literal[name], name)) for name in ("Opened", "Closed"))
    schema = record("Event", content=[record("Opened", kind="string"), record("Closed", kind="string")])
    data = theirs(server, schema, {"content": ("shop.Opened", {"kind": "Closed"})})
    assert await read(Box[opened | closed], Avro(registry), data) == Box(closed())


async def test_a_misfit_is_not_passed_on_to_the_rival_that_it_fits(server, registry):
    strict = pydantic.create_model("Cancelled", id=(str, ...), reason=(str, ...))
    data = theirs(server, [CREATED, CANCELLED], ("shop.Cancelled", {"id": "a"}))
    with pytest.raises(ValueError, match="reason"):
        await read(Created | strict, Avro(registry), data)


async def test_a_wrong_field_in_a_named_branch_is_refused(registry):
    created, cancelled = structs("Created", "Cancelled")
    with pytest.raises(ValueError, match=r"does not admit what is in shop\.Cancelled\.id"):
        await write(created | cancelled, Avro(registry, [CREATED, CANCELLED]), cancelled(1.5))


async def test_two_classes_of_one_name_stop_the_app(server, registry):
    one, other = structs("Created", "Created")
    with pytest.raises(AsyncStreamsError, match="Rename one"):
        await read(one | other, Avro(registry), theirs(server, CREATED, {"id": "a"}))

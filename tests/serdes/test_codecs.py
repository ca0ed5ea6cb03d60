import importlib.metadata
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from enum import StrEnum
from typing import Annotated, Any, Generic, NewType, Optional, TypedDict, TypeVar
from uuid import UUID

import msgspec
import pydantic
import pytest
from typing_extensions import TypeAliasType

from asyncstreams._api.errors import UsageError
from asyncstreams._codecs import admits_none, by_own_type, codec_for
from asyncstreams._config.extras import require
from asyncstreams.serdes import Avro, Double, Int, Json, Long, MsgPack, Uuid
from tests.serdes.messages import Order

T = TypeVar("T")
UserId = NewType("UserId", str)
MaybeText = TypeAliasType("MaybeText", str | None)
Maybe = TypeAliasType("Maybe", T | None, type_params=(T,))
ID = UUID("123e4567-e89b-12d3-a456-426614174000")


class Point(msgspec.Struct):
    x: int


class Model(pydantic.BaseModel):
    user_id: int = pydantic.Field(alias="userId", gt=0)


class Other(pydantic.BaseModel):
    name: str


class Strict(pydantic.BaseModel, strict=True):
    at: datetime
    blob: bytes
    link: pydantic.HttpUrl


@dataclass
class Box(Generic[T]):
    item: T


@dataclass
class Holder:
    model: Model


class Outer(msgspec.Struct):
    model: Model


class Row(TypedDict):
    model: Model


class Colour(StrEnum):
    RED = "red"


class Opaque:
    pass


@dataclass
class Unresolved:
    field: "Missing"  # noqa: F821


MODEL = Model(userId=1)
STRICT = Strict(at=datetime(2024, 1, 1, tzinfo=UTC), blob=b"\xff", link="https://example.com/")
JSON_CASES = [
    (int, 7, b"7"),
    (Any, {"a": [1]}, b'{"a":[1]}'),
    (object, [1], b"[1]"),
    (Point, Point(1), b'{"x":1}'),
    (Box[Point], Box(Point(1)), b'{"item":{"x":1}}'),
    (Colour, Colour.RED, b'"red"'),
    (Model, MODEL, b'{"userId":1}'),
    (list[Model], [MODEL], b'[{"userId":1}]'),
    (Model | Other, Other(name="a"), b'{"name":"a"}'),
    (Holder, Holder(MODEL), b'{"model":{"userId":1}}'),
    (Outer, Outer(MODEL), b'{"model":{"userId":1}}'),
    (Row, {"model": MODEL}, b'{"model":{"userId":1}}'),
    (tuple[Point, Model | None], (Point(1), MODEL), b'[{"x":1},{"userId":1}]'),
    (tuple[Point, Model | None], (Point(1), None), b'[{"x":1},null]'),
    (Order, Order(order_id="a"), b'{"order_id":"a"}'),
]
TEXT_CASES = [(bytes, b"\xff", b"\xff"), (str, "é", b"\xc3\xa9"), (UserId, "u", b"u"), (MaybeText, "u", b"u")]
# The bytes are what Kafka's LongSerializer, IntegerSerializer, DoubleSerializer and UUIDSerializer write.
JAVA_CASES = [
    (int, Long, -2, bytes.fromhex("fffffffffffffffe")),
    (int, Long, 2**63 - 1, bytes.fromhex("7fffffffffffffff")),
    (int, Int, 258, bytes.fromhex("00000102")),
    (float, Double, -1.5, bytes.fromhex("bff8000000000000")),
    (float, Double, float("inf"), bytes.fromhex("7ff0000000000000")),
    (UUID, Uuid, ID, b"123e4567-e89b-12d3-a456-426614174000"),
]


@pytest.mark.parametrize(("kind", "value", "data"), JSON_CASES + TEXT_CASES)
def test_a_type_picks_its_codec(kind, value, data):
    codec = codec_for(kind, "t")
    assert codec.dump(value) == data
    assert codec.load(data) == value
    assert by_own_type("t").dump(value) == data


@pytest.mark.parametrize(
    ("kind", "serde", "value", "data"),
    [*JAVA_CASES, (str, Json, "a", b'"a"'), (Point, MsgPack, Point(1), b"\x81\xa1x\x01")],
)
def test_a_serde_overrides_it_as_a_class_or_an_instance(kind, serde, value, data):
    for form in (serde, serde()):
        codec = codec_for(Annotated[kind, form], "t")
        assert codec.dump(value) == form.encode(value) == data
        assert codec.load(data) == value


@pytest.mark.parametrize(
    ("kind", "value"),
    [case[:2] for case in JSON_CASES] + [(Strict, STRICT), (tuple[Point, Strict], (Point(1), STRICT))],
)
def test_msgpack_takes_every_type_that_json_does(kind, value):
    codec = codec_for(Annotated[kind, MsgPack], "t")
    assert codec.load(codec.dump(value)) == value


def test_a_serde_of_your_own_is_bound_to_its_place():
    class Tagged:
        def __init__(self, tag=""):
            self.tag = tag

        def bind(self, kind, topic, is_key):
            return Tagged(f"{kind.__name__} {topic} {is_key} ")

        def encode(self, value):
            return (self.tag + value).encode()

        def decode(self, data):
            return data.decode().removeprefix(self.tag)

    codec = codec_for(Annotated[Annotated[str | None, Json], Tagged], "t", is_key=True)
    assert codec.dump("a") == b"str t True a"
    assert codec.load(b"str t True a") == "a"


@pytest.mark.parametrize(
    "kind",
    [
        int | None,
        Optional[int],  # noqa: UP045
        Annotated[int | None, Json],
        Annotated[int, Json] | None,
        Maybe[int],
        int | Point | None,
        Any | None,
        Model | None,
        None,
    ],
)
def test_null_passes_where_declared_and_json_null_is_never_a_tombstone(kind):
    codec = codec_for(kind, "t")
    assert admits_none(kind)
    assert codec.load(None) is None
    assert codec.dump(None) is None
    with pytest.raises(ValueError, match=r"null|None"):
        codec.load(b" null ")


@pytest.mark.parametrize(("kind", "name"), [(Any, "Any"), (str, "str"), (Point, "Point"), (list[int], "list[int]")])
def test_null_elsewhere_names_the_fix(kind, name):
    codec = codec_for(kind, "t")
    assert not admits_none(kind)
    for call in (codec.load, codec.dump):
        with pytest.raises(ValueError) as caught:
            call(None)
        assert f"`{name} | None`" in str(caught.value)


@pytest.mark.parametrize(
    ("kind", "good", "bad"),
    [
        (Annotated[int, msgspec.Meta(gt=0)] | None, b"1", b"0"),
        (Annotated[int | None, msgspec.Meta(gt=0)], b"1", b"0"),
        (Annotated[str, msgspec.Meta(max_length=1)], b"a", b"ab"),
        (Annotated[bytes, msgspec.Meta(max_length=1)], b"a", b"ab"),
        (Annotated[int, msgspec.Meta(gt=0), Int], b"\0\0\0\1", b"\0\0\0\0"),
        (Annotated[int, MsgPack, msgspec.Meta(gt=0)], b"\1", b"\0"),
        (Outer, b'{"model":{"userId":1}}', b'{"model":{"userId":0}}'),
        (Annotated[int, Long], b"\0" * 7 + b"\1", b"\0\0\0\1"),
        (Annotated[UUID, Uuid], str(ID).encode(), ID.bytes),
        (str, b"a", b"\xff"),
    ],
)
def test_bad_data_and_broken_constraints_are_errors(kind, good, bad):
    codec = codec_for(kind, "t")
    assert codec.dump(codec.load(good)) == good
    with pytest.raises((ValueError, msgspec.MsgspecError)):
        codec.load(bad)


@pytest.mark.parametrize(
    ("kind", "value", "error", "message"),
    [
        (str, 1, TypeError, "Expected str, got int"),
        (bytes, 3, TypeError, "Expected bytes, got int"),
        (Any, Opaque(), TypeError, "Opaque cannot be encoded"),
        (float, float("nan"), ValueError, "JSON cannot hold nan"),
        (Model, Other(name="a"), TypeError, "Expected Model, got Other"),
        (Annotated[int, Int], 2**31, ValueError, "does not fit the 4 bytes"),
        (Annotated[int, Long], 1.5, TypeError, "expected int, got float"),
        (Annotated[UUID, Uuid], "a", TypeError, "expected UUID, got str"),
    ],
)
def test_a_value_that_does_not_fit_is_refused(kind, value, error, message):
    with pytest.raises(error, match=message):
        codec_for(kind, "t").dump(value)


@pytest.mark.parametrize("kind", [Any, Point, Model, Annotated[Any, MsgPack]])
def test_deep_nesting_is_an_ordinary_error(kind):
    data = b"\x91" * 200_000 if kind == Annotated[Any, MsgPack] else b'{"a":' + b"[" * 200_000
    with pytest.raises((RecursionError, ValueError)):
        codec_for(kind, "t").load(data)


@pytest.mark.parametrize(
    "kind",
    [
        Opaque,
        list[Box[Opaque]],
        tuple[Model, Opaque],
        Callable[[], int],
        Point | Outer,
        Unresolved,
        "Point",
        Annotated[Opaque, MsgPack],
        Annotated[str, Long],
        Annotated[Point, Avro],
        Annotated[int, Long] | str,
    ],
)
def test_a_type_without_a_codec_fails_at_build_time(kind):
    with pytest.raises(UsageError):
        codec_for(kind, "t")


def test_as_json_ignores_serdes():
    assert codec_for(Annotated[int, Long], "t", as_json=True).load(b"12") == 12
    assert codec_for(str, "t", as_json=True).load(b'"a"') == "a"
    assert codec_for(bytes, "t", as_json=True).load(b"not json") == b"not json"
    assert codec_for(Order, "t", as_json=True).load(b'{"orderId":"a"}') == Order(order_id="a")
    for value, line in [("a", b'"a"'), (b"a", b'"a"'), (b"\xff", b'"/w=="'), (MODEL, b'{"userId":1}')]:
        assert by_own_type("t", as_json=True).dump(value) == line
        assert codec_for(type(value), "t", as_json=True).dump(value) == line


def test_no_extra_is_imported_until_it_is_used():
    script = """
import sys
from asyncstreams import serdes
from asyncstreams._codecs import by_own_type, codec_for
serdes.SchemaRegistry("http://127.0.0.1:1")
by_own_type("t").dump(codec_for(list[int], "t").load(b"[1]"))
extras = {"pydantic", "confluent_kafka", "fastavro", "google.protobuf", "jsonschema"}
print(sorted(extras & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"


def test_a_missing_extra_gives_the_command_that_installs_it(monkeypatch, registry):
    monkeypatch.setitem(sys.modules, "fastavro", None)
    with pytest.raises(UsageError, match=r'pip install "confluent-kafka\[avro,schemaregistry\]>=[\d.]+" "fastavro.*"$'):
        Avro(registry)
    monkeypatch.setattr(importlib.metadata, "requires", lambda name: None)
    with pytest.raises(UsageError, match=r'pip install "\.\[avro\]"'):
        require("fastavro", "avro")

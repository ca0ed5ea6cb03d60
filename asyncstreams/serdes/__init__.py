"""Wire formats, to override the one that a type picks: `Annotated[Order, Avro(registry)]`."""

from asyncstreams.serdes._avro import Avro
from asyncstreams.serdes._java import Double, Int, Long, Uuid
from asyncstreams.serdes._json_schema import JsonSchema
from asyncstreams.serdes._protobuf import Protobuf
from asyncstreams.serdes._registry import SchemaRegistry
from asyncstreams.serdes._schemaless import Json, MsgPack
from asyncstreams.serdes._serde import Serde

__all__ = [
    "Avro",
    "Double",
    "Int",
    "Json",
    "JsonSchema",
    "Long",
    "MsgPack",
    "Protobuf",
    "SchemaRegistry",
    "Serde",
    "Uuid",
]

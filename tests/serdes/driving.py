"""Calling a codec the way that the runtime does."""

import asyncio
from typing import Annotated

from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.serialization import MessageField, SerializationContext

from asyncstreams._codecs import Pending, codec_for

ORDERS = SerializationContext("orders", MessageField.VALUE)
# Confluent's default asks the registry for the topic's associations first, in the releases that have this option.
_HAS_ASSOCIATIONS = hasattr(SchemaRegistryClient, "get_associations_by_resource_name")
BY_TOPIC = {"subject.name.strategy.type": "TOPIC"} if _HAS_ASSOCIATIONS else {}


async def settle(function, argument):
    while True:
        try:
            return function(argument)
        except Pending as pending:
            await pending.wait()


async def write(kind, serde, value, *, is_key=False):
    return await settle(codec_for(Annotated[kind, serde], "orders", is_key=is_key).dump, value)


async def read(kind, serde, data):
    return await settle(codec_for(Annotated[kind, serde], "orders").load, data)


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.005)


def record(name, namespace="shop", **fields):
    """An Avro record. A field is its type, or its type and default."""
    described = [
        {"name": field, "type": kind[0], "default": kind[1]}
        if isinstance(kind, tuple)
        else {"name": field, "type": kind}
        for field, kind in fields.items()
    ]
    return {"type": "record", "name": name, "namespace": namespace, "fields": described}

import pytest
from confluent_kafka.schema_registry import SchemaRegistryClient

from asyncstreams.serdes import SchemaRegistry
from tests.support.registry import Registry


@pytest.fixture
def server():
    with Registry() as server:
        yield server


@pytest.fixture
def registry(server):
    return SchemaRegistry(server.url)


@pytest.fixture
def confluent(server):
    with SchemaRegistryClient({"url": server.url}) as client:
        yield client

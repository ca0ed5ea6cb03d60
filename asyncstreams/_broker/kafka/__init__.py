"""The broker protocol on aiokafka. Nothing outside this package imports aiokafka."""

from asyncstreams._broker.kafka.broker import KafkaBroker
from asyncstreams._broker.kafka.clients import Clients

__all__ = ["Clients", "KafkaBroker"]

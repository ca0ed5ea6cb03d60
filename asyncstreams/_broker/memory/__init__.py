"""A broker in memory, for the harness, file input and the fault simulation.

Three rules hold throughout. It behaves as Kafka does, as far as `tests/broker` can tell. It is deterministic: its only
clock is the running loop's, and nothing depends on the order of a set. It is tickless: a timer exists only for an open
transaction, an unfinished rebalance, a silent member or a retry.
"""

from asyncstreams._broker.memory.broker import MemoryBroker
from asyncstreams._broker.memory.cluster import MemoryCluster
from asyncstreams._broker.memory.log import Stored
from asyncstreams._broker.memory.network import Network, Operation, Request

__all__ = ["MemoryBroker", "MemoryCluster", "Network", "Operation", "Request", "Stored"]

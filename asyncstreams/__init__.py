"""Stream processing for Kafka on asyncio: thousands of calls in flight per partition, in key order."""

from asyncstreams._app import App
from asyncstreams._broker.kafka import Clients
from asyncstreams._context import Context
from asyncstreams._errors import AsyncStreamsError, BrokerError, NotLocal, RecordError, Reject, RetryAfter, UsageError
from asyncstreams._graph.stream import Stream
from asyncstreams._graph.tables import GlobalTable, Table, WindowedStream, WindowedTable
from asyncstreams._graph.topology import Topology
from asyncstreams._policies import Breaker, Limit, Retry
from asyncstreams._record import DeadLetter, Record, Timer, Windowed
from asyncstreams._resource import Resource, resource
from asyncstreams._store import Store
from asyncstreams._windows import Hopping, Session, Sliding, Tumbling

__all__ = [
    "App",
    "AsyncStreamsError",
    "Breaker",
    "BrokerError",
    "Clients",
    "Context",
    "DeadLetter",
    "GlobalTable",
    "Hopping",
    "Limit",
    "NotLocal",
    "Record",
    "RecordError",
    "Reject",
    "Resource",
    "Retry",
    "RetryAfter",
    "Session",
    "Sliding",
    "Store",
    "Stream",
    "Table",
    "Timer",
    "Topology",
    "Tumbling",
    "UsageError",
    "Windowed",
    "WindowedStream",
    "WindowedTable",
    "resource",
]

"""Stream processing for Kafka on asyncio: thousands of calls in flight per partition, in key order."""

import importlib as _importlib
import typing as _typing

from asyncstreams import _build

_build.pass_over_stale_modules()

__all__ = [
    "App",
    "AsyncStreamsError",
    "Breaker",
    "BrokerError",
    "Calendar",
    "Clients",
    "Context",
    "Controls",
    "DeadLetter",
    "GlobalTable",
    "GroupedTable",
    "Hopping",
    "Limit",
    "MapStore",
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

if _typing.TYPE_CHECKING:
    from asyncstreams._api.calendar import Calendar
    from asyncstreams._api.context import Context
    from asyncstreams._api.errors import (
        AsyncStreamsError,
        BrokerError,
        NotLocal,
        RecordError,
        Reject,
        RetryAfter,
        UsageError,
    )
    from asyncstreams._api.record import DeadLetter, Record, Timer, Windowed
    from asyncstreams._api.store import MapStore, Store
    from asyncstreams._api.windows import Hopping, Session, Sliding, Tumbling
    from asyncstreams._app import App
    from asyncstreams._broker.kafka import Clients
    from asyncstreams._calls.policies import Breaker, Limit, Retry
    from asyncstreams._calls.resource import Resource, resource
    from asyncstreams._control.controls import Controls
    from asyncstreams._graph.stream import GlobalTable, GroupedTable, Stream, Table, WindowedStream, WindowedTable
    from asyncstreams._topology import Topology
else:
    # Names load at first use, so that the command can handle Ctrl-C from its start and pool processes start fast.
    _HOMES = {
        "_app": ("App",),
        "_broker.kafka": ("Clients",),
        "_api.context": ("Context",),
        "_control.controls": ("Controls",),
        "_api.errors": (
            "AsyncStreamsError",
            "BrokerError",
            "NotLocal",
            "RecordError",
            "Reject",
            "RetryAfter",
            "UsageError",
        ),
        "_graph.stream": ("GlobalTable", "GroupedTable", "Stream", "Table", "WindowedStream", "WindowedTable"),
        "_topology": ("Topology",),
        "_calls.policies": ("Breaker", "Limit", "Retry"),
        "_api.record": ("DeadLetter", "Record", "Timer", "Windowed"),
        "_calls.resource": ("Resource", "resource"),
        "_api.store": ("MapStore", "Store"),
        "_api.calendar": ("Calendar",),
        "_api.windows": ("Hopping", "Session", "Sliding", "Tumbling"),
    }

    def __getattr__(name):
        for home, names in _HOMES.items():
            if name in names:
                globals()[name] = found = getattr(_importlib.import_module(f"asyncstreams.{home}"), name)
                return found
        raise AttributeError(f"module 'asyncstreams' has no attribute {name!r}")

    def __dir__():
        return __all__

"""The types of `App.status()`, and helpers for `logging`."""

from asyncstreams._api.control import Control
from asyncstreams._observe.logs import JsonFormatter, PositionFilter
from asyncstreams._observe.status import (
    PartitionStatus,
    StandbyStatus,
    Status,
    StepStatus,
    TenantStatus,
    Unfinished,
    Verdict,
)

__all__ = [
    "Control",
    "JsonFormatter",
    "PartitionStatus",
    "PositionFilter",
    "StandbyStatus",
    "Status",
    "StepStatus",
    "TenantStatus",
    "Unfinished",
    "Verdict",
]

"""The types of `App.status()`, and helpers for `logging`."""

from asyncstreams._observe.logs import JsonFormatter, PositionFilter
from asyncstreams._observe.status import PartitionStatus, Status, StepStatus, Unfinished, Verdict

__all__ = ["JsonFormatter", "PartitionStatus", "PositionFilter", "Status", "StepStatus", "Unfinished", "Verdict"]

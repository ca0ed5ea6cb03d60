"""The record's position on a handler's own log lines, and a JSON format."""

import json
import logging
from datetime import UTC, datetime
from typing import Any

from asyncstreams._calls.scope import SCOPE
from asyncstreams._observe.text import key_text

_STANDARD = {*vars(logging.makeLogRecord({})), "message", "asctime", "position", "position_fields"}


class PositionFilter(logging.Filter):
    """Add it to a handler, and `%(position)s` is like `[score orders[3]@1042] ` inside a step, and empty outside."""

    def filter(self, record: logging.LogRecord) -> bool:
        fields = _position(record)
        place = (
            f" {fields['topic']}[{fields['partition']}]@{fields.get('offset', 'timer')}" if "topic" in fields else ""
        )
        record.position = f"[{fields['step']}{place}] " if fields else ""
        return True


class JsonFormatter(logging.Formatter):
    """One object a line, with the record's position, anything given as `extra=`, and any traceback."""

    def format(self, record: logging.LogRecord) -> str:
        line: dict[str, Any] = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **_position(record),
        }
        line |= {name: value for name, value in vars(record).items() if name not in _STANDARD and name not in line}
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        if record.stack_info:
            line["stack"] = record.stack_info
        try:
            return json.dumps(line, default=str, allow_nan=False)
        except (TypeError, ValueError):  # An extra that JSON cannot hold must not cost the line.
            return json.dumps({name: each if isinstance(each, int) else str(each) for name, each in line.items()})


def _position(record: logging.LogRecord) -> dict[str, Any]:
    """Is kept on the record, since a `QueueHandler` has it formatted later and elsewhere."""
    if "position_fields" not in vars(record):
        record.position_fields = {} if record.name == "asyncstreams" else _current_position()
    fields: dict[str, Any] = vars(record)["position_fields"]
    return fields


def _current_position() -> dict[str, Any]:
    scope = SCOPE.get()
    if scope is None or (job := scope.job) is None or (operator := job.operator) is None:
        return {}
    fields: dict[str, Any] = {"step": operator.name}
    if not operator.takes_batches:  # A batch has no one position.
        fields |= {"topic": job.partition.topic, "partition": job.partition.number}
        if job.record:
            fields["offset"] = job.record.offset
        fields["key"] = key_text(job.key)
    return fields

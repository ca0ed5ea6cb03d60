"""Logs on standard error: short lines for people, or JSON for machines."""

import argparse
import logging
import os
import sys
from contextlib import suppress
from typing import TextIO

from asyncstreams._observe.logs import JsonFormatter, PositionFilter

_LEVELS = ("debug", "info", "warning", "error")
_ERASE_LINE = "\r\x1b[K"


class Console(logging.StreamHandler[TextIO]):
    """Writes log lines, and on a terminal keeps a progress line below them."""

    def __init__(self) -> None:
        super().__init__(sys.stderr)
        self._is_terminal = bool(sys.stderr) and sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
        self._progress = ""

    @property
    def is_json(self) -> bool:
        return isinstance(self.formatter, JsonFormatter)

    @property
    def can_redraw(self) -> bool:
        return self._is_terminal and not self.is_json

    def format(self, record: logging.LogRecord) -> str:
        """The line that it erases may be this process's or a child's."""
        return (_ERASE_LINE if self.can_redraw else "") + super().format(record)

    def show(self, progress: str) -> None:
        if progress or self._progress:
            self._progress = progress
            with suppress(OSError):
                self.stream.write(f"{_ERASE_LINE}{progress}\r")
                self.stream.flush()


class _TextFormatter(logging.Formatter):
    def __init__(self, worker: str | None) -> None:
        super().__init__("%(asctime)s", "%H:%M:%S")
        self._worker = f"[{worker}] " if worker else ""

    def formatMessage(self, record: logging.LogRecord) -> str:
        level = "" if record.levelno == logging.INFO else f"{record.levelname.lower()}: "
        position = getattr(record, "position", "")
        source = "" if position or record.name.partition(".")[0] in ("asyncstreams", "root") else f"{record.name}: "
        return f"{record.asctime} {self._worker}{level}{position}{source}{record.message}"


console = Console()


def add_log_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("logs")
    group.add_argument("--log-level", type=str.lower, choices=_LEVELS, default="info", help="(default: info)")
    group.add_argument("--log-format", choices=("text", "json"), default="text", help="(default: text)")


def start_logs(args: argparse.Namespace) -> None:
    """Commands without the log flags show only warnings."""
    level, worker = getattr(args, "log_level", "warning"), getattr(args, "supervised", None)

    def name_worker(record: logging.LogRecord) -> bool:
        record.worker = worker
        return not (record.name == "asyncstreams" and str(record.msg).startswith("Serving "))  # On a private port.

    console.setFormatter(JsonFormatter() if getattr(args, "log_format", "") == "json" else _TextFormatter(worker))
    console.addFilter(PositionFilter())
    if worker:
        console.addFilter(name_worker)
    logging.basicConfig(handlers=[console], level=level.upper(), force=True)
    logging.captureWarnings(True)
    # At debug level aiokafka prints whole requests, and at the others it repeats what the runtime says better.
    logging.getLogger("aiokafka").setLevel(logging.INFO if level == "debug" else logging.CRITICAL)
    for chatty in ("watchfiles", "httpx"):  # httpx would log a line for each call.
        logging.getLogger(chatty).setLevel(logging.INFO if level == "debug" else logging.WARNING)

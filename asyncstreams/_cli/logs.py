"""Logs on standard error: short lines for people, or JSON for machines."""

import argparse
import logging
import os
import sys
from contextlib import suppress
from typing import Any, TextIO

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
    group = parser.add_argument_group("logs", "These flags beat the app's own logging.basicConfig.")
    group.add_argument("--log-level", type=str.lower, choices=_LEVELS, help="(default: info)")
    group.add_argument("--log-format", choices=("text", "json"), help="(default: text)")


def start_logs(args: argparse.Namespace) -> None:
    """Commands without the log flags show only warnings, whatever the app sets up."""
    has_flags, worker = hasattr(args, "log_level"), getattr(args, "supervised", None)
    level = (args.log_level or "info") if has_flags else "warning"

    def name_worker(record: logging.LogRecord) -> bool:
        record.worker = worker
        return True

    console.setFormatter(JsonFormatter() if has_flags and args.log_format == "json" else _TextFormatter(worker))
    console.addFilter(PositionFilter())
    if worker:
        console.addFilter(name_worker)
        # Its port is private to the supervisor.
        logging.getLogger("asyncstreams").addFilter(lambda record: not str(record.msg).startswith("Serving "))
    logging.basicConfig(handlers=[console], level=level.upper(), force=True)
    logging.captureWarnings(True)
    # At debug level aiokafka prints whole requests, and at the others it repeats what the runtime says better.
    logging.getLogger("aiokafka").setLevel(logging.INFO if level == "debug" else logging.CRITICAL)
    for chatty in ("watchfiles", "httpx", "httpx2"):  # httpx would log a line for each call.
        logging.getLogger(chatty).setLevel(logging.INFO if level == "debug" else logging.WARNING)
    if has_flags:
        _give_way_to_basic_config(keep_level=bool(args.log_level), keep_console=bool(args.log_format))


def _give_way_to_basic_config(*, keep_level: bool, keep_console: bool) -> None:
    """`basicConfig` does nothing once the root logger has a handler, so the console steps aside for the app's call.

    Setting the console up after the app's import would not do. The app may call later, as a resource opens, and one
    that only adds a handler, or logs as it is imported, would lose the console.
    """
    root, basic_config = logging.getLogger(), logging.basicConfig

    def configure(**options: Any) -> None:
        if options.get("force") or root.handlers != [console]:
            return basic_config(**options)
        if keep_level:
            options.pop("level", None)
        root.removeHandler(console)
        try:
            basic_config(**options)
        finally:
            if keep_console or options.keys() <= {"level"} or not root.handlers:
                for handler in list(filter(_writes_to_terminal, root.handlers)):
                    root.removeHandler(handler)
                root.addHandler(console)
        return None

    logging.basicConfig = configure


def _writes_to_terminal(handler: logging.Handler) -> bool:
    return isinstance(handler, logging.StreamHandler) and handler.stream in (sys.stdout, sys.stderr)


def tell(message: str) -> None:
    """A line for whoever typed the command. It stays out of the app's own logs."""
    log = logging.getLogger("asyncstreams.cli")
    if log.isEnabledFor(logging.INFO):
        console.handle(log.makeRecord(log.name, logging.INFO, "", 0, message, (), None))

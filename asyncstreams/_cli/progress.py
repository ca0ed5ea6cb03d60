"""The line that shows on a terminal how a run is going."""

import asyncio
import logging
import os
import sys
from typing import Any, TextIO

from asyncstreams._app import Launch
from asyncstreams._cli.logs import console
from asyncstreams._observe.status import Status

_EVERY = 0.5


class _Erasing:
    """Takes the progress line away before a handler prints over it."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        console.show("")
        return self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def show_progress(launch: Launch, *, backlog: bool = True) -> None:
    """Keeps the line up to date until the worker ends, if there is somebody to see it."""
    is_shown = console.can_redraw and console in logging.getLogger().handlers  # Other handlers would write over it.
    if not (is_shown and logging.getLogger("asyncstreams").isEnabledFor(logging.INFO)):
        return
    sys.stderr = _Erasing(sys.stderr)
    if sys.stdout and sys.stdout.isatty():
        sys.stdout = _Erasing(sys.stdout)

    def draw() -> None:
        if launch.task.done():
            return
        if launch.worker.started.is_set():
            columns = os.get_terminal_size(sys.stderr.fileno()).columns or 80
            console.show(_line(launch.app.status(), backlog)[: columns - 1])
        asyncio.get_running_loop().call_later(_EVERY, draw)

    launch.task.add_done_callback(lambda _: console.show(""))
    asyncio.get_running_loop().call_later(_EVERY, draw)


def _line(status: Status, backlog: bool) -> str:
    parts = [f"{status.finished:,} done", f"{status.rate:,.0f}/s", f"{status.running:,} running"]
    if backlog:
        parts += [f"{status.backlog:,} to go"]
        parts += [status.verdict.summary] if status.verdict.kind != "none" else []
    return "  |  ".join(parts)

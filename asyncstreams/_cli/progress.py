"""The line that shows on a terminal how a run is going."""

import asyncio
import logging
import os
import sys

from asyncstreams._app import Launch
from asyncstreams._cli.logs import console
from asyncstreams._observe.status import Status

_EVERY = 0.5


def show_progress(launch: Launch, *, backlog: bool = True) -> None:
    """Keeps the line up to date until the worker ends, if there is somebody to see it."""
    wanted = logging.getLogger("asyncstreams").isEnabledFor(logging.INFO) and not console.is_json
    if not (wanted and sys.stderr.isatty()) or os.environ.get("TERM") == "dumb":
        return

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

"""`--reload`: runs the command in a child, and again whenever its code or its input changes."""

import asyncio
import logging
from collections.abc import Sequence
from pathlib import Path

from asyncstreams._cli.child import Child
from asyncstreams._cli.exits import CLEAN, FAILED
from asyncstreams._cli.stopping import AT_ONCE, DRAIN, Stopper
from asyncstreams._config.extras import require

log = logging.getLogger("asyncstreams.cli")

_DRAIN_FOR = 3
_KILL_AFTER = 4


class Reloader:
    """The app is never imported here, so a mistake in it ends one run and not the watching."""

    def __init__(self, words: Sequence[str], folders: Sequence[Path], files: Sequence[Path]) -> None:
        self._watchfiles = require("watchfiles", "reload")
        self._words = [word for word in words if word != "--reload"]
        self._files = {str(file.resolve()) for file in files}
        self._folders = {folder.resolve() for folder in (*folders, *(file.parent for file in files)) if folder.is_dir()}
        self._is_code = self._watchfiles.PythonFilter()
        self._stopping = asyncio.Event()
        self._child: Child | None = None

    async def run(self, stopper: Stopper) -> int:
        loop = asyncio.get_running_loop()
        stopper.attach(lambda _: loop.call_soon_threadsafe(self._signalled), _DRAIN_FOR + _KILL_AFTER)
        # The watch begins before this can run, so no change is missed.
        loop.call_soon(self._start)
        changes = self._watchfiles.awatch(
            *self._folders, watch_filter=self._matters, stop_event=self._stopping, ignore_permission_denied=True
        )
        async for changed in changes:
            log.info("%s changed. Reloading.", Path(min(path for _, path in changed)).name)
            await self._end_child()
            self._start()
        return FAILED if await self._end_child() else CLEAN

    def _matters(self, change: object, path: str) -> bool:
        return path in self._files or self._is_code(change, path)

    def _signalled(self) -> None:
        if self._stopping.is_set() and self._child:
            self._child.stop(AT_ONCE)
        self._stopping.set()

    def _start(self) -> None:
        if not self._stopping.is_set():
            # Cached bytecode is trusted if the source has the same size and second, as it may after a quick edit.
            self._child = child = Child(self._words, "", {"PYTHONDONTWRITEBYTECODE": "1"})
            child.ended.add_done_callback(self._report_end)

    def _report_end(self, _: object) -> None:
        self._child = None
        if not self._stopping.is_set():
            log.info("Waiting for a change.")

    async def _end_child(self) -> int | None:
        if (child := self._child) is None:
            return CLEAN
        child.ended.remove_done_callback(self._report_end)
        loop = asyncio.get_running_loop()
        child.stop(DRAIN)
        timers = [
            loop.call_later(_DRAIN_FOR, child.stop, AT_ONCE),
            loop.call_later(_DRAIN_FOR + _KILL_AFTER, child.kill),
        ]
        await child.ended
        for timer in timers:
            timer.cancel()
        return child.status

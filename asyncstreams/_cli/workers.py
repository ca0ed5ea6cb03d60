"""`--workers N`: processes in one group, restarted when they crash and stopped together."""

import asyncio
import logging
import signal
import socket
from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress

from asyncstreams._broker.brief import opened
from asyncstreams._broker.kafka import KafkaBroker
from asyncstreams._cli.child import Child
from asyncstreams._cli.exits import CLEAN, FAILED
from asyncstreams._cli.stopping import AT_ONCE, DRAIN, Stopper
from asyncstreams._config.settings import Settings
from asyncstreams._observe.server import serve_combined
from asyncstreams._plan import Plan
from asyncstreams._topics.layout import Layout

log = logging.getLogger("asyncstreams.cli")

_BACK_OFF = (0.5, 1, 2, 4, 8, 16, 30, 30)  # A worker that crashes once more than this is given up.
_STEADY = 60  # Seconds of life after which its earlier crashes are forgotten.
_KILL_AFTER = 2


class Supervisor:
    def __init__(self, words: Sequence[str], plan: Plan, settings: Settings, count: int) -> None:
        self._words = words
        self._plan = plan
        self._settings = settings
        self._numbers = range(1, count + 1)
        self._children: dict[int, Child] = {}
        self._urls = [""] * count  # Empty while a worker is down.
        self._stopping = asyncio.Event()
        self._signals = 0
        self._status = CLEAN

    async def run(self, stopper: Stopper) -> int:
        await self._check_broker()
        loop = asyncio.get_running_loop()
        async with AsyncExitStack() as stack:
            if self._settings.http:
                url = await stack.enter_async_context(serve_combined(self._settings.http, self._urls.copy))
                log.info("Serving the dashboard, metrics and probes of all workers at %s", url)
            stopper.attach(
                lambda number: loop.call_soon_threadsafe(self._signalled, number), self._settings.shutdown_timeout + 5
            )
            await asyncio.gather(*(self._keep_running(number) for number in self._numbers))
        return self._status

    async def _check_broker(self) -> None:
        """What would stop every worker at its start is better said once."""
        async with opened(KafkaBroker(self._settings)) as broker:
            Layout(self._plan, self._settings, await broker.topics()).check_sources()

    def _signalled(self, number: int) -> None:
        self._signals += 1
        if self._signals == 1:
            log.info("Stopping all workers on %s. Send it again to stop at once.", signal.Signals(number).name)
            self._stop(DRAIN)
        else:
            self._stop(AT_ONCE, FAILED)
            for child in self._children.values():
                asyncio.get_running_loop().call_later(_KILL_AFTER, child.kill)

    def _stop(self, level: int, status: int = CLEAN) -> None:
        self._status = self._status or status
        self._stopping.set()
        for child in self._children.values():
            child.stop(level)

    async def _keep_running(self, number: int) -> None:
        loop, crashes = asyncio.get_running_loop(), 0
        while not self._stopping.is_set():
            child, born = self._start(number), loop.time()
            await child.ended
            self._urls[number - 1] = ""
            if child.status or self._stopping.is_set():
                early = child.ended.result() in (-signal.SIGINT, -signal.SIGTERM)  # It had no handler yet.
                return self._stop(DRAIN, CLEAN if early else FAILED if child.status is None else child.status)
            if child.status == CLEAN and self._settings.until_caught_up:
                return None
            crashes = 0 if loop.time() > born + _STEADY else crashes
            if crashes == len(_BACK_OFF):
                log.error("Worker %d %s, and keeps doing so. Stopping all workers.", number, child.fate)
                return self._stop(DRAIN, FAILED)
            log.warning("Worker %d %s. Starting it again in %g s.", number, child.fate, _BACK_OFF[crashes])
            with suppress(TimeoutError):
                await asyncio.wait_for(self._stopping.wait(), _BACK_OFF[crashes])
            crashes += 1
        return None

    def _start(self, number: int) -> Child:
        words = [*self._words, "--workers=1"]  # The last of a flag's values counts.
        if self._settings.instance_id:
            words.append(f"--instance-id={self._settings.instance_id}-{number}")
        if self._settings.http:
            address = _free_address()
            words.append(f"--http={address}")
            self._urls[number - 1] = f"http://{address}"
        self._children[number] = child = Child(words, f"worker {number}")
        log.info("Started worker %d as process %d", number, child.pid)
        return child


def _free_address() -> str:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"

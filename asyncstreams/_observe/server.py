"""The pages that a worker serves, and the same pages for several workers together. They run on the server's thread."""

import asyncio
import logging
import math
import socket
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager, asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from importlib.resources import files
from typing import Protocol

import msgspec

from asyncstreams._observe import http, metrics
from asyncstreams._observe.group import Group, gather
from asyncstreams._observe.http import Reply
from asyncstreams._observe.merge import merge
from asyncstreams._observe.meter import Reading
from asyncstreams._observe.observer import Observer
from asyncstreams._observe.processes import Processes
from asyncstreams._observe.roster import Peers
from asyncstreams._observe.status import Status, Verdict
from asyncstreams._observe.text import duration

log = logging.getLogger("asyncstreams")

_FRESH_FOR = 0.2  # However many ask, a worker takes stock no more often.
_LOOP_PATIENCE = 2
_WORKER_PATIENCE = 4
_ROSTER_PATIENCE = 1.5
_SCRIPTS = ("dagre.min.js", "words.js", "topology.js", "charts.js", "tables.js", "script.js")


class _Pages(Protocol):
    async def status(self) -> Status | None: ...
    async def group(self) -> Group | None: ...
    async def metrics(self) -> bytes: ...
    async def fault(self) -> str | None: ...
    async def ready(self) -> bool: ...


def serve_worker(listener: socket.socket, observer: Observer, peers: Peers) -> AbstractContextManager[None]:
    return _serve(listener, _Worker(observer, peers))


@asynccontextmanager
async def serve_combined(address: str, worker_urls: Callable[[], list[str]]) -> AsyncIterator[str]:
    """Gives its own URL. A worker keeps its place in `worker_urls()`, with "" there while it is down.

    That place, counted from 1, is its `worker` label in the metrics. The function is called from another thread.
    """
    with http.listen(address) as listener, _serve(listener, _Workers(worker_urls)):
        yield http.url_of(listener)


def _serve(listener: socket.socket, pages: _Pages) -> AbstractContextManager[None]:
    page = _dashboard()

    async def dashboard() -> Reply:
        return Reply(200, page, "text/html; charset=utf-8")

    async def status() -> Reply:
        return _as_json(await pages.status())

    async def group() -> Reply:
        return _as_json(await pages.group())

    async def scrape() -> Reply:
        return Reply(200, await pages.metrics(), metrics.CONTENT_TYPE)

    async def health() -> Reply:
        fault = await pages.fault()
        return Reply(503, f"{fault}\n".encode()) if fault else Reply(200, b"ok\n")

    async def readiness() -> Reply:
        return Reply(200, b"ready\n") if await pages.ready() else Reply(503, b"Not ready. /status says why.\n")

    routes = {
        "/": dashboard,
        "/status": status,
        "/group": group,
        "/metrics": scrape,
        "/healthz": health,
        "/readyz": readiness,
    }
    return http.serving(listener, routes)


def _as_json(found: Status | Group | None) -> Reply:
    return Reply(200, msgspec.json.encode(found), "application/json") if found else Reply(503, b"No worker is up.\n")


def _dashboard() -> bytes:
    folder = files(__package__) / "dashboard"
    page, style, licence = ((folder / name).read_bytes() for name in ("page.html", "style.css", "dagre.LICENSE.txt"))
    scripts = b"\n".join([licence, *((folder / name).read_bytes() for name in _SCRIPTS)])
    return page.replace(b"/* style.css */", style).replace(b"/* scripts */", scripts)


class _Worker:
    """Asks the worker's loop, and makes do with its last answer while that is held up."""

    def __init__(self, observer: Observer, peers: Peers) -> None:
        self._observer = observer
        self._peers = peers
        self._loop = asyncio.get_running_loop()
        observer.survey()
        self._asked = -math.inf
        self._answer: asyncio.Future[tuple[Status, Reading]] | None = None

    async def status(self) -> Status:
        return (await self._survey())[0]

    async def group(self) -> Group | None:
        self._peers.ask()
        with suppress(TimeoutError):
            async with asyncio.timeout(_ROSTER_PATIENCE):
                while self._peers.is_loading and self._observer.latest[0].workers > 1:
                    await asyncio.sleep(0.02)
        return gather(self._peers.members(await self.status()), self._peers.why_unreported)

    async def metrics(self) -> bytes:
        return metrics.exposition(*await self._survey())

    async def fault(self) -> str | None:
        return self._observer.fault

    async def ready(self) -> bool:
        return self._observer.ready

    async def _survey(self) -> tuple[Status, Reading]:
        now, observer = asyncio.get_running_loop().time(), self._observer
        if self._answer is None or (self._answer.done() and now > self._asked + _FRESH_FOR):
            answer: Future[tuple[Status, Reading]] = Future()
            self._asked, self._answer = now, asyncio.wrap_future(answer)
            self._loop.call_soon_threadsafe(self._take_stock, answer)
        await asyncio.wait([self._answer], timeout=_FRESH_FOR if observer.sampler.blocked else _LOOP_PATIENCE)
        if self._answer.done():
            return self._answer.result()
        status, reading = observer.latest
        late = f"The event loop has not come round for {duration(now - self._asked + _LOOP_PATIENCE)}."
        verdict = observer.sampler.blocked or Verdict("cpu", late, "Add workers, or lower concurrency.")
        return replace(status, verdict=verdict, healthy=not observer.fault, loop_load=1), reading

    def _take_stock(self, answer: Future[tuple[Status, Reading]]) -> None:
        try:
            answer.set_result(self._observer.survey())
        except Exception as error:
            answer.set_exception(error)


class _Workers:
    def __init__(self, urls: Callable[[], list[str]]) -> None:
        self._urls = urls
        self._processes = Processes()

    async def status(self) -> Status | None:
        replies = await self._ask("/status")
        decode = partial(msgspec.json.decode, type=Status)
        return merge([decode(reply.body) if reply.code == 200 else None for reply in replies])

    async def group(self) -> Group | None:
        replies = await self._ask("/group")
        decode = partial(msgspec.json.decode, type=Group)
        return self._processes.join([decode(reply.body) if reply.code == 200 else None for reply in replies])

    async def metrics(self) -> bytes:
        return metrics.combine(
            {at: each.body for at, each in enumerate(await self._ask("/metrics"), 1) if each.code == 200}
        )

    async def fault(self) -> str | None:
        """A worker that is down is no fault here, since its supervisor is already starting another."""
        replies = enumerate(await self._ask("/healthz"), 1)
        return " ".join(f"Worker {at}: {each.body.decode().strip()}" for at, each in replies if each.code > 502) or None

    async def ready(self) -> bool:
        return {reply.code for reply in await self._ask("/readyz")} == {200}

    async def _ask(self, path: str) -> list[Reply]:
        async def ask(url: str) -> Reply:
            with suppress(OSError):
                try:
                    if url:
                        return await http.get(url, path, _WORKER_PATIENCE)
                except TimeoutError:
                    return Reply(504, b"It does not answer.")
            return Reply(502, b"It is down.")

        return await asyncio.gather(*map(ask, list(self._urls())))

"""Just enough HTTP to answer GET and HEAD, one request a connection, and to ask a worker the same.

It has a thread and a loop of its own, so that it still answers when a step holds the worker's.
"""

import asyncio
import logging
import re
import socket
import threading
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from http import HTTPStatus
from typing import NamedTuple, TypeAlias
from urllib.parse import urlsplit

from asyncstreams._api.errors import AsyncStreamsError

log = logging.getLogger("asyncstreams")

_LONGEST_HEAD = 32 << 10
_MAX_CONNECTIONS = 128
_TIMEOUT = 10
_REQUEST = re.compile(rb"([A-Z]+) (?:https?://[^/ ]+)?(/[^ ?]*)\S* HTTP/1\.[01]\r\n")
_HEADERS = (
    "Connection: close\r\nCache-Control: no-store\r\nAllow: GET, HEAD\r\nX-Content-Type-Options: nosniff\r\n"
    "Content-Security-Policy: default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; "
    "img-src data:; connect-src 'self'\r\n"
)


class Reply(NamedTuple):
    code: int
    body: bytes
    kind: str = "text/plain; charset=utf-8"


Routes: TypeAlias = Mapping[str, Callable[[], Awaitable[Reply]]]


def listen(address: str) -> socket.socket:
    host, _, port = address.rpartition(":")
    try:
        family, _, _, _, place = socket.getaddrinfo(host.strip("[]"), int(port), type=socket.SOCK_STREAM)[0]
        return socket.create_server(place, family=family)
    except (OSError, UnicodeError) as error:
        why = (getattr(error, "strerror", None) or str(error)).partition(" (while")[0]
        raise AsyncStreamsError(
            f"Cannot serve HTTP at {address}: {why}. Set http to another address, or to port 0 for any free one."
        ) from None


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


@contextmanager
def serving(listener: socket.socket, routes: Routes) -> Iterator[None]:
    loop = asyncio.SelectorEventLoop()
    ended = loop.create_future()

    def run() -> None:
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            runner.run(_Server(routes).run(listener, ended))

    thread = threading.Thread(target=run, name="asyncstreams http", daemon=True)
    thread.start()
    try:
        yield
    finally:
        loop.call_soon_threadsafe(ended.set_result, None)
        thread.join()


async def get(url: str, path: str, timeout: float) -> Reply:
    """Raises `TimeoutError` if the worker is there and silent, and another `OSError` if it is not there."""
    place = urlsplit(url)
    async with asyncio.timeout(timeout):
        reader, writer = await asyncio.open_connection(place.hostname, place.port)
        try:
            writer.write(f"GET {path} HTTP/1.0\r\n\r\n".encode())
            head, _, body = (await reader.read()).partition(b"\r\n\r\n")
        finally:
            writer.close()
    if not (found := re.match(rb"HTTP/1\.1 (\d{3}) .*Content-Length: (\d+)", head, re.S)) or int(found[2]) != len(body):
        raise ConnectionError("The answer was cut short.")
    return Reply(int(found[1]), body)


class _Server:
    def __init__(self, routes: Routes) -> None:
        self._routes = routes
        self._open: dict[asyncio.StreamWriter, asyncio.Task[None]] = {}

    async def run(self, listener: socket.socket, ended: asyncio.Future[None]) -> None:
        server = await asyncio.start_server(self._accept, sock=listener, limit=_LONGEST_HEAD)
        await ended
        server.close()
        for writer in self._open:
            writer.transport.abort()

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        def close(_: object) -> None:
            self._open.pop(writer, None)
            writer.transport.abort()

        if len(self._open) >= _MAX_CONNECTIONS:  # The oldest goes, so that idle clients cannot keep a probe out.
            self._open.pop(next(iter(self._open))).cancel()
        self._open[writer] = task = asyncio.create_task(self._converse(reader, writer))
        task.add_done_callback(close)

    async def _converse(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(OSError, asyncio.IncompleteReadError):
            async with asyncio.timeout(_TIMEOUT):
                method, reply = await self._answer(reader)
                head = f"HTTP/1.1 {reply.code} {HTTPStatus(reply.code).phrase}\r\n{_HEADERS}"
                head += f"Content-Type: {reply.kind}\r\nContent-Length: {len(reply.body)}\r\n\r\n"
                writer.write(head.encode() + (b"" if method == b"HEAD" else reply.body))
                writer.write_eof()
                for _ in range(16):  # Closing with a request unread would reset the connection, and lose the reply.
                    if not await reader.read(1 << 16):
                        break
                writer.close()
                await writer.wait_closed()

    async def _answer(self, reader: asyncio.StreamReader) -> tuple[bytes, Reply]:
        try:
            request = _REQUEST.match(await reader.readuntil(b"\r\n\r\n"))
        except asyncio.LimitOverrunError:
            return b"", Reply(431, b"The request is too large.\n")
        if request is None:
            return b"", Reply(400, b"This is not an HTTP/1 request.\n")
        method, path = request[1], request[2].decode("latin-1")
        if method not in (b"GET", b"HEAD"):
            return method, Reply(405, b"This server is read-only.\n")
        if path not in self._routes:
            return method, Reply(404, f"The pages are {', '.join(self._routes)}\n".encode())
        try:
            return method, await self._routes[path]()
        except Exception:
            log.exception("The page %s could not be made.", path)
            return method, Reply(500, b"The page could not be made. See the worker's log.\n")

"""Standard output, written from a thread so that a slow reader holds up outputs and not the event loop."""

import asyncio
import io
import select
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from asyncstreams._api.errors import AsyncStreamsError
from asyncstreams._broker.protocol import Outgoing
from asyncstreams._cli.words import printable


class Printer:
    def __init__(self) -> None:
        if sys.stdout is None:
            raise AsyncStreamsError("Standard output is closed, and this command prints there.")
        self.count = 0
        self.is_terminal = sys.stdout.isatty()
        self.closed = asyncio.Event()  # Nobody reads any more.
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="asyncstreams output")
        self._writing: asyncio.Future[None] | None = None
        self._loop = asyncio.get_running_loop()
        if isinstance(sys.stdout, io.TextIOWrapper):  # What handlers print then lands between whole lines.
            sys.stdout.reconfigure(line_buffering=True)

    def add(self, topic: str, records: Sequence[Outgoing]) -> None:
        shape = b'{"topic":"%s","key":%%s,"value":%%s}\n' % topic.encode()
        lines = [shape % (key or b"null", (value or b"null").replace(b"\n", b" ")) for key, value, _, _ in records]
        self.count += len(lines)
        self.write(b"".join(lines))

    def write(self, lines: bytes) -> None:
        safe = _escape_controls(lines) if self.is_terminal else _escape_separators(lines)
        self._writing = self._loop.run_in_executor(self._thread, self._write, safe)
        self._writing.add_done_callback(lambda done: done.cancelled() or done.exception())

    async def flush(self) -> None:
        if self._writing:
            await asyncio.shield(self._writing)

    def _write(self, data: bytes) -> None:
        try:
            sys.stdout.buffer.write(data)
            sys.stdout.buffer.flush()
        except BrokenPipeError:
            self._loop.call_soon_threadsafe(self.closed.set)
        except OSError as error:
            raise AsyncStreamsError(f"Standard output cannot be written: {error}") from None


def _escape_controls(data: bytes) -> bytes:
    """JSON leaves some characters as they are that a terminal would obey."""
    return "\n".join(map(printable, data.decode(errors="replace").split("\n"))).encode()


def _escape_separators(data: bytes) -> bytes:
    """JSON allows these in a string, but `str.splitlines` and its like would cut the line there."""
    for separator in () if data.isascii() else "\x85\u2028\u2029":
        data = data.replace(separator.encode(), b"\\u%04x" % ord(separator))
    return data


def nobody_reads() -> bool:
    """Whether standard output is a pipe whose other end is closed."""
    if not hasattr(select, "poll"):
        return False
    poller = select.poll()
    poller.register(1, 0)
    return any(events & (select.POLLERR | select.POLLHUP) for _, events in poller.poll(0))

"""What the commands share: the app, a connection that a signal ends, and rows on standard output."""

import argparse
import asyncio
import signal
import sys
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import redirect_stdout, suppress
from typing import Any, TypeAlias, TypeVar

import msgspec

from asyncstreams._broker.brief import opened
from asyncstreams._broker.kafka import KafkaBroker
from asyncstreams._broker.protocol import Broker
from asyncstreams._cli.files.printer import Printer
from asyncstreams._cli.loading import compile_app
from asyncstreams._cli.process import complete, discard_output
from asyncstreams._cli.words import printable
from asyncstreams._config.settings import Settings
from asyncstreams._plan import Plan

T = TypeVar("T")
Row: TypeAlias = dict[str, Any]


def load(args: argparse.Namespace, overrides: Mapping[str, object] | None = None) -> tuple[Plan, Settings]:
    """Whatever the app prints as it is imported stays out of the rows."""
    with redirect_stdout(sys.stderr):
        return compile_app(args, overrides)


def connected(settings: Settings, work: Callable[[Broker], Awaitable[T]]) -> T:
    """SIGINT and SIGTERM cancel the work, and become `KeyboardInterrupt` once the connection is closed."""

    async def connect() -> T:
        async with opened(KafkaBroker(settings)) as broker:
            return await work(broker)

    async def until_signal() -> T:
        task = asyncio.create_task(connect())
        for number in previous:
            signal.signal(number, lambda *_: task.get_loop().call_soon_threadsafe(task.cancel))
        return await task

    previous = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        return complete(until_signal())
    except asyncio.CancelledError:
        discard_output()
        raise KeyboardInterrupt from None
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


class Output:
    """Rows are JSON Lines, except on a terminal."""

    def __init__(self) -> None:
        self._printer = Printer()
        self.is_terminal = self._printer.is_terminal

    async def show(self, rows: Iterable[Row], readable: Callable[[Row], str]) -> None:
        """Waits for a slow reader, and raises `BrokenPipeError` once there is none."""
        lines = [printable(readable(row)).encode() if self.is_terminal else msgspec.json.encode(row) for row in rows]
        if lines:
            self._printer.write(b"\n".join(lines) + b"\n")
            await self._printer.flush()
        if self._printer.closed.is_set():
            raise BrokenPipeError


def as_text(value: object) -> str:
    """A row's field as JSON."""
    return msgspec.json.encode(value).decode()


def note(message: str) -> None:
    """A line for whoever typed the command, and not for a program that reads the rows."""
    with suppress(OSError):
        print(printable(message), file=sys.stderr, flush=True)

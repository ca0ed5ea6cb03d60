"""`run_in`: a plain function made into an async one that runs in a thread or a process.

A pool has no size of its own. It adds a thread or process when a call finds none idle, and the step's gate bounds
the calls. The ready-made pools do not fit: the standard library's keep the interpreter from exiting while one call
hangs and cannot kill a single process, and anyio's processes outlive the app and start on the caller's timeout.
"""

import asyncio
import contextvars
import os
import pickle
import socket
import subprocess
import sys
import threading
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from inspect import isawaitable
from queue import SimpleQueue
from typing import Any

from asyncstreams._api.errors import UsageError
from asyncstreams._calls import child
from asyncstreams._calls.scope import slot_lent

_DEFAULT_THREADS = 128

_Ending = tuple[Any, BaseException | None]  # A call's result, or what it raised.


class ProcessDied(Exception):
    """A pool process ended in the middle of a call."""


def default_size(run_in: str) -> int:
    if run_in == "thread":
        return _DEFAULT_THREADS
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def in_pool(
    run_in: str, name: str, function: Callable[..., Any], outside: set[asyncio.Future[Any]], exits: ExitStack
) -> Callable[..., Awaitable[Any]]:
    """`outside` lists the calls in progress, and `exits` ends the pool."""
    pool = _Threads(name, function, outside) if run_in == "thread" else _Processes(function, outside)
    exits.callback(pool.close)
    return pool.call


class _Threads:
    def __init__(self, name: str, function: Callable[..., Any], outside: set[asyncio.Future[Any]]) -> None:
        self._name = f"asyncstreams {name}"
        self._function = function
        self._loop = asyncio.get_running_loop()
        self._outside = outside
        self._requests: SimpleQueue[tuple[asyncio.Future[_Ending], contextvars.Context, Any] | None] = SimpleQueue()
        self._running: set[asyncio.Future[_Ending]] = set()
        self._threads = 0

    async def call(self, *arguments: Any) -> Any:
        if len(self._running) == self._threads:
            threading.Thread(target=self._serve, name=self._name, daemon=True).start()
            self._threads += 1
        ended: asyncio.Future[_Ending] = self._loop.create_future()
        self._running.add(ended)
        self._outside.add(ended)
        self._requests.put((ended, contextvars.copy_context(), arguments))
        while not ended.done():  # A thread cannot be stopped, and its key must not run again beside it.
            with suppress(asyncio.CancelledError):
                await asyncio.shield(ended)
        result, error = ended.result()
        if error is not None:
            raise error
        return await result if isawaitable(result) else result

    def _serve(self) -> None:
        for ended, context, arguments in iter(self._requests.get, None):
            try:
                ending: _Ending = context.run(self._function, *arguments), None
            except BaseException as error:
                ending = None, error
            with suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(self._end, ended, ending)
            del ended, context, arguments, ending

    def _end(self, ended: asyncio.Future[_Ending], ending: _Ending) -> None:
        if ended in self._running:
            self._running.remove(ended)
            self._outside.discard(ended)
            ended.set_result(ending)

    def close(self) -> None:
        for ended in list(self._running):
            self._end(ended, (None, asyncio.CancelledError()))
        for _ in range(self._threads):
            self._requests.put(None)


class _Processes:
    def __init__(self, function: Callable[..., Any], outside: set[asyncio.Future[Any]]) -> None:
        if child.RUNNING in sys.modules:
            raise UsageError(
                "A process of a step with run_in='process' imported the main script, which started the app again. "
                "Start it under if __name__ == '__main__'."
            )
        self._setup = child.describe_parent(), pickle.dumps(function)
        self._loop = asyncio.get_running_loop()
        self._outside = outside
        self._all: set[_Process] = set()
        self._idle: list[_Process] = []

    async def call(self, *arguments: Any) -> Any:
        try:
            request = pickle.dumps(arguments)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise TypeError(f"With run_in='process' the input must be picklable: {error}") from None
        running: asyncio.Future[None] = self._loop.create_future()
        self._outside.add(running)
        try:
            return _opened(await self._ask(request))
        finally:
            self._outside.discard(running)
            running.set_result(None)

    async def _ask(self, request: bytes) -> bytes:
        while self._idle and not self._idle[-1].alive:
            self._end(self._idle.pop())
        process = self._idle.pop() if self._idle else _Process()
        try:
            if process not in self._all:
                self._all.add(process)
                with slot_lent():  # Imports are not on the clock.
                    _opened(await process.ask(pickle.dumps(self._setup)))
            reply = await process.ask(request)
        except BaseException:
            self._end(process)
            raise
        self._idle.append(process)
        return reply

    def _end(self, process: "_Process") -> None:
        self._all.discard(process)
        process.kill()

    def close(self) -> None:
        for process in self._all:
            process.kill()


class _Process:
    def __init__(self) -> None:
        self._socket, theirs = socket.socketpair()
        self._socket.setblocking(False)
        self._asking = False
        with theirs:
            command = [sys.executable, "-P", child.__file__, str(theirs.fileno()), str(os.getpid())]
            self._popen = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()])

    @property
    def alive(self) -> bool:
        return self._popen.poll() is None

    async def ask(self, request: bytes) -> bytes:
        self._asking = True
        try:
            await asyncio.get_running_loop().sock_sendall(self._socket, child.LENGTH.pack(len(request)) + request)
            return await self._read(*child.LENGTH.unpack(await self._read(child.LENGTH.size)))
        except (OSError, EOFError):
            self._popen.kill()  # A process that is already ending keeps its own status.
            status = self._popen.wait()
            how = f"signal {-status}" if status < 0 else f"exit status {status}"
            raise ProcessDied(f"the process that ran this call ended with {how}") from None
        finally:
            self._asking = False

    def kill(self) -> None:
        """A call that is waiting on the socket closes it as it ends."""
        self._popen.kill()
        self._popen.wait()
        if not self._asking:
            self._socket.close()

    async def _read(self, size: int) -> bytes:
        data = bytearray()
        while len(data) < size:
            if not (chunk := await asyncio.get_running_loop().sock_recv(self._socket, min(size - len(data), 1 << 18))):
                raise EOFError
            data += chunk
        return bytes(data)


def _opened(reply: bytes) -> Any:
    result, error = pickle.loads(reply)
    if error is not None:
        raise error
    return result

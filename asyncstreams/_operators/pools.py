"""`run_in`: a plain function made into an async one that runs in a thread or a process."""

import asyncio
import contextvars
import os
import signal
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import anyio
import anyio.to_process

from asyncstreams._operators.site import Host

_DEFAULT_THREADS = 128


def default_size(run_in: str) -> int:
    return _DEFAULT_THREADS if run_in == "thread" else os.cpu_count() or 1


def in_thread(host: Host, name: str, function: Callable[..., Any], size: int) -> Callable[..., Awaitable[Any]]:
    pool = ThreadPoolExecutor(size, thread_name_prefix=f"asyncstreams {name}")
    host.on_close(lambda: pool.shutdown(wait=False))
    loop, outside = host.loop, host.environment.outside

    async def call(*arguments: Any) -> Any:
        work = loop.run_in_executor(pool, contextvars.copy_context().run, _guarded, function, arguments)
        outside.add(work)
        work.add_done_callback(outside.discard)
        while not work.done():  # A thread cannot be stopped, and its key must not run again beside it.
            with suppress(asyncio.CancelledError):
                await asyncio.shield(work)
        return work.result()

    return call


def in_process(host: Host, function: Callable[..., Any], size: int) -> Callable[..., Awaitable[Any]]:
    limiter = anyio.CapacityLimiter(size)
    loop, outside = host.loop, host.environment.outside

    async def call(*arguments: Any) -> Any:
        running: asyncio.Future[None] = loop.create_future()
        outside.add(running)
        try:
            return await anyio.to_process.run_sync(_in_child, function, arguments, cancellable=True, limiter=limiter)
        except anyio.BrokenWorkerProcess as error:
            raise RuntimeError(f"The process that ran this call died or could not start: {error}") from error
        finally:
            outside.discard(running)
            running.set_result(None)

    return call


def _guarded(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    try:
        return function(*arguments)
    except StopIteration as error:  # A future cannot carry this one, and would never finish.
        raise RuntimeError("the function raised StopIteration") from error


def _in_child(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    # A signal to the whole process group asks the worker to drain, and must not fail the calls that it waits for.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    return _guarded(function, arguments)

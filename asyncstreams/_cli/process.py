"""What a command may do because it owns the process: choose the loop, tune the collector and leave at will."""

import asyncio
import atexit
import gc
import os
import sys
import threading
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, NoReturn, TypeVar

T = TypeVar("T")

_GRACE = 1.0  # Seconds that tasks, and then threads, get to end once the work is done.
_FOR_EXIT_HOOKS = 5.0
_stuck: set[asyncio.Task[Any]] = set()  # Collecting one would run its handler once more, perhaps for good.


def tune_collector(concurrency: int) -> None:
    """Each call in flight keeps some twenty objects alive, and the default settings would scan them over and over."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(min(200_000 + 25 * concurrency, 5_000_000))


def complete(work: Coroutine[Any, Any, T]) -> T:
    """Like `asyncio.run`, but it does not wait for a thread, or for a task that ignores its cancellation."""
    loop = _new_loop()
    try:
        return loop.run_until_complete(work)
    finally:
        for task in asyncio.all_tasks(loop):
            task.cancel()
        loop.run_until_complete(_wind_up())
        _stuck.update(asyncio.all_tasks(loop))
        if not _stuck:
            loop.close()


def leave(status: int) -> NoReturn:
    """Exits as Python does, closing the files that the app left open, unless that would wait for a stuck handler."""
    _flush()
    if not _threads_end() or _stuck:
        leave_now(status)
    gc.unfreeze()
    sys.exit(status)


def leave_now(status: int) -> NoReturn:
    after(_FOR_EXIT_HOOKS, lambda: os._exit(status))
    atexit._run_exitfuncs()
    _flush()
    os._exit(status)


def after(seconds: float, action: Callable[[], object]) -> None:
    """Works however busy the main thread is, and does not keep the process alive."""
    timer = threading.Timer(seconds, action)
    timer.daemon = True
    timer.start()


def discard_output() -> None:
    """Keeps the end of the process from failing at a write to standard output, or waiting behind one."""
    sys.stdout = open(os.devnull, "w")  # noqa: SIM115
    os.dup2(sys.stdout.fileno(), 1)


def _new_loop() -> asyncio.AbstractEventLoop:
    try:
        import uvloop
    except ImportError:
        return asyncio.new_event_loop()
    return uvloop.new_event_loop()


async def _wind_up() -> None:
    others = asyncio.all_tasks() - {asyncio.current_task()}
    await asyncio.wait([*others, asyncio.create_task(asyncio.get_running_loop().shutdown_asyncgens())], timeout=_GRACE)


def _threads_end() -> bool:
    for release_pools in getattr(threading, "_threading_atexits", ()):  # Idle pools end only when these are called.
        after(0, release_pools)
    deadline = time.monotonic() + _GRACE
    others = [each for each in threading.enumerate() if not each.daemon and each is not threading.current_thread()]
    for thread in others:
        thread.join(max(0, deadline - time.monotonic()))
    return not any(thread.is_alive() for thread in others)


def _flush() -> None:
    with suppress(AttributeError, ValueError):  # It is missing, or the app has closed it.
        try:
            sys.stdout.flush()
        except OSError:
            discard_output()

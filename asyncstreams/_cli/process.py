"""What a command may do because it owns the process: choose the event loop and tune the garbage collector."""

import asyncio
import gc
from collections.abc import Coroutine
from typing import Any, TypeVar

T = TypeVar("T")

_GRACE_FOR_TASKS = 0.5
_abandoned: list[object] = []  # Collecting a task that never ended would run its handler once more.


def tune_collector() -> None:
    """Thousands of records are alive at once, and the default settings would scan them over and over."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(50_000, 20, 100)


def complete(work: Coroutine[Any, Any, T]) -> T:
    """Like `asyncio.run`, but it does not wait for a thread, or for a task that ignores its cancellation."""
    loop = _new_loop()
    asyncio.set_event_loop(loop)
    try:
        return loop.run_until_complete(work)
    finally:
        if left := asyncio.all_tasks(loop):
            for task in left:
                task.cancel()
            loop.run_until_complete(asyncio.wait(left, timeout=_GRACE_FOR_TASKS))
        _abandoned.append((loop, asyncio.all_tasks(loop)))


def _new_loop() -> asyncio.AbstractEventLoop:
    try:
        import uvloop
    except ImportError:
        return asyncio.new_event_loop()
    return uvloop.new_event_loop()

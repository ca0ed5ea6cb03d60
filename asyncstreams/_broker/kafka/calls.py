"""Runs aiokafka's coroutines with a deadline, and without their logging.

aiokafka retries many requests forever and swallows cancellation in places, so `asyncio.timeout` cannot bound it.
Each call gets a task instead, which the caller can walk away from.

aiokafka also logs an error for each retry of each client, and for routine events such as a rebalance. This package
reports what matters itself, so records from its own clients are dropped unless the "aiokafka" logger is at DEBUG.
Tasks inherit the mark that tells them apart, and other aiokafka clients in the process log as they always do.
"""

import asyncio
import contextvars
import logging
import random
import time
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from asyncstreams._broker.kafka.faults import describe, translate
from asyncstreams._broker.protocol import Unavailable

T = TypeVar("T")

_ours = contextvars.ContextVar("asyncstreams_kafka_client", default=False)


def _worth_logging(record: logging.LogRecord) -> bool:
    if not _ours.get():
        return True
    # At DEBUG, aiokafka shows each request in full, and this one carries the password or token.
    secret = any(type(argument).__name__.startswith("SaslAuthenticate") for argument in record.args or ())
    return not secret and logging.getLogger("aiokafka").isEnabledFor(logging.DEBUG)


for _module in ("", ".cluster", ".conn", ".consumer.consumer", ".consumer.group_coordinator", ".producer.sender"):
    logging.getLogger(f"aiokafka{_module}").addFilter(_worth_logging)
logging.getLogger("aiokafka.consumer.subscription_state").addFilter(_worth_logging)


def spawn(work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """A task in which aiokafka is quiet, and whose failure need not be collected."""
    context = contextvars.copy_context()
    context.run(_ours.set, True)
    task = asyncio.create_task(work, context=context)
    task.add_done_callback(collect)
    return task


class Tasks:
    """Background tasks that end together. One that is started after that ends at once."""

    def __init__(self) -> None:
        self._running: set[asyncio.Task[Any]] = set()
        self._cancelled = False

    def start(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = spawn(work)
        self._running.add(task)
        task.add_done_callback(self._running.discard)
        if self._cancelled:
            task.cancel()
        return task

    def cancel(self) -> None:
        self._cancelled = True
        for task in self._running:
            task.cancel()


def collect(future: asyncio.Future[Any]) -> None:
    if not future.cancelled():
        future.exception()


async def call(
    work: Coroutine[Any, Any, T],
    doing: str,
    deadline: float | None,
    *,
    topic_acl: str = "Describe",
    needs: asyncio.Future[Any] | None = None,
    held_until: Callable[[], float] = float,
    last_error: Callable[[], BaseException | None] = lambda: None,
) -> T:
    """The result of `work`, or one of the protocol's errors. It is given up if the background task `needs` ends.

    While a quota holds requests back, the deadline counts from `held_until`. `last_error` explains a missed deadline.
    """
    task = spawn(work)
    watched = [task] if needs is None else [task, needs]
    try:
        remaining = deadline
        while not (await asyncio.wait(watched, timeout=remaining, return_when=asyncio.FIRST_COMPLETED))[0]:
            remaining = held_until() + (deadline or 0) - time.monotonic()
            if remaining <= 0 or not held_until():
                break
    finally:
        unfinished = task.cancel()
    ended = needs if unfinished else task
    if ended is None or not ended.done():
        reason = f" The last error was {describe(last)}." if (last := last_error()) else ""
        raise Unavailable(f"Cannot {doing}: Kafka did not complete the request within {deadline:g} s.{reason}")
    if not ended.cancelled() and (error := ended.exception()):
        raise translate(error, doing, topic_acl)
    if unfinished or task.cancelled():
        raise Unavailable(f"Cannot {doing}: the client was closed.")
    return task.result()


async def end(*tasks: asyncio.Future[Any] | None) -> None:
    """Cancels the tasks until they are done, since some of aiokafka's take the first time as a request to flush."""
    running = {task for task in tasks if task is not None}
    for task in running:
        task.add_done_callback(collect)
    for _ in range(20):
        running = {task for task in running if task.cancel()}
        if not running:
            return
        await asyncio.wait(running, timeout=0.01)


class Backoff:
    """Pauses that double from `first` to `longest` seconds. Each is a little random, so that tasks fall out of step."""

    def __init__(self, longest: float = 1.0, first: float = 0.01) -> None:
        self._longest = longest
        self._next = first

    async def wait(self) -> None:
        pause = self._next * random.uniform(0.8, 1.2)
        self._next = min(2 * self._next, self._longest)
        await asyncio.sleep(pause)

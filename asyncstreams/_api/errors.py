"""Every exception that crosses the public boundary, sorted by whose fault it is."""

from datetime import timedelta
from functools import partial
from typing import Any


class AsyncStreamsError(Exception):
    """Something stopped the app. The message says what, and what to do about it."""


class UsageError(AsyncStreamsError, ValueError):
    """A topology, setting or call that cannot work as written."""


class BrokerError(AsyncStreamsError):
    """The broker cannot be reached, refuses a request, or lacks something that the app needs."""


class RecordError(AsyncStreamsError):
    """A record could not be handled. `__cause__` is what the step or codec raised."""

    def __init__(
        self, message: str, *, step: str, topic: str, partition: int, offset: int | None, key: bytes | None
    ) -> None:
        super().__init__(message)
        self.step = step
        self.topic = topic
        self.partition = partition
        self.offset = offset
        self.key = key

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle would pass only the message, and a host may send the error to another process."""
        where = {name: getattr(self, name) for name in ("step", "topic", "partition", "offset", "key")}
        return partial(type(self), **where), self.args, vars(self)


class NotLocal(AsyncStreamsError):
    """The key is held by another worker, or is still restoring. `owner` is that worker's `advertise` URL."""

    def __init__(self, message: str, owner: str | None = None) -> None:
        super().__init__(message)
        self.owner = owner


class Reject(Exception):
    """Raise in a handler to give the record up at once, with no retry."""


class RetryAfter(Exception):
    """Raise in a handler to be called again after `delay`, spending no attempt."""

    def __init__(self, delay: float | timedelta) -> None:
        self.delay = max(0.0, delay.total_seconds() if isinstance(delay, timedelta) else float(delay))
        super().__init__(self.delay)

"""The context of a handler with `run_in="process"`: it goes out with the key's values and comes back as a log."""

from collections.abc import Callable, Iterable
from copy import deepcopy
from datetime import datetime
from typing import Any, NamedTuple, NoReturn

from asyncstreams._api.context import Context, KeyValue
from asyncstreams._api.durations import Duration
from asyncstreams._api.errors import UsageError
from asyncstreams._api.record import GivenHeaders, header_pairs
from asyncstreams._api.store import Store
from asyncstreams._codecs import detached
from asyncstreams._formats import Unreadable


class RemoteContext(Context[Any]):
    def __init__(self, attempt: int, id: str, values: dict[str, Any]) -> None:
        self._attempt = attempt
        self._id = id
        self._values = values
        self._written: dict[str, bool] = {}  # By store: whether it was set, or else deleted.
        self._log: list[tuple[str, Any, dict[str, Any]]] = []
        self._unreadable: str | None = None  # A store whose value the handler asked for, and that does not decode.

    @property
    def attempt(self) -> int:
        return self._attempt

    @property
    def id(self) -> str:
        return self._id

    def emit(self, value: Any, headers: GivenHeaders | None = None) -> None:
        self._log.append(("emit", detached(value), {"headers": header_pairs(headers or ())}))

    def send(self, topic: str, value: Any, key: Any = ..., *, timestamp: Any = None, headers: Any = None) -> NoReturn:
        raise UsageError("ctx.send needs the event loop, which a step with run_in='process' lacks. Use ctx.emit.")

    def state(self, store: Any) -> Any:
        if store._name not in self._values:
            raise UsageError(f"The step uses {store!r}. Add it to process(..., stores=[...]).")
        return _RemoteValue(self, store._name)

    def schedule(
        self, name: str, *, after: Duration | None = None, at: datetime | int | None = None, clock: str = "event"
    ) -> None:
        self._log.append(("schedule", name, {"after": after, "at": at, "clock": clock}))

    def cancel(self, name: str) -> None:
        self._log.append(("cancel", name, {}))

    def checkpoint(self, name: str, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        raise UsageError("ctx.checkpoint needs an async handler with checkpoint=True, and no run_in.")

    def _replay(self, context: Context[Any], stores: Iterable[Store[Any]]) -> None:
        for store in stores:
            if store._name == self._unreadable:
                context.state(store).get()  # It fails again here, where it stops the app.
        for method, subject, keywords in self._log:
            getattr(context, method)(subject, **keywords)
        for store in stores:
            if store._name in self._written:
                held = context.state(store)
                held.set(self._values[store._name]) if self._written[store._name] else held.delete()


class _Unread(NamedTuple):
    """Stands for a value that could not be read, which fails only a handler that asks for it."""

    why: str
    damaged: bool


class _RemoteValue(KeyValue[Any]):
    def __init__(self, context: RemoteContext, name: str) -> None:
        self._context = context
        self._name = name

    def get(self, default: Any = None) -> Any:
        value = self._context._values[self._name]
        if isinstance(value, _Unread):
            if value.damaged:
                self._context._unreadable = self._name
            raise ValueError(value.why)
        return default if value is None else deepcopy(value)

    def set(self, value: Any) -> None:
        self._context._values[self._name] = deepcopy(value)
        self._context._written[self._name] = True

    def delete(self) -> None:
        self._context._values[self._name] = None
        self._context._written[self._name] = False


def snapshot(context: Context[Any], stores: Iterable[Store[Any]]) -> RemoteContext:
    return RemoteContext(context.attempt, context.id, {store._name: _read(context.state(store)) for store in stores})


def _read(held: KeyValue[Any]) -> Any:
    try:
        return held.get()
    except Exception as error:
        return _Unread(f"The state cannot be read. {type(error).__name__}: {error}", isinstance(error, Unreadable))


def run_remotely(function: Callable[..., Any], subject: object, context: RemoteContext) -> RemoteContext:
    try:
        function(subject, context)
    except Exception:
        if context._unreadable is None:
            raise
    return context

"""`Context`: what a `process` handler can do besides return."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Coroutine
from datetime import datetime
from inspect import isawaitable
from typing import Any, Generic, Literal, ParamSpec, overload

from typing_extensions import TypeVar

from asyncstreams._api.durations import Duration
from asyncstreams._api.record import GivenHeaders
from asyncstreams._api.store import MapStore, Store

Out = TypeVar("Out", default=Any)
K = TypeVar("K")
T = TypeVar("T")
D = TypeVar("D")
P = ParamSpec("P")


class KeyValue(ABC, Generic[T]):
    """One store's value for the current key."""

    __slots__ = ()

    @overload
    def get(self) -> T | None: ...
    @overload
    def get(self, default: T) -> T: ...
    @overload
    def get(self, default: D) -> T | D: ...
    @abstractmethod
    def get(self, default: Any = None) -> Any:
        """A fresh copy of the value. Changing it changes nothing until `set`."""

    @abstractmethod
    def set(self, value: T) -> None: ...

    @abstractmethod
    def delete(self) -> None: ...


class KeyMap(ABC, Generic[K, T]):
    """One map store's entries for the current key."""

    __slots__ = ()

    @overload
    def get(self, key: K) -> T | None: ...
    @overload
    def get(self, key: K, default: T) -> T: ...
    @overload
    def get(self, key: K, default: D) -> T | D: ...
    @abstractmethod
    def get(self, key: K, default: Any = None) -> Any:
        """A fresh copy of the entry's value. Changing it changes nothing until `set`."""

    @abstractmethod
    def set(self, key: K, value: T) -> None: ...

    @abstractmethod
    def delete(self, key: K) -> None: ...

    @abstractmethod
    def items(self) -> list[tuple[K, T]]:
        """A copy of every entry, in the order of the keys' encoded bytes."""

    @abstractmethod
    def __len__(self) -> int: ...


class Context(ABC, Generic[Out]):
    """What it emits, stores and schedules takes effect only if the attempt succeeds and the record finishes."""

    __slots__ = ()

    @property
    @abstractmethod
    def attempt(self) -> int:
        """Counts from 1."""

    @property
    @abstractmethod
    def id(self) -> str:
        """The idempotency key of this record or timer firing."""

    @abstractmethod
    def emit(self, value: Out, headers: GivenHeaders | None = None) -> None:
        """Passes a value on, with the input's key, event time and headers, and `headers` added."""

    @abstractmethod
    async def send(
        self,
        topic: str,
        value: Any,
        key: Any = ...,
        *,
        timestamp: datetime | int | None = None,
        headers: GivenHeaders | None = None,
    ) -> None:
        """Writes one record at once, with the input's key by default. It stays if the attempt fails afterwards."""

    @overload
    def state(self, store: Store[T]) -> KeyValue[T]: ...
    @overload
    def state(self, store: MapStore[K, T]) -> KeyMap[K, T]: ...
    @abstractmethod
    def state(self, store: Any) -> Any: ...

    @abstractmethod
    def schedule(
        self,
        name: str,
        *,
        after: Duration | None = None,
        at: datetime | int | None = None,
        clock: Literal["event", "wall"] = "event",
    ) -> None:
        """Sets this key's timer called `name`. `after` counts from the input's event time, or from the present."""

    @abstractmethod
    def cancel(self, name: str) -> None: ...

    @overload
    def checkpoint(
        self, name: str, fn: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> Coroutine[Any, Any, T]: ...
    @overload
    def checkpoint(
        self, name: str, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> Coroutine[Any, Any, T]: ...
    def checkpoint(self, name: str, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Coroutine[Any, Any, Any]:
        """Calls `fn`, and returns its result once Kafka has stored it. If the item comes by again, that is returned.

        The step needs `checkpoint=True`. In a subclass of your own, as for a unit test, this only calls `fn`.
        """
        return _call(fn, args, kwargs)


async def _call(fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    result = fn(*args, **kwargs)
    return await result if isawaitable(result) else result

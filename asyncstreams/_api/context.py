"""`Context`: what a `process` handler can do besides return."""

from abc import ABC, abstractmethod
from datetime import datetime
from typing import Any, Generic, Literal, overload

from typing_extensions import TypeVar

from asyncstreams._api.durations import Duration
from asyncstreams._api.record import GivenHeaders
from asyncstreams._api.store import Store

Out = TypeVar("Out", default=Any)
T = TypeVar("T")
D = TypeVar("D")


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

    @abstractmethod
    def state(self, store: Store[T]) -> KeyValue[T]: ...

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

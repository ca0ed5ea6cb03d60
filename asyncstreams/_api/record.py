"""The values that handlers and tests are given: records, timers, window results and dead letters."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Generic, TypeAlias

from msgspec import Struct
from typing_extensions import TypeVar

from asyncstreams._api.durations import utc

K = TypeVar("K", default=Any, covariant=True)
V = TypeVar("V", default=Any, covariant=True)

HeaderPairs: TypeAlias = tuple[tuple[str, bytes | None], ...]
GivenHeaders: TypeAlias = Mapping[str, bytes | str | None] | Iterable[tuple[str, bytes | str | None]]


def header_pairs(headers: GivenHeaders) -> HeaderPairs:
    pairs = []
    for name, value in headers.items() if isinstance(headers, Mapping) else headers:
        if not isinstance(name, str) or not isinstance(value, bytes | str | None):
            raise TypeError(f"A header is a str with bytes, str or None, not {name!r} with {type(value).__name__}")
        name.encode()  # A lone surrogate must fail here, as this record's error, and not in the producer.
        pairs.append((name, value.encode() if isinstance(value, str) else value))
    return tuple(pairs)


class Record(Generic[K, V]):
    """A value with its key, headers, time and origin. Make one yourself to call a handler in a unit test."""

    def __init__(
        self,
        key: K,
        value: V,
        headers: GivenHeaders = (),
        timestamp_ms: int = 0,
        topic: str = "",
        partition: int = 0,
        offset: int = 0,
        id: str = "",
        replayed: bool = False,
    ) -> None:
        self._value = value
        self._facts = (key, header_pairs(headers), timestamp_ms, topic, partition, offset, id, replayed)

    @property
    def key(self) -> K:
        return self._facts[0]

    @property
    def value(self) -> V:
        return self._value

    @property
    def headers(self) -> HeaderPairs:
        return self._facts[1]

    @property
    def timestamp_ms(self) -> int:
        return self._facts[2]

    @property
    def timestamp(self) -> datetime:
        return utc(self.timestamp_ms)

    @property
    def topic(self) -> str:
        return self._facts[3]

    @property
    def partition(self) -> int:
        return self._facts[4]

    @property
    def offset(self) -> int:
        return self._facts[5]

    @property
    def id(self) -> str:
        """An idempotency key that is the same after a retry, a crash, a repartition and a replay."""
        return self._facts[6]

    @property
    def replayed(self) -> bool:
        """Whether it comes of a dead letter that was replayed, and so may be older than records that came before it."""
        return self._facts[7]

    def header(self, name: str) -> bytes | None:
        """The value of the last header with this name, or None."""
        return next((value for found, value in reversed(self.headers) if found == name), None)

    def _with_value(self, value: Any) -> Record[K, Any]:
        return Record(self.key, value, *self._rest()[1:])

    def _rest(self) -> tuple[Any, ...]:
        origin = (self.topic, self.partition, self.offset)
        return self.value, self.headers, self.timestamp_ms, *origin, self.id, self.replayed

    def _identity(self) -> tuple[Any, ...]:
        """A replayed record is the same record."""
        return self.key, *self._rest()[:-1]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Record) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self.id)

    def __reduce__(self) -> tuple[Any, ...]:
        return Record, (self.key, *self._rest())

    def __repr__(self) -> str:
        return f"Record({self._shown_key()}, {self.value!r}, from {self.topic}[{self.partition}] at {self.offset})"

    def _shown_key(self) -> str:
        return repr(self.key)


class WithBadKey(Record[Any, Any]):
    """A copy, as for a pool process. It holds a complaint for a key, and fails only a handler that reads it."""

    @property
    def key(self) -> Any:
        raise ValueError(super().key)

    def __reduce__(self) -> tuple[Any, ...]:
        return WithBadKey, (super().key, *self._rest())

    def _shown_key(self) -> str:
        return "?"


@dataclass(frozen=True, slots=True)
class Timer(Generic[K]):
    key: K
    name: str
    due: datetime


class Windowed(Struct, Generic[V], frozen=True):
    start: datetime
    end: datetime
    value: V


@dataclass(frozen=True, slots=True)
class DeadLetter:
    """A record that was given up. `record` is the input of its stage, as bytes, at its original position."""

    record: Record[bytes | None, bytes | None]
    step: str
    error: str
    attempts: int
    id: str

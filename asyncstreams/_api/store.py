"""`Store` and `MapStore`: the declarations of per-key state."""

import re
from collections.abc import Callable
from inspect import iscoroutinefunction
from typing import Any, Generic

from typing_extensions import TypeForm, TypeVar

from asyncstreams._api.durations import Duration, seconds
from asyncstreams._api.errors import UsageError

K = TypeVar("K", default=Any)
T = TypeVar("T", default=Any)


def stored_name(name: object, what: str) -> str:
    """Checks a name that becomes part of a topic's."""
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z0-9_-]{1,100}", name):
        raise UsageError(f"{what} must be 1 to 100 letters, digits, '_' or '-', with no dots, not {name!r}")
    return name


def upgrade_of(name: object, upgrade: Any) -> Callable[[bytes], Any] | None:
    if upgrade is not None and (not callable(upgrade) or iscoroutinefunction(upgrade)):
        raise UsageError(f"upgrade= of {name} must be a plain function, which takes the old bytes and returns a value.")
    checked: Callable[[bytes], Any] | None = upgrade
    return checked


class Store(Generic[T]):
    """One value of `type` for each key. With `ttl`, a value expires that long in event time after it was set.

    `upgrade` gives the value of stored bytes that do not decode as `type`.
    """

    def __init__(
        self, name: str, type: TypeForm[T], ttl: Duration | None = None, *, upgrade: Callable[[bytes], T] | None = None
    ) -> None:
        self._name = stored_name(name, "A store's name")
        self._type: Any = type
        self._ttl = None if ttl is None else seconds(ttl, f"The ttl of store {name}")
        self._upgrade = upgrade_of(name, upgrade)

    def __repr__(self) -> str:
        return f"Store({self._name!r})"


class MapStore(Generic[K, T]):
    """A map from `key` to `value` for each record key. `ttl` and `upgrade` are as in a `Store`, for each entry."""

    def __init__(
        self,
        name: str,
        key: TypeForm[K],
        value: TypeForm[T],
        ttl: Duration | None = None,
        *,
        upgrade: Callable[[bytes], T] | None = None,
    ) -> None:
        self._name = stored_name(name, "A store's name")
        self._key: Any = key
        self._type: Any = value
        self._ttl = None if ttl is None else seconds(ttl, f"The ttl of store {name}")
        self._upgrade = upgrade_of(name, upgrade)

    def __repr__(self) -> str:
        return f"MapStore({self._name!r})"

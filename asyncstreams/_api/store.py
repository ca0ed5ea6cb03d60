"""`Store`: the declaration of per-key state."""

import re
from typing import Any, Generic

from typing_extensions import TypeForm, TypeVar

from asyncstreams._api.durations import Duration, seconds
from asyncstreams._api.errors import UsageError

T = TypeVar("T", default=Any)


def stored_name(name: object, what: str) -> str:
    """Checks a name that becomes part of a topic's."""
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z0-9_-]{1,100}", name):
        raise UsageError(f"{what} must be 1 to 100 letters, digits, '_' or '-', with no dots, not {name!r}")
    return name


class Store(Generic[T]):
    """One value of `type` for each key. With `ttl`, a value expires that long in event time after it was set."""

    def __init__(self, name: str, type: TypeForm[T], ttl: Duration | None = None) -> None:
        self._name = stored_name(name, "A store's name")
        self._type: Any = type
        self._ttl = None if ttl is None else seconds(ttl, f"The ttl of store {name}")

    def __repr__(self) -> str:
        return f"Store({self._name!r})"

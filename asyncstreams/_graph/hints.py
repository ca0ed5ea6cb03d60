"""Reads from a function's annotations the type of what it passes on."""

import collections.abc as abc
import inspect
import sys
from functools import partial
from types import SimpleNamespace, UnionType
from typing import Any, TypeVar, Union, get_args, get_origin, get_type_hints

from typing_extensions import Format, get_annotations

from asyncstreams._api.context import Context
from asyncstreams._plan import UNKNOWN

_AWAITED = {abc.Awaitable: 0, abc.Coroutine: 2}
# From 3.14 annotations are evaluated when they are read, and one that names something missing would fail them all.
_LENIENT: dict[str, Any] = {"annotation_format": Format.FORWARDREF} if sys.version_info >= (3, 14) else {}


def name_of(function: Any, otherwise: str) -> str:
    while isinstance(function, partial):
        function = function.func
    name = getattr(function, "__name__", type(function).__name__)
    return otherwise if name == "<lambda>" else name


def signature(function: Any) -> inspect.Signature:
    return inspect.signature(function, **_LENIENT)


def returned(function: Any) -> Any:
    if isinstance(function, type):
        return function
    if isinstance(get_origin(function), type):  # Such as list[int], used as a factory.
        return function
    hint = _hint(function, "return")
    if (origin := get_origin(hint)) in _AWAITED:
        hint = get_args(hint)[_AWAITED[origin]]
    return hint


def element(hint: Any) -> Any:
    """The type of the values in a list, tuple or generator, which may be optional or hold exceptions."""
    for option in _options(hint):
        origin, arguments = get_origin(option), get_args(option)
        if isinstance(origin, type) and issubclass(origin, abc.Iterable | abc.AsyncIterable) and arguments:
            kinds = [
                kind
                for kind in _options(arguments[0])
                if not (isinstance(kind, type) and issubclass(kind, BaseException))
            ]
            return union(kinds) if kinds else UNKNOWN
    return UNKNOWN


def union(kinds: list[Any]) -> Any:
    return kinds[0] if all(kind == kinds[0] for kind in kinds) else Union[tuple(kinds)]  # noqa: UP007


def emitted(function: Any) -> Any:
    """`Out`, where the function's second parameter is a `Context[Out]`."""
    try:
        names = list(signature(function).parameters)
    except (TypeError, ValueError):
        return UNKNOWN
    hint = _hint(function, names[1]) if len(names) > 1 else UNKNOWN
    return get_args(hint)[0] if get_origin(hint) is Context else UNKNOWN


def _options(hint: Any) -> tuple[Any, ...]:
    return get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)


def _hint(function: Any, name: str) -> Any:
    """One annotation, resolved alone so that another that cannot be does not hide it."""
    while isinstance(function, partial):
        function = function.func
    if not inspect.isroutine(function):
        function = type(function).__call__
    function = inspect.unwrap(function)
    try:
        written = get_annotations(function, format=Format.FORWARDREF)[name]
        holder = SimpleNamespace(__annotations__={name: written})
        nearby = inspect.getclosurevars(function).nonlocals if isinstance(written, str) else {}
        hint = get_type_hints(holder, getattr(function, "__globals__", {}), dict(nearby), include_extras=True)[name]
    except Exception:
        return UNKNOWN
    return UNKNOWN if isinstance(hint, TypeVar) else hint

"""Users' functions, which may be plain, async or generators, brought into the one shape that a step calls."""

import inspect
from collections.abc import AsyncIterable, Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from asyncstreams._codecs import detached


def is_async(function: Any) -> bool:
    """Whether it is declared so. A plain function may still return an awaitable."""
    candidates = (function, getattr(type(function), "__call__", None))  # noqa: B004
    return any(inspect.iscoroutinefunction(each) or inspect.isasyncgenfunction(each) for each in candidates)


def collect(function: Callable[[Any], Any], value: Any) -> Any:
    results = function(value)
    if isinstance(results, AsyncIterable) or inspect.isawaitable(results):
        return collect_async(lambda _: results, None)
    return _listed(results)


async def collect_async(function: Callable[[Any], Any], value: Any) -> list[Any]:
    results = function(value)
    if inspect.isawaitable(results):
        results = await results
    return [detached(each) async for each in results] if isinstance(results, AsyncIterable) else _listed(results)


def _listed(results: Any) -> list[Any]:
    if isinstance(results, str | bytes | Mapping) or not isinstance(results, Iterable):
        raise TypeError(f"A flat_map function must yield values or return a list, not {type(results).__name__}.")
    return [detached(each) for each in results]


def first_match(predicates: Sequence[Callable[[Any], Any]], start: int, value: Any) -> Any:
    for number in range(start, len(predicates)):
        verdict = predicates[number](value)
        if verdict is not False and inspect.isawaitable(verdict):
            return _await_match(predicates, number, verdict, value)
        if verdict:
            return number
    return len(predicates)


async def _await_match(predicates: Sequence[Callable[[Any], Any]], number: int, verdict: Any, value: Any) -> Any:
    found = number if await verdict else first_match(predicates, number + 1, value)
    return found if isinstance(found, int) else await found


def exhaust(function: Callable[[list[Any]], Any], values: list[Any]) -> Any:
    """Runs a generator inside the call, where its thread or process and its timeout apply."""
    results = function(values)
    return [detached(each) for each in results] if isinstance(results, Iterator) else results

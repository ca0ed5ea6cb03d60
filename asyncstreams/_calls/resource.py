"""`@resource`: something that a worker opens once and every handler shares."""

import inspect
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from typing import Any, Generic, TypeVar, cast

from asyncstreams._api.errors import AsyncStreamsError, UsageError
from asyncstreams._calls.scope import SCOPE

T = TypeVar("T")


class Resource(Generic[T]):
    """Made by `@resource`. List it in `Topology(resources=...)`, and call `get()` in a handler."""

    def __init__(self, opener: Callable[[], AsyncIterator[T] | Iterator[T]]) -> None:
        self._opener = opener
        self._name: str = opener.__name__
        self._open: list[dict[Any, Any]] = []  # The resources of each worker that has this one open.

    def get(self) -> T:
        scope = SCOPE.get()
        opened = scope.shared.resources if scope else self._open[-1] if self._open else {}
        try:
            return cast(T, opened[self])
        except KeyError:
            raise UsageError(
                f"The resource {self._name} is not open. Add it to Topology(..., resources=[{self._name}]), after "
                "any that it uses, and call get() while the app runs, outside steps with run_in='process'."
            ) from None

    def __repr__(self) -> str:
        return f"<resource {self._name}>"


def resource(opener: Callable[[], AsyncIterator[T] | Iterator[T]]) -> Resource[T]:
    """Declares a resource from a generator that opens it, yields it once and closes it."""
    if not (inspect.isasyncgenfunction(opener) or inspect.isgeneratorfunction(opener)):
        raise UsageError(f"@resource needs a function that yields the resource once, and {opener!r} has no yield.")
    return Resource(opener)


async def open_resources(
    stack: AsyncExitStack, listed: Iterable[Resource[Any]], fakes: Mapping[Any, Any], opened: dict[Any, Any]
) -> None:
    """Opens `listed` in order into `opened`. `stack` closes them in reverse."""
    for each in listed:
        opener: Any = each._opener
        try:
            if each in fakes:
                opened[each] = fakes[each]
            elif inspect.isasyncgenfunction(opener):
                opened[each] = await stack.enter_async_context(asynccontextmanager(opener)())
            else:
                opened[each] = stack.enter_context(contextmanager(opener)())
        except Exception as error:
            raise AsyncStreamsError(f"The resource {each._name} failed to open: {error!r}") from error
        each._open.append(opened)
        stack.callback(_forget, each, opened)


def _forget(closed: Resource[Any], opened: dict[Any, Any]) -> None:
    closed._open[:] = [other for other in closed._open if other is not opened]

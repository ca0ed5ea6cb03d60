"""A queue in which tenants take turns, each with its own entries in order. With no tenants it is a plain queue."""

from collections import deque
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class Line(Generic[T]):
    """A queue with two ranks. Work that has begun goes ahead, so that few records are half done at any time."""

    def __init__(self) -> None:
        self.count = 0
        self._ahead: deque[T] = deque()
        self._rest: deque[T] = deque()

    def append(self, entry: T, ahead: bool) -> None:
        (self._ahead if ahead else self._rest).append(entry)
        self.count += 1

    def appendleft(self, entry: T) -> None:
        self._ahead.appendleft(entry)
        self.count += 1

    def first(self) -> T:
        return (self._ahead or self._rest)[0]

    def popleft(self) -> T:
        self.count -= 1
        return (self._ahead or self._rest).popleft()

    def keep(self, wanted: Callable[[T], bool]) -> None:
        self._ahead = deque(filter(wanted, self._ahead))
        self._rest = deque(filter(wanted, self._rest))
        self.count = len(self._ahead) + len(self._rest)


class Turns(Generic[T]):
    """The entries that have no tenant take their turns together, under None."""

    def __init__(self) -> None:
        self.count = 0
        self._lines: dict[str | None, Line[T]] = {}  # None of them is empty.
        self._order: deque[str | None] = deque()

    def append(self, tenant: str | None, entry: T, ahead: bool = False) -> None:
        if tenant not in self._lines:
            self._lines[tenant] = Line()
            self._order.append(tenant)
        self._lines[tenant].append(entry, ahead)
        self.count += 1

    def appendleft(self, tenant: str | None, entry: T) -> None:
        """Takes back an entry whose turn came too early."""
        if tenant not in self._lines:
            self._lines[tenant] = Line()
            self._order.appendleft(tenant)
        self._lines[tenant].appendleft(entry)
        self.count += 1

    def first(self) -> T:
        return self._lines[self._order[0]].first()

    def popleft(self) -> T:
        tenant = self._order.popleft()
        line = self._lines[tenant]
        self.count -= 1
        if line.count > 1:
            self._order.append(tenant)
        else:
            del self._lines[tenant]
        return line.popleft()

    def keep(self, wanted: Callable[[T], bool]) -> None:
        for line in self._lines.values():
            line.keep(wanted)
        self._lines = {tenant: line for tenant, line in self._lines.items() if line.count}
        self._order = deque([tenant for tenant in self._order if tenant in self._lines])
        self.count = sum([line.count for line in self._lines.values()])

"""Keeps the large maps that are in use in memory.

A key's rows are loaded together. If a map that outgrows its task's share of the cache were evicted like any key, it
would be read again after each commit, and a write would cost more the larger the map. So such keys are *resident*:
they count against an allowance of the whole worker, and neither against the cache nor the buffer.
"""

from asyncstreams._state.keyed import KeyState

LARGE = 128 << 10  # A smaller key is left to the cache.
LEAST_ALLOWANCE = 256 << 20
MOST_FOR_A_KEY = 900 << 20  # SQLite hands over a key's rows as one value, which must be under a gigabyte.


class Home:
    """The cache of one task."""

    def __init__(self) -> None:
        self.residents: set[KeyState] = set()

    def is_unneeded(self, state: KeyState) -> bool:
        """Whether no record holds the key, and the disk has all of its writes."""
        raise NotImplementedError

    def forget_key(self, key: bytes) -> None:
        raise NotImplementedError


class LargeKeys:
    def __init__(self, cache_bytes: int) -> None:
        self.allowance = max(cache_bytes, LEAST_ALLOWANCE)
        self.most = min(self.allowance, MOST_FOR_A_KEY)  # For one key.
        self._size = 0
        self._homes: dict[KeyState, Home] = {}  # The least recently used comes first.
        self._ousted: dict[KeyState, Home] = {}

    def use(self, home: Home, state: KeyState) -> None:
        """Makes a large key resident, if need be in place of others that can be evicted."""
        if state.resident:
            self._release(state)
        if state.size < LARGE:
            return
        size = min(state.size, self.allowance)
        if self._size + size > self.allowance:
            self._make_room(size)
        if self._size + size <= self.allowance:
            state.resident = size
            self._size += size
            self._homes[state] = home
            home.residents.add(state)

    def trim(self) -> None:
        """Evicts those that have lost their place, since their own task may be idle."""
        for state, home in self._ousted.items():
            home.forget_key(state.key)
        self._ousted.clear()

    def leave(self, home: Home) -> None:
        """Its task has closed."""
        for state in list(home.residents):
            self._release(state)

    def _make_room(self, size: int) -> None:
        for state, home in list(self._homes.items()):
            if self._size + size <= self.allowance:
                return
            if home.is_unneeded(state):
                self._release(state)
                self._ousted[state] = home

    def _release(self, state: KeyState) -> None:
        self._homes.pop(state).residents.remove(state)
        self._size -= state.resident
        state.resident = 0

"""The shapes of windows. `docs/windows.md` gives each boundary rule."""

from asyncstreams._api.durations import Duration, milliseconds
from asyncstreams._api.errors import UsageError


class Hopping:
    """Windows of `size` that start every `step`, counted from the epoch. The end is not included."""

    def __init__(self, size: Duration, step: Duration, grace: Duration = 0) -> None:
        self._size = milliseconds(size, "A window's size")
        self._step = milliseconds(step, "A window's step")
        self._grace = milliseconds(grace, "A window's grace", zero=True)
        if self._step > self._size:
            raise UsageError("A window's step cannot be longer than its size, or records would fall between windows.")
        if self._size > 10_000 * self._step:
            raise UsageError("Each record would be in more than 10,000 windows. Make the step longer.")
        self._shape = f"hopping size={self._size} step={self._step} grace={self._grace}"


class Tumbling(Hopping):
    """Windows of `size`, end to end."""

    def __init__(self, size: Duration, grace: Duration = 0) -> None:
        super().__init__(size, size, grace)


class Sliding:
    """A window of `size` wherever a record enters or leaves it. Both ends are included."""

    def __init__(self, size: Duration, grace: Duration = 0) -> None:
        self._size = milliseconds(size, "A window's size")
        self._grace = milliseconds(grace, "A window's grace", zero=True)
        self._shape = f"sliding size={self._size} grace={self._grace}"


class Session:
    """A window for each run of records at most `gap` apart, from its first record to its last."""

    def __init__(self, gap: Duration, grace: Duration = 0) -> None:
        self._gap = milliseconds(gap, "A session's gap")
        self._grace = milliseconds(grace, "A window's grace", zero=True)
        self._shape = f"session gap={self._gap} grace={self._grace}"

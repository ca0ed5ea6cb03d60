"""A control as `list()` and the status show it."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, slots=True, kw_only=True)
class Control:
    """A pause, one overridden option of a step, or a skip. A pause that selects nothing is of the whole app."""

    kind: Literal["pause", "set", "skip"]
    summary: str  # One printable sentence.
    since: float  # Epoch seconds.
    reason: str = ""
    undo: str = ""  # The command that lifts it.
    key: str | None = None  # Printable, and of bounded length.
    tenant: str | None = None
    step: str | None = None
    topic: str | None = None
    concurrency: int | None = None
    rate: str | None = None  # Such as "100/1s".
    timeout: float | None = None
    partition: int | None = None  # With `topic` and `offset`, the record that a skip has taken.
    offset: int | None = None

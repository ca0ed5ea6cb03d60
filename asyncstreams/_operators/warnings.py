"""Warnings that would otherwise come with every record."""

import logging
import math
from collections.abc import Callable, Hashable

log = logging.getLogger("asyncstreams")


class Warnings:
    def __init__(self, now: Callable[[], float]) -> None:
        self._now = now
        self._logged: dict[Hashable, float] = {}

    def rarely(self, about: Hashable, message: str, *arguments: object) -> None:
        """Logs at most one warning about the same thing in ten seconds."""
        if (now := self._now()) >= self._logged.get(about, -math.inf) + 10:
            self._logged[about] = now
            log.warning(message, *arguments)

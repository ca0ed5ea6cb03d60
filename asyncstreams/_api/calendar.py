"""Windows of local days, weeks and months."""

from bisect import bisect_left
from datetime import date, datetime, time, timedelta
from difflib import get_close_matches
from typing import Literal
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError, available_timezones

from asyncstreams._api.durations import Duration, epoch_ms, milliseconds, utc
from asyncstreams._api.errors import UsageError


class Calendar:
    """A window for each day, week or month in an IANA `zone`, from the local time `start`. Weeks begin on Monday."""

    def __init__(
        self, unit: Literal["day", "week", "month"], *, zone: str, start: time | None = None, grace: Duration = 0
    ) -> None:
        if unit not in ("day", "week", "month"):
            raise UsageError(f"A Calendar's unit is 'day', 'week' or 'month', not {unit!r}. For hours, use Tumbling.")
        if start is not None and (not isinstance(start, time) or start.tzinfo is not None):
            raise UsageError(f"A Calendar's start is a datetime.time with no tzinfo, such as time(6), not {start!r}.")
        self._unit = unit
        self._zone = _find_zone(zone)
        self._start = time() if start is None else start.replace(fold=0)
        self._grace = milliseconds(grace, "A window's grace", zero=True)
        self._shape = f"calendar {unit} zone={zone} start={self._start} grace={self._grace}"

    def _bounds(self, timestamp: int) -> tuple[int, int]:
        """The start and end of the window that holds the timestamp."""
        day = self._first_day(utc(timestamp).astimezone(self._zone).date())
        while (start := self._beginning(day)) > timestamp:
            day = self._first_day(day - timedelta(days=1))
        day = self._following(day)
        while (end := self._beginning(day)) <= timestamp:  # The clock was put back into the window before.
            start = end
            day = self._following(day)
        return start, end

    def _first_day(self, day: date) -> date:
        if self._unit == "month":
            return day.replace(day=1)
        return day - timedelta(days=day.weekday()) if self._unit == "week" else day

    def _following(self, first_day: date) -> date:
        longest = {"day": 1, "week": 7, "month": 31}[self._unit]
        return self._first_day(first_day + timedelta(days=longest))

    def _beginning(self, day: date) -> int:
        """The first moment at which the local clock shows `start` of that day, or jumps past it."""
        local = datetime.combine(day, self._start)
        by_old_offset = epoch_ms(local.replace(tzinfo=self._zone))
        by_new_offset = epoch_ms(local.replace(tzinfo=self._zone, fold=1))
        if by_old_offset <= by_new_offset:
            return by_old_offset
        return by_new_offset + bisect_left(range(by_new_offset, by_old_offset), local, key=self._shown_at)

    def _shown_at(self, timestamp: int) -> datetime:
        return utc(timestamp).astimezone(self._zone).replace(tzinfo=None)


def _find_zone(name: object) -> ZoneInfo:
    if not isinstance(name, str) or name == "localtime":  # That one differs from worker to worker.
        raise UsageError(f"A Calendar's zone is an IANA name as text, such as 'Europe/Berlin', not {name!r}.")
    try:
        return ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        near = get_close_matches(name.title(), available_timezones(), 1)
        hint = f"Did you mean {near[0]!r}?" if near else "Give an IANA name, such as 'Europe/Berlin' or 'UTC'."
        raise UsageError(f"There is no time zone {name!r}. {hint}") from None

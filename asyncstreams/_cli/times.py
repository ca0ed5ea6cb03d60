"""Times on the command line. Every flag that takes one reads it here, and what could mean two things is refused."""

import re
from datetime import UTC, datetime

from asyncstreams._api.durations import MAX_TIME, SECONDS_END, epoch_ms, utc
from asyncstreams._api.errors import UsageError
from asyncstreams._environment import wall

FORMS = "an age such as 90s, 15m, 2h or 7d, an ISO 8601 time, now, start or end"
START, END = 0, MAX_TIME

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400}
_EXAMPLE = "2030-01-31T09:00Z"
_DOUBTS = {
    r"\d{1,2}[/.-]\d{1,2}[/.-]\d{2,4}\b.*": "Its day and month could be in either order.",
    r"\d{1,2}:\d\d.*": "It has no date.",
    r"\d+M": "M could be minutes or months. Minutes are m.",
    r"\d{4}-.*\d ?(?![AP]M)[A-Z]{2,5}": "A zone's abbreviation can stand for several zones. Give its offset: -05:00.",
}


def moment(text: str, flag: str) -> int:
    """Epoch milliseconds, from `START` to `END`. A time without a zone is local."""
    text = text.strip()
    if text in ("start", "end", "now"):
        return {"start": START, "end": END, "now": wall()}[text]
    if ago := re.fullmatch(r"(\d{1,9}(?:\.\d+)?)([smhd])", text):
        return max(START, wall() - round(float(ago[1]) * _SECONDS[ago[2]] * 1000))
    try:
        if text.isdecimal() and len(text) != len("20300131"):  # Python would find a date in some such numbers.
            raise ValueError(text)
        parsed = datetime.fromisoformat(re.sub(r" ?(UTC|z)$", "Z", text))
        return max(START, epoch_ms(parsed if parsed.tzinfo else _local(parsed, flag)))
    except UsageError:
        raise
    except (ValueError, OverflowError):
        problem = f"{flag} takes an age such as 2h, or a time such as {_EXAMPLE}, not {text!r}."
        raise UsageError(f"{problem} {_doubt(text)}".rstrip()) from None


def stretch(first: str | None, last: str | None) -> tuple[int, int]:
    """Takes the values of `--from` and `--to`."""
    since = START if first is None else moment(first, "--from")
    until = END if last is None else moment(last, "--to")
    if last is not None and since >= until:
        raise UsageError(f"--from is {show_time(since)}, which is not before --to, {show_time(until)}.")
    return since, until


def show_time(time: int) -> str:
    """In a form that `moment` reads."""
    if time in (START, END):
        return "start" if time == START else "end"
    return iso(time) or str(time)


def iso(timestamp: int) -> str | None:
    """None for a record that has no timestamp, or one that no calendar holds."""
    try:
        return None if timestamp < 0 else utc(timestamp).isoformat(timespec="milliseconds").replace("+00:00", "Z")
    except OverflowError:
        return None


def _local(naive: datetime, flag: str) -> datetime:
    first, second = (datetime.fromtimestamp(naive.replace(fold=fold).timestamp(), UTC) for fold in (0, 1))
    if first != second:
        problem = "comes twice" if first < second else "does not exist"
        choices = " or ".join(each.astimezone().isoformat() for each in sorted((first, second)))
        raise UsageError(f"{flag} is {naive}, which {problem} in local time, since the clocks change. Write {choices}.")
    return first


def _doubt(text: str) -> str:
    if re.fullmatch(r"\d{9,13}", text):
        unit, scale = ("seconds", 1000) if int(text) < SECONDS_END else ("milliseconds", 1)
        return f"A bare number has no unit. As epoch {unit} it is {iso(int(text) * scale)}."
    if text.isdecimal():
        return "A bare number has no unit."
    return next((doubt for pattern, doubt in _DOUBTS.items() if re.fullmatch(pattern, text)), "")

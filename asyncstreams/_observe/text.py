"""Keys, errors and numbers as text that is safe to show.

An exception's message is the one way in which a value or a secret could reach the status, so it is shown only beside
the record that it is about, and without anything that is quoted, is part of a URL, or also occurs in that record.
"""

import codecs
import re
from collections.abc import Iterable, Sequence

from asyncstreams._calls.call import Call
from asyncstreams._calls.retries import kind_of
from asyncstreams._config.settings import FIELDS, Settings
from asyncstreams._core.job import Job
from asyncstreams._operators.batches import MapBatch

LONGEST_KEY = 100
_LONGEST_ERROR = 200
_HIDDEN = "***"
_WORD = re.compile(r"[^\W_]+")
_WORD_OR_NUMBER = re.compile(r"[^\W_]+(?:(?<=\d)[.,]\d[^\W_]*)*")
_QUOTED = re.compile(r"""(?<!\w)b?'.*'|".*"|[{\[].*[}\]]|(?:(?<!\w)b?'|["{\[]).*""")
_URL = re.compile(r"(\w{1,20}://)(?:\S*@)?([^\s/?#]*)\S*")
_CREDENTIAL = re.compile(r"(?i)(bearer|basic|(?:password|passwd|secret|token|key)\s*[=:])\s*\S+")
_ERRNO = re.compile(r"^\[Errno -?\d+\] ")


def printable(text: str) -> str:
    """Spells out control characters, so that the text cannot move a terminal's cursor or forge a log line."""
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in text)


def key_text(key: bytes | None) -> str | None:
    if key is None:
        return None
    is_whole = len(key) <= LONGEST_KEY
    decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")  # It holds back a character that was cut.
    shown = printable(decoder.decode(key[:LONGEST_KEY], final=is_whole))
    return shown if is_whole else shown + "..."


def tenant_text(name: str) -> str:
    return key_text(name.encode()) or ""


def secrets_of(settings: Settings) -> list[str]:
    values = (getattr(settings, name) for name, setting in FIELDS.items() if setting.metadata["secret"])
    return [value for value in values if isinstance(value, str)]


def error_text(error: BaseException, job: Job, secrets: Iterable[str]) -> str:
    """The error that `job` met at the step where it stands. A codec's is about the value, and a batch's about any."""
    name = kind_of(error)
    if not isinstance(job.operator, Call) or isinstance(job.operator, MapBatch):
        return name
    try:
        message, value = str(error), repr(job.item.value)
    except Exception:
        return name
    raw = job.record.value if job.record else None
    message = _scrubbed(message, f"{value} {(raw or b'').decode(errors='replace')}", secrets)
    return f"{name}: {message}" if message else name


def _scrubbed(message: str, value: str, secrets: Iterable[str]) -> str:
    for secret in secrets:
        message = message.replace(secret, _HIDDEN)
    message = _ERRNO.sub("", message.strip().partition("\n")[0][: 5 * _LONGEST_ERROR])
    message = _CREDENTIAL.sub(rf"\1 {_HIDDEN}", _URL.sub(r"\1\2", _QUOTED.sub(_HIDDEN, message)))
    words = set(_WORD.findall(value.casefold()))

    def hide(found: re.Match[str]) -> str:
        return found[0] if words.isdisjoint(_WORD.findall(found[0].casefold())) else _HIDDEN

    message = printable(_WORD_OR_NUMBER.sub(hide, message))
    return message if len(message) <= _LONGEST_ERROR else message[:_LONGEST_ERROR] + "..."


def duration(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{seconds * 1000:.{int(seconds < 0.00995)}f} ms"
    if seconds < 120:
        return f"{seconds:.{int(seconds < 9.95)}f} s"
    for size, unit, most in ((60, "min", 120), (3600, "h", 48)):
        if seconds < size * most:
            return f"{seconds / size:.0f} {unit}"
    return f"{seconds / 86400:.0f} days"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def columns(rows: Sequence[Sequence[str]], alignments: str) -> list[str]:
    """The lines of a table. Each column is aligned by "<" or ">"."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(row, alignments, widths, strict=True)).rstrip()
        for row in rows
    ]

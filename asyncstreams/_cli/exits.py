"""What the command says about an error, and with which exit status."""

import logging
import os
import sys
import traceback
from contextlib import suppress
from types import TracebackType

from asyncstreams._api.errors import AsyncStreamsError, RecordError, UsageError
from asyncstreams._cli.logs import console

CLEAN, FAILED, MISUSED = 0, 1, 2

_PLUMBING = ("asyncstreams", "asyncio", "uvloop", "importlib", "contextlib", "concurrent", "anyio")
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
log = logging.getLogger("asyncstreams.cli")


class AppCodeError(UsageError):
    """The user's module raised `__cause__` before there was a topology."""


def explain(error: BaseException) -> int:
    """Says on standard error what went wrong, and returns the exit status."""
    cause = error.__cause__
    if isinstance(error, AppCodeError) and isinstance(cause, UsageError):
        frames = [frame for frame in traceback.extract_tb(cause.__traceback__) if _is_users(frame.filename)]
        _say("".join(f"{frame.filename}, line {frame.lineno}: " for frame in frames[-1:]) + str(cause))
    elif isinstance(error, AppCodeError | RecordError) and cause:
        cause.__traceback__ = _users_part(cause.__traceback__)
        # What a codec raised has no frame of the user's, and the message says all that there is to say.
        tells_more = cause.__traceback__ or cause.__cause__ or hasattr(cause, "__notes__")
        _say(str(error), cause if tells_more or isinstance(error, AppCodeError) else None)
    elif isinstance(error, AsyncStreamsError):
        _say(str(error))
    else:
        frames_shown = _users_part(error.__traceback__) or error.__traceback__
        _say(f"Stopped by an unhandled {type(error).__name__}.", error.with_traceback(frames_shown))
    return MISUSED if isinstance(error, UsageError) else FAILED


def _say(message: str, cause: BaseException | None = None) -> None:
    if console.is_json:
        log.critical("%s", message, exc_info=cause)
        return
    console.show("")
    with suppress(OSError):
        sys.stderr.write(f"{''.join(traceback.format_exception(cause) if cause else ())}error: {message}\n")


def _is_users(filename: str) -> bool:
    return not filename.startswith(("<", _PACKAGE))


def _users_part(frames: TracebackType | None) -> TracebackType | None:
    while frames and frames.tb_frame.f_globals.get("__name__", "").partition(".")[0] in _PLUMBING:
        frames = frames.tb_next
    return frames

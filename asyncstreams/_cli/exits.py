"""How the command ends: what it says about an error, with which status, and without waiting for stuck threads."""

import atexit
import logging
import os
import sys
import traceback
from contextlib import suppress
from types import TracebackType
from typing import NoReturn

from asyncstreams._errors import AsyncStreamsError, RecordError, UsageError

CLEAN, FAILED, MISUSED = 0, 1, 2

_PLUMBING = ("asyncstreams", "asyncio", "uvloop", "importlib", "contextlib", "concurrent", "anyio")
log = logging.getLogger("asyncstreams.cli")


class AppCodeError(UsageError):
    """The user's module raised `__cause__` before there was a topology."""


def explain(error: BaseException) -> int:
    """Says on standard error what went wrong, and returns the exit status."""
    message, shown = str(error), None
    if isinstance(error, AppCodeError) and isinstance(cause := error.__cause__, UsageError):
        frames = traceback.extract_tb(_users_part(cause.__traceback__))
        own = [frame for frame in frames if not frame.filename.startswith(os.path.dirname(os.path.dirname(__file__)))]
        message = "".join(f"{frame.filename}, line {frame.lineno}: " for frame in own[-1:]) + str(cause)
    elif isinstance(error, AppCodeError | RecordError):
        shown = error.__cause__
    elif not isinstance(error, AsyncStreamsError):
        message, shown = "The app was stopped by the error above.", error
    _say(message, shown)
    return MISUSED if isinstance(error, UsageError) else FAILED


def _say(message: str, cause: BaseException | None) -> None:
    if cause is not None:
        frames = _users_part(cause.__traceback__)
        ours = frames is None and message.endswith("above.")  # A fault of this package keeps its whole traceback.
        cause = cause if ours else cause.with_traceback(frames)
    if any(getattr(handler, "structured", False) for handler in logging.getLogger().handlers):
        log.critical("%s", message, exc_info=cause)
        return
    with suppress(OSError):
        if cause is not None and (cause.__traceback__ or cause.__cause__ or isinstance(cause, SyntaxError)):
            traceback.print_exception(cause)
        print(f"error: {message}", file=sys.stderr)


def _users_part(frames: TracebackType | None) -> TracebackType | None:
    while frames and frames.tb_frame.f_globals.get("__name__", "").partition(".")[0] in _PLUMBING:
        frames = frames.tb_next
    return frames


def leave(status: int) -> NoReturn:
    """Ends the process. Python would wait for every thread, and a handler's may never return."""
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError, AttributeError):
            stream.flush()
    os._exit(status)

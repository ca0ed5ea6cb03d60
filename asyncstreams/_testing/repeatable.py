"""Stand-ins for the parts of an `Environment` that would make two runs differ."""

import asyncio
from collections.abc import Callable
from itertools import count
from typing import Any


def inline(function: Callable[..., Any], /, *arguments: Any) -> asyncio.Future[Any]:
    """Does disk work on the loop, so that its timing is the same in every run."""
    done = asyncio.get_running_loop().create_future()
    try:
        done.set_result(function(*arguments))
    except Exception as error:
        done.set_exception(error)
    return done


def counting_stopwatch() -> Callable[[], float]:
    """Takes each look at it for ten microseconds of work, so that the loop is yielded at the same points."""
    return count(0, 1e-5).__next__

"""One piece of I/O that any number of records wait for.

It runs in a task of its own, so that cancelling the record that began it does not fail the others. The last waiter
to leave cancels it and sees it end, so no task outlives the app. Failures are not remembered.
"""

import asyncio
from collections.abc import Callable, Coroutine, Hashable
from dataclasses import dataclass
from typing import Any

Work = Callable[[], Coroutine[Any, Any, None]]


@dataclass(slots=True)
class _Flight:
    task: asyncio.Task[None]
    waiters: int = 0


class Flights:
    def __init__(self) -> None:
        self._flying: dict[tuple[asyncio.AbstractEventLoop, Hashable], _Flight] = {}

    async def join(self, key: Hashable, work: Work) -> None:
        """Wait for the work under `key`, and start it if nobody has."""
        place = (asyncio.get_running_loop(), key)
        flight = self._flying.get(place)
        if flight is None or flight.task.done():
            flight = self._flying[place] = _Flight(asyncio.create_task(work(), name="asyncstreams-registry"))
            flight.task.add_done_callback(lambda task: task.cancelled() or task.exception())
        flight.waiters += 1
        try:
            # Unlike a bare await, this leaves the task running when the waiter is cancelled.
            await asyncio.wait([flight.task])
            flight.task.result()
        finally:
            flight.waiters -= 1
            if not flight.waiters:
                if self._flying.get(place) is flight:
                    del self._flying[place]
                if flight.task.cancel():
                    await asyncio.wait([flight.task])

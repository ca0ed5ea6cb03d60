"""`app.send` and `ctx.send`: from a caller's value to an acknowledged record.

Records reach a topic in the order of the calls. So while one waits for the topic to be looked up, or for a schema,
the later ones for that topic wait behind it. A lock would do that too, but lets only one through in each turn of the
loop, and a busy app would never be rid of the line.
"""

import asyncio
import logging
from collections import OrderedDict
from collections.abc import Callable
from datetime import datetime
from functools import partial
from typing import Any, NamedTuple

from asyncstreams._api.durations import epoch_ms, utc
from asyncstreams._api.errors import BrokerError, UsageError
from asyncstreams._api.record import GivenHeaders, header_pairs
from asyncstreams._broker.protocol import Broker, Headers
from asyncstreams._codecs import Pending
from asyncstreams._config.settings import nearest
from asyncstreams._core.job import Job, Output
from asyncstreams._operators.destination import Destination
from asyncstreams._operators.routes import Route, Routes
from asyncstreams._task.destinations import Destinations
from asyncstreams._task.outage import Outage
from asyncstreams._task.send_queue import SendQueue

log = logging.getLogger("asyncstreams")

_HOST_PATIENCE = 30  # Seconds.
_STICKY = 64  # So many records with no key go to one partition in a row.


class _Given(NamedTuple):
    value: Any
    key: Any
    timestamp: datetime | int | None
    headers: GivenHeaders | None
    trace: Headers
    job: Job | None  # None if the host sends it.


class _Topic:
    def __init__(self, route: Route) -> None:
        self.route = route
        self.destination: Destination | None = None
        self.line: OrderedDict[asyncio.Future[None], _Given] = OrderedDict()
        self.preparing: asyncio.Task[None] | None = None  # Does the I/O that the first in line needs.


class Sender:
    def __init__(
        self, routes: Routes, destinations: Destinations, broker: Broker, outage: Outage, wall: Callable[[], int]
    ) -> None:
        self.queue = SendQueue(broker, outage)
        self.trace_headers: Callable[[], Headers] = tuple  # Gives those of the caller's span.
        self._routes = routes
        self._destinations = destinations
        self._broker = broker
        self._wall = wall
        self._loop = asyncio.get_running_loop()
        self._topics: dict[str, _Topic] = {}
        self._keyless = 0
        self._unfinished: dict[asyncio.Future[None], str] = {}  # With the topic of each.
        self._closed = False

    async def send(
        self,
        job: Job | None,
        topic: str,
        value: Any,
        key: Any,
        timestamp: datetime | int | None,
        headers: GivenHeaders | None,
    ) -> None:
        """A handler waits out an outage, since an error would give up a good record. The host gets a deadline."""
        if self._closed:
            raise UsageError(f"Cannot send to {topic}. The app has stopped: send inside its `async with` block.")
        if job is not None and job.dead:
            raise UsageError(f"Cannot send to {topic}. This call was cancelled, and its record may run elsewhere.")
        if asyncio.get_running_loop() is not self._loop:
            sending = self.send(job, topic, value, key, timestamp, headers)
            return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(sending, self._loop))
        known = self._topic(topic)
        acknowledged: asyncio.Future[None] = self._loop.create_future()
        self._unfinished[acknowledged] = topic
        known.line[acknowledged] = _Given(value, key, timestamp, headers, self.trace_headers(), job)
        late = f"within {_HOST_PATIENCE} s"
        deadline = None if job else self._loop.call_later(_HOST_PATIENCE, self._give_up, acknowledged, late)
        try:
            self._advance(known)
            await acknowledged
        finally:
            if deadline:
                deadline.cancel()
            del self._unfinished[acknowledged]
            known.line.pop(acknowledged, None)
            self.queue.withdraw(acknowledged)

    async def flush(self) -> None:
        """Takes no more records, and waits for those that it has."""
        self._closed = True
        if self._unfinished:
            await asyncio.wait(list(self._unfinished))

    async def close(self) -> None:
        self._closed = True
        for acknowledged in self._unfinished:
            self._give_up(acknowledged, "before the app stopped")
        for topic in self._topics.values():
            if topic.preparing:
                topic.preparing.cancel()
        await self.queue.close()

    def _give_up(self, acknowledged: asyncio.Future[None], when: str) -> None:
        if not acknowledged.done():
            why = "".join(f" {holdup.message}" for holdup in self._broker.holdups()[:1])
            what = f"A record for {self._unfinished[acknowledged]} was not acknowledged {when}."
            acknowledged.set_exception(BrokerError(f"{what} It may have been written.{why}"))

    def _topic(self, name: str) -> _Topic:
        if not isinstance(name, str) or name not in self._topics:
            self._topics[name] = _Topic(self._routes.of(name))
        return self._topics[name]

    def _advance(self, topic: _Topic) -> None:
        """Passes on the records at the front of the line, up to one that needs I/O."""
        while topic.line and topic.preparing is None:
            acknowledged, given = next(iter(topic.line.items()))
            try:
                if not acknowledged.done():
                    self.queue.add(self._output(topic, given), acknowledged)
            except Pending as pending:
                topic.preparing = self._loop.create_task(self._prepare(topic, pending, acknowledged))
                return
            except Exception as error:
                acknowledged.set_exception(error)
            del topic.line[acknowledged]

    async def _prepare(self, topic: _Topic, pending: Pending, acknowledged: asyncio.Future[None]) -> None:
        try:
            await pending.wait()
        except Exception as error:
            if not acknowledged.done():
                acknowledged.set_exception(error)
        topic.preparing = None
        self._advance(topic)

    async def _look_up(self, topic: _Topic) -> None:
        name, named = topic.route.topic, self._routes.named
        hint = "" if topic.route.reader or name in named else nearest(name, named, cutoff=0.8)
        suspect = hint and not await self._destinations.exists(name)
        topic.destination = await self._destinations.find(name)
        if suspect:
            log.warning("A send has created the topic %s, which the topology does not name.%s", name, hint)

    def _output(self, topic: _Topic, given: _Given) -> Output:
        """One handler's records with no key stay in one partition, and so in order."""
        key, value = topic.route.encode(given.key, given.value)
        if (destination := topic.destination) is None:
            raise Pending(partial(self._look_up, topic))
        self._keyless += key is None
        spread = given.job.partition.number if given.job else self._keyless // _STICKY
        try:
            timestamp = self._wall() if given.timestamp is None else _timestamp(given.timestamp)
            output = destination.output(key, value, timestamp, header_pairs(given.headers or ()), spread)
        except (TypeError, ValueError) as error:
            raise UsageError(f"Cannot send to {destination.topic}. {error}") from None
        if given.trace:
            named = {name for name, _ in output.headers}
            traced = [*(header for header in given.trace if header[0] not in named), *output.headers]
            if destination.fits(key, value, traced):  # A trace is not worth a refusal.
                output.headers = traced
        return output


def _timestamp(given: datetime | int) -> int:
    try:
        timestamp = epoch_ms(given)
        utc(timestamp)
    except (TypeError, ValueError, OverflowError) as error:
        raise ValueError(f"The timestamp does not do: {error}.") from None
    if timestamp < 0:
        raise ValueError("The timestamp is before 1970, which Kafka does not take.")
    return timestamp

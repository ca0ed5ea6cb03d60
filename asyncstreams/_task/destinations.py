"""The topics that a worker writes to."""

import asyncio
from collections.abc import Callable
from functools import partial

from asyncstreams._api.errors import BrokerError
from asyncstreams._codecs import Pending
from asyncstreams._operators.destination import Destination
from asyncstreams._task.outage import Outage
from asyncstreams._topics.chosen import ChosenTopics
from asyncstreams._topics.internal import InternalTopics


class Destinations:
    def __init__(self, topics: InternalTopics, chosen: ChosenTopics, outage: Outage, wall: Callable[[], int]) -> None:
        self._chosen = chosen
        self._topics = topics
        self._outage = outage
        self._wall = wall
        self._known: dict[str, Destination] = {}
        self._looking_up = asyncio.Lock()

    def get(self, topic: str) -> Destination:
        """Raises `Pending` for a topic that has not been looked up yet."""
        if topic not in self._known:
            if not self._is_prepared(topic):
                self._chosen.check(topic)
                raise Pending(partial(self._look_up, topic))
            self._add(topic, self._topics.layout.counts[topic])
        return self._known[topic]

    async def find(self, topic: str) -> Destination:
        """`get`, for a caller that can wait."""
        if not self._is_prepared(topic):
            await self._look_up(topic)
            if topic not in self._known:
                raise BrokerError(f"Cannot send to {topic}. {self._chosen.refusal(topic)}")
        return self.get(topic)

    async def exists(self, topic: str) -> bool:
        return await self._outage.outlast(partial(self._chosen.exists, topic))

    def follow_growth(self) -> None:
        for topic, destination in self._known.items():
            if (count := self._topics.layout.counts.get(topic, 0)) > len(destination.partitions):
                destination.resize(count)

    def _is_prepared(self, topic: str) -> bool:
        return topic in self._topics.layout.counts and topic in self._topics.configs

    def _add(self, topic: str, partitions: int) -> None:
        self._known[topic] = Destination(topic, partitions, self._topics.configs[topic], self._wall)

    async def _look_up(self, topic: str) -> None:
        async with self._looking_up:
            if topic not in self._known:
                await self._outage.outlast(partial(self._find_or_make, topic))

    async def _find_or_make(self, topic: str) -> None:
        if count := await self._chosen.find(topic):
            self._add(topic, count)

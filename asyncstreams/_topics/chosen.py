"""The topics that a sink's function or a send chooses. One that cannot be had is the error of whoever named it."""

import asyncio

from asyncstreams._broker.protocol import Broker, Refused
from asyncstreams._config.settings import Settings, nearest
from asyncstreams._topics.internal import InternalTopics

_REFUSED_FOR = 1  # Seconds until the broker is asked about a topic again.


class ChosenTopics:
    def __init__(self, broker: Broker, topics: InternalTopics, settings: Settings) -> None:
        self._broker = broker
        self._topics = topics
        self._create = settings.create_topics
        self._refusals: dict[str, str] = {}

    def check(self, topic: str) -> None:
        """Raises if the topic was refused a moment ago."""
        if topic in self._refusals:
            raise ValueError(f"The sink's function chose {topic}. {self._refusals[topic]}")

    def refusal(self, topic: str) -> str:
        """Why `find` has just given None."""
        return self._refusals[topic]

    async def exists(self, topic: str) -> bool:
        return topic in await self._broker.topics([topic])

    async def find(self, topic: str) -> int | None:
        """Finds or makes the topic, and gives its partition count. After None, `check` raises the reason."""
        if topic in self._refusals:
            return None
        counts = await self._broker.topics([topic])
        if topic not in counts and not self._create:
            known = self._topics.configs.keys() | self._topics.layout.counts.keys()
            self._refuse(topic, f"That topic does not exist, and create_topics is off.{nearest(topic, sorted(known))}")
            return None
        spec = self._topics.sink_spec(self._topics.layout, topic)
        try:
            await self._topics.ensure([spec], counts)
        except Refused as refusal:
            self._refuse(topic, str(refusal))
            return None
        return counts.get(topic, spec.partitions)

    def _refuse(self, topic: str, reason: str) -> None:
        self._refusals[topic] = reason
        asyncio.get_running_loop().call_later(_REFUSED_FOR, self._refusals.pop, topic)

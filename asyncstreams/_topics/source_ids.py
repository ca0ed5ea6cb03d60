"""Keeps the ids of records apart when a source topic is deleted and made again, and its offsets start over.

Kafka gives each topic that is made an id of its own. The first one that the app sees under a name is noted in a topic
that outlasts a reset. Records of that topic have plain ids, and those of a later one have its id mixed into theirs.
"""

import asyncio
import logging
from collections.abc import Callable, Collection

from asyncstreams._broker.brief import write_once
from asyncstreams._broker.protocol import Broker, Partition, Refused, TopicSpec
from asyncstreams._config.settings import Settings
from asyncstreams._formats import manifest, names
from asyncstreams._plan import Plan
from asyncstreams._topics.internal import COMPACTED, read_latest

log = logging.getLogger("asyncstreams")


class SourceIds:
    def __init__(self, broker: Broker, plan: Plan, settings: Settings, wall: Callable[[], int]) -> None:
        self.remade: dict[str, str] = {}  # The id of each source that is not the first of its name.
        self._broker = broker
        self._topic = names.source_ids(settings.group)
        self._create = settings.create_topics
        self._wall = wall
        self._following = plan.reads_ids
        self._first: dict[str, str] = {}
        self._noting = asyncio.Lock()

    async def follow(self, sources: Collection[str]) -> None:
        """Brings `remade` up to date, before a task reads the sources."""
        if not (self._following and sources):
            return
        found = {topic: id.hex() for topic, id in (await self._broker.topic_ids(sources)).items()}
        async with self._noting:
            try:
                if self._following and found.keys() - self._first.keys():
                    await self._note(found)
            except Refused as refusal:
                self._following = False
                log.warning("Ids will repeat if a source topic is deleted and made again. %s", refusal)
        self.remade |= {topic: id for topic, id in found.items() if self._first.get(topic, id) != id}

    async def _note(self, found: dict[str, str]) -> None:
        broker = self._broker
        if self._topic not in await broker.topics([self._topic]):
            if not self._create:
                raise Refused(
                    f"To prevent that, create --topic {self._topic} --partitions 1 --config cleanup.policy=compact"
                )
            await broker.create_topics([TopicSpec(self._topic, 1, COMPACTED)])
        stored = manifest.decode_source_ids(await read_latest(broker, self._topic))
        if new := [manifest.encode_source_id(topic, id) for topic, id in found.items() if topic not in stored]:
            records = [(key, value, self._wall(), ()) for key, value in new]
            await write_once(broker, Partition(self._topic, 0), records)
        self._first |= found | stored

"""Tells a topic that was made again from a log that only looks short.

A log that ends before its committed offset may be a new one, to be read from its start. Or its leader is stale, and
reading it again would count every record twice. So each commit carries a mark made from the topic's id.
"""

import zlib
from collections.abc import Collection

from asyncstreams._broker.protocol import Broker, Partition


class TopicMarks:
    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._marks: dict[Partition, int] = {}
        self._replaced: set[tuple[Partition, int]] = set()

    def of(self, partition: Partition) -> int:
        """As of the partition's last takeover. 0 if the broker gives no ids."""
        return self._marks.get(partition, 0)

    def is_replaced(self, partition: Partition, mark: int) -> bool:
        """Whether this worker saw that topic give way to another. A strange mark may be a migration's, and valid."""
        return (partition, mark) in self._replaced and mark != self.of(partition)

    async def learn(self, partitions: Collection[Partition]) -> None:
        ids = await self._broker.topic_ids(sorted({partition.topic for partition in partitions}))
        for partition in partitions:
            mark = zlib.crc32(ids.get(partition.topic, b""))
            if mark and self.of(partition) not in (0, mark):
                self._replaced.add((partition, self.of(partition)))
            self._marks[partition] = mark

"""A reader's place in one partition.

A fetch has two halves, with the network between them. At the cluster, `look` notes how far the log reaches. Back at the
reader, `take` hands out the records below that. So a slow answer has a stale end, as in Kafka, and yet no record is
held anywhere that a seek or a pause would have to clear.
"""

from typing import NamedTuple

from asyncstreams._broker.memory.cluster import MemoryCluster
from asyncstreams._broker.memory.log import Log
from asyncstreams._broker.memory.network import Link
from asyncstreams._broker.protocol import Fetched, Partition


class Sighting(NamedTuple):
    log: Log
    readable: int
    end: int  # As reported, which `expect_more` raises by one.
    beyond: bool = False  # Whether a stale leader found the position past its end.


class Cursor:
    def __init__(
        self, cluster: MemoryCluster, link: Link, partition: Partition, position: int, *, committed: bool
    ) -> None:
        self.partition = partition
        self.position = position
        self.reported_end: int | None = None
        self._cluster = cluster
        self._link = link
        self._committed = committed
        self._furthest = 0  # Like a real consumer, it never takes back an end that it has heard of.

    def look(self) -> Sighting | None:
        """What a fetch would find, or None if that is nothing new."""
        log = self._cluster.find(self.partition)
        if log is None:
            return None
        readable = log.end(self._committed)
        if stale := self._link.stale_ends.get(self.partition):
            if stale.believed and self.position > stale.uncommitted:
                return Sighting(log, self.position, self.position, beyond=True)
            readable = min(readable, stale.committed if self._committed else stale.uncommitted)
        self._furthest = max(self._furthest, readable)
        end = max(self.position, self._furthest + log.expects_more)
        if readable > self.position or end != self.reported_end or not log.holds(self.position):
            return Sighting(log, readable, end)
        return None

    def take(self, sighting: Sighting, limit: int, before: int | None = None) -> Fetched:
        log, readable, end, beyond = sighting
        self.reported_end = end
        if beyond or not log.holds(self.position):
            return Fetched(self.partition, [], self.position, end, out_of_range=True)
        stop = readable if before is None else min(readable, before)
        records, self.position = log.between(self.position, stop, limit, self._committed)
        return Fetched(self.partition, records, self.position, end)

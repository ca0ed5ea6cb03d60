"""A member of the group, and the delivery of its partitions."""

import asyncio
from collections.abc import Callable, Collection, Mapping

from asyncstreams._broker.memory.cluster import MemoryCluster
from asyncstreams._broker.memory.cursor import Cursor, Sighting
from asyncstreams._broker.memory.membership import Membership
from asyncstreams._broker.memory.network import RETRY_BACKOFF, Link
from asyncstreams._broker.protocol import Committed, Fenced, Fetched, Member, Partition, Unavailable
from asyncstreams._config.settings import Settings

IN_TOUCH_FOR = 5.0


class MemoryConsumer:
    def __init__(self, cluster: MemoryCluster, settings: Settings, link: Link, member: Member) -> None:
        self._cluster = cluster
        self._settings = settings
        self._link = link
        self._loop = asyncio.get_running_loop()
        self._cursors: dict[Partition, Cursor] = {}  # A partition without one is silent.
        self._paused_since: dict[Partition, float] = {}
        self._unanswered_since: float | None = None
        self._news = asyncio.Event()
        self._membership = Membership(cluster, settings, link, member, self._silence)
        self._stop_listening = cluster.on_change(self._log_changed)

    def subscribe(self, topics: Collection[str]) -> None:
        self._membership.subscribe(topics)

    def keep(self, partitions: Collection[Partition], on_dropped: Callable[[], None]) -> None:
        self._membership.keep(partitions, on_dropped)

    async def poll(self, limit: int) -> list[Fetched]:
        while True:
            if self._membership.failure:
                raise self._membership.failure
            if not any(cursor.look() for cursor in self._active()):
                self._unanswered_since = None
                self._news.clear()
                await self._news.wait()
            elif results := await self._fetch(limit):
                return results

    def seek(self, partition: Partition, offset: int) -> None:
        if self._membership.holds(partition):
            committed = self._settings.isolation_level == "read_committed"
            self._cursors[partition] = Cursor(self._cluster, self._link, partition, offset, committed=committed)
            self._cluster.note_fetch(self._settings.group, partition, offset)
            self.resume(partition)

    def pause(self, partition: Partition) -> None:
        if partition in self._cursors:
            self._paused_since.setdefault(partition, self._loop.time())

    def resume(self, partition: Partition) -> None:
        self._paused_since.pop(partition, None)
        self._news.set()

    def in_touch(self, partition: Partition) -> bool:
        cursor = self._cursors.get(partition)
        if cursor is None or cursor.reported_end is None or self._link.frozen or not self._cluster.find(partition):
            return False
        silences = [self._unanswered_since, self._paused_since.get(partition)]
        if (stale := self._link.stale_ends.get(partition)) and not stale.believed:
            silences.append(stale.since)  # A real consumer stops asking a leader that the other nodes contradict.
        return all(since is None or self._loop.time() - since < IN_TOUCH_FOR for since in silences)

    async def commit(self, offsets: Mapping[Partition, Committed]) -> None:
        await self._membership.commit(offsets)

    async def confirm(self) -> bool:
        return await self._membership.confirm()

    async def close(self) -> None:
        self._stop_listening()
        await self._membership.leave()

    def set_silent(self, silent: bool) -> None:
        self._membership.set_silent(silent)

    def disconnect(self, *, expire: bool) -> None:
        self._stop_listening()
        self._membership.stop()
        if expire:
            self._membership.expire()

    def _active(self) -> list[Cursor]:
        return [cursor for partition, cursor in self._cursors.items() if partition not in self._paused_since]

    def _look(self) -> list[tuple[Cursor, Sighting]]:
        return [(cursor, sighting) for cursor in self._active() if (sighting := cursor.look())]

    async def _fetch(self, limit: int) -> list[Fetched]:
        if self._unanswered_since is None:
            self._unanswered_since = self._loop.time()
        try:
            sightings = await self._link.request("fetch", self._look)
        except (Unavailable, Fenced):
            await asyncio.sleep(RETRY_BACKOFF)
            return []
        self._unanswered_since = None
        results = [
            cursor.take(sighting, limit)
            for cursor, sighting in sightings
            if self._cursors.get(cursor.partition) is cursor and cursor.partition not in self._paused_since
        ]
        for fetched in results:
            self._cluster.note_fetch(self._settings.group, fetched.partition, fetched.position)
            if fetched.out_of_range:
                del self._cursors[fetched.partition]
        return results

    def _log_changed(self, partition: Partition) -> None:
        if partition in self._cursors and partition not in self._paused_since:
            self._news.set()

    def _silence(self, kept: Collection[Partition]) -> None:
        self._cursors = {partition: cursor for partition, cursor in self._cursors.items() if partition in kept}
        self._paused_since = {partition: since for partition, since in self._paused_since.items() if partition in kept}
        self._news.set()

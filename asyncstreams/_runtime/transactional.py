"""Commits for one task with its own producer: outputs, state and progress land together or not at all.

A transaction holds only what has finished, so it never waits for a handler. Any error leaves its outcome unknown,
and ends the task: whoever takes it over next, this worker included, learns the outcome from the broker.
"""

import zlib
from collections.abc import Mapping

from asyncstreams._api.errors import BrokerError
from asyncstreams._broker.protocol import RECORD_OVERHEAD, Committed, MetadataTooLarge, Outgoing, Partition, Producer
from asyncstreams._formats import names, progress
from asyncstreams._formats.progress import Progress, Spill
from asyncstreams._runtime.commons import Commons
from asyncstreams._runtime.outbox import CommitTimer, Outbox
from asyncstreams._runtime.plain import lower_metadata_limit
from asyncstreams._runtime.restore import checkpoint
from asyncstreams._runtime.task import Task

# Nobody sees outputs before the commit, so they are sent ahead of it only in requests worth their cost.
_SEND_AT = 512 << 10


class TransactionalCommitter:
    task: Task

    def __init__(self, commons: Commons, producer: Producer, stored: dict[Partition, Committed]) -> None:
        self.cadence = CommitTimer(commons.settings.commit_interval)
        self.outbox = Outbox(_SEND_AT, self.cadence.signal.set, lambda on: self.task.hold("outbox", on))
        self.stored = stored
        self.commits = 0
        self.in_doubt = False  # Whether to commit even with nothing new, to learn if the producer has been fenced.
        self._commons = commons
        self._producer = producer
        self._last: dict[Partition, Progress] = {}
        self._open = False

    async def run(self) -> None:
        cadence = self.cadence
        try:
            while True:
                await cadence.signal.wait()
                cadence.signal.clear()
                if cadence.due:
                    cadence.begin()
                    await self._commit()
                    cadence.end()
                else:
                    await self._send(self.outbox.take())
        finally:
            cadence.close()

    async def _send(self, batches: Mapping[Partition, list[Outgoing]]) -> Mapping[Partition, int]:
        self._open |= bool(batches)
        ends = await self._producer.send(batches) if batches else {}
        self.outbox.acknowledged()
        return ends

    async def _commit(self) -> None:
        task, commons = self.task, self._commons
        cuts, batches = task.cut(), self.outbox.take()
        changelogs = task.state.seal(commons.environment.wall()) if task.state else {}
        if task.parking:
            task.parking.sealed()
        if "state" in task.holds:
            task.hold("state", False)
        batches |= {Partition(topic, task.number): records for topic, records in changelogs.items()}
        ends = await self._send(batches)
        changed = {
            partition: cut for partition, cut in cuts.items() if self.in_doubt or cut != self._last.get(partition)
        }
        self.in_doubt = False
        if changed or self._open:
            offsets = {partition: await self._encode(partition, cut) for partition, cut in changed.items()}
            try:
                await self._producer.commit(offsets)
            except MetadataTooLarge as error:
                lower_metadata_limit(commons, offsets, error)
                raise
            self.stored |= offsets
            self.commits += 1
            self._last, self._open = cuts, False
        if task.state:
            reached = {topic: checkpoint(commons, topic, ends[Partition(topic, task.number)]) for topic in changelogs}
            await task.state.save(reached)
        if task.parking and changelogs:
            await task.parking.saved()
            task.dispatcher.schedule()

    async def _encode(self, partition: Partition, cut: Progress) -> Committed:
        """A finished record must never run again here, so a map that is too large is stored whole elsewhere."""
        commons, detail = self._commons, progress.encode_detail(cut)
        metadata = progress.encode(cut, detail)
        if len(metadata) > commons.metadata_limit:
            store = commons.destination(names.progress(commons.settings.group))
            room, now = store.limit - RECORD_OVERHEAD - 512, commons.environment.wall()
            ends = []
            for number, start in enumerate(range(0, max(1, len(detail)), room)):
                record = (progress.spill_key(*partition, number), detail[start : start + room], now, ())
                ends.append((await self._producer.send({store.partitions[0]: [record]}))[store.partitions[0]])
            metadata = progress.encode(cut, Spill(ends[0] - 1, ends[-1], zlib.crc32(detail)))
        if len(metadata) > commons.metadata_limit and commons.metadata_limit < 40:
            raise BrokerError(
                "The broker takes too little commit metadata. Raise its offset.metadata.max.bytes to 128."
            )
        return Committed(cut.offset, metadata)

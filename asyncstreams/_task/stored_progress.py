"""Reads a task's progress back from its commit, and stores the progress that is too large for one.

A broker limits the metadata of a commit. So a transactional task *spills* larger progress into the app's progress
topic, in the same transaction, and the metadata only says where it lies.
"""

import logging
import zlib

from asyncstreams._broker.protocol import RECORD_OVERHEAD, Broker, Committed, Partition, Producer, Unavailable
from asyncstreams._formats import Unreadable, names, progress
from asyncstreams._formats.progress import Progress, Spill

log = logging.getLogger("asyncstreams")

_KEY_ROOM = 512  # Bytes that a chunk leaves for its key.


async def read_progress(
    broker: Broker, group: str, partition: Partition, commit: Committed, top: int, transactional: bool
) -> Progress:
    try:
        summary = progress.decode_summary(commit.metadata)
        if summary is None:
            problem = "was written by another program" if commit.metadata else None
        elif summary.offset != commit.offset:
            problem = f"is for offset {summary.offset}, and the offset has been reset"
        elif summary.position > top:
            problem = "reaches past the end of the log"
        elif isinstance(summary.detail, bytes):
            return progress.decode(summary, summary.detail)
        else:
            return progress.decode(summary, await _read_spill(broker, group, partition, summary.detail))
    except Unreadable as error:
        if transactional and (await broker.committed([partition])).get(partition) != commit:
            # Compaction may have removed what the older commit points to.
            raise Unavailable(f"Another worker has committed {partition} during its takeover.") from None
        if transactional:
            raise Unreadable(
                f"{partition}: {error} Going on could repeat records. To accept that, reset the group's offset for "
                f"this partition to {commit.offset}."
            ) from None
        problem = f"cannot be read. {error}".removesuffix(".")
    if problem:
        log.warning("The commit metadata of %s %s. Going on from offset %d alone.", partition, problem, commit.offset)
    return Progress(commit.offset)


async def _read_spill(broker: Broker, group: str, partition: Partition, spill: Spill) -> bytes:
    """The commit says where its own records are, so other tasks' open transactions need not be waited for."""
    store = Partition(names.progress(group), 0)
    prefix = progress.spill_key(*partition, "")
    chunks = []
    held = store.topic in await broker.topics([store.topic])
    if held and (await broker.end_offsets([store], committed=False))[store] >= spill.end:
        async for fetched in broker.read(store, spill.start, spill.end, committed=False):
            chunks += [record.value or b"" for record in fetched.records if (record.key or b"").startswith(prefix)]
    if zlib.crc32(detail := b"".join(chunks)) != spill.checksum:
        raise Unreadable(f"Its progress is missing from {store.topic}.")
    return detail


async def write_spill(
    producer: Producer, group: str, partition: Partition, detail: bytes, *, max_message_bytes: int, now: int
) -> Spill:
    """Adds `detail` to the producer's transaction, in chunks that the progress topic takes."""
    store = Partition(names.progress(group), 0)
    room = max_message_bytes - RECORD_OVERHEAD - _KEY_ROOM
    ends = []
    for number, start in enumerate(range(0, max(1, len(detail)), room)):
        record = (progress.spill_key(*partition, number), detail[start : start + room], now, ())
        ends.append((await producer.send({store: [record]}))[store])
    return Spill(ends[0] - 1, ends[-1], zlib.crc32(detail))

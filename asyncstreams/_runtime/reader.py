"""One input partition of a task: the records that are fetched and not yet dispatched, and the jobs made of them."""

from collections import deque
from typing import NamedTuple

from asyncstreams._api.durations import MIN_TIME
from asyncstreams._broker.protocol import Consumer, Fetched, Headers, Incoming, Partition
from asyncstreams._formats import Unreadable, letters, stamps
from asyncstreams._formats.progress import Progress
from asyncstreams._operators.sources import Source
from asyncstreams._scheduling.job import Item, Job, Owner
from asyncstreams._scheduling.offsets import Tracker
from asyncstreams._topics.layout import Feed

_WORTH_A_SEEK = 5000


class Copy(NamedTuple):
    """A record that has come back from a dead letter or from parking."""

    offset: int
    key: bytes | None
    value: bytes | None
    timestamp: int
    headers: Headers


class Reader:
    def __init__(
        self, task: Owner, partition: Partition, feed: Feed, source: Source, progress: Progress, end: int
    ) -> None:
        self.partition = partition
        self.feed = feed
        self.source = source
        self.tracker: Tracker[Job] = Tracker(progress)
        self.inbox: deque[Incoming] = deque()
        self.position = progress.offset  # The next offset to fetch.
        self.end = end
        self.paused = False
        self.resume_at = 0
        # Decoding waits for a slot when an async step comes first, which keeps waiting records small.
        self.eager = not (source.next and source.next.waits)
        self.is_table = feed.input.kind == "table"
        self.is_repartition = feed.input.kind == "repartition"
        self.is_ordinary = not (self.is_repartition or feed.replays)
        # The first of `inbox`, once a task that follows event time has looked at it.
        self.head: Job | stamps.Watermark | None = None
        self.head_time = MIN_TIME
        self.head_origin = 0
        self.vouched_to = 0
        self._task = task
        self.origin = Partition(feed.topic, partition.number)
        self.keyed = feed.input.order == "key"
        self.lane = b"" if feed.input.order == "partition" else None

    @property
    def next_offset(self) -> int:
        """Everything below has been dispatched."""
        return self.inbox[0].offset if self.inbox else self.position

    @property
    def lagging(self) -> bool:
        return self.position < self.end

    @property
    def recovering(self) -> bool:
        """Whether records that an earlier owner left unfinished are still to be dispatched."""
        return self.tracker.first_needed(self.next_offset) < self.tracker.recovered.position

    def receive(self, fetched: Fetched, consumer: Consumer) -> None:
        """Keeps at most two fetches: one to work on, and one so that work never waits for the network."""
        self.position, self.end = fetched.position, fetched.end
        if records := self.tracker.needed(fetched.records):
            if self.inbox:
                self.paused, self.resume_at = True, len(records)
                consumer.pause(self.partition)
            self.inbox.extend(records)
        elif (needed := self.tracker.first_needed(self.position)) > self.position + _WORTH_A_SEEK:
            self.seek(consumer, needed)

    def seek(self, consumer: Consumer, position: int) -> None:
        self.position = position
        consumer.seek(self.partition, position)
        if self.paused:
            consumer.pause(self.partition)

    def job_for(self, record: Incoming) -> Job:
        key, source = record.key, self.source
        item = Item(record.value, key, source.key_codec, record.timestamp, record.headers)
        return Job(self._task, self.origin, record, key, source, item, [], key if self.keyed else self.lane)

    def open(self, record: Incoming) -> Job | stamps.Watermark:
        """Like `job_for`, for any kind of topic."""
        try:
            return self._open_letter(record) if self.feed.replays else self._open(record)
        except Unreadable as error:
            raise Unreadable(f"{self.partition} at offset {record.offset}: {error}") from None

    def _open(self, record: Incoming) -> Job | stamps.Watermark:
        job = self.job_for(record)
        if self.is_repartition:
            name, data = job.item.headers[-1] if job.item.headers else ("", None)
            if name == stamps.WATERMARK:
                return stamps.decode_watermark(data)
            if name != stamps.STAMP:
                raise Unreadable("The record has no stamp. Nothing but this app may write to a repartition topic.")
            flags, job.stamp, self.head_origin, job.seed = stamps.decode_stamp(data)
            job.leads, job.replayed = bool(flags & stamps.LEADS), bool(flags & stamps.REPLAYED)
            job.item.headers = job.item.headers[:-1]
        return job

    def _open_letter(self, record: Incoming) -> Job | stamps.Watermark:
        if (found := letters.decode(record)) is None:
            raise Unreadable("The record is no dead letter. Nothing but a replay may write to this topic.")
        original = found[1].record
        job = self._open(Copy(original.offset, original.key, original.value, original.timestamp_ms, original.headers))
        if isinstance(job, Job):
            job.replayed, job.leads, job.letter = True, False, record
            job.seed = bytes.fromhex(found[1].id)  # Its source may have been made again since.
        return job

"""One input partition of a task: the records that are fetched and not yet admitted, and the jobs made of them."""

from typing import NamedTuple

from asyncstreams._api.durations import MIN_TIME
from asyncstreams._broker.protocol import Consumer, Fetched, Headers, Incoming, Partition
from asyncstreams._codecs import Codec
from asyncstreams._core.job import Item, Job, Operator, Owner
from asyncstreams._core.offsets import Tracker
from asyncstreams._formats import Unreadable, letters, stamps
from asyncstreams._formats.progress import Progress

_WORTH_A_SEEK = 5000


class Copy(NamedTuple):
    """A record that has come back from a dead letter or from parking."""

    offset: int
    key: bytes | None
    value: bytes | None
    timestamp: int
    headers: Headers


class InputSpec(NamedTuple):
    topic: str
    kind: str  # "source", "table" or "repartition"
    order: str
    replays: bool  # Whether the partition is of the private topic through which `topic`'s dead letters return.
    moves_time: bool  # False for a table that is only looked up.
    source: Operator
    key_codec: Codec


class InputQueue:
    def __init__(self, partition: Partition, spec: InputSpec, consumer: Consumer, progress: Progress, end: int) -> None:
        self.partition = partition
        self.origin = Partition(spec.topic, partition.number)  # Where its records were first read.
        self.replays = spec.replays
        self.moves_time = spec.moves_time
        self.is_table = spec.kind == "table"
        self.is_repartition = spec.kind == "repartition"
        self.is_ordinary = not (self.is_repartition or self.replays)
        self.source = spec.source
        self.key_codec = spec.key_codec
        self.tracker: Tracker[Job] = Tracker(progress)
        self.inbox: list[Incoming] = []  # The next record is last.
        self.position = progress.offset  # The next offset to fetch.
        self.end = end
        self.paused = False
        # The next record, once it has been opened: a job or a watermark, its time, and who wrote it.
        self.head: Job | None = None
        self.watermark: stamps.Watermark | None = None
        self.head_time = MIN_TIME
        self.head_origin = 0
        self.vouched_to = 0  # Upstream's idleness was checked after the records below this had arrived.
        self._consumer = consumer
        self._first_end = end
        self._resume_at = 0
        self._keyed = spec.order == "key"
        self._lane = b"" if spec.order == "partition" else None

    @property
    def next_offset(self) -> int:
        """Everything below has been admitted."""
        return self.inbox[-1].offset if self.inbox else self.position

    @property
    def lagging(self) -> bool:
        return self.position < self.end

    @property
    def recovering(self) -> bool:
        """Whether records that an earlier owner left unfinished are still to be admitted."""
        return self.tracker.first_needed(self.next_offset) < self.tracker.recovered.position

    @property
    def is_open(self) -> bool:
        return self.head is not None or self.watermark is not None

    def lane_of(self, key: bytes | None) -> bytes | None:
        return key if self._keyed else self._lane

    def receive(self, fetched: Fetched) -> None:
        """Keeps at most two fetches: one to work on, and one so that work never waits for the network."""
        self.position = fetched.position
        self.end = max(fetched.end, self._first_end)  # A stale leader must not pass for an input that has run dry.
        if records := self.tracker.needed(fetched.records):
            if self.inbox:
                self.paused = True
                self._resume_at = len(records)
                self._consumer.pause(self.partition)
            self.inbox[:0] = records[::-1]
        elif (needed := self.tracker.first_needed(self.position)) > self.position + _WORTH_A_SEEK:
            self.seek(needed)

    def seek(self, position: int) -> None:
        self.position = position
        self._consumer.seek(self.partition, position)
        if self.paused:
            self._consumer.pause(self.partition)

    def open_next(self, task: Owner) -> None:
        """Makes the next record the `head` or the `watermark`."""
        self.head = self.open(task, self.inbox[-1])

    def pop(self) -> None:
        self.inbox.pop()
        self.head = None
        self.watermark = None
        if self.paused and len(self.inbox) <= self._resume_at:
            self.paused = False
            self._consumer.resume(self.partition)

    def open(self, task: Owner, record: Incoming) -> Job | None:
        """The record's job, or None for a watermark."""
        if self.is_ordinary:
            return self._job_for(task, record)
        try:
            return self._open_letter(task, record) if self.replays else self._open_stamped(task, record)
        except Unreadable as error:
            raise Unreadable(f"{self.partition} at offset {record.offset}: {error}") from None

    def _job_for(self, task: Owner, record: Incoming) -> Job:
        key = record.key
        value = record.value
        size = (0 if key is None else len(key)) + (0 if value is None else len(value))
        if headers := record.headers:
            size += sum(len(name) + len(data or b"") for name, data in headers)
        else:
            headers = ()  # An empty list would live on in the outbox.
        item = Item(value, key, self.key_codec, record.timestamp, headers)
        job = Job(
            task, self.origin, record, self.source, item, self.lane_of(key), self.tracker.unfinished, record.offset
        )
        job.size = size
        return job

    def _open_stamped(self, task: Owner, record: Incoming) -> Job | None:
        name, data = record.headers[-1] if record.headers else ("", None)
        if name == stamps.WATERMARK:
            self.watermark = stamps.decode_watermark(data)
            return None
        if name != stamps.STAMP:
            raise Unreadable("The record has no stamp. Nothing but this app may write to a repartition topic.")
        job = self._job_for(task, record)
        flags, job.stamp, self.head_origin, job.seed = stamps.decode_stamp(data)
        job.leads = bool(flags & stamps.LEADS)
        job.replayed = bool(flags & stamps.REPLAYED)
        job.item.headers = job.item.headers[:-1]
        return job

    def _open_letter(self, task: Owner, letter: Incoming) -> Job | None:
        if (found := letters.decode(letter)) is None:
            raise Unreadable("The record is no dead letter. Nothing but a replay may write to this topic.")
        original = found[1].record
        record = Copy(original.offset, original.key, original.value, original.timestamp_ms, original.headers)
        job = self._open_stamped(task, record) if self.is_repartition else self._job_for(task, record)
        if job is not None:
            job.entry = letter.offset
            job.seed = bytes.fromhex(found[1].id)  # Its source may have been made again since.
            job.letter = letter
            job.replayed = True
            job.leads = False
        return job

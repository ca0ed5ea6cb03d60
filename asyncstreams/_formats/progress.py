"""A partition's progress, as it is written into the metadata of an offset commit.

    asyncstreams:VERSION:CRC32:BASE64

The committed offset is the lowest unfinished one. The metadata says which offsets above it are finished too, and,
where event time matters, the stamps that the unfinished ones were given, so that a rerun judges them the same.
It repeats the offset, which tells an operator's reset from damage.
"""

import base64
import zlib
from dataclasses import dataclass, field, replace
from itertools import accumulate, chain, pairwise
from typing import NamedTuple

import msgspec

from asyncstreams._api.durations import MIN_TIME
from asyncstreams._formats import Unreadable, check_version
from asyncstreams._formats.attempts import Waiting

VERSION = 1
_PREFIX = "asyncstreams:"
_MAX_BYTES = 256 << 20


class Period(NamedTuple):
    """Up to an event time, a store's rows fell due `shift` later than its changelog says."""

    store: str
    until: int
    shift: int


@dataclass
class Progress:
    position: int  # Everything below is finished, but for the gaps. Nothing at or above it is.
    gaps: list[tuple[int, int]] = field(default_factory=list)  # Unfinished [start, end) ranges, ascending.
    stamps: dict[int, tuple[int, int]] = field(default_factory=dict)  # Offset to (task's time, record's stamp).
    time: int = MIN_TIME  # The task's time at `position`.
    high: int = MIN_TIME  # The greatest timestamp that its sources had shown.
    upstream: dict[int, tuple[int, int, int]] = field(default_factory=dict)  # Each writer's last watermark.
    parked: int = 0
    timers_due: bool = False
    periods: list[Period] = field(default_factory=list)  # Empty unless a deploy has changed a grace.
    waiting: dict[int, Waiting] = field(default_factory=dict)  # By offset, for a stage that parks.
    # The task's own, by channel, for the tasks downstream. They are not taken over with the rest.
    watermarks: dict[int, tuple[int, int, int]] | None = None

    @property
    def offset(self) -> int:
        return self.gaps[0][0] if self.gaps else self.position

    @property
    def unfinished(self) -> int:
        return sum(end - start for start, end in self.gaps)


class Spill(NamedTuple):
    """Where a progress too large for the metadata lies in the progress topic."""

    start: int
    end: int
    checksum: int


class Summary(msgspec.Struct, array_like=True):
    """The part that is always in the metadata itself."""

    offset: int
    position: int
    unfinished: int
    parked: int
    timers_due: bool
    detail: bytes | Spill
    topic_mark: int = 0  # A checksum of the topic's id, or 0. The first release neither writes nor reads it.
    watermarks: dict[int, tuple[int, int, int]] | None = None  # Even if empty, it says that the task reads others'.


class _Detail(msgspec.Struct, array_like=True):
    edges: list[int]  # Here and in the next three, each number is the difference from the one before.
    offsets: list[int]
    times: list[int]
    stamps: list[int]
    time: int
    high: int
    upstream: list[tuple[int, int, int, int]]
    periods: list[Period] = []  # Written only if there are any. A release that does not know them passes over them.
    waiting: dict[int, Waiting] = {}  # Likewise.


def _deltas(numbers: list[int]) -> list[int]:
    return [after - before for before, after in pairwise([0, *numbers])]


def encode_detail(progress: Progress) -> bytes:
    if not (progress.gaps or progress.upstream) and progress.time == progress.high == MIN_TIME:
        return b""
    detail = _Detail(
        _deltas(list(chain.from_iterable(progress.gaps))),
        _deltas(list(progress.stamps)),
        _deltas([time for time, _ in progress.stamps.values()]),
        _deltas([stamp for _, stamp in progress.stamps.values()]),
        progress.time,
        progress.high,
        [(origin, *mark) for origin, mark in progress.upstream.items()],
        progress.periods,
        progress.waiting,
    )
    fields = msgspec.structs.astuple(detail)
    if not progress.waiting:
        fields = fields[:-1] if progress.periods else fields[:-2]
    return zlib.compress(msgspec.msgpack.encode(fields), wbits=-15)


def encode(progress: Progress, detail: bytes | Spill, topic_mark: int = 0) -> str:
    fields: list[object] = [progress.offset, progress.position, progress.unfinished, progress.parked]
    fields += [progress.timers_due, detail]
    if progress.watermarks is not None:
        fields += [topic_mark, progress.watermarks]
    elif topic_mark:
        fields.append(topic_mark)
    body = msgspec.msgpack.encode(fields)
    return f"{_PREFIX}{VERSION}:{zlib.crc32(body):08x}:{base64.b64encode(body).decode()}"


def encode_within(progress: Progress, limit: int, topic_mark: int = 0) -> str:
    """Forgets finished ranges from the top until the rest fits, so that each key reruns only a suffix."""
    while len(text := encode(progress, encode_detail(progress), topic_mark)) > limit:
        if not progress.gaps:
            return encode_within(progress, limit) if topic_mark else ""
        keep = min(len(progress.gaps) - 1, int(len(progress.gaps) * 0.95 * limit / len(text)))
        position = progress.gaps[keep][0]
        stamps = {offset: stamp for offset, stamp in progress.stamps.items() if offset < position}
        progress = replace(progress, position=position, gaps=progress.gaps[:keep], stamps=stamps)
    return text


def decode_summary(metadata: str) -> Summary | None:
    """None for metadata that some other program wrote."""
    if not metadata.startswith(_PREFIX):
        return None
    try:
        # confluent-kafka adds a NUL to the metadata that it commits, as when a script copies a group's offsets.
        version, _, rest = metadata.removeprefix(_PREFIX).rstrip("\0").partition(":")
        check_version(int(version), VERSION, "The commit metadata")
        checksum, text = rest.split(":")
        body = base64.b64decode(text, validate=True)
        if zlib.crc32(body) != int(checksum, 16):
            raise ValueError("wrong checksum")
        return msgspec.msgpack.decode(body, type=Summary)
    except (ValueError, msgspec.DecodeError) as error:
        raise Unreadable(f"The commit metadata is damaged ({error}).") from None


def summary_if_readable(metadata: str) -> Summary | None:
    """None also if it is damaged or of a later version. The partition's own task reports that as it takes over."""
    try:
        return decode_summary(metadata)
    except Unreadable:
        return None


def decode(summary: Summary, detail: bytes) -> Progress:
    progress = Progress(summary.position, parked=summary.parked, timers_due=summary.timers_due)
    try:
        if detail:
            _add_detail(progress, detail)
        if (progress.offset, progress.unfinished) != (summary.offset, summary.unfinished):
            raise ValueError("its gaps do not match its summary")
    except (ValueError, zlib.error, msgspec.DecodeError) as error:
        raise Unreadable(f"The stored progress is damaged ({error}).") from None
    return progress


def _add_detail(progress: Progress, detail: bytes) -> None:
    found = msgspec.msgpack.decode(zlib.decompressobj(-15).decompress(detail, _MAX_BYTES), type=_Detail)
    edges = list(accumulate(found.edges))
    stamps = zip(accumulate(found.times), accumulate(found.stamps), strict=True)
    progress.gaps = list(zip(edges[::2], edges[1::2], strict=True))
    progress.stamps = dict(zip(accumulate(found.offsets), stamps, strict=True))
    progress.time, progress.high, progress.periods = found.time, found.high, found.periods
    progress.waiting = found.waiting
    progress.upstream = {origin: (watermark, state, read) for origin, watermark, state, read in found.upstream}


def spill_key(topic: str, partition: int, chunk: int | str) -> bytes:
    return f"{VERSION} {topic} {partition} {chunk}".encode()

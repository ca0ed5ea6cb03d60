"""The records of the controls topic. Each is in force until a tombstone follows it, except a `RetryNow`."""

from hashlib import blake2b
from typing import Annotated, Literal, TypeAlias

import msgspec

from asyncstreams._broker.protocol import Partition
from asyncstreams._formats import Unreadable, check_version

VERSION = 1
_TENANT = b"pause tenant "

Option: TypeAlias = Literal["concurrency", "rate", "timeout"]
OPTIONS: tuple[Option, ...] = ("concurrency", "rate", "timeout")
_Positive: TypeAlias = Annotated[float, msgspec.Meta(gt=0)]


class Selector(msgspec.Struct, frozen=True):
    kind: Literal["app", "key", "tenant", "step", "topic"]
    name: str = ""
    keys: tuple[bytes, ...] = ()  # One key, as each of the app's inputs would write it.


class Rate(msgspec.Struct, frozen=True):
    amount: _Positive
    per: _Positive
    scope: Literal["app", "worker"]


class Place(msgspec.Struct, frozen=True):
    """One record. Its timestamp tells it from another at that offset of a topic that was made again."""

    topic: str  # For a replayed dead letter, the replay topic.
    number: int
    offset: int
    timestamp: int

    @property
    def partition(self) -> Partition:
        return Partition(self.topic, self.number)


class _Record(msgspec.Struct, frozen=True, tag_field="kind", omit_defaults=True):
    at: int  # Epoch milliseconds.


class Pause(_Record, frozen=True, tag="pause"):
    selector: Selector
    reason: str = ""


class Override(_Record, frozen=True, tag="set"):
    """Has one of the three options."""

    step: str
    concurrency: Annotated[int, msgspec.Meta(gt=0, lt=2**31)] | None = None
    rate: Rate | None = None
    timeout: _Positive | None = None
    reason: str = ""

    @property
    def option(self) -> Option:
        return "concurrency" if self.concurrency else "rate" if self.rate else "timeout"


class RetryNow(_Record, frozen=True, tag="retry"):
    selector: Selector


class Skip(_Record, frozen=True, tag="skip"):
    id: str
    keys: tuple[bytes, ...]
    ends: dict[str, list[int]]  # The end of each partition when it was asked for. It takes no later record.
    reason: str = ""

    def end_of(self, partition: Partition) -> int:
        ends = self.ends.get(partition.topic, [])
        return ends[partition.number] if partition.number < len(ends) else 0


class Answer(_Record, frozen=True, tag="answer"):
    """A worker's answer to a skip: the record that it would take, or the partitions that have none."""

    skip: str
    id: str  # New for each attempt to write it, or compaction could put a later answer first.
    record: Place | None = None
    none_in: tuple[tuple[str, int], ...] = ()


Record: TypeAlias = Pause | Override | RetryNow | Skip | Answer


class _Versioned(msgspec.Struct):
    version: int


class _Envelope(_Versioned):
    control: Record


def key_of(record: Record) -> bytes:
    match record:
        case Pause():
            return pause_key(record.selector)
        case Override():
            return override_key(record.step, record.option)
        case Skip():
            return f"skip {record.id}".encode()
        case Answer():
            return f"answer {record.skip} {record.id}".encode()
        case RetryNow():
            return b"retry"


def pause_key(selector: Selector) -> bytes:
    if selector.kind == "key":
        return b"pause key " + blake2b(msgspec.json.encode(selector.keys), digest_size=16).hexdigest().encode()
    return b"pause app" if selector.kind == "app" else f"pause {selector.kind} {selector.name}".encode()


def override_key(step: str, option: Option) -> bytes:
    return f"set {option} {step}".encode()


def tenant_of(key: bytes) -> str | None:
    """The tenant whose pause has this key."""
    return key.removeprefix(_TENANT).decode(errors="replace") if key.startswith(_TENANT) else None


def encode(record: Record) -> bytes:
    return msgspec.json.encode(_Envelope(VERSION, record), order="deterministic")


def decode(data: bytes) -> Record:
    try:
        check_version(msgspec.json.decode(data, type=_Versioned).version, VERSION, "The control")
        return msgspec.json.decode(data, type=_Envelope).control
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise Unreadable(f"The control is damaged: {error}") from None

"""What workers tell each other in a rebalance. Releases meet here during a rolling deploy."""

import zlib
from contextlib import suppress

import msgspec

VERSION = 1


class Subscription(msgspec.Struct):
    """From each member to the leader."""

    version: int
    fingerprint: str  # Workers hold tasks together only if theirs are equal.
    started: int
    units: list[list[list[str]]]  # For each stage, its groups of topics whose partitions go together.
    owned: list[tuple[str, int]]
    generation: int
    advertise: str | None

    @property
    def gist(self) -> str:
        """Kafka hands a static member that restarts its old terms. They still hold only if this is unchanged."""
        return f"{zlib.crc32(encode([self.fingerprint, self.units, self.advertise])):08x}"


class Assignment(msgspec.Struct):
    """From the leader to each member."""

    version: int
    standby: bool
    counts: dict[str, int]
    owners: dict[str, list[int]]  # For each task's topic, the index in `workers` of each partition's owner.
    workers: list[str | None]  # What each advertises.
    answers: str = ""  # The `gist` of the offer that these terms were made for.


encode = msgspec.json.Encoder().encode


def decode_subscription(data: bytes) -> Subscription | None:
    """None for a member that this release cannot work with. It is told to stand by."""
    try:
        offer = msgspec.json.decode(data, type=Subscription)
    except (ValueError, msgspec.DecodeError):
        return None
    return offer if offer.version == VERSION else None


def decode_assignment(data: bytes) -> Assignment:
    with suppress(ValueError, msgspec.DecodeError):
        if (terms := msgspec.json.decode(data, type=Assignment)).version == VERSION:
            return terms
    return Assignment(VERSION, standby=True, counts={}, owners={}, workers=[])

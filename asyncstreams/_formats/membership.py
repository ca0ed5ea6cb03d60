"""What workers tell each other in a rebalance. Releases meet here during a rolling deploy.

The first release ignores `Holdings`, `Moves` and `queries`, and leaves them out of what it writes.
"""

import zlib
from contextlib import suppress
from typing import TypeAlias

import msgspec

VERSION = 1

TaskName: TypeAlias = tuple[str, int]


class Holdings(msgspec.Struct, omit_defaults=True):
    """What a member has of each task, and what it can take on."""

    kept: list[TaskName] = []  # These run on through this rebalance, so they must not move in it.
    warm: list[TaskName] = []  # It runs these, or its copy of their state has caught up.
    copies: list[TaskName] = []  # It follows the changelogs of these.
    stateful: list[int] = []  # The stages in which its tasks have state.
    standby_replicas: int = 0
    leaving: bool = False  # It will stop once its successors have caught up.


class Moves(msgspec.Struct, omit_defaults=True):
    """A member's part in the moves that are under way."""

    follow: list[TaskName] = []  # It keeps a copy of the state of these.
    awaited: list[TaskName] = []  # Those among them that it gets after catching up. It then starts a rebalance.
    release: list[TaskName] = []  # It suspends and commits these before its next join.
    again: bool = False  # Some member has tasks to release, so all join again without waiting for a heartbeat.
    stay: bool = False  # It is leaving, and its successors have yet to catch up.
    cooperative: bool = False  # Any member that may lead next will leave kept tasks where they are.


class Subscription(msgspec.Struct, omit_defaults=True):
    """From each member to the leader."""

    version: int
    fingerprint: str  # Workers hold tasks together only if theirs are equal.
    started: int
    units: list[list[list[str]]]  # For each stage, its groups of topics whose partitions go together.
    owned: list[TaskName]
    generation: int
    advertise: str | None
    holdings: Holdings | None = None
    queries: str = ""  # The HOST:PORT at which it answers queries.

    @property
    def gist(self) -> str:
        """Kafka hands a static member that restarts its old terms. They still hold only if this is unchanged."""
        return self.first_gist + self.queries

    @property
    def first_gist(self) -> str:
        """The gist as a leader of the first release works it out."""
        return f"{zlib.crc32(encode([self.fingerprint, self.units, self.advertise])):08x}"


class Assignment(msgspec.Struct, omit_defaults=True):
    """From the leader to each member."""

    version: int
    standby: bool
    counts: dict[str, int]
    owners: dict[str, list[int]]  # For each task's topic, the index in `workers` of each partition's owner.
    workers: list[str | None]  # What each advertises.
    answers: str = ""  # The `gist` of the offer that these terms were made for.
    moves: Moves | None = None
    # Where each of `workers` answers queries: "" if nowhere, and None for the first release. Empty if no member does.
    queries: list[str | None] = []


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

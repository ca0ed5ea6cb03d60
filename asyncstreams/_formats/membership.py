"""What workers tell each other in a rebalance. Releases meet here during a rolling deploy."""

import msgspec

VERSION = 1


class Offer(msgspec.Struct):
    """From each member to the leader."""

    version: int
    fingerprint: str  # Workers hold tasks together only if theirs are equal.
    started: int
    units: list[list[list[str]]]  # For each stage, its groups of topics whose partitions go together.
    owned: list[tuple[str, int]]
    generation: int
    advertise: str | None


class Terms(msgspec.Struct):
    """From the leader to each member."""

    version: int
    standby: bool
    counts: dict[str, int]
    owners: dict[str, list[int]]  # For each task's topic, the index in `workers` of each partition's owner.
    workers: list[str | None]  # What each advertises.


encode = msgspec.json.Encoder().encode


def decode_offer(data: bytes) -> Offer | None:
    try:
        return msgspec.json.decode(data, type=Offer)
    except msgspec.DecodeError:
        return None


def decode_terms(data: bytes) -> Terms:
    try:
        return msgspec.json.decode(data, type=Terms)
    except msgspec.DecodeError:
        return Terms(VERSION, standby=True, counts={}, owners={}, workers=[])

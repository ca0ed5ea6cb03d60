"""The manifest: what an app has stored, so that a deploy that cannot use it is stopped."""

from collections.abc import Mapping

import msgspec

from asyncstreams._formats import Unreadable, check_version

VERSION = 1
KEY = b"manifest"
# Starts the token of a topic whose keys are in canonical form. The first release keeps tokens, and drops other fields.
CANONICAL = "canonical-"


class Entry(msgspec.Struct, frozen=True):
    shape: str  # What the rows mean, such as "store" or "tumbling size=60000 grace=0".
    partitions: int
    token: str  # New whenever the topic is, so that a local copy of an older one is never trusted.
    source: str = ""  # For parked records, the input that they came from.
    left: int | msgspec.UnsetType = msgspec.UNSET  # When a deploy that does not use this changelog started.

    @property
    def has_canonical_keys(self) -> bool:
        return self.token.startswith(CANONICAL)


class Manifest(msgspec.Struct):
    version: int
    topics: dict[str, Entry]


class _Versioned(msgspec.Struct):
    version: int


def encode(topics: dict[str, Entry]) -> bytes:
    return msgspec.json.encode(Manifest(VERSION, topics), order="deterministic")


def decode(data: bytes) -> dict[str, Entry]:
    try:
        check_version(msgspec.json.decode(data, type=_Versioned).version, VERSION, "The manifest")
        return msgspec.json.decode(data, type=Manifest).topics
    except (ValueError, msgspec.DecodeError) as error:
        raise Unreadable(f"The manifest is damaged: {error}") from None


def encode_source_id(topic: str, topic_id: str) -> tuple[bytes, bytes]:
    """The key and value that note the first id that a source was seen with."""
    return f"{VERSION} {topic}".encode(), topic_id.encode()


def decode_source_ids(records: Mapping[bytes, bytes]) -> dict[str, str]:
    found = {}
    for key, value in records.items():
        version, _, topic = key.decode(errors="replace").partition(" ")
        check_version(int(version) if version.isdecimal() else None, VERSION, "The id of a source")
        found[topic] = value.decode(errors="replace")
    return found

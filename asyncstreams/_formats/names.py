"""The names of internal topics and transactional ids, and the ids of records."""

from hashlib import blake2b
from typing import Final

_new_id: Final = blake2b(digest_size=16).copy  # Quicker than setting a hash up each time.


def changelog(group: str, name: str) -> str:
    return f"{group}.{name}.changelog"


def repartition(group: str, name: str) -> str:
    return f"{group}.{name}.repartition"


def parked(group: str, topic: str) -> str:
    return f"{group}.{topic}.parked"


def checkpoints(group: str, topic: str) -> str:
    return f"{group}.{topic}.checkpoints"


def replay(group: str, topic: str) -> str:
    return f"{group}.{topic}.replay"


def replayed(group: str) -> str:
    return f"{group}.replayed"


def manifest(group: str) -> str:
    return f"{group}.manifest"


def source_ids(group: str) -> str:
    """It ends as a manifest does, so that no release takes it for a source that matches a pattern."""
    return f"{group}.source-ids.manifest"


def controls(group: str) -> str:
    """It ends as a manifest does, for the same reason."""
    return f"{group}.controls.manifest"


def reports(group: str) -> str:
    """It ends as a manifest does, for the same reason."""
    return f"{group}.workers.manifest"


def progress(group: str) -> str:
    return f"{group}.progress"


def is_internal(group: str, topic: str) -> bool:
    """Whether the topic is named like one of the group's own."""
    kinds = (".changelog", ".repartition", ".parked", ".replay", ".replayed", ".manifest", ".progress")
    return topic.startswith(f"{group}.") and topic.endswith((*kinds, ".checkpoints"))


def transactional_id(group: str, topic: str, partition: int) -> str:
    return f"{group}.{topic}.{partition}"


def replay_transactional_id(group: str) -> str:
    return f"{group}.replay"


def origin(topic: str, partition: int) -> int:
    """How a task signs its watermarks."""
    return int.from_bytes(blake2b(f"{topic} {partition}".encode(), digest_size=8).digest())


def record_id(group: str, topic: str, partition: int, offset: int, topic_id: str = "") -> bytes:
    """`topic_id` is given only for a topic that was made again."""
    place = f"{group} {topic} {partition} {offset}"
    return _id_of((f"{place} {topic_id}" if topic_id else place).encode())


def child_id(parent: bytes, path: bytes) -> bytes:
    return _id_of(parent + path) if path else parent


def row_id(topic: str, partition: int, key: bytes, slot: bytes, value: bytes) -> bytes:
    """The id of what follows when a stored row falls due. `topic` is the row's changelog."""
    head = f"{topic} {partition} {len(key)} {len(slot)} ".encode()
    return _id_of(head + key + slot + value)


def _id_of(data: bytes) -> bytes:
    digest = _new_id()
    digest.update(data)
    return digest.digest()

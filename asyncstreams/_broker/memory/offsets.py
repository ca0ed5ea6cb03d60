"""One group's committed offsets, and those that open transactions hold back."""

import itertools
from collections.abc import Callable, Mapping
from typing import NamedTuple

from asyncstreams._broker.protocol import Committed, MetadataTooLarge, Partition


class _Written(NamedTuple):
    order: int
    committed: Committed


class Offsets:
    def __init__(self, metadata_limit: int) -> None:
        self.on_store: Callable[[Partition, Committed], object] = lambda *_: None  # Told of each that takes effect.
        self._metadata_limit = metadata_limit
        self._order = itertools.count()
        self._stored: dict[Partition, _Written] = {}
        self._pending: dict[str, dict[Partition, _Written]] = {}

    def get(self, partition: Partition) -> Committed | None:
        written = self._stored.get(partition)
        return written.committed if written else None

    def is_pending(self, partition: Partition) -> bool:
        return any(partition in pending for pending in self._pending.values())

    def set(self, partition: Partition, committed: Committed) -> None:
        self._store(partition, _Written(next(self._order), committed))

    def commit(self, offsets: Mapping[Partition, Committed], transaction: str | None = None) -> None:
        """As in Kafka, each partition is judged alone: those that fit are written even if another is refused."""
        oversized = []
        for partition, committed in offsets.items():
            if len(committed.metadata.encode("utf-16-le")) // 2 > self._metadata_limit:
                oversized.append(str(partition))
            elif transaction is None:
                self.set(partition, committed)
            else:
                self._pending.setdefault(transaction, {})[partition] = _Written(next(self._order), committed)
        if oversized:
            raise MetadataTooLarge(f"the metadata of {', '.join(oversized)} is over {self._metadata_limit} characters")

    def write_marker(self, transaction: str, *, commit: bool) -> None:
        pending = self._pending.pop(transaction, {})
        if commit:
            for partition, written in pending.items():
                # The offset that was sent last wins, whichever was committed last.
                self._store(partition, max(written, self._stored.get(partition, written)))

    def forget(self, topic: str | None = None) -> None:
        """Drops the offsets of one topic, or of all."""
        for offsets in (self._stored, *self._pending.values()):
            for partition in [partition for partition in offsets if topic in (None, partition.topic)]:
                del offsets[partition]

    def _store(self, partition: Partition, written: _Written) -> None:
        self._stored[partition] = written
        self.on_store(partition, written.committed)

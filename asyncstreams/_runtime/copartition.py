"""Notices when the inputs of a join put the same key in different partitions.

Equal partition counts are not enough: Java hashes keys with murmur2, and librdkafka by default with CRC32. Two
inputs that use the same hash join correctly, whichever it is, so the first keys of each are tried against both.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable
from typing import TYPE_CHECKING

from asyncstreams._api.errors import AsyncStreamsError
from asyncstreams._formats.names import murmur2
from asyncstreams._runtime.failures import show_key
from asyncstreams._runtime.reader import Reader

if TYPE_CHECKING:
    from asyncstreams._runtime.task import Task

_HASHES: dict[str, Callable[[bytes], int]] = {"murmur2": murmur2, "CRC32": zlib.crc32}
_KEYS_CHECKED = 200
_CERTAIN = 10_000  # The odds against so many keys fitting a hash by chance.
_FIX = (
    "Repartition the stream with key_by, read the table with global_table, "
    "or give all producers the same partitioner (murmur2_random in librdkafka)."
)


class CopartitionCheck:
    def __init__(self, task: Task) -> None:
        self._task = task
        self._count = task.commons.topics.layout.counts[task.id.topic]
        inputs = [reader for reader in task.readers if not reader.feed.replays]
        self._keys: dict[Reader, set[bytes]] = {reader: set() for reader in inputs}
        self._fitting = {reader: ["murmur2"] if reader.is_repartition else list(_HASHES) for reader in inputs}

    def check(self, reader: Reader, key: bytes) -> None:
        keys = self._keys.get(reader)
        if keys is None or key in keys or len(keys) >= _KEYS_CHECKED or len(self._keys) < 2:
            return
        keys.add(key)
        fitting = [name for name in self._fitting[reader] if _HASHES[name](key) % self._count == self._task.number]
        if "murmur2" in self._fitting[reader] and "murmur2" not in fitting:
            message = "%s is not partitioned by murmur2, so a join is right only if its other side is the same. %s"
            self._task.commons.warn_rarely((CopartitionCheck, reader.feed.topic), message, reader.feed.topic, _FIX)
        self._fitting[reader] = fitting
        for other, names in self._fitting.items():
            for sure, unsure in ((other, reader), (reader, other)):
                known = self._fitting[sure]
                certain = sure.is_repartition or self._count ** len(self._keys[sure]) > _CERTAIN
                if certain and known and not set(fitting) & set(names):
                    raise AsyncStreamsError(
                        f"{sure.feed.topic} is partitioned by {known[0]} and {unsure.feed.topic} is not, so a join "
                        f"of them would miss matches (seen at key {show_key(key)} in {reader.partition}). {_FIX}"
                    )

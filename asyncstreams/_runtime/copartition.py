"""Notices when the inputs of a join put the same key in different partitions.

Equal partition counts are not enough: Java hashes keys with murmur2, and librdkafka by default with CRC32. Two
inputs that use the same hash join correctly, whichever it is, so the first keys of each are tried against both.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterable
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
_SAME_PARTITIONER = "give its producers the partitioner murmur2_random, and write its records again"


def _fix(odd: Reader, inputs: Iterable[Reader]) -> str:
    """What to do about an input that is not partitioned by murmur2."""
    topic = odd.feed.topic
    if not odd.is_table:
        return f"Put key_by on the stream from {topic}, or {_SAME_PARTITIONER}."
    fix = f"Read {topic} with global_table, or {_SAME_PARTITIONER}."
    if any(reader.is_repartition for reader in inputs):
        return f"{fix} The stream is right as it is: a repartition always goes by murmur2."
    return fix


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
            message = "%s is not partitioned by murmur2, so a join is right only if its other side is the same."
            topic = reader.feed.topic
            self._task.commons.warn_rarely(
                (CopartitionCheck, topic), message + " If not: %s", topic, _fix(reader, self._keys)
            )
        self._fitting[reader] = fitting
        for other, names in self._fitting.items():
            for sure, unsure in ((other, reader), (reader, other)):
                known = self._fitting[sure]
                certain = sure.is_repartition or self._count ** len(self._keys[sure]) > _CERTAIN
                if certain and known and not set(fitting) & set(names):
                    fix = _fix(unsure if known[0] == "murmur2" else sure, self._keys)
                    raise AsyncStreamsError(
                        f"{sure.feed.topic} is partitioned by {known[0]} and {unsure.feed.topic} is not, so a join "
                        f"of them would miss matches (seen at key {show_key(key)} in {reader.partition}). {fix}"
                    )

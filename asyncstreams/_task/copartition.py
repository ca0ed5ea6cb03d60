"""Notices when the inputs of a join put the same key in different partitions.

Equal partition counts are not enough: Java hashes keys with murmur2, and librdkafka by default with CRC32. Two
inputs that use the same hash join correctly, whichever it is, so the first keys of each are tried against both.
"""

import zlib
from collections.abc import Callable, Iterable

from asyncstreams._api.errors import AsyncStreamsError
from asyncstreams._core.inputs import InputQueue
from asyncstreams._core.task import Task
from asyncstreams._formats.partitioner import murmur2
from asyncstreams._operators.warnings import Warnings
from asyncstreams._task.failures import show_key
from asyncstreams._topics.layout import Layout

_HASHES: dict[str, Callable[[bytes], int]] = {"murmur2": murmur2, "CRC32": zlib.crc32}
_KEYS_CHECKED = 200
_CERTAIN = 10_000  # The odds against so many keys fitting a hash by chance.
_SAME_PARTITIONER = "give its producers the partitioner murmur2_random, and write its records again"


def _fix(odd: InputQueue, inputs: Iterable[InputQueue]) -> str:
    """What to do about an input that is not partitioned by murmur2."""
    topic = odd.origin.topic
    if not odd.is_table:
        return f"Put key_by on the stream from {topic}, or {_SAME_PARTITIONER}."
    fix = f"Read {topic} with global_table, or {_SAME_PARTITIONER}."
    if any(queue.is_repartition for queue in inputs):
        return f"{fix} The stream is right as it is: a repartition always goes by murmur2."
    return fix


class CopartitionCheck:
    def __init__(self, task: Task, layout: Layout, warnings: Warnings) -> None:
        self._number = task.number
        self._warnings = warnings
        self._count = layout.counts[task.id.topic]
        inputs = [queue for queue in task.queues if not queue.replays]
        self._keys: dict[InputQueue, set[bytes]] = {queue: set() for queue in inputs}
        self._fitting = {queue: ["murmur2"] if queue.is_repartition else list(_HASHES) for queue in inputs}

    def check(self, queue: InputQueue, key: bytes) -> bool:
        """Says whether it wants to see more keys."""
        keys = self._keys.get(queue)
        if keys is None or key in keys or len(keys) >= _KEYS_CHECKED or len(self._keys) < 2:
            return len(self._keys) > 1
        keys.add(key)
        self._compare(queue, key)
        return any(len(seen) < _KEYS_CHECKED for seen in self._keys.values())

    def _compare(self, queue: InputQueue, key: bytes) -> None:
        fitting = [name for name in self._fitting[queue] if _HASHES[name](key) % self._count == self._number]
        if "murmur2" in self._fitting[queue] and "murmur2" not in fitting:
            message = "%s is not partitioned by murmur2, so a join is right only if its other side is the same."
            topic = queue.origin.topic
            self._warnings.rarely((CopartitionCheck, topic), message + " If not: %s", topic, _fix(queue, self._keys))
        self._fitting[queue] = fitting
        for other, names in self._fitting.items():
            for sure, unsure in ((other, queue), (queue, other)):
                known = self._fitting[sure]
                certain = sure.is_repartition or self._count ** len(self._keys[sure]) > _CERTAIN
                if certain and known and not set(fitting) & set(names):
                    fix = _fix(unsure if known[0] == "murmur2" else sure, self._keys)
                    raise AsyncStreamsError(
                        f"{sure.origin.topic} is partitioned by {known[0]} and {unsure.origin.topic} is not, so a join "
                        f"of them would miss matches (seen at key {show_key(key)} in {queue.partition}). {fix}"
                    )

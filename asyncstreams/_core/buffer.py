"""The memory that unfinished records may take. A task may fill its even share, and more while the worker has room."""

from sys import getsizeof
from typing import Final

from asyncstreams._core.job import Job
from asyncstreams._state.keyed import KEY_COST

_ITEM_COST: Final = 280  # An item and its place in line, without its value.
_OUTPUT_COST: Final = 150
_FEW: Final = 4  # So many come of ordinary branches, and the count of records bounds them.
_LEAST_STATE = 1 << 20  # However small the cache, records may hold this much, or they could not run at once.


class Usage:
    def __init__(self, records: int = 0, size: int = 0, state: int = 0) -> None:
        self.records = records
        self.size = size  # Bytes of records, and of what `expansion` counts.
        self.state = state  # Bytes of state that the cache cannot evict, since a record needs it.
        self.expansion = 0  # Bytes of the items and outputs that records have made.

    def add(self, records: int, size: int, state: int, expansion: int) -> None:
        self.records += records
        self.size += size + expansion
        self.state += state
        self.expansion += expansion

    def is_below(self, limit: "Usage") -> bool:
        return self.records < limit.records and self.size < limit.size and self.state < limit.state


class Buffer:
    """A worker's."""

    def __init__(self, records: int, size: int, state: int) -> None:
        self.used = Usage()
        self.limit = Usage(records, size, max(state, _LEAST_STATE))
        self.share = self.limit

    def divide(self, tasks: int) -> None:
        limit = self.limit
        tasks = max(1, tasks)
        self.share = Usage(max(1, limit.records // tasks), max(1, limit.size // tasks), max(1, limit.state // tasks))


class BufferShare:
    """A task's."""

    def __init__(self, buffer: Buffer) -> None:
        self.buffer = buffer
        self.used = Usage()

    @property
    def has_room(self) -> bool:
        return self.used.is_below(self.buffer.share) or self.buffer.used.is_below(self.buffer.limit)

    @property
    def has_room_to_expand(self) -> bool:
        buffer = self.buffer
        return self.used.expansion < buffer.share.size or buffer.used.expansion < buffer.limit.size

    def add(self, job: Job) -> None:
        pinned = 0
        if (state := job.state) is not None:
            if not state.users:
                state.pinned = pinned = state.size - KEY_COST if job.buffered and not state.resident else 0
            state.users += 1
        self._count(int(job.buffered), job.size if job.buffered else 0, pinned, 0)

    def measure(self, job: Job) -> None:
        """Counts what a waiting job has made. Its present value stands for the others, whose sizes are unknown."""
        items = job.batched + (len(job.todo) if job.todo else 0)
        expansion = 0
        if items + len(job.outputs) > _FEW:
            expansion += items * (_ITEM_COST + getsizeof(job.item.value))
            expansion += job.output_size + len(job.outputs) * _OUTPUT_COST
        self._count(0, 0, 0, expansion - job.expansion)
        job.expansion = expansion

    def remove(self, job: Job) -> None:
        pinned = 0
        if (state := job.state) is not None:
            state.users -= 1
            if not state.users:
                pinned = state.pinned
        self._count(-int(job.buffered), -job.size if job.buffered else 0, -pinned, -job.expansion)

    def close(self) -> None:
        used = self.used
        self._count(-used.records, used.expansion - used.size, -used.state, -used.expansion)

    def _count(self, records: int, size: int, state: int, expansion: int) -> None:
        self.used.add(records, size, state, expansion)
        self.buffer.used.add(records, size, state, expansion)

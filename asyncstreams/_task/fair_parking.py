"""Which tenant's records leave a full buffer, and whose stay out of it.

The largest tenant gives way first, however many keys it has. It is then *overflowing*: its new records are parked as
they arrive, before they make any call, until it has caught up. Otherwise each would fill the buffer again, overtake
the parked ones, and perhaps make a call that parking would then repeat.

To park half of a large buffer holds the event loop for long. So a tenant that crowds the buffer is taken to be
overflowing when that is a quarter full, and then it seldom fills at all.
"""

from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from heapq import heapify, heappop, heappush
from itertools import islice

from asyncstreams._core.job import Job, Wait
from asyncstreams._core.task import Task
from asyncstreams._formats.rows import band_of
from asyncstreams._task.lane_moves import LaneMoves, must_stay
from asyncstreams._task.parked_queues import ParkedQueues

_MOST_OVERFLOWING = 1000
_FAR_FEWER = 8
_LARGE = 16  # A tenant overflows only if it has one in so many of the records.
_SAMPLE = 256
_LEAST_SAMPLED = 4
_IN_LINE = (Wait.SLOT, Wait.GATE, Wait.TENANT, Wait.BUCKET, Wait.ROOM)


class FairParking:
    def __init__(self, task: Task, stored: ParkedQueues, moves: LaneMoves) -> None:
        self.overflowing: dict[int, None] = {}  # By band.
        self._task = task
        self._until_sample = 0  # In records.
        self._stored = stored
        self._moves = moves

    def turns_away(self, job: Job) -> bool:
        """Whether a new record goes straight to a queue."""
        self._until_sample -= 1
        if self._until_sample <= 0 and self._is_crowded():
            self._find_large_tenants()
        if not self.overflowing or job.record is None or job.state is None or job.recalled is not None:
            return False
        if self._task.recovering:  # Its key's next record would go ahead of the queue.
            return False
        self.learn_tenant(job)
        return band_of(job.tenant_name) in self.overflowing and self._stored.fits(job)

    def learn_tenant(self, job: Job) -> None:
        """For a record that has not had its turn."""
        if job.operator is self._stored.input_of(job).source:
            with suppress(Exception):  # It is decoded again in its lane, where the error policy applies.
                job.operator.apply(job, job.item.child(job.item.value, b""))

    def caught_up(self, band: int) -> None:
        if not self._is_crowded():
            self.overflowing.pop(band, None)

    def all_caught_up(self) -> None:
        if not self._is_crowded():
            self.overflowing.clear()

    def make_room(self, is_enough: Callable[[], bool], is_some: Callable[[], bool]) -> None:
        """Records that would repeat a call are parked only if the others have freed next to nothing."""
        self._park(is_enough, repeat_calls=False)
        self._park(is_some, repeat_calls=True)

    def _is_crowded(self) -> bool:
        own = self._task.buffer.used
        buffer = self._task.buffer.buffer
        if 4 * own.records >= buffer.share.records and 4 * buffer.used.records >= buffer.limit.records:
            return True
        return 4 * own.size >= buffer.share.size and 4 * buffer.used.size >= buffer.limit.size

    def _find_large_tenants(self) -> None:
        """Only records that wait for their first call count. Those that are under way are no backlog."""
        records = self._task.buffer.used.records
        self._until_sample = records // _LARGE
        stride = 1 + records // _SAMPLE
        ledgers = (queue.tracker.unfinished.values() for queue in self._task.queues)
        sample = [job for ledger in ledgers for job in islice(ledger, 0, None, stride)]
        counts = Counter(job.tenant.name for job in sample if job.tenant is not None and job.is_untouched)
        least = max(_LEAST_SAMPLED, len(sample) / _LARGE, max(counts.values(), default=0) / 2)
        self._note_overflowing([name for name, count in counts.items() if count >= least])

    def _note_overflowing(self, names: list[str]) -> None:
        self.overflowing |= dict.fromkeys(map(band_of, names))
        while len(self.overflowing) > _MOST_OVERFLOWING:
            del self.overflowing[next(iter(self.overflowing))]

    def _park(self, is_enough: Callable[[], bool], *, repeat_calls: bool) -> None:
        if is_enough():
            return
        lanes = self._moves.lanes(loaded=False)
        total = sum(map(len, lanes))
        parked: Counter[str | None] = Counter()

        def park(lane: list[Job]) -> int:
            too_large = (at + 1 for at, job in enumerate(lane) if not self._stored.fits(job))
            first = max([first_to_leave(lane[0], repeat_calls=repeat_calls), *too_large])
            if not any(job.record is not None for job in lane[first:]):
                return 0
            self._moves.park(lane, first)
            parked[tenant_of(lane)] += len(lane) - first
            return len(lane) - first

        take_from_largest(lanes, park, is_enough)
        self._note_overflowing([name for name, count in parked.items() if name is not None and count >= total / _LARGE])


def tenant_of(lane: list[Job]) -> str | None:
    return next((job.tenant.name for job in lane if job.tenant is not None), None)


def first_to_leave(head: Job, *, repeat_calls: bool) -> int:
    """Like `must_stay`, but a record that only waits for its tenant's turn may leave too."""
    if head.waits_for is Wait.PARTS and head.is_untouched:
        return 0
    is_in_line = head.waits_for in _IN_LINE and head.record is not None and head.call is None and not head.underway
    return 0 if is_in_line and (repeat_calls or head.is_untouched) else must_stay(head)


def take_from_largest(lanes: list[list[Job]], take: Callable[[list[Job]], int], is_enough: Callable[[], bool]) -> None:
    """Offers `take` the lanes of whichever tenant has the most jobs left. It says how many it has taken.

    A tenant's longest lane goes first, and among equals its newest. If the largest tenant's jobs must stay, one
    with far fewer keeps its own too: it is the one that the room is for.
    """
    by_tenant: defaultdict[str | None, list[list[Job]]] = defaultdict(list)
    for lane in sorted(lanes, key=lambda lane: (len(lane), lane[0].since)):
        by_tenant[tenant_of(lane)].append(lane)
    heap = [(-sum(map(len, own)), at, own) for at, own in enumerate(by_tenant.values())]
    heapify(heap)
    staying = 0
    while heap and not is_enough():
        size, at, own = heappop(heap)
        if -size <= staying // _FAR_FEWER:
            return
        size += take(own.pop())
        if own:
            heappush(heap, (size, at, own))
        else:
            staying = max(staying, -size)

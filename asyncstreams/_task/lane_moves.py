"""Takes the end of a lane, or all of it, out of memory."""

from asyncstreams._core.job import Job, Wait
from asyncstreams._core.task import Task
from asyncstreams._formats.attempts import Waiting
from asyncstreams._task.attempts import StoredAttempts
from asyncstreams._task.context import Capacity
from asyncstreams._task.parked_queues import ParkedQueues


class LaneMoves:
    """A job that leaves may be waiting at a gate or in `Limit.take`, so call `settle` after the last of them."""

    def __init__(self, capacity: Capacity, task: Task, stored: ParkedQueues, attempts: StoredAttempts) -> None:
        self.loaded: dict[int, Job] = {}  # The jobs of records that are stored in a queue.
        self._retry_timers = capacity.runners.retry_timers
        self._capacity = capacity
        self._has_dropped_a_call = False
        self._task = task
        self._stored = stored
        self._attempts = attempts

    def lanes(self, *, loaded: bool) -> list[list[Job]]:
        jobs = [job for job in (*self._task.jobs(), *self.loaded.values()) if job.state is not None]
        followers = {job.behind for job in (*jobs, *self._task.leftovers)}
        lanes = (lane_from(job) for job in jobs if job not in followers)
        return [lane for lane in lanes if any(each.ledger is self.loaded for each in lane) == loaded]

    def park(self, lane: list[Job], first: int) -> None:
        """Moves the jobs from `first` on to their key's queue."""
        self._stored.prepend(lane[0], lane[first:], self.drop(lane, first))

    def drop(self, lane: list[Job], first: int) -> Waiting | None:
        """Takes jobs off the end of a lane as if they had never been admitted. Returns the attempts of the first."""
        if first == len(lane):
            return None
        self._task.lanes.cut(lane[0].lane, lane[first - 1] if first else None)
        for job in lane[first:]:
            job.roll_back(0)
            job.dropped = True
            job.behind = None
            self._task.unlist(job)
        self._retry_timers.cancel(lane[first])
        if lane[first].waits_for is Wait.TOKENS:
            self._has_dropped_a_call = True
            lane[first].ledger = {}
            self._task.adopt(lane[first])
        return self._attempts.forget(lane[first])

    def settle(self) -> None:
        self._capacity.limits.purge()
        if self._has_dropped_a_call:
            self._has_dropped_a_call = False
            self._capacity.runners.interrupt_dead()


def lane_from(head: Job) -> list[Job]:
    lane = [head]
    while lane[-1].behind is not None:
        lane.append(lane[-1].behind)
    return lane


def must_stay(head: Job) -> int:
    """How many jobs of its lane cannot leave memory. A timer takes no room, so the job behind it keeps its own."""
    return 2 if head.record is None else 0 if head.stalled else 1

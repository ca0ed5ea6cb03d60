"""Cancels one record, wherever it is.

A job that has had its turn may be known to the scheduler, a gate, a batch, a timer or a runner, and all of them pass
over one that is dropped. So it is dropped, and a stand-in with none of its effects takes its place among the
unfinished. The dropped job stays ahead of the stand-in as a leftover until its call has ended, so that two calls of
one key never overlap.
"""

import asyncio
from collections.abc import Callable

from asyncstreams._core.job import Job, Operator, Wait
from asyncstreams._core.task import Task
from asyncstreams._operators.conclusion import Conclusion
from asyncstreams._task.context import Capacity

Conclude = Callable[[Job], Operator | None]


class Cancelling:
    def __init__(self, capacity: Capacity, task: Task) -> None:
        self._capacity = capacity
        self._task = task
        self._dropped: list[Job] = []

    def cancel(self, job: Job, conclude: Conclude) -> bool:
        if job.record is None or job.dead or not job.listed or isinstance(job.operator, Conclusion):
            return False
        if job.waits_for is Wait.LANE:
            conclude_in_turn(job, conclude)
            return True
        job.roll_back(0)
        self._replace(job, _stand_in(job, Conclusion(job, conclude)))
        self._capacity.runners.retry_timers.cancel(job)
        for part in job.operator.stand_ins(job) if job.operator else ():
            part.dropped = True  # Its call may end before it is interrupted, and must store no checkpoint.
        if job.call is not None and hasattr(job.call, "close"):
            job.call.close()
        if not self._dropped:
            asyncio.get_running_loop().call_soon(self._let_go)
        self._dropped.append(job)
        return True

    def _replace(self, job: Job, stand_in: Job) -> None:
        task = self._task
        job.ledger[job.entry] = stand_in  # In place, since a ledger is in the order of offsets.
        task.buffer.add(stand_in)
        if task.checkpoints is not None:
            task.checkpoints.of(stand_in)
        job.ledger = {job.entry: job}
        task.unlist(job)
        job.dropped = True
        job.behind = stand_in
        task.leftovers.add(job)
        if task.lanes.tails.get(job.lane) is job:
            task.lanes.tails[job.lane] = stand_in

    def _let_go(self) -> None:
        """This looks at every call and every gate, so it is done once for all that were cancelled together."""
        dropped, self._dropped = self._dropped, []
        runners = self._capacity.runners
        runners.interrupt_dead()
        self._capacity.limits.purge()
        calling = set(runners.calling())
        for job in dropped:
            if job not in calling:
                self._task.finish(job)


def conclude_in_turn(job: Job, conclude: Conclude) -> None:
    """For a job that has not had its turn."""
    job.operator = Conclusion(job, conclude)
    job.recalled = None


def _stand_in(job: Job, conclusion: Conclusion) -> Job:
    """Has the job's identity, its time and its place, and nothing that it has done."""
    other = Job(job.task, job.partition, job.record, conclusion, job.item, job.lane, job.ledger, job.entry)
    other.key = job.key
    other.state = job.state
    other.waits_for = Wait.LANE
    other.underway = True
    other.listed = True
    other.buffered = job.buffered
    other.size = job.size
    other.since = job.since
    other.behind = job.behind
    other.time = job.time
    other.stamp = job.stamp
    other.tenant = job.tenant
    other.seed = job.seed
    other.replayed = job.replayed
    other.letter = job.letter
    other.span = job.span
    return other

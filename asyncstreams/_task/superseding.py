"""`supersede=`: finishes the records that a newer one of their key has made needless.

It acts when records are fetched, and not when their turn comes. Records are admitted only as fast as they can run, so
a lane would seldom show that a newer one is on its way. Most superseded records thus never become jobs, and their
offsets are like the holes that compaction leaves.

Only a record that is still to finish supersedes another, and only one of its own partition. Kafka or a parked queue
holds it until then, so a key's last record runs whatever crashes. A replayed dead letter takes no part.
"""

import asyncio
from collections.abc import Callable, Mapping, Sequence

from asyncstreams._broker.protocol import Fetched, Incoming
from asyncstreams._core.inputs import InputQueue
from asyncstreams._core.job import Job, Wait
from asyncstreams._core.task import Task
from asyncstreams._operators.conclusion import Conclusion
from asyncstreams._operators.sources import Source
from asyncstreams._task.cancelling import Cancelling

Newest = dict[bytes | None, int]  # The offset of each key's newest record.


class Superseding:
    """`sources` has the task's topics that supersede, and `jobs` gives all of its unfinished jobs."""

    def __init__(
        self, task: Task, sources: Mapping[str, Source], cancelling: Cancelling, jobs: Callable[[], list[Job]]
    ) -> None:
        self._task = task
        self._sources = sources
        self._cancelling = cancelling
        self._jobs = jobs
        self._overtaken: set[Job] = set()  # Running records, which end at their first failure.
        self._parked: dict[str, Newest] = {}

    def covers(self, job: Job) -> bool:
        return job.partition.topic in self._sources and job.record is not None and job.letter is None

    def sift(self, queue: InputQueue, fetched: Fetched) -> Fetched:
        """Ends the older records of a fetch's keys, and returns the fetch without those among them that it holds."""
        if queue.partition.topic not in self._sources:
            return fetched
        records = queue.tracker.needed(fetched.records)
        newest: Newest = {record.key: record.offset for record in records}
        newest.pop(None, None)
        if not newest:
            return fetched
        self._end_older(queue.partition.topic, newest)
        if queue.inbox and queue.inbox[-1].key in newest:
            queue.head = None
        queue.inbox[:] = self._without_older(queue, queue.inbox, newest)
        return fetched._replace(records=self._without_older(queue, records, newest))

    def parked(self, job: Job) -> None:
        """A record has joined its key's queue, of which some may have come back since it was fetched."""
        if self._task.lanes.is_busy(job.lane):
            if not self._parked:
                asyncio.get_running_loop().call_soon(self._end_older_than_parked)
            self._parked.setdefault(job.partition.topic, {})[job.key] = job.entry

    def postponed(self, job: Job) -> None:
        if job in self._overtaken and job.waits_for in (Wait.RETRY, Wait.BATCH, Wait.PARTS):
            self._overtaken.remove(job)
            self._cancelling.cancel(job, self.conclude)

    def conclude(self, job: Job) -> None:
        self._sources[job.partition.topic].superseded += 1

    def _without_older(self, queue: InputQueue, records: Sequence[Incoming], newest: Newest) -> list[Incoming]:
        task = self._task
        kept = [record for record in records if record.offset >= newest.get(record.key, 0)]
        self._sources[queue.partition.topic].superseded += len(records) - len(kept)
        task.finished += len(records) - len(kept)
        if task.checkpoints is not None and queue.recovering:  # An earlier owner may have begun them.
            for record in records:
                if record.offset < newest.get(record.key, 0) and (job := queue.open(task, record)):
                    task.checkpoints.finished(job)
        return kept

    def _end_older_than_parked(self) -> None:
        parked, self._parked = self._parked, {}
        for topic, newest in parked.items():
            self._end_older(topic, newest)

    def _end_older(self, topic: str, newest: Newest) -> None:
        if self._task.closed or self._task.lanes.tails.keys().isdisjoint(newest):
            return
        jobs = [job for job in self._jobs() if job.lane in newest]
        ahead = {job.behind: job for job in jobs}
        self._overtaken = {job for job in self._overtaken if job.listed}
        for job in jobs:
            is_older = job.record is not None and job.record.offset < newest[job.lane]
            if is_older and job.partition.topic == topic and self.covers(job):
                self._end(job, ahead)

    def _end(self, job: Job, ahead: dict[Job | None, Job]) -> None:
        if job.operator is None or isinstance(job.operator, Conclusion):  # It has nothing left to run.
            return
        before = ahead.get(job)
        if before is not None and self._can_leave_lane(job, before):
            ahead[job.behind] = before
            self._leave_lane(job, before)
        elif self._sources[job.partition.topic].cancels or not _is_running(job):
            if self._cancelling.cancel(job, self.conclude) and job.dropped and job.behind:
                ahead[job.behind.behind] = job.behind  # Its stand-in.
        else:
            self._overtaken.add(job)

    def _can_leave_lane(self, job: Job, before: Job) -> bool:
        """A parked queue finishes from its head, and the timers before a record fire only on its behalf."""
        return job.buffered and before.record is not None and not self._task.holds

    def _leave_lane(self, job: Job, before: Job) -> None:
        """Finishes it out of turn, so that a key with a slow call and many records cannot fill the buffer."""
        task = self._task
        if job.behind is None:
            task.lanes.cut(job.lane, before)
        before.behind = job.behind
        job.behind = None
        task.unlist(job)
        job.state = None  # It may hold what the key's running record has yet to commit.
        self.conclude(job)
        task.finish(job)


def _is_running(job: Job) -> bool:
    """Whether it has begun a call, and is not waiting to try one again."""
    if job.operator is None or job.waits_for is Wait.RETRY:
        return False
    carrier = job.operator.carrier(job)
    if carrier.waits_for in (Wait.CALL, Wait.TOKENS, Wait.CHECKPOINT):
        return True
    return not job.is_untouched and job.retries_here is None and carrier.retries_here is None

"""Failed attempts that outlast the job that made them.

A job counts on the loop's clock, and knows its step and its item as objects. What is stored has wall times, the step's
name and the item's path. A record that comes back starts its stage again, and takes up a count when it reaches that
place. It may fail before it gets there, so the counts that lie ahead of it are stored again too.
"""

import asyncio
from collections.abc import Callable, Mapping, Sequence

from asyncstreams._api.durations import MAX_TIME
from asyncstreams._broker.protocol import Partition
from asyncstreams._calls.call import BRIEF_RETRIES, Call
from asyncstreams._calls.retries import EarlierError, kind_of, message_of
from asyncstreams._core.inputs import InputQueue
from asyncstreams._core.job import Job, RetryState
from asyncstreams._formats.attempts import Attempts, Waiting
from asyncstreams._formats.progress import Progress

_MOST_PLACES = 16
_MAX_MESSAGE = 200


class StoredAttempts:
    def __init__(self, queues: Sequence[InputQueue], calls: Sequence[Call], wall: Callable[[], int]) -> None:
        self._queues = queues
        self._steps = {call.name: call for call in reversed(calls)}
        self._wall = wall
        self._now = asyncio.get_running_loop().time
        self._waiting: dict[Job, Waiting] = {}  # A job that has finished stays until the next commit.
        self.unclaimed = sum(len(queue.tracker.recovered.waiting) for queue in queues)

    def of(self, job: Job) -> Waiting | None:
        return self._waiting.get(job)

    def forget(self, job: Job) -> Waiting | None:
        return self._waiting.pop(job, None)

    def note(self, job: Job, retries: RetryState, delay: float) -> Waiting:
        """Takes a failure, after which the job is to wait that long."""
        wall = self._wall()
        attempts = [self._stored(each, path, wall) for path, each in _ahead(job, retries)[: _MOST_PLACES - 1]]
        attempts.append(self._stored(retries, retries.item.path, wall))
        self._waiting[job] = waiting = Waiting(min(MAX_TIME - 1, wall + round(delay * 1000)), attempts)
        return waiting

    def recall(self, job: Job, waiting: Waiting) -> None:
        """Gives a new job what its record has been through. The attempts at a step that is gone count for nothing."""
        self._waiting[job] = waiting
        job.recalled = {}
        for stored in waiting.attempts:
            if step := self._steps.get(stored.step):
                began = self._now() - max(0, self._wall() - stored.began) / 1000
                error = EarlierError(stored.error, stored.message)
                retries = RetryState(step, job.item, began, step.deadline(began), error)
                retries.failures = stored.failures
                retries.failed_at = self._now()
                retries.is_long = self._now() + self.time_left(job) > began + BRIEF_RETRIES
                job.recalled[stored.step, stored.path] = retries

    def claim(self, job: Job, queue: InputQueue) -> None:
        """The same, from what the task's last owner committed."""
        if waiting := queue.tracker.recovered.waiting.pop(job.entry, None):
            self.unclaimed -= 1
            self.recall(job, waiting)

    def time_left(self, job: Job) -> float:
        """Seconds until its next attempt."""
        waiting = self._waiting.get(job)
        return 0 if waiting is None else max(0, waiting.due - self._wall()) / 1000

    def save(self, cuts: Mapping[Partition, Progress]) -> None:
        """Adds the attempts of the records that hold their offsets to a commit."""
        self._waiting = {job: waiting for job, waiting in self._waiting.items() if job.listed}
        for queue in self._queues:
            unfinished = queue.tracker.unfinished
            to_come = queue.tracker.recovered.waiting.items()
            cuts[queue.partition].waiting = {
                job.entry: waiting.without_messages()
                for job, waiting in self._waiting.items()
                if job.ledger is unfinished
            } | {offset: waiting for offset, waiting in to_come if offset >= queue.next_offset}

    def _stored(self, retries: RetryState, path: bytes, wall: int) -> Attempts:
        began = wall - round((self._now() - retries.began) * 1000)
        message = message_of(retries.error)[:_MAX_MESSAGE].encode(errors="backslashreplace").decode()
        return Attempts(retries.operator.name, path, retries.failures, began, kind_of(retries.error), message)


def _ahead(job: Job, present: RetryState) -> list[tuple[bytes, RetryState]]:
    """The recalled attempts that the job has yet to come to, each with its path."""
    others = [(path, each) for (_, path), each in (job.recalled or {}).items() if each is not present]
    if not others:
        return []
    index = present.operator.index
    siblings = {item.path for _, _, operator, item in job.todo or () if operator.index == index}
    wholes = () if present.item.path == job.item.path else (job.item.path, *siblings)  # A part's path extends one.
    return [
        (path, each)
        for path, each in others
        if each.operator.index > index
        or (each.operator.index == index and (path in siblings or path.startswith(wholes)))
    ]

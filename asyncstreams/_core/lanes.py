"""Key order. A lane is a chain of jobs through `behind`, and exists only while its key has work."""

from asyncstreams._core.job import Job


class Lanes:
    def __init__(self) -> None:
        self.tails: dict[bytes | None, Job] = {}  # Jobs whose `lane` is None have no order, and are never in here.

    def is_busy(self, lane: bytes | None) -> bool:
        return len(self.tails) > 0 and lane in self.tails

    def join(self, job: Job) -> bool:
        """Puts the job last in its lane, and says whether it is first too."""
        if job.lane is None:
            return True
        tail = self.tails.setdefault(job.lane, job)
        if tail is job:
            return True
        tail.behind = job
        self.tails[job.lane] = job
        return False

    def leave(self, head: Job) -> Job | None:
        """Takes the first job out of its lane, and returns the next."""
        following = head.behind
        if following is not None:
            head.behind = None
        elif head.lane is not None:
            del self.tails[head.lane]
        return following

    def cut(self, lane: bytes | None, last: Job | None) -> None:
        """Ends the lane after `last`, or altogether."""
        if last is None:
            del self.tails[lane]
        else:
            last.behind = None
            self.tails[lane] = last

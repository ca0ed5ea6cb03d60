"""Key order. A lane is a chain of jobs through `behind`, and exists only while its key has work."""

from asyncstreams._scheduling.job import Job


class Lanes:
    def __init__(self) -> None:
        self.tails: dict[bytes | None, Job] = {}  # Jobs whose `lane` is None have no order, and are never in here.

    def join(self, job: Job) -> bool:
        """Puts the job last in its lane, and says whether it is first too."""
        if (lane := job.lane) is None:
            return True
        tail = self.tails.get(lane)
        self.tails[lane] = job
        if tail is None:
            return True
        tail.behind = job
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

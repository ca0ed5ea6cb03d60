"""The lines in which a job waits before it comes to its step's gate: for a keyed `Limit`, and for its tenant's calls.

A call needs a token, one of its tenant's places and the gate's permit at the same moment. So a job collects
invitations in that order and spends them together. If it gave one up whenever it met the next line, two long lines
would pass all their jobs to and fro for each call. Each line is of one tenant, so an invitation that is held up
further on delays no other tenant.
"""

from collections.abc import Callable, Hashable

from asyncstreams._calls.limits import Limiter
from asyncstreams._core.job import Job, Wait
from asyncstreams._core.turns import Line


class InvitingLine:
    """`forget` is called when nothing is left in it."""

    def __init__(self, resume: Callable[[Job], None], forget: Callable[[], object]) -> None:
        self.waiting: Line[Job] = Line()
        self.invited: set[Job] = set()
        self._resume = resume
        self._forget = forget

    def reserve(self, job: Job) -> bool:
        """Whether the job could pass now. If so it holds an invitation, and otherwise it waits for one."""
        if job in self.invited:
            if self._room(True) > 0:
                return True
            self.invited.remove(job)
            self.waiting.appendleft(job)
        elif not self.waiting.count and self._room(False) > len(self.invited):
            self.invited.add(job)
            return True
        else:
            self.waiting.append(job, not job.is_untouched)
        self._note_wait(job)
        self.invite(False)
        return False

    def release(self, job: Job) -> None:
        self.invited.discard(job)
        self.invite(False)

    def purge(self) -> None:
        self.waiting.keep(lambda job: not job.dead)
        self.invited = {job for job in self.invited if not job.dead}
        self.invite(False)

    def invite(self, in_turn: bool) -> None:
        while self.waiting.count and self._room(in_turn) > len(self.invited):
            job = self.waiting.popleft()
            self.invited.add(job)
            self._resume(job)
        if not (self.waiting.count or self.invited or self._in_use()):
            self._forget()

    def _room(self, in_turn: bool) -> int:
        raise NotImplementedError

    def _note_wait(self, job: Job) -> None:
        raise NotImplementedError

    def _in_use(self) -> bool:
        raise NotImplementedError


class CallsLine(InvitingLine):
    """One tenant's calls on this worker, and the jobs that `tenant_concurrency` holds back."""

    def __init__(self, resume: Callable[[Job], None], forget: Callable[[], object], most: int) -> None:
        super().__init__(resume, forget)
        self.running = 0
        self._most = most

    def _room(self, in_turn: bool) -> int:
        return self._most - self.running

    def _note_wait(self, job: Job) -> None:
        job.waits_for = Wait.TENANT

    def _in_use(self) -> bool:
        return self.running > 0


class BucketLine(InvitingLine):
    """One tenant's jobs at one step that need a token of one key. It takes turns with the bucket's other users."""

    def __init__(
        self,
        resume: Callable[[Job], None],
        forget: Callable[[], object],
        limiter: Limiter,
        key: Hashable,
        tenant: str | None,
    ) -> None:
        super().__init__(resume, forget)
        self.key = key
        self._limiter = limiter
        self._tenant = tenant
        self._lined_up = False

    def invite(self, in_turn: bool) -> None:
        super().invite(in_turn)
        if self.waiting.count and not (self.invited or self._lined_up):
            self._lined_up = True
            self._limiter.line_up(self._take_turn, self.key, self._tenant)

    def _take_turn(self) -> None:
        self._lined_up = False
        self.invite(True)

    def _room(self, in_turn: bool) -> int:
        return self._limiter.available(self.key, in_turn=in_turn)

    def _note_wait(self, job: Job) -> None:
        job.waits_for = Wait.BUCKET
        job.stalled = job.is_untouched and job is not self.waiting.first()

    def _in_use(self) -> bool:
        return self._lined_up

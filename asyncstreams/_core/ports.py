"""What a task asks of the world outside the core. Nothing here waits: the answer comes later, as a call back."""

from typing import Any, Protocol

from asyncstreams._codecs import Pending
from asyncstreams._core.inputs import InputQueue
from asyncstreams._core.job import Job, Operator, RetryState


class TaskIO(Protocol):
    """The first four each end with `Task.proceed`, and the task admits nothing meanwhile."""

    def load_keys(self, keys: list[bytes]) -> None:
        """Brings in the state of the first key, and of as many more as fit."""

    def load_timers(self, clock: int) -> None:
        """Moves the horizon of that clock's timer index on."""

    def load_codec(self, pending: Pending) -> None: ...

    def check_upstream(self) -> None:
        """Looks up how far the upstream tasks must have read to be idle."""

    def resume_after(self, pending: Pending, job: Job) -> None: ...

    def wake_at(self, wall: int) -> None: ...

    def give_up(self, job: Job, operator: Operator, error: BaseException, attempts: int) -> Operator | None:
        """Returns None if the job has now finished with no effects but its dead letter, and else `SUSPENDED`."""

    def postponed(self, job: Job) -> None:
        """An attempt has failed, and the job waits for the next."""

    def check_key(self, queue: InputQueue, key: bytes) -> bool:
        """Sees whether the key is in the right partition for a join. Says whether it wants to see more."""


class Committing(Protocol):
    def changed(self) -> None:
        """There is something to commit."""

    def hurry(self) -> None: ...


class Overflow(Protocol):
    """Where lanes go that fill the buffer."""

    @property
    def count(self) -> int: ...

    def make_room(self) -> bool:
        """Says whether a record may be admitted after all."""

    def can_take(self, job: Job) -> bool:
        """False for a record too large to store, which must wait until its key's queue is empty."""

    def take(self, job: Job) -> bool:
        """Parks a new job if its key has a queue. Otherwise gives it the attempts that its record has made."""

    def resume_wait(self, job: Job) -> bool:
        """Keeps such a job until its next attempt is due. False if it is."""

    def postponed(self, job: Job, retries: RetryState, delay: float) -> None: ...

    def finished(self, job: Job) -> None: ...


class Tracer(Protocol):
    def watch(self, step: Any) -> None:
        """A step that calls users' code has been built."""

    def fail(self, job: Job, operator: Operator, error: BaseException) -> None:
        """The job has no attempt left."""

    def begin(self, job: Job) -> None:
        """The job of a record or a tick has been admitted."""

    def end(self, job: Job) -> None:
        """A job has finished. One that is parked, or whose task is closed, never gets here."""

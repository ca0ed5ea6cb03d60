"""A job is one record or timer on its way through a stage; `advance` moves it until it must wait.

A job is a resumable value and not a coroutine, so one that waits in a lane, for a retry or for a limit costs no
asyncio task, and one that never waits runs to its end inside the dispatcher. Its effects stay in the job until it
finishes, which is what makes a record whole.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from heapq import heappop, heappush
from typing import Any, Final, Protocol

from msgspec import Struct

from asyncstreams._api.durations import MIN_TIME
from asyncstreams._broker.protocol import Headers, Incoming, Outgoing, Partition
from asyncstreams._codecs import Codec, Pending
from asyncstreams._formats import names
from asyncstreams._state.keyed import KeyState, Undo

ROOT: Final = b"\0"  # Starts the path of an item whose id does not depend on the job that made it.


class Item(Struct, eq=False):
    """One value in flight. A job starts with one, and fan-out, `flat_map`, `emit` and joins make more."""

    value: Any
    key: bytes | None
    key_codec: Codec
    timestamp: int
    headers: Headers
    path: bytes = b""  # How it descends from the job's record. Part of its id.

    def child(self, value: Any, branch: bytes) -> Item:
        return Item(value, self.key, self.key_codec, self.timestamp, self.headers, self.path + branch)


class Trial(Struct, eq=False):
    """The failed attempts of one item at one operator."""

    operator: Operator
    item: Item
    began: float
    error: BaseException
    failures: int = 0


class Operator:
    """One node of a stage, built once per worker."""

    def __init__(self, name: str, index: int, on_error: str) -> None:
        self.name = name
        self.index = index  # Higher than that of every operator upstream.
        self.on_error = on_error
        self.next: Operator | None = None
        self.waits = False  # Whether it must be run by a runner, through `Call`.
        self.maps = False  # Whether it just replaces the value with its function's result.
        # Given the task, job, item and result, it may do all that is left of the job, and says whether it has.
        self.shortcut: Callable[..., bool] | None = None
        self.done = self.failed = self.retried = self.given_up = 0
        self.streak = (0, 0)  # How many were given up in a row, and `done` when the last was.

    def apply(self, job: Job, item: Item) -> Operator | None:
        """Handles `item` and says where it goes next. Leaves no effect if it raises, since it may be run again."""
        raise NotImplementedError

    def recover(self, job: Job, error: BaseException) -> Operator | None:
        """Deals with a failure. Returns None if the job has thereby finished, or else `SUSPENDED`."""
        if isinstance(error, Pending):
            job.task.wait_for(job, error)
            return SUSPENDED
        self.failed += 1
        return job.task.give_up(job, self, error, job.attempt)

    def connect(self, ports: list[Operator | None]) -> None:
        """Takes the operator that follows each of its outputs."""
        self.next = ports[0]

    def parts(self, job: Job) -> list[Job]:
        """The jobs of tasks on whose behalf a runner holds `job` here."""
        return [job]


# Returned in place of an operator. Whatever suspended the job will resume it.
SUSPENDED: Final = Operator("suspended", -1, "stop")
SUSPENDED.waits = True


class Owner(Protocol):
    """What a job's operators and its runner need from its task."""

    group: str
    number: int
    origin: int
    remade: dict[str, str]  # Kafka's id of each source topic that was made again.
    ran_out: int  # The last real event time, once a file has ended and time has run out.
    starting: bool  # Whether jobs may be started.
    draining: bool

    @property
    def closed(self) -> bool: ...
    def precedes(self, table: str) -> bool: ...
    def finish(self, job: Job) -> None: ...
    def set_aside(self, job: Job) -> bool: ...
    def wait_for(self, job: Job, pending: Pending) -> None: ...
    def give_up(self, job: Job, operator: Operator, error: BaseException, attempts: int) -> Operator | None: ...


class Job(Struct, eq=False):
    task: Owner
    partition: Partition  # Where `record` was first read, or the task's own for a timer.
    record: Incoming | None  # None for a timer.
    key: bytes | None
    operator: Operator | None  # Where `item` stands. None once nothing is left to do.
    item: Item
    outputs: list[tuple[Partition, Outgoing]]
    lane: bytes | None
    book: dict[int, Job] | None = None  # Where it is listed as unfinished, under `entry`.
    entry: int = 0
    size: int = 0  # What it takes of the buffer. Negative if it is not counted there at all.
    since: float = 0.0
    state: KeyState | None = None
    time: int = MIN_TIME  # The task's time at dispatch. The key's timers that are due by then fire first.
    stamp: int = MIN_TIME  # What lateness and expiry are judged by. Above `time` only behind a repartition.
    weight: int = 0  # The bytes of `outputs`.
    todo: list[tuple[int, int, Operator, Item]] | None = None  # A heap of further items.
    forks: int = 0
    undo: Undo | None = None  # What the rows that it changed held before.
    behind: Job | None = None  # The next job in its lane.
    trial: Trial | None = None
    call: Awaitable[Any] | None = None  # What a plain function returned, to be awaited by a runner.
    context: Any = None  # Whatever the current step keeps between its call and the result.
    seed: bytes | None = None
    wall: int = 0  # For a tick, the wall time up to which the key's timers fire.
    leads: bool = False  # Nothing before it in its task is unfinished.
    current: bool = False  # Everything upstream of its task is idle, so no earlier record is still to come.
    replayed: bool = False
    letter: Incoming | None = None  # The dead letter that `record` was taken from.
    underway: bool = False  # It has a result in hand, which a shutdown should not waste.
    stalled: bool = False  # It waits for something that may take any time, and loses nothing by starting over.
    dropped: bool = False
    span: Any = None  # The tracer's.

    @property
    def dead(self) -> bool:
        return self.dropped or self.task.closed

    @property
    def attempt(self) -> int:
        trial = self.trial
        return trial.failures + 1 if trial and trial.item is self.item and trial.operator is self.operator else 1

    def id(self, path: bytes = b"") -> bytes:
        if path.startswith(ROOT):
            return names.child_id(b"", path)
        if self.seed is None:
            offset = self.record.offset if self.record else -1
            topic, number = self.partition
            self.seed = names.record_id(self.task.group, topic, number, offset, self.task.remade.get(topic, ""))
        return names.child_id(self.seed, path)

    def fork(self, operator: Operator | None, item: Item) -> None:
        """Queues an item. Each operator handles all of a job's items, in order, before any later one starts."""
        if operator is not None:
            if self.todo is None:
                self.todo = []
            self.forks += 1
            heappush(self.todo, (operator.index, self.forks, operator, item))

    def move_on(self, operator: Operator | None, item: Item) -> None:
        """Sends `item` to `operator`, and takes up whichever item is first in line."""
        self.fork(operator, item)
        if self.todo:
            _, _, self.operator, self.item = heappop(self.todo)
        else:
            self.operator = None

    def __repr__(self) -> str:
        return f"<job {self.partition} {self.record.offset if self.record else 'timer'}>"


def size_of(record: Incoming) -> int:
    size = len(record.key or b"") + len(record.value or b"")
    for name, value in record.headers:
        size += len(name) + len(value or b"")
    return size


def advance(job: Job) -> Operator | None:
    """Runs plain operators. Returns None when the job has finished, `SUSPENDED`, or the step that needs a runner."""
    while (operator := job.operator) is not None:
        if operator.waits:
            return operator
        try:
            following = operator.apply(job, job.item)
        except BaseException as error:
            return operator.recover(job, error)
        if following is SUSPENDED:
            return operator if job.call is not None else SUSPENDED
        operator.done += 1
        if job.todo:
            job.move_on(following, job.item)
        else:
            job.operator = following
    return None

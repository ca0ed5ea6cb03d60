"""A job is one record or timer on its way through a stage, and `advance` moves it until it must wait.

A job is a resumable value and not a coroutine, so one that waits in a lane, for a retry or for a limit costs no
asyncio task. Its effects stay in the job until it finishes, which is what makes a record whole.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from enum import Enum
from heapq import heappop, heappush
from typing import Any, Final

from asyncstreams._api.durations import MAX_TIME, MIN_TIME
from asyncstreams._broker.protocol import Headers, Incoming, Partition
from asyncstreams._codecs import Codec, Pending
from asyncstreams._formats import names
from asyncstreams._state.keyed import KeyState, Undo

ROOT: Final = b"\0"  # Starts the path of an item whose id does not depend on the job that made it.
_NEVER: Final = float("-inf")


class Wait(Enum):
    """What a job waits for."""

    LANE = "an earlier job of its key"
    SLOT = "its turn, and a slot if it has a call to make"
    CALL = "its call to return"
    TOKENS = "a limit that its handler takes from"
    GATE = "its step's concurrency or rate"
    BUCKET = "the bucket of its key, in a limit that has one for each"
    TENANT = "one of its tenant's calls to end"
    TENANT_PAUSE = "its tenant to be resumed, after too many failures"
    BREAKER = "its step's breaker to close"
    PAUSE = "an operator's pause to be lifted, or a skip to be decided"
    RETRY = "its next attempt"
    BATCH = "the batch that it is in"
    CHECKPOINT = "Kafka to store its checkpoint, or the disk to give it back"
    PARTS = "the calls for its parts"
    CODEC = "a schema, a topic, a row of a global table or a page of a join's dependants"
    ROOM = "room in the buffer for the items that it will make"
    TASK = "its task to run again"


class Item:
    """One value in flight. A job starts with one, and fan-out, `flat_map`, `emit` and joins make more."""

    def __init__(
        self, value: Any, key: bytes | None, key_codec: Codec, timestamp: int, headers: Headers, path: bytes = b""
    ) -> None:
        self.value = value
        self.key = key
        self.key_codec = key_codec
        self.timestamp = timestamp
        self.headers = headers
        self.path = path  # How it descends from the job's record. Part of its id.

    def child(self, value: Any, branch: bytes) -> Item:
        return Item(value, self.key, self.key_codec, self.timestamp, self.headers, self.path + branch)


class Output:
    """A record that is written if its job finishes."""

    def __init__(
        self, partition: Partition, key: bytes | None, value: bytes | None, timestamp: int, headers: Headers
    ) -> None:
        self.partition = partition
        self.key = key
        self.value = value
        self.timestamp = timestamp
        self.headers = headers


class RetryState:
    """The failed attempts of one item at one operator."""

    def __init__(self, operator: Operator, item: Item, began: float, deadline: float, error: BaseException) -> None:
        self.operator = operator
        self.item = item
        self.began = began
        self.failed_at = began
        self.deadline = deadline  # When its `within` runs out. Infinite if it has none.
        self.error = error
        self.failures = 0
        self.is_long = False  # Whether its attempts have spread over more than a moment.
        self.out_of_time = False  # Its `within` ran out behind an open breaker.


class Operator:
    """One node of a stage, built once per worker."""

    def __init__(self, name: str, index: int, on_error: str) -> None:
        self.name = name
        self.index = index  # Higher than that of every operator upstream.
        self.on_error = on_error
        self.next: Operator | None = None
        self.needs_slot = False  # Whether `advance` stops before it, for a runner to make its call.
        self.expands = False  # Whether it may make any number of items out of one.
        self.brake: Callable[[Job, Operator], bool] | None = None  # True if it keeps a job from coming here.
        self.takes_batches = False  # Whether each of its jobs stands for any number of records.
        self.done = 0
        self.failed = 0
        self.retried = 0
        self.given_up = 0
        self.given_up_on: str | None = None  # The type of the error, for the last of them.

    def apply(self, job: Job, item: Item) -> Operator | None:
        """Handles `item` and says where it goes next. Leaves no effect if it raises, since it may be run again."""
        raise NotImplementedError

    def recover(self, job: Job, error: BaseException) -> Operator | None:
        """Deals with a failure. Returns None if the job has thereby finished, or else `SUSPENDED`."""
        if isinstance(error, Pending):
            job.task.wait_for_codec(job, error)
            return SUSPENDED
        self.failed += 1
        return job.task.give_up(job, self, error, job.attempt)

    def withdraw(self, job: Job) -> None:
        """The job will not be handled just now after all."""

    def connect(self, ports: list[Operator | None]) -> None:
        """Takes the operator that follows each of its outputs."""
        self.next = ports[0]

    def stands_for(self, job: Job) -> list[Job]:
        """The records' jobs on whose behalf `job` is here: a batch's records, a part's record, or else itself."""
        return [job]

    def shed(self, job: Job, unwanted: Callable[[Job], bool]) -> list[Job]:
        """Takes those records out of a batch that has not been called. Each stands before its step again."""
        return []

    def carrier(self, job: Job) -> Job:
        """The job that makes the call on behalf of `job`."""
        return job

    def stand_ins(self, job: Job) -> list[Job]:
        """The jobs that work for `job` alone while it waits here."""
        return []


# Returned in place of an operator. Whatever suspended the job has set its `waits_for`, and will resume it.
SUSPENDED: Final = Operator("suspended", -1, "stop")


class Tenant:
    """Whom a record belongs to. `concurrency` is the most calls that the tenant may have running, or 0 for any."""

    def __init__(self, name: str, concurrency: int) -> None:
        self.name = name
        self.concurrency = concurrency

    def holds(self, job: Job, operator: Operator) -> bool:
        """Whether the job must stop before `operator`. If so, the tenant keeps it for later."""
        return False

    def passed(self, operator: Operator) -> None:
        """One of its items has got through."""

    def gave_up(self, operator: Operator, limit: int) -> bool:
        """One of its records has not. Says whether that makes `limit` in a row, which pauses the tenant."""
        return False


class Backlog:
    """Something that the scheduler takes jobs from, in turn with the others."""

    def __init__(self) -> None:
        self.has_turn = False  # Whether the scheduler lists it.
        self.blocked = False  # Whether a job that it gave is waiting for a slot.

    def next_job(self) -> Job | None:
        """Does a bounded piece of work, which may give no job. Clears `has_turn` when there is no more to do."""
        raise NotImplementedError


class Owner(Backlog):
    """What operators and runners need from the task that a job belongs to."""

    def __init__(self, group: str, stage: str, task_id: Partition) -> None:
        super().__init__()
        self.group = group
        self.stage = stage
        self.id = task_id
        self.number = task_id.number
        self.origin = 0  # How it signs its watermarks.
        self.remade: dict[str, str] = {}  # Kafka's id of each source topic that was made again.
        self.checkpoints: Any = None  # A `TaskCheckpoints`, if a step of its stage has the option.
        self.pages: Any = None  # A `ColdPages`, if its stage has a cold store.
        self.headroom: Any = None  # And with it a `Headroom`.
        self.ran_out = MAX_TIME  # The last real event time, once a file has ended and time has run out.

    @property
    def closed(self) -> bool:
        raise NotImplementedError

    @property
    def draining(self) -> bool:
        raise NotImplementedError

    def precedes(self, table: str) -> bool:
        """Whether the table has rows, and the first of them still waits for its time."""
        return False

    def may_start(self, job: Job) -> bool:
        """Whether a job whose turn has come may go on now. If not, the owner keeps it for later."""
        raise NotImplementedError

    def may_expand(self, job: Job) -> bool:
        """The same, for a job that is about to make many items."""
        return True

    def keep(self, job: Job) -> None:
        """The job is unfinished, and is about to wait for something."""

    def postponed(self, job: Job, retries: RetryState, delay: float) -> None:
        """An attempt has failed, and the next is that many seconds away."""

    def finish(self, job: Job) -> None:
        """The job has nothing left to do, or has been dropped and its call has ended."""

    def settle(self, job: Job) -> None:
        """Moves an unfinished job's effects into the open commit. Its operator must allow for that if it runs again."""

    def leave_lane(self, job: Job) -> None:
        """Lets the later jobs of its key go ahead of one that has waited, and is still unfinished."""

    def wait_for_codec(self, job: Job, pending: Pending) -> None:
        raise pending

    def give_up(self, job: Job, operator: Operator, error: BaseException, attempts: int) -> Operator | None:
        raise error


class Job:
    # Progress.
    dropped: bool = False  # It was parked or abandoned, and nothing that it does counts any more.
    todo: list[tuple[int, int, Operator, Item]] | None = None  # A heap of further items.
    forks: int = 0
    batched: int = 0  # Further items that have left `todo` for a batch.
    retries: RetryState | None = None
    recalled: dict[tuple[str, bytes], RetryState] | None = None  # Its record's stored attempts, by step and path.
    call: Awaitable[Any] | None = None  # What a plain function returned, to be awaited once there is a slot.
    context: Any = None  # Whatever the current step keeps between its call and the result.
    underway: bool = False  # It has a result in hand, which a shutdown should not waste.
    stalled: bool = False  # Its wait may take any time, and it can start over.

    # Effects.
    output_size: int = 0
    state: KeyState | None = None
    undo: Undo | None = None  # What the rows that it changed held before.
    unskippable: bool = False  # It passes on a change that a table has made for good.

    # Its place among the unfinished.
    listed: bool = False  # Whether `ledger` has it. A job that never waits is never listed.
    buffered: bool = True  # False for a timer that is firing, and for a record that is back from parking.
    size: int = 0
    expansion: int = 0  # The bytes of its further items and its outputs, as the buffer last counted them.
    since: float = 0.0
    called_at: float = _NEVER
    behind: Job | None = None  # The next job in its lane.
    queued_in_lane: bool = False

    # Time.
    time: int = MIN_TIME  # The task's time at admission. The key's timers that are due by then fire first.
    stamp: int = MIN_TIME  # What lateness and expiry are judged by. Above `time` only behind a repartition.
    wall: int = 0  # For a tick, the wall time up to which the key's timers fire.
    leads: bool = False  # Nothing before it in its task is unfinished.
    current: bool = False  # Everything upstream of its task is idle, so no earlier record is still to come.

    # Identity.
    tenant: Tenant | None = None  # Known once its record has been decoded.
    seed: bytes | None = None
    replayed: bool = False
    letter: Incoming | None = None  # The dead letter that `record` was taken from.
    span: Any = None  # The tracer's.

    def __init__(
        self,
        task: Owner,
        partition: Partition,
        record: Incoming | None,
        operator: Operator | None,
        item: Item,
        lane: bytes | None,
        ledger: dict[int, Job],
        entry: int,
    ) -> None:
        self.task = task
        self.partition = partition  # Where `record` was first read, or the task's own for a timer.
        self.record = record  # None for a timer.
        self.key = item.key
        self.operator = operator  # Where `item` stands. None once nothing is left to do.
        self.item = item
        self.lane = lane
        self.ledger = ledger  # Where it is listed while unfinished, under `entry`.
        self.entry = entry
        self.waits_for = Wait.SLOT
        self.outputs: list[Output] = []

    @property
    def dead(self) -> bool:
        return self.dropped or self.task.closed

    @property
    def tenant_name(self) -> str | None:
        return None if self.tenant is None else self.tenant.name

    @property
    def is_untouched(self) -> bool:
        """Whether it is a record's job that could start over without repeating a call."""
        return self.called_at == _NEVER and self.record is not None and self.call is None and not self.underway

    @property
    def retries_here(self) -> RetryState | None:
        """Its failed attempts with the present item at the present operator."""
        retries = self.retries
        if retries is not None and retries.item is self.item and retries.operator is self.operator:
            return retries
        if self.recalled is None or self.operator is None:
            return None
        retries = self.recalled.get((self.operator.name, self.item.path))
        if retries is not None:
            retries.operator = self.operator
            retries.item = self.item
        return retries

    @property
    def attempt(self) -> int:
        retries = self.retries_here
        return 1 if retries is None else retries.failures + 1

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

    def move_on(self, operator: Operator | None) -> None:
        """Sends the present item to `operator`, and takes up whichever item is first in line."""
        if not self.todo:
            self.operator = operator
            return
        self.fork(operator, self.item)
        _, _, self.operator, self.item = heappop(self.todo)

    def roll_back(self, keep: int) -> None:
        """Undoes all but the first `keep` of its writes."""
        if self.state is not None and self.undo is not None:
            self.state.roll_back(self.undo, keep)

    def __repr__(self) -> str:
        offset = self.record.offset if self.record else "timer"
        return f"<job {self.partition} {offset}, waiting for {self.waits_for.name}>"


def advance(job: Job) -> Operator | None:
    """Runs plain operators. Returns None when the job has finished, `SUSPENDED`, or the step that needs a slot."""
    while (operator := job.operator) is not None:
        if operator.brake is not None and operator.brake(job, operator):
            return SUSPENDED
        if job.tenant is not None and job.tenant.holds(job, operator):
            return SUSPENDED
        if operator.expands and not job.task.may_expand(job):
            operator.withdraw(job)
            return SUSPENDED
        if operator.needs_slot:
            return operator
        try:
            following = operator.apply(job, job.item)
        except BaseException as error:
            return operator.recover(job, error)
        if following is SUSPENDED:
            return SUSPENDED if job.call is None else operator
        operator.done += 1
        if job.tenant is not None:
            job.tenant.passed(operator)
        job.move_on(following)
    return None

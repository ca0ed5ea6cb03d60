"""The parts of one record, from its split until the last of them has ended.

Each part is a job of its own, so whatever holds for a call holds for it. It belongs to no task: the `Gathering`
stands in as its owner, and the record's job waits meanwhile. A part becomes a job only when its turn comes, and a
record has no more such jobs at a time than the worker has slots.

The record goes on only when none of its parts is in a call, even if it is given up or dropped. A thread cannot be
cancelled, and the key's next record must not run beside it.
"""

from __future__ import annotations

from collections import deque
from typing import Any, Final

from asyncstreams._calls.retries import LONG_WAIT
from asyncstreams._codecs import Pending
from asyncstreams._core.job import SUSPENDED, Backlog, Job, Operator, Owner, RetryState, Wait
from asyncstreams._operators.context import OperatorContext

_JOB_COST: Final = 4  # A part's job takes about as much memory as so many items.
_MOVING: Final = (Wait.CALL, Wait.SLOT, Wait.GATE)
_IN_LINE: Final = (Wait.TENANT, Wait.BUCKET)
_MOST_RECALLED: Final = 16  # No more attempts than these are stored for one record.


class PartsLine(Backlog):
    """One step's records that have parts to start. The oldest goes first, so that records finish one by one."""

    def __init__(self, context: OperatorContext, step: Operator, entry: Operator) -> None:
        super().__init__()
        self.step = step  # Where the records stand.
        self.entry = entry  # Where their parts begin.
        self.tag = context.tag
        self.window = context.settings.concurrency
        self.parks = context.stage.parks
        self.scheduler = context.runners.scheduler
        self.retry_timers = context.runners.retry_timers
        self.now = context.limits.loop.time
        self._runners = context.runners
        self._limits = context.limits
        self._waiting: deque[Gathering] = deque()
        self._given = 0  # How many parts the first has started in this turn.
        self._will_sweep = False
        self._must_purge = False

    def join(self, gathering: Gathering) -> None:
        if not gathering.in_line:
            gathering.in_line = True
            self._waiting.append(gathering)
            self.scheduler.schedule(self)

    def next_job(self) -> Job | None:
        if not self._waiting:
            self.has_turn = False
            return None
        first = self._waiting[0]
        part = first.start_part() if first.may_start_part else None
        self._given += 1
        if not first.may_start_part:
            self._waiting.popleft()
            first.in_line = False
            self._given = 0
        elif self._given >= self.window:
            self._waiting.rotate(-1)
            self._given = 0
        self.has_turn = bool(self._waiting)
        return part

    def sweep_soon(self, parts: list[Job]) -> None:
        """Cancels parts that are dead. That looks at every call, so records that fail together share one look.

        A purge looks at every job that waits, so parts in a line that moves are left to pass their turns on.
        """
        self._must_purge = self._must_purge or any(part.waits_for not in _MOVING for part in parts)
        if not self._will_sweep:
            self._will_sweep = True
            self._limits.loop.call_soon(self._sweep)

    def _sweep(self) -> None:
        self._will_sweep = False
        self._runners.interrupt_dead()
        if self._must_purge:
            self._must_purge = False
            self._limits.purge()


class Gathering(Owner):
    def __init__(self, line: PartsLine, record: Job, parts: list[Any]) -> None:
        super().__init__(record.task.group, record.task.stage, record.task.id)
        self.remade = record.task.remade
        self.record = record
        self.item = record.item
        self.values = parts  # Each part's result takes its place.
        self.in_line = False
        self.live: dict[Job, None] = {}  # The parts that have started and not ended.
        self._line = line
        self._started = 0
        self._calling: dict[Job, None] = {}
        self._stalled: set[Job] = set()
        self._failing: dict[Job, RetryState] = {}
        self._dues: dict[Job, float] = {}  # When each part that waits for a retry gets it.
        self._error: BaseException | None = None  # That of the part which was given up.
        self._attempts = 0
        # The buffer takes a job's present value as a sample of the items that it holds.
        record.item = self.item.child(parts[0], b"")
        record.batched = len(parts) + _JOB_COST * min(len(parts), line.window)

    @property
    def closed(self) -> bool:
        return self._error is not None or self.record.dead

    @property
    def draining(self) -> bool:
        return self.record.task.draining

    @property
    def is_complete(self) -> bool:
        return self._started == len(self.values) and not self.live

    @property
    def may_start_part(self) -> bool:
        return self._started < len(self.values) and len(self.live) < self._line.window and not self.closed

    @property
    def slowest(self) -> Job:
        """The part that says most about what the record waits for."""
        for part in self._failing or self._calling or self.live:
            return part
        return self.record

    def go_on(self) -> None:
        """The record has come to the step, or is back from `_rest`."""
        self.record.waits_for = Wait.PARTS
        self._stalled.clear()
        for part in self.live:
            self._line.scheduler.resume(part)
        if self.may_start_part:
            self._line.join(self)

    def start_part(self) -> Job:
        record = self.record
        number = self._started
        self._started += 1
        # With the count in its id, a deploy that splits differently is unlikely to meet the old parts' checkpoints.
        item = self.item.child(self.values[number], b"%s%d/%d" % (self._line.tag, number, len(self.values)))
        part = Job(self, record.partition, record.record, self._line.entry, item, None, {}, number)
        part.listed = True  # Its record is, and no task may list the part itself.
        part.since = record.since
        part.seed = record.seed
        part.letter = record.letter
        part.tenant = record.tenant
        part.recalled = record.recalled
        self.live[part] = None
        return part

    # What a part's job asks of its owner.

    def may_start(self, job: Job) -> bool:
        if self.closed:
            if job.operator is not None:
                job.operator.withdraw(job)
            return False
        if self._dues:
            self._dues.pop(job, None)
        return self.record.task.may_start(job)

    def keep(self, job: Job) -> None:
        self._note_call(job)
        if job.waits_for is Wait.CALL or job.waits_for is Wait.TOKENS:
            self._calling[job] = None
        elif self.closed:
            self.end(job)
            return
        else:
            self._calling.pop(job, None)
        if self._may_start_over(job):
            self._stalled.add(job)
        else:
            self._stalled.discard(job)
        self._take_stock()

    def postponed(self, job: Job, retries: RetryState, delay: float) -> None:
        self._calling.pop(job, None)
        self._failing[job] = retries
        if self.closed:
            return
        if self._line.parks:
            now = self._line.now()
            self._dues[job] = now + delay
            self._remember(retries)
            delay = max(self._dues.values()) - now
        self.record.task.postponed(self.record, retries, delay)

    def finish(self, job: Job) -> None:
        self._note_call(job)
        self.values[job.entry] = job.item.value
        self.end(job)

    def wait_for_codec(self, job: Job, pending: Pending) -> None:
        self.record.task.wait_for_codec(job, pending)

    def give_up(self, job: Job, operator: Operator, error: BaseException, attempts: int) -> Operator | None:
        if not self.closed:
            self._error = error
            self._attempts = attempts
            self.record.stalled = False
            for part in self.live:
                self._line.retry_timers.cancel(part)
            if len(self.live) > 1:
                self._line.sweep_soon(list(self.live))
        self.end(job)
        return SUSPENDED

    def end(self, part: Job) -> None:
        part.dropped = True
        del self.live[part]
        self._calling.pop(part, None)
        self._stalled.discard(part)
        self._dues.pop(part, None)
        if self._failing.pop(part, None) is not None:
            self._line.retry_timers.cancel(part)
        if self.record.recalled:
            self.record.recalled.pop((self._line.step.name, part.item.path), None)
        if self.closed:
            self._wind_up()
        elif self.is_complete:
            self._release()
        elif self.may_start_part:
            self.record.stalled = False
            self._line.join(self)
        else:
            self._take_stock()

    def _note_call(self, part: Job) -> None:
        record = self.record
        if part.called_at > record.called_at:
            was_untouched = record.is_untouched
            record.called_at = part.called_at
            if was_untouched:
                self._stalled = {each for each in self._stalled if self._may_start_over(each)}

    def _may_start_over(self, part: Job) -> bool:
        """A part that waits in line takes itself to be free to start over, and knows nothing of the others' calls."""
        return part.stalled and (part.waits_for not in _IN_LINE or self.record.is_untouched)

    def _remember(self, retries: RetryState) -> None:
        """A record's stored attempts are its latest failure and those that it recalls."""
        if self.record.recalled is None:
            self.record.recalled = {}
        if len(self.record.recalled) < _MOST_RECALLED:
            self.record.recalled[self._line.step.name, retries.item.path] = retries

    def _take_stock(self) -> None:
        """A record may be parked only while all of its parts could be."""
        record = self.record
        if self.closed:
            return
        record.stalled = len(self._stalled) == len(self.live) and not self.may_start_part
        if record.stalled and record.state is not None and self._all_wait_long():
            self._rest()

    def _all_wait_long(self) -> bool:
        soon = self._line.now() + LONG_WAIT
        if len(self._dues) < len(self.live):
            return False
        return all(part.waits_for is Wait.RETRY and due > soon for part, due in self._dues.items())

    def _rest(self) -> None:
        """Makes the parts' long waits into one wait of the record, which parking can store."""
        retries = self._failing[self.slowest]
        delay = max([self._line.retry_timers.cancel(part) for part in self.live])
        self._dues.clear()
        self._line.retry_timers.start(self.record, delay)
        self.record.task.postponed(self.record, retries, delay)

    def _wind_up(self) -> None:
        record = self.record
        if self._calling or record.context is not self:
            return
        record.context = None
        record.item = self.item
        record.batched = 0
        if record.dead or self._error is None:
            record.task.finish(record)
        elif record.task.give_up(record, self._line.step, self._error, self._attempts) is None:
            self._line.scheduler.resume(record)

    def _release(self) -> None:
        self.record.underway = True
        self._line.scheduler.resume(self.record)

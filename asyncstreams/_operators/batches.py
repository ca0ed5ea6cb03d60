"""`map_batch`.

Each job hands in a ticket with its items and is suspended, holding no slot. A batch of tickets is itself a job,
which takes one slot and passes the step's gate. It stays open to more tickets until it is called, so batches grow
when the service is slow.

A call that fails as a whole does not say whose fault that was. So a batch is retried as it is, halved on `Reject`
down to a single item, and taken apart once it has no attempts left. A record is given up only when it has failed
by itself, or when its `within` has run out behind an open breaker.

A batch cannot be stored. So in a stage that parks, each record counts a failed call as an attempt of its own.
"""

from __future__ import annotations

import asyncio
import math
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from functools import partial
from heapq import heappop
from itertools import islice, takewhile
from random import Random
from typing import Any, Final

from asyncstreams._api.errors import Reject, RetryAfter
from asyncstreams._calls.retries import Excused, OutOfTime, cause_of, gravest, unwrap
from asyncstreams._codecs import Pending
from asyncstreams._core.job import SUSPENDED, Item, Job, Operator, Owner, RetryState, Wait
from asyncstreams._operators.context import OperatorContext
from asyncstreams._operators.functions import exhaust, is_async
from asyncstreams._operators.steps import Step

_BATCHES_TRIED: Final = 8  # A ticket looks for room in this many of the newest open batches.


class _Ticket:
    def __init__(self, job: Job, items: list[Item]) -> None:
        self.job = job
        self.items = items
        self.unanswered = items
        self.most = len(items)  # How many of them go into one call. A rejection halves it.
        self.spent = 0  # Its failed attempts, once a batch that it was in has run out of them.
        self.batch: _Batch | None = None

    @property
    def asked(self) -> list[Item]:
        return self.unanswered[: self.most]


class _Batch(Owner):
    """Tickets that are called together. Their job belongs to no task, so the batch stands in as its owner."""

    def __init__(self, first: Job) -> None:
        super().__init__(first.task.group, first.task.stage, first.task.id)
        self.tickets: list[_Ticket] = []
        self.keys: set[bytes] = set()
        self.size = 0
        self.timer: asyncio.Handle | None = None
        self.due = 0.0
        self.grew_at = 0.0
        self.job: Job | None = None  # Once it has been started.

    @property
    def closed(self) -> bool:
        return all(ticket.job.dead for ticket in self.tickets)

    @property
    def is_behind_breaker(self) -> bool:
        return self.job is not None and self.job.waits_for is Wait.BREAKER

    def may_start(self, job: Job) -> bool:
        return not all(ticket.job.dead or ticket.job.task.draining for ticket in self.tickets)

    def add(self, ticket: _Ticket) -> None:
        ticket.batch = self
        ticket.job.waits_for = Wait.BATCH
        self.tickets.append(ticket)
        self.size += len(ticket.asked)
        if (key := ticket.job.item.key) is not None:
            self.keys.add(key)

    def living(self) -> list[_Ticket]:
        """Lets go of the tickets whose tasks have closed, and returns the rest."""
        for ticket in self.tickets:
            if ticket.job.dead:
                ticket.job.task.finish(ticket.job)
        self.tickets = [ticket for ticket in self.tickets if not ticket.job.dead]
        return self.tickets


class MapBatch(Step):
    """Records' jobs stand at it with `context` a ticket, and batches' jobs stand at its `caller`."""

    def __init__(self, context: OperatorContext, function: Callable[[list[Any]], Any], size: int, wait: float) -> None:
        super().__init__(context, function if is_async(function) else partial(exhaust, function))
        self.needs_slot = False
        self._earlier = [call for call in context.calls if call.index < self.index]
        self._size = size
        self._wait = wait
        self._open: dict[_Batch, None] = {}
        self._no_wait = 0  # After a wait in vain, so many records from lanes do not wait for earlier steps.
        self._loop = context.limits.loop
        self._scheduler = context.runners.scheduler
        self.caller: Step = _BatchCall(context, self)

    def carrier(self, job: Job) -> Job:
        ticket = job.context
        if job.waits_for is Wait.BATCH and isinstance(ticket, _Ticket) and ticket.batch is not None:
            return ticket.batch.job or job
        return job

    def apply(self, job: Job, item: Item) -> Operator | None:
        ticket = job.context
        if not isinstance(ticket, _Ticket):
            items = [item]
            while job.todo and job.todo[0][2] is self and len(items) < self._size:
                items.append(heappop(job.todo)[3])
            ticket = job.context = _Ticket(job, items)
            job.batched = len(items) - 1
        if ticket.spent or ticket.most < len(ticket.items):
            self.call_apart([ticket])
        else:
            self._add(ticket)
        return SUSPENDED

    def call_apart(self, tickets: list[_Ticket]) -> None:
        """Starts a batch of just these."""
        batch = _Batch(tickets[0].job)
        for ticket in tickets:
            batch.add(ticket)
        self._start(batch)

    def seal(self, batch: _Batch) -> None:
        self._open.pop(batch, None)

    def answer(self, ticket: _Ticket, results: Sequence[Any] | None, began: float) -> None:
        ticket.job.called_at = began
        errors: dict[Item, BaseException] = {}
        if results is not None:
            for item, result in zip(ticket.asked, results, strict=True):
                if isinstance(result, BaseException):
                    errors[item] = unwrap(result)
                else:
                    item.value = result
        ticket.unanswered = [*errors, *ticket.unanswered[ticket.most :]]
        if errors:
            self.fail(ticket, gravest(list(errors.values())), began)
        elif ticket.unanswered:
            self.call_apart([ticket])
        else:
            self.done += len(ticket.items)
            if ticket.job.tenant is not None:
                ticket.job.tenant.passed(self)
            for item in ticket.items:
                ticket.job.fork(self.next, item)
            ticket.job.move_on(None)
            self._let_go(ticket.job)

    def fail(self, ticket: _Ticket, error: BaseException, began: float) -> None:
        """Deals with a failure that is the ticket's own."""
        job = ticket.job
        if ticket.spent and not isinstance(error, RetryAfter | Pending):
            self.failed += 1
            self.last_error = cause_of(error)
            outcome = job.task.give_up(job, self, cause_of(error), ticket.spent + 1)
        else:
            outcome = self.recover_since(job, error, began)
        if outcome is None:
            self._let_go(job)

    def _start(self, batch: _Batch) -> None:
        if batch.timer is not None:
            batch.timer.cancel()
            batch.timer = None
        first = batch.tickets[0].job
        item = Item(batch, None, first.item.key_codec, 0, ())
        batch.job = Job(batch, first.partition, None, self.caller, item, None, {}, 0)
        self._scheduler.resume(batch.job)

    def _start_up_to(self, batch: _Batch) -> None:
        """The loop fires timers that are due together in no order, and the older batch should go first."""
        if batch.grew_at < self.now() - self._wait / 2 and self._expects_more():  # Those calls are slow, or hang.
            self._no_wait = self._size
        for older in takewhile(lambda each: each is not batch, self._open):
            if older.job is None and older.due <= batch.due:
                self._start(older)
        self._start(batch)

    def _let_go(self, job: Job) -> None:
        job.context = None
        job.batched = 0
        job.underway = True
        self._scheduler.resume(job)

    def _add(self, ticket: _Ticket) -> None:
        batch = self._room_for(ticket) or _Batch(ticket.job)
        batch.add(ticket)
        batch.grew_at = self.now()
        self._open[batch] = None
        if batch.size == self._size:
            self.seal(batch)
        if batch.job is not None:
            return
        if batch.size == self._size:
            self._start(batch)
        elif (due := self._due(ticket.job)) < batch.due or batch.timer is None:
            if batch.timer is not None:
                batch.timer.cancel()
            batch.due = due
            batch.timer = self._loop.call_later(max(0.0, due - self.now()), self._start_up_to, batch)

    def _due(self, job: Job) -> float:
        """The time in its lane counts as a record's wait, unless earlier steps are about to bring more records."""
        if not job.queued_in_lane or job.retries is not None:
            return self.now() + self._wait
        if self._no_wait:
            self._no_wait -= 1
        elif self._expects_more():
            return self.now() + self._wait
        return job.since + self._wait

    def _expects_more(self) -> bool:
        return any(call.running for call in self._earlier)

    def _room_for(self, ticket: _Ticket) -> _Batch | None:
        retries = ticket.job.retries_here
        has_deadline = retries is not None and retries.deadline < math.inf
        count = len(ticket.asked)
        for batch in reversed(list(islice(reversed(self._open), _BATCHES_TRIED))):
            if batch.closed:  # Its job may have been dropped, and would never call a newcomer.
                self.seal(batch)
            elif has_deadline and batch.is_behind_breaker:  # The end of its wait is set already.
                continue
            elif ticket.job.item.key not in batch.keys and batch.size + count <= self._size:
                return batch
        return None


class _BatchCall(Step):
    def __init__(self, context: OperatorContext, step: MapBatch) -> None:
        super().__init__(context, step.function, step)
        self.needs_slot = True
        self.takes_batches = True
        self.latencies = step.latencies
        self._step = step
        self._parks = context.stage.parks

    def stands_for(self, job: Job) -> list[Job]:
        batch: _Batch = job.item.value
        return [ticket.job for ticket in batch.tickets]

    def shed(self, job: Job, unwanted: Callable[[Job], bool]) -> list[Job]:
        batch: _Batch = job.item.value
        leaving = [ticket for ticket in batch.tickets if not ticket.job.dead and unwanted(ticket.job)]
        if leaving:
            self._step.seal(batch)
            for ticket in leaving:
                ticket.batch = None
            batch.tickets = [ticket for ticket in batch.living() if ticket.batch is not None]
        return [ticket.job for ticket in leaving]

    def oldest_retries(self, job: Job) -> RetryState | None:
        failed = [retries for each in self.stands_for(job) if (retries := each.retries_here) is not None]
        return min(failed, key=lambda retries: retries.began, default=None)

    def call(self, job: Job, item: Item) -> Any:
        batch: _Batch = item.value
        self._step.seal(batch)
        return self.function([each.value for ticket in batch.living() for each in ticket.asked])

    def deliver(self, job: Job, item: Item, result: Any) -> Operator | None:
        batch: _Batch = item.value
        counts = [len(ticket.asked) for ticket in batch.tickets]
        results = None if result is None else iter(_checked(result, sum(counts)))
        for ticket, count in zip(batch.tickets, counts, strict=True):
            own = None if results is None else list(islice(results, count))
            if ticket.job.dead:
                ticket.job.task.finish(ticket.job)
            else:
                self._step.answer(ticket, own, job.called_at)
        return None

    def recover_since(self, job: Job, error: BaseException, began: float) -> Operator | None:
        batch: _Batch = job.item.value
        self._step.seal(batch)
        tickets = batch.living()
        error = unwrap(error)
        alone = len(tickets) == 1 and job.attempt == 1 and not isinstance(error, Excused)
        if isinstance(error, OutOfTime):
            self._give_up_overdue(tickets)
        elif isinstance(error, Reject) and tickets and (len(tickets) > 1 or len(tickets[0].asked) > 1 or not alone):
            self._halve(tickets)
        elif alone or isinstance(error, Pending) or not isinstance(error, Exception):
            for ticket in tickets:
                self._step.fail(ticket, error, began)
        elif tickets and self._parks and not isinstance(error, Excused):
            self._retry_each(tickets, error, began)
        elif tickets:
            self._retry_or_take_apart(job, tickets, error, began)
        return SUSPENDED

    def _give_up_overdue(self, tickets: list[_Ticket]) -> None:
        rest = []
        for ticket in tickets:
            retries = ticket.job.retries_here
            if retries is not None and (retries.out_of_time or retries.deadline <= self.now()):
                overdue = OutOfTime()
                overdue.__cause__ = retries.error
                self._step.fail(ticket, overdue, retries.began)
            else:
                rest.append(ticket)
        if rest:
            self._step.call_apart(rest)

    def _halve(self, tickets: list[_Ticket]) -> None:
        self._step.failed += 1
        if len(tickets) == 1:
            tickets[0].most = (len(tickets[0].asked) + 1) // 2
        for half in (tickets[: len(tickets) // 2], tickets[len(tickets) // 2 :]):
            if half:
                self._step.call_apart(half)

    def _retry_each(self, tickets: list[_Ticket], error: Exception, began: float) -> None:
        """All get the same jitter, so that those which have failed equally often meet in one batch again."""
        step = self._step
        seed = self.random.random()
        again = False
        for ticket in tickets:
            if step.postpone(ticket.job, error, began, Random(seed)):
                again = True
            else:
                ticket.spent = max(1, ticket.job.attempt - 1)
                step.call_apart([ticket])
        step.failed += not isinstance(error, RetryAfter)
        step.retried += again

    def _retry_or_take_apart(self, job: Job, tickets: list[_Ticket], error: Exception, began: float) -> None:
        step = self._step
        attempt = job.attempt
        again = self.try_again(job, error, began)
        step.failed += self.failed
        step.retried += self.retried
        self.failed = self.retried = 0
        for ticket in tickets:
            retries = step.note_failure(ticket.job, error, began)  # So that the status says what each record waits on.
            if not again:
                ticket.spent = retries.failures + attempt
                step.call_apart([ticket])
            elif not self._parks:
                ticket.job.task.postponed(ticket.job, retries, 0.0)


def _checked(result: Any, count: int) -> list[Any]:
    if isinstance(result, str | bytes | Mapping | Set) or not isinstance(result, Iterable):
        got = type(result).__name__
    elif len(results := list(result)) != count:
        got = f"{len(results)} results"
    else:
        return results
    raise TypeError(f"A map_batch function returns None or one result per input: {count} here, not {got}.")

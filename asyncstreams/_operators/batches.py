"""`map_batch`.

Each job hands in a ticket with its items and is suspended, holding no slot. A batch of tickets is itself a job,
which takes one slot and passes the step's gate. It stays open to more tickets until it is called, so batches grow
when the service is slow.

A call that fails as a whole does not say whose fault that was. So a batch is retried as it is, halved on `Reject`,
and taken apart once it has no attempts left. Only a record that has failed by itself is ever given up.
"""

import asyncio
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from functools import partial
from heapq import heappop
from itertools import islice
from typing import Any

from msgspec import Struct

from asyncstreams._api.errors import Reject, RetryAfter
from asyncstreams._codecs import Pending, detached
from asyncstreams._operators.context import OperatorContext
from asyncstreams._operators.steps import Step, is_async
from asyncstreams._scheduling.calls import Excused, gravest, unwrap
from asyncstreams._scheduling.job import SUSPENDED, Item, Job, Operator

_BATCHES_TRIED = 8  # A ticket looks for room in this many of the newest open batches.


class _Ticket(Struct, eq=False):
    job: Job
    items: list[Item]
    unanswered: list[Item]
    spent: int = 0  # Its failed attempts, once a batch that it was in has run out of them.


class _Batch:
    """Tickets that are called together. Their job belongs to no task, so the batch stands in as its owner."""

    group, number, origin, ran_out = "", 0, 0, 0
    starting = draining = False  # So a runner always asks `set_aside` first.

    def __init__(self, tickets: list[_Ticket]) -> None:
        self.tickets = tickets
        self.remade: dict[str, str] = {}
        self.keys: set[bytes] = set()
        self.size = 0
        self.timer: asyncio.TimerHandle | None = None

    @property
    def closed(self) -> bool:
        return all(ticket.job.dead for ticket in self.tickets)

    def living(self) -> list[_Ticket]:
        """Lets go of the tickets whose tasks have closed, and returns the rest."""
        for ticket in self.tickets:
            if ticket.job.dead:
                ticket.job.task.finish(ticket.job)
        self.tickets = [ticket for ticket in self.tickets if not ticket.job.dead]
        return self.tickets

    def precedes(self, table: str) -> bool:
        return False

    def set_aside(self, job: Job) -> bool:
        return all(ticket.job.dead or ticket.job.task.draining for ticket in self.tickets)

    def finish(self, job: Job) -> None:
        """A batch has no effects of its own."""

    def wait_for(self, job: Job, pending: Pending) -> None:
        raise pending

    def give_up(self, job: Job, operator: Operator, error: BaseException, attempts: int) -> Operator | None:
        raise error


class MapBatch(Step):
    """Records' jobs stand at it with `context` a ticket, and batches' jobs stand at its `caller`."""

    def __init__(self, site: OperatorContext, function: Callable[[list[Any]], Any], size: int, wait: float) -> None:
        super().__init__(site, function if is_async(function) else partial(_exhaust, function))
        self.caller = _Caller(site, self)
        self.waits = False
        self._size = size
        self._wait = wait
        self._open: dict[_Batch, None] = {}
        self._loop = site.host.loop
        self._resume = site.host.slots.resume

    def apply(self, job: Job, item: Item) -> Operator | None:
        ticket = job.context
        if not isinstance(ticket, _Ticket):
            items = [item]
            while job.todo and job.todo[0][2] is self and len(items) < self._size:
                items.append(heappop(job.todo)[3])
            ticket = job.context = _Ticket(job, items, items)
        if ticket.spent:
            self.start(_Batch([ticket]))
        else:
            self._add(ticket)
        return SUSPENDED

    def start(self, batch: _Batch) -> None:
        if batch.timer:
            batch.timer.cancel()
            batch.timer = None
        first = batch.tickets[0].job
        self._resume(Job(batch, first.partition, None, None, self.caller, first.item.child(batch, b""), [], None))

    def seal(self, batch: _Batch) -> None:
        self._open.pop(batch, None)

    def answer(self, ticket: _Ticket, results: Sequence[Any] | None, began: float) -> None:
        errors: dict[Item, BaseException] = {}
        for item, result in () if results is None else zip(ticket.unanswered, results, strict=True):
            if isinstance(result, BaseException):
                errors[item] = unwrap(result)
            else:
                item.value = result
        if errors:
            ticket.unanswered = list(errors)
            self.fail(ticket, gravest(list(errors.values())), began)
            return
        job = ticket.job
        self.done += len(ticket.items)
        for item in ticket.items:
            job.fork(self.next, item)
        job.move_on(None, job.item)
        self._let_go(job)

    def fail(self, ticket: _Ticket, error: BaseException, began: float | None) -> None:
        """Deals with a failure that is the ticket's own."""
        job = ticket.job
        if ticket.spent and not isinstance(error, RetryAfter | Pending):
            self.failed, self.last_error = self.failed + 1, error
            outcome = job.task.give_up(job, self, error, ticket.spent + 1)
        else:
            outcome = self.recover(job, error, began)
        if outcome is None:
            self._let_go(job)

    def _let_go(self, job: Job) -> None:
        job.context, job.underway = None, True
        self._resume(job)

    def _add(self, ticket: _Ticket) -> None:
        key, count = ticket.job.item.key, len(ticket.unanswered)
        batch = self._room_for(key, count) or self._open_batch()
        batch.tickets.append(ticket)
        batch.size += count
        if key is not None:
            batch.keys.add(key)
        if batch.size == self._size:
            self.seal(batch)
            if batch.timer:
                self.start(batch)

    def _room_for(self, key: bytes | None, count: int) -> _Batch | None:
        for batch in reversed(list(islice(reversed(self._open), _BATCHES_TRIED))):
            if batch.closed:  # Its job may have been dropped, and would never call a newcomer.
                self.seal(batch)
            elif key not in batch.keys and batch.size + count <= self._size:
                return batch
        return None

    def _open_batch(self) -> _Batch:
        batch = _Batch([])
        batch.timer = self._loop.call_later(self._wait, self.start, batch)
        self._open[batch] = None
        return batch


class _Caller(Step):
    def __init__(self, site: OperatorContext, step: MapBatch) -> None:
        super().__init__(site, step.function, twin=step)
        self.waits = True
        self.latencies = step.latencies
        self._step = step

    def parts(self, job: Job) -> list[Job]:
        return [ticket.job for ticket in job.item.value.tickets]

    def call(self, job: Job, item: Item) -> Any:
        self._step.seal(item.value)
        job.since = self.now()
        return self.function([each.value for ticket in item.value.living() for each in ticket.unanswered])

    def deliver(self, job: Job, item: Item, result: Any) -> Operator | None:
        tickets: list[_Ticket] = item.value.tickets
        results = None if result is None else iter(_checked(result, sum(len(each.unanswered) for each in tickets)))
        for ticket in tickets:
            own = None if results is None else list(islice(results, len(ticket.unanswered)))
            if ticket.job.dead:
                ticket.job.task.finish(ticket.job)
            else:
                self._step.answer(ticket, own, job.since)
        return None

    def recover(self, job: Job, error: BaseException, began: float | None = None) -> Operator | None:
        step, tickets, error = self._step, job.item.value.living(), unwrap(error)
        alone = len(tickets) == 1 and job.attempt == 1 and not isinstance(error, Excused)
        if alone or isinstance(error, Pending) or not isinstance(error, Exception):
            for ticket in tickets:
                step.fail(ticket, error, began)
        elif isinstance(error, Reject):
            step.failed += 1
            for half in (tickets[: len(tickets) // 2], tickets[len(tickets) // 2 :]):
                if half:
                    step.start(_Batch(half))
        elif tickets:
            self._retry_or_take_apart(job, tickets, error, began)
        return SUSPENDED

    def _retry_or_take_apart(self, job: Job, tickets: list[_Ticket], error: Exception, began: float | None) -> None:
        step, attempt = self._step, job.attempt
        again = self.try_again(job, error, began)
        step.failed, step.retried = step.failed + self.failed, step.retried + self.retried
        self.failed = self.retried = 0
        for ticket in tickets:
            trial = step.trial(ticket.job, error, began)  # So that the status says what each record waits on.
            if not again:
                ticket.spent = trial.failures + attempt
                step.start(_Batch([ticket]))


def _exhaust(function: Callable[[list[Any]], Any], values: list[Any]) -> Any:
    """Runs a generator inside the call, where its thread or process and its timeout apply."""
    results = function(values)
    return [detached(each) for each in results] if isinstance(results, Iterator) else results


def _checked(result: Any, count: int) -> list[Any]:
    if isinstance(result, str | bytes | Mapping | Set) or not isinstance(result, Iterable):
        got = type(result).__name__
    elif len(results := list(result)) != count:
        got = f"{len(results)} results"
    else:
        return results
    raise TypeError(f"A map_batch function returns None or one result per input: {count} here, not {got}.")

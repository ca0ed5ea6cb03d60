"""`map_batch`.

Each job hands in a ticket with its items and is suspended, holding no slot. A batch of tickets is itself a job,
which takes one slot and passes the step's gate. It stays open to more tickets until it is called, so batches grow
when the service is slow.
"""

import asyncio
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from heapq import heappop
from typing import Any

from msgspec import Struct

from asyncstreams._codecs import Pending
from asyncstreams._errors import Reject, RetryAfter
from asyncstreams._operators.site import Site
from asyncstreams._operators.steps import Step
from asyncstreams._scheduling.calls import Excused, unwrap
from asyncstreams._scheduling.job import SUSPENDED, Item, Job, Operator


class _Ticket(Struct, eq=False):
    job: Job
    items: list[Item]
    unanswered: list[Item]
    spent: int = 0  # The attempts of a batch that it was in, once that has run out of them.


class _Batch(Struct, eq=False):
    tickets: list[_Ticket]
    keys: set[bytes]
    size: int = 0
    timer: asyncio.TimerHandle | None = None


class _Nobody:
    """The owner of a batch's job, which belongs to no task."""

    group, number, origin, ran_out, starting, closed = "", 0, 0, 0, True, False

    def finish(self, job: Job) -> None:
        """A batch has no effects of its own."""

    def set_aside(self, job: Job) -> bool:
        return False

    def wait_for(self, job: Job, pending: Pending) -> None:
        raise pending

    def give_up(self, job: Job, operator: Operator, error: BaseException, attempts: int) -> Operator | None:
        raise error


class MapBatch(Step):
    """Records' jobs stand at it with `context` a ticket, and batches' jobs stand at its `caller`."""

    def __init__(self, site: Site, function: Callable[[list[Any]], Any], size: int, wait: float) -> None:
        super().__init__(site, function)
        self.caller = _Caller(site, self)
        self.waits = False
        self._size = size
        self._wait = wait
        self._open: list[_Batch] = []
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
            self.submit([ticket])
        else:
            self._add(ticket)
        return SUSPENDED

    def submit(self, tickets: list[_Ticket]) -> None:
        self._start(_Batch(tickets, set()))

    def seal(self, batch: _Batch) -> None:
        if batch in self._open:
            self._open.remove(batch)

    def answer(self, ticket: _Ticket, results: Sequence[Any] | None) -> None:
        errors = []
        if results is not None:
            for item, result in zip(ticket.unanswered, results, strict=True):
                if isinstance(result, BaseException):
                    errors.append((item, result))
                else:
                    item.value = result
        if errors:
            ticket.unanswered = [item for item, _ in errors]
            self.fail(ticket, next((error for _, error in errors if isinstance(error, Reject)), errors[0][1]))
            return
        job = ticket.job
        self.done += len(ticket.items)
        for item in ticket.items:
            job.fork(self.next, item)
        job.move_on(None, job.item)
        self._let_go(job)

    def fail(self, ticket: _Ticket, error: BaseException, began: float | None = None) -> None:
        job = ticket.job
        if ticket.spent and not isinstance(error, RetryAfter | Pending):
            self.failed += 1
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
        for batch in self._open[-8:]:
            if key not in batch.keys and batch.size + count <= self._size:
                break
        else:
            batch = _Batch([], set())
            batch.timer = self._loop.call_later(self._wait, self._start, batch)
            self._open.append(batch)
        batch.tickets.append(ticket)
        batch.size += count
        if key is not None:
            batch.keys.add(key)
        if batch.size == self._size:
            self.seal(batch)
            if batch.timer:
                self._start(batch)

    def _start(self, batch: _Batch) -> None:
        if batch.timer:
            batch.timer.cancel()
            batch.timer = None
        first = batch.tickets[0].job
        item = first.item.child(batch, b"")
        self._resume(Job(_Nobody(), first.partition, None, None, self.caller, item, [], None))


class _Caller(Step):
    def __init__(self, site: Site, step: MapBatch) -> None:
        super().__init__(site, step.function, twin=step)
        self.waits = True
        self.latencies = step.latencies
        self._step = step

    def parts(self, job: Job) -> list[Job]:
        return [ticket.job for ticket in job.item.value.tickets]

    def call(self, job: Job, item: Item) -> Any:
        self._step.seal(item.value)
        tickets = self._living(item.value)
        if not tickets:
            return asyncio.sleep(0)
        return self.function([each.value for ticket in tickets for each in ticket.unanswered])

    def deliver(self, job: Job, item: Item, result: Any) -> Operator | None:
        batch: _Batch = item.value
        count = sum(len(ticket.unanswered) for ticket in batch.tickets)
        if result is not None:
            listed = isinstance(result, Iterable) and not isinstance(result, str | bytes | Mapping | Set)
            result = list(result) if listed else result
            if not listed or len(result) != count:
                got = f"{len(result)} results" if listed else type(result).__name__
                raise TypeError(f"A map_batch function returns None or one result per input: {count} here, not {got}.")
        start = 0
        for ticket in batch.tickets:
            end = start + len(ticket.unanswered)
            if ticket.job.dead:
                ticket.job.task.finish(ticket.job)
            else:
                self._step.answer(ticket, None if result is None else result[start:end])
            start = end
        return None

    def recover(self, job: Job, error: BaseException, began: float | None = None) -> Operator | None:
        step, tickets, attempt = self._step, self._living(job.item.value), job.attempt
        error = unwrap(error)
        alone = len(tickets) == 1 and attempt == 1 and not isinstance(error, Excused)
        if alone or isinstance(error, Pending) or not isinstance(error, Exception):
            for ticket in tickets:
                step.fail(ticket, error, began)
        elif isinstance(error, Reject):
            step.failed += 1
            for half in (tickets[: len(tickets) // 2], tickets[len(tickets) // 2 :]):
                if half:
                    step.submit(half)
        elif tickets:
            again = self.try_again(job, error, began)
            step.failed, step.retried, step.last_error = step.failed + 1, step.retried + again, self.last_error
            for ticket in () if again else tickets:
                ticket.spent = attempt
                step.submit([ticket])
        return SUSPENDED

    def _living(self, batch: _Batch) -> list[_Ticket]:
        for ticket in batch.tickets:
            if ticket.job.dead:
                ticket.job.task.finish(ticket.job)
        batch.tickets = [ticket for ticket in batch.tickets if not ticket.job.dead]
        return batch.tickets

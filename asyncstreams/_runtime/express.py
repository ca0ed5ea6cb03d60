"""Shortcuts for the commonest stage: one with no state, no event time and no tracing.

Each does for an ordinary record exactly what the task and the operators would, in one frame, and where it can with
the bookkeeping done once per batch.

At anything out of the ordinary it makes the record's job, stands it at the
operator concerned, and leaves the rest to the general path. `tests/api/test_express.py` holds the two paths equal.
"""

from __future__ import annotations

from collections.abc import Callable
from contextvars import Context
from typing import TYPE_CHECKING, Any, NamedTuple

from asyncstreams._broker.protocol import RECORD_OVERHEAD, Incoming
from asyncstreams._operators.destination import Destination, headers_size
from asyncstreams._operators.edges import Sink, Source, passed_on
from asyncstreams._operators.steps import Filter, ForEach, Map, Step
from asyncstreams._runtime.reader import Reader
from asyncstreams._scheduling.job import Item, Job, Operator, size_of
from asyncstreams._scope import Scope

if TYPE_CHECKING:
    from asyncstreams._runtime.task import Task


class Line(NamedTuple):
    """Plain steps, one after another, and at most one sink that writes values as they come."""

    steps: list[tuple[Step, Callable[[Any], Any], bool, bool]]  # With whether each maps, and whether it filters.
    sink: Sink | None


def applies(task: Task, reader: Reader) -> bool:
    return reader.is_ordinary and not (task.state or reader.source.timed or task.commons.tracer)


def line_after(source: Source) -> Line | None:
    steps: list[tuple[Step, Callable[[Any], Any], bool, bool]] = []
    operator = source.next
    while isinstance(operator, Map | Filter | ForEach) and not operator.waits:
        steps.append((operator, operator.function, isinstance(operator, Map), isinstance(operator, Filter)))
        operator = operator.next
    return Line(steps, operator) if operator is None or (isinstance(operator, Sink) and operator.direct) else None


def run_line(task: Task, reader: Reader, line: Line, scope: Scope, context: Context, pristine: Context) -> None:
    """Takes records from source to outbox with no job of their own, until one needs one or the turn is over."""
    inbox, source, slots, outbox, (steps, sink) = reader.inbox, reader.source, task.commons.slots, task.outbox, line
    decode, stopwatch, slice_end = source.decode, slots.stopwatch, slots.slice_end
    if sink and sink.direct:
        destination, encode = sink.direct
        placed, most, latest = destination.placed, destination.limit - RECORD_OVERHEAD, destination.latest
        partitions, queues, room = destination.partitions, outbox.queues, outbox.limit - outbox.size
    scope.job = shown = reader.job_for(inbox[0])  # Stands in for each record in turn, for logs and the status.
    shown.lane = reader.lane
    finished = written = weight = 0
    operator: Operator
    value: Any
    stop: tuple[Operator, Any, BaseException | None, Any] | None = None
    while inbox and not stop:
        shown.record = record = inbox.popleft()
        shown.key = key = record.key
        value, operator = record.value, source
        try:
            if value is None or (key is None and source.expects_keys):
                stop = (source, value, None, None)
                break
            value = decode(value)
            for step, function, maps, filters in steps:
                shown.operator = operator = step
                result = function(value)
                if type(result) is not step._plain_type and step.must_await(result):
                    stop = (step, value, None, result)
                    break
                if filters and not result:
                    step.done += 1
                    break
                step.done += 1
                if maps:
                    value = result
            else:
                if sink:
                    operator, timestamp, headers = sink, record.timestamp, record.headers
                    if value is None or not 0 <= timestamp <= latest:
                        stop = (sink, value, None, None)
                        break
                    data = encode(value)
                    size = len(data) + len(key) if key is not None else len(data)
                    if headers:
                        headers = passed_on(headers)
                        size += headers_size(headers)
                    if size > most:
                        stop = (sink, value, None, None)
                        break
                    number = placed.get(key)
                    if number is None:
                        number = destination.place(shown, key)
                    queues[partitions[number]].append((key, data, timestamp, headers or ()))
                    written += 1
                    weight += size + RECORD_OVERHEAD
        except BaseException as error:
            stop = (operator, value, error, None)
        if not stop:
            finished += 1
            try:
                if stopwatch() > slice_end or context != pristine or (weight and weight > room):
                    break
            except Exception:  # As in `changed`.
                break
    task.finished += finished
    source.done += finished + bool(stop and stop[0] is not source)
    if sink and written:
        sink.done += written
        task.weigh(weight)
    if stop:
        scope.job = _hand_over(task, reader, record, scope, *stop)


def _hand_over(
    task: Task,
    reader: Reader,
    record: Incoming,
    scope: Scope,
    operator: Operator,
    value: Any,
    error: BaseException | None,
    call: Any,
) -> Job:
    scope.job = job = reader.job_for(record)
    job.operator, job.item.value, job.call = operator, value, call
    if error is None and call is None:
        task.admit(job, True, reader.tracker.unfinished, record.offset)
    else:
        wait = operator if error is None else operator.recover(job, error)
        task.take_up(job, wait, reader.tracker.unfinished, record.offset)
    return job


def admit_many(task: Task, reader: Reader, most: int) -> None:
    """Admits up to `most` records whose first step is async. One that is first in its lane is decoded on the way."""
    inbox, source, book = reader.inbox, reader.source, reader.tracker.unfinished
    tails, ready = task.lanes.tails, task.ready
    decode, step, key_codec, origin = source.decode, source.next, source.key_codec, reader.origin
    keyed, lane, now = reader.keyed, reader.lane, task.commons.loop.time()
    records, room = task.commons.buffer.room(task.held, task.held_size)
    operator: Operator | None
    was_ready, admitted, used, decoded = bool(ready), 0, 0, 0
    for admitted in range(1, min(len(inbox), records, most) + 1):  # noqa: B007
        record = inbox.popleft()
        key, value, offset, headers = record.key, record.value, record.offset, record.headers
        size = len(key) + len(value) if key is not None and value is not None and not headers else size_of(record)
        if keyed:
            lane = key
        tail, operator = tails.get(lane), source
        if tail is None and value is not None and key is not None:
            try:
                value, operator = decode(value), step
                decoded += 1
            except BaseException:  # It is decoded again in its lane, where the error policy applies.
                pass
        item = Item(value, key, key_codec, record.timestamp, headers)
        book[offset] = job = Job(task, origin, record, key, operator, item, [], lane, book, offset, size, now)
        if lane is not None:
            tails[lane] = job
        if tail is None:
            ready.append(job)
        else:
            tail.behind = job
        if (used := used + size) >= room:
            break
    source.done += decoded
    task.occupy(admitted, used)
    if ready and not was_ready:
        task.commons.slots.turns.append(ready)


def add_shortcuts(task: Task) -> None:
    """Lets the result of a map that leads straight to a sink go there, and its job finish, in one step."""
    for step in task.program.operators.values() if not task.timeline and applies(task, task.readers[0]) else ():
        if isinstance(step, Map) and isinstance(step.next, Sink) and step.next.direct:
            step.shortcut = _finisher(step, step.next, *step.next.direct)


def _finisher(step: Map, sink: Sink, destination: Destination, encode: Callable[[Any], bytes]) -> Callable[..., bool]:
    most = destination.limit - RECORD_OVERHEAD

    def finish(task: Task, job: Job, item: Item, value: Any) -> bool:
        key, timestamp, headers = item.key, item.timestamp, item.headers
        number = destination.placed.get(key)
        if key is None or number is None or value is None or not 0 <= timestamp <= destination.latest:
            return False
        if job.outputs or job.book is None or not task.starting or task.blocker:
            return False
        try:
            data = encode(value)
        except BaseException:  # The sink meets it again, and the error policy applies.
            return False
        size = len(key) + len(data)
        if headers:
            headers = passed_on(headers)
            size += headers_size(headers)
        if size > most:
            return False
        outbox, buffer = task.outbox, task.buffer
        outbox.queues[destination.partitions[number]].append((key, data, timestamp, headers or ()))
        outbox.size = size = outbox.size + size + RECORD_OVERHEAD
        if size > outbox.mark:
            outbox.alert()
        step.done += 1
        sink.done += 1
        task.finished += 1
        del job.book[job.entry]
        task.held -= 1
        buffer.records -= 1
        task.held_size -= (size := job.size)
        buffer.size -= size
        if (following := job.behind) is not None:
            job.behind = None
            task.start(following)
        elif job.lane is not None:
            del task.lanes.tails[job.lane]
        if task.dispatcher.full:
            task.dispatcher.schedule()
        if not task.dirty:
            task.touch()
        return True

    return finish

"""Shortcuts into and out of the first async step of a stage with no state, no event time and no tracing.

Each does for an ordinary record exactly what the task and the operators would, in one frame, and leaves any other
to the general path. `tests/api/test_express.py` holds the two paths equal.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from asyncstreams._broker.protocol import RECORD_OVERHEAD
from asyncstreams._operators.destination import Destination, headers_size
from asyncstreams._operators.sinks import Sink, passed_on
from asyncstreams._operators.steps import Map
from asyncstreams._runtime.reader import Reader
from asyncstreams._scheduling.job import Item, Job, Operator, size_of

if TYPE_CHECKING:
    from asyncstreams._runtime.task import Task


def applies(task: Task, reader: Reader) -> bool:
    special = task.state or reader.source.timed or task.commons.tracer or task.program.keeps_order
    return reader.is_ordinary and not special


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

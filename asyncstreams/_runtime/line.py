"""Takes records from source to outbox in one frame, with no job of their own, for as long as none has to wait.

It serves a stage that is a straight line of steps, while its task has nothing unfinished. At anything out of the
ordinary it makes the record's job, stands it at the operator concerned, and leaves the rest to the general path.
`tests/api/test_express.py` holds the two paths equal.

A line of plain steps runs in the dispatcher. One with an `async def` runs in a runner, as a `Sprint`, because a
call that does suspend must go on in the asyncio task that began it.
"""

from __future__ import annotations

from collections.abc import Callable, Coroutine, Generator
from contextvars import Context
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from asyncstreams._broker.protocol import RECORD_OVERHEAD
from asyncstreams._operators.destination import headers_size
from asyncstreams._operators.sinks import Sink, passed_on
from asyncstreams._operators.sources import Source
from asyncstreams._operators.steps import Filter, ForEach, Map, Step
from asyncstreams._runtime.reader import Reader
from asyncstreams._scheduling.job import SUSPENDED, Item, Job, Operator
from asyncstreams._scheduling.runner import Runner
from asyncstreams._scope import SCOPE

if TYPE_CHECKING:
    from asyncstreams._runtime.task import Task


class Line(NamedTuple):
    """Steps, one after another, and at most one sink that writes values as they come."""

    # With whether each is async, whether it maps, and whether it filters.
    steps: list[tuple[Step, Callable[[Any], Any], bool, bool, bool]]
    sink: Sink | None

    @property
    def is_async(self) -> bool:
        return any(is_async for _, _, is_async, _, _ in self.steps)


class Stop(NamedTuple):
    """Where a record left the line, with what value, and the error or unfinished call that made it."""

    operator: Operator
    value: Any
    error: BaseException | None = None
    call: Any = None


class Begun:
    """A coroutine that has run as far as its first suspension."""

    def __init__(self, coroutine: Coroutine[Any, Any, Any], waiting: Any) -> None:
        self._coroutine = coroutine
        self._waiting = waiting

    def __await__(self) -> Generator[Any, Any, Any]:
        coroutine, waiting = self._coroutine, self._waiting
        resume: Callable[[Any], Any]
        while True:
            try:
                resume, answer = coroutine.send, (yield waiting)
            except GeneratorExit:
                coroutine.close()
                raise
            except BaseException as error:
                resume, answer = coroutine.throw, error
            try:
                waiting = resume(answer)
            except StopIteration as end:
                return end.value


class Sprint(Operator):
    """Runs a line on the runner that takes up its job. If a call suspends, the job becomes that record's."""

    def __init__(self, task: Task, reader: Reader, line: Line) -> None:
        super().__init__("sprint", -1, "stop")
        self._task, self._reader, self._line = task, reader, line

    def offer(self) -> None:
        task, item = self._task, Item(None, None, self._reader.source.key_codec, 0, ())
        task.commons.slots.offer(task.ready, Job(task, task.id, None, None, self, item, [], None, size=-1))

    def apply(self, job: Job, item: Item) -> Operator | None:
        task, reader, runner = self._task, self._reader, cast(Runner, SCOPE.get())
        task.dispatcher.schedule()
        if task.held or not reader.inbox:
            return SUSPENDED
        began, before = task.commons.loop.time(), [step.done for step, *_ in self._line.steps]
        stop = _run(task, reader, self._line, job, runner.context, runner.pristine, runner.task.cancelling)
        self._note_latencies(
            task.commons.loop.time() - began, before, stop.operator if stop and stop.error is not None else None
        )
        if stop and isinstance(stop.call, Begun) and job.record:
            job.item, job.call = reader.job_for(job.record).item, stop.call
            job.item.value, job.lane = stop.value, job.key if reader.keyed else reader.lane
            task.take_up(job, SUSPENDED, reader.tracker.unfinished, job.record.offset)
            return stop.operator
        if stop:
            runner.job = _hand_over(task, reader, job, stop)
        return SUSPENDED

    def recover(self, job: Job, error: BaseException) -> Operator | None:
        raise error  # The line deals with the errors of records, so this is none of theirs.

    def _note_latencies(self, elapsed: float, before: list[int], failed: Operator | None) -> None:
        """Calls are not timed one by one here. Each is given the mean."""
        steps = zip(self._line.steps, before, strict=True)
        calls = [(step, step.done - done + (step is failed)) for (step, _, is_async, _, _), done in steps if is_async]
        mean = elapsed / max(1, sum(count for _, count in calls))
        for step, count in calls:
            step.latencies.add(count, mean)


def line_after(source: Source) -> Line | None:
    steps: list[tuple[Step, Callable[[Any], Any], bool, bool, bool]] = []
    at = source.next
    while isinstance(at, Map | Filter | ForEach) and (not at.waits or (at.declared_async and at.gate is None)):
        steps.append((at, at.function, at.declared_async, isinstance(at, Map), isinstance(at, Filter)))
        at = at.next
    return Line(steps, at) if at is None or (isinstance(at, Sink) and at.direct) else None


def run_plain(task: Task, reader: Reader, line: Line, context: Context, pristine: Context) -> None:
    scope = task.commons.turns.scope
    scope.job = shown = reader.job_for(reader.inbox[0])
    if stop := _run(task, reader, line, shown, context, pristine, int):
        scope.job = _hand_over(task, reader, shown, stop)


def _run(
    task: Task,
    reader: Reader,
    line: Line,
    shown: Job,
    context: Context,
    pristine: Context,
    cancelled: Callable[[], int],
) -> Stop | None:
    """Goes on until the turn is over. `shown` stands in for each record in turn, for logs and the status."""
    inbox, source, slots, outbox, (steps, sink) = reader.inbox, reader.source, task.commons.slots, task.outbox, line
    decode, stopwatch, slice_end = source.decode, slots.stopwatch, slots.slice_end
    if sink and sink.direct:
        destination, encode = sink.direct
        placed, most, latest = destination.placed, destination.limit - RECORD_OVERHEAD, destination.latest
        partitions, queues, room = destination.partitions, outbox.queues, outbox.limit - outbox.size
    shown.partition, shown.lane = reader.origin, reader.lane
    finished = written = weight = 0
    operator: Operator
    value: Any
    stop: Stop | None = None
    while inbox and not stop:
        shown.record = record = inbox.popleft()
        shown.key = key = record.key
        value, operator = record.value, source
        try:
            if value is None or (key is None and source.expects_keys):
                stop = Stop(source, value)
                break
            value = decode(value)
            for step, function, is_async, maps, filters in steps:
                shown.operator = operator = step
                result = function(value)
                if is_async:
                    try:
                        stop = Stop(step, value, None, Begun(result, result.send(None)))
                        break
                    except StopIteration as end:
                        result = end.value
                elif type(result) is not step.plain_type and step.must_await(result):
                    stop = Stop(step, value, None, result)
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
                        stop = Stop(sink, value)
                        break
                    data = encode(value)
                    size = len(data) + len(key) if key is not None else len(data)
                    if headers:
                        headers = passed_on(headers)
                        size += headers_size(headers)
                    if size > most:
                        stop = Stop(sink, value)
                        break
                    number = placed.get(key)
                    if number is None:
                        number = destination.place(shown, key)
                    queues[partitions[number]].append((key, data, timestamp, headers or ()))
                    written += 1
                    weight += size + RECORD_OVERHEAD
        except BaseException as error:
            stop = Stop(operator, value, error)
        if not stop:
            finished += 1
            try:
                if stopwatch() > slice_end or context != pristine or cancelled() or (weight and weight > room):
                    break
            except Exception:  # As in `changed`.
                break
    task.finished += finished
    source.done += finished + bool(stop and stop.operator is not source)
    if sink and written:
        sink.done += written
        task.weigh(weight)
    task.touch()
    return stop


def _hand_over(task: Task, reader: Reader, shown: Job, stop: Stop) -> Job:
    record = cast(Any, shown.record)
    job = reader.job_for(record)
    job.operator, job.item.value, job.call = stop.operator, stop.value, stop.call
    if stop.error is None and stop.call is None:
        task.admit(job, True, reader.tracker.unfinished, record.offset)
    else:
        wait = stop.operator if stop.error is None else stop.operator.recover(job, stop.error)
        task.take_up(job, wait, reader.tracker.unfinished, record.offset)
    return job

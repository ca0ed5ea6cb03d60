"""OpenTelemetry: a consumer span for each record, and under it one for each call that is awaited.

A record's span is the creation context of all its outputs. It is put into their headers as the record finishes, so
sinks, repartitions and dead letters need know nothing of it, and handlers see the headers that the producer wrote.
"""

from __future__ import annotations

import traceback
from collections.abc import AsyncIterator, Awaitable, Callable, Generator, Iterator
from contextlib import AbstractContextManager, asynccontextmanager, contextmanager
from inspect import isawaitable
from typing import Any

from opentelemetry import context, propagate, trace
from opentelemetry.context import Context
from opentelemetry.trace import Link, Span, SpanKind, StatusCode

from asyncstreams._api.errors import RetryAfter
from asyncstreams._broker.protocol import Headers
from asyncstreams._calls.call import Call
from asyncstreams._calls.retries import unwrap
from asyncstreams._calls.scope import SCOPE
from asyncstreams._core.job import Job, Operator, Output
from asyncstreams._observe.text import error_text, key_text, secrets_of
from asyncstreams._operators.destination import record_size
from asyncstreams._operators.functions import is_async
from asyncstreams._task.background import background
from asyncstreams._task.context import WorkerContext


class Tracing:
    """`job.span` is the context that holds the job's span, and any baggage that came with its record."""

    def __init__(self, worker: WorkerContext) -> None:
        self._worker = worker
        self._tracer = trace.get_tracer("asyncstreams")
        self._secrets = secrets_of(worker.settings)
        self._open: set[Job] = set()
        worker.sender.trace_headers = _current_headers

    def watch(self, step: Call) -> None:
        step.function = self._traced(step, step.function)

    def begin(self, job: Job) -> None:
        if job.record is not None:
            self._context(job)

    def fail(self, job: Job, operator: Operator, error: BaseException) -> None:
        span = trace.get_current_span(self._context(job))
        span.set_attribute("asyncstreams.step", operator.name)
        self._record(span, job, error)

    def end(self, job: Job) -> None:
        if job.span is None and job.record is None:
            return
        if job.outputs:
            self._carry(job)
        self._close(job)

    @asynccontextmanager
    async def sweeping(self) -> AsyncIterator[None]:
        async with background(self._worker.shutdown.fail) as chores:
            chores.start(self._keep_sweeping())
            try:
                yield
            finally:
                self._sweep(everything=True)

    async def _keep_sweeping(self) -> None:
        while True:
            await self._worker.environment.rest(1)
            self._sweep()

    def _sweep(self, *, everything: bool = False) -> None:
        """Ends the spans of jobs that will not finish here: they were parked, or have moved, or the worker stops."""
        for job in [job for job in self._open if everything or job.dead]:
            trace.get_current_span(job.span).set_attribute("asyncstreams.unfinished", True)
            self._close(job)

    def _close(self, job: Job) -> None:
        if job in self._open:
            self._open.remove(job)
            trace.get_current_span(job.span).end()

    def _context(self, job: Job) -> Context:
        if job.span is None:
            job.span = self._start(job)
            self._open.add(job)
        found: Context = job.span
        return found

    def _start(self, job: Job) -> Context:
        topic, number = job.partition
        attributes: dict[str, Any] = {
            "messaging.system": "kafka",
            "messaging.consumer.group.name": self._worker.settings.group,
            "messaging.destination.name": topic,
            "messaging.destination.partition.id": str(number),
        }
        if job.key is not None:
            attributes["messaging.kafka.message.key"] = key_text(job.key)
        if (record := job.record) is None:
            span = self._tracer.start_span(f"timer {topic}", Context(), attributes=attributes)
            return trace.set_span_in_context(span, Context())
        attributes |= {
            "messaging.operation.name": "process",
            "messaging.operation.type": "process",
            "messaging.kafka.offset": record.offset,
        }
        if record.value is None:
            attributes["messaging.kafka.message.tombstone"] = True
        carrier = {name: value.decode(errors="replace") for name, value in record.headers if value is not None}
        parent = propagate.extract(carrier, Context())
        span = self._tracer.start_span(f"process {topic}", parent, SpanKind.CONSUMER, attributes, _links([parent]))
        return trace.set_span_in_context(span, parent)

    def _carry(self, job: Job) -> None:
        carrier: dict[str, str] = {}
        propagate.inject(carrier, self._context(job))
        ours = [(name, value.encode()) for name, value in carrier.items()]
        inherited = [tuple(header) for header in job.record.headers if header[0] in carrier] if job.record else []
        for output in job.outputs:
            kept = [header for header in output.headers if tuple(header) not in inherited]
            given = {name for name, _ in kept}  # What a step has set itself stands.
            headers = [*(header for header in ours if header[0] not in given), *kept]  # The last are the runtime's.
            # A record that just fits its topic goes as it is: a trace is not worth a refusal.
            if _size(output, headers) <= self._worker.destinations.get(output.partition.topic).limit:
                job.output_size += _size(output, headers) - _size(output, output.headers)
                output.headers = headers

    def _traced(self, step: Call, function: Callable[..., Any]) -> Callable[..., Any]:
        declared_async = is_async(function)

        def call(*arguments: Any) -> Any:
            if (scope := SCOPE.get()) is None or (job := scope.job) is None:
                return function(*arguments)
            if declared_async:
                result = function(*arguments)
            else:
                with self._calling(step, job) if step.takes_batches else self._within_record(step, job):
                    result = function(*arguments)
            return _Awaited(result, lambda: self._calling(step, job)) if isawaitable(result) else result

        return call

    @contextmanager
    def _calling(self, step: Call, job: Job) -> Iterator[None]:
        """The span of one attempt. A batch has no one parent, so it links to its records."""
        attributes = {"asyncstreams.attempt": job.attempt}
        records = step.stands_for(job)
        if not step.takes_batches:
            parent, links = self._context(records[0]), []
        else:
            parent, links = Context(), _links([self._context(record) for record in records])
            attributes["messaging.batch.message_count"] = len(records)
        span = self._tracer.start_span(step.name, parent, attributes=attributes, links=links)
        try:
            with self._within(trace.set_span_in_context(span, parent)):
                yield
        except BaseException as error:
            if not isinstance(unwrap(error), RetryAfter):
                self._record(span, records[0] if records else job, unwrap(error))
            raise
        finally:
            span.end()

    def _within_record(self, step: Call, job: Job) -> AbstractContextManager[None]:
        return self._within(self._context(step.stands_for(job)[0]))

    @contextmanager
    def _within(self, current: Context) -> Iterator[None]:
        token = context.attach(current)
        try:
            yield
        finally:
            context.detach(token)

    def _record(self, span: Span, job: Job, error: BaseException) -> None:
        """Not `record_exception`, which would send the message as it is."""
        if span.is_recording():
            name, text = type(error).__qualname__, error_text(error, job, self._secrets)
            stack = "".join(traceback.format_tb(error.__traceback__))
            span.add_event(
                "exception", {"exception.type": name, "exception.message": text, "exception.stacktrace": stack}
            )
            span.set_attribute("error.type", name)
            span.set_status(StatusCode.ERROR, text)


class _Awaited:
    """Unlike a coroutine around it, this passes on a `close` that comes before the first step."""

    def __init__(self, work: Awaitable[Any], around: Callable[[], Any]) -> None:
        self._work = work
        self._around = around

    def __await__(self) -> Generator[Any, Any, Any]:
        return self._run().__await__()

    def close(self) -> None:
        getattr(self._work, "close", tuple)()

    async def _run(self) -> Any:
        with self._around():
            return await self._work


def _current_headers() -> Headers:
    carrier: dict[str, str] = {}
    propagate.inject(carrier)
    return [(name, value.encode()) for name, value in carrier.items()]


def _links(contexts: list[Context]) -> list[Link]:
    found = (trace.get_current_span(each).get_span_context() for each in contexts)
    return [Link(each) for each in found if each.is_valid]


def _size(output: Output, headers: Headers) -> int:
    return record_size(output.key, output.value, headers)

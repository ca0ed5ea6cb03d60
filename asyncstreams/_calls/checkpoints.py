"""`ctx.checkpoint`: a call inside a handler that is made once, however often the handler runs.

When one of several concurrent calls fails, `asyncio.gather` leaves the others running. They are being paid for, so
their results are still stored, and the next attempt waits for them and does not call again.
"""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from inspect import isawaitable
from typing import Any, Protocol
from weakref import WeakKeyDictionary

from asyncstreams._api.errors import UsageError
from asyncstreams._calls.call import Call
from asyncstreams._calls.checkpoint_rows import Fate, RecordCheckpoints, TaskCheckpoints, Waiter
from asyncstreams._calls.results import ResultCodec, result_codec
from asyncstreams._calls.scope import SCOPE, Scope
from asyncstreams._codecs import Pending
from asyncstreams._core.job import Job
from asyncstreams._formats import Unreadable


class Asker(Protocol):
    """The context of an attempt."""

    def _require_open(self) -> None: ...
    def _met_unreadable(self, error: Unreadable) -> None: ...


@dataclass(slots=True)
class Request:
    """One use of `ctx.checkpoint`. As text, it starts the sentence of an error."""

    asker: Asker
    step: str
    name: str
    full_name: str  # With those of the checkpoints that it is inside.
    uses: int  # How often the attempt has used that before.
    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]

    def __str__(self) -> str:
        return f"The checkpoint {self.name!r:.200} of step {self.step}"


_INSIDE: ContextVar[Request | None] = ContextVar("asyncstreams.checkpoint", default=None)


def enclosing(asker: object) -> Request | None:
    """The checkpoint of this attempt whose function is running here."""
    request = _INSIDE.get()
    return request if request is not None and request.asker is asker else None


class HandlerCheckpoints:
    """One step's, on one worker. `returned` gives a function's return annotation, or raises `UsageError`."""

    def __init__(self, group: str, step: Call, returned: Callable[[Any, object], Any]) -> None:
        self._group = group
        self._step = step
        self._returned = returned
        self._loop = asyncio.get_running_loop()
        self._by_function: WeakKeyDictionary[Any, ResultCodec] = WeakKeyDictionary()
        self._by_annotation: dict[Any, ResultCodec] = {}

    def start(self, job: Job, path: bytes, request: Request) -> Coroutine[Any, Any, Any]:
        if not callable(request.function):
            if isinstance(request.function, Coroutine):
                request.function.close()
            raise UsageError(f"{request} takes a function and then its arguments. Pass it without calling it.")
        return self._run(job, path, request, self._codec_of(request))

    async def _run(self, job: Job, path: bytes, request: Request, codec: ResultCodec) -> Any:
        request.asker._require_open()
        if job.dead or not job.listed:
            raise asyncio.CancelledError
        rows: TaskCheckpoints = job.task.checkpoints
        record = rows.of(job)
        slot = rows.slot(job, path, request.step, request.full_name, request.uses)
        if slot in record.calls or record.must_read(slot):
            await self._find(rows, record, slot, job)
        if (value := record.results.get(slot)) is None:
            value = await self._call(rows, record, slot, job, request, codec)
        else:
            record.results[slot] = None
            self._step.checkpoints_reused += 1
        if not rows.is_durable(record):
            await self._wait(rows.after_commit, record, job)
        while True:
            try:
                return codec.decode(value, request)
            except Pending as pending:
                await pending.wait()
            except Unreadable as error:
                request.asker._met_unreadable(error)
                raise

    async def _find(self, rows: TaskCheckpoints, record: RecordCheckpoints, slot: bytes, job: Job) -> None:
        while True:
            if record.must_read(slot):
                await self._wait(rows.after_read, record, job)
            elif slot in record.calls and slot not in record.results:
                await self._share(rows, record, slot)
            else:
                return
            if job.dead or not job.listed:
                raise asyncio.CancelledError

    async def _share(self, rows: TaskCheckpoints, record: RecordCheckpoints, slot: bytes) -> None:
        """Waits for a call of an earlier attempt. If this attempt times out too, the next one makes its own."""
        sharers = record.calls[slot]
        sharers.append(ended := self._loop.create_future())
        try:
            await ended
        except asyncio.CancelledError:
            if record.calls.get(slot) is sharers:
                del record.calls[slot]
                rows.settle(record)
            raise

    async def _call(
        self,
        rows: TaskCheckpoints,
        record: RecordCheckpoints,
        slot: bytes,
        job: Job,
        request: Request,
        codec: ResultCodec,
    ) -> bytes:
        sharers = record.calls[slot] = []
        outside = _INSIDE.set(request)
        try:
            result = request.function(*request.args, **request.kwargs)
            if isawaitable(result):
                result = await result
            value = None
            while value is None:
                try:
                    value = codec.encode(result, request)
                except Pending as pending:
                    await pending.wait()
            if job.task.closed or record.fate is Fate.FINISHED or record.calls.get(slot) is not sharers:
                raise asyncio.CancelledError  # Nobody wants it any more.
            rows.put(record, slot, value, request)
            self._step.checkpoints_stored += 1
            return value
        finally:
            if record.calls.get(slot) is sharers:
                del record.calls[slot]
                rows.settle(record)
            for sharer in sharers:
                if not sharer.done():
                    sharer.set_result(None)
            _INSIDE.reset(outside)

    def _wait(
        self, register: Callable[[RecordCheckpoints, Waiter], None], record: RecordCheckpoints, job: Job
    ) -> Awaitable[None]:
        if job.task.closed:
            raise asyncio.CancelledError
        done: asyncio.Future[None] = self._loop.create_future()
        register(record, done)
        scope = SCOPE.get() if self._step.timeout else None
        return done if scope is None else _off_the_clock(scope, done)

    def _codec_of(self, request: Request) -> ResultCodec:
        function = request.function
        while isinstance(function, partial):
            function = function.func
        function = getattr(function, "__func__", function)  # A bound method is a new object each time.
        try:
            return self._by_function[function]
        except (KeyError, TypeError):
            pass
        annotation = self._returned(function, request)
        try:
            codec = self._codec_for(annotation)
        except UsageError as error:
            raise UsageError(f"{request} cannot be stored. {error}") from None
        with suppress(TypeError):
            self._by_function[function] = codec
        return codec

    def _codec_for(self, annotation: Any) -> ResultCodec:
        with suppress(KeyError, TypeError):
            return self._by_annotation[annotation]
        codec = result_codec(annotation, self._group, self._step.name)
        with suppress(TypeError):
            self._by_annotation[annotation] = codec
        return codec


async def _off_the_clock(scope: Scope, done: asyncio.Future[None]) -> None:
    """A slow broker is no fault of the step's, so its timeout does not run meanwhile."""
    scope.stop_clock()
    try:
        await done
    finally:
        scope.start_clock()

"""`ctx.checkpoint`: a call inside a handler that is made once, however often the handler runs.

When one of several concurrent calls fails, `asyncio.gather` leaves the others running. They are being paid for, so
their results are still stored, and the next attempt waits for them and does not call again.
"""

import asyncio
from collections.abc import Callable, Coroutine, Mapping, Sequence
from contextlib import suppress
from functools import partial
from inspect import isawaitable
from typing import Any, NamedTuple, Protocol, TypeVar
from weakref import WeakKeyDictionary

from asyncstreams._api.errors import UsageError
from asyncstreams._calls.call import Call
from asyncstreams._calls.checkpoint_rows import Fate, RecordCheckpoints, TaskCheckpoints, Waiter
from asyncstreams._calls.results import ResultCodec, result_codec
from asyncstreams._calls.scope import SCOPE
from asyncstreams._codecs import Pending
from asyncstreams._core.job import Job
from asyncstreams._formats import Unreadable

T = TypeVar("T")


class Asker(Protocol):
    """The context of an attempt."""

    def _require_open(self) -> None: ...
    def _met_unreadable(self, error: Unreadable) -> None: ...


class Label(NamedTuple):
    step: str
    name: str

    def __str__(self) -> str:
        return f"The checkpoint {self.name!r:.200} of step {self.step}"


class Request(NamedTuple):
    name: str
    uses: int  # How often the attempt has used the name before.
    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]


class HandlerCheckpoints:
    """One step's, on one worker. `returned` gives a function's return annotation, or raises `UsageError`."""

    def __init__(self, group: str, step: Call, returned: Callable[[Any, object], Any]) -> None:
        self._group = group
        self._step = step
        self._returned = returned
        self._loop = asyncio.get_running_loop()
        self._by_function: WeakKeyDictionary[Any, ResultCodec] = WeakKeyDictionary()
        self._by_annotation: dict[Any, ResultCodec] = {}

    def start(self, asker: Asker, job: Job, path: bytes, request: Request) -> Coroutine[Any, Any, Any]:
        label = Label(self._step.name, request.name)
        if not callable(request.function):
            if isinstance(request.function, Coroutine):
                request.function.close()
            raise UsageError(f"{label} takes a function and then its arguments. Pass it without calling it.")
        return self._run(asker, job, path, request, self._codec_of(request.function, label), label)

    async def _run(
        self, asker: Asker, job: Job, path: bytes, request: Request, codec: ResultCodec, label: Label
    ) -> Any:
        asker._require_open()
        if job.dead or not job.listed:
            raise asyncio.CancelledError
        rows: TaskCheckpoints = job.task.checkpoints
        record = rows.of(job)
        slot = rows.slot(job, path, self._step.name, request.name, request.uses)
        if slot in record.calls or record.must_read(slot):
            await self._find(rows, record, slot, job)
        if (value := record.results.get(slot)) is None:
            value = await self._call(rows, record, slot, job, request, codec, label)
        else:
            record.results[slot] = None
            self._step.checkpoints_reused += 1
        if not rows.is_durable(record):
            await self._wait(rows.after_commit, record, job)
        try:
            return await _when_ready(codec.decode, value, label)
        except Unreadable as error:
            asker._met_unreadable(error)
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
        label: Label,
    ) -> bytes:
        sharers = record.calls[slot] = []
        try:
            result = request.function(*request.args, **request.kwargs)
            if isawaitable(result):
                result = await result
            value = await _when_ready(codec.encode, result, label)
            if job.task.closed or record.fate is Fate.FINISHED or record.calls.get(slot) is not sharers:
                raise asyncio.CancelledError  # Nobody wants it any more.
            rows.put(record, slot, value, label)
            self._step.checkpoints_stored += 1
            return value
        finally:
            if record.calls.get(slot) is sharers:
                del record.calls[slot]
                rows.settle(record)
            for sharer in sharers:
                if not sharer.done():
                    sharer.set_result(None)

    async def _wait(
        self, register: Callable[[RecordCheckpoints, Waiter], None], record: RecordCheckpoints, job: Job
    ) -> None:
        """A slow broker is no fault of the step's, so its timeout does not run meanwhile."""
        if job.task.closed:
            raise asyncio.CancelledError
        done: asyncio.Future[None] = self._loop.create_future()
        register(record, done)
        scope = SCOPE.get() if self._step.timeout else None
        if scope is None:
            return await done
        scope.stop_clock()
        try:
            return await done
        finally:
            scope.start_clock()

    def _codec_of(self, function: Any, label: Label) -> ResultCodec:
        while isinstance(function, partial):
            function = function.func
        function = getattr(function, "__func__", function)  # A bound method is a new object each time.
        with suppress(KeyError, TypeError):
            return self._by_function[function]
        codec = self._codec_for(self._returned(function, label))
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


async def _when_ready(convert: Callable[[Any, object], T], value: Any, label: Label) -> T:
    while True:
        try:
            return convert(value, label)
        except Pending as pending:
            await pending.wait()

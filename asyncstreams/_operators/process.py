"""`process`: a handler with a context, and its timers.

The context buffers what the handler does, and the step applies that once the attempt has succeeded. So a failed
attempt needs no undoing, and a handler in a thread, or one that outlives its timeout, changes nothing.
"""

import logging
from collections.abc import Callable, Coroutine, Hashable, Sequence
from functools import partial
from typing import Any

from asyncstreams._api.context import Context, KeyValue
from asyncstreams._api.durations import MAX_TIME, epoch_ms, looks_like_seconds, milliseconds, utc
from asyncstreams._api.errors import UsageError
from asyncstreams._api.record import Timer, header_pairs
from asyncstreams._api.store import MapStore, Store
from asyncstreams._calls.checkpoints import HandlerCheckpoints, Request, enclosing
from asyncstreams._codecs import detached, state_codec
from asyncstreams._core.job import Item, Job, Operator
from asyncstreams._core.timers import Due
from asyncstreams._formats import Unreadable, names, rows
from asyncstreams._formats.checkpoints import nested
from asyncstreams._formats.rows import EVENT, NO_CLOCK, WALL, Row
from asyncstreams._operators.context import OperatorContext
from asyncstreams._operators.live import LiveRecord
from asyncstreams._operators.maps import BoundMap, LiveMap
from asyncstreams._operators.remote import run_remotely, snapshot
from asyncstreams._operators.routes import OwnKey
from asyncstreams._operators.stateful import check_size, state_of, write
from asyncstreams._operators.steps import Step
from asyncstreams._state.keyed import StoreInfo
from asyncstreams._state.values import StoredValues

log = logging.getLogger("asyncstreams")


class BoundStore:
    def __init__(self, declared: Store[Any], store: StoreInfo) -> None:
        self.store = store
        self.codec = StoredValues(state_codec(declared._type, store.topic, declared._name, declared._upgrade))
        self.ttl = None if declared._ttl is None else max(1, round(declared._ttl * 1000))

    def read(self, found: dict[bytes, Row], time: int) -> Any:
        row = found.get(self.store.prefix)
        return None if row is None or (row[1] and row[2] <= time) else self.codec.decode(row[0])


class Process(Step):
    def __init__(
        self,
        context: OperatorContext,
        function: Callable[..., Any],
        stores: Sequence[Store[Any] | MapStore[Any, Any]],
        twin: "Process | None" = None,
    ) -> None:
        remote = context.node.policy.run_in == "process"
        super().__init__(context, partial(run_remotely, function) if remote else function, twin)
        self.expands = True
        self._remote = remote
        self.first_branch = self.tag + b"0"
        self.stores: dict[Store[Any], BoundStore] = {}
        self.maps: dict[MapStore[Any, Any], BoundMap] = {}
        for declared in stores:
            if isinstance(declared, MapStore):
                self.maps[declared] = BoundMap(declared, context.stores[declared._name], context.large_keys)
            else:
                self.stores[declared] = BoundStore(declared, context.stores[declared._name])
        self.timers = (
            context.stores.get(self.name) if any(each.shape == "timers" for each in context.node.stores) else None
        )
        self.lag = context.node.lag
        self.wall = context.environment.wall
        self.send = context.send
        self.on_timer: OnTimer | None = None
        self.checkpoints: HandlerCheckpoints | None = None
        self._warned_of_seconds = False

    def warn_of_seconds(self, due: int) -> None:
        if not self._warned_of_seconds:
            self._warned_of_seconds = True
            message = "Step %s set a timer at=%d, which looks like epoch seconds. Give milliseconds or a datetime."
            log.warning(message, self.name, due)

    def with_timers(self, context: OperatorContext, on_timer: Callable[..., Any] | None) -> "Process":
        if on_timer and self.timers:
            self.on_timer = self.timers.on_due = OnTimer(context, on_timer, [*self.stores, *self.maps], self)
            if self.on_timer.lines is not None:
                self.on_timer.lines.key = None  # A timer has no value to tell its bucket by.
        return self

    def connect(self, ports: list[Operator | None]) -> None:
        self.next = ports[0]
        if self.on_timer:
            self.on_timer.next = self.next

    def call(self, job: Job, item: Item) -> Any:
        return self._invoke(job, item, LiveRecord(job, item))

    def _invoke(self, job: Job, item: Item, subject: object) -> Any:
        job.context = context = LiveContext(self, job, item)
        if not self._remote:
            return self.function(subject, context)
        remote = snapshot(context, self.stores)
        context._unreadable = None  # That counts only if the handler asks for the value.
        return self.function(subject, remote)

    def recover_since(self, job: Job, error: BaseException, began: float) -> Operator | None:
        context = job.context
        if isinstance(context, LiveContext):
            context._close()
            job.context = None
            if context._unreadable is not None:  # No retry can help, whatever the handler made of the error.
                return job.task.give_up(job, self, context._unreadable, job.attempt)
        return super().recover_since(job, error, began)

    def deliver(self, job: Job, item: Item, result: Any) -> Operator | None:
        context: LiveContext = job.context
        if self._remote:
            result._replay(context, self.stores)
        if context._unreadable is not None:  # The handler caught it, and went on without the key's state.
            raise context._unreadable
        context._close()
        job.context = None
        if context._writes:
            state = state_of(job)
            for slot, (store, row) in context._writes.items():
                write(job, state, store, slot, row)
        emitted = context._emitted
        if len(emitted) == 1:
            job.item = emitted[0]
            return self.next
        for child in emitted:
            job.fork(self.next, child)
        return None


class OnTimer(Process):
    def call(self, job: Job, item: Item) -> Any:
        due: Due = item.value
        slot = due.slot
        timer = rows.unpack_timer(due.row[0])
        item.timestamp = timer.due
        job.stamp = max(job.stamp, timer.stamp)
        job.seed = names.child_id(timer.parent, b"%s@%s" % (self.tag, slot))
        name = slot.partition(b"\0")[2].decode()
        return self._invoke(job, item, Timer(item.key_codec.load(item.key), name, utc(timer.due)))

    def breaker_key(self, item: Item) -> Hashable:
        return None  # A timer has no value to give the breaker's `key`.


class LiveContext(Context[Any]):
    def __init__(self, step: Process, job: Job, item: Item) -> None:
        self._step = step
        self._job = job
        self._item = item
        self._emitted: list[Item] = []
        self._writes: dict[bytes, tuple[StoreInfo, Row | None]] = {}
        self._maps: dict[BoundMap, LiveMap] | None = None
        self._open = True
        self._uses: dict[str, int] | None = None  # Of each checkpoint's name.
        self._unreadable: Unreadable | None = None

    @property
    def attempt(self) -> int:
        return self._job.attempt

    @property
    def id(self) -> str:
        return self._job.id(self._item.path).hex()

    def emit(self, value: Any, headers: Any = None) -> None:
        self._require_changeable()
        branch = b"%s%d" % (self._step.tag, len(self._emitted)) if self._emitted else self._step.first_branch
        child = self._item.child(detached(value), branch)
        if headers:
            child.headers = (*child.headers, *header_pairs(headers))
        self._emitted.append(child)

    def send(
        self, topic: Any, value: Any, key: Any = Ellipsis, *, timestamp: Any = None, headers: Any = None
    ) -> Coroutine[Any, Any, None]:
        if not self._open:
            raise self._closed()
        if key is Ellipsis:
            key = OwnKey(self._item.key, self._item.key_codec)
        return self._step.send(self._job, topic, value, key, timestamp, headers)

    def state(self, store: Any) -> Any:
        try:
            if self._step.maps and isinstance(store, MapStore):
                return self._map(self._step.maps[store])
            return _LiveValue(self, self._step.stores[store])
        except (KeyError, TypeError):
            raise UsageError(f"Step {self._step.name} uses {store!r}. Add it to process(..., stores=[...]).") from None

    def schedule(self, name: object, *, after: object = None, at: object = None, clock: object = "event") -> None:
        store, slot = self._timer(name)
        job = self._job
        step = self._step
        if (after is None) == (at is None) or clock not in ("event", "wall"):
            raise UsageError("schedule takes either after= or at=, and clock='event' or clock='wall'.")
        start = self._item.timestamp if clock == "event" else step.wall()
        due = epoch_ms(at) if after is None else start + milliseconds(after, "after", zero=True)
        utc(due)  # A time that no datetime can hold must fail now, and not when it fires.
        if after is None and looks_like_seconds(due):
            step.warn_of_seconds(due)
        if job.record is None and job.time >= job.task.ran_out:
            self._writes[slot] = (store, None)  # Time has run out. A timer that renews itself would never end.
            return
        value = rows.pack(rows.TimerRow(due, job.stamp, job.id(self._item.path)))
        row = (value, WALL, due) if clock == "wall" else (value, EVENT, max(due + step.lag, job.time))
        self._writes[slot] = (store, row)

    def cancel(self, name: object) -> None:
        store, slot = self._timer(name)
        self._writes[slot] = (store, None)

    def checkpoint(self, *args: Any, **kwargs: Any) -> Any:
        """Compiled, a positional-only `name` would still take a keyword that is meant for the function."""
        checkpoints = self._step.checkpoints
        if checkpoints is None:
            raise UsageError(f"Step {self._step.name} uses ctx.checkpoint. Give it checkpoint=True and a name.")
        if len(args) < 2 or not isinstance(args[0], str):
            raise UsageError("ctx.checkpoint takes a name as text and then a function, both by position.")
        name: str = args[0]
        if self._uses is None:
            self._uses = {}
        outer = enclosing(self)
        full_name = name if outer is None else nested(outer.full_name, outer.uses, name)
        uses = self._uses.get(full_name, 0)
        self._uses[full_name] = uses + 1
        request = Request(self, self._step.name, name, full_name, uses, args[1], args[2:], kwargs)
        return checkpoints.start(self._job, self._item.path, request)

    def _map(self, bound: BoundMap) -> LiveMap:
        """There is one for each store, since it counts what the attempt has added."""
        if self._maps is None:
            self._maps = {}
        if bound not in self._maps:
            self._maps[bound] = LiveMap(self, self._job, self._item.timestamp, bound)
        return self._maps[bound]

    def _require_changeable(self) -> None:
        if not self._open:
            raise self._closed()
        if self._uses is not None and (outer := enclosing(self)) is not None:
            raise UsageError(
                f"{outer} emits, or changes state or a timer. That would be lost whenever its stored result is used. "
                "Return what is needed, and make the change in the handler."
            )

    def _close(self) -> None:
        self._open = False
        self._maps = None  # They refer back to it, which would leave work for the garbage collector.

    def _require_open(self) -> None:
        if not self._open:
            raise self._closed()

    def _met_unreadable(self, error: Unreadable) -> None:
        self._unreadable = error

    def __copy__(self) -> "LiveContext":
        return self  # `copy` cannot make a compiled object, and a copy would have to share every effect.

    def _closed(self) -> UsageError:
        return UsageError(f"The context of step {self._step.name} was used after its handler had returned.")

    def _timer(self, name: object) -> tuple[StoreInfo, bytes]:
        store = self._step.timers
        self._require_changeable()
        if store is None:
            raise UsageError(f"Step {self._step.name} uses timers. Give it process(..., on_timer=..., name=...).")
        if not isinstance(name, str) or len(name.encode()) > rows.MAX_SUB_BYTES:
            raise UsageError(f"A timer's name is text of at most {rows.MAX_SUB_BYTES} bytes, not {name!r:.80}")
        slot = store.prefix + name.encode()
        state_of(self._job)
        check_size(self._job, store, slot, bytes(64))
        return store, slot


class _LiveValue(KeyValue[Any]):
    def __init__(self, context: LiveContext, bound: BoundStore) -> None:
        self._context = context
        self._job = context._job
        self._bound = bound
        self._store = bound.store

    def get(self, default: Any = None) -> Any:
        slot = self._store.prefix
        writes = self._context._writes
        row = writes[slot][1] if writes and slot in writes else state_of(self._job).get(slot)
        if row is None or (row[1] and row[2] <= self._job.stamp):
            return default
        try:
            return self._bound.codec.decode(row[0])
        except Unreadable as error:
            self._context._unreadable = error
            raise

    def set(self, value: Any) -> None:
        data = self._bound.codec.dump(value)
        if data is None:
            self.delete()
        elif self._bound.ttl is None:
            self._write((data, NO_CLOCK, 0))
        else:
            start = self._job.stamp if self._job.stamp >= 0 else self._context._item.timestamp
            self._write((data, EVENT, min(MAX_TIME - 1, start + self._bound.ttl)))

    def delete(self) -> None:
        self._write(None)

    def __copy__(self) -> "_LiveValue":
        return self

    def _write(self, row: Row | None) -> None:
        self._context._require_changeable()
        state_of(self._job)
        if row is not None:
            check_size(self._job, self._store, self._store.prefix, row[0])
        self._context._writes[self._store.prefix] = (self._store, row)

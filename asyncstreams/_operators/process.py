"""`process`: a handler with a context, and its timers.

The context buffers what the handler does, and the step applies that once the attempt has succeeded. So a failed
attempt needs no undoing, and a handler in a thread, or one that outlives its timeout, changes nothing.
"""

import logging
from collections.abc import Callable, Sequence
from datetime import datetime
from functools import partial
from typing import Any, NamedTuple

from asyncstreams._api.context import Context, KeyValue
from asyncstreams._api.durations import MAX_TIME, Duration, epoch_ms, looks_like_seconds, milliseconds, utc
from asyncstreams._api.errors import UsageError
from asyncstreams._api.record import GivenHeaders, Timer, header_pairs
from asyncstreams._api.store import Store
from asyncstreams._codecs import Codec, detached, state_codec
from asyncstreams._formats import Unreadable, names, rows
from asyncstreams._formats.rows import EVENT, NO_CLOCK, WALL, Row
from asyncstreams._operators.context import OperatorContext
from asyncstreams._operators.live import LiveRecord
from asyncstreams._operators.remote import run_remotely, snapshot
from asyncstreams._operators.stateful import check_size, state_of, write
from asyncstreams._operators.steps import Step
from asyncstreams._scheduling.job import Item, Job, Operator
from asyncstreams._state.keyed import StoreInfo

log = logging.getLogger("asyncstreams")


class BoundStore(NamedTuple):
    shelf: StoreInfo
    codec: Codec
    ttl: int | None

    def read(self, found: dict[bytes, Row], time: int) -> Any:
        row = found.get(self.shelf.prefix)
        return None if row is None or (row[1] and row[2] <= time) else self.codec.decode(row[0])


class Process(Step):
    def __init__(
        self,
        site: OperatorContext,
        function: Callable[..., Any],
        stores: Sequence[Store[Any]],
        twin: "Process | None" = None,
    ) -> None:
        self._remote = site.node.policy.run_in == "process"
        super().__init__(site, partial(run_remotely, function) if self._remote else function, twin)
        self.stores: dict[Store[Any], BoundStore] = {}
        for store in stores:
            shelf = site.shelves[store._name]
            ttl = None if store._ttl is None else max(1, round(store._ttl * 1000))
            self.stores[store] = BoundStore(shelf, state_codec(store._type, shelf.topic, store._name), ttl)
        self.timers = site.shelves.get(self.name) if any(each.shape == "timers" for each in site.node.stores) else None
        self.lag = site.node.lag
        self.wall = site.host.environment.wall
        self.on_timer: OnTimer | None = None
        self._warned_of_seconds = False

    def warn_of_seconds(self, due: int) -> None:
        if not self._warned_of_seconds:
            self._warned_of_seconds = True
            message = "Step %s set a timer at=%d, which looks like epoch seconds. Give milliseconds or a datetime."
            log.warning(message, self.name, due)

    def with_timers(self, site: OperatorContext, on_timer: Callable[..., Any] | None) -> "Process":
        if on_timer and self.timers:
            self.on_timer = self.timers.on_due = OnTimer(site, on_timer, list(self.stores), self)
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

    def recover(self, job: Job, error: BaseException, began: float | None = None) -> Operator | None:
        context = job.context
        if isinstance(context, LiveContext):
            context._open, job.context = False, None
            if context._unreadable is not None:  # No retry can help, whatever the handler made of the error.
                return job.task.give_up(job, self, context._unreadable, job.attempt)
        return super().recover(job, error, began)

    def deliver(self, job: Job, item: Item, result: Any) -> Operator | None:
        context: LiveContext = job.context
        if self._remote:
            result._replay(context, self.stores)
        if context._unreadable is not None:  # The handler caught it, and went on without the key's state.
            raise context._unreadable
        job.context, context._open = None, False
        if context._writes:
            state = state_of(job)
            for slot, (shelf, row) in context._writes.items():
                write(job, state, shelf, slot, row)
        emitted = context._emitted
        if len(emitted) == 1:
            job.item = emitted[0]
            return self.next
        for child in emitted:
            job.fork(self.next, child)
        return None


class OnTimer(Process):
    def call(self, job: Job, item: Item) -> Any:
        slot, row = item.value
        timer = rows.unpack_timer(row[0])
        item.timestamp, job.stamp = timer.due, max(job.stamp, timer.stamp)
        job.seed = names.child_id(timer.parent, b"%s@%s" % (self.tag, slot))
        name = slot.partition(b"\0")[2].decode()
        return self._invoke(job, item, Timer(item.key_codec.load(item.key), name, utc(timer.due)))

    def tenant(self, item: Item) -> None:
        """A timer has no value to tell its tenant by."""


class LiveContext(Context[Any]):
    __slots__ = ("_emitted", "_item", "_job", "_open", "_step", "_unreadable", "_writes")

    def __init__(self, step: Process, job: Job, item: Item) -> None:
        self._step = step
        self._job = job
        self._item = item
        self._emitted: list[Item] = []
        self._writes: dict[bytes, tuple[StoreInfo, Row | None]] = {}
        self._open = True
        self._unreadable: Unreadable | None = None

    @property
    def attempt(self) -> int:
        return self._job.attempt

    @property
    def id(self) -> str:
        return self._job.id(self._item.path).hex()

    def emit(self, value: Any, headers: GivenHeaders | None = None) -> None:
        if not self._open:
            raise self._closed()
        child = self._item.child(detached(value), b"%s%d" % (self._step.tag, len(self._emitted)))
        if headers:
            child.headers = (*child.headers, *header_pairs(headers))
        self._emitted.append(child)

    def state(self, store: Store[Any]) -> KeyValue[Any]:
        try:
            return _LiveValue(self, self._step.stores[store])
        except (KeyError, TypeError):
            raise UsageError(f"Step {self._step.name} uses {store!r}. Add it to process(..., stores=[...]).") from None

    def schedule(
        self, name: str, *, after: Duration | None = None, at: datetime | int | None = None, clock: str = "event"
    ) -> None:
        shelf, slot = self._timer(name)
        job, step = self._job, self._step
        if (after is None) == (at is None) or clock not in ("event", "wall"):
            raise UsageError("schedule takes either after= or at=, and clock='event' or clock='wall'.")
        start = self._item.timestamp if clock == "event" else step.wall()
        due = epoch_ms(at) if after is None else start + milliseconds(after, "after", zero=True)
        utc(due)  # A time that no datetime can hold must fail now, and not when it fires.
        if after is None and looks_like_seconds(due):
            step.warn_of_seconds(due)
        if job.record is None and job.time >= job.task.ran_out:
            self._writes[slot] = (shelf, None)  # Time has run out. A timer that renews itself would never end.
            return
        value = rows.pack(rows.TimerRow(due, job.stamp, job.id(self._item.path)))
        row = (value, WALL, due) if clock == "wall" else (value, EVENT, max(due + step.lag, job.time))
        self._writes[slot] = (shelf, row)

    def cancel(self, name: str) -> None:
        shelf, slot = self._timer(name)
        self._writes[slot] = (shelf, None)

    def _closed(self) -> UsageError:
        return UsageError(f"The context of step {self._step.name} was used after its handler had returned.")

    def _timer(self, name: str) -> tuple[StoreInfo, bytes]:
        shelf = self._step.timers
        if not self._open:
            raise self._closed()
        if shelf is None:
            raise UsageError(f"Step {self._step.name} uses timers. Give it process(..., on_timer=..., name=...).")
        if not isinstance(name, str) or len(name.encode()) > rows.MAX_SUB_BYTES:
            raise UsageError(f"A timer's name is text of at most {rows.MAX_SUB_BYTES} bytes, not {name!r:.80}")
        slot = shelf.prefix + name.encode()
        state_of(self._job)
        check_size(self._job, shelf, slot, bytes(64))
        return shelf, slot


class _LiveValue(KeyValue[Any]):
    __slots__ = ("_context", "_store")

    def __init__(self, context: LiveContext, store: BoundStore) -> None:
        self._context = context
        self._store = store

    def get(self, default: Any = None) -> Any:
        context, (shelf, codec, _) = self._context, self._store
        job, written = context._job, context._writes.get(shelf.prefix)
        row = written[1] if written else (job.state or state_of(job)).rows.get(shelf.prefix)
        if row is None or (row[1] and row[2] <= job.stamp):
            return default
        try:
            return codec.decode(row[0])
        except Unreadable as error:
            context._unreadable = error
            raise

    def set(self, value: Any) -> None:
        context, (shelf, codec, ttl) = self._context, self._store
        job = context._job
        if not context._open:
            raise context._closed()
        data = codec.encode(value) if value is not None else codec.dump(None)
        if data is None:
            self.delete()
            return
        if job.key is None or len(data) + len(shelf.prefix) + len(job.key) > shelf.limit:
            state_of(job)
            check_size(job, shelf, shelf.prefix, data)
        if ttl is None:
            context._writes[shelf.prefix] = (shelf, (data, NO_CLOCK, 0))
        else:
            start = job.stamp if job.stamp >= 0 else context._item.timestamp
            context._writes[shelf.prefix] = (shelf, (data, EVENT, min(MAX_TIME - 1, start + ttl)))

    def delete(self) -> None:
        context, shelf = self._context, self._store.shelf
        if not context._open:
            raise context._closed()
        state_of(context._job)
        context._writes[shelf.prefix] = (shelf, None)

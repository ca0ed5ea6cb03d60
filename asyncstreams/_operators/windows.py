"""Windowed aggregates. A window is a row that falls due when it closes.

The shapes differ in which rows a record goes into. Each has three outputs: every change, the final result, and the
records that came too late for any window. Sessions have a fourth, whose changes also withdraw the sessions that go.
"""

from typing import Any, Final

from asyncstreams._api.calendar import Calendar
from asyncstreams._api.durations import utc
from asyncstreams._api.record import Windowed
from asyncstreams._api.windows import Hopping, Session, Sliding
from asyncstreams._codecs import detached, state_codec
from asyncstreams._core.job import Item, Job, Operator
from asyncstreams._formats import names
from asyncstreams._formats.rows import EVENT, NO_CLOCK, Row, number_at, ordered
from asyncstreams._operators.context import OperatorContext
from asyncstreams._operators.stateful import Expiring, write
from asyncstreams._operators.tables import Accumulator
from asyncstreams._state.keyed import KeyState
from asyncstreams._state.values import StoredValues

CHANGES, FINAL, LATE, WITHDRAWING = range(4)
_WINDOWS_KEPT: Final = 16_384
_HOUR: Final = 3_600_000
Shape = Hopping | Calendar | Sliding | Session


class Windows(Expiring):
    """A row's sub starts with the window's end, so a key's windows are in order."""

    before_end = 0  # How far a window's last instant, which is its final result's time, lies before its end.

    def __init__(self, context: OperatorContext, accumulator: Accumulator) -> None:
        super().__init__(context)
        self.codec = StoredValues(state_codec(accumulator.type, self.store.topic, self.store.name, accumulator.upgrade))
        self.accumulator = accumulator
        self.final: Operator | None = None
        self.too_late: Operator | None = None

    def connect(self, ports: list[Operator | None]) -> None:
        self.next = ports[CHANGES]
        self.final = ports[FINAL]
        self.too_late = ports[LATE]

    def contents(self, slot: bytes, row: Row) -> tuple[int, int, bytes] | None:
        """The start, end and stored total of a row that is a window."""
        raise NotImplementedError

    def expire(self, job: Job, item: Item, state: KeyState, slot: bytes, row: Row) -> Operator | None:
        if self.final is None or (window := self.contents(slot, row)) is None:
            return None
        start, end, data = window
        item.value = Windowed(utc(start), utc(end), self.codec.decode(data))
        item.timestamp = end - self.before_end
        # A window closes once, so its id leaves out the total, which a rerun may fold in another order.
        job.seed = names.row_id(self.store.topic, job.task.number, job.key or b"", slot, b"")
        return self.final

    def read(self, rows: dict[bytes, Row], time: int) -> object:
        found = [self.contents(slot, rows[slot]) for slot in sorted(rows) if slot.startswith(self.prefix)]
        return [Windowed(utc(start), utc(end), self.codec.decode(data)) for start, end, data in filter(None, found)]

    def miss(self, job: Job, item: Item) -> Operator | None:
        self.count_late(job, item)
        return self.too_late

    def changed(self, job: Job, item: Item, windows: list[tuple[int, int, Any]]) -> None:
        for start, end, total in windows if self.next else ():
            job.fork(self.next, item.child(Windowed(utc(start), utc(end), total), b"%s%d" % (self.tag, start)))

    def add(self, job: Job, value: Any, state: KeyState, window: "_Window") -> Any:
        row = state.get(window.slot)
        total = self.accumulator.fold(self.codec, None if row is None else row[0], value)
        write(job, state, self.store, window.slot, (self.dump(total), EVENT, window.due))
        return Windowed(window.start, window.end, total)

    def dump(self, total: Any) -> bytes:
        if total is None:
            raise ValueError("A window's total cannot be None. Is a `return` missing?")
        return self.codec.encode(total)


class _Window:
    """What is the same for every record of one hopping or calendar window."""

    def __init__(self, windows: Windows, start: int, end: int, grace: int) -> None:
        self.slot = windows.prefix + ordered(end)
        self.due = end + grace + windows.lag
        self.start = utc(start)
        self.end = utc(end)
        self.branch = b"%s%d" % (windows.tag, start)


class HoppingWindows(Windows):
    before_end = 1

    def __init__(self, context: OperatorContext, accumulator: Accumulator, shape: Hopping) -> None:
        super().__init__(context, accumulator)
        self._size = shape._size
        self._step = shape._step
        self._grace = shape._grace
        self._windows: dict[int, _Window] = {}

    def update(self, job: Job, item: Item, state: KeyState) -> Operator | None:
        timestamp = item.timestamp
        size = self._size
        step = self._step
        last = timestamp - timestamp % step
        stamp = self.closed_by(job, item, job.stamp) if self.store.raised else job.stamp
        closed = stamp - self.lag - self._grace - size  # The start of the latest window that has closed.
        if last <= closed:
            return self.miss(job, item)
        if size == step:
            window = self._window(last)
            item.value = self.add(job, item.value, state, window)
            item.path += window.branch
            return self.next
        before = max(closed, timestamp - size, -1)
        starts = range(before - before % step + step, last + 1, step)
        windows = [self._window(start) for start in starts]
        changes = [self.add(job, self.accumulator.own(item.value), state, window) for window in windows]
        for window, change in zip(windows, changes, strict=True):
            job.fork(self.next, item.child(change, window.branch))
        return None

    def contents(self, slot: bytes, row: Row) -> tuple[int, int, bytes]:
        end = number_at(slot, len(self.prefix))
        return end - self._size, end, row[0]

    def _window(self, start: int) -> _Window:
        window = self._windows.get(start)
        if window is None:
            if len(self._windows) >= _WINDOWS_KEPT:
                self._windows.clear()
            window = self._windows[start] = _Window(self, start, start + self._size, self._grace)
        return window


class CalendarWindows(Windows):
    """The sub is the end and then the start, so a stored window keeps its bounds if its zone's rules change."""

    before_end = 1

    def __init__(self, context: OperatorContext, accumulator: Accumulator, shape: Calendar) -> None:
        super().__init__(context, accumulator)
        self._shape = shape
        self._by_hour: dict[int, tuple[int, int, _Window]] = {}  # The window last met in that hour, and its bounds.

    def update(self, job: Job, item: Item, state: KeyState) -> Operator | None:
        window = self._window(item.timestamp)
        stamp = self.closed_by(job, item, job.stamp) if self.store.raised else job.stamp
        if window.due <= stamp:
            return self.miss(job, item)
        item.value = self.add(job, item.value, state, window)
        item.path += window.branch
        return self.next

    def contents(self, slot: bytes, row: Row) -> tuple[int, int, bytes]:
        return number_at(slot, len(self.prefix) + 8), number_at(slot, len(self.prefix)), row[0]

    def _window(self, timestamp: int) -> _Window:
        hour = timestamp // _HOUR
        known = self._by_hour.get(hour)
        if known is not None and known[0] <= timestamp < known[1]:
            return known[2]
        if len(self._by_hour) >= _WINDOWS_KEPT:
            self._by_hour.clear()
        start, end = self._shape._bounds(timestamp)
        window = _Window(self, start, end, self._shape._grace)
        window.slot += ordered(start)
        self._by_hour[hour] = (start, end, window)
        return window


class SessionWindows(Windows):
    """The sub is the end and then the start. Open sessions never overlap, so that is the order of both."""

    def __init__(self, context: OperatorContext, accumulator: Accumulator, shape: Session) -> None:
        super().__init__(context, accumulator)
        self._gap = shape._gap
        self._open_for = shape._gap + shape._grace + self.lag + 1
        self._withdrawing: Operator | None = None

    def connect(self, ports: list[Operator | None]) -> None:
        super().connect(ports)
        self._withdrawing = ports[WITHDRAWING]

    def update(self, job: Job, item: Item, state: KeyState) -> Operator | None:
        start = end = timestamp = item.timestamp
        stamp = self.closed_by(job, item, job.stamp) if self.store.raised else job.stamp
        lowest = max(timestamp - self._gap, stamp - self._open_for + 1)
        touched = []
        slot = state.after(self.prefix + ordered(lowest))
        while slot is not None and slot.startswith(self.prefix):
            first, last, data = self.contents(slot, state.row(slot))
            if first > timestamp + self._gap:
                break
            touched.append((slot, data))
            start, end = min(start, first), max(end, last)
            slot = state.after(slot)
        if end + self._open_for <= stamp:
            return self.miss(job, item)
        total = self._merged([data for _, data in touched], item.value)
        for slot, _ in touched:
            write(job, state, self.store, slot, None)
        row = (self.dump(total), EVENT, end + self._open_for)
        write(job, state, self.store, self.prefix + ordered(end) + ordered(start), row)
        self.changed(job, item, [(start, end, total)])
        if self._withdrawing is not None:
            replaced = [self.contents(slot, (data, EVENT, 0))[:2] for slot, data in touched]
            changes: list[tuple[int, int, Any]] = [(*bounds, None) for bounds in replaced if bounds != (start, end)]
            changes.append((start, end, total if self.next is None else detached(total)))
            for first, last, value in changes:
                branch = b"%s%d-%d" % (self.tag, first, last)
                job.fork(self._withdrawing, item.child(Windowed(utc(first), utc(last), value), branch))
        return None

    def contents(self, slot: bytes, row: Row) -> tuple[int, int, bytes]:
        return number_at(slot, len(self.prefix) + 8), number_at(slot, len(self.prefix)), row[0]

    def _merged(self, totals: list[bytes], value: Any) -> Any:
        add, merge = self.accumulator.add, self.accumulator.merge
        if len(totals) < 2 or merge is None:
            return self.accumulator.fold(self.codec, totals[0] if totals else None, value)
        total = self.codec.decode(totals[0])
        for other in totals[1:]:
            total = merge(total, self.codec.decode(other))
        return add(total, value)


# The first byte of a sliding window's row. The total follows, unless it is empty.
_FILLED: Final = 1
_REAL: Final = 2


class SlidingWindows(Windows):
    """A window's total is a step function of its end, which changes only where a record enters or leaves.

    There is a row for each step. A new step starts as a copy of the one before, so no merge function is needed, and
    for that the last closed step is kept until the next closes. A step that is empty, or that exists only because a
    record came after some of its windows had closed, is no window and gives no result.
    """

    def __init__(self, context: OperatorContext, accumulator: Accumulator, shape: Sliding) -> None:
        super().__init__(context, accumulator)
        self._size = shape._size
        self._open_for = shape._grace + self.lag + 1

    def update(self, job: Job, item: Item, state: KeyState) -> Operator | None:
        enters, leaves = max(item.timestamp, self._size), item.timestamp + self._size + 1
        stamp = self.closed_by(job, item, job.stamp) if self.store.raised else job.stamp
        first = max(enters, stamp - self._open_for + 1)  # The end of the earliest open window that can hold it.
        low, high = self.prefix + ordered(first), self.prefix + ordered(leaves)
        if first > enters and not any(state.row(slot)[0][0] & _REAL for slot in state.between(low, high)):
            return self.miss(job, item)
        opened = self._split(job, state, leaves, _REAL)
        self._split(job, state, first, _REAL if first == enters else 0)
        changes = []
        for slot in state.between(low, high):
            data, _, due = state.row(slot)
            stored = data[1:] if data[0] & _FILLED else None
            total = self.accumulator.fold(self.codec, stored, self.accumulator.own(item.value))
            write(job, state, self.store, slot, (bytes([data[0] | _FILLED]) + self.dump(total), EVENT, due))
            if data[0] & _REAL:
                end = number_at(slot, len(self.prefix))
                changes.append((end - self._size, end, total))
        if opened and (window := self.contents(high, state.row(high))):  # Newer records came first, and are in it.
            changes.append((window[0], window[1], self.codec.decode(window[2])))
        self.changed(job, item, changes)
        return None

    def expire(self, job: Job, item: Item, state: KeyState, slot: bytes, row: Row) -> Operator | None:
        if (previous := self._before(state, slot)) is not None:
            write(job, state, self.store, previous, None)
        if row[0][0] & _FILLED:
            write(job, state, self.store, slot, (bytes([_FILLED]) + row[0][1:], NO_CLOCK, 0))
        return super().expire(job, item, state, slot, row)

    def contents(self, slot: bytes, row: Row) -> tuple[int, int, bytes] | None:
        end = number_at(slot, len(self.prefix))
        return (end - self._size, end, row[0][1:]) if row[0][0] == _FILLED | _REAL else None

    def _split(self, job: Job, state: KeyState, end: int, real: int) -> bool:
        """Makes sure that a step starts at `end`, and says whether that changed anything."""
        slot = self.prefix + ordered(end)
        if (row := state.get(slot)) is not None:
            data = row[0]
            if data[0] & real == real:
                return False
        else:
            previous = self._before(state, slot)
            data = b"\0" if previous is None else state.row(previous)[0]
        write(job, state, self.store, slot, (bytes([data[0] & _FILLED | real]) + data[1:], EVENT, end + self._open_for))
        return True

    def _before(self, state: KeyState, slot: bytes) -> bytes | None:
        previous = state.before(slot)
        return previous if previous is not None and previous.startswith(self.prefix) else None


def build_windows(context: OperatorContext, accumulator: Accumulator, shape: Shape) -> Windows:
    if isinstance(shape, Hopping):
        return HoppingWindows(context, accumulator, shape)
    if isinstance(shape, Calendar):
        return CalendarWindows(context, accumulator, shape)
    if isinstance(shape, Sliding):
        return SlidingWindows(context, accumulator, shape)
    return SessionWindows(context, accumulator, shape)


def final_delay(shape: Shape) -> int:
    """How long later steps wait for a final result. Stored due times include it, so it must not change."""
    if isinstance(shape, Hopping | Calendar):
        return shape._grace
    return shape._grace + 1 + (shape._gap if isinstance(shape, Session) else 0)
